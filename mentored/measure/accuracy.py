"""How often answers are right, and how that changes between two settings on the same items."""

import math
from collections.abc import Sequence
from typing import Any

from scipy.special import ndtri

GOAL = 0.05  # the margin within which a change in accuracy counts as known

_Z = float(ndtri(0.975))


def wilson_interval(right: int, items: int) -> tuple[float, float]:
    from scipy.stats import binomtest

    low, high = binomtest(right, items).proportion_ci(method="wilson")
    return float(low), float(high)


def paired_interval(gained: int, lost: int, items: int) -> tuple[float, float]:
    """For a change in accuracy (Agresti and Min, 2005). It is not empty when no answer changes."""
    gains, losses, total = gained + 0.5, lost + 0.5, items + 2
    margin = _Z * math.sqrt(gains + losses - (gains - losses) ** 2 / total) / total
    centre = (gains - losses) / total
    return max(-1, centre - margin), min(1, centre + margin)


def accuracy_fields(right: Sequence[bool], baseline: Sequence[bool]) -> dict[str, Any]:
    items, pairs = len(right), list(zip(right, baseline, strict=True))
    gained, lost = pairs.count((True, False)), pairs.count((False, True))
    return {
        "accuracy": sum(right) / items,
        "accuracy_interval": wilson_interval(sum(right), items),
        "accuracy_change": (gained - lost) / items,
        "accuracy_change_interval": paired_interval(gained, lost, items),
        "gained": gained,
        "lost": lost,
    }


def more_items(gained: int, lost: int, items: int) -> int:
    """How many more would bring the change within ±`GOAL`, if answers went on changing as often."""
    changed, net = (gained + lost + 1) / (items + 2), (gained - lost) / (items + 2)
    return max(0, math.ceil((_Z / GOAL) ** 2 * (changed - net**2)) - 2 - items)
