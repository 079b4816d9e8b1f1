"""Models that score each text once, however many decoders ask.

Decoders with one seed write the same text until their rules first disagree, and SMC's particles
often repeat each other. On the compiled kernels a remembered score has the same bits as a new one.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mentored.gpu_impl.engine import Pair
from mentored.gpu_impl.models.runner import CacheRow, Runner, Scores, Wanted, wanted_places


@dataclass(eq=False)
class _Text:
    """A node in the tree of every text that was read."""

    cache: CacheRow  # of a text that begins with this one
    length: int
    scores: tuple[Tensor, Tensor] | None = None  # the logits and the hidden state after it
    continuations: dict[int, "_Text"] = field(default_factory=dict)


class _Path:
    def __init__(self, texts: list[_Text]) -> None:
        self.texts = texts

    @property
    def length(self) -> int:
        return len(self.texts) - 1

    def rewind(self, length: int) -> None:
        del self.texts[length + 1 :]

    def fork(self) -> "_Path":
        return _Path(list(self.texts))

    def release(self) -> None:
        self.rewind(0)

    def follow(self, ids: list[int], scored: bool) -> list[int]:
        """Go along `ids` as far as they are known, and return the rest."""
        for place, token in enumerate(ids):
            text = self.texts[-1].continuations.get(token)
            if text is None or (scored and text.scores is None):
                return ids[place:]
            self.texts.append(text)
        return []


class Remembering(Runner[_Path]):
    def __init__(self, model: Runner[Any]) -> None:
        self._model, self.info = model, model.info
        self._root = _Text(model.admit(), 0)

    def admit(self, ids: Sequence[int] = ()) -> _Path:
        return _Path([self._root])

    def forget(self) -> None:
        """Keep only the start that all texts share."""
        text = self._root
        while len(text.continuations) == 1:
            (text,) = text.continuations.values()
        text.continuations.clear()

    def extend(
        self,
        rows: Sequence[_Path],
        tokens: Tensor,
        counts: Sequence[int],
        wanted: Wanted = "all",
        hidden: bool = False,
    ) -> Scores:
        scored = wanted != "none"
        unread = [ids[:count] for ids, count in zip(tokens.tolist(), counts, strict=True)]
        while any(unread := [r.follow(ids, scored) for r, ids in zip(rows, unread, strict=True)]):
            # Of rows that leave the tree by the same branch, one goes now and the others follow.
            branches = {(r.texts[-1], i[0]): i for r, i in zip(rows, unread, strict=True) if i}
            self._grow([text for text, _ in branches], list(branches.values()), scored)
        places = wanted_places(counts, tokens.shape[1], wanted)
        logits, states = (
            torch.zeros(len(rows), len(places[0]), size, device=self.info.device)
            for size in (self.info.vocabulary, self.info.hidden_size)
        )
        for index, (row, count) in enumerate(zip(rows, counts, strict=True)):
            for column, place in enumerate(places[index] if count else []):
                logits[index, column], states[index, column] = row.texts[place - count].scores
        return Scores(logits, states if hidden else None)

    def _grow(self, texts: list[_Text], ids: list[list[int]], scored: bool) -> None:
        caches = [text.cache.fork() for text in texts]
        for cache, text in zip(caches, texts, strict=True):
            cache.rewind(text.length)
        fed, counts = self.padded(ids), list(map(len, ids))
        scores = self._model.extend(caches, fed, counts, "all" if scored else "none", hidden=scored)
        for row, (text, cache) in enumerate(zip(texts, caches, strict=True)):
            for place, token in enumerate(ids[row]):
                text = text.continuations.setdefault(token, _Text(cache, text.length + 1))
                if scored:
                    text.scores = scores.logits[row, place], scores.hidden[row, place]


def remembering(pair: Pair) -> tuple[Pair, list[Remembering]]:
    """A pair on the same weights, for fixed draft lengths, and its two runners."""
    pair.target_runner(), pair.draft_runner()
    twin = copy(pair)
    runners = {key: Remembering(runner) for key, runner in pair._runners.items()}
    twin._runners = dict(runners)
    return twin, list(runners.values())
