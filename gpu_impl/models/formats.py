"""The weight formats of the CPU kernels, and which one a matrix gets.

A format with a group multiplies integers. Each token's inputs are rounded to 16 bits, 64 at a time,
or for 4-bit weights to 8 bits, 32 at a time. The other formats multiply in float32.
"""

import torch
from torch import Tensor

from mentored.gpu_impl.backends.cpu.matrix import Format
from mentored.gpu_impl.models.quantised import Quantised, Weight

FORMATS = {
    form.name: form
    for form in (
        Format("float32", "FLOAT32"),
        Format("bfloat16", "BFLOAT16"),
        Format("float16", "FLOAT16"),
        Format("int16", "INT16", 64),
        Format("float12", "FLOAT12", 64),  # int16 for bfloat16 weights, in 12 bits
        Format("int8", "INT8", 64),
        Format("int4", "INT4", 32),
        # These hold a GGUF file's own codes and scales.
        Format("q8", "INT8", 32, half_scales=True),
        Format("q8+offset", "INT8", 32, offsets=True, half_scales=True),
        Format("q4", "INT4", 32, half_scales=True),
        Format("q4+offset", "INT4", 32, offsets=True, half_scales=True),
    )
}
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
QUANTISED = (torch.int8, INT4)  # the dtypes that only these formats offer
SIXTEEN_BITS = (torch.bfloat16, torch.float16)

_INTEGERS_FOR = {torch.bfloat16: "float12", torch.float16: "int16"}


def choose_format(parts: list[Weight], dtype: torch.dtype | None, vocabulary: bool) -> Format:
    """For a matrix of `parts`, when the user asked for `dtype`.

    A matrix with a row for each token of the `vocabulary` keeps at least 8 bits.
    """
    if dtype == INT4 and vocabulary:
        dtype = torch.int8
    stored = [part for part in parts if isinstance(part, Quantised)]
    if len(stored) == len(parts):
        bits = 4 if all(part.bits == 4 for part in stored) else 8
        if dtype in (None, torch.int8) or (dtype == INT4 and bits == 4):
            offsets = any(map(_has_offsets, stored))
            return FORMATS[f"q{bits}" + ("+offset" if offsets else "")]
    if dtype in QUANTISED:
        return FORMATS[_name(dtype)]
    if dtype in SIXTEEN_BITS:
        return FORMATS[_INTEGERS_FOR[dtype]]
    types = {part.dtype if isinstance(part, Tensor) else torch.float16 for part in parts}
    if dtype is None and types <= set(SIXTEEN_BITS):
        return FORMATS["float12" if types == {torch.bfloat16} else "int16"]
    exact = {exact_type(part) if isinstance(part, Tensor) else torch.float32 for part in parts}
    return FORMATS[_name(exact.pop()) if len(exact) == 1 else "float32"]


def exact_type(weight: Tensor) -> torch.dtype:
    """The narrowest that holds `weight` exactly."""
    if weight.dtype in SIXTEEN_BITS:
        return weight.dtype
    for dtype in SIXTEEN_BITS:
        if all(torch.equal(part.to(dtype).to(part.dtype), part) for part in (weight[0], weight)):
            return dtype
    return torch.float32


def bytes_per_weight(dtype: torch.dtype | None, stored: torch.dtype) -> float:
    """At most, in the format that `dtype` gets."""
    bits = {INT4: 4.5, torch.int8: 8.25, torch.bfloat16: 12.25, torch.float16: 16.25}
    return bits.get(dtype or stored, 8 * stored.itemsize) / 8


def _name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def _has_offsets(weight: Quantised) -> bool:
    first_row, _ = weight.split([1, len(weight) - 1])
    return first_row.integers().offsets is not None
