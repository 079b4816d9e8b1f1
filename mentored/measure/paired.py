"""Answer prompts one at a time, with random numbers that other settings share."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mentored.gpu_impl.engine import Engine, Result

_ENDING = 2  # tokens


def answer_each(
    engine: Engine, given: Mapping[str, Any], prompts: Iterable[tuple[int, object]]
) -> Iterator[Result]:
    """`prompts` are numbered. Equal seeds and numbers share their random numbers.

    One stream would fall out of step for good at the first round that two rules end differently.
    So each round gets a stream named by the text's last tokens, and by how many rounds have begun
    after them: texts that meet again, as at the next step of a sum, go on together. No stream is
    used twice in a text, so its law is unchanged.
    """
    settings = engine.settings(given)
    for index, prompt in prompts:
        request = engine.prepare(prompt, settings, index)
        uses: Counter[tuple[int, ...]] = Counter()
        for _ in engine.run([request]):
            ending = tuple(request.sequence.ids[-_ENDING:])
            uses[ending] += 1
            name = np.random.SeedSequence(settings.seed, spawn_key=(index, *ending, uses[ending]))
            request.sequence.random = np.random.default_rng(name)
        yield request.result()
