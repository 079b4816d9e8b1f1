"""Weights packed for the C kernels. `matmul.h` describes the layout."""

import contextlib
import ctypes
import mmap

import torch
from torch import Tensor
from torch.nn.functional import pad

from mentored.gpu_impl.backends.cpu import library

_FORMATS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
_BFLOAT16_DOT = 4
_CHUNK = 32
_STREAMS = 4
_ARENA_BYTES = 1 << 27


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


class Arena:
    """Memory in huge pages, which spares a pass over the weights most of its TLB misses."""

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if len(self._left) < size:
            try:
                memory = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
            except OSError:
                raise MemoryError from None
            with contextlib.suppress(OSError):  # a kernel without transparent huge pages
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._left = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._left = self._left[:size], self._left[size:]
        return taken.view(dtype)


class NativeLinear:
    """x·Wᵀ·scale + bias in float32, W being `parts` end to end.

    With `dot`, x is first rounded to bfloat16, which doubles the speed of the arithmetic.
    """

    def __init__(
        self,
        kernels: ctypes.CDLL,
        arena: Arena,
        parts: list[Tensor],
        bias: Tensor | None,
        scale: Tensor | None = None,
        dot: bool = False,
    ) -> None:
        self._kernels = kernels
        self.outputs, self.inputs = sum(map(len, parts)), parts[0].shape[1]
        lanes = kernels.lanes()
        outputs, inputs = round_up(self.outputs, lanes * _STREAMS), round_up(self.inputs, _CHUNK)
        regular = all(len(part) % lanes == 0 and part.dtype == parts[0].dtype for part in parts)
        if not regular or (outputs, inputs) != (self.outputs, self.inputs):
            parts = [pad(torch.cat(parts), (0, inputs - self.inputs, 0, outputs - self.outputs))]
        form = _BFLOAT16_DOT if dot else _FORMATS[parts[0].dtype]
        unit = torch.int32 if parts[0].dtype == torch.bfloat16 else parts[0].dtype
        parts = [part.contiguous().view(unit) for part in parts]
        width = parts[0].shape[1]
        self._panels = arena.take(outputs * width, unit).view(-1, width, lanes)
        rooms = self._panels.split([len(part) // lanes for part in parts])
        for part, room in zip(parts, rooms, strict=True):
            sizes = len(room), width, unit.itemsize, torch.get_num_threads()
            kernels.pack(room.data_ptr(), part.data_ptr(), *sizes)
        self._scale = torch.ones(outputs, dtype=torch.float32)
        self._bias = torch.zeros(outputs, dtype=torch.float32)
        if scale is not None:
            self._scale[: self.outputs] = scale
        if bias is not None:
            self._bias[: self.outputs] = bias
        pointers = (tensor.data_ptr() for tensor in (self._panels, self._scale, self._bias))
        self.matrix = library.Matrix(*pointers, form, inputs, outputs)
        self.address = ctypes.addressof(self.matrix)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.inputs).float().contiguous()
        y = rows.new_empty(len(rows), self.matrix.outputs)
        if len(rows):
            arguments = rows.data_ptr(), self.inputs, len(rows), y.data_ptr()
            library.check(self._kernels.linear(self.address, *arguments, torch.get_num_threads()))
        return y[:, : self.outputs].contiguous().view(*x.shape[:-1], self.outputs)

    def unpacked(self) -> Tensor:
        """The weight [outputs, inputs] in float32."""
        weight = self._panels.transpose(1, 2).flatten(0, 1).contiguous()
        weight = weight.view(torch.bfloat16) if weight.dtype == torch.int32 else weight
        return (weight.float() * self._scale[:, None])[: self.outputs, : self.inputs]
