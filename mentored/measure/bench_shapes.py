"""Models of real shapes with random weights, which need no download."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

# Layers, hidden size, intermediate size, heads, KV heads, vocabulary: of Llama 3.1 and 3.2.
_SHAPES = {
    "8b": (32, 4096, 14336, 32, 8, 128_256),
    "3b": (28, 3072, 8192, 24, 8, 128_256),
    "1b": (16, 2048, 8192, 32, 8, 128_256),
    "small": (4, 256, 768, 4, 2, 4096),
    "tiny": (1, 64, 192, 2, 1, 4096),
}
DRAFTS = {"8b": "1b", "3b": "1b", "small": "tiny"}  # by target
CONTEXT = 8192


def random_model(size: str, device: torch.device, dtype: torch.dtype) -> Any:
    """It has no EOS, so every text is as long as was asked."""
    layers, hidden, intermediate, heads, kv_heads, vocabulary = _SHAPES[size]
    sizes: dict[str, Any] = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": size != "8b",
        "bos_token_id": None,
        "eos_token_id": None,
    }
    with device:
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=dtype).eval()


def weights_read(model: Any) -> int:
    """In one pass, which reads the head but only a row of the embedding."""
    layers = sum(weight.numel() for weight in model.model.layers.parameters())
    return int(layers + model.lm_head.weight.numel())
