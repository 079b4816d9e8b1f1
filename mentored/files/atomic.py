"""Writes that leave either the old file or the whole new one."""

import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from mentored.files.paths import PathLike, as_path, failure
from mentored.spec.errors import MentoredError


def write_text(path: PathLike, text: str) -> None:
    """Replace `path` with `text`, in UTF-8."""
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_bytes(path: PathLike, data: bytes) -> None:
    """Replace `path` with `data`, keeping its permissions and any link that leads to it."""
    destination = check_writable(path)
    try:
        if destination.exists() and not destination.is_file():
            destination.write_bytes(data)  # a pipe or a device must not be replaced
        else:
            _replace(Path(os.path.realpath(destination)), data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise failure("write", path, error) from None


def check_writable(path: PathLike) -> Path:
    """Fail now, before any slow work, if the file `path` cannot be written. Changes nothing."""
    destination = as_path(path)
    try:
        if destination.is_dir() or os.fspath(path).endswith(("/", os.sep)):
            raise MentoredError(f"cannot write {path}: it names a folder, not a file")
        if destination.exists() and not os.access(destination, os.W_OK):
            raise MentoredError(f"cannot write {path}: it is read-only")
        if destination.is_file() or not destination.exists():
            folder = Path(os.path.realpath(destination)).parent
            if not folder.is_dir():
                raise MentoredError(f"cannot write {path}: there is no folder {folder}")
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise failure("write", path, error) from None
    return destination


def check_writable_folder(path: PathLike) -> Path:
    """Fail now if the folder `path` cannot be made or written in. Changes nothing."""
    folder = as_path(path)
    try:
        nearest = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
        if not nearest.is_dir():
            raise MentoredError(f"cannot write in {path}: {nearest} is not a folder")
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise failure("write in", path, error) from None
    return folder


def make_folder(path: PathLike) -> Path:
    """Make the folder `path` and its parents, unless they exist."""
    folder = check_writable_folder(path)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise failure("make the folder", path, error) from None
    return folder


def _replace(destination: Path, data: bytes) -> None:
    # Not tempfile's: its files are private to the user, whatever the umask says.
    partial = destination.with_name(f".mentored-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # a new file, or a file system without permissions
                shutil.copymode(destination, partial)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)
