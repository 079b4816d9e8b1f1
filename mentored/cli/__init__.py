"""The `mentored` command. Only `main` is public."""

from mentored.cli._main import main

__all__ = ["main"]
