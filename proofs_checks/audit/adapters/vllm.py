"""vLLM's two functions named `rejection_sample`, told apart by the names of their arguments."""

from inspect import Parameter

import torch
from torch import Tensor

from mentored.proofs_checks.audit.adapters.base import Adapter
from mentored.proofs_checks.audit.contract import Answer, from_padded, integers, pair, unaltered
from mentored.proofs_checks.audit.loading import Function
from mentored.proofs_checks.audit.settings import Sampling
from mentored.proofs_checks.audit.signatures import (
    StandIn,
    UnknownSignature,
    check_arguments,
    invoke,
    parameters,
)

_ARGUMENTS = (
    "target_logits", "draft_sampled", "cu_num_logits", "pos", "idx_mapping", "expanded_idx_mapping",
    "expanded_local_pos", "temperature", "seed", "num_speculative_steps",
)  # fmt: skip


def vllm(function: Function) -> Adapter:
    return Current(function) if "draft_sampled" in parameters(function) else Older(function)


class Current(Adapter):
    """`v1.worker.gpu.spec_decode.rejection_sampler_utils`, which draws the bonus token too."""

    takes = frozenset({"temperature"})

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self._cached = "draft_logits" not in parameters(function)  # since 0.34
        self._draft = "draft_logits_cache" if self._cached else "draft_logits"
        check_arguments(function, "vllm", 0, self._draft, *_ARGUMENTS)

    def __call__(self, tokens: Tensor, draft: Tensor, target: Tensor, sampling: Sampling) -> Answer:
        (rows, length), device = tokens.shape, tokens.device
        requests = torch.arange(rows, dtype=torch.int32, device=device)
        places = torch.arange(length + 1, dtype=torch.int32, device=device)
        ids = torch.cat((torch.zeros_like(tokens[:, :1]), tokens), 1).flatten().int()
        # The target's logits come after the temperature, and the draft's before it.
        logits = target.flatten(0, 1).float().log()
        draft = draft.float().log() * sampling.temperature
        cache = StandIn(values=draft, row_mapping=None) if self._cached else draft
        with unaltered(target_logits=logits, draft_logits=draft, draft_sampled=ids):
            output = invoke(
                self.function,
                **{self._draft: cache},
                target_logits=logits,
                draft_sampled=ids,
                cu_num_logits=(length + 1) * torch.arange(rows + 1, device=device).int(),
                pos=places.repeat(rows).long(),
                idx_mapping=requests,
                expanded_idx_mapping=requests.repeat_interleave(length + 1),
                expanded_local_pos=places.repeat(rows),
                temperature=torch.full((rows,), float(sampling.temperature), device=device),
                seed=torch.randint(2**62, (rows,), device=device),
                num_speculative_steps=length,
            )
        sampled, counts = pair(output, "sampled, num_sampled")
        emitted = places.cpu() < integers(counts, "num_sampled", rows)[:, None]
        sampled = integers(sampled, "sampled", rows, length + 1)
        return from_padded(sampled.where(emitted, -1), tokens)


class Older(Adapter):
    """`v1.sample.rejection_sampler`, up to 0.33, whose caller draws the bonus token."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        check_arguments(function, "vllm", 8)
        known = parameters(function).values()
        names = [one.name for one in known if one.kind < Parameter.VAR_POSITIONAL]
        sixth = names[5] if len(names) > 5 else "target_logits"
        self._probs = sixth == "target_probs"
        if names[:1] == ["draft_token_ids"] and sixth not in ("target_probs", "target_logits"):
            raise UnknownSignature.because(f"{sixth} may be logits or probabilities")

    def __call__(self, tokens: Tensor, draft: Tensor, target: Tensor, sampling: Sampling) -> Answer:
        (rows, length), device = tokens.shape, tokens.device
        ids, probs = tokens.flatten().int(), draft.flatten(0, 1).float()
        scores = target[:, :-1].flatten(0, 1).float().contiguous()
        scores = scores if self._probs else scores.log()
        bonus = torch.multinomial(target[:, -1].float(), 1).int()
        ends = length * torch.arange(1, rows + 1, dtype=torch.int32, device=device)
        metadata = StandIn(
            all_greedy=False,
            all_random=True,
            temperature=torch.ones(rows, device=device),
            generators={},
        )
        arguments = ids, [length] * rows, length, ends, probs, scores, bonus, metadata
        with unaltered(draft_token_ids=ids, draft_probs=probs, target=scores, bonus_ids=bonus):
            return from_padded(invoke(self.function, *arguments), tokens)
