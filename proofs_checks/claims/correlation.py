"""Section 6: what correlations between models do to the advantage."""

from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from hypothesis import strategies as st

from mentored.proofs_checks.claim import Evidence, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import law
from mentored.proofs_checks.claims.helpers.samples import (
    Sample,
    candidates,
    margins,
    moment,
    rounds,
    samples,
    with_margins,
)
from mentored.proofs_checks.proofs import boosting as proofs
from mentored.proofs_checks.trial import describe
from mentored.reference.boosting import Ensemble, best_order, greedy_order, swap_limit

TOPIC = Topic(
    "Correlated models",
    order=64,
    about=r"$E_t$ is the mean, under the weights of round $t$, of a product of models' margins.",
)


def _moments(sample: Sample) -> list[tuple[Fraction, Fraction, Fraction]]:
    """μₜ, Eₜ(t+1) and Eₜ(t, t+1) for every round but the last."""
    return [
        (
            now.edge,
            moment(now.weights, then.margins),
            moment(now.weights, now.margins, then.margins),
        )
        for now, then in pairwise(rounds(sample))
    ]


@TOPIC.claim(
    "correlation.recurrence",
    source="Equation 60",
    statement=r"""The next edge needs no weight update:
    $\mu_{t+1} = (E_t(t+1) - \mu_t E_t(t, t+1))/(1 - \mu_t^2)$.""",
    evidence=Evidence.EXACT,
    code=[Ensemble],
    strategy=samples(most_models=4),
    effort=0.5,
    proof=proofs.RECURRENCE,
)
def recurrence(sample: Sample, trial: Trial) -> None:
    if moments := _moments(sample):
        expected = [(alone - edge * both) / (1 - edge**2) for edge, alone, both in moments]
        trial.equal(Ensemble(*sample).edges[1:], expected, "the later edges")
        trial.trivial(len(sample.good) == 1)


class Correlated(NamedTuple):
    sample: Sample
    beta: Fraction
    delta: Fraction


def _check_growth(sample: Sample, delta: Fraction, trial: Trial) -> None:
    """Equation (61), for one round fewer than there are models."""
    *edges, _ = Ensemble(*sample).edges
    promised = edges[0] ** 2 * ((1 + delta) ** (2 * len(edges)) - 1) / (2 * delta + delta**2)
    trial.at_most(
        promised,
        sum(edge**2 for edge in edges),
        f"the bound at T = {len(edges)}, against the advantage",
    )


@TOPIC.claim(
    "correlation.growth_as_printed",
    source="Lemma 6.2",
    statement=r"""If $\mu_t > 0$, $E_t(t+1) \ge (1 - \beta)\mu_t$ and
    $E_t(t, t+1) \le 1 - \beta - (1 + \delta)\mu_t^2$ for $t \le T$, the advantage is at least
    $\mu_1^2((1 + \delta)^{2T} - 1)/(2\delta + \delta^2)$.""",
    evidence=Evidence.EXACT,
    code=[Ensemble],
    counterexamples=[
        Correlated(Sample([[(1, 0)]] * 3, [(0,)], law("1")), Fraction(0), Fraction(1, 2))
    ],
    repaired_by="correlation.growth",
    spares=r"""Equation 60, Lemma 6.4 and the bounds of Theorems 4.2 and 4.8 stand.""",
)
def growth_as_printed(case: Correlated, trial: Trial) -> None:
    sample, beta, delta = case
    if all(
        edge > 0 and alone >= (1 - beta) * edge and both <= 1 - beta - (1 + delta) * edge**2
        for edge, alone, both in _moments(sample)
    ):
        _check_growth(sample, delta, trial)


@st.composite
def complementary(draw: st.DrawFn) -> Sample:
    """Each model errs on an example of its own, so that their margins are anticorrelated."""
    count, right = draw(st.integers(5, 8)), st.integers(0, 3).map(lambda n: 1 - Fraction(n, 20))
    models = [
        [-1 if example == model else draw(right) for example in range(count)]
        for model in range(draw(st.integers(3, 4)))
    ]
    return with_margins(models, [Fraction(1, count)] * count)


@TOPIC.claim(
    "correlation.growth",
    source="Lemma 6.2, repaired",
    statement=r"""With the third premise $E_t(t, t+1) \le (1 + \delta)\mu_t^2 - \beta - \delta$,
    each edge is at least $1 + \delta$ times the last, and the printed bound holds. Each case takes
    the least $\beta$ and the greatest $\delta$ that it allows.""",
    evidence=Evidence.EXACT,
    code=[Ensemble],
    strategy=complementary(),
    effort=0.5,
)
def growth(sample: Sample, trial: Trial) -> None:
    moments = _moments(sample)
    if not moments or not all(edge for edge, _, _ in moments):
        return
    beta = max(Fraction(0), *(1 - alone / edge for edge, alone, _ in moments))
    delta = min((edge**2 - beta - both) / (1 - edge**2) for edge, _, both in moments)
    if delta > 0:
        for edge, following in pairwise(Ensemble(*sample).edges):
            trial.at_most((1 + delta) * edge, following, "(1 + δ)μ, against the next edge")
        _check_growth(sample, delta, trial)


_CORNERS = ((1, 1, -1, -1), (1, -1, 1, -1))
_NEAR_THE_LIMIT = with_margins(_CORNERS, law("0.762 0.063 0.058 0.117"))


class _Swap(NamedTuple):
    edge: Fraction
    other: Fraction
    covariance: Fraction
    wins: bool


def _swap(sample: Sample) -> _Swap | None:
    """What taking the second model first does, if the first is the greedy choice."""
    swapped = sample._replace(logits=sample.logits[::-1])
    if not (rounds(sample) and rounds(swapped)):
        return None
    first, second = margins(sample, 0), margins(sample, 1)
    edge, other = moment(sample.weights, first), moment(sample.weights, second)
    if edge <= abs(other):
        return None
    covariance = moment(sample.weights, first, second) - edge * other
    return _Swap(
        edge, other, covariance, Ensemble(*swapped).advantage > Ensemble(*sample).advantage
    )


@TOPIC.claim(
    "correlation.swap",
    source="Lemma 6.4",
    statement=r"""For two models with edges $\mu > |\nu|$, taking the weaker first gives the greater
    advantage exactly when the covariance of their margins lies strictly between 0 and
    $$\rho = 2\mu\nu(1 - \mu^2)(1 - \nu^2)/(1 - \mu^2\nu^2)$$""",
    evidence=Evidence.EXACT,
    code=[swap_limit, greedy_order, best_order],
    strategy=candidates(),
    cases=lambda: [_NEAR_THE_LIMIT],
    proof=proofs.SWAP,
)
def swap(sample: Sample, trial: Trial) -> None:
    if found := _swap(sample):
        low, high = sorted([Fraction(0), swap_limit(found.edge, found.other)])
        trial.equal(found.wins, low < found.covariance < high, "whether swapping wins")
        trial.equal(greedy_order(*sample), (0, 1), "the greedy order")
        trial.equal(best_order(*sample), (1, 0) if found.wins else (0, 1), "the best order")


@TOPIC.claim(
    "correlation.limit_as_printed",
    source="Lemma 6.4",
    statement=r"""The covariance below which taking the weaker model first wins is less than
    0.34. (The proof has 0.35.)""",
    evidence=Evidence.EXACT,
    code=[Ensemble],
    counterexamples=[_NEAR_THE_LIMIT],
    repaired_by="correlation.limit",
    misprint=True,
    spares=r"""The rest of the lemma, which says exactly when swapping wins, stands.""",
)
def limit_as_printed(sample: Sample, trial: Trial) -> None:
    if (found := _swap(sample)) and found.wins:
        edges = describe([float(found.edge), float(found.other)])
        failure = f"swapping wins at edges {edges} and covariance {float(found.covariance)}"
        trial.require(abs(found.covariance) < Fraction(34, 100), failure)


TOPIC.proved(
    "correlation.limit",
    source="Lemma 6.4, repaired",
    statement=r"""For $0 < \nu < \mu < 1$, the limit $\rho$ is below $6 - 4\sqrt{2}$, which is about
    0.3431.""",
    code=[swap_limit],
    proof=proofs.LIMIT,
)
