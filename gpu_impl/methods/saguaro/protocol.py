"""What the two processes say to each other. Every message is a tensor; none is a pickle.

worker → target   the draft's info, or an error              JSON
target → worker   `Terms`                                      JSON
target → worker   texts that start or end, and a round to draft   JSON, any number of times
worker → target   a `Reply` to each round                      tensors
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from mentored.gpu_impl.drafters.drafter import Proposal

VERSION = 2
TARGET_RANK, WORKER_RANK = 0, 1


@dataclass(frozen=True)
class Terms:
    """What holds for a decoder's whole life."""

    vocabulary: int  # the target's
    context: int  # likewise
    length: int  # drafts a round
    fan_out: int | list[int]  # a budget to spread geometrically, or a count for each outcome
    saguaro_sampling: float
    hidden: bool  # whether the rule reads the draft's hidden states

    @property
    def budget(self) -> int:
        return sum(self.fan_out) if isinstance(self.fan_out, list) else self.fan_out


class DraftOrigin(IntEnum):
    """Where a round's drafts came from."""

    NONE = 0  # there is no room for any
    CACHE = 1
    DRAFT = 2
    NOISE = 3


class Reply(NamedTuple):
    """For B texts, on the CPU."""

    header: Tensor  # [B, 3]: source, count of drafts, whether the draft's logits were NaN
    tokens: Tensor  # [B, K]
    laws: Tensor  # [B, K, V]; uniform wherever the model drafted nothing
    hidden: Tensor  # [B, K, H], with H = 0 unless it is wanted

    @classmethod
    def blank(cls, rows: int, terms: Terms, hidden_size: int) -> "Reply":
        size = rows, terms.length
        return cls(
            torch.zeros(rows, 3, dtype=torch.long, device="cpu"),
            torch.zeros(size, dtype=torch.long, device="cpu"),
            torch.full(
                (*size, terms.vocabulary), 1 / terms.vocabulary, dtype=torch.float32, device="cpu"
            ),
            torch.zeros(*size, hidden_size * terms.hidden, dtype=torch.float32, device="cpu"),
        )

    def copy(self, row: int, proposal: Proposal, place: int) -> list[int]:
        """Fill `row` from the proposal's row `place`, and return its drafts."""
        count = proposal.counts[place]
        self.header[row, 2] = proposal.broken[place]
        self.laws[row, :count] = proposal.laws[place, :count]
        if proposal.hidden is not None:
            self.hidden[row, :count] = proposal.hidden[place, :count]
        return proposal.tokens[place, :count].tolist()

    def describe(self, row: int, source: DraftOrigin, drafts: list[int]) -> None:
        self.header[row, :2] = torch.tensor((source, len(drafts)))
        self.tokens[row, : len(drafts)] = torch.tensor(drafts, dtype=torch.long)

    @property
    def sources(self) -> list[DraftOrigin]:
        return list(map(DraftOrigin, self.header[:, 0].tolist()))

    def proposal(self, device: torch.device) -> Proposal | None:
        counts = self.header[:, 1].tolist()
        if not any(counts):
            return None
        tokens, laws, hidden = (part[:, : max(counts)].contiguous().to(device) for part in self[1:])
        # No drift is spent on random drafts.
        lossy = [
            0 if s == DraftOrigin.NOISE else n for s, n in zip(self.sources, counts, strict=True)
        ]
        return Proposal(
            tokens,
            counts,
            laws,
            self.header[:, 2].bool().to(device),
            hidden if hidden.numel() else None,
            lossy,
        )
