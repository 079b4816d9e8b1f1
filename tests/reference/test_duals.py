from fractions import Fraction as F
from itertools import pairwise

import pytest
from hypothesis import strategies as st

from mentored import solve
from mentored.reference import Curve, Generator, Rounded, duals
from tests.reference.cases import (
    TABLE,
    P,
    Q,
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
    shares,
)

RATIONAL = ("chi2", "reverse_chi2", "tv", "tv2")


def test_multipliers_of_the_worked_example():
    solution = Curve(P, Q).at_odds(2)
    assert duals.multipliers(solution, "chi2") == (F(9, 14), F(2, 7))
    assert close(duals.multipliers(solution, "kl").budget, 1 / mp.log(2))


def test_at_a_kink_the_multiplier_is_the_price_of_the_next_unit():
    curve = Curve(P, Q)
    assert duals.multipliers(curve.at_a(0), "tv") == (1, F(1, 2))
    assert duals.multipliers(curve.at_a(F(2, 3)), "tv2") == (F(1, 5), F(1, 5))


@pytest.mark.parametrize(
    ("p", "q", "name"),
    [("1/2 1/2", "1/2 1/2", "kl"), ("1/2 1/2", "1 0", "kl"), ("1 0", "1/2 1/2", "reverse_kl")],
)
def test_budget_is_worthless_where_nothing_is_left_to_buy(p, q, name):
    solution = Curve(law(p), law(q)).at_b(1)
    assert duals.multipliers(solution, name) == (0, 0)
    assert duals.duality_gap(solution, name) == 0


@forall(pairs(), names, shares.filter(bool), st.booleans(), examples=100)
def test_the_clamp_has_no_duality_gap(pair, name, share, beyond):
    p, q = pair
    wanted = partway(p, q, share, 1 if beyond else None)
    solution = Curve(p, q, beyond_support=beyond).at_acceptance(wanted)
    if wanted > reach(p, q) and TABLE[name][1] == mp.inf:
        assert duals.multipliers(solution, name) == (0, 0)
        return
    gap = duals.duality_gap(solution, name)
    assert (gap, type(gap)) == (0, F) if name in RATIONAL else close(gap, 0)


def test_the_gap_closes_to_the_curves_precision_and_with_extreme_ratios():
    assert close(duals.duality_gap(Curve(P, Q, digits=100).at_odds(2), "kl"), 0, 1e-100)
    tiny = F(1, 10**90)
    solution = Curve(law("1 0"), (tiny, 1 - tiny)).at_acceptance(1 - tiny)
    assert duals.duality_gap(solution, "reverse_chi2") == 0
    assert close(duals.duality_gap(solution, "hellinger"), 0)


def test_there_is_no_gap_beyond_the_support():
    solution = Curve(law("1/2 1/2"), law("1 0"), beyond_support=True).at_acceptance(0.75)
    assert duals.duality_gap(solution, "reverse_chi2") == 0


def test_a_worse_rule_has_a_gap():
    assert duals.duality_gap(solve(P, Q, "ensemble=0.3"), "kl") > 0.01


@forall(
    pairs(),
    names,
    st.sampled_from(law("0 1/10 1 3")),
    st.sampled_from(law("-2 -1/3 0 1/2 1 3")),
    st.booleans(),
    examples=80,
)
def test_the_dual_value_is_the_lagrangians_maximum(pair, name, price, shift, beyond):
    p, q = pair
    (f, far), budget = TABLE[name], F(1, 7)

    def best(x, y):
        def term(pi):
            cost = 0 if not price else y * f(pi / y) if y else pi * far if pi else 0
            return min(pi, x) - real(price) * cost - real(shift) * pi

        low, high = mp.zero, mp.one
        for _ in range(34):
            left, right = (11 * low + 9 * high) / 20, (9 * low + 11 * high) / 20
            low, high = (left, high) if term(left) < term(right) else (low, right)
        return max(term(low), term(high)) if y or beyond else 0

    expected = real(price * budget + shift) + sum(map(best, map(real, p), map(real, q)))
    found = duals.dual_value(p, q, name, budget, (price, shift), beyond_support=beyond)
    assert close(found, expected, 1e-6)
    assert found > Curve(p, q, beyond_support=beyond).at_budget(name, budget).acceptance - 1e-15


def test_the_dual_value_stays_on_the_support_and_says_when_it_is_rounded():
    assert duals.dual_value(law("1/2 1/2"), law("1 0"), "tv", 0, (0, 0)) == F(1, 2)
    assert isinstance(duals.dual_value(P, Q, "reverse_chi2", 1, (1, F(1, 2))), Rounded)


def test_a_users_own_f_has_multipliers():
    f = Generator(lambda z: (z - 1) ** 4, derivative=lambda z: 4 * (z - 1) ** 3)
    solution = Curve(P, Q).at_acceptance(0.6)
    assert duals.multipliers(solution, f).budget == 1 / (F(4, 27) + F(4, 343))
    assert duals.duality_gap(solution, f) == 0


@forall(pairs(count=3), shares, st.sampled_from(["any", "clamp", "mixture"]), examples=150)
def test_the_certificate_holds_for_the_clamp_and_for_nothing_else(laws, share, kind):
    p, q, pi = laws
    curve = Curve(p, q, beyond_support=True)
    if kind == "clamp":
        pi = curve.at_acceptance(partway(p, q, share, 1)).distribution
    elif kind == "mixture":
        pi = tuple(share * x + (1 - share) * y for x, y in zip(p, q, strict=True))
    found = duals.certificate(p, q, pi)
    clamp = curve.at_acceptance(overlap(p, pi)).distribution
    assert found.optimal == all(x == y for x, y, z in zip(pi, clamp, q, strict=True) if z)

    def overhang(x, t):
        sign = 1 if t >= 1 else -1
        return sum(max(0, sign * (mass - t * y)) for mass, y in zip(x, q, strict=True))

    def slack(t):
        return overhang(pi, t) - max(0, overhang(p, t) - 1 + overlap(p, pi))

    ticks = list(found.slack)
    assert found.slack == {t: slack(t) for t in sorted(ticks)}
    assert ticks == sorted(ticks)
    for s, t in pairwise(ticks):
        assert 2 * slack((s + t) / 2) == slack(s) + slack(t) >= 0


def test_any_keep_and_residual_emit_a_distribution():
    assert duals.emitted(P, law("1/5 1 1 0"), law("0 0 0 1")) == (
        law("1/10 3/10 3/20 9/20"),
        F(11, 20),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: duals.multipliers(Curve(P, Q).at_a(0), "kl"), "^no finite multiplier .* of 0$"),
        (lambda: duals.multipliers(3, "kl"), "^expected an exact Solution, not 3$"),
        (lambda: duals.dual_value(P, Q, "kl", 1, (-1, 0)), "^multipliers must be a pair .* ≥ 0$"),
        (lambda: duals.dual_value(P, Q, "kl", 1, (1,)), "^multipliers must be a pair"),
        (lambda: duals.dual_value(P, Q, "kl", 1, 1), "^multipliers must be a list"),
        (lambda: duals.dual_value(P, Q, "kl", -1, (1, 1)), "^the budget must be at least 0"),
        (lambda: duals.certificate(P, Q, [1]), "^pi has 1 tokens but target has 4$"),
        (lambda: duals.certificate(P, Q, []), "^pi is empty$"),
        (lambda: duals.emitted(P, [1], Q), "^draft has 4 tokens but keep has 1$"),
        (lambda: duals.emitted(P, P, [1]), "^draft has 4 tokens but residual has 1$"),
        (lambda: duals.emitted(P, [], Q), "^keep is empty$"),
        (
            lambda: duals.emitted(P, [1, 1, 1, 1.5], Q),
            "^every entry of keep must be between 0 and 1$",
        ),
        (lambda: duals.emitted(P, [1, 1, 1, -1], Q), "^every entry of keep"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with refused(message):
        call()
