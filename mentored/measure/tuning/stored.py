"""What the stored weights predicted, kept so that they need not stay in memory.

Only the likeliest tokens and the text's own are kept, with the total of the rest. Another format
of the same model supplies the shape of that tail, so its drift within the tail is not counted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_KEPT = 256
_COLDEST = 1e-6  # dividing by less could overflow


class StoredLogprobs(NamedTuple):
    """At N positions, at temperature 1, on the CPU."""

    ids: Tensor  # [N, K]
    values: Tensor  # [N, K]
    tail: Tensor  # [N, 1]

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor) -> "StoredLogprobs":
        logprobs = logits.log_softmax(-1)
        ids = logprobs.scatter(1, tokens[:, None], 1.0).topk(min(_KEPT, logits.shape[1])).indices
        return cls(ids.int().cpu(), logprobs.gather(1, ids).cpu(), _tail(logprobs, ids).cpu())

    def restored(self, logits: Tensor) -> Tensor:
        """The stored weights' logits [N, V], on the scale of another format's `logits`."""
        ids, values, tail = (part.to(logits.device) for part in self)
        ids, normaliser = ids.long(), logits.logsumexp(-1, keepdim=True)
        shift = (tail + normaliser - _tail(logits, ids)).nan_to_num(0, 0, 0)
        return (logits + shift).scatter_(1, ids, values + normaliser)


def format_law(stored: Tensor, errors: Tensor, temperature: float) -> Tensor:
    """A format's law [N, V], from the stored weights' law and the errors in its logits.

    Top-k and top-p cut it where they cut `stored`. A token that crosses that edge would otherwise
    make the KL infinite, however small the error.
    """
    return (stored.log() + errors / max(temperature, _COLDEST)).softmax(-1)


def _tail(logits: Tensor, ids: Tensor) -> Tensor:
    return logits.scatter(1, ids, -torch.inf).logsumexp(-1, keepdim=True)
