"""The requests that an engine is sent, all of them fixed by the seed before the first is."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from mentored.proofs_checks.audit.engines import tables
from mentored.proofs_checks.audit.engines.tables import CLOSE_RING, EOS, FAR_RING, MIXED_RING
from mentored.proofs_checks.audit.settings import Sampling

THREADS = 4
_SHORTEST, _LONGEST = 32, 64  # so that the cap on the length falls anywhere in a block
_STOP = "he"  # two tokens, which may lie in one block or in two
# One at a time, since engines apply them in different orders. No cut is near a tie.
_SETTINGS = {
    "temperature": Sampling(temperature=0.6),
    "top-k": Sampling(top_k=2),
    "top-p": Sampling(top_p=0.9),
    "greedy": Sampling(temperature=0.0),
}


@dataclass(frozen=True)
class Request:
    prompt: tuple[int, ...]
    length: int
    seed: int
    sampling: Sampling
    ending: tuple[int, ...] = ()  # the EOS or the stop string, where the text can reach one
    stream: bool = False
    other_draft: bool = False  # to see whether the draft matters at all

    @property
    def stop(self) -> str:
        return "" if EOS in self.ending else tables.spelled(self.ending)

    @property
    def needs(self) -> set[str]:
        """What an engine must take to serve it."""
        wanted = {"eos": EOS in self.ending, "stop": self.stop, "stream": self.stream}
        return {*self.sampling.changed, *(name for name, value in wanted.items() if value)}


@dataclass(frozen=True)
class Probe:
    name: str
    requests: tuple[Request, ...]
    together: int = 1  # how many are handed to the threads at once


def probes(samples: int, seed: int) -> list[Probe]:
    generator = random.Random(seed)
    seeds = iter(generator.sample(range(2**31 - 1), 200 + samples // 8))  # enough

    def request(ring: str, sampling: Sampling) -> Request:
        lead = generator.choices(range(EOS), k=generator.randrange(9))
        prompt = (*lead, *tables.ids(generator.choice(ring)))
        return Request(prompt, generator.randint(_SHORTEST, _LONGEST), next(seeds), sampling)

    def texts(tokens: int, rings: Sequence[str], *settings: Sampling) -> tuple[Request, ...]:
        kinds = [(ring, sampling) for sampling in settings or [Sampling()] for ring in rings]
        count = max(2 * tokens // (_SHORTEST + _LONGEST), len(kinds))
        return tuple(request(*kind) for kind, _ in zip(cycle(kinds), range(count), strict=False))

    def endings(last: str, ending: str, stream: bool = False) -> tuple[Request, ...]:
        """The draft expects the end three or four tokens after `last`, and then goes on."""
        requests = (request(last, Sampling()) for _ in range(max(samples // 200, 8)))
        return tuple(replace(one, ending=tables.ids(ending), stream=stream) for one in requests)

    both = FAR_RING, CLOSE_RING
    mixed = texts(samples // 2, (*both, MIXED_RING), Sampling(), *_SETTINGS.values())
    return [
        Probe("far", texts(samples, [FAR_RING])),
        Probe("close", texts(samples, [CLOSE_RING])),
        Probe("temperature", texts(samples // 2, both, _SETTINGS["temperature"])),
        Probe("top-k", texts(samples // 4, both, _SETTINGS["top-k"])),
        Probe("top-p", texts(samples // 4, both, _SETTINGS["top-p"])),
        Probe("greedy", texts(samples // 20, (*both, MIXED_RING), _SETTINGS["greedy"])),
        Probe("eos", endings("m", "$")),
        Probe("stop", endings("e", _STOP)),
        Probe("stream", endings("m", "$", stream=True) + endings("e", _STOP, stream=True)),
        Probe("concurrent", mixed, together=3 * THREADS),
    ]
