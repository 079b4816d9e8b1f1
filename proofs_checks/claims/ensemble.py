"""Section 4.3: the geometric ensemble under a budget in total variation."""

from collections.abc import Iterable
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

import mpmath
from hypothesis import strategies as st

from mentored.proofs_checks.claim import Evidence, Panel, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import (
    SHARES,
    TOLERANCE,
    excess,
    in_box,
    law,
    ratios,
)
from mentored.proofs_checks.claims.helpers.intervals import below, interval, intervals
from mentored.proofs_checks.claims.helpers.samples import Sample, rounds, samples, scaled
from mentored.proofs_checks.strategies import Pair, pairs
from mentored.proofs_checks.trial import real
from mentored.reference.boosting import clamped_edge, rescaled
from mentored.reference.total_variation import geometric, geometric_is_optimal
from mentored.report.plots import chart

TOPIC = Topic(
    "The geometric ensemble",
    order=62,
    about=r"""$v_\alpha \propto p^\alpha q^{1 - \alpha}$, with normaliser $Z$. Definition 4.6 has
    $\varepsilon = \min_i \min(p_i/q_i, q_i/p_i)$ and $1 + \varrho = \min_i \max(p_i/q_i, q_i/p_i)$,
    or anything smaller. Theorem 4.7 clamps the draft's edge by (49) and takes
    $\alpha = c_2/(c_1 + c_2)$, which is $\varrho\varepsilon/(1 + \varrho\varepsilon)$ when that
    clamp is active. A counterexample that gives only $p$ and $q$ has it active; one
    that gives logits lists the target's first.""",
)

_TILTED = st.tuples(pairs(3, 5, ties=False), SHARES)


def _log_t(t: Any, z: Any) -> Any:
    return mpmath.log(z) if t == 1 else (z ** (1 - t) - 1) / (1 - t)


def _exp_t(t: Any, z: Any) -> Any:
    return mpmath.exp(z) if t == 1 else max(0, 1 + (1 - t) * z) ** (1 / (1 - t))


def _bars(pair: Pair, alpha: Fraction) -> list[Any]:
    """The terms of (43) and (123)."""
    return [real(1 / z) ** real((z > 1) - alpha) for z in ratios(*pair)]


@TOPIC.claim(
    "ensemble.sufficient",
    source="Lemma 4.5",
    statement=r"""Let $i$ maximise (43), and $M = \max \min(p/q, q/p)$. The ensemble lies between
    $p$ and $q$ if $\exp_\alpha \mathrm{E}_p \log_\alpha(q/p) \ge M$ where $p_i > q_i$, or if
    $\exp_{1 - \alpha} \mathrm{E}_q \log_{1 - \alpha}(p/q) \ge M$ where $p_i < q_i$.""",
    evidence=Evidence.FLOATING,
    code=[geometric],
    strategy=_TILTED,
)
def sufficient(case: tuple[Pair, Fraction], trial: Trial) -> None:
    (p, q), alpha = case
    bars = _bars(*case)
    worst = bars.index(max(bars))
    t, under, other = (alpha, p, q) if p[worst] > q[worst] else (1 - alpha, q, p)
    logs = [_log_t(real(t), real(z)) for z in ratios(other, under)]
    closest = max(min(z, 1 / z) for z in ratios(p, q))
    if _exp_t(real(t), mpmath.fdot(map(real, under), logs)) > real(closest + TOLERANCE):
        trial.require(in_box(geometric(p, q, alpha), p, q), "the ensemble leaves the box")


class _Setting(NamedTuple):
    """Theorem 4.7's quantities, as intervals."""

    p: list[Any]
    q: list[Any]
    share: Any  # ϱε
    ensemble: list[Any]
    edges: list[Any]  # μ₁ and the clamped μ₂, if the case has logits


def _least(values: Iterable[Any]) -> Any:
    values = list(values)
    return intervals.mpf([min(x.a for x in values), min(x.b for x in values)])


def _normalised(weights: list[Any]) -> list[Any]:
    return [weight / sum(weights) for weight in weights]


def _log_odds(edge: Any) -> Any:
    return intervals.log((1 + edge) / (1 - edge))


def _tanh(x: Any) -> Any:
    return 1 - 2 / (intervals.exp(2 * x) + 1)


def _setting(case: Pair | Sample) -> _Setting:
    """From outputs, with (49) active, or from a sample's first example. It uses no reference."""
    if isinstance(case, Pair):
        p, q = ([interval(x) for x in values] for values in case)
    else:
        rows = (scaled(model)[0] for model in case.logits)
        q, p = (_normalised([intervals.exp(interval(x)) for x in row]) for row in rows)
    nearness = [_least([x / y, y / x]) for x, y in zip(p, q, strict=True)]
    share = (_least(1 / x for x in nearness) - 1) * _least(nearness)
    alpha, edges = share / (1 + share), []
    if isinstance(case, Sample):
        first, second = (interval(step.edge) for step in rounds(case))
        edges = [first, _least([second, _tanh(share * _log_odds(first) / 2)])]
        alpha = _log_odds(edges[1]) / sum(map(_log_odds, edges))
    weights = [y * (x / y) ** alpha for x, y in zip(p, q, strict=True)]
    return _Setting(p, q, share, _normalised(weights), edges)


def _one_example(target: tuple[int, ...], draft: tuple[int, ...]) -> Sample:
    return Sample([[target], [draft]], [(0,)], [Fraction(1)])


@TOPIC.claim(
    "ensemble.optimal_as_printed",
    source="Theorem 4.7",
    statement=r"""With $\alpha$ from (48) and (49), the ensemble $v_\alpha$ is optimal for
    total variation, so by Theorem 3.4 it lies between $p$ and $q$.""",
    evidence=Evidence.INTERVAL,
    counterexamples=[
        Pair(law("0.05 0.25 0.7"), law("0.5 0.3 0.2")),
        _one_example((1, -1, 0), (1, 1, -1)),
    ],
    repaired_by="ensemble.optimal",
    spares=r"""Theorem 4.8 is about the clamp, not the geometric ensemble, and stands. So does
    Lemma 4.5.""",
)
def optimal_as_printed(case: Pair | Sample, trial: Trial) -> None:
    p, q, _, ensemble, _ = _setting(case)
    for token, (v, x, y) in enumerate(zip(ensemble, p, q, strict=True), 1):
        below(trial, v, -_least([-x, -y]), f"v, against max(p, q), at token {token}")


@TOPIC.claim(
    "ensemble.optimal",
    source="Theorem 4.7, repaired",
    statement=r"""$v_\alpha$ is optimal for total variation exactly when (123) holds:
    $$Z \ge \max_i p_i^\alpha q_i^{1 - \alpha}/\max(p_i, q_i)$$ Where it does not, the rule
    `boosted` takes the nearest law that is (`tv.carving`).""",
    evidence=Evidence.FLOATING,
    code=[geometric, geometric_is_optimal],
    strategy=_TILTED,
)
def optimal(case: tuple[Pair, Fraction], trial: Trial) -> None:
    (p, q), alpha = case
    weights = [real(y) * real(x / y) ** real(alpha) for x, y in zip(p, q, strict=True)]
    trial.close(geometric(p, q, alpha), _normalised(weights), TOLERANCE, "the ensemble")
    if abs(room := sum(weights) - max(_bars(*case))) > real(TOLERANCE):
        trial.equal(geometric_is_optimal(p, q, alpha), room > 0, "the verdict")


@TOPIC.claim(
    "ensemble.distance_as_printed",
    source="Theorem 4.7",
    statement=r"""Equation (50), $\mathrm{TV}(v_\alpha, q) \le \varrho\varepsilon$, for any $p$ and
    $q$ that Definition 4.6 allows.""",
    evidence=Evidence.INTERVAL,
    counterexamples=[Pair(law("0.001 0.999"), law("0.5 0.5"))],
    repaired_by="ensemble.distance",
    spares=r"""The bound stands for rescaled outputs on the sample, which the boosting results are
    about.""",
)
def distance_as_printed(pair: Pair, trial: Trial) -> None:
    _, q, share, ensemble, _ = _setting(pair)
    distance = sum(abs(v - y) for v, y in zip(ensemble, q, strict=True)) / 2
    below(trial, distance, share, "TV(v, q), against ϱε")


@TOPIC.claim(
    "ensemble.distance",
    source="Theorem 4.7, repaired",
    statement=r"""For any $p$, $q$ and $\alpha$,
    $\mathrm{TV}(v_\alpha, q) \le \tanh(\alpha \log(1/\varepsilon)/2)$.""",
    evidence=Evidence.FLOATING,
    code=[geometric],
    strategy=st.tuples(pairs(ties=False), SHARES),
)
def distance(case: tuple[Pair, Fraction], trial: Trial) -> None:
    (p, q), alpha = case
    span = mpmath.log(real(max(max(z, 1 / z) for z in ratios(p, q))))
    share = real(excess(geometric(p, q, alpha), q)) / mpmath.tanh(real(alpha) * span / 2)
    trial.at_most(share, 1, "TV as a share of its bound", tolerance=TOLERANCE, slack=True)


@TOPIC.claim(
    "ensemble.distance_rescaled",
    source="Theorem 4.7, repaired",
    statement=r"""Equation (50) holds for the rescaled outputs on the sample, where $\log(p/q)$
    spans at most 4. Checked at the largest $\alpha$ that (49) allows.""",
    evidence=Evidence.FLOATING,
    code=[geometric, rescaled],
    strategy=samples(most_models=2, most_examples=2),
)
def distance_rescaled(sample: Sample, trial: Trial) -> None:
    if not rounds(sample):
        return
    q, p = (rescaled(model)[0] for model in sample.logits)
    nearness = [min(z, 1 / z) for z in ratios(p, q)]
    if (share := (1 / max(nearness) - 1) * min(nearness)) > TOLERANCE:
        spent = excess(geometric(p, q, share / (1 + share)), q)
        trial.at_most(spent / share, 1, "TV as a share of ϱε", slack=True)


@TOPIC.claim(
    "ensemble.advantage_as_printed",
    source="Theorem 4.7",
    statement=r"""The advantage $\mu_1^2 + \mu_2^2$ is at least
    $(1 + \varrho^2\varepsilon^2)\mu_1^2$.""",
    evidence=Evidence.INTERVAL,
    counterexamples=[_one_example((1, 0), (10, 9))],
    repaired_by="ensemble.advantage",
    spares=r"""The bound stands whenever the clamp (49) is active. Theorem 4.2 does not need
    it.""",
)
def advantage_as_printed(sample: Sample, trial: Trial) -> None:
    _, _, share, _, (first, second) = _setting(sample)
    below(
        trial, (1 + share**2) * first**2, first**2 + second**2, "the bound, against the advantage"
    )


@TOPIC.claim(
    "ensemble.advantage",
    source="Theorem 4.7, repaired",
    statement=r"""That bound on the advantage holds exactly when the draft's second-round edge is at
    least $\varrho\varepsilon\mu_1$, and so whenever the clamp (49) is active. The cases are a grid
    of both edges and $\varrho\varepsilon$, in twelfths.""",
    evidence=Evidence.FLOATING,
    code=[clamped_edge],
    cases=lambda: product([Fraction(n, 12) for n in range(1, 12)], repeat=3),
)
def advantage(case: tuple[Fraction, Fraction, Fraction], trial: Trial) -> None:
    first, draft_edge, share = case
    second = clamped_edge(*case)
    cap = mpmath.tanh(real(share) * mpmath.atanh(real(first)))
    trial.close(second, min(real(draft_edge), cap), TOLERANCE, "the clamped edge")
    promised = first**2 + second**2 >= (1 + share**2) * first**2
    trial.equal(promised, draft_edge >= share * first, "whether the bound holds")


@TOPIC.exhibit(
    "tempered",
    "Figure 3, redrawn",
    r"""The tempered logarithm and exponential (42) of Lemma 4.5. At $t = 1$ they are the usual
    ones.""",
)
def tempered_pictures() -> list[Panel]:
    figures: list[Panel] = []
    for name, function, start in (("log", _log_t, 0.02), ("exp", _exp_t, -2.5)):
        figure, axes = chart("z", f"tempered {name}")
        points = [start + step / 25 for step in range(101)]
        for t in (0, 0.25, 0.5, 0.75, 1):
            values = [float(function(t, z)) for z in points]
            axes.plot(points, values, linewidth=1 + t, label=f"t = {t}")
        axes.legend(fontsize=8)
        figures.append(figure)
    return figures
