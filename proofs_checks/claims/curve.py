"""Section 5: the breakpoints, their queries, and the cost of acceptance."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise

from hypothesis import strategies as st

from mentored.proofs_checks.claim import Evidence, Panel, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import (
    CHI2,
    HUBER,
    RATIONAL,
    REVERSE_CHI2,
    SHARES,
    TOLERANCE,
    Generator,
    acceptance_at,
    generator,
    law,
    mass,
    on_curve,
    overlap,
    ratios,
    regions,
    smooth,
)
from mentored.proofs_checks.claims.helpers.simulation import ACCEPTANCE, A, B, K, costs, relation
from mentored.proofs_checks.proofs import clamp as proofs
from mentored.proofs_checks.strategies import Pair, divergences, pairs
from mentored.proofs_checks.trial import real
from mentored.reference import Curve

TOPIC = Topic(
    "The curve and its algorithms",
    order=40,
    about=r"""$D_f(P)$ is the least divergence at which the acceptance reaches $P$.""",
)

_PAIRS = pairs(ties=False)


def _as_printed(pair: Pair) -> Iterator[tuple[Fraction, Fraction]]:
    """Algorithms 1 and 2, step by step, with no limit on a or b."""
    ticks = sorted(zip(ratios(*pair), pair.target, strict=True))
    i = sum(ratio < 1 for ratio, _ in ticks)
    j, a, b = i - 1, Fraction(0), Fraction(0)
    above, below = sum(q for _, q in ticks[i:]), sum(q for _, q in ticks[:i])
    while True:
        if a < ticks[-1][0] - 1 and b < 1 - ticks[0][0]:
            yield a, b
        if j == 0 or i == len(ticks) - 1:
            return
        to_upper, to_lower = (ticks[i][0] - 1 - a) * above, (1 - b - ticks[j][0]) * below
        a, b = a + min(to_upper, to_lower) / above, b + min(to_upper, to_lower) / below
        if to_upper <= to_lower:
            above, i = above - ticks[i][1], i + 1
        if to_lower <= to_upper:
            below, j = below - ticks[j][1], j - 1


@TOPIC.claim(
    "curve.breakpoints",
    source="Theorem 5.1",
    statement=r"""Every breakpoint lies on $C(p, q)$, and there are at most $n$. Algorithm 1 as
    printed stops once $A$ or $B$ is down to one token. The reference walks on to $P = 1$, and the
    printed algorithm's breakpoints are the first of its own.""",
    evidence=Evidence.EXACT,
    code=[Curve],
    strategy=pairs(3, 12, ties=False),
)
def breakpoints(pair: Pair, trial: Trial) -> None:
    *inner, end = Curve(*pair).breakpoints
    z = ratios(*pair)
    trial.at_most(len(inner) + 1, len(z), "the number of breakpoints")
    trial.equal([end.a, end.b, end.acceptance], [max(z) - 1, 1 - min(z), 1], "the curve's end")
    points = [(Fraction(at.a), at.b) for at in inner]
    for (a, b), at in zip(points, inner, strict=True):
        trial.require(on_curve(pair, a, b), f"({a}, {b}) is not on the curve")
        trial.require(a == 0 or 1 + a in z or 1 - b in z, f"({a}, {b}) meets no ratio")
        cut, _, raised = (mass(pair.target, tokens) for tokens in regions(pair, a, b))
        trial.equal([at.target_above, at.target_below], [cut, raised], "q(A) and q(B)")
    printed = list(dict.fromkeys(_as_printed(pair)))
    trial.equal(points[: len(printed)], printed, "the start of the walk")
    trial.trivial(len(points) == 1)


@TOPIC.claim(
    "curve.query",
    source="Lemma 5.2",
    statement=r"""From the breakpoint $(a_i, b_i)$ at or before $a$, Algorithm 3 returns
    $b = b_i + (a - a_i) \, q(A_i)/q(B_i)$, and $(a, b)$ lies on $C(p, q)$. Queries from $b$ and
    from $P$ find the same point.""",
    evidence=Evidence.EXACT,
    code=[Curve.at_a, Curve.at_b, Curve.at_acceptance],
    strategy=st.tuples(_PAIRS, SHARES),
    proof=proofs.INTERPOLATION,
)
def query(case: tuple[Pair, Fraction], trial: Trial) -> None:
    pair, share = case
    curve, a = Curve(*pair), share**3 * (max(ratios(*pair)) - 1)
    start = [at for at in curve.breakpoints if at.a <= a][-1]
    cut, _, raised = (mass(pair.target, part) for part in regions(pair, Fraction(start.a), start.b))
    b = start.b + (a - Fraction(start.a)) * cut / raised
    trial.require(on_curve(pair, a, b), f"({a}, {b}) is not on the curve")
    for found in (curve.at_a(a), curve.at_b(b), curve.at_acceptance(curve.at_a(a).acceptance)):
        trial.equal([found.a, found.b], [a, b], "the point found")


@TOPIC.claim(
    "curve.monotone",
    source="Lemma 5.3",
    statement=r"""Every $a$ in (25) has a $b$ on the curve, and every $b$ in (26) an $a$. The map
    from $a$ to $b$ is strictly increasing, and continuous: its slope is at most $1/\min q$, across
    breakpoints too.""",
    evidence=Evidence.EXACT,
    code=[Curve.at_a, Curve.at_b],
    strategy=st.tuples(_PAIRS, SHARES),
)
def monotone(case: tuple[Pair, Fraction], trial: Trial) -> None:
    pair, share = case
    curve, z = Curve(*pair), ratios(*pair)
    b = share * (1 - min(z))
    trial.require(on_curve(pair, Fraction(curve.at_b(b).a), b), f"b = {b} has no a")
    bends = [Fraction(at.a) for at in curve.breakpoints]
    nearby = {a + Fraction(side, 10**15) for a in bends for side in (-1, 0, 1)}
    points = [(a, curve.at_a(a).b) for a in sorted(nearby) if 0 <= a < max(z) - 1]
    for (a, b), (next_a, next_b) in pairwise(points):
        trial.require(on_curve(pair, next_a, next_b), f"a = {next_a} has no b")
        trial.require(0 < (next_b - b) / (next_a - a) <= 1 / min(pair.target), f"a jump at {a}")


@TOPIC.claim(
    "curve.slope",
    source="Theorem 5.4",
    statement=r"""At $P_{SD}$ the right derivative of $D_f(P)$ is
    $\max \partial f(1) - \min \partial f(1)$. So it is 0 for a smooth $f$: the first acceptance
    gained is nearly free. Further on, the slope is $f'(1 + a) - f'(1 - b)$.""",
    evidence=Evidence.FLOATING,
    code=[Curve.divergence],
    strategy=st.tuples(_PAIRS, divergences(), SHARES),
)
def slope(case: tuple[Pair, str, Fraction], trial: Trial) -> None:
    pair, name, share = case
    curve, f, step = Curve(*pair), generator(name), Fraction(1, 10**40)
    for start in (overlap(*pair), acceptance_at(pair, share)):
        at = curve.at_acceptance(start)
        rise = curve.divergence(name, start + step) - curve.divergence(name, start)
        expected = real(f.right(1 + at.a)) - real(f.left(1 - at.b))
        gap = (real(rise / step) - expected) / max(1, expected)
        trial.close(gap, 0, 1e-9, "the slope's relative error")


def _slopes(pair: Pair, f: Generator, shares: set[Fraction]) -> list[Fraction]:
    """The slopes of the chords of D_f(P) between the breakpoints and the given points."""
    curve = Curve(*pair)
    steps = {at.acceptance for at in curve.breakpoints} | {acceptance_at(pair, s) for s in shares}
    spent = [
        (step, f.divergence(curve.at_acceptance(step).distribution, pair.target))
        for step in sorted(steps)
    ]
    return [(high - low) / (right - left) for (left, low), (right, high) in pairwise(spent)]


@TOPIC.claim(
    "curve.convex",
    source="Theorem 5.4",
    statement=r"""$D_f(P)$ is convex, and strictly convex if $f$ is.""",
    evidence=Evidence.EXACT,
    code=[Curve.at_acceptance],
    strategy=st.tuples(_PAIRS, st.sampled_from([*RATIONAL, HUBER]), st.sets(SHARES, min_size=1)),
    effort=0.5,
)
def convex(case: tuple[Pair, Generator, set[Fraction]], trial: Trial) -> None:
    for before, after in pairwise(_slopes(*case)):
        trial.at_most(before, after, "the earlier slope")
        trial.require(before < after or case[1] not in (CHI2, REVERSE_CHI2), "a straight stretch")


_ONE_SIDED = smooth("f(z) = max(z − 1, 0)²", lambda z: max(z - 1, 0) ** 2, lambda z: 0, 0)


@TOPIC.claim(
    "curve.strict_only_if",
    source="Theorem 5.4",
    statement=r"""$D_f(P)$ is strictly convex only if $f$ is. (The theorem says “iff”; its proof
    shows “if”.)""",
    evidence=Evidence.EXACT,
    code=[Curve.at_acceptance],
    counterexamples=[(Pair(law("3/4 1/4"), law("1/2 1/2")), _ONE_SIDED)],
    repaired_by="curve.convex",
    spares=r"""Convexity, the “if” direction and the slope at lossless decoding stand.""",
)
def strict_only_if(case: tuple[Pair, Generator], trial: Trial) -> None:
    pair, f = case
    curve, half = Curve(*pair), Fraction(1, 2)
    if f.f(Fraction(0)) + f.f(Fraction(1)) > 2 * f.f(half) or len(curve.breakpoints) > 2:
        return
    # On one segment this f makes D_f(P) a quadratic, which three points determine.
    before, after = _slopes(pair, f, {half})
    trial.require(
        before == after,
        "f is flat on [0, 1], yet D_f(P) is a strictly convex parabola: its two halves have the"
        f" mean slopes {before} and {after}",
    )


@TOPIC.claim(
    "curve.budget",
    source="Section 5",
    statement=r"""A query by budget never exceeds it, and leaves none unspent unless the curve ends
    or the next step costs infinitely much. Ties and zeros are included.""",
    evidence=Evidence.FLOATING,
    code=[Curve.at_budget],
    strategy=st.tuples(pairs(zeros=True), divergences(), SHARES),
)
def budget(case: tuple[Pair, str, Fraction], trial: Trial) -> None:
    pair, name, share = case
    curve, f, allowed = Curve(*pair), generator(name), share**3
    solution, end = curve.at_budget(name, allowed), curve.breakpoints[-1].acceptance
    spent = f.divergence(solution.distribution, pair.target)
    trial.at_most(spent, allowed, "the divergence", tolerance=1e-45)
    further = solution.acceptance + TOLERANCE
    if further <= end:
        spent = f.divergence(curve.at_acceptance(further).distribution, pair.target)
        trial.at_most(allowed, spent, "the budget, against a clamp that accepts more")
    trial.trivial(further > end)


@TOPIC.exhibit(
    "table2",
    "Table 2, redrawn",
    r"""The curve $C(p, q)$, with a dot at each breakpoint, and the cost of acceptance. Every
    divergence but `tv2` starts flat. As in the paper, 100 tokens have uniform random weights; the
    draw is ours, and the plots stop at $P = 0.99$.""",
)
def table2() -> list[Panel]:
    return [relation(A, B), costs(ACCEPTANCE)]


@TOPIC.exhibit(
    "table4", "Table 4, redrawn", "The divergence and the acceptance against $a$ and against $b$."
)
def table4() -> list[Panel]:
    return [costs(A), costs(B), relation(A, ACCEPTANCE), relation(B, ACCEPTANCE)]


@TOPIC.exhibit(
    "table5",
    "Table 5, redrawn",
    r"""The coefficient $k = \sqrt{(1 + a)/(1 - b)}$ of Theorem 4.8. The rule `odds` fixes $k^2$.
    """,
)
def table5() -> list[Panel]:
    return [relation(ACCEPTANCE, K), relation(A, K)]
