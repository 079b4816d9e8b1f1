"""A model's weights, fused as the tuned runners use them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mentored.gpu_impl.models.families import (
    EMBEDDING,
    HEAD,
    architecture_of,
    expected_shapes,
)
from mentored.spec.errors import MentoredError


class Projection(NamedTuple):
    parts: list[Tensor]  # of the weight, left apart because joining them is slow
    bias: Tensor | None


def _rotary(config: Any, head_size: int) -> tuple[Tensor, float]:
    """The rotation's frequencies, and its scale."""
    kind, base = config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]
    if kind == "default":
        return 1 / base ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size), 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies.float(), float(scale)


class ModelWeights:
    """Reads each tensor only when it is asked for, so that loading holds few at once."""

    def __init__(self, config: Any, tensors: Mapping[str, Tensor]) -> None:
        self._tensors, self._shapes = tensors, expected_shapes(config)
        self.shape = architecture_of(config)
        self.context: int = config.max_position_embeddings
        self.tied = HEAD not in tensors
        self.frequencies, self.rotary_scale = _rotary(config, self.shape.head_size)

    def embedding(self) -> Tensor:
        return self._read(EMBEDDING)

    def head(self) -> Tensor:
        return self._read(EMBEDDING if self.tied else HEAD)

    def final_norm(self) -> Tensor:
        return self._read("model.norm.weight")

    def norms(self, layer: int) -> list[Tensor]:
        """Before attention and before the MLP; then of queries and keys, if the model has them."""
        parts = "input_layernorm post_attention_layernorm self_attn.q_norm self_attn.k_norm"
        names = (f"model.layers.{layer}.{part}.weight" for part in parts.split())
        return [self._read(name) for name in names if name in self._shapes]

    def qkv(self, layer: int) -> Projection:
        return self._fused(layer, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")

    def out(self, layer: int) -> Projection:
        return self._fused(layer, "self_attn.o_proj")

    def gate_up(self, layer: int) -> Projection:
        return self._fused(layer, "mlp.gate_proj", "mlp.up_proj")

    def down(self, layer: int) -> Projection:
        return self._fused(layer, "mlp.down_proj")

    def _fused(self, layer: int, *parts: str) -> Projection:
        names = [f"model.layers.{layer}.{part}" for part in parts]
        weights = [self._read(f"{name}.weight") for name in names]
        if f"{names[0]}.bias" not in self._shapes:
            return Projection(weights, None)
        return Projection(weights, torch.cat([self._read(f"{name}.bias") for name in names]))

    def _read(self, name: str) -> Tensor:
        tensor = self._tensors[name].detach()
        # The C kernels trust these sizes.
        if tensor.shape != self._shapes[name] or not tensor.is_floating_point():
            raise MentoredError(
                f"the weight {name} is {list(tensor.shape)} of {tensor.dtype}, but the model's"
                f" configuration calls for {list(self._shapes[name])} of floats"
            )
        return tensor
