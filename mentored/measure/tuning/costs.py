"""The seconds that a round takes on this machine, from timing the decoder's own rounds."""

import statistics
from collections.abc import Sequence as Many
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mentored.gpu_impl.backends.graphs import Execution, Graphed
from mentored.gpu_impl.drafters.drafter import Proposal
from mentored.gpu_impl.drafters.model import ModelDrafter
from mentored.gpu_impl.methods.lockstep import Lockstep
from mentored.gpu_impl.methods.speculative import Speculative
from mentored.gpu_impl.request.sequence import Sequence
from mentored.gpu_impl.request.settings import Settings
from mentored.gpu_impl.verification.rules.dispatch import FloatRule, mentored_probs
from mentored.measure.tuning.rounds import Floats
from mentored.spec.rules import LOSSLESS, Rule

LONGEST = 10
_REPEATS = 3  # after one more that warms up


class RoundTimes(NamedTuple):
    rounds: Floats  # [drafts]: a lossless round that drafts 0, 1, ... tokens
    solves: Floats  # [rules]: π at one position
    static: bool  # whether π is solved for a whole round at once

    def seconds(self, doubt: float) -> Floats:
        """[rules, drafts]. On a CPU, π is solved only for the share `doubt` of drafts."""
        drafts = np.arange(len(self.rounds))
        return self.rounds + self.solves[:, None] * (drafts > 0 if self.static else drafts * doubt)


class _Adjustable(ModelDrafter):
    length = 0

    def propose(self, sequences: list[Sequence]) -> Proposal | None:
        return self.draft(sequences, [min(self.length, self.room(s)) for s in sequences])


@torch.inference_mode()
def measure_costs(
    lockstep: Lockstep,
    settings: Settings,
    execution: Execution,
    text: list[int],
    laws: tuple[Tensor, Tensor],
    rules: Many[Rule],
) -> RoundTimes:
    """`text` is a typical one to continue, and `laws` are the draft's and the target's [1, V]."""
    one_of_each = {rule.name: rule for rule in rules}
    solves = {name: _solve(rule, laws, execution) for name, rule in one_of_each.items()}
    rounds = _rounds(lockstep, settings, execution, text)
    return RoundTimes(rounds, np.array([solves[rule.name] for rule in rules]), execution.static)


def _rounds(
    lockstep: Lockstep, settings: Settings, execution: Execution, text: list[int]
) -> Floats:
    drafter = _Adjustable(lockstep.draft, lockstep.target.info.vocabulary, 0, execution.static)
    method = Speculative(lockstep.target, drafter, LOSSLESS, execution)
    start, sequence = text[: max(1, lockstep.context - 2 * LONGEST)], None
    seconds = np.zeros((_REPEATS + 1, LONGEST + 1))
    for repeat, drafts in np.ndindex(seconds.shape):
        if sequence is None or sequence.room <= drafts:
            sequence = settings.sequence(list(start), 0)
            sequence.limit = lockstep.context  # it runs past any ending
            method.start(sequence)
        drafter.length, began = drafts, perf_counter()
        (outcome,) = method.round([sequence])
        seconds[repeat, drafts] = perf_counter() - began
        if outcome.error is not None:
            raise outcome.error
        sequence.ids += [token.id for token in outcome.tokens]
    medians: Floats = np.median(seconds[1:], 0)
    # More drafts never cost less, so a dip is noise, which choosing the best length would chase.
    return np.sort(medians)


def _solve(rule: Rule, laws: tuple[Tensor, Tensor], execution: Execution) -> float:
    solve = Graphed(partial(_law, FloatRule.of(rule), execution.static), execution)
    seconds = []
    for _ in range(_REPEATS + 1):
        began = perf_counter()
        float(solve(*laws)[0][0, 0])  # waits for the device
        seconds.append(perf_counter() - began)
    return statistics.median(seconds[1:])


def _law(rule: FloatRule, static: bool, draft: Tensor, target: Tensor) -> tuple[Tensor]:
    return (mentored_probs(draft, target, rule, None, static),)
