import json
import sys

import pytest
from scipy.stats import multinomial

from benchmarks.evidence.__main__ import main
from benchmarks.evidence.remembering import remembering
from benchmarks.evidence.tables import paired_interval
from mentored.gpu_impl.engine import Engine, MethodConfig, Pair
from mentored.measure.tuning import summary
from tests.gpu_impl.toys import byte_tokenizer, saved, tiny
from tests.training.markov import chain, write_rows


def test_a_run_scores_every_configuration_and_resumes(tmp_path, monkeypatch, capsys):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    flags = ["evidence", "gsm8k", "--output", str(tmp_path), "--batch-size", "2"]
    for role, digit in (("target", 1), ("draft", 2)):
        model = chain({"?": {str(digit): 1}}, seed=digit)
        flags += [f"--{role}", saved(model, tmp_path / role, tokenizer)]
    items = [{"question": f"Item {n}?", "answer": f"<<7>>#### {1 + (n == 0)}"} for n in range(11)]
    flags += ["--test", write_rows(tmp_path / "test.jsonl", items[:4])]
    flags += ["--train", write_rows(tmp_path / "train.jsonl", items)]
    flags += ["--max-new-tokens", "2", "--steps", "2", "--timed", "2"]
    monkeypatch.setattr(summary, "_BUDGETS", {"odds": "2"})

    def run(*more):
        monkeypatch.setattr(sys, "argv", [*flags, *more])
        main()
        return capsys.readouterr().out

    tables = run()
    assert "| lossless | 75.0 (30 to 95) |" in tables
    assert "| target alone | 75.0 (30 to 95) | +0.0 (-32.7 to +32.7) | 0, 0 | 100% |" in tables
    assert "| draft alone | 25.0 (5 to 70) | -50.0 (-100.0 to +34.7) | 1, 3 | 0% |" in tables
    for name in ("odds=2", "odds=8", "kl=0.1", "ensemble", "head", "smc"):
        assert f"\n| {name} | " in tables
    for name, numbers in (("tune", (7, 8)), ("train", (9, 10))):
        rows = map(json.loads, (tmp_path / f"gsm8k/{name}.jsonl").read_text().splitlines())
        assert [[m["content"] for m in row["messages"]] for row in rows] == [
            ["Item 4?", "#### 1", "Item 5?", "#### 1", "Item 6?", "#### 1", f"Item {n}?"]
            for n in numbers
        ]
    (tmp_path / "gsm8k/answers/head.2-4.json").unlink()
    assert run() == tables
    with pytest.raises(SystemExit):
        run("--draft-length", "2")
    assert "other flags" in capsys.readouterr().err


def test_remembering_saves_work_and_changes_no_text(monkeypatch):
    pair = Pair(tiny(vocabulary=5), tiny(vocabulary=5, seed=1), device="cpu")
    twin, runners = remembering(pair)
    target, scored = pair.target_runner(), []
    extend = target.extend

    def counted(rows, tokens, counts, *more, **named):
        scored.append(sum(counts))
        return extend(rows, tokens, counts, *more, **named)

    def texts(models):
        scored.clear()
        found = []
        for choice in ({"rule": "lossless"}, {}, {"method": "plain"}, {"method": "smc"}):
            engine = Engine(models, MethodConfig.parse(draft_length=3, **choice))
            settings = engine.settings({"max_new_tokens": 12, "seed": 0})
            prompts = [1, 2, 3, 4], [1, 2, 3], [1, 2, 0, 0, 1], [1, 2, 3, 4]
            waiting = [engine.prepare(p, settings, index) for index, p in enumerate(prompts)]
            found += [result.token_ids for result in engine.complete(waiting, 3)]
        return found, sum(scored)

    monkeypatch.setattr(target, "extend", counted)
    expected, work = texts(pair)
    found, less = texts(twin)
    assert found == expected
    assert 0 < less < work
    assert texts(twin) == (expected, 0)
    for runner in runners:
        runner.forget()
    found, again = texts(twin)
    assert found == expected
    assert 0 < again < less


@pytest.mark.parametrize(("gain", "loss"), [(0.02, 0.02), (0.05, 0.15), (0.2, 0.2)])
def test_the_paired_interval_covers_the_true_change(gain, loss):
    items, covered = 48, 0
    law = multinomial(items, [gain, loss, 1 - gain - loss])
    for gained in range(items + 1):
        counts = [(gained, lost, items - gained - lost) for lost in range(items + 1 - gained)]
        for (_, lost, _), chance in zip(counts, law.pmf(counts), strict=True):
            low, high = paired_interval(gained, lost, items)
            covered += chance * (low <= gain - loss <= high)
    assert 0.94 < covered < 0.999
