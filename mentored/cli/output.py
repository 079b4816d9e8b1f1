"""What commands print: results on stdout, everything else on stderr."""

import json
import re
import sys
import unicodedata
from collections.abc import Mapping, Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def note(message: str) -> None:
    """Print progress, statistics or an error."""
    print(printable(message), file=sys.stderr, flush=True)


def print_json(result: Mapping[str, object]) -> None:
    """Print strict JSON: NaN and infinity are refused."""
    print(json.dumps(result, allow_nan=False))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """Print aligned columns: the first `left` flush left, the others flush right."""
    lines = [
        [printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in line]
        for line in (header, *rows)
    ]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = (
            cell + gap if column < left else gap + cell
            for column, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        )
        print("  ".join(cells).rstrip())


def _width(text: str) -> int:
    """The terminal columns that `text` takes."""
    spacing = (c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf"))
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in spacing)
