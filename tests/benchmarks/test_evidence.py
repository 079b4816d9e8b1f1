import json
import runpy
import sys
from pathlib import Path

import pytest

from mentored._measure.tuning import summary
from tests.gpu_impl.diversed.markov import chain, saved_pair, write_rows

SCRIPT = str(Path(__file__).parents[2] / "benchmarks/evidence.py")


def test_a_run_scores_every_configuration_and_resumes(tmp_path, monkeypatch, capsys):
    models = saved_pair(tmp_path, chain({"?": {"1": 1}}), chain({"?": {"2": 1}}, seed=1))
    items = [
        {"question": f"Item {'x' * n}?", "answer": f"So\n#### {1 + (n == 0)}"} for n in range(9)
    ]
    flags = ["--gsm8k", write_rows(tmp_path / "test.jsonl", items[:4]), "--tasks", "gsm8k"]
    flags += ["--gsm8k-train", write_rows(tmp_path / "train.jsonl", items)]
    flags += ["--output", str(tmp_path), "--max-new-tokens", "2", "--steps", "2", "--timed", "2"]
    monkeypatch.setattr(sys, "argv", [SCRIPT, *models, *flags])
    monkeypatch.setattr(summary, "_BUDGETS", {"odds": "2"})

    def run():
        runpy.run_path(SCRIPT, run_name="__main__")
        return capsys.readouterr().out

    tables = run()
    assert "| target alone | 0.750 (0.301 to 0.954) | +0.000 ± 0.000 |" in tables
    assert "| lossless | 0.750 " in tables
    assert "| draft alone | 0.250 (0.046 to 0.699) | -0.500 " in tables
    for name in ("odds=2", "odds=4", "kl=0.1", "ensemble=", "diversed", "smc"):
        assert f"\n| {name}" in tables
    tuning = (tmp_path / "gsm8k/tuning.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt"] for line in tuning] == [i["question"] for i in items[4:]]

    def texts():
        return [json.loads(line)["text"] for line in journal.read_text().splitlines()]

    journal = tmp_path / "gsm8k/diversed.test.jsonl"
    whole = texts()
    journal.write_text(journal.read_text().splitlines(keepends=True)[0] + '{"version": 1, "ind')
    assert run() == tables
    assert texts() == whole
    monkeypatch.setattr(sys, "argv", [*sys.argv, "--steps", "3"])
    with pytest.raises(SystemExit):
        run()
    assert "other flags" in capsys.readouterr().err
