"""Where a round's time goes, against the hardware's limits, on the default pair.

python benchmarks/round.py [verify] [passes] [context] [drift]
"""

import sys
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import psutil
import torch
from transformers.generation.utils import _speculative_sampling

from mentored.cli.decoding import DEFAULT_DRAFT, DEFAULT_TARGET
from mentored.gpu_impl import verify
from mentored.gpu_impl.engine import Engine, MethodConfig, Pair, kl
from mentored.gpu_impl.models.runner import Runner
from mentored.measure.bench import PROMPTS

LARGE_VOCABULARY = 128_256
DRAFTS = 5
GIGABYTE = 2**30


def interleaved(jobs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Milliseconds of each job, taking turns."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            start = perf_counter()
            job()
            times[name].append(1000 * (perf_counter() - start))
    return times


def logits_of(runner: Runner[Any], ids: list[int], last: int) -> torch.Tensor:
    runner.prefill(row := runner.admit(), ids[:-last])
    return runner.extend([row], runner.padded([ids[-last:]]), [last]).logits[0]


def pass_on(runner: Runner[Any], row: Any, tokens: int) -> Callable[[], object]:
    return lambda: runner.extend([row.fork()], runner.padded([[9] * tokens]), [tokens])


def primed(runner: Runner[Any], length: int) -> Any:
    # Each length has its own text, or part of it would be taken from the one read before.
    runner.prefill(row := runner.admit(), range(length, 2 * length))
    return row


def sampled(pair: Pair, prompt: str, tokens: int) -> list[int]:
    engine = Engine(pair, MethodConfig.parse(rule="lossless"))
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "temperature": 1, "seed": 0}
    engine.complete([generation := engine.prepare(prompt, engine.settings(settings))])
    return generation.sequence.ids


def time_verify(pair: Pair) -> None:
    """On real rows, tiled to a large vocabulary. Only transformers has to apply a softmax."""
    ids = sampled(pair, PROMPTS[0], 60)
    runners = pair.draft_runner(quantised=True), pair.target_runner()
    draft, target = (logits_of(r, ids, 60).repeat(1, 3)[:, :LARGE_VOCABULARY] for r in runners)
    totals: dict[str, float] = {}
    for start in range(0, 60, DRAFTS + 1):
        p, q = (x[None, start : start + n].clone() for x, n in ((draft, 5), (target, 6)))
        laws = p.softmax(-1), q.softmax(-1)
        for _ in range(8):
            tokens = torch.multinomial(laws[0][0], 1).T
            jobs = {"transformers": partial(_speculative_sampling, tokens, p, DRAFTS, q)}
            jobs |= {
                r: partial(verify, tokens, *laws, r) for r in ("lossless", "odds=2", "kl=0.05")
            }
            jobs["softmax"] = lambda p=p, q=q: (p.softmax(-1), q.softmax(-1))
            for name, times in interleaved(jobs, 1).items():
                totals[name] = totals.get(name, 0) + times[0] / 80
    for name, mean in totals.items():
        print(f"verify, {name}: {mean:.2f} ms, {mean / totals['transformers']:.2f}×")


def time_passes(pair: Pair) -> None:
    target, draft = pair.target_runner(), pair.draft_runner(quantised=True)
    memory, row = torch.ones(GIGABYTE // 4), primed(target, 100)
    jobs = {f"target, {n} tokens": pass_on(target, row, n) for n in (1, 4, 5, 6, 8, 12)}
    drafter = MethodConfig.parse().build(pair)._drafter._model
    engine = Engine(pair, MethodConfig.parse("plain"))
    sequence = engine.prepare(list(range(100, 200)), engine.settings({"temperature": 1})).sequence
    drafter.start(sequence)
    jobs["draft, 1 token"] = pass_on(draft, primed(draft, 100), 1)
    jobs["five draft steps, with sampling"] = partial(drafter.draft, [sequence], [DRAFTS])
    times = interleaved({**jobs, "reading 1 GiB": memory.sum}, 11)
    for name, values in times.items():
        print(f"{name}: {median(values):.1f} ms ({min(values):.1f} to {max(values):.1f})")
    for source in (pair.target, pair.draft):
        limit = median(times["reading 1 GiB"]) * source.checkpoint.size / GIGABYTE
        print(f"reading the {source.role}'s 16-bit weights: {limit:.1f} ms")


def time_contexts(pair: Pair) -> None:
    runners = {"target": pair.target_runner(), "draft": pair.draft_runner(quantised=True)}
    jobs = {}
    for length in (200, 2000):
        start = perf_counter()
        rows = {role: primed(runner, length) for role, runner in runners.items()}
        seconds, memory = perf_counter() - start, psutil.Process().memory_info().rss
        print(f"{length} more tokens: read in {seconds:.1f} s, {memory / 1e9:.2f} GB resident")
        for role, tokens in (("target", 1), ("target", 6), ("draft", 1)):
            jobs[f"{role}, {tokens} on {length}"] = pass_on(runners[role], rows[role], tokens)
    for name, values in interleaved(jobs, 9).items():
        print(f"{name}: {median(values):.1f} ms")


def measure_drift(pair: Pair) -> None:
    """KL from the target as stored to the target in each faster dtype, on its own samples."""
    texts = [sampled(pair, prompt, 64) for prompt in PROMPTS[:3]]

    def laws(of: Pair) -> torch.Tensor:
        return torch.cat([logits_of(of.target_runner(), ids, 64) for ids in texts]).softmax(-1)

    exact = laws(pair)
    for dtype in ("bfloat16", "int8"):
        drift = kl(laws(Pair(DEFAULT_TARGET, None, dtype=dtype)), exact)
        print(f"{dtype}: mean KL {drift.mean():.2g}, worst {drift.max():.2g}")


PARTS = {
    "verify": time_verify,
    "passes": time_passes,
    "context": time_contexts,
    "drift": measure_drift,
}

if __name__ == "__main__":
    with torch.inference_mode():
        models = Pair(DEFAULT_TARGET, DEFAULT_DRAFT, device="cpu")
        for part in sys.argv[1:] or PARTS:
            PARTS[part](models)
