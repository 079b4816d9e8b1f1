"""Users' numbers and distributions, as fractions."""

import math
from decimal import Decimal
from fractions import Fraction
from numbers import Rational, Real
from typing import Any

from mentored.reference.numbers import Rounded, Vector, from_mpf
from mentored.spec.errors import MentoredError, shown
from mentored.spec.numbers import parse_number, whole_number
from mentored.spec.probabilities import MAX_EXACT_TOKENS, check_lengths, check_total, listed

MAX_PRECISION = 1000
# Exact work grows as tokens × (bits of the common denominator)².
_MAX_WORK = 2**39
_MAX_SOLVING_WORK = 2**32  # a solve does some fifty operations a token, where a sum does one
_FLOAT_BITS = 1100  # no list of floats has a longer common denominator
_MAX_BINARY_EXPONENT = 2**20


def exact(value: Any, what: str) -> Fraction:
    """A finite number. A float stands for its binary value."""
    if type(value) is float and math.isfinite(value):
        return Fraction(*value.as_integer_ratio())
    if isinstance(value, Fraction):
        return value
    if isinstance(value, str | Decimal):
        return parse_number(str(value), what)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise MentoredError(f"{what} must be a number, not {shown(value)}")
    if isinstance(value, Rational):
        return Fraction(int(value.numerator), int(value.denominator))
    if value != value or value in (math.inf, -math.inf):
        raise MentoredError(f"{what} must be finite, not {shown(value)}")
    if not hasattr(value, "_mpf_"):
        return Fraction(float(value))
    if abs(value._mpf_[2]) > _MAX_BINARY_EXPONENT:
        raise MentoredError(f"{what} has too large an exponent")
    return from_mpf(value._mpf_)


def parameter(value: object, what: str, least: float = 0, most: float = math.inf) -> Fraction:
    """A number in [least, most]. A float stands for the decimal that it prints as, as in a rule."""
    number = exact(value, what)
    if isinstance(value, float):
        number = Fraction(repr(float(value)))
    if not least <= number <= most:
        span = f"at least {least}" if most == math.inf else f"between {least} and {most}"
        raise MentoredError(f"{what} must be {span}, not {shown(value)}")
    return number


def precision(digits: object) -> int:
    return whole_number(digits, "digits", 1, MAX_PRECISION)


def numbers(values: object, what: str) -> Vector:
    """A list of at least one number."""
    items = listed(values, what, MAX_EXACT_TOKENS)
    if not items:
        raise MentoredError(f"{what} is empty")
    return tuple(exact(item, f"{what}[{index}]") for index, item in enumerate(items))


def distribution(values: object, what: str) -> Vector:
    """Probabilities that sum to exactly 1."""
    masses = numbers(values, what)
    scale = 1
    for index, mass in enumerate(masses):
        if not 0 <= mass.numerator < 2 * mass.denominator:
            fault = "negative" if mass < 0 else "above 1"
            raise MentoredError(f"{what}[{index}] is {fault}: {Rounded(mass)}")
        if scale % mass.denominator:
            scale = math.lcm(scale, mass.denominator)
            if len(masses) * scale.bit_length() ** 2 > _MAX_WORK:
                raise MentoredError(
                    f"the denominators of {what} are too large for exact arithmetic; pass floats"
                )
    counts = [mass.numerator * (scale // mass.denominator) for mass in masses]
    total = sum(counts)
    if total == scale:
        return masses
    check_total(total / scale, masses, values, what)
    return tuple(type(mass)(count, total) for mass, count in zip(masses, counts, strict=True))


def pair(
    first: object, second: object, names: tuple[str, str] = ("draft", "target")
) -> tuple[Vector, Vector]:
    """Two distributions over the same tokens."""
    one, other = distribution(first, names[0]), distribution(second, names[1])
    check_lengths(len(one), len(other), names)
    return one, other


def problem(draft: object, target: object) -> tuple[Vector, Vector]:
    """A draft and a target whose fractions are short enough to solve with."""
    laws = pair(draft, target)
    for what, law in zip(("draft", "target"), laws, strict=True):
        bits = math.lcm(*{mass.denominator for mass in law}).bit_length()
        most = max(_FLOAT_BITS, math.isqrt(_MAX_SOLVING_WORK // len(law)))
        if bits > most:
            raise MentoredError(
                f"the common denominator of {what} has {bits:,} bits, and the limit for an exact"
                f" solve of {len(law):,} tokens is {most:,}; round the numbers, or solve in floats"
            )
    return laws
