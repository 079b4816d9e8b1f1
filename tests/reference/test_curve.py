import math
from fractions import Fraction as F
from itertools import pairwise

import pytest
from hypothesis import strategies as st

from mentored.reference import Breakpoint, Curve, Rounded, divergence
from tests.reference.cases import (
    NAMES,
    TABLE,
    P,
    Q,
    by_definition,
    clamped,
    close,
    forall,
    law,
    mp,
    names,
    overlap,
    pairs,
    partway,
    reach,
    real,
    refused,
    scaled,
    shares,
)

WORKED = [
    ("1/2 0 0 0", Q),
    ("3/5 1/3 1/7 1/21", law("2/15 4/15 9/35 12/35")),
    ("13/20 1/2 3/14 3/28", law("3/20 3/10 33/140 11/35")),
    ("17/20 5/2 1/2 17/20", law("7/20 3/10 3/20 1/5")),
    ("1 4 7/8 65/32", P),
]
TABLE_6 = [0.219, 0.307, 0.395, 0.483, 0.567, 0.651, 0.732, 0.811, 0.885, 0.951, 1]


@pytest.mark.parametrize(("row", "pi"), WORKED)
def test_every_query_gives_the_worked_example_exactly(row, pi):
    acceptance, a, b, chi2 = law(row)
    curve = Curve(P, Q)
    for found in (
        curve.at_acceptance(acceptance),
        curve.at_a(a),
        curve.at_b(b),
        curve.at_odds((1 + a) / (1 - b)),
        curve.at_budget("chi2", chi2),
    ):
        assert (found.acceptance, found.a, found.b, found.distribution) == (acceptance, a, b, pi)
        assert found.divergence("chi2") == curve.divergence("chi2", acceptance) == chi2
        assert found.exact


def test_the_worked_example_has_these_breakpoints():
    rows = [
        "0 0 1/2 3/10 7/10",
        "1/2 3/14 13/20 1/10 7/10",
        "5/2 1/2 17/20 1/10 2/5",
        "4 7/8 1 0 0",
    ]
    assert Curve(P, Q).breakpoints == tuple(Breakpoint(*law(row)) for row in rows)


def test_the_worked_example_under_odds_and_kl():
    curve = Curve(P, Q)
    assert repr(curve.at_odds(2)) == "Solution(acceptance=59/90, a=5/9, b=2/9)"
    solution = curve.at_budget("kl", 0.05)
    assert round(float(solution.acceptance), 9) == 0.650277603
    assert isinstance(solution.acceptance, Rounded)
    assert not solution.exact


def test_table_6_of_the_paper():
    points = [F(2 * i + 1, 2000) for i in range(1000)]
    beta = scaled([x * (1 - x) ** 4 for x in points])
    curve = Curve(beta, beta[::-1])
    found = [float(curve.at_b(F(tenths, 10)).acceptance) for tenths in range(11)]
    assert found == pytest.approx(TABLE_6, abs=0.002)


@forall(pairs(extreme=True))
def test_breakpoints_are_where_the_clamp_meets_a_ratio(pair):
    p, q = pair
    points = Curve(p, q).breakpoints
    ratios = {x / y for x, y in zip(p, q, strict=True) if y}
    assert (points[0].a, points[0].b, points[-1].acceptance) == (0, 0, reach(p, q))
    assert all(s.a < t.a and s.b < t.b for s, t in pairwise(points))
    met = {bound for at in points for bound in (1 + at.a, 1 - at.b)}
    assert {r for r in ratios if r >= 1 - points[-1].b} <= met
    for at in points:
        pi = clamped(p, q, at.a, at.b)
        assert (sum(pi), overlap(p, pi)) == (1, at.acceptance)
        assert at is points[0] or {1 + at.a, 1 - at.b} & ratios
        assert at.target_above == sum(y for x, y in zip(p, q, strict=True) if x > (1 + at.a) * y)
        assert at.target_below == sum(y for x, y in zip(p, q, strict=True) if x < (1 - at.b) * y)


@forall(pairs(extreme=True), shares)
def test_queries_invert_each_other(pair, share):
    p, q = pair
    curve, wanted = Curve(p, q), partway(p, q, share)
    found = curve.at_acceptance(wanted)
    assert found.distribution == clamped(p, q, found.a, found.b)
    assert (sum(found.distribution), overlap(p, found.distribution)) == (1, wanted)
    assert curve.at_a(found.a).acceptance == curve.at_b(found.b).acceptance == wanted
    if found.b < 1:
        assert curve.at_odds((1 + found.a) / (1 - found.b)).acceptance == wanted


@forall(pairs(extreme=True), names, shares, st.booleans(), examples=120)
def test_a_budget_is_spent_and_never_exceeded(pair, name, share, beyond):
    p, q = pair
    curve = Curve(p, q, beyond_support=beyond)
    wanted = partway(p, q, share, 1 if beyond else None)
    spent = by_definition(curve.at_acceptance(wanted).distribution, q, name)
    assert close(curve.divergence(name, wanted), spent)
    if mp.isfinite(spent):
        budget = F(str(spent)) if spent > 1e-110 else 0
        found = curve.at_budget(name, budget)
        assert (
            by_definition(found.distribution, q, name)
            <= real(budget) * (1 + mp.mpf(1e-110)) + 1e-115
        )
        assert close(found.acceptance, wanted)
        assert overlap(p, found.distribution) == found.acceptance


@forall(pairs(extreme=True), st.sampled_from(["chi2", "reverse_chi2", "tv", "tv2"]), shares)
def test_a_rational_answer_to_a_budget_is_exact(pair, name, share):
    p, q = pair
    curve, wanted = Curve(p, q), partway(p, q, share * F(10**12 - 11, 10**12 + 39))
    found = curve.at_budget(name, curve.divergence(name, wanted))
    assert (found.acceptance, type(found.acceptance), found.exact) == (wanted, F, True)


def test_a_budget_that_ends_on_a_kink_or_next_to_a_breakpoint_is_exact():
    p, q = (scaled([10**30 + 7 * i, 3 * 10**30 // i]) for i in (17, 1))
    curve = Curve(p, q)
    for wanted in (curve.at_a(F(2, 3)).acceptance, 1 - F(1, 3**200), overlap(p, q) + F(1, 3**200)):
        found = curve.at_budget("tv2", curve.divergence("tv2", wanted))
        assert (found.acceptance, found.exact) == (wanted, True)


def test_a_long_rational_root_of_reverse_chi2_is_exact():
    curve, wanted = Curve(P, Q), F(2 * 10**30 + 1, 3 * 10**30 + 7)
    found = curve.at_budget("reverse_chi2", curve.divergence("reverse_chi2", wanted))
    assert (found.acceptance, found.exact) == (wanted, True)


def test_hellinger_is_exact_where_the_roots_are_rational():
    pi, q = law("9/25 16/25"), law("16/25 9/25")
    found = Curve(law("0 1"), q).at_budget("hellinger", F(1, 25))
    assert (found.distribution, found.exact) == (pi, True)


@pytest.mark.parametrize("digits", [5, 50, 90])
def test_digits_sets_the_precision_of_a_and_not_only_of_the_acceptance(digits):
    tiny = F(1, 10**40)
    curve = Curve(law("1/2 1/2"), (tiny, 1 - tiny), digits=digits)
    shortfall = mp.sqrt(real(2 * tiny * (1 - tiny) / tiny)) - real(
        curve.at_budget("chi2", 2 * tiny).a
    )
    assert 0 < shortfall < mp.mpf(10) ** -digits
    found = Curve(P, Q, digits=digits).at_budget("kl", "1/20")
    unspent = 1 - 20 * by_definition(found.distribution, Q, "kl")
    assert 10.0 ** -(digits + 1) < unspent < 10.0 ** (2 - digits)
    assert close(found.divergence("kl"), (1 - unspent) / 20, 10.0**-digits)


def test_an_infinite_cost_at_the_end_is_approached_but_not_reached():
    found = Curve(law("1 0"), law("1/2 1/2")).at_budget("reverse_kl", 20)
    assert close(found.divergence("reverse_kl"), 20, 1e-25)
    assert Curve(law("1 0"), law("1/2 1/2")).at_odds(10**30).distribution[1] == F(1, 10**30 + 1)


def test_past_either_end_a_query_gives_that_end():
    curve = Curve(P, Q)
    assert curve.at_acceptance(0).distribution == curve.at_budget("kl", 0).distribution == Q
    for found in (curve.at_a(9), curve.at_b(1), curve.at_odds(99), curve.at_budget("kl", 9)):
        assert (found.distribution, found.a, found.b) == (P, 4, F(7, 8))


def test_a_float_parameter_is_the_decimal_that_it_prints_as():
    assert Curve(P, Q).at_acceptance(0.6).acceptance == F(3, 5)


def test_the_curve_ends_where_the_target_rules_the_draft_out():
    curve = Curve(law("1/2 1/4 1/4"), law("1/4 3/4 0"))
    assert curve.at_budget("tv", 1).distribution == curve.at_b(1).distribution == law("1/2 1/2 0")
    with refused(r"acceptance of 0.8 is out of reach: .* rules out 0.25 of .* most is 0.75$"):
        curve.at_acceptance(0.8)


def test_beyond_the_support_the_lower_clamp_goes_on_falling():
    curve = Curve(law("1/2 0 1/2"), law("1/4 3/4 0"), beyond_support=True)
    assert curve.at_acceptance("3/4").distribution == law("1/2 1/4 1/4")
    assert curve.divergence("reverse_chi2", 1) == math.inf


def test_the_error_past_the_end_names_the_end():
    with refused("the most is 0.9$"):
        Curve(law("1/2 3/10 1/10 1/10"), law("1/10 1/5 7/10 0")).at_acceptance(1)


def test_beyond_the_support_only_a_finite_slope_can_pay():
    curve = Curve(law("1/2 1/2"), law("1 0"), beyond_support=True)
    found = curve.at_budget("tv", F(1, 4))
    assert (found.distribution, found.acceptance, found.a) == (law("3/4 1/4"), F(3, 4), math.inf)
    assert curve.at_b(F(1, 4)).distribution == found.distribution
    for stuck in (curve.at_budget("kl", 5), curve.at_odds(5), curve.at_a(5)):
        assert (stuck.distribution, stuck.a) == ((1, 0), 0)


@forall(pairs(), names, shares, st.booleans(), examples=100)
def test_the_band_is_the_range_of_the_papers_formula(pair, name, share, beyond):
    p, q = pair
    curve, wanted = Curve(p, q, beyond_support=beyond), partway(p, q, share, 1 if beyond else None)
    found, f = curve.at_acceptance(wanted), TABLE[name][0]
    pi = found.distribution
    free = [i for i in range(len(p)) if q[i] and pi[i] == p[i]]
    rest = [i for i in range(len(p)) if i not in free]
    known = by_definition([pi[i] for i in rest], [q[i] for i in rest], name)
    low = real(1 - found.b)
    high = real(max(1, *(x / y for x, y in zip(pi, q, strict=True) if y)))
    values = [f(min(max(u, low), high)) for u in (low, high, mp.mpf(1), 1 / mp.e)]
    mass = real(F(sum(q[i] for i in free)))
    least, most = curve.band(name, wanted)
    assert close(least, known + mass * min(values) if mass else known)
    assert close(most, known + mass * max(values) if mass else known)


@forall(pairs(), names, shares)
def test_the_approximate_query_keeps_the_budget_and_is_the_last_that_the_band_allows(
    pair, name, share
):
    p, q = pair
    curve, budget = Curve(p, q), share / 4
    found = curve.at_budget(name, budget, approximate=True)
    assert by_definition(found.distribution, q, name) <= real(budget) + 1e-100
    if (farther := found.acceptance + F(1, 10**40)) < reach(p, q):
        assert curve.band(name, farther)[1] > budget


def test_only_the_first_budget_query_passes_over_the_tokens():
    calls = []

    def f(z):
        calls.append(z)
        return (z - 1) ** 2

    curve = Curve(scaled(range(1, 1001)), scaled([1] * 1000))
    for approximate, least, most in ((True, 20, 400), (False, 1000, 1300), (False, 10, 200)):
        calls.clear()
        curve.at_budget(f, F(1, 20), approximate=approximate)
        assert least < len(calls) < most


@pytest.mark.parametrize("name", NAMES)
def test_a_curve_keeps_the_sums_of_each_divergence_apart(name):
    curve = Curve(P, Q)
    curve.at_budget("amari(3)", 1)
    assert close(curve.divergence(name, 1), divergence(P, Q, name))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.at_a(-1), "^a must be at least 0, not -1$"),
        (lambda c: c.at_b(1.5), "^b must be between 0 and 1, not 1.5$"),
        (lambda c: c.at_b(-1), "^b must be between 0 and 1"),
        (lambda c: c.at_odds(0.5), "^odds must be at least 1"),
        (lambda c: c.at_acceptance(1.5), "^the acceptance must be between 0 and 1"),
        (lambda c: c.at_budget("kl", math.nan), "^the budget must be finite, not nan$"),
        (lambda c: c.at_budget("pearson", 1), "ambiguous"),
        (lambda c: Curve(P, Q, digits=0), "^digits must be at least 1"),
        (lambda c: Curve(P, Q, digits=1001), "^digits must be at most 1000"),
        (lambda c: Curve(P, Q, beyond_support="no"), "^beyond_support must be True or False$"),
    ],
)
def test_a_bad_query_names_its_cause(call, message):
    with refused(message):
        call(Curve(P, Q))
