"""Find the function that MODULE:FUNCTION or FILE.py:FUNCTION names."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from mentored.files.paths import as_path
from mentored.proofs_checks.audit.breach import described
from mentored.spec.errors import MentoredError, shown, unknown

Function = Callable[..., Any]


def split_name(name: str) -> tuple[str, str]:
    """The module or file, and the function."""
    home, _, attribute = name.strip().rpartition(":")
    if not home or not all(part.isidentifier() for part in attribute.split(".")):
        raise MentoredError(
            f"name a function as MODULE:FUNCTION or FILE.py:FUNCTION, not {shown(name)}"
        )
    if home.endswith(".py") and not os.path.isfile(as_path(home)):
        raise MentoredError(f"there is no file {home}")
    return home, attribute


def load(name: str) -> Function:
    """Import it, which runs its module."""
    home, attribute = split_name(name)
    try:
        found: object = _import(home)
    except (Exception, SystemExit) as error:
        raise MentoredError(f"cannot import {home}: {described(error)}") from None
    for part in attribute.split("."):
        if not hasattr(found, part):
            functions = [key for key in dir(found) if not key.startswith("__")]
            raise unknown(f"function of {home}:", part, functions or ["(none)"])
        found = getattr(found, part)
    if not callable(found):
        raise MentoredError(f"{name} is not a function")
    return found


def name_of(function: Function) -> str | None:
    """The name under which `load` finds this function again, if there is one."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    attribute = getattr(function, "__qualname__", "")
    if module is None or getattr(module, attribute, None) is not function:
        return None
    return None if module.__name__ == "__main__" else f"{module.__name__}:{attribute}"


def _import(home: str) -> ModuleType:
    if not home.endswith(".py"):
        _search(os.getcwd())
        return importlib.import_module(home)
    path = as_path(home).resolve()
    _search(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"_audited_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)
