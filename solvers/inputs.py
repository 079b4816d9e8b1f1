"""Users' numbers and distributions, as float64."""

import math
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mentored.spec.errors import MentoredError, shown
from mentored.spec.numbers import parse_number, real_number
from mentored.spec.probabilities import MAX_TOKENS, check_lengths, check_total, listed

Array = NDArray[np.float64]

# A smaller probability of the target is raised to this, so that every ratio is finite.
SMALLEST = 1e-300


def parameter(value: object, what: str, least: float = 0, most: float = math.inf) -> float:
    if type(value) is float and least <= value < most:
        return value
    if isinstance(value, str | Decimal):
        value = parse_number(str(value), what)
    return real_number(value, what, least, most)


def pair(draft: object, target: object) -> tuple[Array, Array]:
    """Two distributions over the same tokens, which share no memory with the caller's."""
    p, q = _distribution(draft, "draft"), _distribution(target, "target")
    check_lengths(len(p), len(q), ("draft", "target"))
    if q.min() < SMALLEST:
        q[(q > 0) & (q < SMALLEST)] = SMALLEST
    p.flags.writeable = q.flags.writeable = False
    return p, q


def _distribution(values: object, what: str) -> Array:
    masses = _array(values, what)
    if not masses.size:
        raise MentoredError(f"{what} is empty")
    if not (masses.min() >= 0 and masses.max() < 2):
        index = int(np.argmin((masses >= 0) & (masses < 2)))
        mass = masses[index]
        fault = "negative" if mass < 0 else "above 1" if mass > 1 else "not a number"
        raise MentoredError(f"{what}[{index}] is {fault}: {mass}")
    total = float(masses.sum())
    check_total(total, masses, values, what)
    return masses / total


def _array(values: Any, what: str) -> Array:
    plain = type(values) is np.ndarray and values.dtype.kind in "fiu" and values.ndim == 1
    if plain and len(values) <= MAX_TOKENS:
        return np.asarray(values, dtype=np.float64)
    items = listed(values, what)
    return np.array(
        [x if type(x) is float else _number(x, f"{what}[{i}]") for i, x in enumerate(items)],
        dtype=np.float64,
    )


def _number(value: object, what: str) -> float:
    if isinstance(value, str | Decimal):
        value = parse_number(str(value), what)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise MentoredError(f"{what} must be a number, not {shown(value)}")
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf
