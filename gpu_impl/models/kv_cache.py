"""The KV cache of the tuned runners: a bounded pool of slots, one for each token.

A row is a list of slots, so rewinding, forking and reusing a prefix move no keys or values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mentored.gpu_impl.models.runner import Runner

Slots = NDArray[np.int32]

MOST_PREFIXES = 32
_SMALLEST_CAPACITY = 256
_UNBOUNDED = 2**31 - 1
_SPARE = 64  # free slots found at a time, as finding them walks every row


class SlotRow:
    def __init__(self, cache: "KVCache", slots: Slots) -> None:
        self.cache = cache
        self.slots = slots  # replaced, never changed in place: forks share it
        cache.rows.add(self)

    @property
    def length(self) -> int:
        return len(self.slots)

    def rewind(self, length: int) -> None:
        self.slots = self.slots[:length]

    def fork(self) -> "SlotRow":
        return SlotRow(self.cache, self.slots)

    def release(self) -> None:
        self.rewind(0)
        self.cache.rows.discard(self)


class Pass(NamedTuple):
    """Where one pass reads and writes. Row b's new tokens are its last `counts[b]`."""

    table: Slots  # [B, longest]: the slot of each of a row's positions, and then SCRATCH
    lengths: Slots  # [B], with the new tokens
    counts: Slots  # [B]


class _Prefix(NamedTuple):
    ids: NDArray[np.int64]
    slots: Slots


class KVCache:
    """A slot is free when no row or prefix lists it, so an interrupted round can leak none."""

    SCRATCH = 0  # where padding is written; never part of a row

    def __init__(self) -> None:
        self.rows: set[SlotRow] = set()
        self.limit = _UNBOUNDED  # slots, with SCRATCH
        self.used = 1  # no slot from here on is listed
        self._prefixes: list[_Prefix] = []  # the least recently used first
        self._spare: Slots = np.empty(0, np.int32)

    @property
    def held(self) -> int:
        """The slots of rows. Remembered prefixes do not count, as they give way."""
        return len(set().union(*(row.slots.tolist() for row in self.rows)))

    def admit(self, ids: Sequence[int]) -> SlotRow:
        wanted = np.asarray(ids, np.int64)
        shared = [shared_length(prefix.ids, wanted) for prefix in self._prefixes]
        if not any(shared):
            return SlotRow(self, np.empty(0, np.int32))
        self._prefixes.append(best := self._prefixes.pop(int(np.argmax(shared))))
        return SlotRow(self, best.slots[: max(shared)])

    def remember(self, row: SlotRow, ids: Sequence[int]) -> None:
        known = np.asarray(ids[: row.length], np.int64)
        if len(known) == 0:
            return
        others = [p for p in self._prefixes if shared_length(p.ids, known) < len(p.ids)]
        if all(shared_length(prefix.ids, known) < len(known) for prefix in others):
            self._prefixes = [*others, _Prefix(known, row.slots[: len(known)])][-MOST_PREFIXES:]

    def forget(self) -> None:
        """Drop every remembered prefix."""
        self._prefixes = []

    def grow(self, rows: Sequence[SlotRow], counts: Sequence[int]) -> Pass:
        """Give each row `count` more slots."""
        free = self._take(sum(counts))
        lengths = [row.length + count for row, count in zip(rows, counts, strict=True)]
        table = np.full((len(rows), max(lengths)), self.SCRATCH, np.int32)
        start = 0
        for line, row, count in zip(table, rows, counts, strict=True):
            row.slots = np.concatenate((row.slots, free[start : start + count]))
            line[: row.length] = row.slots
            start += count
        return Pass(table, np.array(lengths, np.int32), np.array(counts, np.int32))

    def capacity(self) -> int:
        """The slots to allocate, for a runner whose arrays grow with use."""
        return min(self.limit, bucket(self.used))

    def _take(self, count: int) -> Slots:
        while len(self._spare) < count:
            self._find_spare(count + _SPARE)
            if len(self._spare) < count:
                if not self._prefixes:
                    raise MemoryError("the KV cache is full")
                del self._prefixes[0]
        taken, self._spare = self._spare[:count], self._spare[count:]
        self.used = max(self.used, int(taken.max(initial=0)) + 1)
        return taken

    def _find_spare(self, most: int) -> None:
        """The lowest free slots, so that no more memory is touched than need be."""
        listed = np.zeros(min(self.limit, self.used + most), bool)
        listed[self.SCRATCH] = True
        for row in self.rows:
            listed[row.slots] = True
        for prefix in self._prefixes:
            listed[prefix.slots] = True
        self.used = len(listed) - int(listed[::-1].argmax())
        self._spare = np.flatnonzero(~listed)[:most].astype(np.int32)


class SlotRunner(Runner[SlotRow]):
    """A runner whose keys depend on nothing but the tokens before them, so prefixes are reused."""

    def __init__(self) -> None:
        self.kv_cache = KVCache()

    def admit(self, ids: Sequence[int] = ()) -> SlotRow:
        return self.kv_cache.admit(ids)

    def remember(self, row: SlotRow, ids: Sequence[int]) -> None:
        self.kv_cache.remember(row, ids)

    def bound(self, tokens: int) -> int:
        if self.kv_cache.limit == _UNBOUNDED:
            self.kv_cache.limit = max(self.kv_cache.used, min(1 + tokens, _UNBOUNDED - 1))
        return self.kv_cache.limit - 1


def shared_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    """How many ids both begin with."""
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def bucket(size: int) -> int:
    """The power of two that holds `size`."""
    return max(_SMALLEST_CAPACITY, 1 << (size - 1).bit_length())
