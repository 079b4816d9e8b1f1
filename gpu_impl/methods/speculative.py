"""Draft, score in one pass of the target, and verify against π. Plain decoding drafts nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from mentored.gpu_impl.backends.graphs import Execution, Graphed
from mentored.gpu_impl.drafters.drafter import Drafter, Proposal
from mentored.gpu_impl.methods.method import invalid_logits
from mentored.gpu_impl.models.runner import CacheRow, Runner, upload
from mentored.gpu_impl.request.results import Origin, Outcome, Token
from mentored.gpu_impl.request.sequence import Sequence, probabilities, repaired, uniforms
from mentored.gpu_impl.verification import verifiers
from mentored.gpu_impl.verification.numerics import draw, pick
from mentored.gpu_impl.verification.rules.dispatch import FloatRule, mentored_probs
from mentored.gpu_impl.verification.rules.divergences import kl
from mentored.gpu_impl.verification.verifiers import Block, Verifier
from mentored.spec.rules import LOSSLESS, Rule

# (the draft's hidden states [B, K, H], the target's) -> the weight on the draft [B, K].
Weigher = Callable[[Tensor, Tensor], Tensor]

_DRAFT_FAULT = 2.0  # a fault of the target's is 1


class Speculative:
    def __init__(
        self,
        target: Runner[Any],
        drafter: Drafter | None,
        rule: Rule,
        execution: Execution,
        by_block: bool = False,
        weigher: Weigher | None = None,
    ) -> None:
        self._target, self._drafter, self._weigher = target, drafter, weigher
        self._rule, self._static = FloatRule.of(rule), execution.static
        self._rows: WeakKeyDictionary[Sequence, CacheRow] = WeakKeyDictionary()
        # A block needs π at every position, which a long search on a CPU does not repay.
        by_block = by_block and (self._static or self._rule.is_cheap)
        sampled = verifiers.verify_block if by_block else verifiers.verify_tokens
        self._verifiers = {
            greedy: Graphed(partial(_verify, verifier, self._rule, self._static), execution)
            for greedy, verifier in ((False, sampled), (True, verifiers.verify_greedily))
        }

    def start(self, sequence: Sequence) -> None:
        self._rows[sequence] = row = self._target.admit()
        if self._drafter is not None:
            self._drafter.start(sequence)
        self._target.prefill(row, sequence.ids[:-1])

    def round(self, sequences: list[Sequence]) -> list[Outcome]:
        proposal = None if self._drafter is None else self._drafter.propose(sequences)
        counts = [0] * len(sequences) if proposal is None else proposal.counts
        report = self.judge(sequences, proposal).tolist()  # the round's one wait for the device
        outcomes = [_outcome(rows, count) for rows, count in zip(report, counts, strict=True)]
        for sequence, outcome in zip(sequences, outcomes, strict=True):
            # The last token is read with the next round's drafts.
            self._rows[sequence].rewind(len(sequence.ids) + len(outcome.tokens) - 1)
        if self._drafter is not None:
            self._drafter.advance(sequences, outcomes)
        return outcomes

    def finish(self, sequence: Sequence) -> None:
        del self._rows[sequence]
        if self._drafter is not None:
            self._drafter.finish(sequence)

    def close(self) -> None:
        if self._drafter is not None:
            self._drafter.close()

    def judge(self, sequences: list[Sequence], proposal: Proposal | None) -> Tensor:
        """Score and verify. For each row and position: (kept, token, logprob, fault, KL)."""
        device, greedy = self._target.info.device, sequences[0].sampling.greedy
        fed = self._target.padded([sequence.ids[-1:] for sequence in sequences])
        counts = [0] * len(sequences)
        if proposal is not None:
            fed, counts = torch.cat((fed, proposal.tokens), 1), proposal.counts
        rows, lengths = [self._rows[s] for s in sequences], [count + 1 for count in counts]
        scores = self._target.extend(rows, fed, lengths, hidden=self._weigher is not None)
        laws = probabilities(sequences, scores.logits, fed[:, 1:], counts, self._static)
        laws, broken = repaired(laws, self._static)
        faults, drift = broken.float(), torch.zeros_like(laws[..., 0])
        draws = uniforms(sequences, lengths, device)
        if proposal is None:
            kept = torch.zeros_like(fed[:, 0])
            last = laws[:, 0].argmax(-1) if greedy else draw(laws[:, 0], draws[:, 0])
        else:
            drafted = upload(counts, device)
            draws[:, -1] = pick(draws, drafted)
            inputs = [proposal.tokens, drafted, proposal.laws, laws, draws]
            if self._weigher is not None and proposal.hidden is not None:
                assert scores.hidden is not None
                inputs.append(self._weigher(proposal.hidden, scores.hidden[:, :-1]))
            kept, last = self._verifiers[greedy](*inputs)
            faults = torch.where(proposal.broken[:, None], _DRAFT_FAULT, faults)
            if sequences[0].drift:
                weight = Block(*inputs).weight
                pi = mentored_probs(proposal.laws, laws[:, :-1], self._rule, weight, self._static)
                drift[:, :-1] = kl(pi, laws[:, :-1])
            if (noise := proposal.noise) is not None:
                exact = verifiers.verify_greedily if greedy else verifiers.verify_tokens
                few, token = exact(Block(*inputs), FloatRule.of(LOSSLESS), self._static)
                kept, last = torch.where(noise, few, kept), torch.where(noise, token, last)
                drift.masked_fill_(noise[:, None], 0)
        emitted = fed.roll(-1, 1).scatter(1, kept[:, None], last[:, None])
        columns = (
            kept[:, None].expand_as(emitted),
            emitted,
            pick(laws, emitted).log(),
            faults,
            drift,
        )
        return torch.stack([column.float() for column in columns], -1)


def _verify(
    verifier: Verifier, rule: FloatRule, static: bool, *parts: Tensor
) -> tuple[Tensor, ...]:
    return verifier(Block(*parts), rule, static)


def _outcome(report: list[list[float]], count: int) -> Outcome:
    kept = int(report[0][0])
    tokens: list[Token] = []
    for place, (_, token, logprob, fault, _) in enumerate(report[: kept + 1]):
        if fault:
            role = "draft" if fault == _DRAFT_FAULT else "target"
            return Outcome(tokens, count, error=invalid_logits(role))
        origin: Origin = "drafted" if place < kept else "corrected" if kept < count else "bonus"
        tokens.append(Token(int(token), logprob, origin))
    return Outcome(tokens, count, [position[-1] for position in report[:count]])
