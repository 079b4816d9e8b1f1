"""torch's float16-weight kernel, for CPUs on which ours do not build."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor


def fbgemm_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch announces that these operators will move
        packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed)


def fbgemm_works() -> bool:
    identity = torch.eye(2, dtype=torch.float32)
    try:
        return torch.equal(fbgemm_linear(identity, None)(identity), identity)
    except (AttributeError, RuntimeError, NotImplementedError):
        return False
