"""The prompts of `--input`: plain text, JSON Lines, a JSON list or a table."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from mentored.files.paths import PathLike, as_path
from mentored.files.tables import Table, column_name, find_header, read_table
from mentored.files.text import MAX_LINE, Line, joined, peek, read_lines
from mentored.spec.errors import MentoredError, shown

Messages = list[dict[str, Any]]

_PROMPT_KEYS = ("prompt", "question", "messages")
_KEYS = (*_PROMPT_KEYS, "answer", "id")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')


@dataclass(frozen=True)
class PromptRow:
    """One row of an input file. Either `prompt` or `error` is None."""

    index: int  # from 0, counting bad rows but not blank lines
    line: int  # from 1
    prompt: str | Messages | None
    answer: str | None = None
    id: str | int | None = None
    error: str | None = None


# A line number, and what stands there: a JSON value, or the reason why there is none.
_Entry = tuple[int, object]


def read_prompts(path: PathLike) -> Iterator[PromptRow]:
    """Stream the rows of a file. A bad row carries its `error`, and the next is read as usual.

    A fault of the whole file raises `MentoredError`: in this call if it is missing, has no rows
    or lacks a prompt column, and while iterating if its encoding fails further down.
    """
    rows = (_row(index, *entry) for index, entry in enumerate(_entries(path)))
    first = next(rows, None)
    if first is None:
        raise MentoredError(f"{path} has no prompts")
    return chain([first], rows)


def _entries(path: PathLike) -> Iterator[_Entry]:
    first, lines = peek(read_lines(path), path)
    suffix = as_path(path).suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_START.match(first.text):
        uncommented = (line for line in lines if not line.text.lstrip().startswith(("#", "//")))
        first, lines = peek((line for line in uncommented if line.text.strip()), path)
        if _starts_document(first, suffix):
            return _json_document(lines, path)
        return ((line.number, _json(line.text)) for line in lines)
    if first.text.strip() in ("[", "{"):
        return _json_document(lines, path)
    if suffix in (".csv", ".tsv", ".tab") or _is_header(first):
        table = read_table(lines, _KEYS)
        if table is None or not set(table.columns) & set(_PROMPT_KEYS):
            raise MentoredError(
                f"{path} has no column named prompt, question or messages: it starts with"
                f" {shown(first.text)}. For one prompt a line, end the file's name in .txt"
            )
        if twice := [key for key in _KEYS if table.columns.count(key) > 1]:
            raise MentoredError(f"{path} has two columns named {twice[0]}")
        return _table_entries(table)
    return ((line.number, line.text.rstrip()) for line in lines if line.text.strip())


def _is_header(line: Line) -> bool:
    """Whether a file that may be plain text starts as a table. "Question, if I may" does not."""
    header = find_header([line], _PROMPT_KEYS)
    if header is None:
        return False
    _, separator, names = header
    return separator == "\t" or "answer" in names or not re.search(r"[ ?!]", "".join(names))


def _starts_document(first: Line, suffix: str) -> bool:
    """Whether this is one JSON text, as opposed to a value on each line."""
    value = _json(first.text)
    if isinstance(value, list):
        return not (value and isinstance(value[0], dict) and "role" in value[0])
    unfinished = isinstance(value, MentoredError)
    start = first.text.strip()
    return unfinished and (start == "{" or start.startswith("[") or suffix == ".json")


def _json(text: str) -> object:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        return MentoredError(f"not valid JSON ({error.msg}, column {error.colno})")
    except (ValueError, RecursionError):
        return MentoredError("the JSON is too deeply nested, or has a huge number")


def _json_document(lines: Iterable[Line], path: PathLike) -> Iterator[_Entry]:
    text = joined(lines, path, MAX_LINE).rstrip()
    decoder = json.JSONDecoder(strict=False)
    listed = text.lstrip().startswith("[")
    if listed and not text.endswith("]"):
        raise MentoredError(f"{path} starts a JSON list and does not end with ]")
    at, end = (text.index("[") + 1, len(text) - 1) if listed else (0, len(text))
    line, counted = 1, 0
    while (gap := _BETWEEN_VALUES.match(text, at)) and gap.end() < end:
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            raise MentoredError(f"{path} is not valid JSON: {error}") from None
        yield line, value


def _table_entries(table: Table) -> Iterator[_Entry]:
    for row in table.rows:
        if row.error:
            yield row.line, MentoredError(row.error)
        else:
            yield row.line, dict(zip(table.columns, row.cells, strict=True))


def _row(index: int, line: int, value: object) -> PromptRow:
    record = value if isinstance(value, dict) else {"prompt": value}
    fields = {column_name(key): field for key, field in record.items() if not _is_blank(field)}
    given = fields.get("id")
    label = given if given is None or isinstance(given, str | int) else json.dumps(given)
    try:
        if isinstance(value, MentoredError):
            raise value
        prompt, reply = _prompt(fields, list(record))
        return PromptRow(index, line, prompt, _answer(fields.get("answer", reply)), label)
    except MentoredError as error:
        return PromptRow(index, line, None, None, label, f"line {line}: {error}")


def _is_blank(field: object) -> bool:
    if isinstance(field, str):
        return not field.strip()
    return field is None or field != field  # pandas writes a missing value as NaN


def _prompt(fields: dict[str, object], keys: Sequence[str]) -> tuple[str | Messages, str | None]:
    """The prompt, and the assistant's reply if a conversation ends with one."""
    key = next((key for key in _PROMPT_KEYS if key in fields), None)
    if key is None:
        if set(map(column_name, keys)) & set(_PROMPT_KEYS):
            raise MentoredError("the prompt is empty")
        raise MentoredError(f"no prompt, question or messages among the keys {shown(keys)}")
    prompt = fields[key]
    if key == "messages" and isinstance(prompt, str):  # a cell of a table
        prompt = _json(prompt)
        if isinstance(prompt, MentoredError):
            raise MentoredError(f"messages is {prompt}")
    if key != "messages" and not isinstance(prompt, list):
        return _text(prompt, f"the {key}"), None
    if not isinstance(prompt, list) or not prompt:
        raise MentoredError(f"{key} must be a list of chat messages, not {shown(prompt)}")
    messages = [_message(message) for message in prompt]
    if len(messages) > 1 and messages[-1]["role"] == "assistant":
        return messages[:-1], messages[-1]["content"]
    return messages, None


def _message(message: object) -> dict[str, Any]:
    if not isinstance(message, dict) or not {"role", "content"} <= message.keys():
        raise MentoredError(f"a chat message needs a role and a content, not {shown(message)}")
    content = message["content"]
    if isinstance(content, list) and all(isinstance(p, dict) and "text" in p for p in content):
        content = "".join(_text(part["text"], "a message's text") for part in content)
    role = _text(message["role"], "a message's role").strip().lower()
    return {**message, "role": role, "content": _text(content, "a message's content")}


def _answer(answer: object) -> str | None:
    if isinstance(answer, int | float):
        return json.dumps(answer)
    return None if answer is None else _text(answer, "the answer")


def _text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise MentoredError(f"{what} must be text, not {shown(value)}")
    if found := _NOT_TEXT.search(value):
        raise MentoredError(f"{what} holds U+{ord(found[0]):04X}, which is not text")
    return value
