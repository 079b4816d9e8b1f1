"""Where a generation ends, and how much of its text is safe to show."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from mentored.gpu_impl.request.results import FinishReason

_INCOMPLETE = "\ufffd"  # what half a character decodes to


class StopChecker:
    """Takes new tokens one at a time, so that a block can end at any of them."""

    def __init__(
        self,
        most_tokens: int,
        eos_ids: frozenset[int],
        stop_strings: Sequence[str],
        tokenizer: Any,
        criterion: Callable[[list[int]], bool] | None = None,
    ) -> None:
        self._most_tokens, self._eos_ids, self._criterion = most_tokens, eos_ids, criterion
        self._stops, self._tokenizer = stop_strings, tokenizer
        self._ids: list[int] = []
        # A token's text can depend on the one before it, so each piece is decoded after the last.
        self._last_piece = self._decoded = 0
        self._text = ""
        self.reason: FinishReason | None = None if most_tokens else "length"

    def fork(self) -> "StopChecker":
        twin = copy.copy(self)
        twin._ids = list(self._ids)
        return twin

    def push(self, token: int) -> None:
        self._ids.append(token)
        if token in self._eos_ids or (self._criterion and self._criterion(self._ids)):
            self.reason = "stop"
        elif len(self._ids) >= self._most_tokens:
            self.reason = "length"
        if self._tokenizer is not None:
            self._extend_text()

    @property
    def text(self) -> str:
        """What is final: no half character, and nothing that may yet become a stop string."""
        if self.reason is not None:
            return self._text
        held = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop), len(self._text) + 1))
            if self._text.endswith(stop[:size])
        )
        return self._text[: len(self._text) - max(held, default=0)]

    def _extend_text(self) -> None:
        known = self._decode(self._ids[self._last_piece : self._decoded])
        piece = self._decode(self._ids[self._last_piece :])[len(known) :]
        text = self._text + (piece if self.reason else piece.rstrip(_INCOMPLETE))
        found = (text.find(stop, max(0, len(self._text) - len(stop))) for stop in self._stops)
        first = min((place for place in found if place >= 0), default=None)
        if first is not None:
            self._text, self.reason = text[:first], "stop"
        elif self.reason or (piece and not piece.endswith(_INCOMPLETE)):
            self._text, self._last_piece, self._decoded = text, self._decoded, len(self._ids)

    def _decode(self, ids: list[int]) -> str:
        return str(
            self._tokenizer.decode(
                ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )
