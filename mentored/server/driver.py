"""The bridge between the thread that steps the engine and the event loop that serves clients.

The engine only wakes a job, which reads its requests when it can. So a slow client stalls nobody,
and nothing piles up behind it.
"""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from mentored.gpu_impl.engine import Engine, Request

_IDLE_SECONDS = 0.1  # between looks at whether the server has stopped


class Job:
    """The requests behind one answer."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self._failure: Exception | None = None
        self._loop, self._advanced = asyncio.get_running_loop(), asyncio.Event()

    async def advanced(self) -> None:
        """Wait until there may be more to read."""
        await self._advanced.wait()
        self._advanced.clear()
        if self._failure is not None:
            raise self._failure

    def wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._advanced.set)

    def fail(self, failure: Exception) -> None:
        self._failure = failure
        self.wake()


class Driver:
    """`most_queued` counts the requests that run, and those that wait."""

    def __init__(self, engine: Engine, most_queued: int, record: Callable[[Request], None]) -> None:
        self._engine, self._most_queued, self._record = engine, most_queued, record
        self._jobs: dict[Request, Job] = {}
        self._watchers: set[asyncio.Task[None]] = set()  # the loop itself keeps no task alive
        self._work = threading.Event()

    def run(self, is_serving: Callable[[], bool]) -> None:
        """Step the engine for as long as the server lasts."""
        while is_serving():
            self._work.clear()
            if not self._queued():
                self._work.wait(_IDLE_SECONDS)
                continue
            for job in {self._jobs.get(request) for request in self._engine.step()}:
                if job is not None:
                    job.wake()

    def fail_all(self) -> None:
        for job in list(self._jobs.values()):
            job.fail(HTTPException(503, "the server is stopping"))

    def require_room(self, count: int) -> None:
        if count > self._most_queued:
            raise HTTPException(
                400, f"{count} choices can never fit a queue of {self._most_queued}"
            )
        if self._queued() + count > self._most_queued:
            message = f"the queue of {self._most_queued} is full: try again later"
            raise HTTPException(429, message, {"Retry-After": "1"})

    def submit(self, requests: list[Request], receive: Receive) -> Job:
        """The job lasts until its answer has been sent, or its client leaves."""
        self.require_room(len(requests))
        job = Job(requests)
        watcher = asyncio.create_task(self._watch(job, receive))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        for request in requests:
            self._jobs[request] = job
            self._engine.submit(request)
        self._work.set()
        return job

    async def _watch(self, job: Job, receive: Receive) -> None:
        try:
            # ASGI sends this when the response is complete, too.
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            job.fail(ClientDisconnect())
            for request in job.requests:
                self._engine.cancel(request)
                del self._jobs[request]
                self._record(request)

    def _queued(self) -> int:
        scheduler = self._engine.scheduler
        return len(scheduler.waiting) + len(scheduler.running)
