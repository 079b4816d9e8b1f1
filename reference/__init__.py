"""The exact oracle, in `Fraction` and mpmath.

Rational answers are `Fraction`s. The others are computed by mpmath to `digits` places and come
back as `Rounded`, a `Fraction` that says so. An infinite divergence is `math.inf`.
"""

from mentored.reference._breakpoints import Breakpoint
from mentored.reference._curve import Curve
from mentored.reference._divergences import divergence
from mentored.reference._generators import Generator
from mentored.reference._numbers import Rounded
from mentored.reference._rules import mentor
from mentored.reference._sequences import sequence_law
from mentored.reference._solution import Solution

__all__ = [
    "Breakpoint",
    "Curve",
    "Generator",
    "Rounded",
    "Solution",
    "divergence",
    "mentor",
    "sequence_law",
]
