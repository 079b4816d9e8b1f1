"""Both models reading the same texts, so that both laws are known at every position."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mentored.gpu_impl.loading.pair import Pair
from mentored.gpu_impl.loading.tokenizer import encode
from mentored.gpu_impl.methods.method import invalid_logits
from mentored.gpu_impl.methods.speculative import Weigher
from mentored.gpu_impl.models.runner import CacheRow, Scores
from mentored.gpu_impl.request.sequence import Sequence, probabilities, repaired, uniforms
from mentored.gpu_impl.request.settings import Settings
from mentored.gpu_impl.verification.numerics import draw
from mentored.gpu_impl.verification.rules.dispatch import FloatRule, mentored_probs
from mentored.spec.errors import MentoredError

MEMORY_ADVICE = "try shorter prompts, fewer new tokens or a smaller batch"

_MIXTURE = FloatRule("ensemble", 0, 0)


class Caches(NamedTuple):
    draft: CacheRow
    target: CacheRow

    def fork(self) -> "Caches":
        return Caches(self.draft.fork(), self.target.fork())


class Step(NamedTuple):
    """One position of each sequence that is still running."""

    rows: list[int]  # which sequences
    draft: Tensor  # [B, V]
    target: Tensor
    emitted: Tensor
    states: tuple[Tensor, Tensor]  # the draft's and the target's, [B, H]
    tokens: Tensor  # [B]


def mixture(draft: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    return mentored_probs(draft, target, _MIXTURE, weights, static=False)


class Lockstep:
    def __init__(self, pair: Pair, quantised: bool = False) -> None:
        self.draft, self.target = pair.draft_runner(quantised), pair.target_runner()
        self.context = min(self.draft.info.context, self.target.info.context)
        self._pair = pair
        self._first: tuple[list[int], Caches] | None = None

    def settings(self, given: dict[str, Any]) -> Settings:
        pair = self._pair
        return Settings(given, pair.generation_config, self.target.info, pair.tokenizer)

    def encode(self, prompt: object, raw: bool) -> list[int]:
        ids = encode(prompt, self._pair.tokenizer, raw, self.target.info.vocabulary)
        if len(ids) >= self.context:
            raise MentoredError(
                f"the prompt has {len(ids):,} tokens, which leaves no room in the models' context"
                f" of {self.context:,}"
            )
        return ids

    @torch.inference_mode()
    def read(self, prompt: list[int]) -> Caches:
        """Caches of all but the last token. What it shares with the first prompt is read once."""
        if self._first is None:
            self._first = [], Caches(self.draft.admit(), self.target.admit())
            self._first = prompt[:-1], self.read(prompt)
        first, caches = self._first[0], self._first[1].fork()
        same = [a == b for a, b in zip(first, prompt[:-1], strict=False)]
        shared = [*same, False].index(False)
        for row in caches:
            row.rewind(shared)
        self.draft.prefill(caches.draft, self._known(prompt[shared:-1]))
        self.target.prefill(caches.target, prompt[shared:-1])
        return caches

    @torch.inference_mode()
    def score(self, caches: list[Caches], ids: list[list[int]]) -> tuple[Scores, Scores]:
        """The draft's and the target's scores after each of `ids`, equally many for each row."""
        counts = list(map(len, ids))
        fed = self.draft.padded(list(map(self._known, ids)))
        draft = self.draft.extend([c.draft for c in caches], fed, counts, hidden=True)
        fed = self.target.padded(ids)
        target = self.target.extend([c.target for c in caches], fed, counts, hidden=True)
        for role, scores in (("target", target), ("draft", draft)):
            if not bool(scores.logits.amax(-1).isfinite().all()):
                raise invalid_logits(role)
        missing = target.logits.shape[-1] - draft.logits.shape[-1]
        return Scores(pad(draft.logits, (0, missing), value=-torch.inf), draft.hidden), target

    @torch.inference_mode()
    def sample(
        self, sequences: list[Sequence], caches: list[Caches], weigher: Weigher | None = None
    ) -> Iterator[Step]:
        """Finish the sequences token by token, from the target or from the weigher's mixture."""
        caches = [each.fork() for each in caches]
        while rows := [i for i, sequence in enumerate(sequences) if self._running(sequence)]:
            running = [sequences[row] for row in rows]
            draft, target = self.score([caches[row] for row in rows], [s.ids[-1:] for s in running])
            assert draft.hidden is not None
            assert target.hidden is not None
            states = draft.hidden[:, 0], target.hidden[:, 0]
            p, (q, broken) = _laws(running, draft)[0], _laws(running, target)
            if bool(broken.any()):
                raise invalid_logits("target")
            pi = q if weigher is None else mixture(p, q, weigher(*states))
            if running[0].sampling.greedy:
                tokens = pi.argmax(-1)
            else:
                tokens = draw(pi, uniforms(running, [1] * len(rows), pi.device)[:, 0])
            for sequence, token in zip(running, tokens.tolist(), strict=True):
                sequence.ids.append(token)
                sequence.stop_checker.push(token)
            yield Step(rows, p, q, pi, states, tokens)

    def _running(self, sequence: Sequence) -> bool:
        return sequence.stop_checker.reason is None and len(sequence.ids) < self.context

    def _known(self, ids: list[int]) -> list[int]:
        return [token if token < self.draft.info.vocabulary else 0 for token in ids]


def _laws(sequences: list[Sequence], scores: Scores) -> tuple[Tensor, Tensor]:
    no_drafts = scores.logits.new_empty(len(sequences), 0, dtype=torch.long)
    laws = probabilities(sequences, scores.logits, no_drafts, [0] * len(sequences), static=False)
    return repaired(laws[:, 0], static=False)
