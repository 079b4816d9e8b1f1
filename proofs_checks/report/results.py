"""Outcomes as plain data, which the JSON and the page both show."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import mentored
from mentored.proofs_checks.runner import Outcome

FORMAT_VERSION = 1

PAPER = (
    "Tran-Thien and Nock, “Mentored Decoding: Faster Inference meets Boosting”, arXiv 2609.30474v1"
)

NOT_CHECKABLE = {
    "Remark 4.3": "It compares Theorem 4.2 with another paper's analysis, and asserts no inequality"
    " of its own.",
    "Remark 6.3": "It is a qualitative discussion of how weak the correlation assumption is.",
    "Section 5, running times": "Orders of growth cannot be checked on finitely many cases. The"
    " number of breakpoints is checked, and times belong to a benchmark.",
}


def results(outcomes: Sequence[Outcome], seed: int, examples: int) -> dict[str, Any]:
    """The JSON object of `mentored check`."""
    counts = Counter(outcome.status for outcome in outcomes)
    return {
        "version": FORMAT_VERSION,
        "mentored": mentored.__version__,
        "paper": PAPER,
        "seed": seed,
        "examples": examples,
        "passed": not counts["failed"],
        "counts": {status: counts[status] for status in ("holds", "refuted", "failed")},
        "claims": [_claim(outcome) for outcome in outcomes],
        "not_checkable": [{"source": s, "reason": why} for s, why in NOT_CHECKABLE.items()],
    }


def _claim(outcome: Outcome) -> dict[str, Any]:
    claim = outcome.claim
    return {
        "id": claim.id,
        "source": claim.source,
        "statement": claim.statement,
        "status": outcome.status,
        "evidence": claim.evidence.label,
        "cases": outcome.cases,
        "tried": outcome.tried,
        "counterexamples": [asdict(witness) for witness in outcome.witnesses],
        "repaired_by": claim.repaired_by,
        "largest_gaps": outcome.gaps,
        "least_slacks": {
            name: {"slack": slack, "case": case} for name, (slack, case) in outcome.slacks.items()
        },
        "check": _location(claim.check),
        "code": [_location(code) for code in claim.code],
        "seconds": round(outcome.seconds, 2),
    }


def _location(code: Callable[..., object]) -> str:
    """`reference/boosting.py: boost`, as in the repository, wherever the package is installed."""
    module = inspect.getmodule(code)
    path = code.__module__.removeprefix("mentored.").replace(".", "/")
    path = path if not path.startswith("_") else f"mentored/{path}"
    return f"{path}{'/__init__' if hasattr(module, '__path__') else ''}.py: {code.__qualname__}"
