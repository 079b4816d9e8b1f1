"""What a decoding method is."""

from typing import Protocol

from mentored.gpu_impl.request.results import Outcome
from mentored.gpu_impl.request.sequence import Sequence
from mentored.spec.errors import MentoredError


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
