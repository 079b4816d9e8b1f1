"""Where an increasing cost meets a budget: exactly if that is rational, else just before."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from math import isqrt

from mentored.reference.numbers import ONE, Real, Rounded

Cost = Callable[[Fraction], Real]
Divisor = Callable[[Fraction], Fraction]


@dataclass(frozen=True)
class Budget:
    amount: Fraction
    digits: int

    def excess(self, cost: Real) -> Real:
        """Above 0 unless `cost` is surely within the budget, its own rounding included."""
        if isinstance(cost, float):
            return cost
        if isinstance(cost, Rounded):
            return cost - self.amount + self.amount / 10**self.digits if self.amount else ONE
        return cost - self.amount


def last_within(cost: Cost, budget: Budget, bits: int, span: int, divisor: Divisor) -> Fraction:
    """The greatest t in [0, 1] with cost(t) within the budget, given that cost(0) is.

    It is exact if it is a short fraction, or a rational root of a cost that is a quadratic, perhaps
    over `divisor`. Otherwise it is `Rounded`, and short of the true one by about
    2^−bits times the larger of t and 2^−span.
    """
    if budget.excess(cost(ONE)) <= 0:
        return ONE
    steps = 1 << (bits + span)
    last = last_whole(lambda step: budget.excess(cost(Fraction(step, steps))), steps, bits)
    low = Fraction(last, steps)
    candidates = [low.limit_denominator(10 ** (budget.digits // 3))]
    # Three points just to one side of the root: a kink may lie at the root itself.
    first = last + 1 if last + 3 < steps else last - 2
    nearby = [Fraction(first + i, steps) for i in range(3)]
    costs = [spent for t in nearby if type(spent := cost(t)) is Fraction]
    if len(costs) == len(nearby):
        excesses = [spent - budget.amount for spent in costs]
        cleared = [excess * divisor(t) for excess, t in zip(excesses, nearby, strict=True)]
        candidates += [(first + x) / steps for ys in (excesses, cleared) for x in _zeros(*ys)]
    for t in sorted(candidates, reverse=True):
        if low <= t < 1 and type(spent := cost(t)) is Fraction and spent == budget.amount:
            return Fraction(t)
    return Rounded(low)


def _zeros(y0: Fraction, y1: Fraction, y2: Fraction) -> list[Fraction]:
    """The rational zeros of the parabola through (0, y0), (1, y1) and (2, y2)."""
    bend = (y0 - 2 * y1 + y2) / 2
    slope = y1 - y0 - bend
    if not bend:
        return [-y0 / slope] if slope else []
    square = abs(slope**2 - 4 * bend * y0)
    root = Fraction(isqrt(square.numerator), isqrt(square.denominator))
    return [(x - slope) / (2 * bend) for x in (root, -root)] if root**2 == square else []


def last_whole(excess: Callable[[int], Real], steps: int, bits: int) -> int:
    """The last whole number with excess ≤ 0, right in its first `bits` bits and never above.

    This is the Illinois method, with bisection as a guard.
    """
    low, high = 0, steps
    under, over = excess(low), excess(high)
    widths: list[int] = []
    moved_low = None
    while high - low > (unit := max(1, low >> bits)):
        widths.append(high - low)
        stalled = len(widths) > 3 and 2 * widths[-1] > widths[-4]
        if stalled and 0 < low < high >> 8:  # the root's order of magnitude is still unknown
            step = isqrt(low * high)
        elif stalled or isinstance(under, float) or isinstance(over, float) or under >= over:
            step = (low + high) // 2
        else:
            step = low + (high - low) * under // (under - over)
            step = max(min(step, high - unit), low + unit)
        value = excess(step)
        if value <= 0:
            low, under, over = step, value, over / 2 if moved_low is True else over
        else:
            high, over, under = step, value, under / 2 if moved_low is False else under
        moved_low = value <= 0
    return low
