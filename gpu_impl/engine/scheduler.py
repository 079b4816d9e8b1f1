"""The one loop that every method runs in: admission, stopping and statistics."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, Protocol

from mentored.gpu_impl.methods.method import Method
from mentored.gpu_impl.request.results import Outcome, Result, Stats, Token
from mentored.gpu_impl.request.sequence import Sequence
from mentored.spec.errors import MentoredError


class Turn(Protocol):
    """Gives the method to one thread at a time."""

    def __call__(self) -> AbstractContextManager[Method]: ...


class Request:
    """A sequence, and the record of its rounds."""

    def __init__(self, index: int, sequence: Sequence) -> None:
        self.index, self.sequence = index, sequence
        self.tokens: list[Token] = []
        self.error: MentoredError | None = None
        self._prompt_tokens = len(sequence.ids)
        self._rounds = self._drafted = 0
        self._seconds = self._kl = 0.0
        self._method_stats: dict[str, Any] = {}

    @property
    def finished(self) -> bool:
        return self.error is not None or self.sequence.stop_checker.reason is not None

    def record(self, outcome: Outcome, seconds: float) -> None:
        self._rounds += 1
        self._drafted += outcome.drafted
        self._seconds += seconds
        self._method_stats.update(outcome.stats)
        for place, token in enumerate(outcome.tokens):
            self.tokens.append(token)
            self._kl += outcome.kl[place] if place < len(outcome.kl) else 0
            self.sequence.ids.append(token.id)
            self.sequence.stop_checker.push(token.id)
            if self.finished:
                return
        self.error = outcome.error

    def result(self) -> Result:
        if self.error is not None:
            raise self.error
        ending, count = self.sequence.stop_checker, len(self.tokens)
        origins = Counter(token.origin for token in self.tokens)
        judged = origins["drafted"] + origins["corrected"]
        stats: dict[str, Any] = {
            "acceptance": origins["drafted"] / judged if judged else None,
            "kl": self._kl / count if self.sequence.drift and count else None,
            "tokens_per_round": count / max(self._rounds, 1),
            "tokens_per_second": count / self._seconds if count else 0.0,
            "rounds": self._rounds,
            "drafted": self._drafted,
            "accepted": origins["drafted"],
            "seconds": self._seconds,
            "prompt_tokens": self._prompt_tokens,
        }
        assert ending.reason is not None
        return Result(
            text=ending.text,
            token_ids=[token.id for token in self.tokens],
            finish_reason=ending.reason,
            stats=Stats(**stats | self._method_stats),
            tokens=self.tokens,
        )


def run(turn: Turn, waiting: Iterator[Request], batch_size: int) -> Iterator[Request]:
    """Yield each running generation after every round. Waiting ones replace those that finish."""
    running: list[Request] = []
    while True:
        while len(running) < batch_size and (generation := next(waiting, None)) is not None:
            if generation.finished:
                yield generation
                continue
            with turn() as method:
                method.start(generation.sequence)
            running.append(generation)
        if not running:
            return
        with turn() as method:
            start = perf_counter()
            outcomes = method.round([generation.sequence for generation in running])
            seconds = perf_counter() - start
            for generation, outcome in zip(running, outcomes, strict=True):
                generation.record(outcome, seconds)
                if generation.finished:
                    method.finish(generation.sequence)
        yield from running
        running = [generation for generation in running if not generation.finished]
