"""Numbers as users write and pass them."""

import math
import re
from fractions import Fraction
from numbers import Integral, Real

from mentored.spec.errors import MentoredError, shown

# Fraction("1e999999999") would spend minutes building the power.
MAX_DIGITS = 1000
MAX_EXPONENT = 1000

_NUMBER = re.compile(r"[+-]?(?:\d+/\d+|(?:\d+\.?\d*|\.\d+)(?:e(?P<exponent>[+-]?\d+))?)", re.I)


def parse_number(text: str, what: str) -> Fraction:
    """The exact value of a decimal or a fraction. `what` names it in errors."""
    text = text.strip()
    if len(text) > MAX_DIGITS:
        raise MentoredError(f"{what} is longer than {MAX_DIGITS} characters")
    match = _NUMBER.fullmatch(text)
    if match is None:
        raise MentoredError(f"{what} must be a decimal or a fraction, not {shown(text)}")
    if abs(int(match["exponent"] or 0)) > MAX_EXPONENT:
        raise MentoredError(f"{what} has an exponent beyond ±{MAX_EXPONENT}: {shown(text)}")
    try:
        return Fraction(text)
    except ZeroDivisionError:
        raise MentoredError(f"{what} divides by zero: {shown(text)}") from None


def whole_number(value: object, what: str, least: int = 0, most: int = 2**63 - 1) -> int:
    """`value` as an int in [least, most]."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise MentoredError(f"{what} must be a whole number, not {shown(value)}")
    if int(value) < least:
        raise MentoredError(f"{what} must be at least {least}, not {shown(value)}")
    if int(value) > most:
        raise MentoredError(f"{what} must be at most {most}, not {shown(value)}")
    return int(value)


def real_number(value: object, what: str, least: float = 0, most: float = math.inf) -> float:
    """`value` as a finite float in [least, most]."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise MentoredError(f"{what} must be a number, not {shown(value)}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not (math.isfinite(number) and least <= number <= most):
        span = f"at least {least:g}" if most == math.inf else f"between {least:g} and {most:g}"
        raise MentoredError(f"{what} must be finite and {span}, not {shown(value)}")
    return number
