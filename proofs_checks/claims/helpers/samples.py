"""Boosting samples, with margins and edges worked out from the paper's (34) and (35)."""

from collections.abc import Sequence
from fractions import Fraction
from math import prod
from typing import Any, NamedTuple

import mpmath
from hypothesis import strategies as st

from mentored.proofs_checks.claims.helpers.definitions import Law
from mentored.proofs_checks.strategies import distributions
from mentored.proofs_checks.trial import real


class Sample(NamedTuple):
    """The arguments of `Ensemble`."""

    logits: Sequence[Sequence[Sequence[Fraction | int]]]  # by model, example and token
    good: Sequence[Sequence[int]]
    weights: Law


class Round(NamedTuple):
    weights: Law
    margins: Law  # flipped, if the edge was negative
    flipped: bool

    @property
    def edge(self) -> Fraction:
        return moment(self.weights, self.margins)


@st.composite
def samples(draw: st.DrawFn, most_models: int = 5, most_examples: int = 6) -> Sample:
    """Each model's logits are noise, plus a skill of its own on the good tokens."""
    size, count = draw(st.integers(2, 4)), draw(st.integers(1, most_examples))
    good = [range(draw(st.integers(1, size - 1))) for _ in range(count)]
    noise, logits = st.integers(-4, 4), []
    for _ in range(draw(st.integers(2, most_models))):
        skill = 1 + draw(st.integers(0, 5))
        logits.append([[draw(noise) + skill * (j in y) for j in range(size)] for y in good])
    return Sample(logits, [tuple(y) for y in good], draw(distributions(count)))


@st.composite
def barely_useful(draw: st.DrawFn, most_models: int = 5) -> Sample:
    """Models that are sure of one light example and say little on the rest: the tightest cases."""
    rest, light = draw(distributions(3)), Fraction(1, 1 + draw(st.integers(1, 30)) ** 2)
    margin = st.integers(-4, 4).map(lambda n: n * light / 4)
    count = draw(st.integers(2, most_models))
    models = [[Fraction(1), *(draw(margin) for _ in rest)] for _ in range(count)]
    return with_margins(models, (light, *((1 - light) * w for w in rest)))


@st.composite
def candidates(draw: st.DrawFn) -> Sample:
    """Two models, the one with the larger edge first and facing the right way."""
    weights = draw(distributions(4))
    margin = st.integers(-4, 4).map(lambda n: Fraction(n, 4))
    models = [[Fraction(1), *(draw(margin) for _ in range(3))] for _ in range(2)]
    other, best = sorted(models, key=lambda z: abs(moment(weights, z)))
    sign = 1 if moment(weights, best) > 0 else -1
    return with_margins([[sign * z for z in best], other], weights)


def with_margins(margins: Sequence[Sequence[Fraction | int]], weights: Law) -> Sample:
    """Two tokens, the first good. Each model needs one margin of ±1, which fixes its scale."""
    return Sample([[(z, -z) for z in model] for model in margins], [(0,)] * len(weights), weights)


def contrast(row: Sequence[Any], good: Sequence[int]) -> Any:
    """y·row."""
    bad = [x for token, x in enumerate(row) if token not in good]
    return sum(row[token] for token in good) / len(good) - sum(bad) / len(bad)


def log_contrast(law: Sequence[Any], good: Sequence[int]) -> Any:
    """The log of the ratio of geometric means, good tokens over the others."""
    return contrast([mpmath.log(real(x)) for x in law], good)


def scaled(model: Sequence[Sequence[Fraction | int]]) -> list[list[Fraction]]:
    """h/h∞."""
    largest = max(abs(Fraction(x)) for row in model for x in row)
    return [[Fraction(x) / largest for x in row] for row in model]


def margins(sample: Sample, model: int) -> list[Fraction]:
    rows = scaled(sample.logits[model])
    return [contrast(row, good) / 2 for row, good in zip(rows, sample.good, strict=True)]


def moment(weights: Law, *factors: Law) -> Fraction:
    """Equation (59)."""
    return Fraction(sum(prod(terms) for terms in zip(weights, *factors, strict=True)))


def rounds(sample: Sample) -> list[Round]:
    """Each model's round; none if the paper excludes the sample, for an edge of 1 or no edge."""
    weights, played = sample.weights, []
    for model, logits in enumerate(sample.logits):
        if not any(map(any, logits)):
            return []
        z = margins(sample, model)
        flipped = moment(weights, z) < 0
        step = Round(weights, [-x for x in z] if flipped else z, flipped)
        if (edge := step.edge) == 1:
            return []
        examples = zip(weights, step.margins, strict=True)
        weights = [w * (1 - edge * x) / (1 - edge**2) for w, x in examples]
        played.append(step)
    return played if any(step.edge for step in played) else []
