"""SGLang's two samplers. Their arguments have the same names, but `draft_probs` differs."""

from functools import partial

import torch
from torch import Tensor

from mentored.proofs_checks.audit.adapters.base import Adapter
from mentored.proofs_checks.audit.breach import Breach
from mentored.proofs_checks.audit.contract import Answer, from_padded, unaltered
from mentored.proofs_checks.audit.loading import Function
from mentored.proofs_checks.audit.settings import Sampling
from mentored.proofs_checks.audit.signatures import invoke, unset


def sglang(function: Function) -> Adapter:
    inner = function.func if isinstance(function, partial) else function
    return Chain(function) if "chain" in getattr(inner, "__name__", "") else Tree(function)


class Tree(Adapter):
    """Given a chain, as a tree whose root is the last token of the prompt."""

    def draft_probs(self, draft: Tensor, target: Tensor) -> Tensor:
        return torch.zeros_like(target)  # scratch space

    def __call__(self, tokens: Tensor, draft: Tensor, target: Tensor, sampling: Sampling) -> Answer:
        rows, slots, device = len(tokens), tokens.shape[1] + 1, tokens.device
        candidates, target = torch.cat((torch.zeros_like(tokens[:, :1]), tokens), 1), target.float()
        children = torch.tensor([*range(1, slots), -1], device=device).repeat(rows, 1)
        predicts = torch.full((rows * slots,), -1, dtype=torch.int32, device=device)
        index = torch.full((rows, slots), -1, dtype=torch.int32, device=device)
        counts = torch.zeros(rows, dtype=torch.int32, device=device)
        with unaltered(candidates=candidates, target_probs=target):
            invoke(
                self.function,
                predicts=predicts,
                accept_index=index,
                accept_token_num=counts,
                candidates=candidates,
                retrive_index=torch.arange(rows * slots, device=device).view(rows, slots),
                retrive_next_token=children,
                retrive_next_sibling=torch.full_like(children, -1),
                uniform_samples=torch.rand(rows, slots, device=device),
                uniform_samples_for_final_sampling=torch.rand(rows, device=device),
                target_probs=target,
                draft_probs=self.draft_probs(draft, target),
                **unset(self.function, threshold_single=1.0, threshold_acc=1.0, deterministic=True),
            )
        emitted = torch.arange(slots, device=device) <= counts[:, None]
        if (emitted & ((index < 0) | (index >= len(predicts)))).any():
            raise Breach("malformed", "accept_index points outside predicts")
        return from_padded(predicts[index.long() * emitted].where(emitted, -1), tokens)


class Chain(Tree):
    def draft_probs(self, draft: Tensor, target: Tensor) -> Tensor:
        return draft.to(torch.float32, copy=True)
