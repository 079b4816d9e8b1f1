"""The sentence that states a rule's bound is true of the oracle's π."""

import re
from fractions import Fraction
from itertools import product

import pytest

from mentored.reference import divergence, mentor
from mentored.spec.bounds import drift_bound
from mentored.spec.rules import parse_rule

GREEDY_RULES = [
    *(f"{name}=0.05" for name in ("kl", "reverse_kl", "chi2", "reverse_chi2", "hellinger")),
    *("amari(-1)=0.05", "amari(3/2)=0.05", "tv=0.1", "tv2=0.2", "boosted=0.1", "ensemble=0.3"),
    "lenience=0.8",
]


def coin(chance):
    return [Fraction(chance), 1 - Fraction(chance)]


def stated(rule, greedy):
    sentence = drift_bound(parse_rule(rule), greedy)
    return Fraction(re.search(r"within (\S+) of" if greedy else r"≤ (\S+)", sentence)[1])


@pytest.mark.parametrize("rule", GREEDY_RULES)
def test_a_greedy_token_is_as_near_the_best_as_stated(rule):
    gaps = []
    for draft, target in product(
        map(coin, ("0.01", "0.1")), (f"{n}/100" for n in range(51, 90, 4))
    ):
        target, pi = coin(target), mentor(draft, coin(target), rule, digits=10)
        gaps.append(target[0] - target[1] if pi[1] > pi[0] else 0)
    assert stated(rule, greedy=True) / 3 < max(gaps) <= stated(rule, greedy=True)


@pytest.mark.parametrize("odds", ["1.001", "1.02", "2", "4", "10"])
def test_the_kl_of_an_odds_rule_is_rounded_up(odds):
    rule, draft = f"odds={odds}", coin("0.9999")
    targets = [coin(f"{n}/100") for n in range(1, 60)]
    most = max(float(divergence(mentor(draft, q, rule), q, "kl", digits=15)) for q in targets)
    assert most <= stated(rule, greedy=False) < 1.1 * most


@pytest.mark.parametrize(
    ("rule", "greedy", "words"),
    [
        ("odds=4", False, "within 4× the target's, KL ≤ 0.24 nats"),
        ("odds=4", True, "at least 1/4 as likely"),
        ("kl=1/3", False, "≤ 0.333334 a token"),
        ("kl=0.05", True, "within 0.32 of the target's best"),
        ("kl=1", True, "no bound"),
        ("amari(5)=0.01", True, "no bound"),
        ("acceptance=0.9", False, "no bound"),
        ("lenience=1e-20", False, "1e+20×"),
    ],
)
def test_the_words(rule, greedy, words):
    assert words in drift_bound(parse_rule(rule), greedy)
