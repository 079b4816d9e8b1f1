"""Write a tiny model as a GGUF file, in the conventions of llama.cpp's converter."""

import json

import gguf
import numpy as np


def write_gguf(model, path, block_type="F32", metadata=None, **options):
    """Matrices are in `block_type`. `metadata` adds keys, or replaces them."""
    config, block_type = model.config, gguf.GGMLQuantizationType[block_type]
    name = {"gemma3_text": "gemma3", "mistral": "llama"}.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, name, **options)
    for key, value in (
        {f"{name}.{k}": v for k, v in _about(config).items()} | (metadata or {})
    ).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config.num_hidden_layers)
    for key, weight in model.named_parameters():
        values = weight.detach().float().numpy()
        if name.startswith("gemma") and key.endswith("norm.weight"):
            values = values + 1
        if name == "llama" and ("q_proj" in key or "k_proj" in key):
            halves = values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        kind = block_type if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = np.ascontiguousarray(gguf.quantize(values, kind))
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), data, raw_dtype=kind)
    if config.rope_parameters.get("rope_type") == "llama3":
        exponents = np.arange(0, config.head_dim, 2) / config.head_dim
        plain = config.rope_parameters["rope_theta"] ** -exponents
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def described(tokenizer, splitting):
    """The metadata of a byte-level tokenizer."""
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    added, kind = tokenizer.added_tokens_decoder, gguf.TokenType
    return {
        "tokenizer.chat_template": tokenizer.chat_template,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": splitting,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [
            int(kind.CONTROL if index in added else kind.NORMAL) for index in range(len(tokens))
        ],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
    }


def _about(config):
    rotary = config.rope_parameters.get("full_attention", config.rope_parameters)
    about = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.key_length": getattr(config, "head_dim", None),
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "attn_logit_softcapping": getattr(config, "attn_logit_softcapping", None),
        "final_logit_softcapping": getattr(config, "final_logit_softcapping", None),
        "rope.freq_base": float(rotary["rope_theta"]),
    }
    if "partial_rotary_factor" in rotary:
        head_size = config.hidden_size // config.num_attention_heads
        about["rope.dimension_count"] = int(rotary["partial_rotary_factor"] * head_size)
    if rotary["rope_type"] in ("linear", "yarn"):
        about["rope.scaling.type"] = rotary["rope_type"]
        about["rope.scaling.factor"] = rotary["factor"]
        about["rope.scaling.original_context_length"] = rotary.get(
            "original_max_position_embeddings"
        )
    return about
