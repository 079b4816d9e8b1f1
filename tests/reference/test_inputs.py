import itertools
import math
import numbers
from decimal import Decimal
from fractions import Fraction as F

import mpmath
import numpy as np
import pytest
from hypothesis import strategies as st

from mentored import reference
from mentored.reference import Curve, Generator, Rounded, boosting, duals, verification
from mentored.reference import total_variation as tv
from tests.reference.cases import P, Q, answer_or_refusal, forall, junk, law, refused

LOGITS, GOOD = [[[1, 0], [0, 2]], [[3, 1], [1, 2]]], [[0], [1]]
CURVE = Curve(P, Q)


def model(prefix):
    return P


CALLS = [
    (Curve, P, Q),
    (reference.mentor, P, Q, "odds=2"),
    (reference.divergence, P, Q, "kl"),
    (reference.sequence_law, model, model, "odds=2", 1, 1),
    (lambda eos: reference.sequence_law(model, model, "odds=2", 1, 1, eos=eos), 0),
    (lambda law: reference.sequence_law(model, lambda _: law, "odds=2", 1, 1), P),
    (Generator.named, "kl", 5),
    (Generator.named("kl"), 1),
    (Generator.named("amari(-3)").slopes, 1),
    *[(getattr(CURVE, f"at_{name}"), 1) for name in ("a", "b", "odds", "acceptance")],
    *[(getattr(CURVE, name), "kl", 1) for name in ("at_budget", "divergence", "band")],
    (CURVE.at_odds(2).divergence, "kl"),
    (verification.outcome, [0], [P], [Q, Q], "odds=2", [0], 0),
    (verification.round_law, model, model, "odds=2", 1),
    (duals.emitted, P, P, Q),
    (duals.duality_gap, CURVE.at_odds(2), "tv"),
    (duals.dual_value, P, Q, "tv", 1, (1, 1)),
    (duals.certificate, P, Q, P),
    (tv.is_optimal, P, Q, P, 1),
    (tv.geometric_is_optimal, P, Q, 1),
    (tv.carve, P, Q, Q, 1),
    (boosting.Ensemble, LOGITS, GOOD, None),
    (boosting.Ensemble(LOGITS, GOOD).mentored_error, [2, 2], 0),
    (boosting.greedy_order, LOGITS, GOOD, None),
    (boosting.best_order, LOGITS, GOOD, None),
    (boosting.rescaled, LOGITS[0]),
    (boosting.models_needed, 1, 1),
    (boosting.clamped_edge, 0, 0, 0),
    (boosting.swap_limit, 0, 0),
    (boosting.mentoring_loss, [P], [Q], [[0]], None),
]


@forall(st.sampled_from(CALLS), st.integers(0, 59), junk, examples=400)
def test_junk_in_any_argument_gives_an_answer_or_a_short_error(call, place, value):
    function, *arguments = call
    assert "nan" not in str(answer_or_refusal(function, arguments, place, value))


@pytest.mark.parametrize(
    "values",
    [
        ["1/4", "0.75"],
        [Decimal("0.25"), F(3, 4)],
        [0.25, 0.75],
        np.array([0.25, 0.75], dtype=np.float32),
        [np.float32(0.25), mpmath.mpf(0.75)],
    ],
)
def test_every_kind_of_number_is_read_exactly(values):
    assert Curve(values, [np.int64(1), 0]).draft == law("1/4 3/4")


def test_any_rational_type_is_read_exactly():
    third = type("Third", (), {"numerator": 1, "denominator": 3})()
    numbers.Rational.register(type(third))
    assert Curve([third, "2/3"], [1, 0]).draft == law("1/3 2/3")


def test_a_float_is_its_binary_value_and_an_mpmath_number_is_rounded():
    assert Curve([0.1, 0.9], [1, 0]).draft[0] == F(0.1) / (F(0.1) + F(0.9))
    draft = Curve([mpmath.mpf(1) / 3, "2/3"], [1, 0]).draft
    assert (sum(draft), type(draft[0])) == (1, Rounded)
    assert Curve([1.00001, 0], [1, 0]).draft == (1, 0)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "^draft is empty$"),
        ("12", "^draft must be a list, not '12'$"),
        ([1, 0, 0], "^draft has 3 tokens but target has 2$"),
        (["3/2", "-1/2"], r"^draft\[1\] is negative: -0.5$"),
        ([0, 2], r"^draft\[1\] is above 1: 2$"),
        ([math.nan, 1], r"^draft\[0\] must be finite, not nan$"),
        ([-math.inf, 1], r"^draft\[0\] must be finite"),
        ([mpmath.inf, 1], r"^draft\[0\] must be finite"),
        ([True, 0], r"^draft\[0\] must be a number, not True$"),
        ([[1], 0], r"^draft\[0\] must be a number"),
        (["1e999999999", 0], r"^draft\[0\] has an exponent beyond"),
        ([mpmath.mpf("1e-999999999"), 1], r"^draft\[0\] has too large an exponent$"),
        ([0, 0], "^the probabilities of draft sum to 0, not 1$"),
        (["1/2", "2/5"], "^the probabilities of draft sum to 0.9, not 1$"),
        ([F(1, 2**600_000), 1], "^the denominators of draft are too large .* pass floats$"),
        (itertools.repeat(0), "^draft is too long: the limit is 300,000 entries$"),
    ],
)
def test_a_bad_distribution_names_its_cause(values, message):
    with refused(message):
        Curve(values, [1, 0])


def test_fractions_too_long_to_solve_with_are_refused():
    def long(bits):
        return [F(1, 2 ** (bits - 1)), 1 - F(1, 2 ** (bits - 1)), *[0] * 254]

    plain = [1, *[0] * 255]
    assert Curve(long(4096), plain).draft[0] == F(1, 2**4095)
    limit = "has 4,097 bits, and the limit for an exact solve of 256 tokens is 4,096; round"
    with refused(f"^the common denominator of draft {limit}"):
        Curve(long(4097), plain)
    with refused(f"^the common denominator of target {limit} the numbers, or solve in floats$"):
        reference.mentor(plain, long(4097), "lenience=1/2")


def test_no_floats_are_too_long_to_solve_with():
    floats = [5e-324, 1.0, *[0.0] * 4000]
    assert Curve(floats, floats).breakpoints[0].acceptance == 1


@pytest.mark.parametrize(
    ("name", "budget"),
    [("amari(100)", F(1, 10)), ("amari(-100)", F(1, 10)), ("kl", F(1, 10**300))],
)
def test_a_budget_is_met_across_four_hundred_orders_of_magnitude(name, budget):
    calls, named = [], Generator.named(name)
    f = Generator(lambda z: calls.append(z) or named(z), derivative=named.slopes)
    tiny = F(1, 10**400)
    found = Curve(["1/2", "1/2"], [tiny, 1 - tiny]).at_budget(f, budget)
    assert 1 - F(1, 10**45) < found.divergence(name) / budget <= 1
    assert len(calls) < 1000
