"""Where a generation ends, and how much of its text is safe to show."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mentored.gpu_impl.request.detokenizer import Detokenizer
from mentored.gpu_impl.request.results import FinishReason


class StopChecker:
    """Takes new tokens one at a time, so that a block can end at any of them.

    A completion passes the `prompt_ids` that its text continues. A chat reply passes none.
    """

    def __init__(
        self,
        most_tokens: int,
        eos_ids: frozenset[int],
        stop_strings: Sequence[str],
        tokenizer: Any,
        criterion: Callable[[list[int]], bool] | None = None,
        *,
        prompt_ids: Sequence[int] = (),
        skip_special_tokens: bool = True,
    ) -> None:
        self._most_tokens, self._eos_ids, self._criterion = most_tokens, eos_ids, criterion
        self._ids: list[int] = []
        self._searches: list[_StopSearch] = []  # the first one reads the text that is shown
        if tokenizer is not None:
            shown = Detokenizer(tokenizer, prompt_ids, skip_special_tokens)
            self._searches.append(_StopSearch(shown, stop_strings))
        if stop_strings and skip_special_tokens:
            self._search_special_tokens(stop_strings, tokenizer, prompt_ids)
        self._cut = 0  # how many of the last characters belong to a stop string, or follow it
        self.reason: FinishReason | None = None if most_tokens else "length"

    def fork(self) -> "StopChecker":
        twin = copy.copy(self)
        twin._ids = list(self._ids)
        twin._searches = [search.fork() for search in self._searches]
        return twin

    def push(self, token: int) -> None:
        self._ids.append(token)
        if token in self._eos_ids or (self._criterion and self._criterion(self._ids)):
            self.reason = "stop"
        elif len(self._ids) >= self._most_tokens:
            self.reason = "length"
        is_last = self.reason is not None
        cuts = [cut for search in self._searches for cut in search.push(token, is_last)]
        if cuts:
            self._cut, self.reason = max(cuts), "stop"

    @property
    def text(self) -> str:
        """What is final: no half character, and nothing that may yet become a stop string."""
        if not self._searches:
            return ""
        text = self._searches[0].detokenizer.text
        cut = self._cut if self.reason else max(search.held() for search in self._searches)
        return text[: max(0, len(text) - cut)]

    def _search_special_tokens(
        self, stop_strings: Sequence[str], tokenizer: Any, prompt_ids: Sequence[int]
    ) -> None:
        """A stop string that holds a special token is looked for in the text that keeps them."""
        added = tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        named = [token for token in special if any(token in stop for stop in stop_strings)]
        if stops := [stop for stop in stop_strings if any(token in stop for token in named)]:
            kept = Detokenizer(tokenizer, prompt_ids, skip_special_tokens=False)
            self._searches.append(_StopSearch(kept, stops, hidden=named))


class _StopSearch:
    """Looks for stop strings in a growing text. Its lengths leave out the `hidden` tokens."""

    def __init__(
        self, detokenizer: Detokenizer, stops: Sequence[str], hidden: Sequence[str] = ()
    ) -> None:
        self.detokenizer, self._stops, self._hidden = detokenizer, stops, hidden

    def fork(self) -> "_StopSearch":
        return _StopSearch(self.detokenizer.fork(), self._stops, self._hidden)

    def push(self, token: int, is_last: bool) -> Iterator[int]:
        """For each stop string that the token completes, the length from its start to the end."""
        searched = len(self.detokenizer.text)
        self.detokenizer.push(token)
        if is_last:
            self.detokenizer.finish()
        text = self.detokenizer.text
        for stop in self._stops:
            start = text.find(stop, max(0, searched - len(stop)))
            if start >= 0:
                yield self._shown_length(text[start:])

    def held(self) -> int:
        """The length of the longest end of the text that begins a stop string."""
        text = self.detokenizer.text
        ends = (
            self._shown_length(stop[:size])
            for stop in self._stops
            for size in range(1, min(len(stop), len(text) + 1))
            if text.endswith(stop[:size])
        )
        return max(ends, default=0)

    def _shown_length(self, text: str) -> int:
        for token in self._hidden:
            text = text.replace(token, "")
        return len(text)
