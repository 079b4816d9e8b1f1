"""SMC-SD's weights are unbiased: along a block, over one draw, and through a resampling."""

from fractions import Fraction
from typing import Any

from hypothesis import strategies as st

from mentored.proofs_checks.claims.helpers.definitions import EXAMPLE, law
from mentored.proofs_checks.proofs.proof import Induction, Proof
from mentored.proofs_checks.strategies import MarkovModel, Pair, distributions, model_pairs, pairs
from mentored.reference import smc
from mentored.reference.swarm import multinomial_resamplings


def block_tie(case: tuple[tuple[MarkovModel, MarkovModel], list[int]]) -> dict[str, Any]:
    models, tokens = case
    p, q = ([model(tokens[:at])[token] for at, token in enumerate(tokens)] for model in models)
    return {"p": p, "q": q, "w": smc.weight(*models, tokens)}


BLOCK = Proof(
    over="position of the block",
    indexed="p q",
    constants="w",
    given=["p > 0", "w == Π(q / p)"],
    steps=["p * (q / p) == q", Induction("Π(p) * Π(q / p) == Π(q)")],
    shows=["Π(p) * w == Π(q)"],
    left_to_prose="That Π(p) and Π(q) are the block's probabilities under the two models. The bonus"
    " token is a position with p = q.",
    wrong="Π(q) * w == Π(p)",
    tie=block_tie,
    strategy=st.tuples(model_pairs(3), st.lists(st.integers(0, 2), min_size=1, max_size=5)),
    example=((MarkovModel({(): law("1/2 1/2")}), MarkovModel({(): law("3/4 1/4")})), [0, 1]),
)


def variance_tie(case: tuple[Pair, int]) -> dict[str, Any] | None:
    (p, q), bits = case
    if any(y and not x for x, y in zip(p, q, strict=True)):
        return None
    weights = [smc.weight(lambda _: p, lambda _: q, [i]) if x else 0 for i, x in enumerate(p)]
    event = [bits >> i & 1 for i in range(len(p))]
    mean = sum(y for y, inside in zip(q, event, strict=True) if inside)
    return {"p": p, "q": q, "w": weights, "A": event, "q_A": mean}


VARIANCE = Proof(
    over="string",
    indexed="p q w A",
    constants="q_A",
    where={"variance": "Σ(p * (w * A - q_A)**2)"},
    given=[
        "q >= 0 and w >= 0 and (A == 0 or A == 1)",
        "p > 0 and w == q / p or p == q == 0",
        "Σ(p) == 1 and q_A == Σ(q * A)",
    ],
    steps=[
        "p * w == q",
        "p * (w * A - q_A)**2 == q * w * A - 2 * q_A * q * A + q_A**2 * p",
        Induction("Σ(p * w * A) == Σ(q * A) and Σ(q * w * A) <= Σ(q * w)"),
        Induction("variance == Σ(q * w * A) - 2 * q_A * Σ(q * A) + q_A**2 * Σ(p)"),
    ],
    shows=["Σ(p * w * A) == q_A", "variance == Σ(q * w * A) - q_A**2 <= Σ(q * w)"],
    left_to_prose="That the mean of N independent draws has 1/N of one draw's variance, and that"
    " the sums may be infinite.",
    wrong="variance == Σ(q * w * A)",
    tie=variance_tie,
    strategy=st.tuples(pairs() | pairs(zeros=True), st.integers(1, 255)),
    example=(EXAMPLE, 0b0101),
)


def resampling_tie(case: tuple[tuple[Fraction, ...], list[int], bool]) -> dict[str, Any]:
    shares, values, multinomial = case
    weights, count = [3 * share for share in shares], len(shares)
    results = multinomial_resamplings(weights) if multinomial else smc.resampling_law(weights)
    copies = [sum(c * r.count(slot) for r, c in results.items()) for slot in range(count)]
    return {
        "w": weights,
        "copies": copies,
        "φ": values[:count],
        "N": count,
        "mean": Fraction(3, count),
    }


RESAMPLING = Proof(
    over="particle",
    indexed="w copies φ",
    constants="N mean",
    given=["N == Σ(1) and Σ(w) > 0 and N * mean == Σ(w)", "copies == N * w / Σ(w)"],
    steps=["copies * mean == w", Induction("mean * Σ(copies * φ) == Σ(w * φ)")],
    shows=["mean * Σ(copies * φ) == Σ(w * φ)"],
    left_to_prose="That expectation is linear, so only the mean number of copies matters.",
    wrong="Σ(copies * φ) == Σ(w * φ)",
    tie=resampling_tie,
    strategy=st.tuples(
        st.integers(2, 5).flatmap(lambda size: distributions(size, zeros=True)),
        st.lists(st.integers(-5, 5), min_size=5, max_size=5),
        st.booleans(),
    ),
    example=(EXAMPLE.draft, [1, 0, 2, 0], True),
)
