"""The text model inside a checkpoint that also sees or hears."""

import copy
import re
from dataclasses import replace
from typing import Any

from mentored.gpu_impl.loading.checkpoint import Checkpoint

# Given only text, these do just what their text model does. Others change its mask or positions.
_PLAIN_WRAPPERS = ("gemma3", "idefics3", "llava", "mistral3", "smolvlm")
_TEXT_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_OTHER_SENSES = re.compile(r"vision|visual|audio|projector|connector")


def text_config(config: Any) -> Any:
    """Of the model that text alone passes through: the inner one, where that is all."""
    if config.model_type not in _PLAIN_WRAPPERS:
        return config
    text = copy.copy(config.get_text_config(decoder=True))
    text.architectures = None
    text.tie_word_embeddings |= getattr(config, "tie_word_embeddings", False)
    if hasattr(config, "quantization_config"):
        text.quantization_config = config.quantization_config
    return text


def text_checkpoint(config: Any, checkpoint: Checkpoint) -> Checkpoint:
    """The weights of the model that `text_config` describes."""
    if config.model_type not in _PLAIN_WRAPPERS:
        return checkpoint
    readers = {text_name(name): read for name, read in checkpoint.readers.items() if is_text(name)}
    return replace(checkpoint, readers=readers)


def text_name(name: str) -> str:
    """What a weight would be called if the text model stood alone."""
    return _TEXT_PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")


def is_text(name: str) -> bool:
    return _OTHER_SENSES.search(name) is None
