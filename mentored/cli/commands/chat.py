"""Chat with a model in the terminal.

Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves. A line that ends in a
backslash goes on. From a pipe, each line is a turn.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from mentored.cli import methods, request_flags
from mentored.cli.output import note, print_json, printable
from mentored.files.messages import Messages
from mentored.spec.errors import MentoredError

if TYPE_CHECKING:
    from mentored.gpu_impl.engine import Engine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    request_flags.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.raw:
        raise MentoredError("a chat needs the chat template, and --raw skips it")
    settings = request_flags.read_settings(args)
    choice = methods.read_choice(args)
    messages: Messages = []
    status = 0
    with closing(methods.load_engine(args, choice)) as engine:
        if not getattr(engine.tokenizer, "chat_template", None):
            raise MentoredError("the target has no chat template: use mentored generate")
        request_flags.check_chat_template(args, engine, settings)
        if engine.settings(settings).params.max_new_tokens is None:
            settings["max_new_tokens"] = engine.target.context
        for text in _turns():
            if text.strip() == "/exit":
                break
            if text.strip() == "/clear":
                messages = []
                note("The chat starts afresh.")
                continue
            asked = [*messages, {"role": "user", "content": text}]
            try:
                answer = _answer(engine, asked, settings, args)
            except MentoredError as error:
                note(f"mentored: error: {error}. That turn is dropped; /clear drops them all.")
                status = 0 if sys.stdin.isatty() else 2
                continue
            if answer is not None:
                messages = [*asked, {"role": "assistant", "content": answer}]
    if args.json:
        print_json({"messages": messages})
    return status


def _turns() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):  # Windows has no readline, and its console edits lines itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # pasted lines are one turn
        note("Ctrl-C stops an answer, /clear starts afresh, and /exit or Ctrl-D leaves.")
    first, more = ("> ", "  ") if is_typed and sys.stdout.isatty() else ("", "")
    while True:
        try:
            text = input(first).removeprefix("\ufeff").removesuffix("\r")
            while text.endswith("\\"):
                text = text[:-1] + "\n" + input(more).removesuffix("\r")
        except KeyboardInterrupt:
            if not is_typed:
                raise
            note("\n/exit or Ctrl-D leaves.")
            continue
        except UnicodeDecodeError:
            raise MentoredError("standard input is not UTF-8 text") from None
        except EOFError:
            return
        if text.strip():
            yield text


def _answer(
    engine: "Engine", messages: Messages, settings: dict[str, Any], args: argparse.Namespace
) -> str | None:
    """As much of it as was shown before any Ctrl-C, or None if that is nothing."""
    shown = ""
    try:
        prompt, own = request_flags.framed(args, messages, {})
        request = engine.prepare(prompt, engine.settings(settings | own))
        with closing(engine.pieces(request)) as pieces:
            for piece in pieces:
                piece = piece if shown else (args.prefill or "") + piece
                shown += piece
                if not args.json:
                    print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
        ending = methods.summary(request, engine.config, args)
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        note("\nStopped.")
        return shown or None
    if not args.json:
        print(flush=True)
        note(ending)
    return shown
