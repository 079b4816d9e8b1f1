"""Show what each drift budget gains and costs on your own prompts, and recommend one."""

import argparse
import json
import sys
from itertools import islice
from typing import TYPE_CHECKING, Any

from mentored.cli import decoding, prompt_files
from mentored.cli.output import note, print_json, print_table, printable
from mentored.spec.errors import MentoredError
from mentored.spec.numbers import parse_number, real_number, whole_number
from mentored.spec.rules import Rule, parse_rule

if TYPE_CHECKING:
    from mentored.gpu_impl.engine import Pair
    from mentored.measure.tuning.survey import Survey

_PAGE, _DATA = "report.html", "report.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompt_files.add_arguments(parser)
    parser.add_argument(
        "--limit",
        default="1%",
        metavar="P%",
        help="how much worse than the target's the log-loss may be (default: 1%%)",
    )
    parser.add_argument(
        "--rule", action="append", default=[], help="try this rule too (repeatable)"
    )
    parser.add_argument("--max-prompts", type=int, metavar="N", help="read only the first N")
    parser.add_argument("--output", metavar="FILE", help="save a profile for generate --profile")
    parser.add_argument("--report", metavar="DIR", help=f"write {_PAGE} and {_DATA} there")


def run(args: argparse.Namespace) -> int:
    from mentored.files.prompts import read_prompts

    if decoding.model_names(args)[1] == "lookup":
        raise MentoredError("this compares two models, so it cannot use lookup: give a --draft")
    given, limit = prompt_files.settings(args), _limit(args.limit)
    own = [parse_rule(rule) for rule in args.rule]
    whole_number(1 if args.max_prompts is None else args.max_prompts, "--max-prompts", least=1)
    _check_outputs(args)
    rows = islice(read_prompts(args.input), args.max_prompts)
    from tqdm import tqdm

    from mentored.gpu_impl.engine import MEMORY_ADVICE, memory_errors
    from mentored.measure.tuning import costs, summary
    from mentored.measure.tuning.survey import Survey

    pair = decoding.load_pair(args)
    with memory_errors(MEMORY_ADVICE):
        survey = Survey(pair, summary.rules_to_try(own), given)
        with tqdm(desc="Scoring", total=_count(args), unit="prompt", disable=None) as bar:
            survey.read(
                rows, args.batch_size, lambda m: bar.write(printable(m), sys.stderr), bar.update
            )
        note("Timing this machine.")
        assert survey.typical is not None
        _, text, laws = survey.typical
        timed = costs.measure_costs(pair, given, text, laws, survey.rules)
        result = summary.summarise(survey, timed, limit, own)
        try:  # before printing, since stdout may be closed
            _save(args, result, survey, pair)
        finally:
            _print(result, own, args.json)
    return 0


def _limit(text: str) -> float:
    number = parse_number(text.strip().removesuffix("%"), "--limit")
    if number and not text.strip().endswith("%"):
        raise MentoredError("--limit needs its percent sign, as in --limit 1%")
    return real_number(number, "--limit", most=1e6) / 100


def _check_outputs(args: argparse.Namespace) -> None:
    from mentored.files.atomic import check_writable, check_writable_folder
    from mentored.files.paths import same_file

    outputs = [] if args.output is None else [check_writable(args.output)]
    if args.report is not None and (folder := check_writable_folder(args.report)).exists():
        outputs += [check_writable(folder / name) for name in (_PAGE, _DATA)]
    for output in outputs:
        if same_file(output, args.input):
            raise MentoredError(f"{output} is the input file. Choose another output")


def _count(args: argparse.Namespace) -> int | None:
    """The rows to read, unless they come from a pipe, which can be read only once."""
    from mentored.files.paths import as_path
    from mentored.files.prompts import read_prompts

    if not as_path(args.input).is_file():
        return None
    return sum(row.error is None for row in islice(read_prompts(args.input), args.max_prompts))


def _print(result: dict[str, Any], own: list[Rule], as_json: bool) -> None:
    from mentored.measure.tuning import words
    from mentored.measure.tuning.summary import MAIN_FAMILIES, family

    if as_json:
        print_json(result)
        return
    named = set(map(str, own))
    rows = [r for r in result["rows"] if family(r["rule"]) in MAIN_FAMILIES or r["rule"] in named]
    print_table(words.HEADER, words.cells(result, rows))
    print(printable(f"\n{words.verdict(result)}\n{words.recommendation(result)}"), flush=True)
    note(f"{words.basis(result)} --json and --report have the other rules.")


def _save(args: argparse.Namespace, result: dict[str, Any], survey: "Survey", pair: "Pair") -> None:
    from mentored.files.atomic import make_folder, write_text
    from mentored.gpu_impl.engine import models_of
    from mentored.measure.tuning.profile import write_profile

    if args.output is not None:
        write_profile(args.output, models_of(pair), result["recommended"], vars(args))
        note(f"Saved the profile. Use it with: mentored generate --profile {args.output}")
    if args.report is not None:
        from mentored.measure.tuning.report import page

        html, folder = page(result, survey, pair), make_folder(args.report)
        write_text(folder / _DATA, json.dumps(result, indent=1, allow_nan=False) + "\n")
        write_text(folder / _PAGE, html)
        note(f"The report is {folder / _PAGE}")
