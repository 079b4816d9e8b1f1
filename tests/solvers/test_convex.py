"""The convex programs, which know nothing of the clamp, against the exact curve."""

import cvxpy
import numpy as np
import pytest
from hypothesis import strategies as st

from mentored import MentoredError
from mentored.reference import Curve, duals
from mentored.solvers import convex
from tests.reference.cases import NAMES, P, Q, forall, junk, refused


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
        ((P, Q, abs, 1), "a divergence is a name"),
        ((P, Q, "kl", float("nan")), "must be finite"),
        ((P, Q, "amari(1e-400)", 1), "too near 0 or 1"),
    ],
)
def test_bad_input_names_its_cause(program, arguments, message):
    with refused(message):
        program(*arguments)


@forall(st.sampled_from([convex.md1, convex.md2, convex.dual]), st.integers(0, 3), junk)
def test_junk_in_any_argument_gives_a_distribution_or_an_error(program, place, value):
    arguments = [P, Q, "kl", 0.6]
    arguments[place] = value
    try:
        found = program(*arguments)
    except MentoredError:
        return
    assert found.distribution.sum() == pytest.approx(1, abs=1e-6)
