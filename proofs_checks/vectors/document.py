"""The vectors file: each case's inputs, with the oracle's answers."""

import json
import math
from dataclasses import asdict
from fractions import Fraction
from importlib.resources import files
from typing import Any

from mentored.proofs_checks.vectors.cases import FAULTS, Case, cases
from mentored.reference import Curve, Rounded, mentor
from mentored.reference.verification import outcome

VERSION = 1


def document() -> dict[str, Any]:
    schema = files(__package__).joinpath("schema.json").read_text(encoding="utf-8")
    return {
        "version": VERSION,
        "faults": FAULTS,
        "cases": [_entry(case) for case in cases()],
        "schema": json.loads(schema),
    }


def _entry(case: Case) -> dict[str, Any]:
    entry = {**asdict(case), "catches": case.catches.split()}
    if any(math.isnan(mass) for row in case.target for mass in row):
        target = [[None if math.isnan(mass) else mass for mass in row] for row in case.target]
        return {**entry, "target": target, "positions": [], "outcome": None}
    draft, target_laws = (
        [[Fraction(mass) for mass in row] for row in rows] for rows in (case.draft, case.target)
    )
    accepted, next_token = outcome(
        case.draft_tokens,
        draft,
        target_laws,
        case.rule,
        case.uniforms,
        case.last_uniform,
        verification=case.verification,
    )
    return {
        **entry,
        "positions": [_position(p, q, case.rule) for p, q in zip(draft, target_laws, strict=False)],
        "outcome": {"accepted": accepted, "next_token": next_token},
    }


def _position(draft: list[Fraction], target: list[Fraction], rule: str) -> dict[str, Any]:
    pi = mentor(draft, target, rule)
    is_rational = not any(isinstance(mass, Rounded) for mass in pi)
    return {
        "distribution": [float(mass) for mass in pi],
        "exact_distribution": [str(mass) for mass in pi] if is_rational else None,
        "breakpoints": [
            {"a": str(point.a), "b": str(point.b), "acceptance": str(point.acceptance)}
            for point in Curve(draft, target).breakpoints
        ],
    }
