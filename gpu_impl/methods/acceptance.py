"""Verify a round's drafts, when each row has its own rule, budget and temperature."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mentored.gpu_impl.backends.graphs import Execution, Graphed
from mentored.gpu_impl.drafters.drafter import Proposal
from mentored.gpu_impl.models.runner import upload
from mentored.gpu_impl.request.batch import by_group, grouped
from mentored.gpu_impl.request.schedules import rule_values
from mentored.gpu_impl.request.sequence import Sequence
from mentored.gpu_impl.verification import verifiers
from mentored.gpu_impl.verification.numerics import pick
from mentored.gpu_impl.verification.rules.dispatch import FloatRule, mentored_probs
from mentored.gpu_impl.verification.rules.divergences import kl
from mentored.gpu_impl.verification.verifiers import Block, Verifier


class Verdict(NamedTuple):
    kept: Tensor  # [B]: how many drafts each row keeps
    last: Tensor  # [B]: the token after them
    kl: Tensor  # [B, K + 1]: KL(π‖target) where it was asked for, else 0


class _Kind(NamedTuple):
    """What rows must share to be verified in one call. Their rules' values may differ."""

    rule: FloatRule  # with no value
    greedy: bool
    drift: bool

    @classmethod
    def of(cls, sequence: Sequence) -> "_Kind":
        rule = FloatRule.of(sequence.schedule.rule)._replace(value=0.0)
        return cls(rule, sequence.sampling.greedy, sequence.drift)


class Acceptance:
    def __init__(self, execution: Execution, by_block: bool) -> None:
        self._execution, self._by_block = execution, by_block
        self._verifiers: dict[tuple[FloatRule, bool], Graphed] = {}

    def __call__(
        self,
        sequences: list[Sequence],
        proposal: Proposal,
        target: Tensor,
        draws: Tensor,
        weights: Tensor | None,
    ) -> Verdict:
        """`draws` holds a uniform for each of a row's drafts, and then one more."""
        counts = upload(proposal.counts, target.device)
        draws[:, -1] = pick(draws, counts)
        lossy = [
            sequence.schedule.lossy_drafts(drafts, count)
            for sequence, drafts, count in zip(
                sequences, proposal.tokens, proposal.lossy or proposal.counts, strict=True
            )
        ]
        groups = grouped(map(_Kind.of, sequences))

        def verify(kind: _Kind, *parts: Tensor) -> Verdict:
            block, rows = Block(*parts), groups[kind]
            rules = [sequences[row].schedule.rule for row in rows]
            by_head = block.values if kind.rule.name == "diversed" else None
            values = rule_values(rules, [lossy[row] for row in rows], block.tokens, by_head)
            return self._verify(kind, block._replace(values=values))

        parts = proposal.tokens, counts, proposal.laws, target, draws
        return Verdict(*by_group(groups, parts if weights is None else (*parts, weights), verify))

    def _verify(self, kind: _Kind, block: Block) -> Verdict:
        assert block.values is not None
        kept, last = self._verifier(kind.rule, kind.greedy)(*block[:-1], block.values)
        drift = torch.zeros_like(block.target[..., 0])
        if kind.drift:
            target, static = block.target[:, :-1], self._execution.static
            drift[:, :-1] = kl(
                mentored_probs(block.draft, target, kind.rule, block.values, static), target
            )
        return Verdict(kept, last, drift)

    def _verifier(self, rule: FloatRule, greedy: bool) -> Graphed:
        if (rule, greedy) not in self._verifiers:
            static, verifier = self._execution.static, verifiers.verify_tokens
            if greedy:
                verifier = verifiers.verify_greedily
            # A block needs π at every position, which a long search on a CPU does not repay.
            elif self._by_block and (static or rule.is_cheap):
                verifier = verifiers.verify_block
            function = partial(_flat, verifier, rule, static)
            self._verifiers[rule, greedy] = Graphed(function, self._execution)
        return self._verifiers[rule, greedy]


def _flat(verifier: Verifier, rule: FloatRule, static: bool, *parts: Tensor) -> tuple[Tensor, ...]:
    return verifier(Block(*parts), rule, static)
