"""FlashInfer's `chain_speculative_sampling`."""

import torch
from torch import Tensor

from mentored.proofs_checks.audit.adapters.base import Adapter
from mentored.proofs_checks.audit.breach import Breach
from mentored.proofs_checks.audit.contract import Answer, from_padded, integers, unaltered
from mentored.proofs_checks.audit.loading import Function
from mentored.proofs_checks.audit.settings import Sampling
from mentored.proofs_checks.audit.signatures import check_arguments, invoke


class FlashInfer(Adapter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        check_arguments(function, "flashinfer", 3)

    def __call__(self, tokens: Tensor, draft: Tensor, target: Tensor, sampling: Sampling) -> Answer:
        ids, draft, target = tokens.int(), draft.float(), target.float()
        with unaltered(draft_probs=draft, draft_token_ids=ids, target_probs=target):
            output = invoke(self.function, draft, ids, target)
        if not isinstance(output, tuple | list) or len(output) != 3:  # once ids came alone
            return from_padded(output, tokens)
        answer = from_padded(output[0], tokens)
        if not torch.equal(integers(output[2], "the emitted counts", len(tokens)), answer[0]):
            raise Breach("malformed", "the emitted counts are not the drafts kept in the ids")
        return answer
