"""Every method behind the server."""

import json
import time

import jsonschema
import openai
import psutil
import pytest

from tests.server.servers import eventually, serving

SCHEMA = {"type": "array", "items": {"enum": ["red", "kite"]}, "minItems": 1, "maxItems": 2}


def complete(server, **fields):
    return server.client.completions.create(model="any", prompt="a red kite", **fields)


def assert_it_serves(server, greedy_text):
    assert complete(server, temperature=0).choices[0].text == greedy_text
    wanted = {"response_format": {"type": "json_object", "schema": SCHEMA}}
    chunks = list(complete(server, seed=0, max_tokens=200, stream=True, extra_body=wanted))
    jsonschema.validate(json.loads("".join(chunk.choices[0].text for chunk in chunks)), SCHEMA)
    assert server.when_idle()["kv_cache_held_tokens"] == 0
    return chunks[-1].mentored


@pytest.fixture(scope="module")
def greedy_text(server):
    return complete(server, temperature=0).choices[0].text


@pytest.mark.parametrize(("method", "rule"), [("plain", "lossless"), ("smc", None)])
def test_methods_that_take_no_rule(tmp_path, flags, greedy_text, method, rule):
    with serving(tmp_path, *flags, "--method", method) as server:
        report = assert_it_serves(server, greedy_text)
        assert (report["method"], report["rule"]) == (method, rule)
        assert (report["choices"][0]["kl_bound"] is not None) == (method == "smc")
        with pytest.raises(openai.BadRequestError, match="takes no rule"):
            complete(server, extra_body={"rule": "odds=2"})


def test_saguaro_outlives_its_worker_and_starts_another(tmp_path, flags, greedy_text):
    with serving(tmp_path, *flags, "--method", "saguaro") as server:
        assert assert_it_serves(server, greedy_text)["choices"][0]["hit_rate"] is not None
        (worker,) = psutil.Process(server.process.pid).children()
        stream = complete(server, max_tokens=150, stream=True, extra_body={"ignore_eos": True})
        next(stream)
        worker.kill()
        assert list(stream)[-1].timings["predicted_n"] == 150

        def drafts_again():
            time.sleep(0.5)
            answer = complete(server, temperature=0)
            assert answer.choices[0].text == greedy_text
            return answer.timings["draft_n"]

        eventually(drafts_again)
        (successor,) = psutil.Process(server.process.pid).children()
    assert not successor.is_running()
