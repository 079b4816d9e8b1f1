"""A pool of cache slots, one per token, that all rows of a model share.

A row is a list of slots, so rewinding and forking move no keys or values.
"""

from collections.abc import Sequence
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

_SMALLEST_CAPACITY = 256


class SlotRow:
    def __init__(self, pool: "KVCache", slots: NDArray[np.int32], expected_length: int) -> None:
        self._kv_cache = pool
        self.slots = slots  # replaced, never changed in place: forks share it
        self.expected_length = expected_length
        pool.rows.add(self)

    @property
    def length(self) -> int:
        return len(self.slots)

    def rewind(self, length: int) -> None:
        self.slots = self.slots[:length]

    def fork(self) -> "SlotRow":
        return SlotRow(self._kv_cache, self.slots, 0)


class KVCache:
    """A slot is free when no living row lists it, so an interrupted round can leak none."""

    SCRATCH = 0  # where padding is written; never part of a row

    def __init__(self) -> None:
        self.rows: WeakSet[SlotRow] = WeakSet()
        self.used = 1  # one past the highest slot that a row lists

    def admit(self, expected_length: int) -> SlotRow:
        return SlotRow(self, np.empty(0, np.int32), expected_length)

    def grow(self, rows: Sequence[SlotRow], counts: Sequence[int]) -> None:
        """Give each row `count` more slots, the lowest that are free."""
        taken = np.zeros(self.used + sum(counts), bool)
        taken[self.SCRATCH] = True
        for row in self.rows:
            taken[row.slots] = True
        free = np.flatnonzero(~taken).astype(np.int32)
        start = 0
        for row, count in zip(rows, counts, strict=True):
            row.slots = np.concatenate((row.slots, free[start : start + count]))
            start += count
        taken[free[:start]] = True
        self.used = len(taken) - int(taken[::-1].argmax())

    def capacity(self) -> int:
        """The slots to allocate: enough for what is used and for what is expected."""
        return bucket(max(self.used, 1 + sum(row.expected_length for row in self.rows)))


def bucket(size: int) -> int:
    """The power of two that holds `size`."""
    return max(_SMALLEST_CAPACITY, 1 << (size - 1).bit_length())
