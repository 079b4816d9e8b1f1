"""Check every theorem against the code, and write a report.

Exits with 1 if a claim failed. A printed statement that is refuted by its known counterexample
is a finding, not a failure.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mentored.cli.output import note, print_json, print_table, printable
from mentored.spec.numbers import whole_number

if TYPE_CHECKING:
    from mentored.proofs_checks.claim import Claim
    from mentored.proofs_checks.runner import Outcome

_MAX_EXAMPLES = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "claims",
        nargs="*",
        metavar="CLAIM",
        help="an id (clamp.optimal), a group (clamp) or a wildcard ('*.exact'); default: all",
    )
    parser.add_argument("--report", metavar="DIR", help="write report.html and report.json there")
    parser.add_argument("--seed", type=int, default=0, help="which cases to draw (default: 0)")
    parser.add_argument(
        "--examples",
        type=int,
        metavar="N",
        help="random cases per claim; slow claims draw a share of them (default: 200)",
    )
    parser.add_argument("--list", action="store_true", help="list the claims and check nothing")


def run(args: argparse.Namespace) -> int:
    from hypothesis.configuration import set_hypothesis_home_dir

    with tempfile.TemporaryDirectory() as scratch:
        set_hypothesis_home_dir(scratch)  # or it leaves a .hypothesis folder where the user stands
        try:
            return _check(args)
        finally:
            set_hypothesis_home_dir(None)


def _check(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from mentored.files.atomic import check_writable_folder, make_folder, write_text
    from mentored.proofs_checks.claims import select
    from mentored.proofs_checks.report.page import page
    from mentored.proofs_checks.report.results import results
    from mentored.proofs_checks.runner import DEFAULT_EXAMPLES, run_claim

    seed = whole_number(args.seed, "--seed")
    examples = DEFAULT_EXAMPLES if args.examples is None else args.examples
    whole_number(examples, "--examples", 1, _MAX_EXAMPLES)
    if args.report is not None:
        check_writable_folder(args.report)
    claims = select(args.claims)
    if args.list:
        _list(claims, args.json)
        return 0

    outcomes = []
    with tqdm(claims, unit="claim", leave=False, disable=not sys.stderr.isatty()) as progress:
        for number, claim in enumerate(progress, 1):
            progress.set_description(claim.id)
            outcomes.append(run_claim(claim, seed, examples))
            if progress.disable:
                note(f"[{number}/{len(claims)}] {claim.id}: {outcomes[-1].status}")

    found = results(outcomes, seed, examples)
    if args.json:
        print_json(found)
    else:
        _summarise(outcomes)
        print("\n" + ", ".join(f"{n} {status}" for status, n in found["counts"].items()), end=". ")
        print("A property test is no proof.")
    if args.report is not None:
        note("Drawing the report")
        html, folder = page(found), make_folder(args.report)
        write_text(folder / "report.json", json.dumps(found, indent=1, allow_nan=False) + "\n")
        write_text(folder / "report.html", html)
        note(f"Wrote {folder / 'report.html'}")
    return 0 if found["passed"] else 1


def _list(claims: Sequence["Claim"], as_json: bool) -> None:
    header = ("id", "source", "evidence")
    rows = [(claim.id, claim.source, claim.evidence.label) for claim in claims]
    if as_json:
        print_json({"claims": [dict(zip(header, row, strict=True)) for row in rows]})
    else:
        print_table(header, rows, left=3)


def _summarise(outcomes: Sequence["Outcome"]) -> None:
    rows = [
        (o.claim.id, o.claim.source, o.status, o.claim.evidence.label, f"{o.cases:,}")
        for o in outcomes
    ]
    print_table(("claim", "source", "status", "evidence", "cases"), rows, left=4)
    for outcome in outcomes:
        if outcome.status == "failed":
            for witness in outcome.witnesses:
                print(printable(f"\n{outcome.claim.id} failed: {witness.message}"))
                if witness.case:
                    print(printable(f"  on {witness.case}"))
