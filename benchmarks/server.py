"""Time `mentored serve` against `Decoder`, and against running llama.cpp servers.

    python benchmarks/server.py --llama f16=8081

First one streaming client and `Decoder` take turns at the same seeded texts. Then 1, 4 and 16
clients call each server at once. Every time is the caller's own, and includes the prompt.
Each --llama names a llama-server on a port of this machine, started with `-np 16`.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from itertools import count, islice
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from transformers import AutoTokenizer

from mentored import Decoder
from mentored.cli.decoding import DEFAULT_DRAFT, DEFAULT_TARGET
from mentored.measure.bench import PROMPTS
from mentored.measure.intervals import paired_ratio_interval

SAMPLING = {"temperature": 0.7, "top_k": 0, "top_p": 1, "min_p": 0}
LLAMA_FIELDS = {"samplers": ["temperature"]}  # the others sort the whole vocabulary for nothing


class Timed(NamedTuple):
    text: str
    tokens: int
    first_token_seconds: float
    seconds: float


@contextmanager
def our_server(args: argparse.Namespace) -> Iterator[subprocess.Popen[bytes]]:
    command = [sys.executable, "-m", "mentored", "serve", "--port", "0", "--json"]
    command += ["--target", args.target, "--draft", args.draft]
    command += ["--dtype", args.dtype] if args.dtype else []
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


def stream(port: int, fields: dict[str, Any], prompt: list[int]) -> Timed:
    body = {"prompt": prompt, "stream": True, "ignore_eos": True, **SAMPLING, **fields}
    text, first, began = "", None, perf_counter()
    with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/completions", json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                first = first or perf_counter() - began
                text += "".join(choice["text"] for choice in chunk["choices"])
    return Timed(text, chunk["timings"]["predicted_n"], first, perf_counter() - began)


def against_decoder(
    decoder: Decoder, port: int, prompts: Iterator[list[int]], pairs: int, tokens: int
) -> dict[str, Any]:
    served, direct = [], []
    for seed in range(pairs):
        prompt = next(prompts)
        if seed % 2:
            served.append(stream(port, {"max_tokens": tokens, "seed": seed}, prompt))
        began = perf_counter()
        result = decoder.generate(prompt, tokens, seed=seed, eos_token_id=[], **SAMPLING)
        direct.append(perf_counter() - began)
        if not seed % 2:
            served.append(stream(port, {"max_tokens": tokens, "seed": seed}, prompt))
        if served[-1].text != result.text:
            raise RuntimeError("the two wrote different texts, so their times do not compare")
    seconds = [each.seconds for each in served]
    return {
        "decoder_tokens_per_second": pairs * tokens / sum(direct),
        "server_tokens_per_second": pairs * tokens / sum(seconds),
        "ratio": sum(direct) / sum(seconds),
        "interval": paired_ratio_interval(direct, seconds),
        "each": [round(a / b, 3) for a, b in zip(direct, seconds, strict=True)],
    }


def wave(port: int, fields: dict[str, Any], prompts: list[list[int]]) -> dict[str, float]:
    began = perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        answers = list(pool.map(partial(stream, port, fields), prompts))
    firsts = [answer.first_token_seconds for answer in answers]
    return {
        "tokens_per_second": sum(answer.tokens for answer in answers) / (perf_counter() - began),
        "median_seconds_to_first_token": statistics.median(firsts),
        "most_seconds_to_first_token": max(firsts),
    }


def numbered_prompts(tokenizer: Any, first: int) -> Iterator[list[int]]:
    """The number keeps a cache from holding more of a prompt than its system message."""
    for number in count():
        question = f"{first + number}. {PROMPTS[number % len(PROMPTS)]}"
        messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": question}]
        yield tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", action="append", default=[], metavar="NAME=PORT")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--dtype")
    parser.add_argument("--pairs", type=int, default=8, help="of texts against Decoder, or 0")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 4, 16])
    parser.add_argument("--rules", nargs="*", default=["lossless", "odds=2"], help="of the clients")
    parser.add_argument("--tokens", type=int, default=24, help="in each answer")
    args = parser.parse_args()

    with our_server(args) as process:
        decoder = Decoder(args.target, args.draft, dtype=args.dtype) if args.pairs else None
        tokenizer = AutoTokenizer.from_pretrained(args.target)
        port = urlsplit(json.loads(process.stdout.readline())["url"]).port
        servers = [(f"mentored {rule}", port, {"rule": rule}) for rule in args.rules]
        for name, _, theirs in (each.rpartition("=") for each in args.llama):
            servers.append((f"llama-server {name}", int(theirs), LLAMA_FIELDS))
        warm_up = next(numbered_prompts(tokenizer, 0))
        for each in {port, *(own for _, own, _ in servers)}:
            stream(each, {"max_tokens": 4}, warm_up)
        if decoder is not None:
            with decoder:
                decoder.generate(warm_up, 4)
                prompts = numbered_prompts(tokenizer, 100)
                row = against_decoder(decoder, port, prompts, args.pairs, args.tokens)
            print(json.dumps(row), flush=True)
        firsts = count(200, 20)
        for clients in args.clients:
            for name, own, fields in servers:
                prompts = list(islice(numbered_prompts(tokenizer, next(firsts)), clients))
                row = wave(own, {"max_tokens": args.tokens, **fields}, prompts)
                print(json.dumps({"server": name, "clients": clients, **row}), flush=True)


if __name__ == "__main__":
    main()
