"""Answer prompts as if one at a time, with random numbers that other settings share."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mentored.gpu_impl.engine import Engine, Result

_ENDING = 2  # tokens


def answer_each(
    engine: Engine,
    given: Mapping[str, Any],
    prompts: Iterable[tuple[int, object]],
    together: int = 1,
) -> Iterator[Result]:
    """`prompts` are numbered. Equal seeds and numbers share their random numbers.

    One stream would fall out of step for good at the first round that two rules end differently.
    So each round gets a stream named by the text's last tokens, and by how many rounds have begun
    after them: texts that meet again, as at the next step of a sum, go on together. No stream is
    used twice in a text, so its law is unchanged.

    With `together` sharing their passes, each still drafts as if alone. On a CPU the texts are
    then the same, and come sooner, but their seconds are not those of one prompt.
    """
    settings = engine.settings(given)
    requests = [engine.prepare(prompt, settings, index) for index, prompt in prompts]
    unanswered, uses = deque(requests), Counter[tuple[object, ...]]()
    for request in engine.run(requests, together):
        ending = tuple(request.sequence.ids[-_ENDING:])
        uses[request, ending] += 1
        key = request.index, *ending, uses[request, ending]
        name = np.random.SeedSequence(settings.seed, spawn_key=key)
        request.sequence.random = np.random.default_rng(name)
        while unanswered and unanswered[0].finished:
            yield unanswered.popleft().result()
