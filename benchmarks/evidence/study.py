"""Steps whose results are kept in files, so that a run goes on from where it stopped."""

import argparse
import gc
import json
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from tqdm import tqdm

from benchmarks.commands import as_json
from benchmarks.evidence.tables import Answers
from benchmarks.evidence.tasks import IS_RIGHT, Item, Task
from mentored import MentoredError, Result
from mentored.files.atomic import make_folder, write_text
from mentored.gpu_impl.engine import Engine, MethodConfig, Pair
from mentored.measure.paired import answer_each

_TEMPERATURE = 0.7
_TOGETHER = 6  # items that share passes, where none is timed


class UnfinishedError(Exception):
    """There is no time left for a step that has no result yet."""


class Setting(NamedTuple):
    draft: str
    method: dict[str, Any]  # for `MethodConfig.parse`; the rest is as shipped
    dtype: str | None = None


class Study:
    def __init__(self, args: argparse.Namespace, task: Task) -> None:
        self.args, self.is_unfinished, self._task = args, False, task
        self._folder = make_folder(Path(args.output, task.name))
        self._deadline = monotonic() + 3600 * args.hours
        most = args.max_new_tokens or task.max_new_tokens
        self._given = {"max_new_tokens": most, "temperature": _TEMPERATURE, "seed": 0}
        self._tuning = min(args.tune_prompts, len(task.tuning) // 2)

    def answers(self, part: str, settings: Mapping[str, Setting], items: int) -> dict[str, Answers]:
        """Those of the first `items` that every setting has answered.

        The settings take turns, in an order that rotates, so a slowing machine favours none.
        """
        found: dict[str, Answers] = {name: [] for name in settings}
        names, items = list(settings), min(items, len(self._task.test))
        timed = min(items, self.args.timed)
        blocks = [*_blocks(0, timed, self.args.block), *_blocks(timed, items, 5 * self.args.block)]
        with suppress(UnfinishedError):
            for turn, block in enumerate(blocks):
                lead = turn % len(names)
                for name in names[lead:] + names[:lead]:
                    found[name] += self._block(part, name, settings[name], block)
        done = min(map(len, found.values()))
        return {name: answers[:done] for name, answers in found.items()}

    def tuned(self, stem: str, *rules: str) -> Any:
        flags = self._flags("tune", self._task.tuning[: self._tuning])
        flags += ["--dtype", "auto", "--only-draft", "--trial-prompts", 0]
        return self._command(stem, "tune", *flags, *(x for r in rules for x in ("--rule", r)))

    def trained_head(self) -> str:
        """Its rule."""
        flags = self._flags("train", self._task.tuning[self._tuning :])
        flags += ["--output", self._folder / "head", "--resume", "--reward", "number"]
        self._command("train", "train", *flags, "--steps", self.args.steps, "--held-out", 0)
        return f"diversed={self._folder / 'head'}"

    def _flags(self, stem: str, items: list[Item]) -> list[object]:
        path = self._folder / f"{stem}.jsonl"
        write_text(path, "".join(json.dumps(item._asdict()) + "\n" for item in items))
        flags = {"target": self.args.target, "draft": self.args.draft, "input": path, **self._given}
        return [x for name, value in flags.items() for x in ("--" + name.replace("_", "-"), value)]

    def _command(self, stem: str, *arguments: object) -> Any:
        inputs = [*map(str, arguments), self._task.tuning[: self._tuning]]
        return self._kept(stem, inputs, partial(as_json, *arguments))

    def _block(self, part: str, name: str, setting: Setting, block: range) -> Answers:
        items = [self._task.test[index] for index in block]
        is_timed = block.start < self.args.timed

        def answer() -> Answers:
            gc.collect()  # the last setting's weights
            pair = Pair(self.args.target, setting.draft, dtype=setting.dtype)
            with closing(Engine(pair, MethodConfig.parse(**setting.method))) as engine:
                # The worked examples are read once, as a server would, and are not timed.
                warm_up = engine.settings(self._given | {"max_new_tokens": 4})
                engine.complete([engine.prepare(self._task.tuning[0].messages, warm_up)])
                prompts = zip(block, (item.messages for item in items), strict=True)
                results = answer_each(engine, self._given, prompts, 1 if is_timed else _TOGETHER)
                shown = tqdm(results, f"{name}, from item {block.start}", len(block), disable=None)
                pairs = zip(shown, items, strict=True)
                return [_record(result, item.answer, is_timed) for result, item in pairs]

        stem = f"{part}/{name.replace(',', '').replace(' ', '-')}.{block.start}-{block.stop}"
        return self._kept(stem, [self.args.target, setting, self._given, items], answer)

    def _kept(self, stem: str, inputs: object, compute: Callable[[], Any]) -> Any:
        path = self._folder / f"{stem}.json"
        if not path.exists():
            if monotonic() >= self._deadline:
                self.is_unfinished = True
                raise UnfinishedError
            make_folder(path.parent)
            write_text(path, json.dumps({"version": 1, "inputs": inputs, "result": compute()}))
        kept = json.loads(path.read_text())
        if json.dumps(kept["inputs"]) != json.dumps(inputs):
            raise MentoredError(f"{path} was made with other flags: choose another --output")
        return kept["result"]


def _blocks(start: int, stop: int, size: int) -> list[range]:
    return [range(first, min(first + size, stop)) for first in range(start, stop, size)]


def _record(result: Result, answer: str, is_timed: bool) -> dict[str, Any]:
    origins = [token.origin for token in result.tokens]
    return {
        "text": result.text,
        "right": bool(IS_RIGHT(result.text, answer)),
        "tokens": len(origins),
        **{origin: origins.count(origin) for origin in ("drafted", "corrected")},
        **{name: getattr(result.stats, name) for name in ("seconds", "prompt_seconds") if is_timed},
    }
