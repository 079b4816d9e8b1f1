"""What is kept between starts: the compiled library, and quantised weights.

A file is its bytes and then their checksum. Anything kept can be made again, so a file that is
damaged, or that cannot be written, is only a miss.
"""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import xxhash

_CHECKSUM_BYTES = 16


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mentored"


def is_whole(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return xxhash.xxh3_128_digest(content[:-_CHECKSUM_BYTES]) == content[-_CHECKSUM_BYTES:]


def read_into(path: Path, memory: memoryview) -> bool:
    """Whether the file was whole, and just filled `memory`."""
    try:
        with path.open("rb") as file:
            file.readinto(memory)
            checksum = file.read(_CHECKSUM_BYTES + 1)
    except OSError:
        return False
    with contextlib.suppress(OSError):
        os.utime(path)  # for `trim`
    return xxhash.xxh3_128_digest(memory) == checksum


def write(path: Path, content: bytes | memoryview) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, name = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(content)
                file.write(xxhash.xxh3_128_digest(content))
            os.replace(name, path)
        finally:
            Path(name).unlink(missing_ok=True)


def trim(place: Path, most: int) -> None:
    """Delete the least recently used files, down to `most` bytes and half of the room there is."""
    with contextlib.suppress(OSError):  # no such folder yet, or another process is trimming
        files = sorted(
            (s.st_mtime, s.st_size, path) for path in place.iterdir() for s in [path.stat()]
        )
        held = sum(size for _, size, _ in files)
        most = min(most, (held + shutil.disk_usage(place).free) // 2)
        for _, size, path in files:
            if held <= most:
                break
            path.unlink()
            held -= size
