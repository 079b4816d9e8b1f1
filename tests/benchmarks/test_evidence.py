import json
import sys

import pytest

from benchmarks import tune_check
from benchmarks.evidence.__main__ import main
from benchmarks.evidence.parts import matched
from tests.gpu_impl.toys import byte_tokenizer, saved
from tests.measure.machine import pretend_machine
from tests.training.markov import DRAFT, TARGET, chain, saved_pair, write_rows


def test_a_run_answers_every_question_and_resumes(tmp_path, monkeypatch, capsys):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    flags = ["evidence", "gsm8k", "--output", str(tmp_path), "--block", "2", "--other-items", "2"]
    for role, digit in (("target", 1), ("draft", 2)):
        model = chain({"?": {str(digit): 1}}, seed=digit)
        flags += [f"--{role}", saved(model, tmp_path / role, tokenizer)]
    items = [{"question": f"Item {n}?", "answer": f"<<7>>#### {1 + (n == 0)}"} for n in range(11)]
    flags += ["--test", write_rows(tmp_path / "test.jsonl", items[:4])]
    flags += ["--train", write_rows(tmp_path / "train.jsonl", items)]
    flags += ["--max-new-tokens", "2", "--steps", "2", "--timed", "2"]
    pretend_machine(monkeypatch, timed=False)

    def run(*more):
        monkeypatch.setattr(sys, "argv", [*flags, *more])
        main()
        return capsys.readouterr().out

    tables = run()
    assert "The default: 4 items, 2 timed" in tables
    assert "| lossless | 75.0 (30.1 to 95.4) |" in tables
    for name in ("default", "int8"):
        assert (
            f"| {name}, odds=2 | 75.0 (30.1 to 95.4) | +0.0 (-32.7 to +32.7) | 0, 0 | 100%"
            in tables
        )
    for name in ("SMC, 2 particles", "SMC, 8 particles", "head", "ensemble=0.", "odds=1024"):
        assert f"\n| {name}" in tables
    assert "Time ran out" not in tables
    for name, numbers in (("tune", (7, 8)), ("train", (9, 10))):
        rows = map(json.loads, (tmp_path / f"gsm8k/{name}.jsonl").read_text().splitlines())
        assert [[m["content"] for m in row["messages"]] for row in rows] == [
            ["Item 4?", "#### 1", "Item 5?", "#### 1", "Item 6?", "#### 1", f"Item {n}?"]
            for n in numbers
        ]
    assert run("--hours", "0") == tables
    (tmp_path / "gsm8k/default/lossless.2-4.json").unlink()
    partial = run("--hours", "0")
    assert "The default: 2 items" in partial
    assert "| head |" in partial
    assert "Time ran out" in partial
    assert "The default: 4 items" in run()
    with pytest.raises(SystemExit):
        run("--max-new-tokens", "3")
    assert "other flags" in capsys.readouterr().err


def test_rules_are_matched_to_a_heads_acceptance():
    overlaps = {"lossless": 0.6, "odds=2": 0.65, "odds=8": 0.75, "head": 0.7}
    tuned = {"rows": [{"rule": rule, "overlap": x} for rule, x in overlaps.items()]}
    assert matched(tuned, "head") == ("ensemble=0.250", "odds=4.00")


def test_the_check_of_tune_fails_on_a_wrong_speed(tmp_path, monkeypatch, capsys):
    pretend_machine(monkeypatch, timed=False)
    flags = saved_pair(tmp_path, chain(TARGET), chain(DRAFT, seed=1))
    flags += ["--input", write_rows(tmp_path / "rows.jsonl", ["?"] * 4), "--max-new-tokens", "3"]
    monkeypatch.setattr(sys, "argv", ["tune_check", *flags])
    monkeypatch.setattr(tune_check, "_TOLERANCE", 0)
    assert tune_check.main() == 1
    assert "On unseen prompts" in capsys.readouterr().out
