"""Generate text, for one prompt or a file of them.

With no PROMPT and no --input, the prompt is read from standard input.
"""

import argparse
import sys
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from mentored.cli import decoding, methods
from mentored.cli.output import note, print_json, printable
from mentored.spec.errors import MentoredError
from mentored.spec.numbers import real_number
from mentored.spec.rules import DEFAULT_RULE

if TYPE_CHECKING:
    from collections.abc import Iterator

    from mentored.files.journal import Journal
    from mentored.files.prompts import PromptRow
    from mentored.gpu_impl.engine import Engine, MethodConfig, Request, Result

_SETTINGS = (
    *("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("suppress_tokens", "seed", "stop", "raw", "drift"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", metavar="PROMPT")
    decoding.add_model_arguments(parser)
    decoding.add_rule_arguments(parser)
    methods.add_method_arguments(parser)
    parser.add_argument("--profile", metavar="FILE", help="from tune; other flags win over it")
    parser.add_argument("--drift", action="store_true", help="measure the KL from the target")
    sampling = decoding.add_sampling_arguments(parser, max_new_tokens=256, seed=None)
    sampling.add_argument("--min-p", type=float, metavar="P")
    sampling.add_argument("--repetition-penalty", type=float, metavar="R")
    sampling.add_argument(
        "--suppress-token",
        dest="suppress_tokens",
        type=int,
        action="append",
        metavar="ID",
        help="ban a token (repeatable)",
    )
    batch = parser.add_argument_group("a file of prompts")
    batch.add_argument("--input", metavar="FILE", help="plain text, JSON Lines or a table")
    batch.add_argument("--output", metavar="FILE", help="JSON Lines; run again to resume")


def run(args: argparse.Namespace) -> int:
    decoding.check_sampling(args, least_tokens=0)
    real_number(args.min_p or 0, "--min-p", most=1)
    if (args.input is None) != (args.output is None):
        raise MentoredError("--input and --output go together")
    if args.profile is not None:
        from mentored.measure.tuning.profile import profile_defaults

        vars(args).update(profile_defaults(args.profile, vars(args)))
    if args.input is None:
        return _one(args, _prompt(args))
    if args.prompt is not None:
        raise MentoredError("give a PROMPT or --input, not both")
    return _many(args)


def _prompt(args: argparse.Namespace) -> str:
    prompt: str | None = args.prompt
    if prompt is None and sys.stdin is not None and not sys.stdin.isatty():
        try:
            prompt = sys.stdin.read().removeprefix("\ufeff").rstrip("\r\n")
        except UnicodeDecodeError:
            raise MentoredError("standard input is not UTF-8 text") from None
    if not prompt:
        raise MentoredError('give a prompt, as in: mentored generate "Why is the sky blue?"')
    return prompt


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in _SETTINGS}


def _load(args: argparse.Namespace, choice: "MethodConfig") -> "Engine":
    pair = decoding.load_pair(args, drafts=choice.method != "plain")
    from mentored.gpu_impl.engine import Engine

    return Engine(pair, choice)


def _as_json(result: "Result") -> dict[str, object]:
    return {
        "text": result.text,
        "token_ids": result.token_ids,
        "finish_reason": result.finish_reason,
        "stats": asdict(result.stats),
    }


def _one(args: argparse.Namespace, prompt: str) -> int:
    choice = methods.read_choice(args)
    with closing(_load(args, choice)) as engine:
        generation = engine.prepare(prompt, engine.settings(_settings(args)))
        for piece in engine.pieces(generation):
            if not args.json:
                print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    result = generation.result()
    if args.json:
        print_json(_as_json(result))
    else:
        print(flush=True)
        greedy = generation.sequence.sampling.greedy
        note(methods.summary(result, choice, greedy))
    return 0


def _many(args: argparse.Namespace) -> int:
    from mentored.files.journal import Journal

    choice = methods.read_choice(args)
    target, draft = decoding.model_names(args)
    identity = {"target": target, "draft": draft, "dtype": args.dtype, "method": choice.method}
    identity |= {"rule": str(choice.rule or DEFAULT_RULE), **choice.options, **_settings(args)}
    with Journal(args.output, args.input, identity) as journal:
        resumed = journal.done
        if resumed < journal.total:
            with closing(_load(args, choice)) as engine:
                _fill(journal, engine, args)
        counts = {"rows": journal.total, "resumed": resumed, "failed": journal.failed}
    if args.json:
        print_json({"output": args.output, **counts})
    else:
        note(
            f"{counts['rows']} rows are in {args.output}: {resumed} from an earlier run,"
            f" {counts['failed']} with an error."
        )
    return 0


def _fill(journal: "Journal", engine: "Engine", args: argparse.Namespace) -> None:
    from tqdm import tqdm

    settings = engine.settings(_settings(args), min(args.batch_size, journal.total))
    running: dict[int, PromptRow] = {}
    with tqdm(total=journal.total, initial=journal.done, unit="prompt", disable=None) as bar:

        def record(index: int, fields: dict[str, object]) -> None:
            row = running.pop(index)
            journal.record(row, fields)
            if "error" in fields:
                bar.write(printable(f"row {index} failed: {fields['error']}"), sys.stderr)
            bar.update()

        def waiting() -> "Iterator[Request]":
            for row in journal.pending():
                running[row.index] = row
                try:
                    if row.error:
                        raise MentoredError(row.error)
                    yield engine.prepare(row.prompt, settings, row.index)
                except MentoredError as error:
                    record(row.index, {"error": str(error)})

        for generation in engine.run(waiting(), args.batch_size):
            if generation.error is not None:
                record(generation.index, {"error": str(generation.error)})
            elif generation.finished:
                record(generation.index, _as_json(generation.result()))
