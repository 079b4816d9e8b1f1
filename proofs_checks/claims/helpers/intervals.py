"""Interval arithmetic, for inequalities between irrational numbers."""

from fractions import Fraction
from typing import Any

import mpmath

from mentored.proofs_checks.trial import Trial

intervals = mpmath.ctx_iv.MPIntervalContext()  # our own, so that mpmath.iv keeps its precision
intervals.dps = 40


def interval(x: Fraction | int) -> Any:
    return intervals.mpf(x.numerator) / x.denominator


def below(trial: Trial, value: Any, bound: Any, what: str) -> None:
    """Require value ≤ bound. It passes or fails only if that is certain; a tie is not counted."""
    if value.b <= bound.a:
        trial.at_most(mpmath.mpf(value.b), mpmath.mpf(bound.a), what, slack=True)
    elif value.a > bound.b:
        trial.at_most(mpmath.mpf(value.a), mpmath.mpf(bound.b), what)
    else:
        trial.trivial()
