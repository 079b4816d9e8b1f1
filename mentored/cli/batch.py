"""`generate` for a file of prompts."""

import argparse
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from mentored.cli import decoding, methods, request_flags, resuming
from mentored.cli.output import note, print_json, printable
from mentored.files.atomic import check_writable
from mentored.files.journal import Journal
from mentored.files.paths import as_path, same_file
from mentored.files.prompts import PromptRow, read_prompts
from mentored.files.results_table import write_csv
from mentored.files.sheets import PARQUET, WORKBOOKS
from mentored.files.template import Template
from mentored.spec.errors import MentoredError

if TYPE_CHECKING:
    from mentored.gpu_impl.engine import Engine, Pair, Request

_OTHER_TABLES = (".tsv", *WORKBOOKS, *PARQUET)


def run(args: argparse.Namespace, settings: dict[str, Any], template: Template | None) -> int:
    path = _journal_path(args)
    if as_path(args.input).is_file() or not as_path(args.input).exists():
        read_prompts(args.input, template, with_settings=True)  # fail before a model is fetched
    is_released = resuming.adopt_first_release_defaults(path, args, settings)
    choice = methods.read_choice(args)
    pair = decoding.load_pair(args, drafts=choice.method != "plain")
    identity = resuming.run_settings(args, settings, choice, pair)
    unchecked = resuming.UNCHECKED_IN_FIRST_RELEASE if is_released else ()
    with Journal(path, args.input, identity, template, unchecked) as journal:
        resumed = journal.done
        if resumed < journal.total:
            from mentored.gpu_impl.engine import Engine

            if is_released and args.dtype is None and pair.device.type == "cpu":
                pair = _with_exact_weights(args)
            with closing(Engine(pair, choice)) as engine:
                request_flags.check_chat_template(args, engine, settings)
                _fill(journal, engine, args, settings)
        if args.format == "csv":
            write_csv(args.output, journal.entries())
        counts = {"rows": journal.total, "resumed": resumed, "failed": journal.failed}
    if args.json:
        print_json({"output": args.output, **counts})
    else:
        note(
            f"{counts['rows']} rows are in {args.output}: {resumed} from an earlier run,"
            f" {counts['failed']} with an error."
        )
    return 0


def _journal_path(args: argparse.Namespace) -> str:
    """Where the JSON Lines go. A CSV file is made from those beside it once all rows are done."""
    output: str = args.output
    exists = os.path.lexists(check_writable(output))
    if same_file(output, args.input):
        raise MentoredError(f"{output} is the input file. Choose another output file")
    if args.format is None and output.lower().endswith((".csv", *_OTHER_TABLES)):
        warnings.warn(f"{output} will hold JSON Lines. For a table, use --format csv", stacklevel=2)
    if args.format != "csv":
        return output
    if output.lower().endswith(_OTHER_TABLES):
        raise MentoredError(f"{output} would hold CSV, so end its name in .csv")
    beside = f"{output}.jsonl"
    if exists and not as_path(beside).exists():
        raise MentoredError(
            f"{output} exists, and has no {beside} to resume from. Choose another output file, or"
            " rename it to that if it holds an earlier run's JSON Lines"
        )
    return beside


def _with_exact_weights(args: argparse.Namespace) -> "Pair":
    """The models as the first release ran them on a CPU by default."""
    target, draft = decoding.model_names(args)
    flags = {**vars(args), "target": target, "draft": draft, "dtype": "float32"}
    return decoding.load_pair(argparse.Namespace(**flags), drafts=args.method != "plain")


def _fill(
    journal: Journal, engine: "Engine", args: argparse.Namespace, given: dict[str, Any]
) -> None:
    batch_size = min(args.batch_size, journal.total)
    shared = engine.settings(given, batch_size)
    running: dict[int, PromptRow] = {}

    def prepare(row: PromptRow) -> "Request":
        if row.prompt is None:
            raise MentoredError(row.error)
        prompt, own = request_flags.framed(args, row.prompt, row.settings)
        if isinstance(arguments := own.get("chat_template_kwargs"), dict):
            own["chat_template_kwargs"] = (given["chat_template_kwargs"] or {}) | arguments
        settings = engine.settings(given | own, batch_size) if own else shared
        return engine.prepare(prompt, settings, row.index)

    with tqdm(total=journal.total, initial=journal.done, unit="prompt", disable=None) as bar:

        def record(index: int, fields: dict[str, object]) -> None:
            journal.record(running.pop(index), fields)
            if "error" in fields:
                bar.write(printable(f"row {index} failed: {fields['error']}"), sys.stderr)
            bar.update()

        def waiting() -> "Iterator[Request]":
            for row in journal.pending():
                running[row.index] = row
                try:
                    yield prepare(row)
                except MentoredError as error:
                    record(row.index, {"error": str(error)})

        for request in engine.run(waiting(), batch_size):
            if request.error is not None:
                record(request.index, {"error": str(request.error) or repr(request.error)})
            elif request.finished:
                record(request.index, methods.as_json(request.result()))
