"""The transformers config that a GGUF file's metadata describes."""

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig

from mentored.gpu_impl.loading.gguf.file import GGUFFile
from mentored.gpu_impl.models.quantised import as_floats
from mentored.spec.errors import MentoredError, shown

MODEL_TYPES = {
    "llama": "llama",  # Mistral's files say this too
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "phi3": "phi3",
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
}
# What each frequency is divided by: in Llama 3, and in Phi's short and long contexts.
ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_DEFAULT_BASE = 10_000.0
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}
_YARN = {
    "original_max_position_embeddings": "original_context_length",
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}


class _Stated(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise MentoredError(f"its metadata lacks {key}")


def config_of(file: GGUFFile) -> Any:
    architecture = file.metadata.get("general.architecture")
    if file.metadata.get("general.type", "model") != "model":
        raise MentoredError(f"it holds an {shown(file.metadata['general.type'])}, and not a model")
    prefix = f"{architecture}."
    stated = _Stated({key.removeprefix(prefix): value for key, value in file.metadata.items()})
    if architecture not in MODEL_TYPES or stated.get("expert_count"):
        experts = " with experts" if architecture in MODEL_TYPES else ""
        raise MentoredError(
            f"its architecture is {shown(architecture)}{experts}, and GGUF files are read only for"
            f" dense {', '.join(MODEL_TYPES)}. Use the model's safetensors"
        )
    if "token_embd.weight" not in file.tensors:
        raise MentoredError("it lacks the weight token_embd.weight")
    hidden, heads = stated["embedding_length"], stated["attention.head_count"]
    head_size = stated.get("attention.key_length", hidden // heads)
    settings = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "max_position_embeddings": stated["context_length"],
        "hidden_size": hidden,
        "intermediate_size": stated["feed_forward_length"],
        "num_hidden_layers": stated["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": stated.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": stated["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rotary(file, stated, head_size),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        "is_causal": stated.get("attention.causal", True),
        "bos_token_id": stated.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": stated.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }
    if architecture == "phi3":
        settings["sliding_window"] = stated.get("attention.sliding_window") or None
        settings["original_max_position_embeddings"] = _original_context(stated)
    if architecture in _GEMMA_27B_LAYERS:
        settings |= _gemma(architecture, stated, settings)
    return AutoConfig.for_model(MODEL_TYPES[architecture], **settings)


def _rotary(file: GGUFFile, stated: _Stated, head_size: int) -> dict[str, Any]:
    rotary = {"rope_type": "default", "rope_theta": stated.get("rope.freq_base", _DEFAULT_BASE)}
    if (turned := stated.get("rope.dimension_count", head_size)) != head_size:
        rotary["partial_rotary_factor"] = turned / head_size
    scaling = stated.get("rope.scaling.type", "none")
    divisors = [file.tensors[name] for name in ROTARY_TENSORS if name in file.tensors]
    if divisors:
        return rotary | {
            "rope_type": "longrope",
            "short_factor": as_floats(divisors[0].read()).tolist(),
            "long_factor": as_floats(divisors[-1].read()).tolist(),
            "factor": stated["context_length"] / _original_context(stated),
            "attention_factor": stated.get("rope.scaling.attn_factor", 1.0),
            "original_max_position_embeddings": _original_context(stated),
        }
    if scaling == "none":
        return rotary
    if scaling not in ("linear", "yarn"):
        raise MentoredError(f"its rotary scaling is {shown(scaling)}, which is not supported")
    rotary |= {"rope_type": scaling, "factor": stated["rope.scaling.factor"]}
    if scaling == "yarn":
        keys = {name: f"rope.scaling.{key}" for name, key in _YARN.items()}
        rotary |= {name: stated[key] for name, key in keys.items() if key in stated}
    return rotary


def _original_context(stated: _Stated) -> int:
    return int(stated.get("rope.scaling.original_context_length", stated["context_length"]))


def _gemma(architecture: str, stated: _Stated, common: Mapping[str, Any]) -> dict[str, Any]:
    """What Gemma 2 and 3 add. Their files leave out what llama.cpp knows by heart."""
    layers, window = stated["block_count"], stated.get("attention.sliding_window")
    slides = stated.get("attention.sliding_window_pattern", 2 if architecture == "gemma2" else 6)
    if isinstance(slides, int):  # one layer in so many has no window
        slides = [(layer + 1) % slides for layer in range(layers)]
    is_27b = layers == _GEMMA_27B_LAYERS[architecture]
    width = common["hidden_size"] // common["num_attention_heads"]
    settings = {
        "sliding_window": window or stated["context_length"],
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in slides],
        "query_pre_attn_scalar": width if is_27b else common["head_dim"],
        "attn_logit_softcapping": stated.get("attn_logit_softcapping"),
        "final_logit_softcapping": stated.get("final_logit_softcapping"),
    }
    if architecture == "gemma3":
        base = stated.get("rope.freq_base_swa", _DEFAULT_BASE)
        settings["rope_parameters"] = {
            "full_attention": common["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": base},
        }
    return settings
