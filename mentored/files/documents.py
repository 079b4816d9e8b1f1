"""Small versioned JSON files: a head's description, and a profile."""

import json
from collections.abc import Mapping
from typing import Any

from mentored.files.atomic import write_text
from mentored.files.paths import PathLike
from mentored.files.text import joined, read_lines
from mentored.spec.errors import MentoredError, shown

_MOST_CHARACTERS = 2**20


def write_document(path: PathLike, kind: str, version: int, fields: Mapping[str, object]) -> None:
    document = {"format": f"mentored {kind}", "version": version, **fields}
    write_text(path, json.dumps(document, indent=2, allow_nan=False) + "\n")


def read_document(
    path: PathLike, kind: str, version: int, types: Mapping[str, type]
) -> dict[str, Any]:
    """The file's fields, of which those in `types` are sure to be there."""
    text = joined(read_lines(path), path, _MOST_CHARACTERS)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise MentoredError(f"{path} is not a {kind}: it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != f"mentored {kind}":
        raise MentoredError(f'{path} is not a {kind}: it lacks "format": "mentored {kind}"')
    if document.get("version") != version:
        raise MentoredError(
            f"{path} has version {shown(document.get('version'))}, and this release of mentored"
            f" reads version {version}"
        )
    for name, wanted in types.items():
        if type(document.get(name)) is not wanted:
            raise MentoredError(f"{path} is damaged: its {name} is {shown(document.get(name))}")
    return document
