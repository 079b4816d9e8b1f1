"""Which models the tuned runners fully support, and those models' weights, fused."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mentored._spec.errors import MentoredError

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_FIXED_ROTARY = ("default", "linear", "llama3", "yarn")  # the others change with the length
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Projection(NamedTuple):
    parts: list[Tensor]  # of the weight, left apart because joining them is slow
    bias: Tensor | None


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    windows: tuple[int, ...]  # one per layer; 0 for none


def is_supported(config: Any, names: set[str]) -> bool:
    """Whether the configuration, and exactly these weights, are what the tuned runners compute."""
    if config.model_type not in ARCHITECTURES:
        return False
    rotary, shape = config.rope_parameters, shape_of(config)
    kinds = set(getattr(config, "layer_types", None) or ())
    extra = {name for name in names if name.endswith("rotary_emb.inv_freq")}
    return (
        config.hidden_act == "silu"
        and getattr(config, "quantization_config", None) is None
        and getattr(config, "is_causal", True)
        and rotary.get("rope_type") in _FIXED_ROTARY
        and rotary.get("partial_rotary_factor", 1) == 1
        and kinds <= {"full_attention", "sliding_attention"}
        and shape.head_size % 2 == 0
        and shape.heads % shape.kv_heads == 0
        and len(shape.windows) > 0
        and (_HEAD in names or config.tie_word_embeddings)
        and names - extra - {_HEAD} == _expected_shapes(config).keys() - {_HEAD}
    )


def shape_of(config: Any) -> Shape:
    layers, window = config.num_hidden_layers, getattr(config, "sliding_window", None) or 0
    if config.model_type.startswith("qwen"):
        windows = [window * (kind == "sliding_attention") for kind in config.layer_types[:layers]]
    else:
        windows = [window * (config.model_type == "mistral")] * layers
    return Shape(
        config.vocab_size,
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        config.rms_norm_eps,
        tuple(windows),
    )


def _expected_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    shape, family = shape_of(config), config.model_type
    hidden, queries = shape.hidden, shape.heads * shape.head_size
    keys = shape.kv_heads * shape.head_size
    out_bias = family in ("llama", "qwen3") and config.attention_bias
    in_bias, mlp_bias = out_bias or family == "qwen2", family == "llama" and config.mlp_bias
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    for name, outputs, inputs, has_bias in (
        ("self_attn.q_proj", queries, hidden, in_bias),
        ("self_attn.k_proj", keys, hidden, in_bias),
        ("self_attn.v_proj", keys, hidden, in_bias),
        ("self_attn.o_proj", hidden, queries, out_bias),
        ("mlp.gate_proj", shape.intermediate, hidden, mlp_bias),
        ("mlp.up_proj", shape.intermediate, hidden, mlp_bias),
        ("mlp.down_proj", hidden, shape.intermediate, mlp_bias),
    ):
        layer[f"{name}.weight"] = outputs, inputs
        if has_bias:
            layer[f"{name}.bias"] = (outputs,)
    if family == "qwen3":
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (shape.head_size,)
    return {
        _EMBEDDING: (shape.vocabulary, hidden),
        _HEAD: (shape.vocabulary, hidden),
        "model.norm.weight": (hidden,),
        **{
            f"model.layers.{index}.{name}": size
            for index in range(len(shape.windows))
            for name, size in layer.items()
        },
    }


def _rotary(config: Any, head_size: int) -> tuple[Tensor, float]:
    """The rotation's frequencies, and its scale."""
    kind, base = config.rope_parameters["rope_type"], config.rope_parameters["rope_theta"]
    if kind == "default":
        return 1 / base ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size), 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    return frequencies.float(), float(scale)


class LlamaWeights:
    """Reads each tensor only when it is asked for, so that loading holds few at once."""

    def __init__(self, config: Any, tensors: Mapping[str, Tensor]) -> None:
        self._tensors, self._shapes = tensors, _expected_shapes(config)
        self.shape = shape_of(config)
        self.context: int = config.max_position_embeddings
        self.tied = _HEAD not in tensors
        self.frequencies, self.rotary_scale = _rotary(config, self.shape.head_size)

    def embedding(self) -> Tensor:
        return self._read(_EMBEDDING)

    def head(self) -> Tensor:
        return self._read(_EMBEDDING if self.tied else _HEAD)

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
