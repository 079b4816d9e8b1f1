"""A method on a pair of models, ready for prompts. `Decoder` is its public face."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from mentored._spec.errors import MentoredError
from mentored.gpu_impl import _loop
from mentored.gpu_impl._loop import Generation
from mentored.gpu_impl._methods.method import Method
from mentored.gpu_impl._models.loading import memory_errors
from mentored.gpu_impl._models.pair import Pair
from mentored.gpu_impl._models.tokenizers import encode
from mentored.gpu_impl._results import Result
from mentored.gpu_impl._settings import Settings

DEFAULT_BATCH_SIZE = 8


class Engine:
    def __init__(self, pair: Pair, method: Method) -> None:
        self.target, self.tokenizer = pair.target_runner().traits, pair.tokenizer
        self._defaults = pair.generation_config
        self._method: Method | None = method
        self._lock = threading.RLock()

    def settings(self, given: Mapping[str, Any]) -> Settings:
        return Settings(given, self._defaults, self.target, self.tokenizer)

    def prepare(self, prompt: object, settings: Settings, index: int = 0) -> Generation:
        with self._turn():
            ids = encode(prompt, self.tokenizer, settings.raw, self.target.vocabulary)
        return Generation(index, settings.sequence(ids, index))

    def run(self, waiting: Iterable[Generation], batch_size: int = 1) -> Iterator[Generation]:
        """Yield each running generation after every round."""
        return _loop.run(self._turn, iter(waiting), batch_size)

    def complete(self, generations: list[Generation], batch_size: int = 1) -> list[Result]:
        for generation in self.run(generations, batch_size):
            if generation.error is not None:
                raise generation.error
        return [generation.result() for generation in generations]

    def pieces(self, generation: Generation) -> Iterator[str]:
        """Run one generation, and yield its text as it becomes final."""
        shown = 0
        for _ in self.run([generation]):
            text = generation.sequence.ending.text
            if len(text) > shown:
                yield text[shown:]
                shown = len(text)
        if generation.error is not None:
            raise generation.error

    def close(self) -> None:
        with self._lock:
            method, self._method = self._method, None
            if method is not None:
                method.close()

    @contextmanager
    def _turn(self) -> Iterator[Method]:
        # Held for one round, never across a yield, so an unread stream blocks no other thread.
        advice = "try a shorter prompt, fewer new tokens or a smaller batch"
        with self._lock, torch.inference_mode(), memory_errors(advice):
            if self._method is None:
                raise MentoredError("this decoder is closed")
            yield self._method
