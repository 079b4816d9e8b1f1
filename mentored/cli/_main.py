"""Parse the command line, run a command, and turn failures into exit statuses."""

import argparse
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module

import mentored
from mentored.cli import commands
from mentored.cli.output import note, plain_warnings
from mentored.spec.errors import MentoredError

BAD_INPUT = 2
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, as by >&-
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # not every terminal speaks UTF-8
    args = _parser().parse_args(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with plain_warnings():
            status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except (MentoredError, OSError) as error:
        note(f"mentored: error: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        note("\nmentored: interrupted")
        return INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    # Abbreviated flags would break whenever a release added a flag with the same start.
    parser = argparse.ArgumentParser("mentored", description=mentored.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"mentored {mentored.__version__}")
    parsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = import_module(f"{commands.__name__}.{found.name}")
        about = module.__doc__ or ""
        command = parsers.add_parser(
            found.name, help=about.partition("\n")[0], description=about, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object only")
        command.set_defaults(run=module.run)
    return parser
