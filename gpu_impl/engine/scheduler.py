"""The one loop that every method runs in. A step admits, reads prompts, and runs one round."""

import sys
from collections import deque
from time import perf_counter

import torch

from mentored.gpu_impl.engine.request import Request
from mentored.gpu_impl.methods.method import Method
from mentored.spec.errors import MentoredError


class Scheduler:
    """`submit` and `cancel` may be called at any time, from any thread. No other calls overlap.

    The running requests together hold at most `capacity` tokens of cache. Between two rounds,
    prompts are read until `prefill_budget` tokens have been.
    """

    def __init__(
        self,
        method: Method,
        capacity: int = sys.maxsize,
        prefill_budget: int = sys.maxsize,
        most_running: int = sys.maxsize,
    ) -> None:
        self.method, self.capacity = method, capacity
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # the oldest first
        self.round_seconds = 0.0
        self._prefill_budget, self._most_running = prefill_budget, most_running
        self._cap = most_running  # lowered while the cause of a failed round is sought
        self._started: set[Request] = set()
        self._ready: set[Request] = set()  # the running ones whose text is in the cache
        self._advanced: dict[Request, None] = {}

    def submit(self, request: Request) -> None:
        request.record_submission()
        self.waiting.append(request)

    def cancel(self, request: Request) -> None:
        """It leaves at the next `step` or `reap`."""
        request.cancelled = True

    @torch.inference_mode()
    def step(self) -> list[Request]:
        """Do a bounded amount of work, and return the requests that had a round or finished."""
        self.reap()
        self._admit()
        self._prefill()
        if batch := [request for request in self.running if request in self._ready]:
            self._round(batch)
        if not self.running and not self.waiting:
            self._cap = self._most_running
        advanced, self._advanced = list(self._advanced), {}
        return advanced

    def reap(self) -> None:
        """Retire the cancelled requests."""
        for request in [*self.running, *self.waiting]:
            if request.cancelled:
                self._retire(request, remember=True)
                self._advanced.pop(request)

    def close(self) -> None:
        for request in [*self.running, *self.waiting]:
            request.fail(MentoredError("this decoder is closed"))
            self._retire(request, remember=False)
        self.method.close()

    def _admit(self) -> None:
        """The youngest give way if the others have grown. One that is alone always runs."""
        footprints = [self.method.footprint(request.sequence) for request in self.running]
        held = sum(footprints)
        while len(self.running) > 1 and held > self.capacity:
            held -= footprints.pop()
            self._preempt_youngest()
        while self.waiting and len(self.running) < self._cap:
            request = self.waiting[0]
            held += self.method.footprint(request.sequence)
            if self.running and held > self.capacity:
                return
            self.running.append(self.waiting.popleft())

    def _prefill(self) -> None:
        """A chunk's edges depend on its own request alone, and so does its rounding."""
        budget = self._prefill_budget
        for request in [request for request in self.running if request not in self._ready]:
            if request.has_ended and request.sequence.prompt_scores is None:  # it asked for nothing
                self._retire(request, remember=False)
            while budget > 0 and not (request.finished or request in self._ready):
                try:
                    budget -= self._read_chunk(request)
                except BaseException as error:
                    self._recover([request], error)
                    return

    def _read_chunk(self, request: Request) -> int:
        if request not in self._started:
            self._started.add(request)
            self.method.start(request.sequence)
        began = perf_counter()
        progress = self.method.prefill(request.sequence)
        request.record_prefill(progress, perf_counter() - began)
        if not progress.done:
            return max(progress.read, self._prefill_budget // 4)  # the draft may have more to read
        self._ready.add(request)
        if request.has_ended:
            self._retire(request, remember=request.error is None)
        return progress.read

    def _round(self, batch: list[Request]) -> None:
        streams = [request.sequence.random.bit_generator for request in batch]
        states, began = [stream.state for stream in streams], perf_counter()
        try:
            outcomes = self.method.round([request.sequence for request in batch])
        except BaseException as error:
            for stream, state in zip(streams, states, strict=True):
                stream.state = state
            self._recover(batch, error)
            return
        seconds = perf_counter() - began
        self.round_seconds += seconds
        recorded = 0
        try:
            for request, outcome in zip(batch, outcomes, strict=True):
                try:
                    request.record_round(outcome, seconds)
                except Exception as error:  # from a user's stopping criterion
                    request.fail(error)
                recorded += 1
        finally:  # after Ctrl-C, the rest have caches that are ahead of their texts
            for index in range(recorded, len(batch)):
                streams[index].state = states[index]
                self._unread(batch[index], remember=False)
            for request in batch[:recorded]:
                self._advanced[request] = None
                if request.has_ended:
                    self._retire(request, remember=request.error is None)

    def _recover(self, batch: list[Request], error: BaseException) -> None:
        """A failed call leaves caches half written, so its requests are read again.

        Fewer then run at once, until the failure is gone or belongs to one request alone.
        """
        for request in batch:
            self._unread(request, remember=False)
        if not isinstance(error, Exception):
            raise error
        if len(self.running) == 1:
            batch[0].fail(error)
            self._retire(batch[0], remember=False)
            self._cap = self._most_running
            return
        self._cap = len(self.running) // 2
        while len(self.running) > self._cap:
            self._preempt_youngest()

    def _unread(self, request: Request, remember: bool) -> None:
        self._ready.discard(request)
        if request in self._started:
            self.method.release(request.sequence, remember)

    def _preempt_youngest(self) -> None:
        self._unread(self.running[-1], remember=True)
        self.waiting.appendleft(self.running.pop())

    def _retire(self, request: Request, remember: bool) -> None:
        self._unread(request, remember)
        if request in self._started:
            self._started.remove(request)
            self.method.finish(request.sequence)
        (self.running if request in self.running else self.waiting).remove(request)
        if request.cancelled and not request.has_ended:
            request.fail(MentoredError("the request was cancelled"))
        request.finished = True
        self._advanced[request] = None
