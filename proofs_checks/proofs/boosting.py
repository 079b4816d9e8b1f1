"""The steps of the boosting analysis that need no logarithm."""

from fractions import Fraction
from math import prod
from typing import Any

from hypothesis import strategies as st

from mentored.proofs_checks.claims.helpers.definitions import SHARES, law
from mentored.proofs_checks.claims.helpers.samples import (
    Sample,
    barely_useful,
    candidates,
    margins,
    moment,
    rounds,
    samples,
    with_margins,
)
from mentored.proofs_checks.proofs.proof import Hence, Induction, Proof
from mentored.reference.boosting import Ensemble, swap_limit

_SAMPLE = with_margins([[1, 1, -1, -1], [1, -1, 1, -1]], law("1/2 1/4 1/8 1/8"))
_ROUND = ["w >= 0 and -1 <= z <= 1", "Σ(w) == 1 and μ == Σ(w * z) and -1 < μ < 1"]
_UPDATE = "w2 == w * (1 - μ * z) / (1 - μ**2)"
_CLEARED = ["1 - μ**2 > 0", "(1 - μ**2) * w2 == w * (1 - μ * z)"]


def round_tie(sample: Sample) -> dict[str, Any] | None:
    if not rounds(sample):
        return None
    found = Ensemble(*sample)
    first = {"w": found.weights[0], "z": found.margins[0], "μ": found.edges[0]}
    return {**first, "w2": found.weights[1], "z2": found.margins[1], "μ2": found.edges[1]}


UPDATE = Proof(
    over="example",
    indexed="w z w2",
    constants="μ",
    given=[*_ROUND, _UPDATE],
    steps=[*_CLEARED, "μ * z <= 1", Induction("(1 - μ**2) * Σ(w2) == Σ(w) - μ * Σ(w * z)")],
    shows=["w2 >= 0", "Σ(w2) == 1"],
    left_to_prose="That a margin lies in [−1, 1], as half the difference of two means of numbers"
    " that do.",
    wrong="Σ(w * (1 - μ * z)) == 1",
    tie=round_tie,
    strategy=samples(most_models=2),
    example=_SAMPLE,
)

RECURRENCE = Proof(
    over="example",
    indexed="w z w2 z2",
    constants="μ μ2",
    given=[*_ROUND, _UPDATE, "μ2 == Σ(w2 * z2)"],
    steps=[
        *_CLEARED,
        "(1 - μ**2) * w2 * z2 == w * z2 - μ * w * z * z2",
        Induction("(1 - μ**2) * Σ(w2 * z2) == Σ(w * z2) - μ * Σ(w * z * z2)"),
    ],
    shows=["μ2 == (Σ(w * z2) - μ * Σ(w * z * z2)) / (1 - μ**2)"],
    left_to_prose="Nothing.",
    wrong="μ2 == Σ(w * z2)",
    tie=round_tie,
    strategy=samples(most_models=2),
    example=_SAMPLE,
)


def unravelled_tie(sample: Sample) -> dict[str, Any] | None:
    if not rounds(sample):
        return None
    found = Ensemble(*sample)
    weights, z = ([row[0] for row in rows] for rows in (found.weights, found.margins))
    steps = {"before": weights[:-1], "after": weights[1:], "z": z, "μ": found.edges}
    return {**steps, "first": weights[0], "last": weights[-1]}


UNRAVELLED = Proof(
    over="round",
    indexed="before after z μ",
    constants="first last",
    given=[
        "before > 0 and -1 < μ < 1",
        "after == before * (1 - μ * z) / (1 - μ**2)",
        "last == first * Π(after / before)",
    ],
    steps=[
        "1 - μ**2 > 0",
        "after / before * (1 - μ**2) == 1 - μ * z",
        Induction("Π(after / before) * Π(1 - μ**2) == Π(1 - μ * z)"),
    ],
    shows=["last * Π(1 - μ**2) == first * Π(1 - μ * z)"],
    left_to_prose="That the ratios of one example's successive weights telescope.",
    wrong="last == first * Π(1 - μ * z)",
    tie=unravelled_tie,
    strategy=samples(most_models=4),
    example=_SAMPLE,
)


def markov_tie(sample: Sample) -> dict[str, Any] | None:
    if not rounds(sample):
        return None
    found = Ensemble(*sample)
    examples = list(zip(*found.margins, strict=True))
    losses = [prod(1 - mu * z for mu, z in zip(found.edges, zs, strict=True)) for zs in examples]
    wrong = [int(2 * moment(found.exponents, zs) <= found.largest_margin) for zs in examples]
    if not any(wrong):
        return None
    least = min(loss for loss, errs in zip(losses, wrong, strict=True) if errs)
    constants = {"Q": prod(1 - mu**2 for mu in found.edges), "error": found.error().value}
    weights = {"first": found.weights[0], "last": found.weights[-1]}
    return {**constants, **weights, "loss": losses, "errs": wrong, "least": least}


MARKOV = Proof(
    over="example",
    indexed="first last loss errs",
    constants="Q least error",
    given=[
        "first >= 0 and loss >= 0 and last * Q == first * loss",
        "errs == 0 or errs == 1 and loss >= least",
        "Σ(last) == 1 and least > 0 and error == Σ(first * errs)",
    ],
    steps=["least * first * errs <= last * Q", Induction("least * Σ(first * errs) <= Q * Σ(last)")],
    shows=["error <= Q / least"],
    left_to_prose="The first hypothesis is `boosting.unravelled`, and the last weights sum to 1 by"
    " `boosting.update`. Bounding `least` and Q by exponentials, which ends the paper's proof of"
    " Theorem 4.2, needs logarithms and is only tested.",
    wrong="error > Q / least",
    tie=markov_tie,
    strategy=samples() | barely_useful(),
    example=_SAMPLE,
)

_LIMIT = "ρ == 2 * μ * ν * (1 - μ**2) * (1 - ν**2) / (1 - μ**2 * ν**2)"


def swap_tie(sample: Sample) -> dict[str, Any] | None:
    swapped = sample._replace(logits=sample.logits[::-1])
    if not (rounds(sample) and rounds(swapped)):
        return None
    first, second = margins(sample, 0), margins(sample, 1)
    mu, nu = moment(sample.weights, first), moment(sample.weights, second)
    if mu <= abs(nu):
        return None
    edges = {"μ": mu, "ν": nu, "cov": moment(sample.weights, first, second) - mu * nu}
    factors = {"k1": mu / (1 - mu**2), "k2": nu / (1 - nu**2)}
    advantages = {"greedy": Ensemble(*sample).advantage, "swapped": Ensemble(*swapped).advantage}
    return {**edges, **advantages, **factors, "ρ": swap_limit(mu, nu)}


SWAP = Proof(
    constants="μ ν cov ρ k1 k2 greedy swapped",
    given=[
        "greedy == μ**2 + (ν - k1 * cov)**2 and swapped == ν**2 + (μ - k2 * cov)**2",
        _LIMIT,
        "abs(ν) < μ < 1 and k1 == μ / (1 - μ**2) and k2 == ν / (1 - ν**2)",
    ],
    steps=[
        Hence("ρ * (k1**2 - k2**2) == 2 * (ν * k1 - μ * k2)", lines=2),
        Hence("abs(k2) < k1", lines=2),
        "swapped - greedy == (k1**2 - k2**2) * cov * (ρ - cov)",
    ],
    shows=[Hence("(swapped > greedy) == (0 < cov < ρ or ρ < cov < 0)", lines=2)],
    left_to_prose="That `correlation.recurrence` makes the second edge ν − k1·cov, or μ − k2·cov"
    " after the swap.",
    wrong="swapped <= greedy",
    tie=swap_tie,
    strategy=candidates(),
    example=with_margins([[1, 1, -1, -1], [1, -1, 1, -1]], law("0.762 0.063 0.058 0.117")),
)


def limit_tie(case: tuple[Fraction, Fraction]) -> dict[str, Any]:
    mu, share = case
    return {"μ": mu, "ν": mu * share, "x": mu * mu * share, "ρ": swap_limit(mu, mu * share)}


LIMIT = Proof(
    constants="μ ν ρ x",
    given=["0 < ν < μ < 1 and x == μ * ν", _LIMIT],
    steps=[
        "0 < x < 1",
        "ρ * (1 - x**2) == 2 * x * ((1 - x)**2 - (μ - ν)**2)",
        "0 < x < 1 and 0 < ρ * (1 + x) < 2 * x * (1 - x)",
    ],
    shows=[Hence("0 < ρ < 6 and (6 - ρ)**2 > 32")],
    left_to_prose="Nothing: the conclusion is ρ < 6 − 4√2, written without the root.",
    wrong="ρ < 34 / 100",
    tie=limit_tie,
    strategy=st.tuples(SHARES, SHARES),
    example=(Fraction(65, 100), Fraction(64, 65)),
)
