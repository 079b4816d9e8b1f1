import math
import pickle
from fractions import Fraction as F

import mpmath
import pytest

from mentored.reference import Curve, Generator, Rounded, divergence
from tests.reference.cases import (
    NAMES,
    TABLE,
    P,
    Q,
    by_definition,
    close,
    forall,
    law,
    mp,
    names,
    pairs,
    real,
    refused,
    scaled,
)

POINTS = law("1/7 1/3 1/2 1 5/4 5/3 4 27/8")


@forall(pairs(extreme=True), names, examples=150)
def test_divergences_match_their_definition(pair, name):
    assert close(divergence(*pair, name), by_definition(*pair, name))


@pytest.mark.parametrize("name", NAMES)
def test_generators_are_table_1(name):
    ours, (f, far) = Generator.named(name), TABLE[name]
    step = mp.mpf(10) ** -55
    assert close(ours.slope_at_infinity, far)
    assert close(ours(0), f(mp.zero))
    for z in POINTS:
        x = real(z)
        assert close(ours(z), f(x))
        left, right = ours.slopes(z)
        assert close(left, (f(x) - f(x - step)) / step)
        assert close(right, (f(x + step) - f(x)) / step)


def test_the_kinks_of_tv2():
    slopes = [Generator.named("tv2").slopes(z) for z in law("1/3 1 5/3")]
    assert slopes == [(-4, -1), (-1, 1), (1, 4)]


def test_slopes_at_zero():
    finite = {"chi2": -2, "tv": F(-1, 2), "tv2": -4, "amari(1.5)": -2}
    for name in NAMES:
        assert Generator.named(name).slopes(0)[1] == finite.get(name, -math.inf)


@pytest.mark.parametrize("name", NAMES)
def test_a_centred_generator_is_least_at_one_and_gives_the_same_divergence(name):
    f = Generator.named(name).centred()
    left, right = f.slopes(1)
    assert left <= 0 <= right
    assert all(f(z) > 0 for z in POINTS if z != 1)
    assert f.centred() is f
    pi, q = law("1/2 1/4 1/4"), law("1/4 3/4 0")
    assert close(divergence(pi, q, f), by_definition(pi, q, name))
    at = Curve(P, Q).at_acceptance(0.7)
    known = F(1, 10) * f(1 + at.a) + F(7, 10) * f(1 - at.b)
    assert close(Curve(P, Q).band(f, 0.7)[0], known)


@pytest.mark.parametrize("name", [*NAMES, "amari(1e-45)"])
@pytest.mark.parametrize("gap", [F(1, 3 * 10**60), F(1, 3)])
def test_a_tiny_divergence_keeps_its_digits(name, gap):
    pi, q = (F(1, 2) + gap, F(1, 2) - gap), law("1/2 1/2")
    with mp.workdps(250):
        expected = by_definition(pi, q, name if name in TABLE else "reverse_kl")
        assert close(real(divergence(pi, q, name)) / expected, 1, 1e-50 if name in TABLE else 1e-44)


def test_rational_divergences_are_fractions_and_the_rest_say_that_they_are_not():
    squares, cubes = (law("9/25 16/25"), law("16/25 9/25")), (law("1/9 8/9"), law("8/9 1/9"))
    for pair, name, value in (
        (squares, "hellinger", F(1, 25)),
        (cubes, "amari(1/3)", F(3, 2)),
        ((P, Q), "amari(2)", F(65, 64)),
        ((P, P), "kl", 0),
        ((P, P), "amari(0.123)", 0),
    ):
        assert (divergence(*pair, name), type(divergence(*pair, name))) == (value, F)
    for name in ("kl", "hellinger", "amari(1/3)", "amari(1e-9)"):
        assert isinstance(divergence(P, Q, name), Rounded)
    assert isinstance(divergence([*map(Rounded, squares[0])], squares[1], "hellinger"), Rounded)


def test_a_sum_too_long_to_keep_exact_is_rounded():
    q = scaled(range(10**6, 10**6 + 1500))
    value = divergence(q[::-1], q, "chi2")
    assert isinstance(value, Rounded)
    assert value.denominator.bit_length() < 400
    assert close(value, by_definition(q[::-1], q, "chi2"))


def test_laws_may_be_mappings():
    assert divergence({"a": F(1, 2), "b": F(1, 2)}, {"c": F(3, 4), "a": F(1, 4)}, "tv") == F(3, 4)
    with refused("^target must be a list"):
        divergence([1], {0: 1}, "tv")
    with refused("^pi has 1 tokens but target has 2$"):
        divergence([1], [1, 0], "tv")


@pytest.mark.parametrize("digits", [3, 100])
def test_digits_reach_every_kind_of_f(digits):
    for f in ("kl", "amari(1.5)", lambda z: z * mpmath.log(z)):
        error = abs(
            real(divergence(P, Q, f, digits=digits))
            - by_definition(P, Q, f if f in TABLE else "kl")
        )
        assert 10.0 ** -(digits + 25) < error + 1e-119 < 10.0**-digits


def test_rounded_marks_what_is_computed_from_it():
    x = Rounded(1, 3)
    results = [x + 1, 1 + x, x - 1, F(1) - x, 2 * x, x * 2, x / 2, F(1) / x, x**2, -x, +x, abs(x)]
    assert results == [*law("4/3 4/3 -2/3 2/3 2/3 2/3 1/6 3 1/9 -1/3 1/3 1/3")]
    assert {type(result) for result in results} == {Rounded}
    assert (x + 0.5, x * math.inf) == (1 / 3 + 0.5, math.inf)
    assert repr(pickle.loads(pickle.dumps(x))) == "Rounded('0.33333333333333333333')"
    assert str(Rounded(1, 10**5000)) == "1e-5000"


@pytest.mark.parametrize(
    ("f", "name", "tolerance"),
    [
        (lambda z: z * z - 1, "chi2", 1e-48),
        (lambda z: z * mpmath.log(z), "kl", 1e-48),
        (lambda z: z - 1 - mpmath.log(z), "reverse_kl", 1e-48),
        (lambda z: 1 - math.sqrt(z), "hellinger", 1e-14),
    ],
)
def test_a_users_own_f_gives_what_the_named_one_does(f, name, tolerance):
    curve = Curve(P, Q)
    own, named = curve.at_budget(f, 0.05), curve.at_budget(name, 0.05)
    assert close(own.acceptance, named.acceptance, tolerance)
    assert close(own.divergence(f), F(1, 20), tolerance)
    assert curve.at_budget(f, 0).distribution == Q


@pytest.mark.parametrize("name", ["kl", "hellinger", "tv2"])
def test_the_band_of_a_users_own_f(name):
    curve, f = Curve(P, Q), Generator.named(name)
    for own, named in zip(curve.band(lambda z: f(z), 0.99), curve.band(name, 0.99), strict=True):
        assert close(own, named)


def test_an_f_that_is_flat_near_one_buys_acceptance_for_nothing():
    found = Curve(P, Q).at_budget(lambda z: max(0, abs(z - 1) - F(1, 3)), 0)
    assert close(found.acceptance, F(3, 5))


def test_a_users_own_f_takes_its_limits():
    f = Generator(lambda z: z * math.log(z), at_zero=0, slope_at_infinity=math.inf)
    assert divergence([1, 0], ["1/2", "1/2"], f) == pytest.approx(math.log(2))
    assert divergence(["1/2", "1/2"], [1, 0], f) == math.inf
    assert divergence([1, 0], ["1/2", "1/2"], lambda z: -mpmath.log(z)) == math.inf
    tilted = Generator(lambda z: z * z - 1, derivative=lambda z: 2 * z).centred()
    assert (tilted(3), tilted.slopes(3)) == (4, (4, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Generator(3), "^f and its derivative must be functions$"),
        (lambda: Generator(abs, derivative=3), "^f and its derivative must be functions$"),
        (lambda: Generator(lambda z: z), r"^f\(1\) must be 0$"),
        (lambda: Generator(lambda z: -((z - 1) ** 2)), "^f must be convex$"),
        (lambda: Generator(lambda z: min(abs(z - 1), 5)), "^f must be convex$"),
        (lambda: Generator(lambda z: max(z - 1, 0) ** 0.99), "^f must be convex$"),
        (lambda: Generator(lambda z: None), r"^f\(z\) must be a number, not None$"),
        (lambda: Generator(lambda z: 1 / (z - 1)), r"^f fails at 1 \([^;]*\)$"),
        (lambda: Generator(lambda z: 0, at_zero="x"), "^at_zero must be a decimal"),
        (lambda: Generator(lambda z: 0, slope_at_infinity=[]), "^the slope must be a number"),
        (lambda: Generator(lambda z: -math.log(z))(0), r"^f fails at 0 .*; pass its limit.*\)$"),
        (lambda: Generator(lambda z: z * mpmath.log(z))(0), r"^f\(z\) is NaN; if z is 0"),
        (lambda: Generator(lambda z: 0).slopes(1), r"^this needs f′: pass .*\)$"),
        (lambda: Generator(lambda z: 0, derivative=lambda z: None).slopes(1), r"^f′\(z\) must"),
        (lambda: divergence([0, 1], [1, 0], lambda z: 0), r"^this needs lim f\(z\)/z.*\)$"),
        (lambda: Generator.named("kl")(-1), "^f is defined only for z ≥ 0$"),
        (lambda: Generator.named("kl")(None), "^z must be a number"),
    ],
)
def test_a_bad_f_names_its_cause(call, message):
    with refused(message):
        call()
