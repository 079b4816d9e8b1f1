from fractions import Fraction as F

import pytest
from hypothesis import strategies as st

import mentored
from mentored.reference import Curve, Generator, Rounded, mentor, sequence_law, verification
from mentored.reference import total_variation as tv
from mentored.spec.rules import Divergence, Rule
from tests.reference.cases import (
    P,
    Q,
    close,
    forall,
    law,
    mp,
    overlap,
    pairs,
    reach,
    real,
    refused,
    rules,
    scaled,
    shares,
)


@pytest.mark.parametrize(
    ("rule", "pi"),
    [
        ("lossless", Q),
        ("odds=2", law("7/45 3/10 7/30 14/45")),
        ("acceptance=0.6", law("2/15 4/15 9/35 12/35")),
        ("acceptance=0.1", Q),
        ("tv=0.1", law("2/15 4/15 9/35 12/35")),
        ("boosted(0)=0.1", law("2/15 4/15 9/35 12/35")),
        ("boosted(1)=0.1", law("1/5 1/5 3/10 3/10")),
        ("boosted=1", P),
        ("ensemble=1/4", law("1/5 9/40 21/80 5/16")),
        ("lenience=1/2", law("1/5 3/10 6/25 13/50")),
        ("lenience=1", Q),
    ],
)
def test_rules_on_the_worked_example(rule, pi):
    assert mentor(P, Q, rule) == pi


@pytest.mark.parametrize(
    ("draft", "target", "rule", "pi"),
    [
        ("1/2 1/4 1/4", "1/4 3/4 0", "acceptance=1", "1/2 1/2 0"),
        ("1/2 1/4 1/4", "1/4 3/4 0", "ensemble=1", "2/3 1/3 0"),
        ("1/2 1/4 1/4", "1/4 3/4 0", "boosted=1", "1/2 1/2 0"),
        ("0 0 1", "1/4 3/4 0", "ensemble=1/2", "1/4 3/4 0"),
        ("0 0 1", "1/4 3/4 0", "acceptance=1/2", "1/4 3/4 0"),
        ("0 1/8 7/8", "1/4 1/4 1/2", "boosted=1/10", "1/5 1/5 3/5"),
        ("1/4 3/4", "1/4 3/4", "lenience=1/2", "1/4 3/4"),
    ],
)
def test_a_decoders_corners(draft, target, rule, pi):
    assert mentor(law(draft), law(target), rule) == law(pi)


@forall(pairs(), rules, examples=150)
def test_keep_and_residual_emit_pi_which_stays_on_the_targets_support(pair, rule):
    p, q = pair
    if rule.startswith("acceptance") and reach(p, q) < F(4, 5):
        with refused("out of reach"):
            mentored.solve(p, q, rule)
        return
    found = mentored.solve(p, q, rule)
    pi, r, s = found.distribution, found.keep, found.residual
    assert (found.draft, found.target, pi) == (p, q, mentor(p, q, rule))
    assert sum(pi) == sum(s) == 1
    assert min(*pi, *r, *s) >= 0
    assert max(r) <= 1
    assert found.acceptance == sum(x * keep for x, keep in zip(p, r, strict=True)) == overlap(p, pi)
    for i in range(len(p)):
        assert p[i] * r[i] + (1 - found.acceptance) * s[i] == pi[i]
        assert q[i] or pi[i] == r[i] == s[i] == 0
        assert p[i] or r[i] == (q[i] > 0)
    ratios = [x / y for x, y in zip(pi, q, strict=True) if y]
    assert (1 + found.a, 1 - found.b) == (max(ratios), min(ratios))


@forall(pairs(count=3, zeros=False), shares, examples=100)
def test_carving_is_tv_optimal_and_no_exchange_of_mass_brings_it_nearer_the_guide(laws, share):
    p, q, guide = laws
    budget = share * (1 - overlap(p, q))
    pi = tv.carve(p, q, guide, budget)
    assert tv.is_optimal(p, q, pi, budget)
    assert overlap(p, pi) == overlap(p, q) + budget
    assert {type(mass) for mass in pi} == {F}
    for side in ([i for i in range(len(p)) if (p[i] > q[i]) == up] for up in (True, False)):
        givers = [pi[i] / guide[i] for i in side if pi[i] > min(p[i], q[i])]
        takers = [pi[i] / guide[i] for i in side if pi[i] < max(p[i], q[i])]
        assert max(givers, default=0) <= min(takers, default=10**9)


@forall(pairs(), shares)
def test_carving_toward_the_target_is_the_clamp(pair, share):
    p, q = pair
    assert tv.carve(p, q, q, share / 2) == Curve(p, q).at_budget("tv", share / 2).distribution


@forall(pairs(zeros=False), shares)
def test_boosted_carves_toward_the_geometric_ensemble(pair, alpha):
    p, q = pair
    weights = [
        real(x) ** real(alpha) * real(y) ** real(1 - alpha) for x, y in zip(p, q, strict=True)
    ]
    v = tv.geometric(p, q, alpha)
    assert all(close(mass, weight / sum(weights)) for mass, weight in zip(v, weights, strict=True))
    assert all(map(close, mentor(p, q, f"boosted({alpha})=0.1"), tv.carve(p, q, v, 0.1)))
    needed = max(weight / real(max(x, y)) for weight, x, y in zip(weights, p, q, strict=True))
    if not close(sum(weights), needed):  # the paper's (123)
        assert tv.geometric_is_optimal(p, q, alpha) == (sum(weights) > needed)


def test_a_token_on_its_bound_does_not_make_carving_inexact():
    guide = [*map(Rounded, (1, 1, 1))]
    pi = tv.carve(law("1/2 1/2 0"), law("1/8 1/4 5/8"), guide, F(1, 8) - F(1, 100))
    assert [type(mass) for mass in pi] == [F, F, F]


def test_boosted_is_rounded_only_where_it_must_be():
    assert mentored.solve(law("3/4 1/4"), law("1/3 2/3"), "boosted=0.1").exact
    assert [type(mass) for mass in mentor(P, Q, "boosted=0.1")] == [Rounded, Rounded, F, F]
    assert isinstance(tv.carve(law("1 0"), law("1/2 1/2"), [1, 1], Rounded(1, 9))[0], Rounded)


@pytest.mark.parametrize("rule", ["kl=0.05", "boosted=0.1"])
def test_rules_take_a_precision(rule):
    fine, finer = (mentor(P, Q, rule, digits=digits)[0] for digits in (100, 110))
    assert 0 < abs(fine - finer) < 1e-99


def test_geometric_ensembles_with_zeros_and_at_a_precision():
    p, q = law("1/2 1/2 0"), law("0 1/4 3/4")
    assert [tv.geometric(p, q, alpha) for alpha in (0, 0.5, 1)] == [q, (0, 1, 0), p]
    first = tv.geometric(law("1/2 1/2"), law("1/3 2/3"), 0.5, digits=100)[0]
    assert close(first, mp.sqrt(2) - 1, 1e-100)
    assert not tv.geometric_is_optimal(law("0.05 0.25 0.7"), law("0.5 0.3 0.2"), F(1, 51))


@forall(pairs(count=3), shares, st.booleans())
def test_the_tv_optimal_set_is_what_attains_the_optimum(laws, weight, mixture):
    p, q, pi = laws
    if mixture:
        pi = scaled([weight * x + (1 - weight) * y for x, y in zip(p, q, strict=True)])
    spent = 1 - overlap(pi, q)
    assert tv.is_optimal(p, q, pi, spent) == (overlap(p, pi) == overlap(p, q) + spent)
    assert tv.is_optimal(p, q, pi, spent + F(1, 99)) == (pi == p)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mentor(P, Q, "diversed=head"), "^diversed takes its weight .* ensemble=w$"),
        (lambda: tv.carve(P, Q, [1, 1, 1, 0], 0.1), "^the guide must be above 0 .* is$"),
        (lambda: tv.carve(P, Q, [1], 0.1), "^guide has 1 tokens but target has 4$"),
        (lambda: tv.carve(P, Q, [], 0.1), "^guide is empty$"),
        (lambda: tv.carve(P, Q, Q, -1), "^the budget must be at least 0"),
        (lambda: tv.is_optimal(P, Q, [1], 0.1), "^pi has 1 tokens but target has 4$"),
        (lambda: tv.is_optimal(P, Q, [], 0.1), "^pi is empty$"),
        (lambda: tv.is_optimal(P, Q, P, -1), "^the budget must be at least 0"),
        (lambda: tv.geometric(P, Q, 1.5), "^alpha must be between 0 and 1"),
        (lambda: tv.geometric([1, 0], [0, 1], 0.5), "^the draft and the target share no token$"),
        (lambda: tv.geometric_is_optimal(P, Q, 0.5, digits=0), "^digits must"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with refused(message):
        call()


def quartic(z):
    return (z - 1) ** 4


def test_a_users_own_f_is_a_rule_with_its_budget():
    budget = F(3, 10) * quartic(F(4, 3)) + F(7, 10) * quartic(F(6, 7))
    pi = law("2/15 4/15 9/35 12/35")
    for rule in ((quartic, budget), (Generator(quartic), str(budget)), ("chi2", F(1, 21))):
        assert mentor(P, Q, rule) == mentored.solve(P, Q, rule).distribution == pi
        for given in (rule, lambda prefix, rule=rule: rule):
            texts = sequence_law(lambda _: P, lambda _: Q, given, 1, 1)
            assert tuple(texts.values()) == pi
        assert verification.outcome_law([0], [P], [Q, Q], rule)[0, 2] == F(11, 15) * F(15, 56)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (Generator(quartic), r"^an f is a rule only with its budget: pass \(f, budget\)$"),
        ((1, 2, 3), r"^a rule with its own f is a pair \(f, budget\), not \(1, 2, 3\)$"),
        ((quartic, -1), "^the budget must be at least 0, not -1$"),
        ((3, 1), "^a divergence is a name"),
        (Rule("new"), "^the oracle has no rule 'new'$"),
        (Rule("new", F(1, 2), F(1, 2)), "^the oracle has no rule 'new'$"),
        ((Divergence("new", F(2)), 1), "^the oracle has no divergence 'new'$"),
        ("lenience=1e-400", "at least 1e-30"),
    ],
)
def test_what_is_no_rule_is_refused(rule, message):
    with refused(message):
        mentor(P, Q, rule)
    with refused(message):
        sequence_law(lambda _: P, lambda _: Q, rule, 1, 1)
