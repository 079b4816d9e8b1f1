"""The one place that chooses a kernel, and a precision, for a model's linear layers."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from mentored.gpu_impl.backends.cpu.matrix import Arena, Format, NativeLinear
from mentored.gpu_impl.backends.fbgemm import fbgemm_linear
from mentored.gpu_impl.backends.selection import choose_kernel, native_kernels
from mentored.gpu_impl.models import packing
from mentored.gpu_impl.models.costs import Cost, native_cost, nominal_cost
from mentored.gpu_impl.models.formats import QUANTISED, SIXTEEN_BITS, choose_format, exact_type
from mentored.gpu_impl.models.quantised import Weight, as_floats
from mentored.spec.errors import MentoredError

NEEDS_NATIVE = "needs the compiled CPU kernels: Linux, on x86 with AVX2 or on Arm, and gcc"
_FLOAT16_MAX = torch.finfo(torch.float16).max


class Linear(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Packer:
    """Makes the linear layers of one model, and keeps count of what a pass through them costs.

    `dtype` is what the user asked for, and `formats.py` says what our kernels make of it. Elsewhere
    no weight is rounded unasked, but for bfloat16 weights below 2^-17 under fbgemm, which move by
    at most 2^-25. With `keep`, quantised weights are kept on disk for the next start.
    """

    def __init__(
        self,
        device: torch.device,
        stored: torch.dtype,
        dtype: torch.dtype | None,
        keep: bool = False,
    ) -> None:
        self.device, self._dtype, self._keep = device, dtype, keep
        self.kernel = choose_kernel(device)
        self.native = native_kernels(device)
        if dtype in QUANTISED and self.native is None:
            raise MentoredError(f"dtype {str(dtype).removeprefix('torch.')} {NEEDS_NATIVE}")
        # Between its products a CPU computes in float32, which is no slower.
        self.arithmetic = torch.float32 if device.type == "cpu" else dtype or stored
        self._arena = Arena()
        self._bytes = self._weights = self._plain_weights = 0
        self._formats: Counter[Format] = Counter()  # the weights in each

    @property
    def rounds_inputs(self) -> bool:
        """Whether any layer so far multiplies integers."""
        return any(form.group for form in self._formats)

    def __call__(
        self, parts: Sequence[Weight], bias: Tensor | None = None, vocabulary: bool = False
    ) -> Linear:
        """One layer whose weight is `parts`, each [outputs, inputs], end to end."""
        if self.native is not None:
            return self.pack_native(parts, bias, vocabulary)
        weight = torch.cat([*map(as_floats, parts)]) if len(parts) > 1 else as_floats(parts[0])
        bias = None if bias is None else self.floats(bias)
        if self._dtype in SIXTEEN_BITS:
            weight = weight.to(self._dtype)
        if self.kernel == "fbgemm":
            weight = weight.detach().cpu()
            weight = weight.to(exact_type(weight))
            if weight.dtype in SIXTEEN_BITS and float(weight.abs().max()) <= _FLOAT16_MAX:
                self._count(weight.nbytes, weight.numel())
                return fbgemm_linear(weight.float(), bias)
        weight = self.floats(weight)
        self._count(weight.nbytes, weight.numel())
        self._plain_weights += weight.numel()
        return partial(torch.nn.functional.linear, weight=weight, bias=bias)

    def pack_native(
        self, parts: Sequence[Weight], bias: Tensor | None = None, vocabulary: bool = False
    ) -> NativeLinear:
        layer = self._packed(parts, bias, vocabulary)
        self._count(layer.blocks.nbytes, layer.outputs * layer.inputs)
        self._formats[layer.format] += layer.outputs * layer.inputs
        return layer

    def pack_embedding(self, weight: Weight) -> NativeLinear:
        """A pass reads only a few of its rows, so it costs nothing."""
        return self._packed([weight], None, vocabulary=True)

    def floats(self, values: Tensor) -> Tensor:
        """`values` on the device, in the type of its arithmetic."""
        return values.detach().to(self.device, self.arithmetic).contiguous()

    def cost(self, overhead: float) -> Cost:
        """Of a pass through every layer made so far."""
        if self._formats:
            return native_cost(self._bytes, self._formats, overhead)
        kind = "fbgemm" if 2 * self._plain_weights < self._weights else "torch"
        return nominal_cost(self.device, kind, self._bytes, self._weights, overhead)

    def describe(self) -> str:
        bits = 8 * self._bytes / max(self._weights, 1)
        weights, inputs = f"{bits:.0f}-bit weights", str(self.arithmetic).removeprefix("torch.")
        for form, _ in self._formats.most_common(1):
            weights, inputs = f"{form.name} weights", form.inputs
        return f"{self.kernel}, {weights}, {inputs} inputs"

    def _packed(
        self, parts: Sequence[Weight], bias: Tensor | None, vocabulary: bool
    ) -> NativeLinear:
        assert self.native is not None
        here = [part.detach().cpu() if isinstance(part, Tensor) else part for part in parts]
        form, sizes = choose_format(here, self._dtype, vocabulary), [len(part) for part in here]
        bias = None if bias is None else self.floats(bias)
        layer = NativeLinear(self.native, self._arena, form, sizes, here[0].shape[1], bias)
        packing.fill(layer, here, self._dtype, self._keep)
        return layer

    def _count(self, size: int, weights: int) -> None:
        self._bytes += size
        self._weights += weights
