"""Saguaro's fan-out, speed and fallback."""

import math
import statistics
from fractions import Fraction
from itertools import combinations, pairwise
from random import Random
from typing import Any, NamedTuple

from hypothesis import strategies as st

from mentored.proofs_checks.claim import OURS, Evidence, Topic, Trial
from mentored.proofs_checks.claims.helpers.definitions import HALF, SHARES, TOLERANCE
from mentored.reference import saguaro

TOPIC = Topic(
    "Saguaro's speed",
    order=68,
    about=r"""$F$ guesses are taken to miss with probability $F^{-r}$ (Definition 11, quoted). Times
    are in passes of the target: $T_p$ fills the cache, and the backup takes $T_b$. A round yields
    $E_{hit}$ tokens on average if it came from the cache, and else $E_{miss}$.""",
)

_EXPONENTS = st.sampled_from([Fraction(1), HALF, Fraction(7, 10), Fraction(2)])
_TOKENS = st.integers(5, 24).map(lambda n: Fraction(n, 4))
_RUNS, _ROUNDS, _WARM_UP = 30, 200, 100
_STANDARD_ERRORS = 7  # Student's t with 29 degrees of freedom passes this once in 10⁷ times


@TOPIC.claim(
    "saguaro.fanout",
    source="Saguaro, Theorem 12 (quoted); the miss rate is ours",
    statement=r"""With $c_k$ the chance of keeping $k$ drafts, $B$ guesses miss least when
    $F_k \propto c_k^{1/(1 + r)}$, which is geometric in $k < K$. They then miss with probability
    $(\sum c_k^{1/(1 + r)})^{1 + r}/B^r$. Checked against scipy's solver.""",
    evidence=Evidence.FLOATING,
    code=[saguaro.geometric_fan_out, saguaro.miss_rate],
    strategy=st.tuples(SHARES, st.integers(1, 5), st.integers(30, 300), _EXPONENTS),
    cases=lambda: [(Fraction(16, 25), 2, 43, Fraction(1))],
    effort=0.3,
)
def fan_out(case: tuple[Fraction, int, int, Fraction], trial: Trial) -> None:
    import numpy as np
    from scipy.optimize import minimize
    from scipy.special import softmax

    keep, drafts, budget, r = case
    ours = saguaro.geometric_fan_out(*case)
    if min(ours) < 1:
        return
    c = np.array([float(keep**k * (1 - keep if k < drafts else 1)) for k in range(drafts + 1)])

    def log_misses(logits: Any) -> float:
        return math.log(c @ softmax(logits) ** -float(r))

    best = minimize(log_misses, np.zeros(len(c)), tol=1e-9)
    trial.close([count / budget for count in ours], softmax(best.x), 1e-4, "the shares of B")
    least = sum(c ** float(1 / (1 + r))) ** float(1 + r) / budget ** float(r)
    trial.close(saguaro.miss_rate(keep, ours, r), least, 1e-12, "the miss rate")


@TOPIC.claim(
    "saguaro.fanout.whole",
    source=OURS,
    statement="""Among whole numbers, it is optimal to start from one guess each and add every
    further guess where it saves the most misses. Checked against every split of the budget.""",
    evidence=Evidence.FLOATING,
    code=[saguaro.whole_fan_out],
    strategy=st.tuples(SHARES, st.integers(1, 3), st.integers(4, 11), _EXPONENTS),
    effort=0.3,
)
def whole_fan_out(case: tuple[Fraction, int, int, Fraction], trial: Trial) -> None:
    keep, drafts, budget, r = case
    ours, cuts = saguaro.whole_fan_out(*case), combinations(range(1, budget), drafts)
    splits = [[high - low for low, high in pairwise((0, *cut, budget))] for cut in cuts]
    trial.require(list(ours) in splits, f"{ours} is no split of the budget")
    least = min(saguaro.miss_rate(keep, split, r) for split in splits)
    trial.close(saguaro.miss_rate(keep, ours, r), least, TOLERANCE, "the miss rate")
    trial.trivial(len(splits) == 1)


class Machine(NamedTuple):
    after_hit: Fraction
    after_miss: Fraction
    hit_tokens: Fraction
    miss_tokens: Fraction
    cache_time: Fraction
    backup_time: Fraction
    batch_size: int

    def run(self, random: Random) -> tuple[float, float, float]:
        """The first row's hits and tokens, and the time on the clock."""
        after_hit, after_miss, hit_tokens, miss_tokens, filling, backup = map(float, self[:6])
        rows, hits, clock = [False] * self.batch_size, 0, 0.0
        for step in range(-_WARM_UP, _ROUNDS):
            if step == 0:
                hits, clock = 0, 0.0
            verified, filled = clock + 1, clock + filling
            rows = [random.random() < (after_hit if hit else after_miss) for hit in rows]
            clock = max(verified, filled) if all(rows) else verified + backup
            hits += rows[0]
        return hits, hits * hit_tokens + (_ROUNDS - hits) * miss_tokens, clock


_RATES = st.integers(6, 18).map(lambda n: Fraction(n, 20))
_TIMES = SHARES.map(lambda share: 2 * share)


@TOPIC.claim(
    "saguaro.speedup",
    source="Saguaro, Theorem 7 (quoted) and Corollary 16 (second hand)",
    statement=r"""With hit rates $h_p$ after a hit and $h_b$ after a miss,
    $h = h_b/(1 + h_b - h_p)$, and a batch of $n$ has the speed-up
    $$\frac{h E_{hit} + (1 - h) E_{miss}}{h^n \max(1, T_p) + (1 - h^n)(1 + T_b)}$$ Checked against
    a simulated clock, with about one false alarm in a million cases.""",
    evidence=Evidence.STATISTICAL,
    code=[saguaro.speedup, saguaro.hit_rate],
    strategy=st.builds(
        Machine, _RATES, _RATES, _TOKENS, _TOKENS, _TIMES, _TIMES, st.integers(1, 3)
    ),
    effort=0.2,
)
def speedup(machine: Machine, trial: Trial) -> None:
    h, random = saguaro.hit_rate(machine.after_hit, machine.after_miss), Random(str(machine))
    expected, runs = saguaro.speedup(h, *machine[2:]), [machine.run(random) for _ in range(_RUNS)]
    gaps = {
        "the hit rate's error": [hits / _ROUNDS - h for hits, _, _ in runs],
        "the error in tokens a round": [(made - expected * t) / _ROUNDS for _, made, t in runs],
    }
    for what, values in gaps.items():
        noise = _STANDARD_ERRORS * statistics.stdev(values) / math.sqrt(_RUNS)
        trial.close(statistics.mean(values), 0, noise + 1e-9, what)


@TOPIC.claim(
    "saguaro.speedup.floor",
    source="Saguaro, Corollary 8 (second hand)",
    statement=r"""With the draft as its backup and $T_p = T_b$, Saguaro is never slower than
    speculative decoding's $E/(1 + T_p)$.""",
    evidence=Evidence.EXACT,
    code=[saguaro.speedup],
    strategy=st.tuples(SHARES, _TOKENS, _TIMES, st.integers(1, 16)),
    effort=0.5,
)
def floor(case: tuple[Fraction, Fraction, Fraction, int], trial: Trial) -> None:
    h, tokens, time, batch = case
    ours = saguaro.speedup(h, tokens, tokens, time, time, batch)
    trial.at_most(tokens / (1 + time), ours, "speculative decoding's speed-up")


@TOPIC.claim(
    "saguaro.fallback",
    source="Saguaro, Theorem 17 (quoted); the formula is ours",
    statement=r"""For $T_p \le 1$, the draft is the better backup below a batch size $n^*$, an
    instant one is better above it, and they tie there. With
    $\bar E = h E_{hit} + (1 - h) E_{miss}$, $n^* = \log(1 - (E_{hit}/\bar E - 1)/T_p)/\log h$, or
    $\infty$ if there is no such logarithm.""",
    evidence=Evidence.FLOATING,
    code=[saguaro.critical_batch_size, saguaro.speedup],
    strategy=st.tuples(SHARES, _TOKENS, SHARES),
    cases=lambda: [(Fraction(9, 10), Fraction(4), HALF)],
    effort=0.5,
)
def fallback(case: tuple[Fraction, Fraction, Fraction], trial: Trial) -> None:
    h, tokens, time = case
    critical, instant = saguaro.critical_batch_size(*case), saguaro.speedup(h, tokens, 1, time, 0)
    for batch in range(1, 33):
        lead = saguaro.speedup(h, tokens, tokens, time, time, batch) - instant
        if abs(batch - critical) > TOLERANCE:
            trial.equal(lead > 0, batch < critical, f"whether the draft wins a batch of {batch}")
    if math.isfinite(critical):
        waiting = (1 - float(h) ** float(critical)) * time
        trial.close(tokens / (1 + waiting), instant, 1e-12, "the draft's speed-up at n*")
