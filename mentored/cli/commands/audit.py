"""Test an engine's verifier against the exact oracle.

With no adapter, the function is called as f(draft_tokens, draft_probs, target_probs) and returns
(accepted, next_token). Exits with 1 if there is a finding.
"""

import argparse
import json
from functools import partial
from typing import TYPE_CHECKING

from mentored.cli.output import note, print_json, print_table, printable

if TYPE_CHECKING:
    from mentored.proofs_checks.audit import Report

_OPTIONS = ("adapter", "verification", "seed", "samples", "device", "timeout", "skip")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("verifier", metavar="MODULE:FUNCTION", help="or FILE.py:FUNCTION; it is imported and run")
    add("--rule", help="the rule that it claims, such as lossless; without one, measure its drift")
    add("--adapter", help="how it is called: plain, padded, transformers, flashinfer, vllm, sglang")
    add("--verification", help="token, block or target-only (default: either of the first two)")
    add("--seed", type=int, help="which rows to draw (default: 0)")
    add("--samples", type=int, metavar="N", help="rows of each main probe (default: 20000)")
    add("--device", help="where its tensors live (default: cpu)")
    add("--timeout", type=float, metavar="SECONDS", help="for one call (default: 20)")
    add(
        "--skip",
        action="extend",
        type=lambda names: names.replace(",", " ").split(),
        metavar="PROBES",
        help="probes to leave out, such as float16,bfloat16",
    )
    add("--report", metavar="DIR", help="write audit.html and audit.json there")


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from mentored.files.atomic import check_writable_folder, make_folder, write_text
    from mentored.proofs_checks.audit import audit_verifier
    from mentored.proofs_checks.audit.page import page

    if args.report is not None:
        check_writable_folder(args.report)
    options = {name: value for name in _OPTIONS if (value := getattr(args, name)) is not None}
    progress = partial(tqdm, unit="probe", leave=False, disable=None)
    report = audit_verifier(args.verifier, args.rule, progress=progress, **options)
    if args.json:
        print_json(report.to_json())
    else:
        _show(report)
    if args.report is not None:
        folder = make_folder(args.report)
        write_text(folder / "audit.json", json.dumps(report.to_json(), indent=1) + "\n")
        write_text(folder / "audit.html", page(report))
        note(f"Wrote {folder / 'audit.html'}")
    return 0 if report.passed else 1


def _show(report: "Report") -> None:
    from mentored.proofs_checks.audit.page import drift_table, probe_table

    for table in (probe_table(report), drift_table(report)):
        if table.rows:
            print_table(table.header, table.rows, table.left)
            print()
    print(printable(str(report)))
