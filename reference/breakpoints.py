"""The breakpoints of C(p, q): the paper's Algorithms 1 and 2, with ties and zeros."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from mentored.reference.numbers import ZERO, Real, Vector, by_size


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

    def _along(self, gain: Fraction) -> "Breakpoint":
        """The point on this one's segment that accepts `gain` more: the paper's (54)."""
        if not gain:
            return self
        above, below = self.target_above, self.target_below
        a = self.a + gain / above if above else math.inf
        return Breakpoint(a, self.b + gain / below, self.acceptance + gain, above, below)


def walk(
    draft: Vector, target: Vector, beyond_support: bool
) -> tuple[list[Breakpoint], list[list[Tick]]]:
    """Every breakpoint in order, and the ticks that stop being clamped at each."""
    ticks = _ticks(draft, target)
    # Both are stacks, with the ratio nearest to 1 on top.
    above = [tick for tick in reversed(ticks) if tick.ratio > 1]
    below = [tick for tick in ticks if tick.ratio < 1]
    a: Real = ZERO
    b, acceptance = ZERO, sum(map(min, draft, target), ZERO)
    q_above, q_below = _mass(above), _mass(below)
    points, freed = [Breakpoint(a, b, acceptance, q_above, q_below)], list[list[Tick]]([[]])
    # The acceptance at which each side meets its next tick.
    upper = acceptance + (above[-1].ratio - 1) * q_above if above else None
    lower = acceptance + (1 - below[-1].ratio) * q_below if below else None
    while lower is not None and (upper is not None or beyond_support):
        reached = lower if upper is None else min(upper, lower)
        gain, acceptance, met = reached - acceptance, reached, []
        if reached == upper:
            met.append(tick := above.pop())
            a, q_above = tick.ratio - 1, q_above - tick.mass
            upper = reached + (above[-1].ratio - tick.ratio) * q_above if above else None
        else:
            a = a + gain / q_above if q_above else math.inf
        if reached == lower:
            met.append(tick := below.pop())
            b, q_below = 1 - tick.ratio, q_below - tick.mass
            lower = reached + (tick.ratio - below[-1].ratio) * q_below if below else None
        else:
            b += gain / q_below
        points.append(Breakpoint(a, b, acceptance, q_above, q_below))
        freed.append(met)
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
