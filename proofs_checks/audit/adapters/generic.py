"""The signatures that anyone can wrap a verifier in."""

import torch
from torch import Tensor

from mentored.proofs_checks.audit.adapters.base import Adapter
from mentored.proofs_checks.audit.contract import Answer, from_padded, from_pair, unaltered
from mentored.proofs_checks.audit.loading import Function
from mentored.proofs_checks.audit.settings import Sampling
from mentored.proofs_checks.audit.signatures import check_arguments, named

# Logits are not log-probabilities, and e to the power of these is beyond float32.
_DRAFT_OFFSET, _TARGET_OFFSET = 90, 100
_TAIL = 0.05  # of each token that top-k or top-p must remove


class Plain(Adapter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        check_arguments(function, "plain", 3)

    def __call__(self, tokens: Tensor, draft: Tensor, target: Tensor, sampling: Sampling) -> Answer:
        with unaltered(draft_tokens=tokens, draft_probs=draft, target_probs=target):
            return from_pair(self.function(tokens, draft, target), len(tokens))


class Padded(Adapter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        check_arguments(function, "padded", 3)

    def __call__(self, tokens: Tensor, draft: Tensor, target: Tensor, sampling: Sampling) -> Answer:
        with unaltered(draft_tokens=tokens, draft_probs=draft, target_probs=target):
            return from_padded(self.function(tokens, draft, target), tokens)


class Logits(Adapter):
    """The temperature is both models'. The draft has no tail, so cutting it or not is the same."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.takes = named(function, "temperature", "top_k", "top_p")
        check_arguments(function, "logits", 3, *self.takes)

    def __call__(self, tokens: Tensor, draft: Tensor, target: Tensor, sampling: Sampling) -> Answer:
        if sampling.truncates:
            target = torch.where(target > 0, target, _TAIL)
        draft = draft.float().log() * sampling.temperature + _DRAFT_OFFSET
        target = target.float().log() * sampling.temperature + _TARGET_OFFSET
        settings = {name: sampling.spelled(target.shape[-1])[name] for name in self.takes}
        with unaltered(draft_tokens=tokens, draft_logits=draft, target_logits=target):
            return from_pair(self.function(tokens, draft, target, **settings), len(tokens))
