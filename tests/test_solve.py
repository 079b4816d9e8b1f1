import subprocess
import sys
from fractions import Fraction as F

import numpy as np
import pytest

import mentored
from mentored.spec.rules import RULES, Divergence, Rule
from tests.reference.cases import P, Q, refused


@pytest.mark.parametrize("draft", [P, ["0.5", "3/10", "15e-2", "1/20"], iter(P), np.array(P)])
def test_fractions_in_fractions_out(draft):
    solution = mentored.solve(draft, Q)
    assert (solution.a, solution.b, solution.acceptance) == (F(5, 9), F(2, 9), F(59, 90))
    assert {type(x) for x in (*solution.distribution, *solution.keep, *solution.residual)} == {F}


@pytest.mark.parametrize(
    "draft", [[0.5, 0.3, 0.15, 0.05], ["1/2", 0.3, F(3, 20), "0.05"], np.array(P, np.float32)]
)
def test_any_float_means_float64(draft):
    solution = mentored.solve(draft, Q, "kl=0.05")
    assert solution.distribution.dtype == np.float64
    assert solution.acceptance == pytest.approx(0.650277603, abs=1e-7)
    assert not solution.exact


def test_tensors_of_any_precision():
    import torch

    logits = torch.linspace(-3, 3, 50, requires_grad=True)
    expected = mentored.solve(logits.double().softmax(0), (-logits).double().softmax(0))
    for dtype in (torch.float32, torch.bfloat16):
        found = mentored.solve(logits.softmax(0).to(dtype), (-logits).softmax(0).to(dtype))
        assert found.acceptance == pytest.approx(expected.acceptance, abs=2e-3)


@pytest.mark.parametrize("kind", [str, float])
@pytest.mark.parametrize("row", ["0.33 0.33 0.33", "0.334 0.334 0.333", "0.50001 0.5 0"])
def test_a_sum_that_misses_one_by_rounding_is_normalised(row, kind):
    values = [*map(kind, row.split())]
    assert sum(mentored.solve(values, values).distribution) == pytest.approx(1, abs=1e-15)


@pytest.mark.parametrize("kind", [str, float])
@pytest.mark.parametrize("row", ["0.3 0.3 0.3", "0.5 0.49", "0.331 0.331 0.331", "1 1", "0 0"])
def test_a_sum_that_misses_one_by_more_is_refused(row, kind):
    values = [*map(kind, row.split())]
    with refused("probabilities of draft sum to"):
        mentored.solve(values, values)


def test_an_exact_solve_loads_no_floating_point_library():
    program = (
        "import sys, mentored; mentored.solve(['1/2', '1/2'], ['1/4', '3/4'], 'kl=0.01');"
        "print({'numpy', 'scipy', 'torch'} & set(sys.modules));"
        "mentored.solve([0.5, 0.5], [0.25, 0.75], 'kl=0.01');"
        "print({'cvxpy', 'torch'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert output.stdout.split() == ["set()", "set()"], output.stderr


FLOATS = [[*map(float, P)], [*map(float, Q)]]


@pytest.mark.parametrize("name", sorted(set(RULES) - {"diversed", "lossless"}))
def test_every_rule_departs_from_the_target_alike_in_both_arithmetics(name):
    rule = {"odds": "odds=2", "amari": "amari(2)=0.05"}.get(name, f"{name}=0.6")
    exact, rounded = mentored.solve(P, Q, rule), mentored.solve(*FLOATS, rule)
    assert exact.acceptance > F(1, 2)
    assert rounded.distribution == pytest.approx([*map(float, exact.distribution)])


@pytest.mark.parametrize("laws", [[P, Q], FLOATS])
@pytest.mark.parametrize(
    "rule", [Rule("new"), Rule("new", F(1, 2), F(1, 2)), (Divergence("new", F(2)), 1)]
)
def test_a_rule_that_an_arithmetic_lacks_is_an_error(laws, rule):
    with refused("has no (rule|divergence) 'new'"):
        mentored.solve(*laws, rule)


def test_a_users_own_f_in_float64():
    found = mentored.solve(*FLOATS, (lambda z: z * np.log(z), 0.05))
    assert found.acceptance == pytest.approx(0.650277603, abs=1e-9)
