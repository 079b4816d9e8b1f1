"""What a decoding method is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from mentored._spec.errors import MentoredError
from mentored.gpu_impl._results import Token
from mentored.gpu_impl._sequence import Sequence


@dataclass(frozen=True)
class Outcome:
    """What a round made final for one sequence."""

    tokens: list[Token]  # the loop drops any that follow an ending
    drafted: int = 0
    kl: list[float] = field(default_factory=list)  # for the leading tokens; the rest have none
    error: MentoredError | None = None  # ends the sequence after `tokens`
    stats: Mapping[str, float | None] = field(default_factory=dict)  # fields of `Stats`, so far


class Method(Protocol):
    """Calls never overlap. A sequence may be dropped at any time, with no call to `finish`."""

    def start(self, sequence: Sequence) -> None:
        """Read the prompt."""

    def round(self, sequences: list[Sequence]) -> list[Outcome]:
        """Advance every sequence by one pass of the target."""

    def finish(self, sequence: Sequence) -> None:
        """Free what the sequence holds."""

    def close(self) -> None:
        """Free whatever garbage collection would not."""


def invalid_logits(role: str) -> MentoredError:
    causes = "its weights are damaged, or overflow this dtype"
    if role == "target":
        causes += ", or the settings ban every token"
    return MentoredError(f"the {role}'s logits are NaN or infinite: {causes}")
