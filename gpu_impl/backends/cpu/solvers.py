"""The rules' searches in C. Laws are [..., V], and a value is a float or a column [..., 1]."""

import ctypes

import torch
from torch import Tensor


def clamp_to_odds(
    kernels: ctypes.CDLL, draft: Tensor, target: Tensor, odds: Tensor | float
) -> Tensor:
    """π for `odds=K`."""
    draft, target, odds = _rows(draft, target, odds)
    pi = torch.empty_like(draft)
    kernels.clamp_to_odds(
        *(draft.data_ptr(), target.data_ptr(), odds.numel(), draft.shape[-1]),
        *(odds.data_ptr(), pi.data_ptr(), torch.get_num_threads()),
    )
    return pi


def _rows(draft: Tensor, target: Tensor, value: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
    draft, target = (law.float().contiguous() for law in torch.broadcast_tensors(draft, target))
    values = torch.as_tensor(value, dtype=torch.float32).expand(*draft.shape[:-1], 1)
    return draft, target, values.contiguous()
