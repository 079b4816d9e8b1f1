"""The process that hosts a named function. It talks with its parent alone, over two pipes."""

import os
import pickle
import signal
import sys
from pkgutil import resolve_name
from queue import SimpleQueue
from threading import Thread
from typing import Any

from mentored.proofs_checks.audit.loading import load
from mentored.spec.errors import MentoredError


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides when to stop
    # The verifier may print or read as it likes without touching the pipes.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    inbox: SimpleQueue[Any] = SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(pickle.load(requests))
        finally:
            os._exit(0)  # a verifier that hangs must not outlive a parent that is killed

    def reply(value: object) -> None:
        pickle.dump(value, replies)
        replies.flush()

    host = resolve_name(sys.argv[1])

    Thread(target=listen, daemon=True).start()
    settings = inbox.get()
    try:
        caller = host(load(settings.name), settings)
    except MentoredError as error:
        reply(error)
        os._exit(0)
    reply(caller.takes)
    with caller.seeded():
        while True:
            reply(caller(inbox.get()))


if __name__ == "__main__":
    main()
