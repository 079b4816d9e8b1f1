import json
import os
import subprocess
import sys

import pytest

from mentored import MentoredError
from mentored.files.journal import Journal

SETTINGS = {"rule": "odds=2", "stop": ("a", "b"), "seed": None}


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\nx,one\ny,\nz,três\n", encoding="utf-8")
    return tmp_path / "in.csv"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


def finish(output, source, settings=SETTINGS):
    with Journal(output, source, settings) as journal:
        for row in reversed(list(journal.pending())):
            journal.record(row, {"error": row.error} if row.error else {"text": row.prompt.upper()})
        return journal.total, journal.done, journal.failed


def test_there_is_one_object_per_row(output, source):
    assert finish(output, source) == (3, 3, 1)
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [(row["version"], row["index"], row["id"], row.get("text")) for row in rows] == [
        (1, 2, "z", "TRÊS"),
        (1, 1, "y", None),
        (1, 0, "x", "ONE"),
    ]


def test_a_run_cut_at_any_byte_resumes_to_the_same_file(output, source, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    finish(output, source)
    whole = output.read_bytes()
    for cut in [*(whole[:size] for size in range(len(whole) + 1)), whole + bytes(99)]:
        output.write_bytes(cut)
        assert finish(output, source) == (3, 3, 1)
        assert output.read_bytes() == whole


def test_saving_the_input_another_way_changes_nothing(output, source):
    finish(output, source)
    source.write_bytes("prompt;id\r\none;x\r\n;y\r\ntrês;z".encode("utf-16"))
    with Journal(output, source, SETTINGS) as journal:
        assert list(journal.pending()) == []


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda ours: b"my notes", "line 1 is not a result"),
        (lambda ours: b'{"prompt": "a"}\n', "line 1 is not a result"),
        (lambda ours: ours + b"my notes", "line 4 is not a result"),
        (lambda ours: ours[:30] + b"\n" + ours, "line 1 is not a result"),
        (lambda ours: ours + ours, "repeated index"),
        (lambda ours: ours.replace(b'"version": 1', b'"version": 2'), "version 2"),
        (lambda ours: ours.replace(b"odds=2", b"odds=3")[:-9], "rule was 'odds=3' and is now"),
        (lambda ours: ours.replace(b'"prompts": "', b'"prompts": "0'), "other prompts"),
    ],
)
def test_another_file_is_refused_and_left_alone(output, source, spoil, cause):
    finish(output, source)
    content = spoil(output.read_bytes())
    output.write_bytes(content)
    with pytest.raises(MentoredError, match=cause):
        finish(output, source)
    assert output.read_bytes() == content


def test_an_edited_input_is_refused(output, source):
    with Journal(output, source, SETTINGS) as journal:
        journal.record(next(journal.pending()), {"text": ""})
        source.write_text("id,prompt\nx,one\ny,\nz,four\n")
        with pytest.raises(MentoredError, match="changed while"):
            list(journal.pending())
    with pytest.raises(MentoredError, match="other prompts"):
        finish(output, source)


def test_the_input_is_refused_under_any_name(output, source):
    os.link(source, output)
    with pytest.raises(MentoredError, match="is the input"):
        finish(output, source)


def test_a_run_that_records_nothing_leaves_no_file(output, source):
    Journal(output, source, SETTINGS).close()
    source.write_text("id,prompt\nx,\n")
    with pytest.raises(MentoredError, match="no usable row; line 2"):
        finish(output, source)
    assert not output.exists()


def test_a_live_run_holds_the_file_and_a_killed_one_does_not(output, source):
    script = (
        "import sys; from mentored.files.journal import Journal\n"
        f"journal = Journal(*sys.argv[1:], {SETTINGS})\n"
        "journal.record(next(journal.pending()), {}); print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, output, source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(MentoredError, match="in use"):
            finish(output, source)
        other.kill()
    with Journal(output, source, SETTINGS) as journal:
        assert [row.index for row in journal.pending()] == [1, 2]
