"""How fast the curves are: `python benchmarks/curve.py`. Exits 1 if a target is missed."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np

import mentored
from mentored import reference, solvers
from mentored.solvers import convex

SMALL, LARGE = 1_000, 128_256
PROMPT = "The history of the printing press begins in"


def synthetic_pair(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Log-normal laws whose ratios are all distinct."""
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=size)
    draft, target = np.exp(logits + rng.normal(size=size)), np.exp(logits)
    return draft / draft.sum(), target / target.sum()


def real_pair() -> list[np.ndarray]:
    """distilgpt2's and gpt2's laws for the token after the prompt."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained("openai-community/gpt2")(PROMPT, return_tensors="pt")
    return [
        AutoModelForCausalLM.from_pretrained(name)(**ids).logits[0, -1].softmax(-1).detach().numpy()
        for name in ("distilbert/distilgpt2", "openai-community/gpt2")
    ]


def medians(*jobs: Callable[[], object], rounds: int) -> list[float]:
    """Seconds for each job, after one warm-up. Jobs take turns, so noise falls on all alike."""
    samples: list[list[float]] = [[] for _ in jobs]
    for _ in range(rounds + 1):
        for job, seconds in zip(jobs, samples, strict=True):
            start = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in samples]


def report(what: str, figures: str, value: float, limit: str, met: bool) -> bool:
    print(f"{what:<44}{figures:<28}{value:>7.2f}  {limit:<14}{'met' if met else 'MISSED'}")
    return met


def build() -> bool:
    draft, target = synthetic_pair(LARGE)
    ours, sort = medians(
        partial(solvers.Curve, draft, target), partial(np.argsort, draft / target), rounds=40
    )
    figures = f"{ours * 1e3:.1f} ms / {sort * 1e3:.1f} ms"
    return report("build / argsort, n = 128,256", figures, ours / sort, "≤ 3", ours <= 3 * sort)


def queries() -> bool:
    curves = [solvers.Curve(*synthetic_pair(size)) for size in (LARGE, SMALL)]
    shares = np.random.default_rng(1).random(100)

    def sweep(query: Callable[[float], object], values: list[float]) -> None:
        for value in values:
            query(value)

    met = True
    for name, values, first in (
        ("at_a", 3 * shares, ()),
        ("at_b", shares, ()),
        ("at_odds", 1 + 9 * shares, ()),
        ("at_acceptance", 0.7 + 0.3 * shares, ()),
        ("at_budget", 0.3 * shares, ("kl",)),
    ):
        jobs = [partial(sweep, partial(getattr(c, name), *first), values.tolist()) for c in curves]
        large, small = (seconds / len(shares) for seconds in medians(*jobs, rounds=20))
        figures = f"{large * 1e6:.1f} µs / {small * 1e6:.1f} µs"
        what = f"{name}, n = 128,256 / n = 1,000"
        met &= report(what, figures, large / small, "≤ 2", large <= 2 * small)
    return met


def against_cvxpy() -> bool:
    draft, target = np.random.default_rng(0).dirichlet(np.full(SMALL, 2.0), size=2)
    met = True
    for name in ("kl", "reverse_kl", "hellinger", "chi2", "tv"):

        def solves(rule: str = f"{name}=0.05") -> object:
            return [mentored.solve(draft, target, rule).distribution for _ in range(50)]

        program = partial(convex.md1, draft, target, name, 0.05)
        ours, theirs = medians(solves, program, rounds=7)
        ours /= 50
        figures = f"{theirs * 1e3:.1f} ms / {ours * 1e3:.3f} ms"
        what = f"cvxpy / solve, {name}=0.05, n = 1,000"
        met &= report(what, figures, theirs / ours, "≥ 100", theirs >= 100 * ours)
    return met


def exact() -> bool:
    draft, target = real_pair()
    start = time.perf_counter()
    curve = reference.Curve(draft, target)
    built = time.perf_counter() - start
    total = sum(curve.at_budget("kl", 0.05).distribution)
    seconds = time.perf_counter() - start
    what, figures = f"exact curve, kl=0.05 and π, n = {len(draft):,}", f"{built:.1f} s to build"
    return report(what, figures, seconds, "≤ 10 s", seconds <= 10 and total == 1)


if __name__ == "__main__":
    sys.exit(0 if all([build(), queries(), against_cvxpy(), exact()]) else 1)
