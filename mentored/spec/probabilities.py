"""What counts as a list of probabilities, in every arithmetic."""

from collections.abc import Iterable, Mapping, Set
from itertools import islice
from typing import Any

from mentored.spec.errors import MentoredError, shown

MAX_TOKENS = 1_000_000
MAX_EXACT_TOKENS = 300_000

# How far from 1 rounding can move a sum.
_SINGLE_PRECISION = 1e-4
_HALF_PRECISION = 2**-8
_SHORT_DECIMALS = 0.021
_MOST_PLACES = 9


def listed(values: Any, what: str, most: int = MAX_TOKENS) -> list[Any]:
    """The items of a sequence, an array or a tensor, of which there are at most `most`."""
    try:
        if isinstance(values, str | bytes | bytearray | Mapping | Set):
            raise TypeError
        if hasattr(values, "tolist") and len(values) <= most:
            values = values.tolist()
        items = list(islice(values, most + 1))
    except TypeError:
        raise MentoredError(f"{what} must be a list, not {shown(values)}") from None
    if len(items) > most:
        raise MentoredError(f"{what} is too long: the limit is {most:,} entries")
    return items


def check_lengths(first: int, second: int, names: tuple[str, str]) -> None:
    if first != second:
        raise MentoredError(f"{names[0]} has {first} tokens but {names[1]} has {second}")


def check_total(total: float, values: Iterable[Any], source: object, what: str) -> None:
    """Refuse a sum that misses 1 by more than rounding. `source` is what the user passed."""
    miss = abs(total - 1)
    if miss <= _SINGLE_PRECISION:
        return
    if miss <= _HALF_PRECISION and "float16" in str(getattr(source, "dtype", "")):
        return
    if miss > _SHORT_DECIMALS or miss >= _decimal_rounding([float(x) for x in values]):
        raise MentoredError(f"the probabilities of {what} sum to {total:.6g}, not 1")


def _decimal_rounding(values: list[float]) -> float:
    """Just under half a unit in the last place for each value, if all are short decimals."""
    for places in range(_MOST_PLACES):
        if all(round(value, places) == value for value in values):
            return 0.499 * len(values) * 0.1**places
    return 0.0
