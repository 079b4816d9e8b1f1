"""Compile the C kernels for this CPU, once, and load them."""

import contextlib
import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
import warnings
from functools import cache
from pathlib import Path

import torch

from mentored.gpu_impl.backends.cpu import disk, header

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")
INSTRUCTION_SETS = {
    "avx512-vnni": (*_AVX512, "-mavx512vnni"),
    "avx512": _AVX512,
    "avx2-vnni": (*_AVX2, "-mavxvnni"),
    "avx2": _AVX2,
    "neon": ("-march=armv8-a",),
}
# With OpenMP's runtime already loaded by torch, the kernels share torch's threads.
OPTIONS = ("-O2", "-fopenmp", "-ffp-contract=off", "-fno-math-errno")

_COMPILE_SECONDS = 600
_BUILDING = threading.Lock()


class _BuildError(Exception):
    pass


@cache
def runnable() -> list[str]:
    """The instruction sets that this CPU has, the fastest first."""
    if platform.system() != "Linux":
        return []
    if platform.machine() == "aarch64":
        return ["neon"]
    level, features = torch.backends.cpu.get_cpu_capability(), torch.cpu.get_capabilities()
    present = {
        "avx512-vnni": level == "AVX512" and features.get("avx512_vnni"),
        "avx512": level == "AVX512",
        "avx2-vnni": level in ("AVX2", "AVX512") and features.get("avx_vnni"),
        "avx2": level in ("AVX2", "AVX512"),
    }
    return [name for name, has in present.items() if has]


def instruction_flags() -> tuple[str, ...] | None:
    """Compiler flags for the instructions that this CPU has, or None if it has too few."""
    return INSTRUCTION_SETS[runnable()[0]] if runnable() else None


def load(flags: tuple[str, ...]) -> ctypes.CDLL | None:
    """The kernels built with `flags`. If they cannot be built here: a warning, once, and None."""
    with _BUILDING:
        return _load(flags)


def build_ahead() -> None:
    """Start a first run's compilation now, so that it overlaps with imports and downloads."""
    wanted = os.environ.get("MENTORED_KERNELS", "native") == "native"
    if wanted and not torch.cuda.is_available() and (flags := instruction_flags()):
        threading.Thread(target=load, args=(flags,)).start()


def check(status: int) -> None:
    if status:
        raise MemoryError


@cache
def sources_digest() -> str:
    sources = sorted(header.SOURCES.rglob("*.[ch]"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


@cache
def _load(flags: tuple[str, ...]) -> ctypes.CDLL | None:
    named = os.environ.get("CC", "").strip()
    key = repr((sources_digest(), OPTIONS, flags, named, platform.libc_ver()))
    kept = disk.folder() / f"kernels-{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    if disk.is_whole(kept):  # loading a truncated library is a bus error
        with contextlib.suppress(OSError):
            return header.declare(ctypes.CDLL(str(kept)))
    try:
        return _build(named or shutil.which("cc") or "gcc", flags, kept)
    except (_BuildError, OSError, ValueError, subprocess.SubprocessError) as error:
        if "-mavxvnni" in flags and "vnni" in str(error):  # gcc before 11
            return _load(_AVX2)
        loss = "decoding on the CPU is slower, and has no int8 or int4"
        warnings.warn(f"{loss}, as our kernels did not build: {error}", stacklevel=2)
        return None


def _build(compiler: str, flags: tuple[str, ...], kept: Path) -> ctypes.CDLL:
    words = shlex.split(compiler)
    if shutil.which(words[0]) is None:
        raise _BuildError(f"there is no C compiler {words[0]!r}. Install gcc, or name one in CC")
    with tempfile.TemporaryDirectory() as scratch:
        built, source = Path(scratch) / kept.name, header.SOURCES / "kernels.c"
        command = [
            *words,
            *OPTIONS,
            *flags,
            "-shared",
            "-fPIC",
            str(source),
            "-o",
            str(built),
            "-lm",
        ]
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_SECONDS
        )
        if done.returncode:
            lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
            first = next((line for line in lines if "error" in line), lines[0])
            raise _BuildError(f"{compiler} said: {first[:300]}")
        disk.write(kept, built.read_bytes())
        try:
            return header.declare(ctypes.CDLL(str(built)))
        except OSError:  # nothing in the temporary folder may run
            return header.declare(ctypes.CDLL(str(kept)))
