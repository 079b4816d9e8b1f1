"""f-divergences in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from mentored.solvers.inputs import SMALLEST, Array
from mentored.spec.errors import MentoredError, shown
from mentored.spec.rules import Divergence, parse_divergence

CONVEXITY_GRID = 1.5 ** np.arange(-6.0, 7.0)  # where a user's f is tried


@dataclass(frozen=True, eq=False)
class Generator:
    """An f as `centred(z) + tilt·(z − 1)`. Sums use the first term alone, which cannot cancel.

    Call `centred` with numpy's floating-point warnings off: it overflows to ∞ by design.
    """

    centred: Callable[[Any], Any]
    far: Callable[[], float]  # the limit of centred(z)/z
    tilt: float = 0.0
    lowest: float | None = 1.0  # where f is least, if known

    def extremes(self, low: float, high: float) -> tuple[float, float]:
        """The least and greatest of f on [low, high]."""

        def f(z: float) -> float:
            return float(self.centred(np.float64(z)) + self.tilt * (z - 1))

        if self.lowest is None:
            from scipy.optimize import minimize_scalar

            best = float(minimize_scalar(f, bounds=(low, high), options={"xatol": 1e-12}).x)
        else:
            best = min(max(self.lowest, low), high)
        ends = f(low), f(high)
        return min(f(best), 0.0, *ends), max(ends)


def as_generator(name: object) -> Generator:
    """A name, or a convex function of floats or of arrays."""
    return _own(name) if callable(name) else _built_in(parse_divergence(name))


def divergence(pi: Array, target: Array, f: Generator) -> float:
    allowed = target > 0
    with np.errstate(all="ignore"):
        total = float(np.sum(target[allowed] * f.centred(pi[allowed] / target[allowed])))
    outside = float(pi[~allowed].sum())
    return total + outside * f.far() if outside else total


def _kl(z: Any) -> Any:
    return z * np.log(z + 5e-324) - (z - 1)  # the least float makes 0 log 0 equal 0


def _reverse_kl(z: Any) -> Any:
    return (z - 1) - np.log(z)


_NAMED = {
    "kl": Generator(_kl, lambda: math.inf, 1.0, 1 / math.e),
    "reverse_kl": Generator(_reverse_kl, lambda: 1.0, -1.0, math.inf),
    "hellinger": Generator(lambda z: (1 - np.sqrt(z)) ** 2 / 2, lambda: 0.5, -0.5, math.inf),
    "chi2": Generator(lambda z: (z - 1) ** 2, lambda: math.inf),
    "reverse_chi2": Generator(lambda z: (z - 1) * ((z - 1) / z), lambda: 1.0),
    "tv": Generator(lambda z: abs(z - 1) / 2, lambda: 0.5),
    "tv2": Generator(lambda z: np.maximum(abs(z - 1), 4 * abs(z - 1) - 2), lambda: 4.0),
}


@lru_cache(maxsize=64)
def _built_in(name: Divergence) -> Generator:
    if name.name in _NAMED:
        return _NAMED[name.name]
    if name.name != "amari" or name.alpha is None:
        raise MentoredError(f"the float64 solver has no divergence {shown(name.name)}")
    alpha, beta = float(name.alpha), float(name.alpha - 1)

    def growth(log_z: Any, rate: float) -> Any:
        """(z^rate − 1)/rate, without cancelling when the rate is small."""
        return np.expm1(rate * log_z) / rate if abs(rate) > SMALLEST**0.5 else log_z

    def f(z: Any) -> Any:
        if alpha < 0.5:
            return (growth(np.log(z), alpha) - (z - 1)) / beta
        return (z * growth(np.log(z + 5e-324), beta) - (z - 1)) / alpha

    return Generator(f, lambda: math.inf if beta >= 0 else -1 / beta)


def _own(function: Callable[[Any], Any]) -> Generator:
    def evaluate(z: Any) -> Any:
        try:
            return np.asarray(function(z), dtype=np.float64).reshape(np.shape(z))
        except (TypeError, ValueError):
            return np.vectorize(scalar, otypes=[np.float64])(z)

    def scalar(z: float) -> float:
        try:
            return float(function(float(z)))
        except (ArithmeticError, TypeError, ValueError) as error:
            if z == 0:
                return math.nan
            raise MentoredError(f"f fails at {z} ({error})") from error

    def f(z: Any) -> Any:
        values = evaluate(z)
        if np.isnan(values).any():
            raise MentoredError("f must give a number or ∞ for every ratio, 0 included")
        return values[()]

    grid = CONVEXITY_GRID
    with np.errstate(all="ignore"):
        values = f(grid.copy())
        if not (values[6] == 0 and np.all(np.diff(np.diff(values) / np.diff(grid)) > -1e-9)):
            raise MentoredError("f must be convex, with f(1) = 0")
    return Generator(f, lambda: slope_at_infinity(function), lowest=None)


def slope_at_infinity(function: object) -> float:
    if not hasattr(function, "slope_at_infinity"):
        raise MentoredError("this needs lim f(z)/z: pass a Generator with slope_at_infinity")
    return float(function.slope_at_infinity)
