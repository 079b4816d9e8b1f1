"""The convex functions f behind f-divergences (the paper's Table 1), and a user's own."""

import math
from collections.abc import Callable
from copy import copy
from fractions import Fraction
from itertools import pairwise
from typing import Any

import mpmath

from mentored.reference.inputs import exact, precision
from mentored.reference.numbers import (
    DIGITS,
    ONE,
    ZERO,
    Real,
    Rounded,
    bits_for,
    clamp,
    exp,
    log,
    magnitude,
    power,
    shortened,
)
from mentored.spec.errors import MentoredError, shown
from mentored.spec.rules import Divergence, parse_divergence

_HALF = Fraction(1, 2)
_CONVEXITY_GRID = tuple(Fraction(3, 2) ** k for k in range(-6, 7))
_FLOAT_NOISE = Fraction(1, 10**9)


class Generator:
    """A convex f with f(1) = 0, which defines D_f(π‖q) = Σ q f(π/q).

    `f` takes a Fraction and returns a Fraction, an mpmath number or a float. Give `at_zero` if
    f(0) is only a limit, `slope_at_infinity` (the limit of f(z)/z) for mass where the target has
    none, and `derivative` for multipliers: it returns f′(z), or (left, right) at a kink.
    """

    def __init__(
        self,
        f: Callable[[Any], Any],
        *,
        at_zero: object = None,
        slope_at_infinity: object = None,
        derivative: Callable[[Any], Any] | None = None,
        digits: int = DIGITS,
    ) -> None:
        if not callable(f) or not (derivative is None or callable(derivative)):
            raise MentoredError("f and its derivative must be functions")
        self.digits = precision(digits)
        self._f, self._derivative = f, derivative
        self.definition: object = f  # or a built-in's name: what `solvers.convex` reads
        self._at_zero = None if at_zero is None else _real(at_zero, "at_zero")
        self._far = None if slope_at_infinity is None else _real(slope_at_infinity, "the slope")
        self._lowest: Real | None = None  # where f is least, if known
        self._tilt = ZERO  # the c of f(z) − c(z − 1)
        self._check()

    @staticmethod
    def named(name: object, digits: int = DIGITS) -> "Generator":
        """The f of `kl`, `amari(1/2)` and so on, in the form of the paper's Table 1."""
        divergence = parse_divergence(name)
        generator = _built_in(divergence, precision(digits))
        generator.definition = divergence
        return generator

    def __call__(self, z: object) -> Real:
        z = _ratio(z)
        if z == 0 and self._at_zero is not None:
            value = self._at_zero
        else:
            value = _real(self._call(self._f, z), "f(z)")
        return value if isinstance(value, float) or not self._tilt else value - self._tilt * (z - 1)

    def slopes(self, z: object) -> tuple[Real, Real]:
        """The least and the greatest subgradient of f at z."""
        if self._derivative is None:
            raise MentoredError("this needs f′: pass Generator(f, derivative=...)")
        slope = self._call(self._derivative, _ratio(z))
        left, right = slope if isinstance(slope, tuple) and len(slope) == 2 else (slope, slope)
        return _real(left, "f′(z)") - self._tilt, _real(right, "f′(z)") - self._tilt

    @property
    def slope_at_infinity(self) -> Real:
        """What each unit of mass costs where the target has none."""
        if self._far is None:
            raise MentoredError("this needs lim f(z)/z: pass Generator(f, slope_at_infinity=...)")
        return self._far - self._tilt

    def centred(self) -> "Generator":
        """f(z) − f′(1)(z − 1): the same divergence, from an f that is least at 1."""
        left, right = self.slopes(ONE)
        if left <= 0 <= right:
            return self
        centred = copy(self)
        centred._tilt, centred._lowest = self._tilt + exact(left, "f′(1)"), ONE
        if callable(self.definition):
            centred.definition = lambda z: self._f(z) - float(centred._tilt) * (z - 1)
        return centred

    def _summable(self) -> "Generator":
        """The form of f whose sums cancel least."""
        return self if self._derivative is None else self.centred()

    def _least(self, low: Fraction, high: Fraction) -> Real:
        """The minimum of f on [low, high]."""
        if self._lowest is not None:
            return self(high if isinstance(self._lowest, float) else clamp(self._lowest, low, high))
        known = min(self(low), self(high), self(clamp(ONE, low, high)))
        while high - low > Fraction(1, 10**self.digits):
            middle, step = (low + high) / 2, (high - low) / 16
            if self(middle - step) < self(middle + step):
                high = middle + step
            else:
                low = middle - step
        return min(known, self(Rounded(high)))

    def _call(self, function: Callable[[Any], Any], z: Fraction) -> Any:
        try:
            with mpmath.workprec(bits_for(self.digits)):
                try:
                    return function(z)
                except TypeError:  # a Fraction minus an mpmath number, for one
                    return function(mpmath.mpmathify(z))
        except (ArithmeticError, TypeError, ValueError) as error:
            hint = "; pass its limit as Generator(f, at_zero=...)" if z == 0 else ""
            raise MentoredError(f"f fails at {Rounded(z)} ({error}){hint}") from error

    def _check(self) -> None:
        if self(ONE) != 0:
            raise MentoredError("f(1) must be 0")
        points = [(z, exact(self(z), f"f({z})")) for z in _CONVEXITY_GRID]
        chords = [(fy - fx) / (y - x) for (x, fx), (y, fy) in pairwise(points)]
        if any(after < before - _FLOAT_NOISE for before, after in pairwise(chords)):
            raise MentoredError("f must be convex")


class _BuiltIn(Generator):
    def _call(self, function: Callable[[Any], Any], z: Fraction) -> Any:
        return function(z)

    def _check(self) -> None:
        """Tests hold these to the definition, once."""


def as_generator(divergence: object, digits: int) -> Generator:
    """A name, a Generator or a bare function, as a Generator."""
    if isinstance(divergence, Generator):
        return divergence
    if callable(divergence):
        return Generator(divergence, digits=digits)
    return Generator.named(divergence, digits)


def _ratio(z: object) -> Fraction:
    z = exact(z, "z")
    if z < 0:
        raise MentoredError("f is defined only for z ≥ 0")
    return z


def _real(value: Any, what: str) -> Real:
    if isinstance(value, Fraction):
        return value
    if isinstance(value, float | mpmath.mpf):
        if abs(value) == math.inf:
            return float(value)
        if math.isnan(value):
            raise MentoredError(f"{what} is NaN; if z is 0, pass Generator(f, at_zero=...)")
        return Rounded(exact(value, what))
    return exact(value, what)


def _steps(*kinks: Fraction, slopes: tuple[Fraction | int, ...]) -> Callable[[Fraction], Any]:
    """The one-sided derivatives of a piecewise-linear f."""
    return lambda z: (slopes[sum(z > k for k in kinks)], slopes[sum(z >= k for k in kinks)])


def _built_in(divergence: Divergence, digits: int) -> Generator:
    bits, inf = bits_for(digits), math.inf
    f: Callable[[Fraction], Real]
    slope: Callable[[Fraction], Any]
    at_zero: Real | None = None
    lowest: Real = ONE
    far: Real
    match divergence.name:
        case "kl":
            f, slope = (lambda z: z * log(z, bits)), (lambda z: log(z, bits) + 1 if z else -inf)
            at_zero, far, lowest = ZERO, inf, exp(-ONE, bits)
        case "reverse_kl":
            f, slope = (lambda z: -log(z, bits)), (lambda z: -1 / z if z else -inf)
            at_zero, far, lowest = inf, ZERO, inf
        case "hellinger":
            f, far, lowest = (lambda z: 1 - power(z, _HALF, bits)), ZERO, inf
            slope = lambda z: -power(z, -_HALF, bits) / 2 if z else -inf  # noqa: E731
        case "chi2":
            f, slope, far = (lambda z: (z - 1) ** 2), (lambda z: 2 * (z - 1)), inf
        case "reverse_chi2":
            f, slope = (lambda z: (z - 1) ** 2 / z), (lambda z: 1 - 1 / z**2 if z else -inf)
            at_zero, far = inf, ONE
        case "tv":
            f, slope, far = (lambda z: abs(z - 1) / 2), _steps(ONE, slopes=(-_HALF, _HALF)), _HALF
        case "tv2":
            f, far = (lambda z: max(abs(z - 1), 4 * abs(z - 1) - 2)), Fraction(4)
            slope = _steps(Fraction(1, 3), ONE, Fraction(5, 3), slopes=(-4, -1, 1, 4))
        case "amari" if divergence.alpha is not None:
            return _amari(divergence.alpha, digits)
        case _:
            raise MentoredError(f"the oracle has no divergence {shown(divergence.name)}")
    generator = _BuiltIn(f, at_zero=at_zero, slope_at_infinity=far, derivative=slope, digits=digits)
    generator._lowest = lowest
    return generator


def _amari(alpha: Fraction, digits: int) -> Generator:
    scale = alpha * (alpha - 1)
    bits = bits_for(digits) + max(0, -magnitude(scale))  # the numerator vanishes with the scale

    def f(z: Fraction) -> Fraction:
        raised = power(z, alpha, bits)
        if isinstance(raised, Rounded) and magnitude(raised) < -2 * bits:
            raised = Rounded(0)  # it would change no digit, and its denominator slows every sum
        return shortened((raised - alpha * z + alpha - 1) / scale, bits)

    def slope(z: Fraction) -> Real:
        return (power(z, alpha - 1, bits) - 1) / (alpha - 1) if z or alpha > 1 else -math.inf

    generator = _BuiltIn(
        f,
        at_zero=math.inf if alpha < 0 else None,
        slope_at_infinity=math.inf if alpha > 1 else 1 / (1 - alpha),
        derivative=slope,
        digits=digits,
    )
    generator._lowest = ONE
    return generator
