"""A mentored distribution, with the r and s that emit it (the paper's Lemma 3.2)."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cached_property

from mentored.reference.divergences import summed
from mentored.reference.generators import as_generator
from mentored.reference.numbers import ONE, ZERO, Real, Rounded, Vector, normalised


class Solution:
    """π for one draft and target. Queries and `mentored.solve` make these.

    1 + a and 1 − b are the greatest and the least ratio of π to the target.
    """

    def __init__(
        self,
        draft: Vector,
        target: Vector,
        a: Real,
        b: Fraction,
        acceptance: Fraction,
        distribution: Callable[[], Vector],
        digits: int,
    ) -> None:
        self.draft, self.target = draft, target
        self.a, self.b, self.acceptance = a, b, acceptance
        self._distribution, self._digits = distribution, digits

    @cached_property
    def distribution(self) -> Vector:
        """π, which is built on first use so that a query stays O(log n)."""
        return self._distribution()

    @cached_property
    def keep(self) -> Vector:
        """r: the probability that each token is kept when drafted."""
        tokens = zip(self.draft, self.target, self.distribution, strict=True)
        return tuple(min(ONE, pi / p) if p else ONE if q else ZERO for p, q, pi in tokens)

    @cached_property
    def residual(self) -> Vector:
        """s: the law of the token that replaces a rejected one; π if none is ever rejected."""
        return residual(self.draft, self.distribution)

    @property
    def exact(self) -> bool:
        """False if π is a `Rounded` stand-in for the answer."""
        return not any(isinstance(mass, Rounded) for mass in self.distribution)

    def divergence(self, name: object) -> Real:
        """D_f(π‖target), for a name such as `"kl"`, a `Generator` or a convex function."""
        return summed(self.distribution, self.target, as_generator(name, self._digits))

    def __repr__(self) -> str:
        return f"Solution(acceptance={self.acceptance}, a={self.a}, b={self.b})"


def residual(draft: Vector, pi: Vector, weight: Fraction = ONE) -> Vector:
    """(weight·π − p)₊, normalised; π where that is empty."""
    excess = [max(ZERO, weight * mass - p) for p, mass in zip(draft, pi, strict=True)]
    return normalised(excess) if any(excess) else pi


def solution_of(draft: Vector, target: Vector, pi: Vector, digits: int) -> Solution:
    """The solution that emits a given π."""
    ratios = [mass / q for mass, q in zip(pi, target, strict=True) if q]
    strays = any(mass and not q for mass, q in zip(pi, target, strict=True))
    a = math.inf if strays else max(ratios) - 1
    acceptance = sum(map(min, draft, pi), ZERO)
    return Solution(draft, target, a, 1 - min(ratios), acceptance, lambda: pi, digits)
