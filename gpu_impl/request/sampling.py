"""Turn logits into the laws that are sampled and verified."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mentored.gpu_impl.verification.numerics import widest

# transformers' signature: (input ids [1, length], scores [1, V]) -> scores.
Processor = Callable[[Tensor, Tensor], Tensor]

_NUCLEUS_GUESS = 256
_COLDEST = 1e-30


@dataclass(frozen=True)
class Sampling:
    """The settings that do not look at the text so far, applied in transformers' order."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    warpers: tuple[Processor, ...] = ()

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def laws(self, logits: Tensor, static: bool) -> Tensor:
        """Probabilities [..., V], at temperature 1 when greedy. A row with none is all NaN."""
        if self.temperature not in (0, 1):
            logits = (logits - logits.amax(-1, keepdim=True)) / max(self.temperature, _COLDEST)
        if self.top_k == 1:  # a tie goes to the first token, as in greedy decoding
            best = logits.argmax(-1, keepdim=True)
            only = torch.full_like(logits, -torch.inf)
            logits = only.scatter_(-1, best, logits.gather(-1, best))
        elif 0 < self.top_k < logits.shape[-1]:
            logits = _from(logits, logits.topk(self.top_k).values[..., -1:])
        if self.top_p < 1:
            logits = _from(logits, _nucleus_edge(logits, self.top_p, static))
        if self.min_p > 0:
            logits = _from(logits, logits.amax(-1, keepdim=True) + math.log(self.min_p))
        for warper in self.warpers:
            rows = logits.flatten(0, -2)
            logits = warper(rows.new_empty(len(rows), 0), rows).view_as(logits)
        return logits.softmax(-1)


def _from(logits: Tensor, least: Tensor) -> Tensor:
    return logits.masked_fill(logits < least, -torch.inf)


def _nucleus_edge(logits: Tensor, mass: float, static: bool) -> Tensor:
    """The least logit among the fewest tokens that hold `mass`."""
    vocabulary, normaliser = logits.shape[-1], logits.logsumexp(-1, keepdim=True)
    size = vocabulary if static else min(vocabulary, _NUCLEUS_GUESS)
    while True:
        best = logits.topk(size).values
        short = (best - normaliser).exp().cumsum(-1, dtype=widest(logits.device)) < mass
        if size == vocabulary or not bool(short[..., -1].any()):
            return best.gather(-1, short.sum(-1, keepdim=True).clamp(max=size - 1))
        size = min(vocabulary, size * 16)
