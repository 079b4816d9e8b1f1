"""The paper's boosting scheme (sections 4 and 6), and what it says about mentoring.

`logits[t][i]` is model t's row of logits on example i, `good[i]` holds the ids of that example's
good tokens, and `weights` are the examples', uniform unless given.
"""

import math
from collections.abc import Iterable
from fractions import Fraction
from itertools import permutations
from typing import NamedTuple

from mentored.reference.curve import Curve
from mentored.reference.inputs import distribution, exact, parameter, precision
from mentored.reference.numbers import (
    DIGITS,
    ONE,
    ZERO,
    Vector,
    bits_for,
    exp,
    log,
    normalised,
    power,
    shortened,
)
from mentored.reference.sample import Rows, Sample, mean, rescaled_logits, table
from mentored.spec.errors import MentoredError
from mentored.spec.probabilities import listed

__all__ = [
    "Bound",
    "Ensemble",
    "best_order",
    "clamped_edge",
    "greedy_order",
    "mentoring_loss",
    "models_needed",
    "rescaled",
    "swap_limit",
]

_MOST_MODELS_TO_ORDER = 7


class Bound(NamedTuple):
    """A quantity, and the most that a theorem allows it to be."""

    value: Fraction
    limit: Fraction


class Ensemble:
    """Models boosted in the order given: the paper's (33) to (37).

    A model whose edge is negative is flipped, logits and margins alike. `weights` has one more
    row than there are models. All of these are rational when the logits are, but `coefficients`.
    """

    def __init__(
        self, logits: object, good: object, weights: object = None, *, digits: int = DIGITS
    ) -> None:
        self._digits = precision(digits)
        self._bits = bits = bits_for(self._digits)
        self._sample = Sample(good, weights)
        self._logits = _models(logits)
        rounds = _rounds(self._sample.weights, map(self._sample.margins, self._logits), bits)
        self.weights = (self._sample.weights, *(step.weights for step in rounds))
        self.margins = tuple(step.margins for step in rounds)
        self.edges = tuple(step.edge for step in rounds)
        self.flipped = tuple(step.flipped for step in rounds)
        self.coefficients = tuple(log((1 + edge) / (1 - edge), bits) / 4 for edge in self.edges)
        self.advantage = _advantage(rounds)

    @property
    def exponents(self) -> Vector:
        """cₜ/Σc: each model's exponent in the ensemble."""
        self._need_an_edge()
        return normalised(self.coefficients)

    @property
    def largest_margin(self) -> Fraction:
        """⅔ Σμ²/Σμ: the greatest θ = log ρ that Theorems 4.2 and 4.8 cover."""
        self._need_an_edge()
        return 2 * self.advantage / (3 * sum(self.edges))

    def distributions(self) -> Rows:
        """The boosted output on each example: ∝ Π pₜ to the power of its exponent."""
        signed = tuple(
            -e if flip else e for e, flip in zip(self.exponents, self.flipped, strict=True)
        )
        return tuple(
            _softmax([mean(signed, token) for token in zip(*example, strict=True)], self._bits)
            for example in zip(*self._logits, strict=True)
        )

    def error(self, margin: object = None) -> Bound:
        """Theorem 4.2: the weight of examples with y·log(ensemble) ≤ margin, and exp(−Σμ²/6)."""
        theta, exponents = self._margin(margin), self.exponents
        examples = zip(*self.margins, strict=True)
        return self._bound(2 * mean(exponents, margins) <= theta for margins in examples)

    def mentored_error(self, odds: object, margin: object = None) -> Bound:
        """Theorem 4.8, for a target then a drafter, and the clamp at `odds[i]` on example i.

        It bounds the weight of examples with y·log π ≤ margin + 2 log min(kε^α, 1/k).
        """
        if len(self.edges) != 2 or any(self.flipped) or not all(self.edges):
            raise MentoredError("this needs two models, the target first, with edges above 0")
        theta, alpha, bits = self._margin(margin), self.exponents[1], self._bits
        levels = listed(odds, "odds")
        if len(levels) != len(self._sample.good):
            raise MentoredError(
                f"there are {len(self._sample.good)} examples but {len(levels)} odds"
            )
        logs, allowances = [], []
        for level, *rows in zip(levels, *self._logits, strict=True):
            q, p = (_softmax(row, bits) for row in rows)
            solution = Curve(p, q, digits=self._digits).at_odds(level)
            log_k = log((1 + exact(solution.a, "a")) / (1 - solution.b), bits) / 2
            epsilon = min(min(x / y, y / x) for x, y in zip(p, q, strict=True))
            logs.append(tuple(log(mass, bits) for mass in solution.distribution))
            allowances.append(theta + 2 * min(log_k + alpha * log(epsilon, bits), -log_k))
        examples = zip(self._sample.contrasts(tuple(logs)), allowances, strict=True)
        return self._bound(contrast <= allowance for contrast, allowance in examples)

    def _margin(self, margin: object) -> Fraction:
        if margin is None:
            return self.largest_margin
        theta = parameter(margin, "the margin", -math.inf)
        if theta > self.largest_margin:
            raise MentoredError(f"the bound needs a margin ≤ {float(self.largest_margin):.6g}")
        return theta

    def _bound(self, wrong: Iterable[bool]) -> Bound:
        value = mean(self._sample.weights, tuple(map(Fraction, wrong)))
        return Bound(value, exp(-self.advantage / 6, self._bits))

    def _need_an_edge(self) -> None:
        if not self.advantage:
            raise MentoredError("every edge is 0, so there is no ensemble")


def rescaled(logits: object, *, digits: int = DIGITS) -> Rows:
    """softmax(h/h∞) on each example, for one model: the outputs that the bounds are about."""
    bits = bits_for(precision(digits))
    return tuple(_softmax(row, bits) for row in rescaled_logits(logits, "logits"))


def models_needed(edge: object, error: object) -> int:
    """⌈6 log(1/error)/edge²⌉ models with at least this edge reach this error: the paper's (41)."""
    edge, error = parameter(edge, "edge", 0, 1), parameter(error, "error", 0, 1)
    if not edge or not error:
        raise MentoredError("the edge and the error must be above 0")
    return math.ceil(-6 * log(error, bits_for(DIGITS)) / edge**2)


def clamped_edge(
    target_edge: object, draft_edge: object, share: object, *, digits: int = DIGITS
) -> Fraction:
    """The paper's (49): min(draft_edge, tanh(share · artanh target_edge)), with share = ϱε."""
    first, second = _edge(target_edge, 0), _edge(draft_edge, 0)
    share = parameter(share, "share", 0, 1)
    odds = power((1 + first) / (1 - first), share, bits_for(precision(digits)))
    return min(second, (odds - 1) / (odds + 1))


def greedy_order(logits: object, good: object, weights: object = None) -> tuple[int, ...]:
    """The order that always takes the model with the largest edge next."""
    sample = Sample(good, weights)
    left = dict(enumerate(map(sample.margins, _models(logits))))
    current, order = sample.weights, []
    while left:
        edges = {model: abs(mean(current, margins)) for model, margins in left.items()}
        order.append(max(edges, key=edges.__getitem__))
        current = _rounds(current, [left.pop(order[-1])], bits_for(DIGITS))[0].weights
    return tuple(order)


def best_order(logits: object, good: object, weights: object = None) -> tuple[int, ...]:
    """The order with the greatest advantage, found by trying all. It may beat the greedy one."""
    sample = Sample(good, weights)
    margins = [*map(sample.margins, _models(logits))]
    if len(margins) > _MOST_MODELS_TO_ORDER:
        raise MentoredError(f"at most {_MOST_MODELS_TO_ORDER} models can be tried in every order")

    def advantage(order: tuple[int, ...]) -> Fraction:
        return _advantage(_rounds(sample.weights, [margins[t] for t in order], bits_for(DIGITS)))

    return max(permutations(range(len(margins))), key=advantage)


def swap_limit(edge: object, other_edge: object) -> Fraction:
    """Lemma 6.4, for two candidates with edge > |other_edge|.

    Taking the weaker first wins iff their margins' covariance is strictly between 0 and this.
    """
    mu, nu = _edge(edge, -1), _edge(other_edge, -1)
    return 2 * mu * nu * (1 - mu**2) * (1 - nu**2) / (1 - mu**2 * nu**2)


def mentoring_loss(
    pis: object, targets: object, good: object, weights: object = None, *, digits: int = DIGITS
) -> Bound:
    """Mentoring as one round of boosting, on real outputs with one good token an example.

    The loss L(π) is the mean odds against the good token. Its limit is
    L(q)·((1 − γ)K + (1 + γ)/K)/2, where K is the most that π moves any odds and γ is its edge.
    """
    sample, bits = Sample(good, weights), bits_for(precision(digits))
    mentored, plain = (
        [distribution(row, what) for row in sample.check(table(rows, what))]
        for rows, what in ((pis, "pis"), (targets, "targets"))
    )
    if len(mentored[0]) != len(plain[0]) or not all(map(all, mentored + plain)):
        raise MentoredError("pis and targets must be above 0, over the same tokens")
    if any(len(tokens) > 1 for tokens in sample.good):
        raise MentoredError("this needs exactly one good token for each example")
    against, changes = [], []  # the target's odds against each good token, and π's factor on them
    most = ONE
    for weight, (y,), pi, q in zip(sample.weights, sample.good, mentored, plain, strict=True):
        ratios = [mass / base for mass, base in zip(pi, q, strict=True)]
        most = max(most, max(ratios) / min(ratios))
        against += [weight * q[j] / q[y] for j in range(len(q)) if j != y]
        changes += [ratios[j] / ratios[y] for j in range(len(q)) if j != y]
    loss = mean(tuple(against), tuple(changes))
    if most == 1:
        return Bound(loss, loss)
    edge = -mean(normalised(against), tuple(log(c, bits) for c in changes)) / log(most, bits)
    return Bound(loss, sum(against) * ((1 - edge) * most + (1 + edge) / most) / 2)


class _Round(NamedTuple):
    edge: Fraction
    flipped: bool
    margins: Vector
    weights: Vector  # those of the next round


def _rounds(weights: Vector, models: Iterable[Vector], bits: int) -> list[_Round]:
    rounds = []
    for margins in models:
        edge = shortened(mean(weights, margins), bits)
        if flipped := edge < 0:
            edge, margins = -edge, tuple(-z for z in margins)
        if edge >= 1:
            raise MentoredError("a model has an edge of 1, which leaves nothing to boost")
        examples = zip(weights, margins, strict=True)
        weights = tuple(shortened(w * (1 - edge * z) / (1 - edge**2), bits) for w, z in examples)
        rounds.append(_Round(edge, flipped, margins, weights))
    return rounds


def _advantage(rounds: list[_Round]) -> Fraction:
    return sum((step.edge**2 for step in rounds), ZERO)


def _models(logits: object) -> list[Rows]:
    models = [rescaled_logits(h, f"logits[{t}]") for t, h in enumerate(listed(logits, "logits"))]
    if len({len(model[0]) for model in models}) != 1:
        raise MentoredError("logits must hold at least one model, and all over the same tokens")
    return models


def _softmax(row: Iterable[Fraction], bits: int) -> Vector:
    return normalised(exp(logit, bits) for logit in row)


def _edge(value: object, least: int) -> Fraction:
    edge = parameter(value, "an edge", least, 1)
    if abs(edge) == 1:
        raise MentoredError("an edge of 1 leaves nothing to boost")
    return edge
