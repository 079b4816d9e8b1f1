"""`mentored chat`, from a pipe and at a real terminal."""

import io
import json
import os
import select
import signal
import sys

import pytest

from mentored import Decoder
from mentored.cli import main
from tests.server.servers import PATIENCE, PROCESSES, at_terminal


def piped(monkeypatch, text, *arguments):
    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
    return main(["chat", "--temperature", "0", "--max-new-tokens", "6", *arguments])


def test_each_turn_sees_the_system_message_and_the_turns_before(monkeypatch, capsys, flags, models):
    text = "forgotten\n/clear\n\na red\\\r\nkite\r\nthe hill\n/exit\nunread\n"
    assert piped(monkeypatch, text, *flags, "--system", "café", "--json") == 0
    decoder = Decoder(models["--target"], dtype="float32")
    expected = [{"role": "system", "content": "café"}]
    for turn in ("a red\nkite", "the hill"):
        expected.append({"role": "user", "content": turn})
        expected.append({"role": "assistant", "content": decoder.generate(expected, 6, 0).text})
    assert json.loads(capsys.readouterr().out) == {"messages": expected[1:]}


def test_a_turn_that_fails_is_dropped_and_the_chat_goes_on(monkeypatch, capsys, flags):
    assert piped(monkeypatch, "a " * 5000 + "\nhi\n", *flags) == 2
    errors = capsys.readouterr().err
    assert "no room" in errors
    assert errors.count("6 tokens at") == 1
    assert piped(monkeypatch, "hi\n", *flags, "--raw") == 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_ctrl_c_stops_an_answer_and_lines_can_be_edited(flags, tokenizer):
    ours, theirs = os.openpty()
    bans = ["--suppress-token", str(tokenizer.eos_token_id), "--seed", "0"]
    chat = PROCESSES.Process(target=at_terminal, args=(os.ttyname(theirs), ["chat", *flags, *bans]))
    chat.start()
    screen = b""

    def read_past(mark):
        nonlocal screen
        while mark not in screen:
            assert ours in select.select([ours, chat.sentinel], [], [], PATIENCE)[0], screen
            screen += os.read(ours, 4096)
        shown, _, screen = screen.partition(mark)
        return shown

    try:
        read_past(b"> ")
        # The first is typed with a slip mended by the left arrow. The second recalls it.
        for keys in (b"kie\x1b[Dt\r", b"\x1b[A\r"):
            os.write(ours, keys)
            line = read_past(b"\n")
            read_past(b"e")  # of the answer
            os.kill(chat.pid, signal.SIGINT)
            assert b"tokens at" not in read_past(b"Stopped.")
            read_past(b"> ")
        assert b"kite" in line
        os.write(ours, b"\x04")
        chat.join(PATIENCE)
        assert chat.exitcode == 0
    finally:
        chat.kill()
        os.close(ours)
        os.close(theirs)
