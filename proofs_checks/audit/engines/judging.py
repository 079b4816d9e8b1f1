"""Read an engine's texts, count their tokens by context, and hold the counts to the rule."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from mentored.proofs_checks.audit.breach import Breach
from mentored.proofs_checks.audit.engines.probes import Request
from mentored.proofs_checks.audit.engines.statistics import Band, band, evidence, visible_bias
from mentored.proofs_checks.audit.engines.tables import (
    LETTERS,
    ROWS,
    SUCCESSORS,
    Pair,
    law,
    spelled,
)
from mentored.proofs_checks.audit.settings import Sampling
from mentored.spec.rules import LOSSLESS, Rule

Context = tuple[str, tuple[int, ...]]  # known before the token that is counted in it

_ANYWHERE: Context = ("anywhere", ())
_RUNS = range(3, 9)
_CONTEXTS = 1 + len(ROWS) + SUCCESSORS + SUCCESSORS**2 + len(_RUNS)  # besides anywhere


@cache
def bands(pair: Pair, sampling: Sampling, rule: Rule) -> list[Band]:
    """The chance that each successor may have."""
    if sampling.temperature > 0:
        return [band(float(mass), rule) for mass in law(pair.target, sampling)]
    # A greedy token is the best of some law that the rule allows.
    limits = bands(pair, Sampling(), rule)
    return [(0, float(most >= max(limits)[0])) for _, most in limits]


def complete(request: Request, tokens: Sequence[int]) -> tuple[int, ...]:
    """The text with its ending, which an engine may leave out. A wrong length is a `Breach`."""
    text, ending = tuple(tokens), request.ending
    if ending and len(text) < request.length and spelled(ending) not in spelled(text):
        text += ending
    _, found, rest = spelled(text).partition(spelled(ending)) if ending else ("", "", "")
    if rest:
        raise Breach("past-stop", f"the text {spelled(tokens)!r} goes on after {found!r}")
    if len(text) > request.length or (len(text) < request.length and not found):
        raise Breach("length", f"it gave {len(tokens)} tokens for a length of {request.length}")
    return text


class Count(NamedTuple):
    context: Context
    pair: Pair
    choice: int  # which of the successors
    hits: int
    trials: int
    limits: Band

    def evidence(self) -> float:
        return evidence(self.hits, self.trials, self.limits)

    def __str__(self) -> str:
        (kind, values), (least, most) = self.context, self.limits
        where = {
            "anywhere": "",
            "first": " that began a text",
            "token": f" after {spelled(values)!r}",
            "choices": f" after successor {' and then '.join(str(value + 1) for value in values)}",
            "run": f" after the draft's favourite had come {sum(values)} times running",
        }[kind]
        wanted = f"{least:.1%}" if least == most else f"{least:.1%} to {most:.1%}"
        return (
            f"successor {self.choice + 1} of the {self.pair.name} pair made"
            f" {self.hits / self.trials:.1%} of {self.trials:,} tokens{where}, but it should make"
            f" {wanted}"
        )


class Counts:
    """How often each successor came, in each context of one probe.

    A pair under some settings is a group, whose tests together may raise a false alarm with
    probability `level`. Half of that goes to the counts from anywhere, which are the most telling.
    """

    def __init__(self, rule: Rule, level: float) -> None:
        self._rule, self._level = rule, level / (2 * 2 * SUCCESSORS)
        self._groups: dict[tuple[Pair, Sampling], dict[Context, list[int]]] = {}

    def add(self, request: Request, text: Sequence[int]) -> None:
        """Count a text. A token that cannot come is a `Breach`."""
        last = request.prompt[-1]
        choices: list[int] = []
        groups = {
            pair: (self._group(pair, request.sampling), bands(pair, request.sampling, self._rule))
            for pair in {ROWS[token].pair for token in (last, *text)}
        }
        for token in text:
            row = ROWS[last]
            counts, limits = groups[row.pair]
            if token not in row.successors or not limits[row.successors.index(token)][1]:
                raise _ruled_out(request, text[: len(choices) + 1], last)
            choice = row.successors.index(token)
            for context in _contexts(last, choices):
                counts[context][choice] += 1
            choices.append(choice)
            last = token

    def mismatch(self) -> Breach | None:
        """The count that is furthest outside its band, if any is too far. Plainest first."""
        for anywhere, level in ((True, self._level), (False, self._level / _CONTEXTS)):
            worst = max(self._counts(self._rule, anywhere), key=Count.evidence, default=None)
            if worst and worst.evidence() > -math.log(level):
                return Breach("law", str(worst))
        return None

    def drifts(self) -> bool:
        """Whether the text surely does not have the target's law."""
        return any(count.evidence() > -math.log(self._level) for count in self._counts(LOSSLESS))

    def visible_bias(self) -> float | None:
        counts = self._counts(self._rule)
        return max((visible_bias(c.trials, c.limits, self._level) for c in counts), default=None)

    def _group(self, pair: Pair, sampling: Sampling) -> dict[Context, list[int]]:
        return self._groups.setdefault((pair, sampling), defaultdict(lambda: [0] * SUCCESSORS))

    def _counts(self, rule: Rule, anywhere: bool = True) -> Iterator[Count]:
        for (pair, sampling), contexts in self._groups.items():
            for choice, limits in enumerate(bands(pair, sampling, rule)):
                if sampling.temperature > 0 and limits[1] > 0:
                    yield from (
                        Count(context, pair, choice, hits[choice], sum(hits), limits)
                        for context, hits in contexts.items()
                        if (context == _ANYWHERE) == anywhere
                    )


def _contexts(last: int, choices: list[int]) -> Iterator[Context]:
    """An engine's hidden state, such as its place in a round, shows in what it just emitted."""
    yield _ANYWHERE
    yield "token", (last,)
    if not choices:
        yield "first", ()
        return
    yield "choices", (choices[-1],)
    if len(choices) > 1:
        yield "choices", (choices[-2], choices[-1])
    run = 0
    while run < len(choices) and choices[-1 - run] == 0:
        run += 1
    if run in _RUNS:
        yield "run", (run,)


def _ruled_out(request: Request, text: Sequence[int], last: int) -> Breach:
    where = f"in {spelled(text)!r}, {LETTERS[text[-1]]!r} follows {LETTERS[last]!r}"
    if request.sampling.temperature == 0:
        return Breach("not-greedy", f"{where}, and is not the greedy token")
    return Breach("ruled-out", f"{where}, which the target rules out at these settings")
