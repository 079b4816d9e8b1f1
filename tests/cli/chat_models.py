"""A tiny pair with a chat template, saved as the folders `target` and `draft`."""

from tests.gpu_impl.toy_tokenizers import toy_tokenizer
from tests.gpu_impl.toys import saved, tiny

TOKENIZER = toy_tokenizer("byte-level", "thinking")


def save_model(folder, seed, context=512):
    model = tiny(vocabulary=len(TOKENIZER), seed=seed, context=context)
    model.generation_config.max_new_tokens = 6
    saved(model, folder, TOKENIZER)
    return model


def save_pair(folder, context=512):
    """Returns the target."""
    save_model(folder / "draft", 2, context)
    return save_model(folder / "target", 1, context)
