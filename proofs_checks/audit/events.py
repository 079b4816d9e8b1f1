"""What a round can end in, and the events on those outcomes that an audit counts."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from mentored.proofs_checks.audit.settings import Ints


@dataclass(frozen=True)
class Event:
    """Between `least` and `most` drafts are kept, and these tokens are emitted at these places."""

    least: int
    most: int | None = None
    tokens: tuple[tuple[int, int], ...] = ()

    @property
    def code(self) -> str:
        """The event as a Python expression, in which `emitted` ends with the next token."""
        if len(self.tokens) > 1:
            return f"emitted == {[token for _, token in self.tokens]}"
        parts = [f"emitted[{place}] == {token}" for place, token in self.tokens]
        if self.least == self.most:
            parts.insert(0, f"accepted == {self.least}")
        elif self.least:
            parts.insert(0, f"accepted >= {self.least}")
        return " and ".join(parts)


@dataclass(frozen=True)
class Outcomes:
    """An outcome is the tokens emitted, all but the last of them kept drafts."""

    size: int
    emitted: list[tuple[int, ...]]
    events: list[Event]  # simplest first
    members: NDArray[np.bool_]  # [event, outcome]

    def index(self, drafts: Ints, accepted: Ints, following: Ints) -> Ints:
        """Each row's place in `emitted`, which counts in bijective base `size`."""
        number = np.zeros_like(accepted)
        for place, column in enumerate(drafts.T):
            number = np.where(place < accepted, number * self.size + column + 1, number)
        return number * self.size + following


@cache
def outcomes(size: int, length: int) -> Outcomes:
    places = range(length + 1)
    emitted = [row for kept in places for row in product(range(size), repeat=kept + 1)]
    singles = list(product(places, range(size)))
    events = [
        *(Event(kept) for kept in places[1:]),
        *(Event(kept, kept) for kept in places[1:-1]),
        *(Event(place, None, ((place, token),)) for place, token in singles),
        *(Event(place + 1, None, ((place, token),)) for place, token in singles if place < length),
        *(Event(place, place, ((place, token),)) for place, token in singles if place < length),
        *(Event(len(row) - 1, len(row) - 1, tuple(enumerate(row))) for row in emitted[size:]),
    ]
    padded = np.array([row + (-1,) * (length + 1 - len(row)) for row in emitted])
    kept = np.array([len(row) - 1 for row in emitted])
    members = np.empty((len(events), len(emitted)), dtype=bool)
    for member, event in zip(members, events, strict=True):
        member[:] = (event.least <= kept) & (kept <= (length if event.most is None else event.most))
        for place, token in event.tokens:
            member &= padded[:, place] == token
    return Outcomes(size, emitted, events, members)
