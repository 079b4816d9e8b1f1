"""How a text would fall into rounds, from the chance of keeping a draft at each position."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
LONGEST = 10  # of the fixed draft lengths that are tried


class Rounds(NamedTuple):
    """Expected counts, for each rule and each draft length from 0."""

    started: Floats  # [rules, lengths, drafts]: rounds, by how many tokens they draft
    judged: Floats  # [rules, lengths]: positions that are not a round's bonus
    kept: Floats


def expected_rounds(
    acceptance: Floats, longest: int, room: int, drafted: NDArray[np.bool_] | None = None
) -> Rounds:
    """For `acceptance` [rules, positions] of a text that may have `room` tokens at most.

    A round drafts nothing if it starts where `drafted` is false, as lookup does with no match.
    """
    rules, lengths = len(acceptance), np.arange(longest + 1)
    drafting = lengths[None, :] < lengths[:, None]  # [length, drafts kept so far in the round]
    state = np.zeros((rules, longest + 1, longest + 1))
    state[..., 0] = 1
    counts = Rounds(np.zeros_like(state), *np.zeros((2, rules, longest + 1)))
    for position, chances in enumerate(acceptance.T):
        most = room - position if drafted is None or drafted[position] else 0
        counts.started[:, lengths, np.minimum(lengths, most)] += state[..., 0]
        judged = state * drafting
        if most == 0:
            judged[..., 0] = 0
        kept = judged * chances[:, None, None]
        counts.judged[...] += judged.sum(-1)
        counts.kept[...] += kept.sum(-1)
        state = np.roll(kept, 1, -1)
        state[..., 0] = 1 - kept.sum(-1)
    return counts
