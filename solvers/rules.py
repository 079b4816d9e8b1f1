"""Every token-level rule in float64."""

from bisect import bisect_left

import numpy as np

from mentored.solvers.curve import Curve
from mentored.solvers.inputs import Array, pair
from mentored.solvers.solution import Solution, residual
from mentored.spec.errors import MentoredError, shown
from mentored.spec.rules import Rule


def solve(draft: object, target: object, rule: Rule) -> Solution:
    """The solution for any rule but `diversed`."""
    value = float(rule.value)
    match rule.name:
        case "odds":
            return Curve(draft, target).at_odds(value)
        case "acceptance":
            return Curve(draft, target).at_acceptance(value)
        case _ if rule.divergence is not None:
            return Curve(draft, target).at_budget(rule.divergence, value)
    p, q = pair(draft, target)
    allowed = q > 0
    match rule.name:
        case "lossless":
            pi = q.copy()
        case "ensemble":
            drafted = p * allowed / p[allowed].sum() if p[allowed].any() else q
            pi = value * drafted + (1 - value) * q
        case "lenience":
            with np.errstate(all="ignore"):
                kept = np.where(allowed, np.minimum(p, q / value), 0)
            pi = kept + (p - kept).sum() * residual(p, q)
        case "boosted" if rule.alpha is not None:
            alpha = float(rule.alpha) if p[allowed].all() else 0.0
            pi = _carved(p, q, p**alpha * q ** (1 - alpha), value)
        case _:
            raise MentoredError(f"the float64 solver has no rule {shown(rule.name)}")
    ratios = pi[allowed] / q[allowed]
    a, b = max(0.0, float(ratios.max()) - 1), max(0.0, 1 - float(ratios.min()))
    return Solution(p, q, min(1.0, float(np.minimum(p, pi).sum())), a, b, lambda: pi)


def _carved(p: Array, q: Array, guide: Array, budget: float) -> Array:
    """The TV-optimal π nearest the guide: each side is clamp(λ·guide) between q and p."""
    rising, falling = (p > q) & (q > 0), p < q
    moved = min(budget, float((p - q)[rising].sum()))
    pi = q.copy()
    if moved:
        pi[rising] = _filled(guide[rising], q[rising], p[rising], q[rising].sum() + moved)
        pi[falling] = _filled(guide[falling], p[falling], q[falling], q[falling].sum() - moved)
    return pi


def _filled(guide: Array, low: Array, high: Array, total: float) -> Array:
    """clamp(λ·guide, low, high) with the given sum. It is linear between the levels below."""
    with np.errstate(over="ignore"):
        levels = np.sort(np.concatenate([[0.0, np.inf], low / guide, high / guide]))

    def at(level: float) -> Array:
        return np.clip(level * guide, low, high)

    index = bisect_left(levels, total, 1, len(levels) - 1, key=lambda level: at(level).sum())
    before, after = at(levels[index - 1]), at(levels[index])
    room = (after - before).sum()
    share = min(max((total - before.sum()) / room, 0.0), 1.0) if room else 0.0
    return before + float(share) * (after - before)
