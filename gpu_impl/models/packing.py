"""Fill a packed matrix from a model's weights, or from the copy that an earlier start left."""

from pathlib import Path

import numpy as np
import torch
import xxhash

from mentored.gpu_impl.backends.cpu import disk, library
from mentored.gpu_impl.backends.cpu.matrix import NativeLinear
from mentored.gpu_impl.models.formats import SIXTEEN_BITS
from mentored.gpu_impl.models.quantised import Quantised, Weight, as_floats

MOST_KEPT_BYTES = 64 * 10**9
LEAST_KEPT_BYTES = 1 << 16  # of a matrix that is worth a file

_ROWS = 256  # packed at a time, so that their float32 copy stays in the CPU's cache


def fill(layer: NativeLinear, parts: list[Weight], dtype: torch.dtype | None, keep: bool) -> None:
    """With `keep`, weights of 8 bits or fewer stay on disk. Wider ones are quick to pack."""
    memory = layer.blocks.numpy().data
    keep = keep and layer.format.coding in ("INT8", "INT4") and len(memory) >= LEAST_KEPT_BYTES
    path = _path(layer, parts) if keep else None
    if path is not None and disk.read_into(path, memory):
        return
    for start, part in zip(layer.starts, parts, strict=True):
        for index, rows in enumerate(part.split(_ROWS)):
            _pack(layer, start + index * _ROWS, rows, dtype)
    if path is not None:
        disk.write(path, memory)
        disk.trim(path.parent, MOST_KEPT_BYTES)


def _pack(layer: NativeLinear, first: int, rows: Weight, dtype: torch.dtype | None) -> None:
    if isinstance(rows, Quantised) and layer.format.half_scales:
        codes, scales, offsets, group = rows.integers()
        if group == layer.format.group:
            if offsets is not None and layer.format.coding == "INT4":  # ours are signed
                codes, offsets = codes - 8, offsets + 8 * scales
            layer.pack(first, codes, scales, offsets)
        else:
            layer.pack(first, rows.dequantised())
        return
    floats = as_floats(rows)
    layer.pack(first, floats.to(dtype) if dtype in SIXTEEN_BITS else floats)


def _path(layer: NativeLinear, parts: list[Weight]) -> Path:
    """Named by all that decides its content, so it is never stale."""
    digest = xxhash.xxh3_128(repr((library.sources_digest(), layer.format)).encode())
    for part in parts:
        if isinstance(part, Quantised):
            kind, content = part.block_type.name, part.data
        else:
            kind, content = str(part.dtype), part.contiguous().view(torch.uint8).numpy()
        digest.update(repr((kind, part.shape)).encode())
        digest.update(np.ascontiguousarray(content).data)
    return disk.folder() / "weights" / digest.hexdigest()
