"""The lines of a text file, whatever its encoding and line ends."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from mentored.files.paths import PathLike, as_path, failure
from mentored.spec.errors import MentoredError

MAX_LINE = 2**24  # characters

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark starts the same way
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook, a document or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook or a document",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1\x15": "a Parquet file",
    b"\x93NUMPY": "a numpy array",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text",
}
_BINARY = re.compile(rb"[\x00-\x08\x0e-\x19]")
_UNDECODED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has few accented letters in a row. Other scripts' legacy encodings have little else.
_OTHER_SCRIPT = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[^\x00-\x7f\x85\x91-\x97\xa0\xab\xbb]{4}|(?:[\x82-\x84].){3}"
)
_FENCE = re.compile(r"```\w*")


class Line(NamedTuple):
    number: int  # from 1
    text: str  # without its line end


def read_lines(path: PathLike) -> Iterator[Line]:
    """Stream a file or a pipe in UTF-8, UTF-16, UTF-32 or Windows-1252.

    Blank lines at the top are dropped, as is a Markdown fence around the whole text.
    """
    started = fenced = False
    for line in _decoded_lines(path):
        bare = line.text.strip()
        if not started and _FENCE.fullmatch(bare):
            fenced = True
        elif (started or bare) and not (fenced and bare == "```"):
            started = True
            yield line


def peek(lines: Iterator[Line], path: PathLike) -> tuple[Line, Iterator[Line]]:
    """The first line, and all the lines again."""
    first = next(lines, None)
    if first is None:
        raise MentoredError(f"{path} is empty")
    return first, chain([first], lines)


def joined(lines: Iterable[Line], path: PathLike, limit: int) -> str:
    """The whole text, with every line at its own number, if it has at most `limit` characters."""
    text = io.StringIO()
    reached = 1
    for line in lines:
        text.write("\n" * (line.number - reached) + line.text)
        reached = line.number
        if text.tell() > limit:
            raise MentoredError(f"{path} is longer than the limit of {limit:,} characters")
    return text.getvalue()


def _decoded_lines(path: PathLike) -> Iterator[Line]:
    try:
        with as_path(path).open("rb") as raw:
            encoding = _encoding(raw.peek(4096)[:4096], path)
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            with io.TextIOWrapper(raw, encoding, errors) as file:
                for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                    if len(text) > MAX_LINE:
                        raise MentoredError(
                            f"{path}, line {number}: longer than {MAX_LINE:,} characters"
                        )
                    if not text.isascii() and _UNDECODED.search(text):
                        text = _as_windows_1252(text, f"{path}, line {number}")
                    # Joined files have a mark at each seam, and DOS ends a file with Ctrl-Z.
                    yield Line(number, text.lstrip("\ufeff").rstrip("\n\x1a"))
    except OSError as error:
        raise failure("read", path, error) from None
    except UnicodeError:
        raise MentoredError(f"{path} starts as {encoding.upper()} but is damaged") from None


def _encoding(head: bytes, path: PathLike) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for start, kind in _OTHER_FORMATS.items():
        if head.startswith(start):
            raise MentoredError(f"{path} is {kind}. Save it as CSV, JSON or plain text")
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) <= max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if len(_BINARY.findall(head)) > 2 + len(head) / 50:
        raise MentoredError(f"{path} is not a text file")
    return "utf-8"


def _as_windows_1252(text: str, where: str) -> str:
    """Decode again a line that is not UTF-8."""

    def decode(part: str) -> str:
        data = part.encode(errors="surrogateescape")
        if _OTHER_SCRIPT.search(data):
            raise MentoredError(f"{where}: not UTF-8, UTF-16 or Windows-1252. Save it as UTF-8")
        return data.decode("cp1252")

    if len(_DECODED.findall(text)) >= len(_UNDECODED.findall(text)):  # UTF-8, with a stray byte
        return _UNDECODED.sub(lambda stray: decode(stray[0]), text)
    return decode(text)
