"""The worked example, strategies and second definitions that the oracle's tests share."""

import math
from contextlib import suppress
from fractions import Fraction as F

import mpmath
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from mentored import MentoredError

mp = mpmath.mp.clone()
mp.dps = 120


def law(text):
    return tuple(map(F, text.split()))


P, Q = law("1/2 3/10 3/20 1/20"), law("1/10 1/5 3/10 2/5")

# The paper's Table 1, with the limit of f(z)/z.
TABLE = {
    "kl": (lambda z: z * mp.log(z) if z else 0, mp.inf),
    "reverse_kl": (lambda z: -mp.log(z), 0),
    "hellinger": (lambda z: 1 - mp.sqrt(z), 0),
    "chi2": (lambda z: (z - 1) ** 2, mp.inf),
    "reverse_chi2": (lambda z: (z - 1) ** 2 / z if z else mp.inf, 1),
    "tv": (lambda z: abs(z - 1) / 2, 0.5),
    "tv2": (lambda z: 2 * max(abs(z - 1) / 2, 2 * abs(z - 1) - 1), 4),
    "amari(1.5)": (lambda z: (z**1.5 - 1.5 * z + 0.5) / 0.75, mp.inf),
    "amari(-1.5)": (lambda z: (z**-1.5 + 1.5 * z - 2.5) / 3.75 if z else mp.inf, mp.mpf(2) / 5),
    "amari(0.75)": (lambda z: (z**0.75 - 0.75 * z - 0.25) / -0.1875, 4),
    "amari(0.25)": (lambda z: (z**0.25 - 0.25 * z - 0.75) / -0.1875, mp.mpf(4) / 3),
}
NAMES = list(TABLE)


def real(x):
    return mp.mpf(x.numerator) / x.denominator if isinstance(x, F) else mp.mpf(x)


def close(x, y, tolerance=1e-48):
    x, y = real(x), real(y)
    return x == y or (mp.isfinite(y) and abs(x - y) <= tolerance * max(1, abs(y)))


def by_definition(pi, q, name):
    f, far = TABLE[name]
    tokens = zip(map(real, pi), map(real, q), strict=True)
    return sum(y * f(x / y) if y else x * far if x else 0 for x, y in tokens)


def overlap(x, y):
    return sum(map(min, x, y))


def reach(p, q):
    return sum(x for x, y in zip(p, q, strict=True) if y)


def partway(p, q, share, end=None):
    """The acceptance that lies `share` of the way along the curve."""
    return overlap(p, q) + share * ((end or reach(p, q)) - overlap(p, q))


def clamped(p, q, a, b):
    return tuple(max((1 - b) * y, min(x, (1 + a) * y)) for x, y in zip(p, q, strict=True))


def scaled(weights):
    total = F(sum(weights))
    return tuple(weight / total for weight in weights)


def laws(size, zeros=True, extreme=False):
    """Small weights, so that ties, equal ratios and zeros are common."""
    weights = [*[0] * 2 * zeros, 1, 1, 2, 3, 4, 6, 7, 40, *[F(1, 10**30), F(3, 10**12)] * extreme]
    return st.lists(st.sampled_from(weights), min_size=size, max_size=size).filter(any).map(scaled)


def pairs(zeros=True, extreme=False, count=2):
    sizes = st.sampled_from([3, 2, 4, 5, 7, 1])
    return sizes.flatmap(lambda size: st.tuples(*[laws(size, zeros, extreme)] * count))


shares = st.sampled_from([F(1, 3), F(1, 2), F(1, 50), F(4, 5), F(99, 100), F(0), F(1)])
names = st.sampled_from(NAMES)
RULES = [
    "lossless",
    "odds=2",
    "odds=30",
    "kl=0.05",
    "reverse_kl=0.1",
    "tv=0.1",
    "chi2=0.3",
    "acceptance=0.8",
    "ensemble=0.3",
    "lenience=0.5",
    "boosted=0.1",
    "boosted(0.9)=0.3",
]
rules = st.sampled_from(RULES)

_scalars = st.sampled_from(
    [None, True, -1, 0, 1, 2, 10**400, 0.5, 1e308, math.nan, math.inf, 1j, F(1, 3), b"1"]
) | st.sampled_from(["", "x", "1/2", "1/0", "1e999999999", "kl", "odds=2", object(), {}, len])
junk = st.recursive(_scalars, lambda inner: st.lists(inner, max_size=3), max_leaves=5)


def forall(*strategies, examples=60):
    quick = settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # the cases are small already, and shrinking them is slow
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: quick(given(*strategies)(test))


def answer_or_refusal(function, arguments, place, value):
    """The answers to sound arguments, which are never refused, and with junk in one place."""
    answers = [function(*arguments)]
    spoilt = list(arguments)
    spoilt[place % len(spoilt)] = value
    try:
        answers.append(function(*spoilt))
    except MentoredError as error:
        message = str(error)
        assert 0 < len(message) < 300
    return answers


_JUNK = [
    None,
    "x",
    -1,
    0,
    1,
    2,
    0.5,
    math.nan,
    math.inf,
    True,
    [],
    [0, 0],
    [1, -1],
    [2, 1],
    {},
    [[]],
]


def answers_with_junk(function, sound):
    """The answers to sound keywords, and to whatever junk in one of them is not refused."""
    answers = [function(**sound)]
    for name in sound:
        with refused(rf"\b{name}\b"):
            function(**{**sound, name: object()})
        for value in _JUNK:
            with suppress(MentoredError):
                answers.append(function(**{**sound, name: value}))
    return answers


def refused(message):
    return pytest.raises(MentoredError, match=message)
