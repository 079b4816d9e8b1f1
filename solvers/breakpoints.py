"""The breakpoints of C(p, q), from one sort and a few passes over arrays.

A point is held as high = 1 + a, low = 1 − b and its gain, P less the lossless acceptance. Each
is a sum of terms of one sign, so it keeps its precision when ratios reach 1e±300.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mentored.solvers.inputs import Array


class Side(NamedTuple):
    """The distinct ratios on one side of 1, from 1 itself outward."""

    ratios: Array
    masses: Array  # the target's, on each ratio; 0 for the first
    beyond: Array  # the target's mass farther out than each ratio
    gains: Array  # the gain at which the clamp meets each ratio


class Table(NamedTuple):
    """Both sides, and their breakpoints merged in order. A point may be there twice."""

    upper: Side
    lower: Side
    gains: Array
    highs: Array
    lows: Array
    met: NDArray[np.intp]  # the last upper ratio met at each point; the lower is the index less it
    outside: float  # the draft's mass where the target has none


def tabulate(draft: Array, target: Array, beyond_support: bool) -> Table:
    outside = 0.0
    if not target.all():
        allowed = target > 0
        outside, draft, target = float(draft[~allowed].sum()), draft[allowed], target[allowed]
    # One block, because touching fresh pages for each array costs as much as the sort.
    block = np.empty((8, len(target) + 2))
    upper, lower = _sides(draft, target, block[:4])
    # Both sides move the same mass; rounding must not let one finish before the other.
    last = upper.gains[-1] + outside
    if len(lower.gains) > 1:
        lower.gains[min(lower.gains.searchsorted(last), len(lower.gains) - 1) :] = last
    count = len(lower.gains)
    if not beyond_support:
        count = int(lower.gains.searchsorted(upper.gains[-1], "right"))
    lower_gains = lower.gains[1:count]
    gains, highs, lows, both = block[4:, : len(upper.gains) + count - 1]
    np.concatenate([upper.gains, lower_gains], out=both)
    order = both.argsort(kind="stable")  # a merge of two sorted runs; upper ratios win ties
    both.take(order, out=gains, mode="clip")
    between = np.interp(lower_gains, upper.gains, upper.ratios, right=np.inf)
    np.concatenate([upper.ratios, between], out=both).take(order, out=highs, mode="clip")
    # Negating makes `interp` take the first of tied gains, not the last.
    between = np.interp(-upper.gains, -lower.gains[::-1], lower.ratios[::-1])
    np.concatenate([between, lower.ratios[1:count]], out=both).take(order, out=lows, mode="clip")
    met = np.maximum.accumulate(np.multiply(order, order < len(upper.gains), out=order), out=order)
    return Table(upper, lower, gains, highs, lows, met, outside)


def _sides(draft: Array, target: Array, block: Array) -> tuple[Side, Side]:
    unsorted, ratios, masses = block[0, 2:], block[2, 2:], block[3, 2:]
    order = np.divide(draft, target, out=unsorted).argsort()
    unsorted.take(order, out=ratios, mode="clip")
    target.take(order, out=masses, mode="clip")
    new = ratios[1:] != ratios[:-1]
    if not new.all():
        starts = np.flatnonzero(np.concatenate([[True], new]))
        ratios, masses = ratios[starts], np.add.reduceat(masses, starts)
    below = int(ratios.searchsorted(1.0))
    # With nothing below 1, only rounding puts anything above it.
    above = int(ratios.searchsorted(1.0, "right")) if below else len(ratios)
    upper, lower = block[:, below + 1 :][:, : len(ratios) - above + 1], block[:, : below + 1]
    for rows, ticks in ((upper, slice(above, None)), (lower, slice(below))):
        step = 1 if rows is upper else -1
        rows[0, 1:], rows[1, 1:] = ratios[ticks][::step], masses[ticks][::step]
    return _side(upper), _side(lower)


def _side(rows: Array) -> Side:
    """Complete a side whose ratios and masses are filled in."""
    ratios, masses, beyond, gains = side = Side(*rows)
    ratios[0], masses[0], beyond[-1], gains[0] = 1, 0, 0, 0
    masses[:0:-1].cumsum(out=beyond[:-1][::-1])
    steps = np.subtract(ratios[1:], ratios[:-1], out=gains[1:])
    np.multiply(np.abs(steps, out=steps), beyond[:-1], out=steps).cumsum(out=steps)
    return side
