"""Saguaro: what drafting ahead leaves unchanged, and how to aim its guesses."""

from collections import defaultdict
from fractions import Fraction
from itertools import product
from math import prod
from random import Random

from hypothesis import strategies as st

from mentored.proofs_checks.claim import OURS, Evidence, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import (
    ODDS,
    SHARES,
    Law,
    excess,
    law,
    mass,
    overlap,
)
from mentored.proofs_checks.claims.sequences import Run, Text, runs
from mentored.proofs_checks.strategies import Pair, pairs, rules
from mentored.reference import Curve, mentor, saguaro, sequence_law

TOPIC = Topic(
    "Saguaro",
    order=67,
    about=r"""From Kumar, Dao and May, arXiv 2603.03251, of which only the abstract was read.
    "Quoted" marks a statement read in a third party's quotation, and "second hand" one read in a
    summary. A round's outcome is $(k, t)$: $k$ drafts kept, then the token $t$. While the target
    verifies, the draft fills a cache with the next round for $F_k$ guesses of $t$ at each $k$.""",
)

_SAMPLINGS = st.tuples(st.integers(0, 2), SHARES)
_FAN_OUTS = st.lists(st.integers(0, 2), min_size=4, max_size=4)


def _rejections(pair: Pair, rule: str) -> dict[tuple[int, int], Fraction]:
    """The chance that x is drafted and rejected, and that t replaces it."""
    p, q = pair
    return {
        (x, t): p[x] * chance
        for x in range(len(p))
        if p[x]
        for (kept, t), chance in saguaro.outcome_law(lambda _: p, lambda _: q, rule, [x]).items()
        if kept == 0
    }


def _likeliest(p: Law) -> list[int]:
    return sorted(range(len(p)), key=lambda token: -p[token])


@TOPIC.claim(
    "saguaro.outcomes",
    source="Saguaro, Algorithm 1 (quoted) and code",
    statement=r"""With the same acceptance $P$ at every position, $k < K$ drafts are kept with
    probability $P^k (1 - P)$ and all with $P^K$. The token $t$ is never the draft that it replaces,
    so no guess need be spent on that one.""",
    evidence=Evidence.EXACT,
    code=[saguaro.outcome_law, saguaro.kept_law],
    strategy=st.tuples(pairs(2, 3), rules(rational=True), st.integers(1, 3)),
    effort=0.3,
)
def outcomes(case: tuple[Pair, str, int], trial: Trial) -> None:
    (p, q), rule, length = case
    found = [Fraction(0)] * (length + 1)
    for drafts in product(range(len(p)), repeat=length):
        for (k, t), chance in saguaro.outcome_law(lambda _: p, lambda _: q, rule, drafts).items():
            trial.require((t,) != drafts[k : k + 1], "a draft replaced itself")
            found[k] += chance * prod(p[token] for token in drafts)
    trial.equal(found, saguaro.kept_law(overlap(p, mentor(p, q, rule)), length), "the law of k")


@TOPIC.claim(
    "saguaro.lossless",
    source=OURS,
    statement="""Under `lossless` the text has the target's law, whatever the cache holds, with any
    Saguaro sampling and either fallback. The caches tried are the likeliest tokens, and arbitrary
    sets that depend on the text and the drafts.""",
    evidence=Evidence.EXACT,
    code=[saguaro.sequence_law],
    strategy=st.tuples(
        runs(), _FAN_OUTS | st.integers(), _SAMPLINGS, st.sampled_from(["random", "draft"])
    ),
    effort=0.3,
)
def lossless(case: tuple[Run, list[int] | int, tuple[int, Fraction], str], trial: Trial) -> None:
    run, cache, sampling, fallback = case

    def arbitrary(text: Text, drafts: Text) -> set[tuple[int, int]]:
        random, every = Random(f"{cache}{text}{drafts}"), product(range(4), range(run.size))
        return {outcome for outcome in every if random.random() < 0.5}

    found = saguaro.sequence_law(
        *(run.draft, run.target, "lossless", run.draft_length, run.length),
        cache[: run.draft_length + 1] if isinstance(cache, list) else arbitrary,
        sampling=sampling,
        fallback=fallback,
        random_length=run.draft_length,
    )
    texts = product(range(run.size), repeat=run.length)
    goal = {x: prod(run.target(x[:place])[token] for place, token in enumerate(x)) for x in texts}
    trial.equal(found, {text: chance for text, chance in goal.items() if chance}, "the text's law")


@TOPIC.claim(
    "saguaro.sampling",
    source="Saguaro, Theorem 15 (second hand); ours for the odds rule",
    statement=r"""Scale the draft by $C \le 1$ on a fixed set $S$ of its likeliest tokens. Under
    `lossless` and `odds`, the residual's share on $S$ never falls as $C$ falls.""",
    evidence=Evidence.EXACT,
    code=[saguaro.sampling_law, saguaro.outcome_law],
    strategy=st.tuples(pairs(3, 6), st.just(1) | ODDS, st.integers(1, 3), SHARES, SHARES),
    cases=lambda: [(Pair(law("1/2 1/4 1/8 1/8"), law("1/2 1/8 1/8 1/4")), 1, 1, *law("1 1/2"))],
    effort=0.5,
)
def sampling(case: tuple[Pair, Fraction, int, Fraction, Fraction], trial: Trial) -> None:
    (p, q), odds, count, *factors = case
    chosen, shares = _likeliest(p)[:count], []
    for factor in sorted(factors):
        rejections = _rejections(Pair(saguaro.sampling_law(p, count, factor), q), f"odds={odds}")
        if not rejections:
            return
        inside = sum(chance for (_, t), chance in rejections.items() if t in chosen)
        shares.append(inside / sum(rejections.values()))
    trial.at_most(shares[1], shares[0], "the share at the larger C")
    trial.trivial(shares[0] == shares[1])


@TOPIC.claim(
    "saguaro.sampling.skipping",
    source=OURS,
    statement=r"""Once the cache skips the drafted token, $S$ is not fixed and a lower $C$ can hurt.
    With $p = (1/2, 3/10, 1/5)$, $q = (1/5, 3/5, 1/5)$ and one guess, every rejection is a hit at
    $C = 1$, and 2/3 of them at $C = 1/2$.""",
    evidence=Evidence.EXACT,
    code=[saguaro.sampling_law, saguaro.outcome_law],
    cases=lambda: [law("1 1"), law("1/2 2/3")],
)
def skipping(case: tuple[Fraction, Fraction], trial: Trial) -> None:
    p, q = law("1/2 3/10 1/5"), law("1/5 3/5 1/5")
    rejections = _rejections(Pair(saguaro.sampling_law(p, 1, case[0]), q), "lossless")
    hits = sum(chance for (x, t), chance in rejections.items() if t == (1 if x == 0 else 0))
    trial.equal(hits / sum(rejections.values()), case[1], "the share of hits")


@TOPIC.claim(
    "saguaro.mentored",
    source=OURS,
    statement="""Under any rule, with no Saguaro sampling and the draft as the fallback, the text
    has the law that it has without a cache.""",
    evidence=Evidence.EXACT,
    code=[saguaro.sequence_law],
    strategy=st.tuples(runs(), rules(rational=True), _FAN_OUTS),
    effort=0.3,
)
def same_law(case: tuple[Run, str, list[int]], trial: Trial) -> None:
    (draft, target, drafts, length), rule, fan_out = case
    found = saguaro.sequence_law(draft, target, rule, drafts, length, fan_out[: drafts + 1])
    trial.equal(found, sequence_law(draft, target, rule, drafts, length), "the text's law")


@TOPIC.claim(
    "saguaro.mentored.budget",
    source=OURS,
    statement="""With Saguaro sampling or random backups the law moves, but every token keeps its
    budget given the text before it. The budget tried is total variation.""",
    evidence=Evidence.EXACT,
    code=[saguaro.sequence_law],
    strategy=st.tuples(runs(), SHARES, _FAN_OUTS, _SAMPLINGS, st.sampled_from(["random", "draft"])),
    effort=0.3,
)
def budget(case: tuple[Run, Fraction, list[int], tuple[int, Fraction], str], trial: Trial) -> None:
    run, share, fan_out, sampling, fallback = case
    found = saguaro.sequence_law(
        *(run.draft, run.target, f"tv={share / 4}", run.draft_length, run.length),
        fan_out[: run.draft_length + 1],
        sampling=sampling,
        fallback=fallback,
    )
    following: defaultdict[Text, list[Fraction]] = defaultdict(lambda: [Fraction(0)] * run.size)
    for (text, chance), place in product(found.items(), range(run.length)):
        following[text[:place]][text[place]] += chance
    spent = max(excess([x / sum(xs) for x in xs], run.target(t)) for t, xs in following.items())
    trial.at_most(spent, share / 4, "TV")
    trial.trivial(spent == 0)


@TOPIC.claim(
    "saguaro.mentored.misses",
    source=OURS,
    statement=r"""The chance of a rejection whose correction falls outside a fixed $S$ is the sum of
    $((1 - b) q - p)_+$ outside $S$, so it never rises with $b$.""",
    evidence=Evidence.EXACT,
    code=[saguaro.outcome_law],
    strategy=st.tuples(pairs(3, 6), st.integers(1, 2), ODDS, ODDS),
    effort=0.5,
)
def misses(case: tuple[Pair, int, Fraction, Fraction], trial: Trial) -> None:
    pair, count, *both = case
    others, by_b = _likeliest(pair.draft)[count:], {}
    for odds in both:
        b, rejections = Curve(*pair).at_odds(odds).b, _rejections(pair, f"odds={odds}")
        by_b[b] = sum(chance for (_, t), chance in rejections.items() if t in others)
        spare = [max((1 - b) * q - p, Fraction(0)) for p, q in zip(*pair, strict=True)]
        trial.equal(by_b[b], mass(spare, others), "the chance of a miss")
    trial.at_most(by_b[max(by_b)], by_b[min(by_b)], "the chance at the larger b")
    trial.trivial(not any(by_b.values()))
