"""Each engine's way of calling a verifier, behind the one signature of `gpu_impl.verify`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from mentored.proofs_checks.audit.breach import Breach
from mentored.proofs_checks.audit.contract import (
    Answer,
    check_ranges,
    from_padded,
    integers,
    pair,
    unaltered,
)
from mentored.proofs_checks.audit.loading import Function
from mentored.spec.errors import MentoredError
from mentored.spec.rules import Rule

Verifier = Callable[[Tensor, Tensor, Tensor], Answer]


def adapted(function: Function, adapter: str, rule: Rule | None) -> Verifier:
    """`function` as f(draft_tokens, draft_probs, target_probs). A bad answer raises `Breach`."""
    call, arguments = _ADAPTERS[adapter]
    function = _told(function, rule)
    _check_arity(function, adapter, arguments)

    def verifier(draft_tokens: Tensor, draft_probs: Tensor, target_probs: Tensor) -> Answer:
        _, length, vocabulary = draft_probs.shape
        answer = call(function, draft_tokens, draft_probs, target_probs)
        check_ranges(answer, length, vocabulary)
        return answer

    return verifier


def _plain(function: Function, tokens: Tensor, draft: Tensor, target: Tensor) -> Answer:
    with unaltered(draft_tokens=tokens, draft_probs=draft, target_probs=target):
        accepted, following = pair(function(tokens, draft, target), "accepted, next_token")
    rows = len(tokens)
    return integers(accepted, "accepted", rows), integers(following, "next_token", rows)


def _padded(function: Function, tokens: Tensor, draft: Tensor, target: Tensor) -> Answer:
    with unaltered(draft_tokens=tokens, draft_probs=draft, target_probs=target):
        ids = function(tokens, draft, target)
    return from_padded(ids, tokens)


def _transformers(function: Function, tokens: Tensor, draft: Tensor, target: Tensor) -> Answer:
    length = tokens.shape[1]
    ids = torch.cat((torch.zeros_like(tokens[:, :1]), tokens), 1)  # a prompt, then the draft
    draft, target = draft.float().log(), target.float().log()  # generate() also widens its logits
    padded = []
    with unaltered(candidate_input_ids=ids, candidate_logits=draft, new_logits=target):
        for row in zip(ids[:, None], draft[:, None], target[:, None], strict=True):
            emitted, count = pair(function(row[0], row[1], length, row[2]), "tokens, n_matches")
            kept = int(integers(count, "n_matches"))
            if not 0 <= kept <= length:
                raise Breach("malformed", f"n_matches is {kept}, outside 0 to {length}")
            emitted = integers(emitted, "tokens", 1, kept + 1).tolist()[0]
            padded.append(emitted + [-1] * (length - kept))
    return from_padded(padded, tokens)


def _flashinfer(function: Function, tokens: Tensor, draft: Tensor, target: Tensor) -> Answer:
    ids, draft, target = tokens.int(), draft.float(), target.float()
    with unaltered(draft_probs=draft, draft_token_ids=ids, target_probs=target):
        output = function(draft, ids, target)
    if not isinstance(output, tuple | list) or len(output) != 3:  # older releases give ids alone
        return from_padded(output, tokens)
    answer = from_padded(output[0], tokens)
    if not torch.equal(integers(output[2], "the emitted counts", len(tokens)), answer[0]):
        raise Breach("malformed", "the emitted counts are not the drafts kept in the ids")
    return answer


def _vllm(function: Function, tokens: Tensor, draft: Tensor, target: Tensor) -> Answer:
    (rows, length), device = tokens.shape, tokens.device
    ids, probs = tokens.flatten().int(), draft.flatten(0, 1).float()
    logits = target[:, :-1].flatten(0, 1).float().log()
    bonus = torch.multinomial(target[:, -1].float(), 1).int()  # vLLM leaves this to its caller
    ends = length * torch.arange(1, rows + 1, dtype=torch.int32, device=device)
    metadata = SimpleNamespace(
        all_greedy=False,
        all_random=True,
        temperature=torch.ones(rows, device=device),
        generators={},
    )
    with unaltered(draft_token_ids=ids, draft_probs=probs, target_logits=logits, bonus_ids=bonus):
        output = function(ids, [length] * rows, length, ends, probs, logits, bonus, metadata)
    return from_padded(output, tokens)


def _sglang(function: Function, tokens: Tensor, draft: Tensor, target: Tensor) -> Answer:
    """A chain, as a tree whose root is the last token of the prompt."""
    rows, slots, device = len(tokens), tokens.shape[1] + 1, tokens.device
    candidates, target = torch.cat((torch.zeros_like(tokens[:, :1]), tokens), 1), target.float()
    children = torch.tensor([*range(1, slots), -1], device=device).repeat(rows, 1)
    predicts = torch.full((rows * slots,), -1, dtype=torch.int32, device=device)
    index = torch.full((rows, slots), -1, dtype=torch.int32, device=device)
    counts = torch.zeros(rows, dtype=torch.int32, device=device)
    with unaltered(candidates=candidates, target_probs=target):
        function(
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
            draft_probs=torch.zeros_like(target),  # scratch space
            **_unset(function, threshold_single=1.0, threshold_acc=1.0, deterministic=True),
        )
    emitted = torch.arange(slots, device=device) <= counts[:, None]
    if (emitted & ((index < 0) | (index >= len(predicts)))).any():
        raise Breach("malformed", "accept_index points outside predicts")
    return from_padded(predicts[index.long() * emitted].where(emitted, -1), tokens)


# With the number of positional arguments that each passes.
_ADAPTERS: Mapping[str, tuple[Callable[[Function, Tensor, Tensor, Tensor], Answer], int | None]] = {
    "plain": (_plain, 3),
    "padded": (_padded, 3),
    "transformers": (_transformers, 4),
    "flashinfer": (_flashinfer, 3),
    "vllm": (_vllm, 8),
    "sglang": (_sglang, None),
}


def _told(function: Function, rule: Rule | None) -> Function:
    """Pass the rule to a function that cannot do without it, or that is transformers'."""
    signature = _signature(function)
    parameters = dict(signature.parameters) if signature else {}
    if "rule" in parameters and parameters["rule"].default is inspect.Parameter.empty:
        if rule is None:
            raise MentoredError("the verifier needs a rule, and none is given")
        return partial(function, rule=str(rule))
    if rule and rule.name == "ensemble" and "assistant_ensemble_weight" in parameters:
        weight = float(1 - rule.value)
        return partial(function, **_unset(function, assistant_ensemble_weight=weight))
    return function


def _unset(function: Function, **defaults: object) -> dict[str, object]:
    """Those of `defaults` that the user has not bound already."""
    bound = function.keywords if isinstance(function, partial) else {}
    return {name: value for name, value in defaults.items() if name not in bound}


def _check_arity(function: Function, adapter: str, arguments: int | None) -> None:
    signature = _signature(function)
    if signature is None or arguments is None:
        return
    try:
        signature.bind(*[None] * arguments)
    except TypeError as error:
        raise MentoredError(
            f"the {adapter} adapter passes {arguments} arguments, which does not suit a function"
            f" of ({', '.join(signature.parameters)}): {error}. The adapters are"
            f" {', '.join(_ADAPTERS)}"
        ) from None


def _signature(function: Function) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # compiled functions have none
        return None
