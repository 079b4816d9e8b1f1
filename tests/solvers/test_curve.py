"""The float64 curve against the exact one."""

import math
from fractions import Fraction as F

import numpy as np
import pytest
from hypothesis import strategies as st

from mentored import reference, solve
from mentored.solvers import Curve
from tests.reference.cases import (
    NAMES,
    P,
    Q,
    answer_or_refusal,
    forall,
    junk,
    names,
    pairs,
    partway,
    reach,
    refused,
    rules,
    shares,
)


def floats(values):
    return np.array([float(value) for value in values])


def near(expected, tolerance=1e-12):
    return pytest.approx(floats(expected), rel=tolerance, abs=tolerance)


def assert_same(found, exact, tolerance=1e-12):
    assert found.distribution == near(exact.distribution, tolerance)
    assert found.acceptance == pytest.approx(float(exact.acceptance), abs=tolerance)
    emitted = found.draft * found.keep + (1 - found.acceptance) * found.residual
    assert emitted == near(exact.distribution, tolerance)


def both(pair, beyond=False):
    p, q = pair
    fast = Curve(floats(p), floats(q), beyond_support=beyond)
    return fast, reference.Curve(p, q, beyond_support=beyond)


@pytest.mark.parametrize("pair", [(P, Q), (P, P), ([0.5, 0.25, 0.25, 0], [0.25, 0.5, 0, 0.25])])
@pytest.mark.parametrize("beyond", [False, True])
def test_breakpoints(pair, beyond):
    fast, exact = both(pair, beyond)
    assert len(fast.breakpoints) == len(exact.breakpoints)
    for found, expected in zip(fast.breakpoints, exact.breakpoints, strict=True):
        assert np.array(found) == near(getattr(expected, field) for field in found._fields)


@forall(pairs(extreme=True), shares, st.booleans(), examples=300)
def test_queries(pair, share, beyond):
    fast, exact = both(pair, beyond)
    for query, value in (
        ("at_acceptance", partway(*pair, share, 1 if beyond else None)),
        ("at_a", 3 * share),
        ("at_b", share * F(9, 10)),
        ("at_odds", 1 + 9 * share),
    ):
        found, expected = getattr(fast, query)(float(value)), getattr(exact, query)(value)
        assert_same(found, expected)
        assert np.all(found.distribution[fast.target == 0] == 0) or beyond


@forall(pairs(extreme=True), st.sampled_from([2, 10**6, 10**20]), examples=100)
def test_no_odds_move_by_more_than_the_rule_allows(pair, odds):
    found = both(pair)[0].at_odds(odds)
    ratios = found.distribution[found.target > 0] / found.target[found.target > 0]
    assert ratios.max() <= odds * ratios.min() * (1 + 1e-12)


@forall(pairs(extreme=True), names, shares, st.booleans(), examples=300)
def test_budgets(pair, name, share, beyond):
    fast, exact = both(pair, beyond)
    budget = share**2
    found = fast.at_budget(name, float(budget))
    assert_same(found, exact.at_budget(name, budget), 1e-10)
    assert reference.divergence(found.distribution, pair[1], name) <= budget * (1 + 1e-14) + 1e-15
    assert found.divergence(name) <= budget * (1 + 1e-14) + 1e-15


@forall(pairs(), names, st.sampled_from([F(1, 101), F(37, 101), F(100, 101)]), st.booleans())
def test_divergence_band_and_approximate_query(pair, name, share, beyond):
    fast, exact = both(pair, beyond)
    wanted = partway(*pair, share, 1 if beyond else None)
    expected = [exact.divergence(name, wanted), *exact.band(name, wanted)]
    found = [fast.divergence(name, wanted), *fast.band(name, wanted)]
    assert found == near(expected, 1e-10)
    assert [fast.at_acceptance(wanted).divergence(name)] == near(expected[:1], 1e-10)
    assert_same(*(c.at_budget(name, share / 3, approximate=True) for c in (fast, exact)), 1e-10)


@forall(pairs(extreme=True), rules, examples=200)
def test_rules(pair, rule):
    p, q = pair
    if rule.startswith("acceptance") and reach(p, q) < 0.79:
        with refused("out of reach"):
            solve(floats(p), floats(q), rule)
    else:
        assert_same(solve(floats(p), floats(q), rule), solve(p, q, rule), 1e-10)


@pytest.mark.parametrize(
    "rule", ["odds=2", "kl=0.05", "boosted=0.1", "lenience=0.3", "ensemble=0.5"]
)
def test_a_long_tailed_vocabulary_with_top_k_and_repeated_ratios(rule):
    rng = np.random.default_rng(0)
    logits = np.round(4 * rng.normal(size=2000), 1)
    p, q = np.exp(logits + np.round(rng.normal(size=2000))), np.exp(logits) * (logits > -2)
    found, exact = (
        solve(p / p.sum(), q / q.sum(), rule),
        reference.mentor(p / p.sum(), q / q.sum(), rule),
    )
    assert found.distribution == pytest.approx(floats(exact), rel=1e-10, abs=0)
    ratios = found.distribution[q > 0] / found.target[q > 0]
    assert (1 + found.a, 1 - found.b) == pytest.approx((ratios.max(), ratios.min()))


@pytest.mark.parametrize("name", [*NAMES, "amari(100)", "amari(-100)", "amari(1e-400)"])
def test_ratios_at_the_edge_of_floating_point(name):
    p, q = [0.5, 0.5, 5e-324, 0.0], [5e-324, 0.25, 0.5, 0.25]
    found = Curve(p, q).at_budget(name, 0.1)
    assert found.distribution.sum() == pytest.approx(1)
    assert found.divergence(name) == pytest.approx(0.1)


@pytest.mark.parametrize(
    "f", [lambda z: z * np.log(z), lambda z: z * math.log(z), reference.Generator.named("kl")]
)
def test_a_users_own_f(f):
    fast, exact = both((P, Q))
    assert_same(fast.at_budget(f, 0.05), exact.at_budget("kl", 0.05))
    assert list(fast.band(f, 0.99)) == near(exact.band("kl", 0.99), 1e-9)


def test_the_callers_arrays_are_neither_changed_nor_kept():
    p, q = np.array([0.5, 0.50001]), np.array([1e-320, 1.0])
    curve = Curve(p, q)
    assert (p[1], q[0]) == (0.50001, 1e-320)
    p[:] = 0
    assert curve.at_b(1).distribution == pytest.approx([0.5, 0.5], abs=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Curve([0.5, math.nan], [1, 0]), r"draft\[1\] is not a number"),
        (lambda: Curve([1, 0], np.array([1.5, -0.5])), r"target\[1\] is negative"),
        (lambda: Curve([10**400, 0], [1, 0]), r"draft\[0\] is above 1"),
        (lambda: Curve(np.eye(2), [1, 0]), r"draft\[0\] must be a number"),
        (lambda: Curve(np.zeros(1_000_001), [1]), "the limit is 1,000,000"),
        (lambda: Curve(P, Q).at_budget(lambda z: -(z**2) + 1, 1), "must be convex"),
        (lambda: Curve([1, 0], [0.5, 0.5]).at_budget(lambda z: z * np.log(z), 1), "0 included"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with refused(message):
        call()


CURVE = Curve(P, Q)
CALLS = [
    (Curve, P, Q),
    (solve, floats(P), floats(Q), "odds=2"),
    (solve, P, Q, "odds=2"),
    *[(getattr(CURVE, f"at_{name}"), 1) for name in ("a", "b", "odds", "acceptance")],
    *[(getattr(CURVE, name), "kl", 1) for name in ("at_budget", "divergence", "band")],
    (CURVE.at_odds(2).divergence, "kl"),
]


@forall(st.sampled_from(CALLS), st.integers(0, 5), junk, examples=300)
def test_junk_in_any_argument_gives_an_answer_or_an_error(call, place, value):
    function, *arguments = call
    for answer in answer_or_refusal(function, arguments, place, value):
        assert "nan" not in str(answer)
        assert float(sum(getattr(answer, "distribution", [1]))) == pytest.approx(1)
