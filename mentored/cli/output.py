"""What commands print: results on stdout, everything else on stderr."""

import json
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich.cells import cell_len

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def note(message: str) -> None:
    """Print progress, statistics or an error."""
    print(printable(message), file=sys.stderr, flush=True)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning that is meant for users once, on one line."""
    seen: set[str] = set()
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if category is not UserWarning:
            usual(message, category, *where, **more)
        elif str(message) not in seen:
            seen.add(str(message))
            note(f"mentored: warning: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def print_json(result: Mapping[str, object]) -> None:
    """Print strict JSON: NaN and infinity are refused."""
    print(json.dumps(result, allow_nan=False))


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """Print aligned columns: the first `left` flush left, the others flush right."""
    # Not rich's Table, which takes minutes over the million rows that `solve` may print.
    lines = [
        [printable(cell).replace("\n", "\\n").replace("\t", "\\t") for cell in line]
        for line in (header, *rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = (
            cell + gap if column < left else gap + cell
            for column, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        )
        print("  ".join(cells).rstrip())
