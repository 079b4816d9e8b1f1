"""The breakpoints of C(p, q), from one sort and a few passes over arrays.

A point is held as high = 1 + a, low = 1 − b and its gain, P less the lossless acceptance. Each
is a sum of terms of one sign, so it keeps its precision when ratios reach 1e±300.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mentored.solvers._inputs import Array


class Side(NamedTuple):
    """The distinct ratios on one side of 1, from 1 itself outward."""

    ratios: Array
    masses: Array  # the target's, on each ratio after the first
    beyond: Array  # the target's mass farther out than each ratio
    gains: Array  # the gain at which the clamp meets each ratio


class Table(NamedTuple):
    """Both sides, and their breakpoints merged in order. A point may be there twice."""

    upper: Side
    lower: Side
    gains: Array
    highs: Array
    lows: Array
    outside: float  # the draft's mass where the target has none

    def freed(self, high: Array, low: Array) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """How many ratios of each side lie within [low, high]."""
        rising = self.lower.ratios[::-1]
        above = self.upper.ratios.searchsorted(high, "right") - 1
        return above, len(rising) - 1 - rising.searchsorted(low)


def tabulate(draft: Array, target: Array, beyond_support: bool) -> Table:
    outside = 0.0
    if not target.all():
        allowed = target > 0
        outside, draft, target = float(draft[~allowed].sum()), draft[allowed], target[allowed]
    ratios, masses = _ticks(draft / target, target)
    below, above = ratios.searchsorted(1.0), ratios.searchsorted(1.0, "right")
    if not below:  # only rounding sets the two apart
        above = np.intp(len(ratios))
    upper = _side(ratios[above:], masses[above:])
    lower = _side(ratios[:below][::-1], masses[:below][::-1])
    # Both sides move the same mass; rounding must not let one finish before the other.
    last = upper.gains[-1] + outside
    np.minimum(lower.gains, last, out=lower.gains)
    if below:
        lower.gains[-1] = last
    count = len(lower.gains)
    if not beyond_support:
        count = int(lower.gains.searchsorted(upper.gains[-1], "right"))
    lower_gains = lower.gains[1:count]
    # Where gains tie, upper ratios go first. Negating makes `interp` take the first of a tie.
    lows = np.interp(-upper.gains, -lower.gains[::-1], lower.ratios[::-1])
    highs = np.interp(lower_gains, upper.gains, upper.ratios, right=np.inf)
    gains = np.concatenate([upper.gains, lower_gains])
    order = gains.argsort(kind="stable")  # a merge: there are two sorted runs
    highs = np.concatenate([upper.ratios, highs])[order]
    lows = np.concatenate([lows, lower.ratios[1:count]])[order]
    return Table(upper, lower, gains[order], highs, lows, outside)


def _ticks(ratios: Array, masses: Array) -> tuple[Array, Array]:
    order = ratios.argsort()
    ratios, masses = ratios[order], masses[order]
    new = ratios[1:] != ratios[:-1]
    if new.all():
        return ratios, masses
    starts = np.flatnonzero(np.concatenate([[True], new]))
    return ratios[starts], np.add.reduceat(masses, starts)


def _side(ratios: Array, masses: Array) -> Side:
    ratios = np.concatenate([[1.0], ratios])
    beyond, gains = np.zeros(len(ratios)), np.zeros(len(ratios))
    np.cumsum(masses[::-1], out=beyond[:-1][::-1])
    np.cumsum(np.abs(ratios[1:] - ratios[:-1]) * beyond[:-1], out=gains[1:])
    return Side(ratios, masses, beyond, gains)
