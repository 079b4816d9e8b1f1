"""What a drafter is."""

from typing import NamedTuple, Protocol

from torch import Tensor

from mentored.gpu_impl.request.results import Outcome
from mentored.gpu_impl.request.sequence import Sequence


class Proposal(NamedTuple):
    """At most K ≥ 1 drafts for each of B rows, on the target's device and in its vocabulary."""

    tokens: Tensor  # [B, K]
    counts: list[int]
    laws: Tensor  # [B, K, V]: what the tokens were really drawn from; temperature 1 when greedy
    broken: Tensor  # [B]: whether the draft's logits were NaN
    hidden: Tensor | None = None  # [B, K, H]
    noise: Tensor | None = None  # [B]: random drafts, on which no drift may be spent


class Drafter(Protocol):
    def start(self, sequence: Sequence) -> None:
        """Read the prompt."""

    def propose(self, sequences: list[Sequence]) -> Proposal | None:
        """Drafts that fit in each sequence's room, or None to decode this round plainly."""

    def advance(self, sequences: list[Sequence], outcomes: list[Outcome]) -> None:
        """Learn what the round emitted, before that is appended to the sequences."""
        return

    def finish(self, sequence: Sequence) -> None:
        """Free what the sequence holds."""

    def close(self) -> None:
        """Free whatever garbage collection would not."""
        return


def kept_drafts(outcome: Outcome) -> int:
    return sum(token.origin == "drafted" for token in outcome.tokens)
