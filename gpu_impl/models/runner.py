"""A model and its KV cache. Nothing else touches a cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from mentored.gpu_impl.models.costs import Cost

Wanted = Literal["all", "last", "none"]

# Tokens of a prompt in one pass. It bounds the activations' memory, and other requests' wait.
_CPU_CHUNK, _GPU_CHUNK = 192, 4096


class CacheRow(Protocol):
    """One sequence's part of a cache, which it holds until it is released."""

    @property
    def length(self) -> int: ...

    def rewind(self, length: int) -> None:
        """Forget every token past the first `length`."""

    def fork(self) -> Self:
        """An independent row with the same tokens, which are shared and not copied."""

    def release(self) -> None:
        """Give the cache back. A second call does nothing."""


RowT = TypeVar("RowT", bound=CacheRow)


class Scores(NamedTuple):
    """At the wanted positions. Entries at padding mean nothing."""

    logits: Tensor  # [B, positions, V], float32
    hidden: Tensor | None  # [B, positions, H], float32: the last hidden state, if asked for


@dataclass(frozen=True)
class ModelInfo:
    """What a decoder needs to know of a model."""

    vocabulary: int
    context: int
    hidden_size: int
    device: torch.device
    cost: Cost
    kernels: str  # for people to read
    cache_bytes: int  # of keys and values, for one token
    skips_padding: bool = False  # else every row of a pass costs as much as its longest
    rewindable: bool = True  # else a rejected draft cannot be taken back
    reads_prompts_whole: bool = False

    @property
    def prefill_chunk(self) -> int:
        if self.reads_prompts_whole:
            return self.context
        return _CPU_CHUNK if self.device.type == "cpu" else _GPU_CHUNK


class Runner(ABC, Generic[RowT]):
    """Runs batches of rows. Calls must not overlap."""

    info: ModelInfo

    @abstractmethod
    def admit(self, ids: Sequence[int] = ()) -> RowT:
        """A new row, which already holds as much of the start of `ids` as is remembered."""

    def remember(self, row: RowT, ids: Sequence[int]) -> None:
        """Keep what `row` holds, which is the start of `ids`, for later rows that share it."""
        return

    def bound(self, tokens: int) -> int:
        """Never cache more than this many tokens. The first bound holds, and is returned."""
        return tokens

    @abstractmethod
    def extend(
        self,
        rows: Sequence[RowT],
        tokens: Tensor,
        counts: Sequence[int],
        wanted: Wanted = "all",
        hidden: bool = False,
    ) -> Scores:
        """Append the first `counts[b]` of `tokens[b]` to each row, in one pass.

        Some counts may be 0, but not all. Padding must still be valid ids. With "last", each
        row is scored after its own last token.
        """

    def prefill(self, row: RowT, ids: Sequence[int]) -> None:
        """Append any number of tokens to one row, without scoring them."""
        for start in range(0, len(ids), self.info.prefill_chunk):
            chunk = ids[start : start + self.info.prefill_chunk]
            self.extend([row], self.padded([chunk]), [len(chunk)], "none")

    def padded(self, ids: Sequence[Sequence[int]]) -> Tensor:
        """Lists of ids as one tensor on the model's device, padded on the right."""
        width = max(map(len, ids))
        return upload([[*row, *[0] * (width - len(row))] for row in ids], self.info.device)


def upload(values: object, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Copy host values to a device, without waiting for the work queued on a GPU."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def wanted_places(counts: Sequence[int], width: int, wanted: Wanted) -> list[list[int]]:
    """For each row, the places among its new tokens to score. Padding repeats the last."""
    places = {"all": range(width), "last": [width - 1], "none": []}[wanted]
    return [[max(0, min(place, count - 1)) for place in places] for count in counts]
