"""Run vLLM's real sampler classes through the plug-in, on a CPU.

pip download --no-deps vllm==0.35.0
python -m tools.vllm_check vllm-0.35.0-*.whl
"""

import os
import random
import sys
import tempfile
from collections import Counter
from fractions import Fraction
from importlib.metadata import entry_points
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch
from scipy.stats import binomtest

from mentored import MentoredError
from mentored.reference import mentor
from tools.vllm_on_cpu import unpack

RULE, STEPS, CPU = "odds=2", 3, torch.device("cpu")
SAMPLES, LEVEL = 300, 1e-4
NEUTRAL = SimpleNamespace(
    temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, logprobs=0, logprob_token_ids=None,
    repetition_penalty=1.0, frequency_penalty=0.0, presence_penalty=0.0, logit_bias=None,
    allowed_token_ids=None, min_tokens=0, all_stop_token_ids=set(), bad_words_token_ids=None,
    thinking_token_budget=None, structured_outputs=None,
)  # fmt: skip


def request(seed, draft, target, **settings):
    """`draft` has a row of logits for each drafted token, and `target` one more."""
    return SimpleNamespace(draft=draft, target=target, settings={"seed": seed, **settings})


def step(requests, drafting, method="standard"):
    """One step of vLLM, which drafts too. Gives each request's (drafts, emitted, logprobs)."""
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
    from vllm.v1.worker.gpu.states import RequestState

    count, size = len(requests), requests[0].target.shape[1]
    slots = np.arange(count, dtype=np.int32)[::-1].copy()  # not the order of the batch
    states = RequestState(count, 16, 16, STEPS, size, CPU)
    config = SimpleNamespace(reasoning_config=None)
    sampler = Sampler(config, count, size, CPU, states, "processed_logprobs", STEPS + 1)
    for slot, one in zip(slots, requests, strict=True):
        sampler.add_request(slot, SimpleNamespace(**vars(NEUTRAL) | one.settings))
    sampler.apply_staged_writes()
    speculation = SimpleNamespace(
        num_speculative_tokens=STEPS,
        rejection_sample_method=method,
        enable_adaptive_verification=False,
        fly_window_size=1,
        fly_entropy_threshold=0.3,
        fly_entropy_top_k=3,
    )
    verifier = RejectionSampler(sampler, speculation, CPU)
    drafts, cache = drafted(requests, slots, sampler.sampling_states, drafting)
    lengths = torch.tensor([len(one.target) for one in requests])
    starts = np.array([0, *accumulate(lengths.tolist())], dtype=np.int32)
    places = torch.cat([torch.arange(length) for length in lengths])
    batch = SimpleNamespace(
        num_reqs=count,
        input_ids=torch.tensor([token for row in drafts for token in (0, *row)], dtype=torch.int32),
        positions=places + 1,
        logits_indices=torch.arange(len(places)),
        idx_mapping=torch.from_numpy(slots),
        idx_mapping_np=slots,
        expanded_idx_mapping=torch.from_numpy(slots).repeat_interleave(lengths),
        expanded_local_pos=places.int(),
        cu_num_logits=torch.from_numpy(starts),
        cu_num_logits_np=starts,
        seq_lens=lengths.int() + 1,
        seq_lens_cpu_upper_bound=lengths.int() + 1,
    )
    output = verifier(torch.cat([one.target for one in requests]), batch, cache)
    logprobs = output.logprobs_tensors and output.logprobs_tensors.logprobs[:, 0].tolist()
    return [
        (row, ids[:emitted].tolist(), logprobs and logprobs[start : start + emitted])
        for row, ids, emitted, start in zip(
            drafts, output.sampled_token_ids, output.num_sampled.tolist(), starts, strict=False
        )
    ]


def drafted(requests, slots, states, drafting):
    """The drafts and their cached logits, made as vLLM's drafters make them."""
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
    from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

    if drafting == "greedy":
        return [one.draft.argmax(-1).tolist() for one in requests], None
    shape = len(requests), STEPS, requests[0].target.shape[1]
    cache = DraftLogitsCache(*shape, dtype=torch.float32, fill=0.0, device=CPU)
    rows = [(i, place) for i, one in enumerate(requests) for place in range(len(one.draft))]
    owners, places = torch.tensor(rows).T
    tokens = gumbel_sample(
        torch.cat([one.draft for one in requests]),
        torch.from_numpy(slots)[owners],
        states.temperature.gpu,
        states.seeds.gpu,
        places + 1,
        apply_temperature=True,
        is_drafting=True,
        logits_cache=cache.values,
        logits_cache_col=places,
    )
    return [tokens[owners == i].tolist() for i in range(len(requests))], cache


def plug_in(rule):
    """Load the installed plug-ins, as vLLM does when it starts."""
    import vllm.plugins

    os.environ["MENTORED_RULE"] = rule
    vllm.plugins.plugins_loaded = False
    vllm.plugins.load_general_plugins()


def mixed_batch():
    """Ragged rows, with greedy ones among others at several settings."""
    settings = [{}, {"temperature": 0.0}, {"temperature": 0.6}, {"top_k": 3}, {"top_p": 0.8}]
    generator = torch.Generator().manual_seed(0)
    logits = [torch.randn(2 * (seed % 4) + 1, 6, generator=generator) for seed in range(20)]
    return [
        request(seed, rows[: len(rows) // 2], rows[len(rows) // 2 :], **settings[seed % 5])
        for seed, rows in enumerate(logits)
    ]


def processed(one):
    """The target's laws after the request's settings."""
    laws = (one.target.double() / (one.settings.get("temperature") or 1)).softmax(-1)
    better = laws[:, None, :] > laws[:, :, None]
    laws = laws * (better.sum(-1) < one.settings.get("top_k", np.inf))
    laws = laws * ((better * laws[:, None, :]).sum(-1) < one.settings.get("top_p", 1))
    return laws / laws.sum(-1, keepdim=True)


def exact(row):
    masses = [Fraction(mass) for mass in row.tolist()]
    return [mass / sum(masses) for mass in masses]


def with_the_oracles_pi(one, drafting):
    """The request for which stock vLLM, with no settings left to apply, verifies against π."""
    temperature = one.settings.get("temperature", 1.0)
    if temperature == 0:
        return one
    laws, drafts = processed(one), (one.draft.double() / temperature).softmax(-1)
    if drafting == "greedy":
        drafts = torch.eye(laws.shape[1])[one.draft.argmax(-1)]
    for place, draft in enumerate(drafts):
        pi = mentor(exact(draft), exact(laws[place]), RULE)
        laws[place] = torch.tensor([float(mass) for mass in pi])
    return request(one.settings["seed"], one.draft / temperature, laws.log().float())


def follows_the_oracle(drafting):
    """Sample a first token, and test it against π and against the target."""
    draft, target = torch.tensor([[0.9, 0.06, 0.04]]), torch.tensor([[0.4, 0.15, 0.45]] * 2)
    seeds = random.Random(0).sample(range(2**62), SAMPLES)
    requests = [request(seed, draft.log(), target.log(), logprobs=None) for seed in seeds]
    counts = Counter(emitted[0] for _, emitted, _ in step(requests, drafting))
    pi = mentor(exact(draft[0]) if drafting != "greedy" else (1, 0, 0), exact(target[0]), RULE)
    print(f"  seen {[round(counts[token] / SAMPLES, 3) for token in range(3)]}", end=", ")
    print(f"π {[round(float(mass), 3) for mass in pi]}, target [0.4, 0.15, 0.45]")

    def fits(law):
        return all(binomtest(counts[i], SAMPLES, float(law[i])).pvalue > LEVEL for i in range(3))

    return fits(pi) and not fits(target[0])


def reports_the_target(requests, results):
    return all(
        abs(logprob - processed(one)[place, token].log()) < 1e-4
        for one, (_, emitted, logprobs) in zip(requests, results, strict=True)
        for place, (token, logprob) in enumerate(zip(emitted, logprobs, strict=True))
    )


def refused(method):
    try:
        step(mixed_batch()[:2], "greedy", method)
    except MentoredError:
        return True
    return False


def checks():
    plugins = entry_points(group="vllm.general_plugins")
    if "mentored" not in plugins.names:
        sys.exit("install mentored first, so that vLLM can find its plug-in")
    batch = mixed_batch()
    modes = [(d, m) for d in ("greedy", "probabilistic") for m in ("standard", "block")]
    stock = {mode: step(batch, *mode) for mode in modes}
    wanted = {m: step([with_the_oracles_pi(one, m[0]) for one in batch], *m) for m in modes}
    plug_in("")
    for mode in modes:
        yield f"no rule, {mode}: the stock results", step(batch, *mode) == stock[mode]
    plug_in(RULE)
    for mode in modes:
        results = step(batch, *mode)
        got, oracle, plain = ([row[1] for row in r] for r in (results, wanted[mode], stock[mode]))
        yield f"{RULE}, {mode}: the tokens that the oracle's π gives", got == oracle != plain
        yield f"{RULE}, {mode}: the target's logprobs", reports_the_target(batch, results)
    for drafting in ("greedy", "probabilistic"):
        yield f"{RULE}, {drafting} drafts: the oracle's law", follows_the_oracle(drafting)
    yield "fly is refused", refused("fly")


def main(wheel):
    with tempfile.TemporaryDirectory() as folder:
        print(f"vLLM {unpack(wheel, folder)}")
        failures = 0
        for title, holds in checks():
            print("ok    " if holds else "FAILED", title, flush=True)
            failures += not holds
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
