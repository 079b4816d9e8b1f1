"""A method on a pair of models, ready for prompts. `Decoder` is its public face."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from mentored.gpu_impl.backends.memory import memory_errors
from mentored.gpu_impl.engine import scheduler
from mentored.gpu_impl.engine.scheduler import Request
from mentored.gpu_impl.loading.pair import Pair
from mentored.gpu_impl.loading.tokenizer import encode
from mentored.gpu_impl.methods.method import Method
from mentored.gpu_impl.request.results import Result
from mentored.gpu_impl.request.settings import Settings
from mentored.spec.errors import MentoredError

DEFAULT_BATCH_SIZE = 8


class Engine:
    def __init__(self, pair: Pair, method: Method) -> None:
        self.target, self.tokenizer = pair.target_runner().info, pair.tokenizer
        self._defaults = pair.generation_config
        self._method: Method | None = method
        self._lock = threading.RLock()

    def settings(self, given: Mapping[str, Any]) -> Settings:
        return Settings(given, self._defaults, self.target, self.tokenizer)

    def prepare(self, prompt: object, settings: Settings, index: int = 0) -> Request:
        with self._turn():
            ids = encode(prompt, self.tokenizer, settings.raw, self.target.vocabulary)
        return Request(index, settings.sequence(ids, index))

    def run(self, waiting: Iterable[Request], batch_size: int = 1) -> Iterator[Request]:
        """Yield each running generation after every round."""
        return scheduler.run(self._turn, iter(waiting), batch_size)

    def complete(self, generations: list[Request], batch_size: int = 1) -> list[Result]:
        for generation in self.run(generations, batch_size):
            if generation.error is not None:
                raise generation.error
        return [generation.result() for generation in generations]

    def pieces(self, generation: Request) -> Iterator[str]:
        """Run one generation, and yield its text as it becomes final."""
        shown = 0
        for _ in self.run([generation]):
            text = generation.sequence.stop_checker.text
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
