"""What a check says about one case."""

import dataclasses
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import mpmath

_LONGEST_FRACTION = 10**12


class Violation(Exception):
    """The statement is false on this case."""


class Trial:
    """A case counts only if its check tested something and did not call it trivial.

    So a check whose premises do not hold simply returns. Numbers may be ints, Fractions, floats
    or mpmath's; two rationals are compared exactly, and NaN never passes.
    """

    def __init__(self) -> None:
        self.gaps: dict[str, float] = {}
        self.slacks: dict[str, float] = {}
        self._tested = False
        self._trivial = False

    @property
    def exercised(self) -> bool:
        return self._tested and not self._trivial

    def trivial(self, when: bool = True) -> None:
        """Test this case, but do not count it: its bound could not have failed."""
        self._trivial |= bool(when)

    def require(self, condition: object, failure: str) -> None:
        """`failure` says what is wrong if the condition is false."""
        self._tested = True
        if not condition:
            raise Violation(failure)

    def equal(self, found: object, expected: object, what: str) -> None:
        """Exact equality. Lists and tuples with the same items are equal."""
        self._tested = True
        if _frozen(found) != _frozen(expected):
            raise Violation(f"{what} is {describe(found)}, not {describe(expected)}")

    def close(self, found: Any, expected: Any, tolerance: float | Fraction, what: str) -> None:
        """Numbers or flat sequences within `tolerance`. The report shows the largest gap."""
        self._tested = True
        left, right = (list(x) if hasattr(x, "__len__") else [x] for x in (found, expected))
        gaps = [abs(_difference(x, y)) for x, y in zip(left, right, strict=False)]
        if len(left) != len(right) or not all(_difference(tolerance, gap) >= 0 for gap in gaps):
            raise Violation(
                f"{what} is {describe(found)}, not within {float(tolerance):g}"
                f" of {describe(expected)}"
            )
        self.gaps[what] = max(self.gaps.get(what, 0.0), *map(float, gaps))

    def at_most(
        self,
        value: Any,
        bound: Any,
        what: str,
        *,
        tolerance: float | Fraction = 0,
        slack: bool = False,
    ) -> None:
        """value ≤ bound. With `slack`, the search seeks the least bound − value and reports it."""
        self._tested = True
        room = _difference(bound, value)
        if not _difference(room, -tolerance) >= 0:
            raise Violation(f"{what}: {describe(value)} exceeds {describe(bound)}")
        if slack and mpmath.isfinite(float(room)):
            self.slacks[what] = min(self.slacks.get(what, float(room)), float(room))


def real(number: Any) -> Any:
    """A number as mpmath's, at the working precision. mpmath takes no Fraction itself."""
    if isinstance(number, Fraction):
        return mpmath.mpf(number.numerator) / number.denominator
    return mpmath.mpf(number if isinstance(number, int | mpmath.mpf) else float(number))


def describe(value: object) -> str:
    """A case or a number as a reader would write it."""
    if isinstance(value, Fraction):
        short = max(abs(value.numerator), value.denominator) < _LONGEST_FRACTION
        return str(value) if short else f"≈{mpmath.nstr(real(value), 12)}"
    if isinstance(value, float | mpmath.mpf):
        return str(mpmath.nstr(real(value), 12))
    if dataclasses.is_dataclass(value) and type(value).__str__ is object.__str__:
        return _fields({f.name: getattr(value, f.name) for f in dataclasses.fields(value)})
    if hasattr(value, "_asdict"):
        return _fields(value._asdict())
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{describe(k)}: {describe(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(describe, value))
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    return describe(value.tolist()) if hasattr(value, "tolist") else str(value)


def _fields(values: Mapping[str, object]) -> str:
    """name = value, with the fields of a nested record in its place."""
    return ", ".join(
        describe(value) if hasattr(value, "_asdict") else f"{name} = {describe(value)}"
        for name, value in values.items()
    )


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def _difference(left: Any, right: Any) -> Any:
    if isinstance(left, int | Fraction) and isinstance(right, int | Fraction):
        return left - right
    left, right = real(left), real(right)
    return 0 if left == right else left - right  # equal infinities differ by nothing
