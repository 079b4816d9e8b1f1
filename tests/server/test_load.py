"""32 clients send 1,000 requests, of which a tenth disconnect and a tenth are malformed."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil

CLIENTS, REQUESTS, TOKENS = 32, 1000, 6
MALFORMED = [b'{"prompt": "a', {"prompt": "a", "n": -1}, {"prompt": [9999]}, {"promt": "a"}]


def test_load(server, tokenizer):
    def send(number):
        kind, stream = number % 10, number // 10 % 2 == 1
        if kind == 0:
            return server.call("/v1/completions", MALFORMED[number // 10 % len(MALFORMED)])[0]
        # The echo names the request, and the bias makes its generated text its own too.
        letter, prompt = chr(ord("A") + number % 26), f"request {number}: "
        bias = {tokenizer.convert_tokens_to_ids(letter): 100}
        body = {"prompt": prompt, "echo": True, "logit_bias": bias, "stream": stream}
        if kind == 1:
            with closing(server.send("/v1/completions", body | {"max_tokens": 2000})) as leaving:
                if stream:
                    assert prompt in leaving.getresponse().readline().decode()
            return "left"
        status, answer = server.call("/v1/completions", body | {"max_tokens": TOKENS})
        chunks = [answer]
        if stream:
            chunks = [json.loads(e.removeprefix("data: ")) for e in answer.split("\n\n")[:-2]]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == prompt + letter * TOKENS
        return status

    process, before = psutil.Process(server.process.pid), server.when_idle()
    outcomes, memory = Counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, REQUESTS, REQUESTS // 4):
            outcomes.update(pool.map(send, range(start, start + REQUESTS // 4)))
            after = server.when_idle()
            memory.append(process.memory_info().rss / 2**20)
    print("MiB after each quarter:", memory)
    assert outcomes == {200: 800, 400: 100, "left": 100}
    assert after["kv_cache_held_tokens"] == 0
    assert after["requests_total:length"] - before.get("requests_total:length", 0) == 800
    assert memory[-1] - memory[0] < 8
