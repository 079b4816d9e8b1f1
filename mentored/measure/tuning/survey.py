"""One pass over a file of prompts. Each position is scored once, and only sums are kept.

Acceptance and drift are measured on text that the target writes, since that is what a decoder
meets. Log-loss is measured on the answers, at temperature 1, if there are any.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mentored.files.prompts import PromptRow
from mentored.gpu_impl.engine import Lockstep, Pair, weigher_for
from mentored.measure.intervals import Ratios
from mentored.measure.tuning import rivals
from mentored.measure.tuning.boosting import Edges
from mentored.measure.tuning.costs import LONGEST
from mentored.measure.tuning.positions import Positions, cross_entropy
from mentored.measure.tuning.rounds import expected_rounds
from mentored.spec.errors import MentoredError
from mentored.spec.rules import Rule

_CHUNK = 48  # tokens of an answer whose laws are held at once


class Losses:
    """Log-loss per token, under each rule and then under the draft. Rule 0 is `lossless`."""

    def __init__(self, rules: int) -> None:
        self.nll, self.change, self.tokens = Ratios(rules + 1), Ratios(rules + 1), 0

    def add(self, losses: Tensor) -> None:
        """One text's, [rules + 1, positions]."""
        totals = losses.double().sum(1)
        self.tokens += losses.shape[1]
        self.nll.add(totals.numpy(), losses.shape[1])
        # With top_k=1 the target's loss is 0, and so is every rule's change.
        self.change.add((totals - totals[0]).numpy(), max(float(totals[0]), 1e-30))


class Typical(NamedTuple):
    """From the first prompt, for timing and for the report's sample."""

    row: PromptRow
    text: list[int]  # the prompt and half of its continuation
    laws: tuple[Tensor, Tensor]  # the draft's and the target's, at its first token


class _Prompt(NamedTuple):
    row: PromptRow
    ids: list[int]


class Survey:
    def __init__(self, pair: Pair, rules: Sequence[Rule], given: dict[str, object]) -> None:
        self.rules, self._tokenizer = rules, pair.tokenizer
        self._heads = [head for rule in rules if (head := weigher_for(pair, rule)) is not None]
        self.lockstep = Lockstep(pair)
        self.given, self.settings = given, self.lockstep.settings(given)
        self.sampling = self.settings.sampling
        shape = len(rules), LONGEST + 1
        self.acceptance = Ratios(*shape)  # as the decoder counts it
        self.started = np.zeros((*shape, LONGEST + 1))
        self.overlap, self.kl = Ratios(len(rules)), Ratios(len(rules))
        self.worst_kl = np.zeros(len(rules))
        self.rivals = Ratios(len(rivals.RIVALS), 2)
        self.on_samples, self.on_answers = Losses(len(rules)), Losses(len(rules))
        self.edges = Edges(rules)
        self.skipped = 0
        self.typical: Typical | None = None

    @torch.inference_mode()
    def read(
        self,
        rows: Iterable[PromptRow],
        batch_size: int,
        warn: Callable[[str], object],
        progress: Callable[[int], object],
    ) -> None:
        """A row that cannot be used is skipped, with a warning."""
        prompts = filter(None, (self._opened(row, warn) for row in rows))
        while batch := list(islice(prompts, batch_size)):
            self._sample(batch)
            self._score_answers([prompt for prompt in batch if prompt.row.answer is not None])
            progress(len(batch))
        if self.typical is None:
            raise MentoredError("none of the prompts can be used")

    def _opened(self, row: PromptRow, warn: Callable[[str], object]) -> _Prompt | None:
        try:
            ids = self.settings.encode(row.prompt)
        except MentoredError as error:
            self.skipped += 1
            warn("Skipped " + (row.error or f"line {row.line}: {error}"))
            return None
        return _Prompt(row, ids)

    def _sample(self, batch: list[_Prompt]) -> None:
        sequences = [self.settings.sequence(list(p.ids), p.row.index) for p in batch]
        parts, owners, entropies, by_rivals, laws = [], [], [], [], None
        for step in self.lockstep.sample(sequences):
            p, q = step.draft, step.target
            parts.append(Positions.shrunk(p, q, step.tokens, self._weights(*step.states)))
            owners += step.rows
            entropies.append(torch.stack((cross_entropy(q, q), cross_entropy(q, p))))
            by_rivals.append(rivals.measure(p, q, entropies[-1][0]))
            laws = laws or (p[:1], q[:1])
        if self.typical is None and laws is not None:
            middle = (len(batch[0].ids) + len(sequences[0].ids)) // 2
            self.typical = Typical(batch[0].row, sequences[0].ids[:middle], laws)
        positions = Positions.joined(parts)
        pi = positions.mentored(self.rules)
        overlap, drift = positions.overlap(pi), positions.drift(pi)
        kept = positions.agreement(pi) if self.sampling.greedy else overlap
        by_target, by_draft = torch.cat(entropies, 1).cpu()
        losses = torch.cat((by_target + positions.expected_excess(pi), by_draft[None]))
        self.worst_kl = np.maximum(self.worst_kl, drift.amax(1).numpy())
        for row, (prompt, sequence) in enumerate(zip(batch, sequences, strict=True)):
            own = torch.tensor(owners) == row
            count, room = int(own.sum()), sequence.limit - len(prompt.ids)
            rounds = expected_rounds(kept[:, own].double().numpy(), LONGEST, room)
            self.started += rounds.started
            self.acceptance.add(rounds.kept, rounds.judged)
            self.overlap.add(overlap[:, own].sum(1).numpy(), count)
            self.kl.add(drift[:, own].sum(1).numpy(), count)
            self.rivals.add(torch.cat(by_rivals)[own].sum(0).numpy(), count)
            self.on_samples.add(losses[:, own])

    def _score_answers(self, batch: list[_Prompt]) -> None:
        texts = [Positions.joined(parts) for prompt in batch if (parts := self._forced(prompt))]
        if not texts:
            return
        positions = Positions.joined(texts)
        pi = positions.mentored(self.rules)
        self.edges.add_laws(positions.target, pi)
        losses = -torch.cat((pi[..., 0], positions.draft[None, :, 0])).log()
        for own in losses.split([len(text.draft) for text in texts], 1):
            self.on_answers.add(own)

    def _forced(self, prompt: _Prompt) -> list[Positions]:
        answer, parts = self._answer_ids(prompt), []
        scores = self.lockstep.follow(self.settings.sequence(prompt.ids, 0), answer, _CHUNK)
        for start, (draft, target) in zip(range(0, len(answer), _CHUNK), scores, strict=True):
            assert draft.hidden is not None
            assert target.hidden is not None
            tokens = torch.tensor(answer[start : start + _CHUNK], device=target.logits.device)
            self.edges.add_logits(target.logits[0], draft.logits[0], tokens)
            p, q = draft.logits[0].softmax(-1), target.logits[0].softmax(-1)
            weights = self._weights(draft.hidden[0], target.hidden[0])
            parts.append(Positions.shrunk(p, q, tokens, weights))
        return parts

    def _answer_ids(self, prompt: _Prompt) -> list[int]:
        text, answer = prompt.row.prompt, prompt.row.answer or ""
        templated = self._tokenizer.chat_template and not self.settings.raw
        if not (templated or str(text)[-1].isspace() or answer[:1].isspace()):
            answer = " " + answer
        ids = self._tokenizer(answer, add_special_tokens=False, verbose=False)["input_ids"]
        room = self.settings.sequence(prompt.ids, 0).limit
        known = self.lockstep.target.info.vocabulary
        return [token for token in ids if token < known][: room - len(prompt.ids)]

    def _weights(self, draft: Tensor, target: Tensor) -> Tensor:
        columns = (head(draft, target)[:, None] for head in self._heads)
        return torch.cat((draft[:, :0], *columns), 1)
