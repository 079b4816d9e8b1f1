"""What a pass through a model costs, without reading a clock."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Cost:
    """Nominal seconds of a pass, from a model's size and never from a clock."""

    overhead: float
    reading: float  # the weights, once
    per_token: float  # arithmetic, which runs while the weights are read

    def __call__(self, tokens: int) -> float:
        return self.overhead + float((self.reading**8 + (tokens * self.per_token) ** 8) ** (1 / 8))


# Bytes and floating-point operations a second. A draft length depends only on their ratio. The
# CPU figures were measured on two cores; the GPU's are a data sheet's.
_SPEEDS = {
    "native": (32e9, 170e9),
    "native dot": (32e9, 310e9),
    "fbgemm": (25e9, 150e9),
    "torch": (22e9, 20e9),
    "gpu": (1.5e12, 150e12),
}


def nominal_cost(device: torch.device, kind: str, size: int, weights: int, overhead: float) -> Cost:
    """Of a pass through `weights` numbers that take `size` bytes."""
    bandwidth, flops = _SPEEDS[kind if device.type == "cpu" else "gpu"]
    return Cost(overhead, size / bandwidth, 2 * weights / flops)
