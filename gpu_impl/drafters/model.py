"""Drafts sampled from a small model."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import pad

from mentored.gpu_impl.drafters.drafter import Drafter, Proposal, kept_drafts
from mentored.gpu_impl.models.runner import CacheRow, Runner, upload
from mentored.gpu_impl.request.results import Outcome
from mentored.gpu_impl.request.sequence import Sequence, probabilities, repaired, uniforms
from mentored.gpu_impl.verification.numerics import draw, pick

# Given the probability of each row's latest draft, which rows should draft another.
GoOn = Callable[[list[float]], list[bool]]


class ModelDrafter(Drafter):
    """Drafts `length` tokens a round, or fewer near the end of the text or of its own context."""

    def __init__(
        self, runner: Runner[Any], vocabulary: int, length: int, static: bool, hidden: bool = False
    ) -> None:
        self.runner = runner
        self._vocabulary, self._length = vocabulary, length
        self._static, self._hidden = static, hidden
        self._rows: WeakKeyDictionary[Sequence, CacheRow] = WeakKeyDictionary()

    def start(self, sequence: Sequence) -> None:
        fits = self.room(sequence) > 0
        self._rows[sequence] = row = self.runner.admit()
        if fits:
            self.runner.prefill(row, self._known(sequence.ids[:-1]))

    def propose(self, sequences: list[Sequence]) -> Proposal | None:
        return self.draft(sequences, [min(self._length, self.room(s)) for s in sequences])

    def advance(self, sequences: list[Sequence], outcomes: list[Outcome]) -> None:
        for sequence, outcome in zip(sequences, outcomes, strict=True):
            self._rows[sequence].rewind(len(sequence.ids) + kept_drafts(outcome))

    def finish(self, sequence: Sequence) -> None:
        del self._rows[sequence]

    def room(self, sequence: Sequence) -> int:
        """The most tokens that can be drafted. The last of them is never fed to the model."""
        return max(0, min(sequence.room, self.runner.info.context + 1 - len(sequence.ids)))

    def draft(
        self, sequences: list[Sequence], limits: list[int], go_on: GoOn | None = None
    ) -> Proposal | None:
        """Up to `limits` drafts a row. `go_on` can stop a row, and never takes back a token."""
        if not any(limits):
            return None
        rows, device = [self._rows[sequence] for sequence in sequences], self.runner.info.device
        unread = [
            self._unread(sequence, row) if limit else []
            for sequence, row, limit in zip(sequences, rows, limits, strict=True)
        ]
        fed, fed_counts = self.runner.padded(unread), list(map(len, unread))
        draws = uniforms(sequences, limits, device)
        tokens, counts = fed[:, :0], [0] * len(rows)
        laws, peaks, states = [], [], []
        while any(fed_counts):
            step = tokens.shape[1]
            scores = self.runner.extend(rows, fed, fed_counts, "last", self._hidden)
            logits = self._resized(scores.logits)
            counts = [count + bool(n) for count, n in zip(counts, fed_counts, strict=True)]
            law = probabilities(sequences, logits, tokens, [n - 1 for n in counts], self._static)
            # Settings that leave the draft no token need not leave the target none.
            law = repaired(law, self._static)[0][:, 0]
            token = law.argmax(-1) if sequences[0].sampling.greedy else draw(law, draws[:, step])
            tokens = torch.cat((tokens, token[:, None]), 1)
            laws.append(law)
            peaks.append(logits.amax(-1))
            states += [] if scores.hidden is None else [scores.hidden]
            going = [True] * len(rows) if go_on is None else go_on(pick(law, token).tolist())
            fed_counts = [
                int(goes and step < count < limit)
                for goes, count, limit in zip(going, counts, limits, strict=True)
            ]
            fed = token[:, None]
            if self._vocabulary > self.runner.info.vocabulary:
                fed = fed.masked_fill(fed >= self.runner.info.vocabulary, 0)
        drafted = torch.arange(len(laws), device=device) < upload(counts, device)[:, None]
        broken = (~torch.cat(peaks, 1).isfinite() & drafted).any(1)
        hidden = torch.cat(states, 1) if states else None
        return Proposal(tokens, counts, torch.stack(laws, 1), broken, hidden)

    def _unread(self, sequence: Sequence, row: CacheRow) -> list[int]:
        """The last token or two. Any more, left by rounds without this model, are read now."""
        row.rewind(len(sequence.ids) - 1)
        unread = self._known(sequence.ids[row.length :])
        self.runner.prefill(row, unread[:-2])
        return unread[-2:]

    def _known(self, ids: list[int]) -> list[int]:
        """`ids`, with a stand-in for any that only the target's larger table has."""
        size = self.runner.info.vocabulary
        return [token if token < size else 0 for token in ids]

    def _resized(self, logits: Tensor) -> Tensor:
        missing = self._vocabulary - logits.shape[-1]
        return pad(logits, (0, missing), value=-torch.inf) if missing else logits
