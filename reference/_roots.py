"""Where an increasing cost meets a budget: exactly if that is rational, else just before."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from math import isqrt

from mentored.reference._numbers import ONE, ZERO, Real, Rounded, height

Cost = Callable[[Fraction], Real]

_MOST_EXTRA_BITS = 4096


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


def last_within(cost: Cost, budget: Budget, bits: int) -> Fraction:
    """The greatest t in [0, 1] with cost(t) within the budget, given that cost(0) is.

    An answer that is not exact is `Rounded`, and short of the true one by about 2^−bits.
    """
    if budget.excess(cost(ONE)) <= 0:
        return ONE
    # A rational root is no longer than the coefficients behind it, and a bracket twice as fine
    # as its length holds no other fraction so short.
    samples = [budget.amount, cost(ZERO), cost(Fraction(1, 3)), cost(Fraction(1, 2))]
    lengths = [height(sample) for sample in samples if type(sample) is Fraction]
    extra = min(2 * sum(lengths), _MOST_EXTRA_BITS) if len(lengths) == len(samples) else 0
    steps = 1 << (bits + extra)
    last = last_whole(lambda step: budget.excess(cost(Fraction(step, steps))), steps)
    low, high = Fraction(last, steps), Fraction(last + 1, steps)
    candidates = [low.limit_denominator(isqrt(steps) // 2)]
    under, over = cost(low), cost(high)
    if type(under) is Fraction and type(over) is Fraction:  # the chord is exact on a linear piece
        candidates.append(low + (budget.amount - under) / (over - under) / steps)
    for t in candidates:
        if low <= t < high and type(spent := cost(t)) is Fraction and spent == budget.amount:
            return Fraction(t)
    return Rounded(last >> extra, 1 << bits)


def last_whole(excess: Callable[[int], Real], steps: int) -> int:
    """The last whole number with excess ≤ 0: the Illinois method, with bisection as a guard."""
    low, high = 0, steps
    under, over = excess(low), excess(high)
    widths: list[int] = []
    moved_low = None
    while high - low > 1:
        widths.append(high - low)
        stalled = len(widths) > 3 and 2 * widths[-1] > widths[-4]
        if stalled or isinstance(under, float) or isinstance(over, float) or under >= over:
            step = (low + high) // 2
        else:
            step = min(max(low + (high - low) * under // (under - over), low + 1), high - 1)
        value = excess(step)
        if value <= 0:
            low, under, over = step, value, over / 2 if moved_low is True else over
        else:
            high, over, under = step, value, under / 2 if moved_low is False else under
        moved_low = value <= 0
    return low
