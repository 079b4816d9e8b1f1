"""transformers' `_speculative_sampling`, which takes a row at a time."""

import torch
from torch import Tensor

from mentored.proofs_checks.audit.adapters.base import Adapter
from mentored.proofs_checks.audit.breach import Breach
from mentored.proofs_checks.audit.contract import Answer, from_padded, integers, pair, unaltered
from mentored.proofs_checks.audit.loading import Function
from mentored.proofs_checks.audit.settings import Sampling
from mentored.proofs_checks.audit.signatures import check_arguments, invoke, named


class Transformers(Adapter):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._more = dict.fromkeys(named(function, "is_done_candidate"), False)  # as in 5.17
        check_arguments(function, "transformers", 4, *self._more)

    def __call__(self, tokens: Tensor, draft: Tensor, target: Tensor, sampling: Sampling) -> Answer:
        length = tokens.shape[1]
        ids = torch.cat((torch.zeros_like(tokens[:, :1]), tokens), 1)  # a prompt, then the draft
        draft, target = draft.float().log(), target.float().log()  # generate() widens them too
        padded = []
        with unaltered(candidate_input_ids=ids, candidate_logits=draft, new_logits=target):
            for row in zip(ids[:, None], draft[:, None], target[:, None], strict=True):
                output = invoke(self.function, row[0], row[1], length, row[2], **self._more)
                emitted, count = pair(output, "tokens, n_matches")
                kept = int(integers(count, "n_matches"))
                if not 0 <= kept <= length:
                    raise Breach("malformed", f"n_matches is {kept}, outside 0 to {length}")
                emitted = integers(emitted, "tokens", 1, kept + 1).tolist()[0]
                padded.append(emitted + [-1] * (length - kept))
        return from_padded(padded, tokens)
