"""One task's study: train a head, match the static ensemble to it, answer the items, and time."""

import argparse
import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from benchmarks.evidence.remembering import Remembering, remembering
from benchmarks.evidence.tables import Answers
from benchmarks.evidence.tasks import IS_RIGHT, Task
from mentored import MentoredError, cli
from mentored.files.atomic import make_folder, write_text
from mentored.gpu_impl.engine import Engine, MethodConfig, Pair

BUDGETS = ("odds=2", "odds=8", "kl=0.1")
NAMES = ("target alone", "draft alone", "lossless", *BUDGETS, "ensemble", "head", "smc")
_TEMPERATURE = 0.7
_TIMED_TOKENS = 48


class Study:
    """Every step's result is kept in a file, so a run goes on from where it stopped."""

    def __init__(self, args: argparse.Namespace, task: Task) -> None:
        self._args, self._task = args, task
        self._folder = make_folder(Path(args.output, task.name))
        self._head = f"diversed={args.head or self._folder / 'head'}"
        self._most = args.max_new_tokens or task.max_new_tokens

    @cached_property
    def tuned(self) -> dict[str, Any]:
        args, items = self._args, self._task.tuning
        flags = ["--target", args.target, "--draft", args.draft, "--dtype", args.dtype]
        flags += ["--max-new-tokens", self._most, "--temperature", _TEMPERATURE]
        flags += ["--batch-size", args.batch_size, "--input"]
        paths = self._folder / "tune.jsonl", self._folder / "train.jsonl"
        count = min(args.tune_prompts, len(items) // 2)
        for path, part in zip(paths, (items[:count], items[count:]), strict=True):
            write_text(path, "".join(json.dumps(item._asdict()) + "\n" for item in part))
        if not args.head:
            training = ["--output", self._folder / "head", "--resume", "--reward", "number"]
            training += ["--steps", args.steps, "--held-out", 0]
            self._command("train", *flags, paths[1], *training)
        return self._command("tune", *flags, paths[0], "--rule", self._head)

    @cached_property
    def static_rule(self) -> str:
        """The ensemble of the head's acceptance on the tuning items. That is linear in w."""
        overlaps = {row["rule"]: row["overlap"] for row in self.tuned["rows"]}
        head, least = overlaps[self._head], overlaps["lossless"]
        return f"ensemble={max(0, head - least) / (1 - least):.3f}"

    def answers(self, names: list[str]) -> dict[str, Answers]:
        """Batch by batch, every configuration answers the same items with the same seeds."""
        size, items = self._args.batch_size, min(self._args.items, len(self._task.test))
        found: dict[str, Answers] = {name: [] for name in names}
        for first in tqdm(range(0, items, size), desc="Batches", disable=None):
            batch = range(first, min(first + size, items))
            for name in names:
                found[name] += self._generated(name, batch, timed=False)
            for runner in self._remembering[1] if "_remembering" in vars(self) else ():
                runner.forget()
        return found

    def timings(self) -> dict[str, Answers]:
        """One item at a time, in an order that rotates, and with nothing remembered."""
        found: dict[str, Answers] = {name: [] for name in NAMES}
        items = min(self._args.timed, len(self._task.test))
        for index in tqdm(range(items), desc="Timing", disable=None):
            turn = 2 * index % len(NAMES)
            for name in NAMES[turn:] + NAMES[:turn]:
                found[name] += self._generated(name, range(index, index + 1), timed=True)
        return found

    @cached_property
    def _pair(self) -> Pair:
        return Pair(self._args.target, self._args.draft, dtype=self._args.dtype)

    @cached_property
    def _remembering(self) -> tuple[Pair, list[Remembering]]:
        return remembering(self._pair)

    def _choice(self, name: str) -> dict[str, Any]:
        if name.endswith("alone"):
            return {"method": "plain"}
        # Never "auto": in a batch on a CPU it drafts nothing, and then no rule has any effect.
        drafting = {"draft_length": self._args.draft_length}
        if name == "smc":
            return drafting | {"method": "smc", "particles": self._args.particles}
        rules = {"head": self._head, "ensemble": self.static_rule}
        return drafting | {"rule": rules.get(name, name)}

    def _generated(self, name: str, batch: range, timed: bool) -> Answers:
        args, choice = self._args, self._choice(name)
        items = [self._task.test[index] for index in batch]
        most = min(self._most, _TIMED_TOKENS) if timed else self._most
        given = {"max_new_tokens": most, "temperature": _TEMPERATURE, "seed": 0, "drift": not timed}

        def generate() -> Answers:
            pair = self._pair if timed else self._remembering[0]
            if name == "draft alone":
                pair, draft = copy(pair), pair.draft_runner()
                pair.target_runner = lambda: draft
            engine = Engine(pair, MethodConfig.parse(**choice))
            prepare = partial(engine.prepare, settings=engine.settings(given))
            waiting = [prepare(self._task.test[index].messages, index=index) for index in batch]
            results = engine.complete(waiting, len(batch))
            return [_record(r, item.answer) for r, item in zip(results, items, strict=True)]

        inputs = [args.target, args.draft, args.dtype, choice, given, items]
        stem = f"{'timed' if timed else 'answers'}/{name}.{batch.start}-{batch.stop}"
        return self._kept(stem.replace(" ", "-"), inputs, generate)

    def _command(self, *arguments: object) -> dict[str, Any]:
        words = [*map(str, arguments), "--json"]

        def run() -> Any:
            with redirect_stdout(io.StringIO()) as output:
                if status := cli.main(words):
                    sys.exit(status)
            return json.loads(output.getvalue())

        return self._kept(words[0], words, run)

    def _kept(self, stem: str, inputs: object, compute: Callable[[], Any]) -> Any:
        path = self._folder / f"{stem}.json"
        if not path.exists():
            make_folder(path.parent)
            write_text(path, json.dumps({"version": 1, "inputs": inputs, "result": compute()}))
        kept = json.loads(path.read_text())
        if json.dumps(kept["inputs"]) != json.dumps(inputs):
            raise MentoredError(f"{path} was made with other flags: choose another --output")
        return kept["result"]


def _record(result: Any, answer: str) -> dict[str, Any]:
    origins, stats = [token.origin for token in result.tokens], result.stats
    return {
        "text": result.text,
        "right": int(IS_RIGHT(result.text, answer)),
        "tokens": len(origins),
        **{origin: origins.count(origin) for origin in ("drafted", "corrected")},
        **{name: getattr(stats, name) for name in ("rounds", "seconds", "kl", "kl_bound")},
    }
