"""The paper's definitions, written again without the reference, so that checks are independent."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import mpmath
from hypothesis import strategies as st

from mentored.proofs_checks.strategies import Pair
from mentored.proofs_checks.trial import real
from mentored.spec.rules import parse_divergence

Law = Sequence[Fraction]

HALF = Fraction(1, 2)
TOLERANCE = Fraction(1, 10**20)  # for mpmath's results, which carry more digits than this

SHARES = st.integers(1, 23).map(lambda n: Fraction(n, 24))  # strictly between 0 and 1
ODDS = st.integers(1, 28).map(lambda n: 1 + Fraction(n, 4))


def law(text: str) -> tuple[Fraction, ...]:
    return tuple(map(Fraction, text.split()))


EXAMPLE = Pair(law("1/2 3/10 3/20 1/20"), law("1/10 1/5 3/10 2/5"))


def normalised_pair(draft: Sequence[int], target: Sequence[int]) -> Pair:
    sides = ((weights, sum(weights)) for weights in (draft, target))
    return Pair(*(tuple(Fraction(w, total) for w in weights) for weights, total in sides))


def excess(x: Iterable[Any], y: Iterable[Any], scale: Any = 1) -> Any:
    """Σ (x − scale·y)₊, which is TV(x, y) for two distributions."""
    return sum(max(xi - scale * yi, Fraction(0)) for xi, yi in zip(x, y, strict=True))


def overlap(x: Iterable[Any], y: Iterable[Any]) -> Any:
    """The acceptance of draft x when y is emitted."""
    return sum(map(min, x, y))


def clamp(p: Law, q: Law, low: Fraction, high: Fraction) -> tuple[Fraction, ...]:
    return tuple(max(low * qi, min(pi, high * qi)) for pi, qi in zip(p, q, strict=True))


def ratios(p: Law, q: Law) -> list[Fraction]:
    return [pi / qi for pi, qi in zip(p, q, strict=True)]


def in_box(pi: Law, p: Law, q: Law) -> bool:
    return all(min(y, z) <= x <= max(y, z) for x, y, z in zip(pi, p, q, strict=True))


def mass(values: Law, tokens: Iterable[int]) -> Fraction:
    return sum((values[token] for token in tokens), Fraction(0))


def regions(pair: Pair, a: Fraction, b: Fraction) -> tuple[list[int], list[int], list[int]]:
    """A, I and B of (22) to (24): the tokens that are cut, left alone and raised."""
    z = ratios(*pair)
    tokens = range(len(z))
    return (
        [i for i in tokens if z[i] > 1 + a],
        [i for i in tokens if 1 - b <= z[i] <= 1 + a],
        [i for i in tokens if z[i] < 1 - b],
    )


def on_curve(pair: Pair, a: Fraction, b: Fraction) -> bool:
    """Definition 3.11."""
    (p, q), z = pair, ratios(*pair)
    cut, inside, raised = regions(pair, a, b)
    balanced = b * mass(q, raised) - a * mass(q, cut) == mass(p, inside) - mass(q, inside)
    return 0 <= a < max(z) - 1 and 0 <= b < 1 - min(z) and balanced


def acceptance_at(pair: Pair, share: Fraction) -> Fraction:
    """The acceptance that lies `share` of the way from lossless to the best on q's support."""
    best = sum(p for p, q in zip(*pair, strict=True) if q)
    return Fraction(overlap(*pair) + share * (best - overlap(*pair)))


@dataclass(frozen=True)
class Generator:
    """A convex f with f(1) = 0, with its derivatives from the left and from the right."""

    name: str
    f: Callable[[Any], Any]
    left: Callable[[Any], Any]
    right: Callable[[Any], Any]
    at_infinity: Any  # the limit of f(z)/z

    def divergence(self, pi: Sequence[Any], q: Law) -> Any:
        """Equations (1) and (58)."""
        terms = [
            _times(qi, self.f(_times(1 / qi, x))) if qi else _times(x, self.at_infinity)
            for x, qi in zip(pi, q, strict=True)
            if x or qi
        ]
        if math.inf in terms:
            return math.inf
        return sum(terms if all(map(_rational, terms)) else map(real, terms))

    def __str__(self) -> str:
        return self.name


def _rational(x: object) -> bool:
    return isinstance(x, int | Fraction)


def _times(x: Any, y: Any) -> Any:
    return x * y if _rational(x) and _rational(y) else real(x) * real(y)


def smooth(name: str, f: Callable[[Any], Any], slope: Callable[[Any], Any], end: Any) -> Generator:
    return Generator(name, f, slope, slope, end)


def _polyhedral(name: str, *lines: tuple[Any, Any]) -> Generator:
    """The largest of slope·(z − 1) + height."""

    def f(z: Any) -> Any:
        return max(_times(slope, z - 1) + height for slope, height in lines)

    def slopes(z: Any) -> list[Any]:
        top = f(z)
        return [slope for slope, height in lines if _times(slope, z - 1) + height == top]

    return Generator(name, f, lambda z: min(slopes(z)), lambda z: max(slopes(z)), max(lines)[0])


def _amari(name: str, alpha: Fraction) -> Generator:
    k = real(alpha)
    return smooth(
        name,
        lambda z: (real(z) ** k - k * real(z) + k - 1) / (k * (k - 1)) if z or k > 0 else math.inf,
        lambda z: (real(z) ** (k - 1) - 1) / (k - 1),
        math.inf if k > 1 else 1 / (1 - k),
    )


def _log(z: Any) -> Any:
    return mpmath.log(real(z))


def _sqrt(z: Any) -> Any:
    return mpmath.sqrt(real(z))


KL = smooth("kl", lambda z: real(z) * _log(z) if z else 0, lambda z: 1 + _log(z), math.inf)
REVERSE_KL = smooth("reverse_kl", lambda z: -_log(z), lambda z: -1 / real(z), 0)
HELLINGER = smooth("hellinger", lambda z: 1 - _sqrt(z), lambda z: -1 / (2 * _sqrt(z)), 0)
CHI2 = smooth("chi2", lambda z: (z - 1) ** 2, lambda z: 2 * (z - 1), math.inf)
REVERSE_CHI2 = smooth(
    "reverse_chi2", lambda z: (z - 1) ** 2 / z if z else math.inf, lambda z: 1 - 1 / z**2, 1
)
TV = _polyhedral("tv", (HALF, 0), (-HALF, 0))
TV2 = _polyhedral("tv2", (1, 0), (-1, 0), (4, -2), (-4, -2))

# Differentiable, but straight beyond |z − 1| = 1/2, so that its optimum need not be unique.
HUBER = smooth(
    "huber",
    lambda z: (z - 1) ** 2 if abs(z - 1) <= HALF else abs(z - 1) - HALF**2,
    lambda z: max(-1, min(2 * (z - 1), 1)),
    1,
)

RATIONAL = (CHI2, REVERSE_CHI2, TV, TV2)
_NAMED = {g.name: g for g in (KL, REVERSE_KL, HELLINGER, *RATIONAL)}


def generator(name: str) -> Generator:
    """A row of the paper's Table 1."""
    alpha = parse_divergence(name).alpha
    return _NAMED[name] if alpha is None else _amari(name, alpha)
