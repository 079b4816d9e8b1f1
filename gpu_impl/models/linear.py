"""The one place that chooses a kernel, and a precision, for a model's linear layers."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from mentored.gpu_impl.backends.cpu.matrix import Arena, NativeLinear
from mentored.gpu_impl.backends.fbgemm import fbgemm_linear
from mentored.gpu_impl.backends.selection import choose_kernel, native_kernels
from mentored.gpu_impl.models.costs import Cost, nominal_cost
from mentored.spec.errors import MentoredError

_SIXTEEN_BITS = (torch.bfloat16, torch.float16)
_QUANTISED_ROWS = 1024  # at a time, so that their float32 copy stays in the CPU's cache
_FLOAT16_MAX = torch.finfo(torch.float16).max


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Packer:
    """Makes the linear layers of one model, and keeps count of what a pass through them costs.

    `dtype` is what the user asked the weights to be rounded to. Without it none is rounded, but
    for bfloat16 weights below 2^-17 under fbgemm, which move by at most 2^-25.
    """

    def __init__(self, device: torch.device, stored: torch.dtype, dtype: torch.dtype | None):
        self.device, self._dtype = device, dtype
        self.kernel = choose_kernel(device)
        self.native = native_kernels(device)
        if dtype == torch.int8 and self.native is None:
            raise MentoredError(
                "dtype int8 needs the compiled CPU kernels: Linux on x86 with AVX2, and gcc"
            )
        self._dot = bool(dtype == torch.bfloat16 and self.native and self.native.has_bfloat16_dot())
        # A CPU computes in float32, which is exact for any stored weight and no slower.
        self.arithmetic = torch.float32 if device.type == "cpu" else dtype or stored
        self._arena = Arena()
        self._bytes = self._weights = self._plain_weights = 0

    def __call__(self, parts: list[Tensor], bias: Tensor | None = None) -> Linear:
        """One layer whose weight is `parts`, each [outputs, inputs], end to end."""
        if self.native is not None:
            return self.pack_native(parts, bias)
        weight = torch.cat(parts) if len(parts) > 1 else parts[0]
        bias = None if bias is None else self.floats(bias)
        if self.kernel == "fbgemm":
            weight = self._narrowed(weight)
            if weight.dtype in _SIXTEEN_BITS and float(weight.abs().max()) <= _FLOAT16_MAX:
                self._count(weight)
                return fbgemm_linear(weight.float(), bias)
        elif self._dtype in _SIXTEEN_BITS:
            weight = weight.to(self._dtype)
        weight = self.floats(weight)
        self._count(weight)
        self._plain_weights += weight.numel()
        return partial(torch.nn.functional.linear, weight=weight, bias=bias)

    def pack_native(self, parts: list[Tensor], bias: Tensor | None = None) -> NativeLinear:
        assert self.native is not None
        scale = None
        if self._dtype == torch.int8:
            blocks = [_quantised(rows) for part in parts for rows in part.split(_QUANTISED_ROWS)]
            parts, scale = [rows for rows, _ in blocks], torch.cat([steps for _, steps in blocks])
        else:
            parts = [self._narrowed(part) for part in parts]
        for part in parts:
            self._count(part)
        bias = None if bias is None else self.floats(bias)
        return NativeLinear(self.native, self._arena, parts, bias, scale, self._dot)

    def floats(self, values: Tensor) -> Tensor:
        """`values` on the device, in the type of its arithmetic."""
        return values.detach().to(self.device, self.arithmetic).contiguous()

    def cost(self, overhead: float) -> Cost:
        """Of a pass through every layer made so far."""
        kind = "torch" if 2 * self._plain_weights > self._weights else self.kernel
        return nominal_cost(
            self.device, "native dot" if self._dot else kind, self._bytes, self._weights, overhead
        )

    def describe(self) -> str:
        bits = round(8 * self._bytes / max(self._weights, 1))
        inputs = torch.bfloat16 if self._dot else self.arithmetic
        return f"{self.kernel}, {bits}-bit weights, {str(inputs).removeprefix('torch.')} inputs"

    def _narrowed(self, weight: Tensor) -> Tensor:
        """`weight` as the user asked for it, or else in the fewest bits that hold it exactly."""
        weight = weight.detach().cpu()
        if self._dtype in _SIXTEEN_BITS:
            return weight.to(self._dtype)
        if weight.dtype in _SIXTEEN_BITS:
            return weight
        for dtype in _SIXTEEN_BITS:
            if all(
                torch.equal(part.to(dtype).to(part.dtype), part) for part in (weight[0], weight)
            ):
                return weight.to(dtype)
        return weight.float()

    def _count(self, weight: Tensor) -> None:
        self._bytes += weight.nbytes
        self._weights += weight.numel()


def _quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in int8, and the size of its step."""
    weight = weight.detach().to("cpu", torch.float32, copy=True)
    largest = torch.maximum(weight.amax(1), -weight.amin(1))
    steps = (largest / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return weight.div_(steps[:, None]).round_().to(torch.int8), steps
