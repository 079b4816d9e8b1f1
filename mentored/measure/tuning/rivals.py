"""Other engines' lossy rules, for comparison only: their acceptance and KL at each position."""

import math

import torch
from torch import Tensor, xlogy

from mentored.gpu_impl.engine import pick

_MEDUSA_THRESHOLDS = (0.01, 0.09, 0.3, 0.6)
_RELAXED_TOP_K, _RELAXED_DELTAS = 10, (0.3, 0.6, 1.5, 3)
_SGLANG_THRESHOLDS = (1, 0.8, 0.6, 0.4, 0.2)

# (family, setting)
RIVALS = (
    *(("Medusa typical", f"threshold {value}") for value in _MEDUSA_THRESHOLDS),
    *(("TensorRT-LLM relaxed", f"top {_RELAXED_TOP_K}, delta {d}") for d in _RELAXED_DELTAS),
    *(("SGLang threshold", f"acc {value}") for value in _SGLANG_THRESHOLDS),
)


def measure(draft: Tensor, target: Tensor, entropy: Tensor) -> Tensor:
    """For laws [N, V] and the target's entropy [N]: [N, rivals, (acceptance, KL)]."""
    top = target.topk(min(_RELAXED_TOP_K, target.shape[1]))
    best, by_target = top.indices[:, 0], top.values[:, 0]
    by_draft = pick(draft, best)
    terms = (draft * (draft.log() - target.log())).nan_to_num_(0, 0, 0)

    def gated(passes: Tensor, masses: Tensor, costs: Tensor) -> tuple[Tensor, Tensor]:
        """Drafts that pass are all kept; any other is replaced by the target's best."""
        kept = (masses * passes).sum(-1)
        on_best = (by_draft + 1 - kept).clamp(min=0)
        others = (costs * passes).sum(-1) - pick(terms, best)
        return kept, others + xlogy(on_best, on_best / by_target)

    results = []
    for threshold in _MEDUSA_THRESHOLDS:
        bar = (math.sqrt(threshold) * (-entropy).exp()).clamp(max=threshold)
        results.append(gated(target > bar[:, None], draft, terms))
    for delta in _RELAXED_DELTAS:
        near = top.values >= math.exp(-delta) * by_target[:, None]
        results.append(gated(near, draft.gather(1, top.indices), terms.gather(1, top.indices)))
    chance = pick(target, draft.argmax(-1))  # SGLang drafts the draft's best token
    for threshold in _SGLANG_THRESHOLDS:
        kept = (chance / threshold).clamp(max=1)
        sides = (kept, chance), (1 - kept, 1 - chance)
        up, down = (torch.where(x > 0, xlogy(x, x / y), 0) for x, y in sides)
        results.append((kept, up + down))
    return torch.stack([torch.stack(result, -1) for result in results], 1).clamp(min=0).cpu()
