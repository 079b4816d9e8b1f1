"""The heats, each of which fits 24 GB. The contenders take turns in an order that rotates."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any

from benchmarks.speed.contenders import (
    DEFAULT,
    EARLIER,
    GGUF_TYPES,
    IK,
    LARGER_MODEL,
    LIMITS,
    LLAMA,
    PROMPTS,
    Contender,
    Peer,
    flashes,
    history,
    ours,
    tokenized,
    within,
)
from benchmarks.speed.records import Record
from benchmarks.speed.servers import Servers, running

TOKENS = 64
STEADY_TOKENS = 16  # enough for a contender with no draft, whose speed is the same on any text
LONG_PROMPT, LONG_CONTEXT, LARGER_PROMPT = 1000, 4000, 512
CLIENTS, CLIENT_TOKENS = (1, 4, 16), 32
_PEER_PROMPTS, _REPEATS = 6, 3
_MODES: tuple[Record, ...] = {}, {"drafts": True}, {"flash": False}  # of each peer's Q4_0

Job = Callable[[Contender, int], Record]  # one contender's turn


class Heats:
    def __init__(self, peers: list[Peer], earlier: Path | None) -> None:
        self._peers, self._prompts = peers, tokenized(PROMPTS)
        self._yardstick, self._default = within(0.02), ours(DEFAULT)
        self._earlier = [] if earlier is None else [ours(EARLIER, checkout=earlier.resolve())]

    def ours(self) -> Iterator[Record]:
        field = [self._default, *map(within, LIMITS), *self._rivals()]
        with Servers(field) as servers:
            yield from _answers(servers, field, self._prompts)

    def sources(self) -> Iterator[Record]:
        field = [self._yardstick, ours("plain", "--method plain")]
        if self._earlier:
            field += [*self._earlier, within(0.005), within(0.075)]
        with Servers(field) as servers:
            dtype = servers.ask(self._yardstick, [1], 1, 0)["chosen"]["dtype"]
            field.append(ours("plain, rounded", f"--method plain --dtype {dtype}"))
            field.append(self._yardstick._replace(name="rounded", fields={"rule": "lossless"}))
            servers.start(field[-2])
            yield from _answers(servers, field, self._prompts)

    def llama(self) -> Iterator[Record]:
        return self._of_peer(LLAMA)

    def ik(self) -> Iterator[Record]:
        return self._of_peer(IK)

    def long(self) -> Iterator[Record]:
        context = LONG_CONTEXT + 256
        field = [self._yardstick, self._default, *self._earlier]
        field += [peer.serving(context=context) for peer in self._peers]
        rivals = [self._yardstick, *self._rivals(context=context)]
        with Servers(field + rivals) as servers:
            _warm_up(servers, field + rivals, self._prompts[0])
            yield from _race("prefill", field, _REPEATS, _prefill(servers, LONG_PROMPT))
            chats = tokenized(PROMPTS, earlier=history(LONG_CONTEXT))

            def grow(contender: Contender, turn: int) -> Record:
                return servers.ask(contender, chats[0][: (turn + 1) * LONG_PROMPT], 1, 0)

            def answer(contender: Contender, turn: int) -> Record:
                return servers.ask(contender, chats[turn], _length(contender), turn)

            yield from _race("long prefill", rivals, LONG_CONTEXT // LONG_PROMPT, grow)
            _warm_up(servers, rivals, chats[-1])  # a peer's draft may prefill only when it drafts
            yield from _race("long answers", rivals, _PEER_PROMPTS, answer)

    def clients(self) -> Iterator[Record]:
        field = [self._yardstick, self._default, *self._earlier]
        field += self._rivals(_MODES[:2], context=128, clients=max(CLIENTS))
        with Servers(field) as servers:
            _warm_up(servers, field, self._prompts[0])
            for count in CLIENTS:
                yield from _race(f"{count} clients", field, _REPEATS, _wave(servers, count))

    def start(self) -> Iterator[Record]:
        def first_token(contender: Contender, turn: int) -> Record:
            began = perf_counter()
            if contender.family == "mentored":
                command = [sys.executable, "-m", "mentored", "generate", PROMPTS[0]]
                command += contender.command[contender.command.index("serve") + 1 :]
                with running(command, contender.checkout, subprocess.PIPE) as process:
                    assert process.stdout is not None
                    if not process.stdout.read(1):
                        raise RuntimeError(f"this wrote nothing: {command}")
                    return {"wall": round(perf_counter() - began, 3)}
            with Servers([contender]) as servers:
                _warm_up(servers, [contender], self._prompts[0], 1)
                return {"wall": round(perf_counter() - began, 3)}

        field = [self._yardstick, self._default, *self._earlier]
        return _race("start", field + [p.serving() for p in self._peers], _REPEATS, first_token)

    def larger(self) -> Iterator[Record]:
        field = [ours("--dtype int4", f"--target {LARGER_MODEL} --draft lookup --dtype int4")]
        field += self._rivals(context=768, model=LARGER_MODEL)
        with Servers(field) as servers:
            yield from _answers(servers, field, tokenized(PROMPTS[:8], LARGER_MODEL))
            yield from _race("prefill", field, _REPEATS, _prefill(servers, LARGER_PROMPT))

    def _rivals(self, modes: Sequence[Record] = _MODES, **options: Any) -> list[Contender]:
        return [peer.serving(**mode, **options) for peer in self._peers for mode in modes]

    def _of_peer(self, family: str) -> Iterator[Record]:
        if (peer := next((each for each in self._peers if each.family == family), None)) is None:
            return
        for drafts, part in (False, "answers"), (True, "drafted answers"):
            flash = flashes(family, drafts)
            field = [peer.serving(kind, drafts, flash=flash) for kind in GGUF_TYPES[family]]
            with Servers(field) as servers:
                yield from _answers(servers, field, self._prompts[:_PEER_PROMPTS], part)


def _length(contender: Contender) -> int:
    return TOKENS if contender.drafts else STEADY_TOKENS


def _warm_up(servers: Servers, field: list[Contender], prompt: list[int], tokens: int = 4) -> None:
    for contender in field:
        servers.ask(contender, prompt, tokens, 0)


def _race(part: str, field: list[Contender], turns: int, job: Job) -> Iterator[Record]:
    for turn in range(turns):
        for contender in field[turn % len(field) :] + field[: turn % len(field)]:
            run = {"kind": "run", "part": part, "turn": turn, "name": contender.name}
            yield run | {key: x for key, x in job(contender, turn).items() if key != "chosen"}


def _answers(
    servers: Servers, field: list[Contender], prompts: list[list[int]], part: str = "answers"
) -> Iterator[Record]:
    def answer(contender: Contender, turn: int) -> Record:
        return servers.ask(contender, prompts[turn], _length(contender), turn)

    _warm_up(servers, field, prompts[-1][:-8])  # the system message that they share
    yield from _race(part, field, len(prompts), answer)
    for contender in field:
        chosen = servers.ask(contender, prompts[-1], 1, 0)["chosen"]
        about = {"name": contender.name, "family": contender.family, "drafts": contender.drafts}
        yield {"kind": "contender", **about, **chosen, "peak_bytes": servers.peak_bytes(contender)}


def _prefill(servers: Servers, length: int) -> Job:
    def prefill(contender: Contender, turn: int) -> Record:
        first = 1000 + turn  # so that no two share a prefix
        return servers.ask(contender, list(range(first, first + length)), 1, 0)

    return prefill


def _wave(servers: Servers, count: int) -> Job:
    def wave(contender: Contender, turn: int) -> Record:
        # The numbers keep a cache from holding more of a prompt than its system message.
        prompts = tokenized([f"{count}{turn}{n}. {PROMPTS[n + turn - 8]}" for n in range(count)])

        def ask(prompt: list[int]) -> Record:
            # With no seed, our server plans its drafts for the batch that is really running.
            return servers.ask(contender, prompt, CLIENT_TOKENS, None, ignore_eos=True)

        began = perf_counter()
        with ThreadPoolExecutor(count) as pool:
            first = max(answer["first"] for answer in pool.map(ask, prompts))
        wall = round(perf_counter() - began, 4)
        return {"tokens": count * CLIENT_TOKENS, "first": first, "wall": wall}

    return wave


ALL = "ours", "sources", "llama", "ik", "long", "clients", "start", "larger"
