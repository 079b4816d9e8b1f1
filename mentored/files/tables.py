"""Tables as people and spreadsheets save them.

The `csv` module is not used: it reads on to the end of the file after one stray quote, drops
quotes that are part of the text, and has a process-wide limit on the size of a cell.
"""

import re
import unicodedata
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from mentored.files.text import MAX_LINE, Line

SEPARATORS = (",", ";", "\t", "|")
MAX_TITLE_LINES = 50

_UP_TO_CLOSING_QUOTE = re.compile(r'(?:[^"]++|"")*+')
_MARKDOWN_RULE = re.compile(r"[\s|:+]*-[-\s|:+]*")


@dataclass(frozen=True)
class Row:
    line: int
    cells: Sequence[str]
    error: str | None = None


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]  # as `column_name` spells them
    separator: str  # empty if there is one column
    rows: Iterator[Row]  # none is blank, and each has a cell for every column or an error


def column_name(text: str) -> str:
    """A heading or key without the differences that do not matter."""
    return unicodedata.normalize("NFKC", text).strip(" \t#*`'\":").casefold()


def find_header(
    lines: Iterable[Line], wanted: Collection[str], separators: Sequence[str] = SEPARATORS
) -> tuple[Line, str, list[str]] | None:
    """The line that names most of the `wanted` columns, its separator, and its column names."""
    best, best_score = None, (0, False)
    for line in lines:
        for separator in ("", *separators):
            names = [column_name(cell) for cell in next(_rows([line], separator)).cells]
            # A title such as "Prompt" can stand above a header of several columns.
            score = (len(set(names) & set(wanted)), sum(map(bool, names)) > 1)
            believable = best is None or best[0] == line or _only_names(set(names) - set(wanted))
            if score[0] and score > best_score and believable:
                best, best_score = (line, separator, names), score
        if best_score[1] and best_score[0] > 1:
            break
    return best


def read_table(
    lines: Iterator[Line], wanted: Collection[str], separators: Sequence[str] = SEPARATORS
) -> Table | None:
    """Stream the table whose header names some of `wanted`, if one starts near the top."""
    top = list(islice(lines, MAX_TITLE_LINES))
    header = find_header(top, wanted, separators)
    if header is None:
        return None
    line, separator, columns = header
    body = chain(top[top.index(line) + 1 :], lines)
    return Table(columns, separator, _fitted(_rows(body, separator), columns))


def _only_names(cells: Iterable[str]) -> bool:
    return all(re.fullmatch(r"[\w.-]*", cell) for cell in cells)


def _fitted(rows: Iterable[Row], columns: Sequence[str]) -> Iterator[Row]:
    width = len(columns)
    named = max(i for i, name in enumerate(columns) if name) + 1
    for position, row in enumerate(rows):
        filled = max((i + 1 for i, cell in enumerate(row.cells) if cell.strip()), default=0)
        if row.error:
            yield row
        elif filled > width or (filled > named and len(row.cells) > width):
            yield Row(
                row.line,
                row.cells,
                f"{filled} cells under {named} headings. Put quotes around a cell that holds the"
                " separator",
            )
        elif filled and not (position == 0 and _is_rule(row)) and not _repeats(row, columns):
            yield Row(row.line, [*row.cells, *[""] * width][:width])


def _is_rule(row: Row) -> bool:
    return all(_MARKDOWN_RULE.fullmatch(cell) for cell in row.cells if cell)


def _repeats(row: Row, columns: Sequence[str]) -> bool:
    """Joined files repeat their header."""
    return len(row.cells) == len(columns) and all(
        column_name(cell) == name for cell, name in zip(row.cells, columns, strict=True)
    )


def _rows(lines: Iterable[Line], separator: str) -> Iterator[Row]:
    source = iter(lines)
    unread: deque[Line] = deque()

    def take() -> Line | None:
        return unread.popleft() if unread else next(source, None)

    def continuation(taken: list[Line]) -> Iterator[str]:
        size = 0
        while size < MAX_LINE and (line := take()):
            taken.append(line)
            size += len(line.text) + 100  # an empty line takes memory too
            yield line.text

    while first := take():
        taken: list[Line] = []
        cells = _split(first.text, separator, continuation(taken))
        if cells is None:
            unread.extendleft(reversed(taken))
            yield Row(first.number, (), "a quote is opened and never closed")
        else:
            yield Row(first.number, cells)


def _split(text: str, separator: str, more: Iterator[str]) -> list[str] | None:
    """The cells of one row, which draws on `more` lines while a quote is open."""
    if '"' not in text and separator.strip(" "):
        return [cell.strip() for cell in text.split(separator)]
    if separator == " ":
        text = text.lstrip()
    boundary = {"": r"(?!)", " ": r"\s++(?=.)"}.get(separator, re.escape(separator))
    opening, ending = re.compile(' *"'), re.compile(rf" *?(?P<next>{boundary})|\s*\Z")
    separators = re.compile(boundary)
    cells, at = [], 0
    while True:
        end = None
        if opened := opening.match(text, at):
            pieces, start = [], opened.end()
            while (close := _closing_quote(text, start)) == len(text):
                pieces.append(text[start:])
                if (following := next(more, None)) is None:
                    return None
                text, start = following, 0
            if end := ending.match(text, close + 1):
                cells.append("\n".join([*pieces, text[start:close]]).replace('""', '"'))
                if end["next"] is None:
                    return cells
            elif pieces:
                return None
        if end is None:  # not quoted, or text such as: "Hello" in French
            end = separators.search(text, at)
            cells.append(text[at : end.start() if end else None].strip())
            if end is None:
                return cells
        at = end.end()


def _closing_quote(text: str, start: int) -> int:
    inside = _UP_TO_CLOSING_QUOTE.match(text, start)
    return inside.end() if inside else start
