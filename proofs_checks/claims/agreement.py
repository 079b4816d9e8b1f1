"""Four implementations that share no code give the same answers.

torch and cvxpy are slow to load, so only the checks that use them do.
"""

import math
from collections import Counter
from fractions import Fraction
from itertools import combinations
from random import Random
from typing import Any

from hypothesis import strategies as st

from mentored import solvers
from mentored.proofs_checks.claim import OURS, Evidence, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import (
    EXAMPLE,
    SHARES,
    Law,
    acceptance_at,
    normalised_pair,
    overlap,
)
from mentored.proofs_checks.strategies import MarkovModel, Pair, divergences, pairs, rules
from mentored.reference import Curve, mentor
from mentored.reference.duals import dual_value, multipliers
from mentored.reference.verification import round_law
from mentored.solvers.rules import solve as solve_in_float64
from mentored.spec.rules import parse_rule

TOPIC = Topic(
    "Four implementations agree",
    order=70,
    about=r"""The exact reference, the float64 solver, convex programs that know nothing of the
    clamp (cvxpy with Clarabel), and the decoder's float32 torch kernels, here on the CPU. Gaps are
    absolute, and for $\pi$ the largest over the tokens. A case in which cvxpy reports a failed or
    inaccurate solve is not counted. Its tolerance on the budget is absolute, so it is allowed an
    error of $10^{-6} + 10^{-7}\lambda$ in acceptance, where $\lambda$ is the multiplier. Its
    cases have ratios $p/q$ between 1/19 and 19: at ratios in the hundreds some $f$ are so flat that
    it reports as optimal a $\pi$ that is 0.01 away. The other three get unbounded ratios too.""",
)

_STRICT = ("kl", "reverse_kl", "hellinger", "chi2", "reverse_chi2", "amari(3/2)", "amari(-3/2)")
_NAMES = (*_STRICT, "tv", "tv2")

# How far each may be from the truth. An interior-point method gets π to the root of its accuracy.
_IN_ACCEPTANCE = {"reference": 0, "float64": 1e-11, "cvxpy": 1e-6, "torch": 1e-4}
_IN_PI = {**_IN_ACCEPTANCE, "cvxpy": 2e-4}
_IN_BUDGET = 1e-7


def _well_conditioned(pair: Pair) -> Pair:
    """Each law with a twentieth of the other mixed in."""
    p, q = (
        tuple((19 * x + y) / 20 for x, y in zip(*laws, strict=True)) for laws in (pair, pair[::-1])
    )
    return Pair(p, q)


_INSIDE = st.tuples(pairs(3, 12, ties=False).map(_well_conditioned), SHARES)
_WORKED = [(EXAMPLE, Fraction(1, 2))]


def _floats(values: Law) -> list[float]:
    return [float(x) for x in values]


def _rounded(pair: Pair) -> tuple[list[float], list[float]]:
    return _floats(pair.draft), _floats(pair.target)


def _in_float64(pair: Pair, rule: str) -> list[float]:
    parsed = parse_rule(rule)
    if parsed.name == "acceptance":  # a decoder stops at the curve's end, where the solver refuses
        parsed = parse_rule(f"acceptance={min(parsed.value, acceptance_at(pair, Fraction(1)))}")
    return list(solve_in_float64(*_rounded(pair), parsed).distribution)


def _in_torch(pair: Pair, rule: str) -> list[float]:
    import torch

    from mentored import gpu_impl

    p, q = map(torch.tensor, _rounded(pair))
    return list(gpu_impl.mentor(p, q, rule).tolist())


def _compare(
    trial: Trial, pair: Pair, laws: dict[str, Any], unique: bool = True, price: float = 0
) -> None:
    accepted = {name: overlap(_floats(pair.draft), _floats(pi)) for name, pi in laws.items()}
    for one, other in combinations(laws, 2):
        both = f"{one} and {other}"
        extra = _IN_BUDGET * price if "cvxpy" in (one, other) else 0
        room = _IN_ACCEPTANCE[one] + _IN_ACCEPTANCE[other] + extra
        trial.close(accepted[one], accepted[other], room, f"{both}: acceptance")
        if unique or "cvxpy" not in (one, other):
            room = _IN_PI[one] + _IN_PI[other] + extra
            trial.close(laws[one], laws[other], room, f"{both}: π")


def _budget(pair: Pair, name: str, share: Fraction) -> float:
    """A budget that ends `share` of the way along the curve."""
    return float(f"{float(Curve(*pair).divergence(name, acceptance_at(pair, share))):.6g}")


@TOPIC.claim(
    "agreement.divergences",
    source=OURS,
    statement=r"""All four find the same acceptance within a budget, and the same $\pi$ where it is
    unique. Each case solves f-MD-1 for every divergence, Amari's at $\alpha = \pm 3/2$.""",
    evidence=Evidence.FLOATING,
    code=[Curve.at_budget, solvers.Curve.at_budget],
    strategy=_INSIDE,
    cases=lambda: _WORKED,
    effort=0.25,
)
def every_divergence(case: tuple[Pair, Fraction], trial: Trial) -> None:
    from mentored.solvers.convex import NotSolved, md1

    pair, share = case
    for name in _NAMES:
        budget = _budget(pair, name, share)
        rule = f"{name}={budget}"
        exact = Curve(*pair).at_budget(name, budget)
        laws: dict[str, Any] = {"reference": exact.distribution}
        laws["float64"] = _in_float64(pair, rule)
        try:
            laws["cvxpy"] = md1(*_rounded(pair), name, budget).distribution
        except NotSolved:
            trial.trivial()
        laws["torch"] = _in_torch(pair, rule)
        _compare(trial, pair, laws, name in _STRICT, float(multipliers(exact, name).budget))


@TOPIC.claim(
    "agreement.programs",
    source=OURS,
    statement=r"""cvxpy's f-MD-2, over $(r, s)$, and its dual problem reach the reference's optimum
    for every divergence. Its multipliers close the reference's duality gap, and where $f$ is smooth
    and $D \ge 0.001$ they are compared with the reference's $\lambda$ and $\mu$.""",
    evidence=Evidence.FLOATING,
    code=[Curve.divergence, multipliers, dual_value],
    strategy=_INSIDE,
    cases=lambda: _WORKED,
    effort=0.1,
)
def programs(case: tuple[Pair, Fraction], trial: Trial) -> None:
    from mentored.solvers.convex import NotSolved, dual, md2

    pair, share = case
    for name in _NAMES:
        budget = _budget(pair, name, share)
        exact = Curve(*pair).at_budget(name, budget)
        try:
            primal = md2(*_rounded(pair), name, budget)
            least = dual(*_rounded(pair), name, float(exact.acceptance))
        except NotSolved:
            trial.trivial()
            continue
        room = _IN_ACCEPTANCE["cvxpy"] + _IN_BUDGET * float(multipliers(exact, name).budget)
        trial.close(primal.acceptance, exact.acceptance, room, "f-MD-2: acceptance")
        bound = dual_value(*pair, name, budget, primal.multipliers, digits=15)
        trial.close(bound, exact.acceptance, room, "f-MD-2: the dual value at its multipliers")
        gap = (least.divergence - budget) / max(1, budget)
        trial.close(gap, 0, 1e-5, "the dual: divergence, relative above 1")
        if name in _STRICT and budget >= 0.001:
            prices = zip(primal.multipliers, _floats(multipliers(exact, name)), strict=True)
            gaps = [(found - price) / max(1, abs(price)) for found, price in prices]
            trial.close(gaps, [0, 0], 1e-2, "f-MD-2: λ and μ, relative above 1")


@TOPIC.claim(
    "agreement.rules",
    source=OURS,
    statement=r"""The reference, float64 and torch give the same $\pi$ under every rule, with ties
    and zeros.""",
    evidence=Evidence.FLOATING,
    code=[mentor],
    strategy=st.tuples(pairs(3, 12, zeros=True), rules()),
    effort=2,
)
def every_rule(case: tuple[Pair, str], trial: Trial) -> None:
    pair, rule = case
    pi = mentor(*pair, rule)
    _compare(
        trial, pair, {"reference": pi, "float64": _in_float64(*case), "torch": _in_torch(*case)}
    )
    trial.trivial(pi == pair.target)


def _long_tailed(seed: int, size: int = 1000) -> Pair:
    """A target that falls off as a model's does, and a draft that is wrong by random factors."""
    random = Random(seed)
    target = [-2 * math.log2(rank) for rank in range(2, size + 2)]
    draft = [bits + random.gauss(0, 2) for bits in target]
    # Weights of three significant bits keep the exact sums short.
    weights = [
        [random.randrange(4, 8) << round(40 + bits) for bits in side] for side in (draft, target)
    ]
    return normalised_pair(*weights)


@TOPIC.claim(
    "agreement.long_tails",
    source=OURS,
    statement="The same three agree on 1,000 tokens whose probabilities span five orders of"
    " magnitude.",
    evidence=Evidence.FLOATING,
    code=[mentor],
    cases=lambda: enumerate([*(f"{name}=0.02" for name in _NAMES), "odds=2", "boosted=0.05"]),
)
def long_tails(case: tuple[int, str], trial: Trial) -> None:
    every_rule((_long_tailed(case[0]), case[1]), trial)


@TOPIC.claim(
    "agreement.queries",
    source=OURS,
    statement="The float64 curve answers every query as the exact one does, with ties and zeros.",
    evidence=Evidence.FLOATING,
    code=[Curve, solvers.Curve],
    strategy=st.tuples(pairs(3, 12, zeros=True), divergences(), SHARES),
)
def queries(case: tuple[Pair, str, Fraction], trial: Trial) -> None:
    pair, name, share = case
    exact, fast = Curve(*pair), solvers.Curve(*_rounded(pair))
    if len(exact.breakpoints) == 1:
        return
    acceptance = acceptance_at(pair, share)
    asked = {
        "at_a": 3 * share,
        "at_b": share,
        "at_odds": 1 + 3 * share,
        "at_acceptance": acceptance,
    }
    for query, value in asked.items():
        found, expected = getattr(fast, query)(float(value)), getattr(exact, query)(value)
        trial.close(found.distribution, expected.distribution, 1e-11, "π")
    costs = [fast.divergence(name, float(acceptance)), *fast.band(name, float(acceptance))]
    truths = map(float, [exact.divergence(name, acceptance), *exact.band(name, acceptance)])
    gaps = [(x - y) / max(1, abs(y)) for x, y in zip(costs, truths, strict=True)]
    trial.close(gaps, [0] * 3, 1e-9, "the divergence and its band, relative above 1")


_ROWS = 50_000
_FALSE_ALARM = 1e-9


@TOPIC.claim(
    "agreement.sampling",
    source=OURS,
    statement=r"""The tokens that `verify` samples in torch follow the reference's law for a round
    of two drafts. Each case draws 50,000 rounds. By Hoeffding's inequality a correct kernel fails
    a case with probability below $10^{-9}$.""",
    evidence=Evidence.STATISTICAL,
    code=[round_law],
    strategy=st.tuples(pairs(3, 3, zeros=True), rules(), st.integers(0, 2**31)),
    effort=0.1,
)
def sampling(case: tuple[Pair, str, int], trial: Trial) -> None:
    import torch

    from mentored.gpu_impl import verify

    pair, rule, seed = case
    generator = torch.Generator().manual_seed(seed)
    p, q = map(torch.tensor, _rounded(pair))
    drafts = torch.multinomial(p, 2 * _ROWS, True, generator=generator).view(_ROWS, 2)
    kept, last = verify(drafts, p.repeat(_ROWS, 2, 1), q.repeat(_ROWS, 3, 1), rule, generator)
    rows = zip(drafts.tolist(), kept.tolist(), last.tolist(), strict=True)
    seen = Counter((count, (*tokens[:count], token)) for tokens, count, token in rows)
    law = round_law(MarkovModel({(): pair.draft}), MarkovModel({(): pair.target}), rule, 2)
    trial.require(
        all(pair.target[t] for _, tokens in seen for t in tokens),
        "a token that the target rules out",
    )
    outcomes = list({**law, **seen})
    room = math.sqrt(math.log(2 * (3 + 9 + 27) / _FALSE_ALARM) / (2 * _ROWS))
    trial.close(
        [seen[o] / _ROWS for o in outcomes],
        [law.get(o, 0) for o in outcomes],
        room,
        "the frequencies",
    )
    trial.trivial(len(law) == 1)
