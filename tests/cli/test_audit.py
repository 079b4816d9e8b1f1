import json
import subprocess
import sys

import pytest

from mentored.cli import main

ENGINE = """
import os, signal, torch
from neighbour import RULE
from mentored.gpu_impl import verify
print("chatter on import")

def right(tokens, draft, target):
    os.write(1, b"chatter from C")
    return verify(tokens, draft, target, RULE)

def shouts(tokens, draft, target):
    raise RuntimeError("<script>\\x1b[2J")

def dies(tokens, draft, target):
    os.kill(os.getpid(), signal.SIGKILL)

def stuck(draft, target, prompt, length, seed):
    return [prompt[-1]] * length

def holds_the_interpreter(tokens, draft, target):
    sum(range(10**15))
"""


@pytest.fixture
def audit(tmp_path, monkeypatch, capfd):
    (tmp_path / "engine.py").write_text(ENGINE)
    (tmp_path / "neighbour.py").write_text("RULE = 'odds=2'")
    monkeypatch.chdir(tmp_path)

    def audit(*arguments):
        status = main(["audit", *arguments, "--samples", "500"])
        return status, *capfd.readouterr()

    return audit


def test_json_is_all_that_is_printed(audit):
    status, out, _ = audit("engine:right", "--rule", "odds=2", "--skip", "tiny,ties", "--json")
    report = json.loads(out)
    assert (status, report["passed"], report["findings"]) == (0, True, [])
    assert [p["name"] for p in report["probes"] if p["status"] != "passed"] == ["ties", "tiny"]


def test_a_finding_exits_with_1_and_its_snippet_runs_by_itself(audit, tmp_path):
    status, out, _ = audit("engine.py:right", "--rule", "lossless", "--report", "a/b")
    assert status == 1
    assert "expected  observed" in out
    assert "<th>event</th>" in (tmp_path / "a/b/audit.html").read_text()
    (finding,) = json.loads((tmp_path / "a/b/audit.json").read_text())["findings"]
    run = subprocess.run([sys.executable, "-c", finding["snippet"]], capture_output=True, text=True)
    assert "AssertionError: observed" in run.stderr


def test_an_engines_words_stay_text(audit, tmp_path):
    status, out, _ = audit("engine:shouts", "--report", ".")
    assert status == 1
    assert "<script>\\x1b[2J (engine.py, line 12)" in out
    assert "<script>" not in (tmp_path / "audit.html").read_text()


def test_an_engine_runs_in_its_own_process(audit):
    status, out, _ = audit("--engine", "engine.py:stuck")
    assert status == 1
    assert "of the far pair made 100.0%" in out
    assert "Not tried: eos" in out


@pytest.mark.parametrize(
    ("name", "kind"), [("dies", "crashes"), ("holds_the_interpreter", "hangs")]
)
def test_the_worst_verifiers_are_findings(audit, name, kind):
    status, out, _ = audit(f"engine:{name}", "--timeout", "2", "--json")
    assert (status, [found["kind"] for found in json.loads(out)["findings"]]) == (1, [kind])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["engine:rite"], "Did you mean right?"),
        (["enjine:right"], "No module named 'enjine'"),
        (["engine:right", "--report", "engine.py"], "not a folder"),
    ],
)
def test_bad_input_exits_with_2(audit, arguments, cause):
    status, out, err = audit(*arguments)
    assert (status, out) == (2, "")
    assert cause in err
    assert "Traceback" not in err
