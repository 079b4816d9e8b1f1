"""A thread that talks to the worker, so that a silent one blocks neither Ctrl-C nor the text."""

import math
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from mentored.gpu_impl._saguaro.link import Link

_T = TypeVar("_T")
_Errands = SimpleQueue[tuple[Callable[[Link], Any], Future[Any]] | None]

_TICK_SECONDS = 0.1
_PARTING_SECONDS = 5


class Courier:
    """Runs errands in order and to their end, so an interrupted caller garbles no message."""

    def __init__(self, connect: Callable[[], Link]) -> None:
        self._errands: _Errands = SimpleQueue()
        links: list[Link] = []
        arguments = connect, links, self._errands
        thread = threading.Thread(target=_run, args=arguments, name="mentored-saguaro", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _dismiss, thread, links, self._errands)

    def post(self, errand: Callable[[Link], _T]) -> Future[_T]:
        """If it fails, so does every later errand."""
        future: Future[_T] = Future()
        self._errands.put((errand, future))
        return future

    def ask(self, errand: Callable[[Link], _T], patience: float) -> _T:
        """The errand's result. Ticks are counted, so time spent suspended is no time-out."""
        future = self.post(errand)
        for _ in range(math.ceil(patience / _TICK_SECONDS)):
            if wait([future], _TICK_SECONDS).done:
                return future.result()
        raise TimeoutError(f"it was silent for {patience:g} seconds")


def _run(connect: Callable[[], Link], links: list[Link], errands: _Errands) -> None:
    failure: Exception | None = None
    try:
        links.append(connect())
    except Exception as error:  # each is handed to whoever waits
        failure = error
    while (item := errands.get()) is not None:
        errand, future = item
        try:
            if failure is not None:
                raise failure
            future.set_result(errand(links[0]))
        except Exception as error:
            future.set_exception(failure := error)


def _dismiss(thread: threading.Thread, links: list[Link], errands: _Errands) -> None:
    errands.put(None)
    if thread.is_alive() and thread is not threading.current_thread():
        for link in links:
            link.cut()
        thread.join(_PARTING_SECONDS)
