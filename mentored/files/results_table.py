"""A batch's results as CSV, for a spreadsheet."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mentored.files.atomic import write_text
from mentored.files.paths import PathLike
from mentored.files.template import as_text

_LEFT_OUT = ("version", "run", "token_ids", "stats")
_LAST = ("text", "finish_reason", "error")
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def write_csv(path: PathLike, entries: Sequence[Mapping[str, Any]]) -> None:
    keys = dict.fromkeys(key for entry in entries for key in entry)
    columns = [*(key for key in keys if key not in (*_LEFT_OUT, *_LAST)), *_LAST]
    table = io.StringIO()
    # Quotes keep a cell whole in a spreadsheet that also splits at semicolons.
    writer = csv.writer(table, quoting=csv.QUOTE_ALL)
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(entry.get(column)) for column in columns] for entry in entries)
    write_text(path, "\ufeff" + table.getvalue())  # without the mark, Excel does not read UTF-8


def _cell(value: object) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    text = as_text(value)
    return "'" + text if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
