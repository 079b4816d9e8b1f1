"""One generation in progress, as methods and drafters see it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mentored.gpu_impl.models.runner import upload
from mentored.gpu_impl.request.sampling import Processor, Sampling
from mentored.gpu_impl.request.stopping import StopChecker
from mentored.gpu_impl.verification.numerics import widest

_PLANNED_TOKENS = 1024  # the most new tokens for which cache is set aside in advance


@dataclass(eq=False)
class Sequence:
    """Methods and drafters key their own state by it, weakly, so that state ends with it."""

    ids: list[int]  # the prompt and every final token; only the decoder's loop appends
    limit: int  # the most ids it may reach
    random: np.random.Generator
    sampling: Sampling  # the same for a whole batch
    stop_checker: StopChecker
    processor: Processor | None = None  # settings that look at the text so far
    drift: bool = False  # whether to measure KL(π‖target)
    settings: Mapping[str, Any] = field(default_factory=dict)  # behind `sampling` and `processor`

    @property
    def room(self) -> int:
        return self.limit - len(self.ids)

    @property
    def expected_length(self) -> int:
        return min(self.limit, len(self.ids) + _PLANNED_TOKENS)


def probabilities(
    sequences: list[Sequence], logits: Tensor, drafts: Tensor, counts: list[int], static: bool
) -> Tensor:
    """The laws for logits [B, n, V] at the last n positions of each text plus drafts [B, k].

    Processors see each position's own prefix, and no position past a row's count of drafts.
    """
    if any(sequence.processor for sequence in sequences):
        logits = logits.clone()
        first = drafts.shape[1] + 1 - logits.shape[1]
        for row, (sequence, count) in enumerate(zip(sequences, counts, strict=True)):
            if sequence.processor is None:
                continue
            ids = torch.cat((upload(sequence.ids, drafts.device), drafts[row]))[None]
            for seen in range(first, min(count, drafts.shape[1]) + 1):
                scores = logits[row : row + 1, seen - first]
                scores.copy_(sequence.processor(ids[:, : len(sequence.ids) + seen], scores))
    return sequences[0].sampling.laws(logits, static)


def repaired(laws: Tensor, static: bool) -> tuple[Tensor, Tensor]:
    """Laws with each NaN row made uniform, and which rows those were."""
    broken = laws[..., 0].isnan()
    if static or bool(broken.any()):
        laws = laws.masked_fill(broken[..., None], 1 / laws.shape[-1])
    return laws, broken


def uniforms(sequences: list[Sequence], counts: list[int], device: torch.device) -> Tensor:
    """[B, max(counts)] draws. A row uses only its count, so its stream ignores its batch."""
    values = np.zeros((len(sequences), max(counts)))
    for row, sequence, count in zip(values, sequences, counts, strict=True):
        row[:count] = sequence.random.random(count)
    if widest(device) == torch.float32:
        values = np.minimum(values, 1 - 2.0**-24)  # rounding must not reach 1
    return upload(values, device, widest(device))
