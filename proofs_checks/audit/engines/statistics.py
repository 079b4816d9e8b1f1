"""Tests of a count whose every trial has a chance within a band, given all the trials before it.

How often a context arises depends on the text, and under a rule the chance itself does, so a count
is not binomial. But a mean of likelihood ratios against the band's edge is a supermartingale, and
so ever reaches 1/level with probability at most `level` (Ville's inequality).
"""

import math
from bisect import bisect_left
from fractions import Fraction
from functools import cache

import numpy as np
from scipy.special import betaincinv, expit, logit

from mentored.proofs_checks.audit.probes import DIGITS
from mentored.proofs_checks.audit.statistics import POWER, allowed
from mentored.reference import mentor
from mentored.spec.rules import Rule

Band = tuple[float, float]

_SHIFTS = np.geomspace(0.01, 16, 20)  # of the log odds, in the alternatives


@cache
def band(target: float, rule: Rule) -> Band:
    """The least and the most that `rule` can give a token, whatever is drafted.

    The extremes are a draft that is sure of this token, and one that is sure of the others.
    """
    if target in (0, 1):
        return target, target
    if rule.name == "acceptance":  # it moves at most that much mass, from any tokens
        rule = Rule("tv", rule.value)
    split = Fraction(target), 1 - Fraction(target)
    least, most = (float(mentor(sure, split, rule, digits=DIGITS)[0]) for sure in ((0, 1), (1, 0)))
    return least, most


def evidence(hits: int, trials: int, limits: Band) -> float:
    """The log of the ratio, for too many hits or for too few. Each side is a test of its own."""
    hit, miss = _greatest_chances(limits)
    return max(_against(hits, trials, hit), _against(trials - hits, trials, miss))


def visible_bias(trials: int, limits: Band, level: float) -> float:
    """A chance that is further than this outside the band is caught with probability `POWER`."""

    def caught(most: float) -> float:
        counts = range(trials + 1)
        alarm = bisect_left(counts, -math.log(level), key=lambda n: _against(n, trials, most))
        return float(betaincinv(alarm, trials - alarm + 1, POWER)) if alarm <= trials else 1

    hit, miss = _greatest_chances(limits)
    return max(caught(hit) - limits[1], caught(miss) - (1 - limits[0]))


def _greatest_chances(limits: Band) -> tuple[float, float]:
    """Of a hit and of a miss, with room for an engine that computes in 16 bits."""
    (least, _), (_, most) = allowed(np.array(limits), "float16")
    return most, 1 - least


def _against(hits: int, trials: int, most: float) -> float:
    if most >= 1:
        return -math.inf
    odds = logit(most) + _SHIFTS
    ratios = hits * np.log(expit(odds) / most) + (trials - hits) * np.log(expit(-odds) / (1 - most))
    return float(np.logaddexp.reduce(ratios) - math.log(len(_SHIFTS)))
