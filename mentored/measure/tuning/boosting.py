"""Whether the draft knows something about the answers that the target does not."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mentored.gpu_impl.engine import pick
from mentored.spec.rules import Rule


class Edges:
    """Running sums over the answers' tokens."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._odds = {i: r for i, r in enumerate(rules) if r.name == "odds" and r.value > 1}
        self._moments = torch.zeros(4, dtype=torch.float64)  # of 1, each contrast, their product
        self._largest = torch.zeros(2, dtype=torch.float64)
        self._against = 0.0  # the target's odds against the right token
        self._sums = torch.zeros(2, len(self._odds), dtype=torch.float64)

    def add_logits(self, target: Tensor, draft: Tensor, tokens: Tensor) -> None:
        """Logits [N, V]. A draft with a smaller vocabulary has −∞ at the end: those count as 0."""
        logits = torch.stack((target, draft)).nan_to_num(0, 0, 0)
        right, others = pick(logits, tokens.expand(2, -1)), max(1, logits.shape[-1] - 1)
        first, second = (right - (logits.sum(-1) - right) / others).cpu().double()
        self._moments += torch.stack((torch.ones_like(first), first, second, first * second)).sum(1)
        self._largest = torch.maximum(self._largest, logits.abs().amax((1, 2)).cpu().double())

    def add_laws(self, target: Tensor, pis: Tensor) -> None:
        """Laws [N, W] and [rules, N, W], whose entry 0 is the right token."""
        q, pi = target.double(), pis[list(self._odds)].double()
        against = q[:, 1:] / q[:, :1]
        logs = (pi / q).log().nan_to_num(0, 0, 0)
        gains = logs[..., :1] - logs[..., 1:]
        self._against += float(against.sum())
        self._sums += (against * torch.stack((gains, (-gains).exp()))).sum((2, 3))

    def summary(self) -> dict[str, object] | None:
        """The paper's two edges, and each odds rule as one more round of boosting."""
        if not (self._moments[0] and self._largest.all() and 0 < self._against < math.inf):
            return None
        scales = 2 * self._largest
        first, second = (self._moments[1:3] / self._moments[0] / scales).tolist()
        both = float(self._moments[3] / self._moments[0] / scales.prod())
        rules = [
            {
                "rule": str(rule),
                "edge": gain / math.log(rule.value),
                "edge_needed": float((rule.value - 1) / (rule.value + 1)),
                "loss_ratio": loss,
            }
            for rule, (gain, loss) in zip(
                self._odds.values(), (self._sums / self._against).T.tolist(), strict=True
            )
        ]
        after = (second - first * both) / (1 - first**2) if abs(first) < 1 else 0.0
        return {"target_edge": first, "draft_edge": after, "rules": rules}
