"""The breakpoints of C(p, q): the paper's Algorithms 1 and 2, with ties and zeros."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from mentored.reference._numbers import ONE, ZERO, Real, Vector, by_size


class Tick(NamedTuple):
    """A value of p/q, and the target's mass on the tokens that have it."""

    ratio: Fraction
    mass: Fraction


@dataclass(frozen=True, slots=True)
class Breakpoint:
    """A point (a, b) of the curve, with the target's mass on the tokens that are still clamped."""

    a: Real
    b: Fraction
    acceptance: Fraction
    target_above: Fraction  # q(A), where p > (1 + a)q
    target_below: Fraction  # q(B), where p < (1 − b)q

    def _advanced(self, gain: Fraction, above: Fraction, below: Fraction) -> "Breakpoint":
        """The point on this one's segment that accepts `gain` > 0 more: the paper's (54)."""
        a = self.a + gain / self.target_above if self.target_above else math.inf
        b = self.b + gain / self.target_below
        return Breakpoint(a, b, self.acceptance + gain, above, below)

    def _along(self, gain: Fraction) -> "Breakpoint":
        return self._advanced(gain, self.target_above, self.target_below) if gain else self


def walk(
    draft: Vector, target: Vector, beyond_support: bool
) -> tuple[list[Breakpoint], list[list[Tick]]]:
    """Every breakpoint in order, and the ticks that stop being clamped at each."""
    ticks = _ticks(draft, target)
    # Both are stacks, with the ratio nearest to 1 on top.
    above = [tick for tick in reversed(ticks) if tick.ratio > 1]
    below = [tick for tick in ticks if tick.ratio < 1]
    point = Breakpoint(ZERO, ZERO, sum(map(min, draft, target), ZERO), _mass(above), _mass(below))
    points, freed = [point], list[list[Tick]]([[]])
    while below and (above or beyond_support):
        to_upper = (above[-1].ratio - 1 - point.a) * point.target_above if above else math.inf
        to_lower = (ONE - point.b - below[-1].ratio) * point.target_below
        gain = to_upper if isinstance(to_upper, Fraction) and to_upper < to_lower else to_lower
        upper = [above.pop()] if gain == to_upper else []
        lower = [below.pop()] if gain == to_lower else []
        point = point._advanced(
            gain,
            point.target_above - upper[0].mass if upper else point.target_above,
            point.target_below - lower[0].mass if lower else point.target_below,
        )
        points.append(point)
        freed.append(upper + lower)
    return points, freed


def _ticks(draft: Vector, target: Vector) -> list[Tick]:
    """The distinct ratios on the target's support, in increasing order."""
    tokens = [Tick(p / q, q) for p, q in zip(draft, target, strict=True) if q]
    ticks: list[Tick] = []
    for tick in sorted(tokens, key=lambda token: by_size(token.ratio)):
        if ticks and ticks[-1].ratio == tick.ratio:
            ticks[-1] = Tick(tick.ratio, ticks[-1].mass + tick.mass)
        else:
            ticks.append(tick)
    return ticks


def _mass(ticks: list[Tick]) -> Fraction:
    return sum((tick.mass for tick in ticks), ZERO)
