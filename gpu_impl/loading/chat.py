"""A conversation, checked, and rendered by the model's own chat template."""

import inspect
import warnings
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from mentored.spec.errors import MentoredError, shown

Message = dict[str, Any]

_BOOKMARK = "\ue000bookmark\ue000"  # private-use characters, which templates leave alone


class Chat:
    def __init__(
        self, prompt: Any, tokenizer: Any, tools: Any, arguments: Any, continue_final_message: Any
    ) -> None:
        if not isinstance(continue_final_message, bool | None):
            raise MentoredError(
                f"continue_final_message must be True or False, not {shown(continue_final_message)}"
            )
        self._messages = checked_messages(prompt)
        self._tokenizer = tokenizer
        self._tools = _checked_tools(tools)
        self._arguments = _checked_arguments(arguments, tokenizer)
        self._is_prefilled = bool(continue_final_message)
        self._ending = {
            "continue_final_message": self._is_prefilled,
            "add_generation_prompt": not self._is_prefilled,
        }

    def text(self) -> str:
        text = self._render(self._messages, **self._ending)
        if self._tools and text == self._text_without_tools():
            raise MentoredError("the target's chat template ignores tools: it was not made for any")
        template = self._tokenizer.get_chat_template(tools=self._tools)
        for name in self._arguments:
            if name not in template:
                warnings.warn(f"the chat template does not use {shown(name)}", stacklevel=2)
        return text

    def ids(self) -> list[int]:
        options = {"tokenize": True, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
        return list(self._apply(self._messages, **self._ending, **options))

    def open_turn(self) -> str:
        """The generation prompt, and the message that is to be continued."""
        count = len(self._messages) - 1 if self._is_prefilled else len(self._messages)
        closed, opened = self._messages[:count], self._messages[count:]
        if not closed:
            return str(opened[0].get("content") or "")
        # A template may rewrite earlier turns once another follows, so compare only the ends.
        closed[-1] = {**closed[-1], "content": (closed[-1].get("content") or "") + _BOOKMARK}
        before = self._render(closed).rpartition(_BOOKMARK)[2]
        after = self._render(closed + opened, **self._ending).rpartition(_BOOKMARK)[2]
        if not after.startswith(before):  # some templates close a finished chat with EOS
            before = before.removesuffix(self._tokenizer.eos_token or "")
        return after.removeprefix(commonprefix([before, after]))  # noqa: RUF071

    def _text_without_tools(self) -> str | None:
        try:
            return self._render(self._messages, tools=None, **self._ending)
        except MentoredError:
            return None

    def _render(self, messages: list[Message], **options: Any) -> str:
        return str(self._apply(messages, tokenize=False, **options))

    def _apply(self, messages: list[Message], **options: Any) -> Any:
        options = {**self._arguments, "tools": self._tools, **options}
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template is a program, and can raise anything
            cause = str(error).partition("\n")[0][:300]
            raise MentoredError(f"the chat template refused the messages: {cause}") from error


def checked_messages(prompt: Any) -> list[Message]:
    """Copies of the messages, each with its content as one text. A text is a user's message."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [_checked_message(message) for message in prompt]


def _checked_message(message: Any) -> Message:
    if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
        raise MentoredError(f"a chat message needs a role and content, not {shown(message)}")
    content = message.get("content")
    if isinstance(content, list | tuple):
        return {**message, "content": "".join(map(_part_text, content))}
    if not isinstance(content, str) and not (content is None and "tool_calls" in message):
        raise MentoredError(f"a chat message's content must be text: {shown(message)}")
    return dict(message)


def _part_text(part: Any) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if not isinstance(text, str):
        raise MentoredError(f"a chat message's content must be text, not {shown(part)}")
    return text


def _checked_tools(tools: Any) -> list[Any] | None:
    if tools is None:
        return None
    is_list = isinstance(tools, list | tuple)
    if not (is_list and all(isinstance(tool, dict) or callable(tool) for tool in tools)):
        raise MentoredError(f"tools must be a list of JSON schemas or functions: {shown(tools)}")
    return list(tools) or None


def _checked_arguments(arguments: Any, tokenizer: Any) -> dict[str, Any]:
    if arguments is None:
        return {}
    if not (isinstance(arguments, Mapping) and all(isinstance(name, str) for name in arguments)):
        raise MentoredError(f"chat_template_kwargs must map names to values: {shown(arguments)}")
    # These would reach transformers, not the template: `chat_template` would replace it.
    reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    for name in arguments:
        if name in reserved | {"self", "messages", "conversations"}:
            raise MentoredError(f"chat_template_kwargs cannot set {name}: it is not the template's")
    return dict(arguments)
