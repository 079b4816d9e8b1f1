"""The function under audit, kept where its hanging or crashing cannot stop the audit."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from logging import getLogger
from pkgutil import resolve_name
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from mentored.proofs_checks.audit.breach import Breach
from mentored.proofs_checks.audit.loading import Function
from mentored.proofs_checks.audit.settings import Batch, Ints, Settings
from mentored.spec.errors import MentoredError

_LOG = getLogger(__name__)
_TICK = 0.1
_IMPORT_TIMEOUT = 120.0
_PATIENCE = 20  # seconds before a slow call is remarked on


class Subject:
    """Runs `answer` on a thread of its own, and waits a limited time for each reply."""

    def __init__(self, answer: Callable[[Any], object], timeout: float) -> None:
        self.lost = False  # after a hang or a crash, nothing more can be asked
        self.takes: frozenset[str] = frozenset()  # the settings that it can be given
        self._timeout = timeout
        self._requests: SimpleQueue[object] = SimpleQueue()
        self._replies: SimpleQueue[object] = SimpleQueue()
        self._thread = Thread(target=self._serve, args=(answer,), daemon=True)
        self._thread.start()

    def __call__(self, batch: Batch) -> tuple[Ints, Ints]:
        """The drafts kept and the next token of each row, or a `Breach`."""
        answer: tuple[Ints, Ints] = self.ask(batch)
        return answer

    def ask(self, request: object, timeout: float | None = None) -> Any:
        timeout = timeout or self._timeout
        self.lost = True
        self._requests.put(request)
        # Counting ticks, unlike reading a clock, does not take a suspended machine for a hang.
        for tick in range(max(1, round(timeout / _TICK))):
            if tick == round(_PATIENCE / _TICK):
                _LOG.warning("No answer yet. The timeout is %g seconds.", timeout)
            with suppress(Empty):
                reply = self._replies.get(timeout=_TICK)
                self.lost = isinstance(reply, Breach) and reply.kind == "crashes"
                if isinstance(reply, Exception):
                    raise reply
                return reply
        raise Breach("hangs", f"it gave no answer within {timeout:g} seconds, the timeout")

    def close(self) -> None:
        self._requests.put(None)
        self._thread.join(1)

    def interrupt(self) -> None:
        """End a call that is stuck in Python. One that is stuck in C keeps its thread."""
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(SystemExit)
        )

    def _serve(self, answer: Callable[[Any], object]) -> None:
        for request in iter(self._requests.get, None):
            self._replies.put(answer(request))


def hosted(
    function: Function | str, host: str, settings: Settings
) -> AbstractContextManager[Subject]:
    """`host` names a `Host` class, so that torch is imported only where the function runs."""
    if isinstance(function, str):
        return _in_its_own_process(host, settings)
    return _in_this_process(function, host, settings)


@contextmanager
def _in_this_process(function: Function, host: str, settings: Settings) -> Iterator[Subject]:
    caller = resolve_name(host)(function, settings)
    subject = Subject(caller, settings.timeout)
    subject.takes = caller.takes
    try:
        with caller.seeded():
            yield subject
    finally:
        if subject.lost:
            subject.interrupt()
        subject.close()


@contextmanager
def _in_its_own_process(host: str, settings: Settings) -> Iterator[Subject]:
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{__package__}.worker", host],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )

    def exchange(request: object) -> object:
        assert process.stdin is not None
        assert process.stdout is not None
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            return Breach("crashes", f"it ended its process {_ending(process.wait())}")

    subject = Subject(exchange, settings.timeout)
    try:
        try:
            subject.takes = subject.ask(settings, max(settings.timeout, _IMPORT_TIMEOUT))
        except Breach as breach:
            raise MentoredError(f"cannot import {settings.name}: {breach}") from None
        yield subject
    finally:
        process.kill()
        subject.close()
        with suppress(OSError), process:  # closes the pipes and reaps it
            pass


def _ending(status: int) -> str:
    if status >= 0:
        return f"with status {status}"
    return f"with signal {-status} ({signal.strsignal(-status)})"
