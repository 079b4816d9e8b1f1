"""Compile the C kernels for this CPU, once, and load them."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import threading
import warnings
from ctypes import c_double, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch

_SOURCES = Path(__file__).parent / "csrc"
_COMPILE_SECONDS = 600
_BUILDING = threading.Lock()


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Matrix(ctypes.Structure):
    _fields_ = _fields(c_void_p, "weights scale bias") + _fields(c_int64, "format inputs outputs")


class Layer(ctypes.Structure):
    _fields_ = _fields(
        c_void_p, "qkv out gate_up down attention_norm mlp_norm query_norm key_norm cache"
    ) + _fields(c_int64, "window")


class Llama(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "layers head norm frequencies")
        + _fields(c_int64, "layer_count hidden intermediate heads kv_heads head_size capacity")
        + _fields(c_double, "epsilon rotary_scale")
    )


class Row(ctypes.Structure):
    _fields_ = _fields(c_void_p, "slots") + _fields(c_int64, "length count")


def instruction_flags() -> tuple[str, ...] | None:
    """Compiler flags for the instructions that this CPU has, or None if it has too few."""
    if platform.system() != "Linux" or platform.machine() != "x86_64":
        return None
    level = torch.backends.cpu.get_cpu_capability()
    if level not in ("AVX2", "AVX512"):
        return None
    flags = ["-mavx2", "-mfma", "-mf16c"]
    if level == "AVX512":
        flags += ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
        if torch.cpu.get_capabilities().get("avx512_bf16"):
            flags.append("-mavx512bf16")
    return tuple(flags)


@cache
def load(flags: tuple[str, ...]) -> ctypes.CDLL | None:
    """The kernels built with `flags`, or None if they cannot be built here."""
    # With OpenMP's runtime already loaded by torch, the kernels share torch's threads.
    options = ["-O2", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=off", *flags]
    digest = hashlib.sha256(repr((options, platform.libc_ver())).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mentored"
    kept = folder / f"kernels-{digest.hexdigest()[:16]}.so"
    with _BUILDING:
        try:
            return _declared(ctypes.CDLL(str(kept)))
        except OSError:
            return _build(options, kept)


def build_ahead() -> None:
    """Start a first run's compilation now, so that it overlaps with imports and downloads."""
    wanted = os.environ.get("MENTORED_KERNELS", "native") == "native"
    if wanted and not torch.cuda.is_available() and (flags := instruction_flags()):
        threading.Thread(target=load, args=(flags,)).start()


def check(status: int) -> None:
    if status:
        raise MemoryError


def _build(options: list[str], kept: Path) -> ctypes.CDLL | None:
    compiler = shutil.which(os.environ.get("CC") or "cc") or shutil.which("gcc")
    if compiler is None:
        return None
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        parent = kept.parent if os.access(kept.parent, os.W_OK) else None
    except OSError:
        parent = None  # a read-only home: build again in each process
    try:
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            built = Path(scratch) / kept.name
            command = [compiler, *options, str(_SOURCES / "kernels.c"), "-o", str(built), "-lm"]
            subprocess.run(command, check=True, capture_output=True, timeout=_COMPILE_SECONDS)
            library = _declared(ctypes.CDLL(str(built)))
            if parent is not None:
                built.replace(kept)
            return library
    except (OSError, subprocess.SubprocessError) as error:
        warnings.warn(f"using torch's slower kernels, as ours did not build: {error}", stacklevel=2)
        return None


def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    pointer, size = c_void_p, c_int64
    library.pack.argtypes = [pointer, pointer, size, size, c_int, c_int]
    library.clamp_to_odds.argtypes = [pointer, pointer, size, size, pointer, pointer, c_int]
    library.linear.argtypes = [pointer, pointer, size, size, pointer, c_int]
    library.llama.argtypes = [*[pointer] * 2, size, *[pointer] * 2, size, *[pointer] * 2, c_int]
    return library
