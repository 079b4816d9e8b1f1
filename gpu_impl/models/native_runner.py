"""The Llama family on an x86 CPU: a whole pass is one call into C."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mentored.gpu_impl.backends.cpu import library
from mentored.gpu_impl.backends.cpu.matrix import round_up
from mentored.gpu_impl.models.kv_cache import SlotRow, SlotRunner
from mentored.gpu_impl.models.linear import Packer
from mentored.gpu_impl.models.runner import ModelInfo, Scores, Wanted, wanted_places
from mentored.gpu_impl.models.weights import ModelWeights, Projection

_CALL_SECONDS = 3e-4
_LAYER_SECONDS = 3e-5


class NativeRunner(SlotRunner):
    def __init__(self, weights: ModelWeights, packer: Packer, progress: Callable[[], object]):
        super().__init__()
        assert packer.native is not None
        self._kernels, self._packer = packer.native, packer
        self._shape = shape = weights.shape
        self._owned: list[object] = []  # C holds only addresses
        self._embedding = weights.embedding().to("cpu", copy=True)
        self._head = packer.pack_native([self._embedding if weights.tied else weights.head()])
        self._layers = (library.Layer * len(shape.windows))()
        for index, window in enumerate(shape.windows):
            self._layers[index] = self._layer(weights, index)
            self._layers[index].window = window
            progress()
        self._model = library.Llama(
            layers=ctypes.addressof(self._layers),
            head=self._head.address,
            norm=self._vector(weights.final_norm()),
            frequencies=self._vector(weights.frequencies),
            layer_count=len(self._layers),
            hidden=shape.hidden,
            intermediate=shape.intermediate,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            epsilon=shape.epsilon,
            rotary_scale=weights.rotary_scale,
        )
        self._caches = [self._new_cache(0) for _ in shape.windows]
        cost = packer.cost(_CALL_SECONDS + _LAYER_SECONDS * len(self._layers))
        self.info = ModelInfo(
            shape.vocabulary,
            weights.context,
            shape.hidden,
            packer.device,
            cost,
            packer.describe(),
            cache_bytes=len(self._caches) * self._new_cache(1).nbytes,
            skips_padding=True,
        )

    def extend(
        self,
        rows: Sequence[SlotRow],
        tokens: Tensor,
        counts: Sequence[int],
        wanted: Wanted = "all",
        hidden: bool = False,
    ) -> Scores:
        width = tokens.shape[1]
        if not any(counts) or not all(0 <= count <= width for count in counts):
            raise IndexError(f"counts {counts} do not fit {width} tokens")
        filled = self.kv_cache.used
        where = self.kv_cache.grow(rows, counts)
        if self.kv_cache.used > self._model.capacity:
            self._grow_caches(filled)
        new = tokens.flatten()
        if min(counts) < width:
            new = tokens[torch.arange(width) < torch.tensor(counts)[:, None]]
        x = self._embedding.index_select(0, new).float()
        starts = np.array([0, *accumulate(counts[:-1])])
        places = np.array(wanted_places(counts, width, wanted), np.int64)
        picks, order = np.unique(
            np.minimum(starts[:, None] + places, len(x) - 1), return_inverse=True
        )
        states = x.new_empty(len(picks), self._shape.hidden)
        logits = x.new_empty(len(picks), self._head.matrix.outputs)
        batch = (library.Row * len(rows))(
            *(
                library.Row(slots.ctypes.data, length, count)
                for slots, length, count in zip(*where, strict=True)
            )
        )
        status = self._kernels.llama(
            *(ctypes.addressof(self._model), batch, len(rows), x.data_ptr()),
            *(picks.ctypes.data, len(picks), states.data_ptr(), logits.data_ptr()),
            torch.get_num_threads(),
        )
        library.check(status)

        def by_row(values: Tensor) -> Tensor:
            if len(picks) < order.size:
                values = values.index_select(0, torch.from_numpy(order.ravel()))
            return torch.unflatten(values, 0, places.shape)

        return Scores(
            by_row(logits[:, : self._shape.vocabulary]), by_row(states) if hidden else None
        )

    def _layer(self, weights: ModelWeights, index: int) -> library.Layer:
        shape = self._shape
        out, gate_up = weights.out(index), weights.gate_up(index)
        out = out._replace(parts=[_padded(part, 1, shape.head_size) for part in out.parts])
        gate_up = Projection(
            [_padded(part, 0, shape.intermediate) for part in gate_up.parts],
            None if gate_up.bias is None else _padded(gate_up.bias, 0, shape.intermediate),
        )
        projections = weights.qkv(index), out, gate_up, weights.down(index)
        matrices = [self._packer.pack_native(*projection) for projection in projections]
        self._owned += matrices
        norms = map(self._vector, weights.norms(index))
        return library.Layer(*(matrix.address for matrix in matrices), *norms)

    def _vector(self, values: Tensor) -> int:
        self._owned.append(copy := self._packer.floats(values).clone())
        return copy.data_ptr()

    def _new_cache(self, capacity: int) -> Tensor:
        # Left empty, so that slots take no memory until they are written.
        size = 2, self._shape.kv_heads, capacity, round_up(self._shape.head_size, 16)
        return torch.empty(size, dtype=torch.float32)

    def _grow_caches(self, filled: int) -> None:
        capacity = self.kv_cache.capacity()
        self._model.capacity = 0  # if this is interrupted, the next call takes it up again
        for index, old in enumerate(self._caches):
            new, kept = self._new_cache(capacity), min(filled, old.shape[2])
            new[:, :, :kept] = old[:, :, :kept]
            self._caches[index] = new
            self._layers[index].cache = new.data_ptr()
        self._model.capacity = capacity


def _padded(values: Tensor, axis: int, size: int) -> Tensor:
    """Pad each run of `size` entries along `axis` with zeros, up to whole vectors."""
    if size % 16 == 0:
        return values
    runs = values.movedim(axis, -1).unflatten(-1, (-1, size))
    return pad(runs, (0, -size % 16)).flatten(-2).movedim(-1, axis)
