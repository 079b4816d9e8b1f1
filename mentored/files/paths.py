"""Paths as users pass them."""

import os
from pathlib import Path

from mentored.spec.errors import MentoredError, shown

PathLike = str | os.PathLike[str]


def as_path(path: object) -> Path:
    """`path` as a `Path`, with a leading ~ expanded."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or "\0" in text:
        raise MentoredError(f"expected the path of a file, not {shown(path)}")
    return Path(os.path.expanduser(text))


def same_file(first: PathLike, second: PathLike) -> bool:
    """Whether both exist and are one file, under whatever names."""
    try:
        return as_path(first).samefile(as_path(second))
    except OSError:
        return False


def failure(verb: str, path: PathLike, error: OSError) -> MentoredError:
    """The message for a failed read or write."""
    return MentoredError(f"cannot {verb} {path}: {error.strerror or error}")
