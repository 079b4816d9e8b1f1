"""Which models the tuned runners fully support."""

from typing import Any

from mentored.gpu_impl.models.architecture import Architecture

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_FIXED_ROTARY = ("default", "linear", "llama3", "yarn")  # the others change with the length
EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


def is_supported(config: Any, names: set[str]) -> bool:
    """Whether the configuration, and exactly these weights, are what the tuned runners compute."""
    if config.model_type not in ARCHITECTURES:
        return False
    rotary, shape = config.rope_parameters, architecture_of(config)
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
        and (HEAD in names or config.tie_word_embeddings)
        and names - extra - {HEAD} == expected_shapes(config).keys() - {HEAD}
    )


def architecture_of(config: Any) -> Architecture:
    layers, window = config.num_hidden_layers, getattr(config, "sliding_window", None) or 0
    if config.model_type.startswith("qwen"):
        windows = [window * (kind == "sliding_attention") for kind in config.layer_types[:layers]]
    else:
        windows = [window * (config.model_type == "mistral")] * layers
    return Architecture(
        config.vocab_size,
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        config.rms_norm_eps,
        tuple(windows),
    )


def expected_shapes(config: Any) -> dict[str, tuple[int, ...]]:
    shape, family = architecture_of(config), config.model_type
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
        EMBEDDING: (shape.vocabulary, hidden),
        HEAD: (shape.vocabulary, hidden),
        "model.norm.weight": (hidden,),
        **{
            f"model.layers.{index}.{name}": size
            for index in range(len(shape.windows))
            for name, size in layer.items()
        },
    }
