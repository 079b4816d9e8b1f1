"""Section 3.1, and the lemmas that prepare the general solution."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import combinations_with_replacement, product

from hypothesis import strategies as st

from mentored.proofs_checks.claim import Evidence, Panel, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import (
    RATIONAL,
    SHARES,
    Generator,
    Law,
    acceptance_at,
    excess,
    generator,
    overlap,
)
from mentored.proofs_checks.claims.helpers.rivals import Scheme, schemes
from mentored.proofs_checks.proofs import verification as proofs
from mentored.proofs_checks.strategies import Pair, divergences, pairs
from mentored.reference import Curve, Solution, divergence
from mentored.report.plots import COLORS, GREY, chart

TOPIC = Topic(
    "The problem",
    order=10,
    about=r"""Draw a token from $p$, keep it with probability $r$, and otherwise draw from $s$.
    Mentored decoding maximises the acceptance $P = p \cdot r$ while the emitted law keeps
    $D_f(\pi \| q) \le D$.""",
)


def emitted(draft: Law, keep: Law, residual: Law) -> tuple[list[Fraction], Fraction]:
    """Equation (4), and the acceptance."""
    kept = [p * r for p, r in zip(draft, keep, strict=True)]
    acceptance = sum(kept, Fraction(0))
    return [k + (1 - acceptance) * s for k, s in zip(kept, residual, strict=True)], acceptance


TOPIC.proved(
    "problem.lossless",
    source="Leviathan et al.; Chen et al.",
    statement=r"""Lossless verification, $r = \min(1, q/p)$ and $s \propto (q - p)_+$, emits exactly
    $q$ and accepts with probability $1 - \mathrm{TV}(p, q)$. Zeros are allowed.""",
    code=[Solution],
    proof=proofs.LOSSLESS,
)


@TOPIC.claim(
    "problem.equivalence",
    source="Lemma 3.2",
    statement=r"""Optimising over $(r, s)$ and over $\pi$ is one problem. The choice
    $r = \min(1, \pi/p)$, $s \propto (\pi - p)_+$ emits $\pi$ with acceptance
    $1 - \mathrm{TV}(\pi, p)$, and no $(r, s)$ accepts more than that for the law that it emits.""",
    evidence=Evidence.EXACT,
    code=[Solution],
    strategy=st.tuples(schemes(), SHARES),
    proof=proofs.EQUIVALENCE,
)
def equivalence(case: tuple[Scheme, Fraction], trial: Trial) -> None:
    (pair, keep, residual), share = case
    solution = Curve(*pair).at_acceptance(acceptance_at(pair, share))
    pi, acceptance = emitted(pair.draft, solution.keep, solution.residual)
    trial.require(all(0 <= r <= 1 for r in solution.keep), "r is not a probability")
    trial.require(min(solution.residual) >= 0, "s is negative")
    trial.equal(sum(solution.residual), 1, "the mass of s")
    trial.equal(pi, solution.distribution, "the law that r and s emit")
    trial.equal(acceptance, 1 - excess(pi, pair.draft), "p·r")
    trial.equal(solution.acceptance, acceptance, "the acceptance")
    pi, acceptance = emitted(pair.draft, keep, residual)
    trial.at_most(acceptance, overlap(pair.draft, pi), "the acceptance of another (r, s)")
    trial.trivial(solution.acceptance == 1)


@TOPIC.claim(
    "problem.divergences",
    source="Table 1",
    statement=r"""Each named divergence is $\sum_i q_i f(\pi_i/q_i)$ for its generator in Table 1.
    Mass where $q = 0$ costs the limit of $f(z)/z$ per unit, as in (58).""",
    evidence=Evidence.FLOATING,
    code=[divergence],
    strategy=st.tuples(pairs(zeros=True), divergences()),
)
def named_divergences(case: tuple[Pair, str], trial: Trial) -> None:
    pair, name = case
    expected = generator(name).divergence(*pair)
    trial.close(divergence(*pair, name), expected, 1e-25, "the divergence")
    trial.trivial(pair.draft == pair.target)


def _intervals() -> Iterator[tuple[int, range, range]]:
    spans = [range(low, high + 1) for low, high in combinations_with_replacement(range(1, 7), 2)]
    return ((z, a, b) for z, a, b in product(range(8), spans, spans) if a[-1] < b[0])


@TOPIC.claim(
    "problem.clampset",
    source="Lemma 3.5",
    statement=r"""For intervals $A < B$, let $C$ be $\mathrm{clampset}(z, A, B)$, the values of $z$
    clamped between a point of $A$ and a point of $B$. Then
    $$\min(z, C) = z + \mathrm{minset}(0, B - z)$$
    $$(C - z)_+ = \mathrm{maxset}(0, A - z)$$
    where an empty set counts as $\{0\}$. We read (8) as the proof of Theorem 3.7 uses it, with $z$
    always added. The grid: whole numbers from 0 to 7.""",
    evidence=Evidence.EXHAUSTIVE,
    cases=_intervals,
)
def clampset(case: tuple[int, range, range], trial: Trial) -> None:
    z, lower, upper = case
    clamped = {max(low, min(z, high)) for low in lower for high in upper}
    minset = {high - z for high in upper if high <= z} or {0}
    maxset = {low - z for low in lower if low >= z} or {0}
    trial.equal({z + down + up for down in minset for up in maxset}, clamped, "the set (8)")
    trial.equal({min(z, x) for x in clamped}, {z + down for down in minset}, "the set (9)")
    trial.equal({max(0, x - z) for x in clamped}, maxset, "the set (10)")


@TOPIC.claim(
    "problem.slater",
    source="Lemma 3.6",
    statement=r"""Under Assumption 3.3 some $(r, s)$ meets every inequality strictly: $0 < r < 1$,
    $s > 0$ and $D_f < D$. The check builds the point (63) around a $\pi$ that spends half the
    budget.""",
    evidence=Evidence.EXACT,
    code=[Curve.at_budget],
    strategy=st.tuples(pairs(ties=False), st.sampled_from(RATIONAL), SHARES),
    effort=0.5,
)
def slater(case: tuple[Pair, Generator, Fraction], trial: Trial) -> None:
    (p, q), f, share = case
    budget = share * f.divergence(p, q)
    pi = Curve(p, q).at_budget(f.name, budget / 2).distribution
    delta = min(min(x, y) / (x + y) for x, y in zip(p, pi, strict=True)) / 2
    keep = [delta * (x + y) / x for x, y in zip(p, pi, strict=True)]
    residual = [((1 - delta) * y - delta * x) / (1 - 2 * delta) for x, y in zip(p, pi, strict=True)]
    trial.require(all(0 < r < 1 for r in keep) and min(residual) > 0, "a bound is not strict")
    trial.equal(sum(residual), 1, "the mass of s")
    trial.require(f.divergence(emitted(p, keep, residual)[0], q) < budget, "D_f is not below D")


@TOPIC.exhibit(
    "clampset",
    "Figure 2, redrawn",
    r"""The set $\mathrm{clampset}(z, A, B)$, in orange, as $z$ moves along the line. It is the
    single point $z$ between the intervals, and a range elsewhere.""",
)
def clampset_picture() -> list[Panel]:
    figure, axes = chart("z", "clampset(z, A, B)", size=(5.2, 3.3))
    lower, upper = (1.0, 2.5), (4.5, 6.0)
    points = [step / 2 for step in range(15)]
    ends = [
        [max(low, min(z, high)) for z in points] for low, high in zip(lower, upper, strict=True)
    ]
    for name, span in (("A", lower), ("B", upper)):
        axes.axhspan(*span, color=GREY, alpha=0.12, linewidth=0)
        axes.text(7.15, sum(span) / 2, name, va="center")
    axes.plot(points, points, color=GREY, linestyle=":", linewidth=1)
    axes.fill_between(points, ends[0], ends[1], color=COLORS[1], alpha=0.75, linewidth=2)
    axes.set(xlim=(0, 7), ylim=(0, 7))
    return [figure]
