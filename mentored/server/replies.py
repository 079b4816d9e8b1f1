"""Split a reply, as it grows, into its content, its reasoning and its tool calls."""

import json
import re
import uuid
from types import SimpleNamespace
from typing import Any

from transformers.cli.serving.utils import get_response_template
from transformers.utils.chat_parsing import ResponseParser

Delta = dict[str, Any]  # of a message, in OpenAI's form

_TEXT_FIELDS = {
    "content": "content",
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning_content"),
}
_MALFORMED = ValueError, KeyError, TypeError, RecursionError


class Reply:
    """All of its text is content."""

    calls = 0

    def feed(self, text: str, is_last: bool) -> list[Delta]:
        return [{"content": text}] if text else []

    def _call(self, function: dict[str, Any]) -> Delta:
        name, arguments = function["name"], function.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = {"index": self.calls, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
        self.calls += 1
        return {"tool_calls": [{**call, "function": {"name": str(name), "arguments": arguments}}]}


class ForcedCall(Reply):
    """Its text follows `call_schema`. One that was cut short is content."""

    _text = ""

    def feed(self, text: str, is_last: bool) -> list[Delta]:
        self._text += text
        if not is_last:
            return []
        try:
            return [self._call(json.loads(self._text))]
        except _MALFORMED:
            return super().feed(self._text, is_last)


class ReplyFormat:
    """How a model marks its replies: its tokenizer's response template, or its family's."""

    def __init__(self, tokenizer: Any, config: Any) -> None:
        # transformers 5.17 asks for the model, and later releases for its config.
        either: Any = SimpleNamespace(config=config, model_type=config.model_type)
        self.template = get_response_template(tokenizer, either)
        added = tokenizer.added_tokens_decoder.values()
        special = sorted((token.content for token in added if token.special), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        self.units = re.compile(f"{self.special.pattern}|.", re.DOTALL)

    @property
    def has_tool_calls(self) -> bool:
        return self.template is not None and "tool_calls" in self.template["fields"]


class ParsedReply(Reply):
    """It is fed text that keeps special tokens. From a malformed call on, all of it is content."""

    def __init__(
        self, form: ReplyFormat, prompt: str, tools: list[Any], most_calls: int, continues: bool
    ) -> None:
        assert form.template is not None
        self._form, self._most_calls = form, most_calls
        self._parser: ResponseParser | None = None
        self._unparsed = ""  # what has been fed since the parser last gave something back
        # By field, the spaces at its end so far. They are sent only if more text follows.
        self._spaces = dict.fromkeys(_TEXT_FIELDS.values(), "") if continues else {}
        try:
            self._parser = ResponseParser(form.template, prefix=prompt, tools=tools)
        except _MALFORMED:  # the prompt itself holds a malformed call
            return

    def feed(self, text: str, is_last: bool) -> list[Delta]:
        # One unit at a time, so that what a failure leaves does not depend on a round's length.
        deltas = [delta for unit in self._form.units.findall(text) for delta in self._parse(unit)]
        return merged(deltas + self._parse(None) if is_last else deltas)

    def _parse(self, unit: str | None) -> list[Delta]:
        """None is the end of the reply."""
        self._unparsed += unit or ""
        if self._parser is not None:
            try:
                events = self._parser.finalize()[1] if unit is None else self._parser.feed(unit)
                return [delta for event in events for delta in self._deltas(event)]
            except _MALFORMED:
                self._parser = None
        return self._text("content", self._unparsed)

    def _deltas(self, event: dict[str, Any]) -> list[Delta]:
        field = event["field"]
        if event["type"] == "region_chunk" and field in _TEXT_FIELDS:
            return self._text(_TEXT_FIELDS[field], event["text"])
        if event["type"] != "region_close":
            return []
        calls = []
        if field == "tool_calls":
            if not self._most_calls:
                raise ValueError("no tool was offered")
            calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
        room = self._most_calls - self.calls
        deltas = [self._call(call["function"]) for call in calls[:room]]
        if field != "content":  # which is closed by the mark that opens another field
            self._unparsed = ""
        return deltas

    def _text(self, field: str, text: str) -> list[Delta]:
        """Without the spaces around a field, as transformers gives a whole reply."""
        self._unparsed, text = "", self._form.special.sub("", text)
        text = self._spaces[field] + text if field in self._spaces else text.lstrip()
        if not text:
            return []
        shown = text.rstrip()
        self._spaces[field] = text[len(shown) :]
        return [{field: shown}] if shown else []


def merged(deltas: list[Delta]) -> list[Delta]:
    """Neighbours of one field, joined."""
    joined: list[Delta] = []
    for delta in deltas:
        ((field, value),) = delta.items()
        if joined and field in joined[-1]:
            joined[-1] = {field: joined[-1][field] + value}
        else:
            joined.append(delta)
    return joined
