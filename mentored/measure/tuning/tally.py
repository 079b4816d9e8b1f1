"""Each rule's acceptance and drift, summed over texts, for one format and one draft."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mentored.measure.intervals import Ratios
from mentored.measure.tuning.positions import Positions
from mentored.measure.tuning.rounds import LONGEST, expected_rounds
from mentored.measure.tuning.texts import Text
from mentored.spec.rules import Rule


class Measures(NamedTuple):
    """At N positions. Drift and loss include the format's share."""

    rules: Sequence[Rule]
    positions: Positions
    kept: Tensor  # [rules, N]: the chance of keeping a draft
    overlap: Tensor  # the same, were it sampled
    kl: Tensor
    loss: Tensor  # of the text's token in an answer, else of one that the stored weights draw

    @classmethod
    def of(
        cls, rules: Sequence[Rule], positions: Positions, pi: Tensor, greedy: bool, answers: bool
    ) -> "Measures":
        overlap = positions.overlap(pi) * positions.drafted
        kept = positions.agreement(pi) * positions.drafted if greedy else overlap
        loss = -pi[..., 0].log() if answers else positions.entropy + positions.expected_excess(pi)
        return cls(rules, positions, kept, overlap, positions.drift(pi), loss)

    def or_worse(self, other: "Measures") -> "Measures":
        """At each position, the drift of whichever draft drifts more: `auto` may use either."""
        kl, loss = self.kl.clone(), self.loss.clone()
        for rule in set(self.rules) & set(other.rules):
            ours, theirs = self.rules.index(rule), other.rules.index(rule)
            worse = other.kl[theirs] > kl[ours]
            kl[ours, worse], loss[ours, worse] = other.kl[theirs, worse], other.loss[theirs, worse]
        return self._replace(kl=kl, loss=loss)


class Losses:
    """Log-loss per token: under each rule, then the draft, and last the stored weights."""

    def __init__(self, rules: int) -> None:
        self.nll, self.change, self.tokens = Ratios(rules + 2), Ratios(rules + 2), 0

    def add(self, losses: Tensor) -> None:
        """One text's, [rules + 2, positions]."""
        totals = losses.double().sum(1)
        self.tokens += losses.shape[1]
        self.nll.add(totals.numpy(), losses.shape[1])
        # With top_k=1 the target's loss is 0, and so is every rule's change.
        self.change.add((totals - totals[-1]).numpy(), max(float(totals[-1]), 1e-30))


class Tally:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules, shape = rules, (len(rules), LONGEST + 1)
        self.acceptance = Ratios(*shape)  # as the decoder counts it
        self.started = np.zeros((*shape, LONGEST + 1))
        self.overlap, self.kl = Ratios(len(rules)), Ratios(len(rules))
        self.worst_kl = np.zeros(len(rules))
        self.on_samples, self.on_answers = Losses(len(rules)), Losses(len(rules))

    @property
    def losses(self) -> Losses:
        return self.on_answers if self.on_answers.tokens else self.on_samples

    def add(self, texts: Sequence[Text], measures: Measures) -> None:
        """`measures` are of these texts, one after another."""
        positions, stop = measures.positions, 0
        for text in texts:
            count = len(text.tokens)
            own, stop = slice(stop, stop + count), stop + count
            loss = measures.loss[:, own]
            if text.is_answer:
                alone = -torch.stack((positions.draft[own, 0], positions.stored[own, 0])).log()
                self.on_answers.add(torch.cat((loss, alone)))
                continue
            alone = torch.stack((positions.draft_loss[own], positions.entropy[own]))
            self.on_samples.add(torch.cat((loss, alone)))
            kept, drafted = measures.kept[:, own].double().numpy(), positions.drafted[own].numpy()
            rounds = expected_rounds(kept, LONGEST, text.room, drafted)
            self.started += rounds.started
            self.acceptance.add(rounds.kept, rounds.judged)
            self.overlap.add(measures.overlap[:, own].sum(1).numpy(), count)
            self.kl.add(measures.kl[:, own].sum(1).numpy(), count)
            self.worst_kl = np.maximum(self.worst_kl, measures.kl[:, own].amax(1).numpy())
