"""The Llama family in torch, on any device. On a GPU its shapes are static."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mentored.gpu_impl.backends.graphs import Execution, Graphed
from mentored.gpu_impl.models.kv_cache import SlotRow, SlotRunner, bucket
from mentored.gpu_impl.models.linear import Linear, Packer
from mentored.gpu_impl.models.runner import ModelInfo, Scores, Wanted, upload, wanted_places
from mentored.gpu_impl.models.weights import ModelWeights

_UNSEEN = 2**31 - 1  # the position of a slot that is not in the row
_LAYER_SECONDS = {"cpu": 3e-4, "cuda": 6e-5, "mps": 4e-4}


class _Layer(NamedTuple):
    qkv: Linear
    out: Linear
    gate_up: Linear
    down: Linear
    norms: list[Tensor]


class TorchRunner(SlotRunner):
    """Every row attends to the whole pool through a mask, so no key or value is ever gathered."""

    def __init__(
        self,
        weights: ModelWeights,
        packer: Packer,
        progress: Callable[[], object],
        execution: Execution,
    ) -> None:
        super().__init__()
        self._shape = shape = weights.shape
        device, self._dtype, self._static = packer.device, packer.arithmetic, execution.static
        embedding = weights.embedding()
        self._embedding = embedding.clone() if device.type == "cpu" else packer.floats(embedding)
        self._head = packer([self._embedding if weights.tied else weights.head()])
        self._layers = []
        for index in range(len(shape.windows)):
            parts = weights.qkv, weights.out, weights.gate_up, weights.down
            qkv, out, gate_up, down = (packer(*part(index)) for part in parts)
            norms = [packer.floats(norm) for norm in weights.norms(index)]
            self._layers.append(_Layer(qkv, out, gate_up, down, norms))
            progress()
        self._norm = packer.floats(weights.final_norm())
        self._frequencies = weights.frequencies.to(device)
        self._rotary_scale = weights.rotary_scale
        size = 2, shape.kv_heads, 0, shape.head_size
        self._caches = [torch.zeros(size, dtype=self._dtype, device=device) for _ in shape.windows]
        self._graphed = Graphed(self._forward, execution)
        cost = packer.cost(_LAYER_SECONDS.get(device.type, 4e-4) * len(self._layers))
        self.info = ModelInfo(
            shape.vocabulary,
            weights.context,
            shape.hidden,
            device,
            cost,
            packer.describe(),
            cache_bytes=len(self._caches)
            * 2
            * shape.kv_heads
            * shape.head_size
            * self._dtype.itemsize,
        )

    def extend(
        self,
        rows: Sequence[SlotRow],
        tokens: Tensor,
        counts: Sequence[int],
        wanted: Wanted = "all",
        hidden: bool = False,
    ) -> Scores:
        where = self.kv_cache.grow(rows, counts)
        if self.kv_cache.used > self._caches[-1].shape[2]:
            self._grow_caches()
        width = tokens.shape[1]
        span = bucket(self.kv_cache.used) if self._static else self.kv_cache.used
        held = np.full((len(rows), span), _UNSEEN, np.int32)
        for index, row in enumerate(rows):
            held[index, row.slots] = np.arange(row.length)
        positions, written = where.positions(width), where.written(width)
        places = wanted_places(counts, width, wanted)
        inputs = (upload(values, self.info.device) for values in (positions, written, held, places))
        # Prompts come in every length, and are read too seldom to deserve graphs.
        forward = self._forward if wanted == "none" else self._graphed
        logits, states = forward(tokens, *inputs)
        return Scores(logits, states if hidden else None)

    def _forward(
        self, tokens: Tensor, positions: Tensor, written: Tensor, held: Tensor, places: Tensor
    ) -> tuple[Tensor, ...]:
        shape, span = self._shape, held.shape[1]
        group = shape.heads // shape.kv_heads
        age = (positions[:, :, None] - held[:, None, :]).flatten(0, 1)
        masks = {window: self._mask(age, window, group) for window in sorted(set(shape.windows))}
        angles = positions.flatten()[:, None, None].float() * self._frequencies
        cos, sin = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale
        cos, sin = (torch.cat(pair, -1).to(self._dtype) for pair in ((cos, cos), (-sin, sin)))
        x = self._embedding[tokens.flatten()].to(self._dtype)
        for layer, cache, window in zip(self._layers, self._caches, shape.windows, strict=True):
            heads = layer.qkv(self._normed(x, layer.norms[0])).unflatten(-1, (-1, shape.head_size))
            turned, values = heads[:, : -shape.kv_heads], heads[:, -shape.kv_heads :]
            if len(layer.norms) > 2:
                parts = zip(turned.split(shape.heads, 1), layer.norms[2:], strict=True)
                turned = torch.cat([self._normed(part, norm) for part, norm in parts], 1)
            turned = turned * cos + turned.roll(shape.head_size // 2, -1) * sin
            queries, keys = turned.split(shape.heads, 1)
            # A NaN in the pool would pass through the mask into every other row, so it is
            # sent down its own token's residual stream instead.
            entries = torch.stack((keys, values)).transpose(1, 2)
            cache.index_copy_(2, written.flatten(), entries.nan_to_num(0.0, 0.0, 0.0))
            poison = (entries * 0).sum((0, 1, 3))[:, None]
            # Heads that share keys are laid end to end, as if they were further tokens.
            queries = queries.transpose(0, 1).reshape(1, shape.kv_heads, -1, shape.head_size)
            attended = functional.scaled_dot_product_attention(
                queries, cache[:1, :, :span], cache[1:, :, :span], masks[window]
            )
            attended = attended.reshape(shape.heads, -1, shape.head_size).transpose(0, 1)
            x = x + layer.out(attended.flatten(1)) + poison
            gate, up = layer.gate_up(self._normed(x, layer.norms[1])).chunk(2, -1)
            x = x + layer.down(functional.silu(gate) * up)
        x = x.unflatten(0, tokens.shape).take_along_dim(places[..., None], 1)
        if places.shape[1] == 0:
            return x.new_zeros(len(x), 0, shape.vocabulary).float(), x.float()
        states = self._normed(x, self._norm)
        return self._head(states).float(), states.float()

    def _mask(self, age: Tensor, window: int, group: int) -> Tensor:
        visible = (age >= 0) & (age < window) if window else age >= 0
        return torch.where(visible, 0.0, -torch.inf).to(self._dtype).repeat(group, 1)

    def _normed(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, self._shape.epsilon)

    def _grow_caches(self) -> None:
        self._graphed.forget()  # its graphs hold the old addresses
        capacity = self.kv_cache.capacity()
        for index, old in enumerate(self._caches):
            self._caches[index] = functional.pad(old, (0, 0, 0, capacity - old.shape[2]))
