"""Race our decoders against transformers and running llama.cpp servers, in one run.

    python benchmarks/peers.py --llama "f16=8081" --llama "f16 speculative=8082"

Each --llama names a llama-server on a port of this machine. docs/performance.md says how to
start fair ones.
"""

import argparse
import json
from urllib.request import ProxyHandler, Request, build_opener

from mentored.cli.decoding import DEFAULT_DRAFT, DEFAULT_TARGET
from mentored.gpu_impl.engine import Engine, MethodConfig, Pair
from mentored.gpu_impl.loading.placement import parse_dtype
from mentored.measure import bench
from mentored.measure.bench import Batch, Contender, Run
from mentored.measure.bench_contenders import ours, transformers_contenders


def llama_cpp(server: str) -> Contender:
    name, _, port = server.rpartition("=")
    url = f"http://127.0.0.1:{int(port)}/completion"

    def run(batch: Batch, tokens: int, seed: int) -> Run:
        sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": seed}
        # Left on, its other samplers sort the whole vocabulary for nothing.
        body = {"prompt": batch[0], "n_predict": tokens, "samplers": ["temperature"], **sampling}
        request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=600) as response:
            timings = json.load(response)["timings"]
        # Its clock starts after the first token, which comes with the prompt.
        return Run(timings["predicted_n"] - 1, timings["predicted_ms"] / 1000)

    return Contender(f"llama.cpp {name}", run, steady="speculative" not in name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", action="append", default=[], metavar="NAME=PORT")
    parser.add_argument("--dtype", action="append", default=[], help="also run ours in this")
    parser.add_argument("--transformers", action="append", default=[], metavar="DTYPE")
    parser.add_argument("--rules", nargs="*", default=["lossless", "odds=2"])
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--prompts", type=int, default=len(bench.PROMPTS))
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()

    contenders = [llama_cpp(server) for server in args.llama]
    for dtype in (*args.dtype, None):
        pair = Pair(args.target, args.draft, dtype=dtype)
        choices = {"plain": MethodConfig.parse("plain")} if dtype is None else {}
        choices |= {rule: MethodConfig.parse(rule=rule) for rule in args.rules}
        for name, choice in choices.items():
            engine = Engine(pair, choice)
            contenders.append(ours(f"{name} ({dtype})" if dtype else name, engine, 1))
    for dtype in args.transformers:
        contenders += transformers_contenders(pair, parse_dtype(dtype), 1, args.batch_size)
    prompts = [bench.PROMPTS[index % len(bench.PROMPTS)] for index in range(args.prompts)]
    ids = [engine.prepare(prompt, engine.settings({})).sequence.ids for prompt in prompts]
    batches = [ids[at : at + args.batch_size] for at in range(0, len(ids), args.batch_size)]
    runs = bench.race(contenders, batches, args.tokens, seed=0)

    baselines = ["plain", *(["lossless"] if "lossless" in runs else [])]
    for peer in ("transformers", "llama.cpp f16", "llama.cpp"):
        if names := [name for name in runs if name.startswith(peer)]:
            baselines.append(max(names, key=lambda name: bench.speed(runs[name])))
    for name, own in runs.items():
        ratios = {other: bench.ratio(own, runs[other]) for other in baselines}
        print(json.dumps(bench.summarise(name, own) | {"over": ratios}))


if __name__ == "__main__":
    main()
