"""Each divergence's generator as a function of x = π/q − 1.

The linear term that makes f′(1) = 0 is added. That changes no divergence, and leaves every f
non-negative and growing with |x|, so that sums of them suffer no cancellation.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from mentored.gpu_impl.verification.numerics import widest

_GENERATORS: dict[str, Callable[[Tensor], Tensor]] = {
    "kl": lambda x: torch.special.xlog1py(1 + x, x) - x,
    "reverse_kl": lambda x: x - x.log1p(),
    "hellinger": lambda x: (x / ((1 + x).sqrt() + 1)).square() / 2,
    "chi2": lambda x: x.square(),
    "reverse_chi2": lambda x: x * (x / (1 + x)),
    "tv2": lambda x: torch.maximum(x.abs(), 4 * x.abs() - 2),
}


def generator(name: str, alpha: float, x: Tensor) -> Tensor:
    """f(1 + x) in float32. `alpha` is amari's."""
    x = x.to(widest(x.device))
    if name == "amari":
        value = ((alpha * x.log1p()).expm1() - alpha * x) / (alpha * (alpha - 1))
    else:
        value = _GENERATORS[name](x)
    return value.clamp(min=0).float()


def kl(pi: Tensor, target: Tensor) -> Tensor:
    """KL(π‖target) in nats, for a π that lives on the target's support."""
    logs = torch.where(pi > 0, pi.log() - target.log(), 0)
    return (pi * logs).sum(-1).clamp(min=0)
