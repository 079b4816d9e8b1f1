"""Where an increasing cost meets a budget, rounded toward the start."""

import math
from collections.abc import Callable

EPSILON = 2.0**-52


def last_within(cost: Callable[[float], float], budget: float, resolution: float) -> float:
    """The greatest t in [0, 1] whose cost is within the budget, or 0.

    This is the Illinois method with bisection as a guard. Unlike scipy's root finders, it takes
    infinite costs and always ends on the side that keeps the budget.
    """
    margin = 16 * EPSILON * budget  # a cost within this of the aim is good enough
    aim = budget - 2 * margin
    low, high = 0.0, 1.0
    under, over = cost(low) - aim, cost(high) - aim
    if over <= margin:
        return high
    if under >= -margin:
        return low
    moved_low = None
    widths: list[float] = []
    while high - low > resolution + 2 * EPSILON * high:
        widths.append(high - low)
        t = low + (high - low) * (under / (under - over)) if over < math.inf else low
        if not low < t < high or (len(widths) > 4 and 2 * widths[-1] > widths[-5]):
            t = (low + high) / 2
        excess = cost(t) - aim
        if abs(excess) <= margin:
            return t
        if excess < 0:
            low, under, over = t, excess, over / 2 if moved_low is True else over
        else:
            high, over, under = t, excess, under / 2 if moved_low is False else under
        moved_low = excess < 0
    return low
