"""Section 6: targets with zeros, as top-k makes them."""

from fractions import Fraction
from typing import NamedTuple

from hypothesis import strategies as st

from mentored.proofs_checks.claim import OURS, Evidence, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import (
    CHI2,
    RATIONAL,
    REVERSE_CHI2,
    SHARES,
    TV,
    Generator,
    Law,
    law,
    overlap,
)
from mentored.proofs_checks.claims.helpers.rivals import Contest, contests, near
from mentored.proofs_checks.strategies import Pair, pairs, rules
from mentored.reference import Curve, mentor

TOPIC = Topic(
    "Targets with zeros",
    order=48,
    about=r"""Top-k, top-p and banned tokens give $q$ zeros. Let $m$ be the draft's mass on them,
    and $R = 1 - P$.""",
)


@st.composite
def masked_pairs(draw: st.DrawFn) -> Pair:
    """A target cut to its top k."""
    p, q = draw(pairs(3))
    best = sorted(range(len(q)), key=q.__getitem__)[draw(st.integers(1, len(q) - 1)) :]
    total = sum(q[i] for i in best)
    return Pair(p, tuple(x / total if i in best else Fraction(0) for i, x in enumerate(q)))


def _reach(pair: Pair) -> Fraction:
    """1 − m: no law on the target's support accepts more."""
    return sum((p for p, q in zip(*pair, strict=True) if q), Fraction(0))


class Escape(NamedTuple):
    pair: Pair
    f: Generator
    budget: Fraction
    pi: Law


_TOP_1 = Pair(law("1/2 1/2"), law("1 0"))


@TOPIC.claim(
    "support.as_printed",
    source="Lemma 6.1",
    statement="For every $f$, some optimum lives on the support of the masked target.",
    evidence=Evidence.EXACT,
    counterexamples=[
        Escape(_TOP_1, TV, Fraction(1, 4), law("3/4 1/4")),
        Escape(_TOP_1, REVERSE_CHI2, Fraction(1, 3), law("3/4 1/4")),
    ],
    repaired_by="support.optimal",
    spares=r"""The clamp is still optimal among the laws on the support, which are all that a
    decoder emits.""",
)
def as_printed(case: Escape, trial: Trial) -> None:
    (p, q), f, budget, pi = case
    if f.divergence(pi, q) <= budget:
        what = "the acceptance of this π within the budget, against the most on the support"
        trial.at_most(overlap(p, pi), _reach(case.pair), what)


@TOPIC.claim(
    "support.optimal",
    source="Lemma 6.1, repaired",
    statement=r"""Some optimum lives on the target's support if $f(z)/z \to \infty$, or while
    $R \ge m$. Rivals may put mass anywhere.""",
    evidence=Evidence.EXACT,
    code=[Curve.at_acceptance],
    strategy=contests(masked_pairs()),
)
def optimal(contest: Contest, trial: Trial) -> None:
    (p, q), rival = contest
    accepted, reach = overlap(p, rival), _reach(contest.pair)
    pi = Curve(p, q).at_acceptance(min(accepted, reach)).distribution
    trial.require(all(y or not x for x, y in zip(pi, q, strict=True)), "π leaves the support")
    if accepted > reach:
        trial.equal(CHI2.divergence(rival, q), float("inf"), "chi2 off the support")
        return
    trial.at_most(accepted, overlap(p, pi), "the rival's acceptance")
    for f in RATIONAL:
        trial.at_most(f.divergence(pi, q), f.divergence(rival, q), f"the clamp's {f}")
    trial.trivial(pi in (q, rival))


@st.composite
def _beyond(draw: st.DrawFn) -> Contest:
    pair = draw(masked_pairs())
    acceptance = 1 - draw(SHARES) * (1 - _reach(pair))
    best = Curve(*pair, beyond_support=True).at_acceptance(acceptance)
    return Contest(pair, draw(near(best.distribution)))


@TOPIC.claim(
    "support.beyond",
    source=OURS,
    statement=r"""For $R < m$ the unrestricted optimum is $\max(p, (1 - b)q)$ on the support and
    $p(1 - R/m)$ off it. The reference offers it as an option, and no decoder uses it.""",
    evidence=Evidence.EXACT,
    code=[Curve],
    strategy=_beyond(),
)
def beyond(contest: Contest, trial: Trial) -> None:
    (p, q), rival = contest
    rejected, outside = 1 - overlap(p, rival), 1 - _reach(contest.pair)
    if rejected >= outside:
        return
    solution = Curve(p, q, beyond_support=True).at_acceptance(1 - rejected)
    pi = [
        max(x, (1 - solution.b) * y) if y else x * (1 - rejected / outside)
        for x, y in zip(p, q, strict=True)
    ]
    trial.equal(solution.distribution, pi, "π")
    trial.equal([sum(pi), overlap(p, pi)], [1, 1 - rejected], "the mass and the acceptance")
    for f in RATIONAL:
        trial.at_most(f.divergence(pi, q), f.divergence(rival, q), f"the optimum's {f}")


@TOPIC.claim(
    "support.every_rule",
    source=OURS,
    statement="No rule gives mass to a token that the target rules out, or accepts less than"
    " lossless decoding.",
    evidence=Evidence.EXACT,
    code=[mentor],
    strategy=st.tuples(masked_pairs(), rules()),
)
def every_rule(case: tuple[Pair, str], trial: Trial) -> None:
    (p, q), rule = case
    pi = mentor(p, q, rule)
    trial.equal(sum(x for x, y in zip(pi, q, strict=True) if y), 1, "the mass on the support")
    trial.equal(sum(map(abs, pi)), 1, "the mass of π")
    trial.at_most(overlap(p, q), overlap(p, pi), "the lossless acceptance")
    trial.trivial(_reach(case[0]) == 1 or pi == q)
