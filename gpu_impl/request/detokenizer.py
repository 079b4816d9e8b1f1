"""Turn tokens into text, one at a time."""

import copy
from collections.abc import Sequence
from typing import Any

_INCOMPLETE = "\ufffd"  # what half a character decodes to
_LOOK_BACK = 64  # the most tokens of a prompt that are searched for a whole character


class Detokenizer:
    """`text` is what the pushed tokens add to the text of `prompt_ids`. It only ever grows.

    A token's text can depend on those before it, so each piece is decoded after the last one.
    """

    def __init__(
        self, tokenizer: Any, prompt_ids: Sequence[int] = (), skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer, self._skip_special_tokens = tokenizer, skip_special_tokens
        self._before = self._end_of(prompt_ids)
        self._pending: tuple[int, ...] = ()  # tokens that do not yet end in a whole character
        self._settled = ""
        self.text = ""

    def fork(self) -> "Detokenizer":
        return copy.copy(self)  # all of its state is immutable

    def push(self, token: int) -> str:
        """The text that the token adds, which never ends in half a character."""
        self._pending += (token,)
        piece = self._pending_text()
        added = self._extend(piece.rstrip(_INCOMPLETE))
        if piece and not piece.endswith(_INCOMPLETE):
            self._before, self._pending, self._settled = self._pending, (), self.text
        return added

    def finish(self) -> str:
        """After the last token: the rest of the text, where half a character is U+FFFD."""
        return self._extend(self._pending_text())

    def _extend(self, piece: str) -> str:
        added = piece[len(self.text) - len(self._settled) :]
        self.text += added
        return added

    def _pending_text(self) -> str:
        known, whole = self._decode(self._before), self._decode(self._before + self._pending)
        if whole.startswith(known):
            return whole[len(known) :]
        return self._decode(self._pending)  # SentencePiece voids a run of bytes for one bad byte

    def _end_of(self, prompt_ids: Sequence[int]) -> tuple[int, ...]:
        """The fewest last tokens that have text, and that start with a whole character."""
        end: tuple[int, ...] = ()
        for token in reversed(prompt_ids[-_LOOK_BACK:]):
            end = (token, *end)
            text = self._decode(end)
            if text and not text.startswith(_INCOMPLETE):
                break
        return end

    def _decode(self, ids: tuple[int, ...]) -> str:
        text = self._tokenizer.decode(
            list(ids),
            skip_special_tokens=self._skip_special_tokens,
            clean_up_tokenization_spaces=False,
        )
        return str(text)
