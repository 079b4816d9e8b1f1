"""The convex programs, which know nothing of the clamp, against the exact curve."""

import math

import cvxpy
import numpy as np
import pytest
from hypothesis import strategies as st

from mentored.reference import Curve, Generator, duals
from mentored.solvers import convex
from mentored.spec.rules import Divergence
from tests.reference.cases import NAMES, P, Q, answer_or_refusal, forall, junk, refused


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("seed", range(3))
def test_optimum_distribution_and_dual_values(name, seed):
    p, q = np.random.default_rng(seed).dirichlet(np.full(4 + 4 * seed, 2.0), size=2)
    curve = Curve(p, q)
    exact = curve.at_acceptance((curve.breakpoints[0].acceptance + 1) / 2)
    acceptance, budget = float(exact.acceptance), float(exact.divergence(name))
    price, shift = map(float, duals.multipliers(exact, name))
    for found, multipliers in (
        (convex.md1(p, q, name, budget), (price, shift)),
        (convex.md2(p, q, name, budget), (price, shift)),
        (convex.dual(p, q, name, acceptance), (1 / price, shift / price)),
    ):
        assert (found.acceptance, found.divergence) == pytest.approx((acceptance, budget), abs=1e-7)
        assert found.multipliers == pytest.approx(multipliers, rel=1e-3, abs=1e-4)
        emitted = p * found.keep + (1 - found.acceptance) * found.residual
        assert emitted == pytest.approx(found.distribution, abs=1e-7)
        if not name.startswith("tv"):  # the others have one optimum
            assert found.distribution == pytest.approx(
                np.array(exact.distribution, float), abs=3e-5
            )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("beyond", [False, True])
def test_zeros_on_both_sides(name, beyond):
    p, q = [0.45, 0.25, 0.3, 0.0], [0.4, 0.5, 0.0, 0.1]
    exact = Curve(p, q, beyond_support=beyond).at_budget(name, 0.1)
    found = convex.md1(p, q, name, 0.1, beyond_support=beyond)
    assert found.acceptance == pytest.approx(float(exact.acceptance), abs=1e-7)


def test_an_infeasible_program_is_not_an_answer():
    with pytest.raises(convex.NotSolved, match="infeasible"):
        convex.dual([0.5, 0.5], [1, 0], "tv", 0.9)


def test_a_solve_that_is_cut_short_is_not_an_answer(monkeypatch):
    solve = cvxpy.Problem.solve
    monkeypatch.setattr(cvxpy.Problem, "solve", lambda *a, **k: solve(*a, **k, max_iter=4))
    with pytest.raises(convex.NotSolved):
        convex.md1(P, Q, "kl", 0.05)


@pytest.mark.parametrize("program", [convex.md1, convex.md2, convex.dual])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([], Q, "kl", 1), "draft is empty"),
        ((P, [1], "kl", 1), "4 tokens but target has 1"),
        ((P, Q, 3, 1), "a divergence is a name"),
        ((P, Q, lambda z: z * math.log(z), 1), "cannot express this f"),
        ((P, Q, lambda z: 0, 1), "one value for each ratio"),
        ((P, Q, lambda z: (z - 1) ** 2 / z, 1), "cannot see that this f is convex"),
        ((P, Q, lambda z: (z - 1) ** 6, 1), "for only some z"),
        ((P, Q, lambda z: z**2, 1), r"f\(1\) must be 0"),
        ((P, Q, Divergence("new", 2), 1), "no divergence 'new'"),
        ((P, Q, "kl", float("nan")), "must be finite"),
        ((P, Q, "amari(1e-400)", 1), "too near 0 or 1"),
    ],
)
def test_bad_input_names_its_cause(program, arguments, message):
    with refused(message):
        program(*arguments)


@forall(
    st.sampled_from([convex.md1, convex.md2, convex.dual]), st.integers(0, 3), junk, examples=30
)
def test_junk_in_any_argument_gives_a_distribution_or_an_error(program, place, value):
    for found in answer_or_refusal(program, [P, Q, "kl", 0.6], place, value):
        assert found.distribution.sum() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    ("written", "f"),
    [
        (lambda z: (z - 1) ** 4, lambda z: (z - 1) ** 4),
        (lambda z: cvxpy.abs(z - 1) ** 3, lambda z: abs(z - 1) ** 3),
        (lambda z: -cvxpy.entr(z), "kl"),
        (Generator(lambda z: z**2 - 1, derivative=lambda z: 2 * z).centred(), "chi2"),
        (Generator.named("hellinger"), "hellinger"),
    ],
)
def test_a_users_own_f_agrees_with_the_clamp(written, f):
    exact = Curve(P, Q).at_budget(f, 0.05)
    acceptance = float(exact.acceptance)
    for found in (
        convex.md1(P, Q, written, 0.05),
        convex.md2(P, Q, written, 0.05),
        convex.dual(P, Q, written, acceptance),
    ):
        assert (found.acceptance, found.divergence) == pytest.approx((acceptance, 0.05), abs=1e-6)


def test_a_users_own_f_prices_mass_that_the_target_rules_out():
    p, q = [0.5, 0.5], [1, 0]
    f = Generator(lambda z: (z - 1) ** 2, slope_at_infinity=10)
    found = convex.md1(p, q, f, 1.01, beyond_support=True)  # 0.1² + 10 · 0.1
    assert found.acceptance == pytest.approx(0.6, abs=1e-6)
    with refused("slope_at_infinity"):
        convex.md1(p, q, lambda z: (z - 1) ** 2, 1, beyond_support=True)
