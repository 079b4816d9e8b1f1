"""Check that two models' token ids mean the same, and turn prompts into ids."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from jinja2 import TemplateError

from mentored.spec.errors import MentoredError, shown
from mentored.spec.numbers import whole_number


def require_same_vocabulary(target: Any, draft: Any) -> None:
    """Refuse tokenizers that really differ. Special tokens and padding may."""
    if target is None or draft is None:
        return
    added = {*target.added_tokens_decoder, *draft.added_tokens_decoder}
    by_draft = {index: token for token, index in draft.get_vocab().items()}
    shared = sorted((i, token) for token, i in target.get_vocab().items() if i in by_draft)
    differing = [(index, token) for index, token in shared if by_draft[index] != token]
    if len(differing) <= len(shared) / 2:
        differing = [(index, token) for index, token in differing if index not in added]
    if differing:
        index, token = differing[len(differing) // 2]
        raise MentoredError(
            f"the target and the draft have different tokenizers: {len(differing):,} ids differ,"
            f" such as {index}, which is {shown(token)} to the target and {shown(by_draft[index])}"
            " to the draft. Use a draft from the target's family, or lookup"
        )


def encode(prompt: Any, tokenizer: Any, raw: bool, vocabulary: int) -> list[int]:
    """The ids of text, of chat messages, or as given."""
    if hasattr(prompt, "tolist"):  # a tensor or an array, perhaps a batch of one
        prompt = (prompt[0] if prompt.ndim == 2 and len(prompt) == 1 else prompt).tolist()
    if not isinstance(prompt, str | list | tuple):
        raise MentoredError(f"a prompt is text, chat messages or token ids, not {shown(prompt)}")
    if len(prompt) == 0:
        raise MentoredError("the prompt is empty")
    if isinstance(prompt, str) or not isinstance(prompt[0], Integral):
        prompt = _tokenized(prompt, tokenizer, raw)
        if not prompt:
            raise MentoredError("the prompt has no tokens")
    return [whole_number(token, "a prompt's token id", 0, vocabulary - 1) for token in prompt]


def _tokenized(prompt: Any, tokenizer: Any, raw: bool) -> list[int]:
    is_text = isinstance(prompt, str)
    messages = [{"role": "user", "content": prompt}] if is_text else list(prompt)
    for message in messages:
        if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
            raise MentoredError(f"a chat message needs a role and content, not {shown(message)}")
        if not isinstance(message.get("content"), str) and "tool_calls" not in message:
            raise MentoredError(f"a chat message's content must be text: {shown(message)}")
    if tokenizer is None:
        raise MentoredError("the target came with no tokenizer: pass tokenizer=, or token ids")
    templated = bool(tokenizer.chat_template) and not raw
    if not (templated or is_text):
        reason = "raw skips it" if raw else "the target has none"
        raise MentoredError(f"chat messages need a chat template, and {reason}: pass text")
    try:
        if templated:
            prompt = tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        prompt.encode()
    except UnicodeEncodeError:
        raise MentoredError("the prompt is not valid Unicode text") from None
    except (TemplateError, TypeError) as error:
        raise MentoredError(f"the chat template refused the messages: {error}") from error
    return list(tokenizer(prompt, add_special_tokens=not templated, verbose=False)["input_ids"])
