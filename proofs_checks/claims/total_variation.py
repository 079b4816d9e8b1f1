"""Section 3.2: a budget in total variation."""

from fractions import Fraction
from itertools import permutations

from hypothesis import strategies as st

from mentored.proofs_checks.claim import OURS, Evidence, Panel, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import (
    SHARES,
    TOLERANCE,
    excess,
    in_box,
    overlap,
)
from mentored.proofs_checks.claims.helpers.grid import GRID, candidates, grid_pairs
from mentored.proofs_checks.claims.helpers.simplex import optimal_set
from mentored.proofs_checks.proofs import total_variation as proofs
from mentored.proofs_checks.strategies import Pair, pairs
from mentored.proofs_checks.trial import describe, real
from mentored.reference import Curve, mentor

TOPIC = Topic("Total variation", order=20)


@TOPIC.claim(
    "tv.optimal_set",
    source="Theorem 3.4",
    statement=r"""For $0 < D < \mathrm{TV}(p, q)$, the optimal laws are exactly those with
    $\min(p, q) \le \pi \le \max(p, q)$ and $\mathrm{TV}(\pi, q) = D$. The test solves each $D$
    on a grid by trying every candidate. """
    + GRID,
    evidence=Evidence.EXHAUSTIVE,
    code=[Curve.at_budget],
    cases=grid_pairs,
    proof=proofs.OPTIMAL_SET,
)
def optimal_set_is_the_box(pair: Pair, trial: Trial) -> None:
    p, q = pair
    scored = [(pi, excess(pi, q), overlap(p, pi)) for pi in candidates(pair)]
    for budget in {spent for _, spent, _ in scored if 0 < spent < excess(p, q)}:
        best = max(acceptance for _, spent, acceptance in scored if spent <= budget)
        optimal = [pi for pi, spent, accepted in scored if spent <= budget and accepted == best]
        boxed = [pi for pi, spent, _ in scored if spent == budget and in_box(pi, p, q)]
        trial.equal(optimal, boxed, f"the optimal set at D = {budget}")
        trial.equal(Curve(p, q).at_budget("tv", budget).acceptance, best, "the acceptance")


@TOPIC.claim(
    "tv.members",
    source="Theorem 3.4",
    statement=r"""The optimum is $P = P_{SD} + D$. Both the clamp and the mixture $wp + (1 - w)q$
    with $w = D/\mathrm{TV}(p, q)$ reach it.""",
    evidence=Evidence.EXACT,
    code=[mentor],
    strategy=st.tuples(pairs(), SHARES),
    proof=proofs.MEMBERS,
)
def members(case: tuple[Pair, Fraction], trial: Trial) -> None:
    (p, q), share = case
    budget = share * excess(p, q)
    for rule in (f"tv={budget}", f"ensemble={share}"):
        pi = mentor(p, q, rule)
        trial.require(in_box(pi, p, q), f"{rule} leaves the box")
        trial.equal(excess(pi, q), budget, f"the distance of {rule}")
        trial.equal(overlap(p, pi), overlap(p, q) + budget, f"the acceptance of {rule}")
    trial.trivial(budget == 0)


@TOPIC.claim(
    "tv.carving",
    source=OURS,
    statement=r"""The rule `boosted` gives the TV-optimal $\pi$ nearest in $\mathrm{KL}(\pi \| g)$
    to $g \propto p^\alpha q^{1 - \alpha}$: it is optimal, and no transfer of mass between two
    tokens that keeps it optimal brings it nearer. At $\alpha = 0$ it is the clamp.""",
    evidence=Evidence.FLOATING,
    code=[mentor],
    strategy=st.tuples(pairs(3), SHARES, SHARES),
)
def carving(case: tuple[Pair, Fraction, Fraction], trial: Trial) -> None:
    (p, q), share, alpha = case
    budget = share * excess(p, q)
    pi = mentor(p, q, f"boosted({alpha})={budget}")
    trial.require(in_box(pi, p, q), f"π = {describe(pi)} leaves the box")
    trial.close([sum(pi), excess(pi, q)], [1, budget], TOLERANCE, "the mass and the distance")
    trial.equal(mentor(p, q, f"boosted(0)={budget}"), mentor(p, q, f"tv={budget}"), "α = 0")
    # The derivative of KL(π‖g) in a coordinate grows with π/g.
    level = [real(x / z) / real(y / z) ** real(alpha) for x, y, z in zip(pi, p, q, strict=True)]
    moves = [
        (source, sink)
        for source, sink in permutations(range(len(p)), 2)
        if (p[source] > q[source]) == (p[sink] > q[sink])
        and pi[source] > min(p[source], q[source]) + TOLERANCE
        and pi[sink] < max(p[sink], q[sink]) - TOLERANCE
    ]
    for source, sink in moves:
        trial.at_most(level[source], level[sink], "π/g at the giver", tolerance=TOLERANCE)
    trial.trivial(not moves)


@TOPIC.exhibit(
    "simplex",
    "Figure 1, redrawn",
    r"""Three tokens and three budgets. The optimal set (black) is where the TV ball of radius $D$
    around $q$ touches the ball of radius $1 - P$ around $p$. Grey is the box between $p$ and $q$.
    The paper does not give its $p$ and $q$, so these are ours.""",
)
def simplex_pictures() -> list[Panel]:
    return [optimal_set(Fraction(step, 26)) for step in (3, 12, 22)]
