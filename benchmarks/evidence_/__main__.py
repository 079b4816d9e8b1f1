"""Task accuracy against speed, for every way to decode. Run it again to resume.

    python benchmarks/evidence.py --output DIR --gsm8k test.jsonl --gsm8k-train train.jsonl

The tasks are generated products, and GSM8K (Cobbe et al., 2021) if its files are given. Heads are
trained and rules are compared on tuning items, which are never tested on. Every configuration
answers the same items with the same seeds. The tables go to stdout, in Markdown.
"""

import argparse
import io
import json
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, redirect_stdout
from functools import cache
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

from scipy.stats import binomtest
from tqdm import tqdm

import mentored
from mentored import cli
from mentored._files.atomic import make_folder, write_text
from mentored._files.journal import Journal
from mentored._measure.intervals import Ratios, with_margin
from mentored.cli._decoding import DEFAULT_DRAFT, DEFAULT_TARGET
from mentored.gpu_impl._diversed.examples import read_examples
from mentored.gpu_impl._diversed.rewards import BUILT_IN

BUDGETS = ("odds=2", "odds=4", "kl=0.1")
TEMPERATURE = 0.7
IS_RIGHT = BUILT_IN["number"]
_FACTORS = range(12, 100)

Item = dict[str, Any]


class Task(NamedTuple):
    name: str
    test: list[Item]
    tuning: list[Item]
    max_new_tokens: int


def products(args: argparse.Namespace) -> Task:
    pairs = [(a, b) for a in _FACTORS for b in _FACTORS if a <= b]
    random.Random(0).shuffle(pairs)
    items = [{"prompt": f"What is {a} times {b}?", "answer": a * b} for a, b in pairs]
    half = len(items) // 2
    return Task("products", items[:half][: args.items], items[half:][: args.tuning_items], 64)


def gsm8k(args: argparse.Namespace) -> Task:
    test, tuning = (
        [{"prompt": row.prompt, "answer": row.answer} for row in read_examples(path, IS_RIGHT)[0]]
        for path in (args.gsm8k, args.gsm8k_train)
    )
    test = test[: args.items]
    tested = [item["prompt"] for item in test]
    apart = (item for item in tuning if item["prompt"] not in tested)
    return Task("gsm8k", test, list(islice(apart, args.tuning_items)), 320)


def saved(path: Path, items: list[Item]) -> Path:
    write_text(path, "".join(json.dumps(item) + "\n" for item in items))
    return path


def command(path: Path, *arguments: object) -> dict[str, Any]:
    """The JSON of a `mentored` command, which runs only if `path` does not hold it yet."""
    words = [*map(str, arguments), "--json"]
    if not path.exists():
        with redirect_stdout(io.StringIO()) as output:
            if status := cli.main(words):
                sys.exit(status)
        write_text(path, json.dumps({"command": words, "result": json.loads(output.getvalue())}))
    kept = json.loads(path.read_text())
    if kept["command"] != words:
        raise mentored.MentoredError(f"{path} was made with other flags: choose another --output")
    return dict(kept["result"])


def configurations(args: argparse.Namespace, head: Path, static: str) -> dict[str, dict[str, Any]]:
    """The arguments of each `Decoder`."""
    pair = {"target": args.target, "draft": args.draft}
    return {
        "target alone": {"target": args.target, "method": "plain"},
        "draft alone": {"target": args.draft, "method": "plain"},
        **{rule: pair | {"rule": rule} for rule in ("lossless", *BUDGETS, static)},
        "diversed": pair | {"rule": f"diversed={head}"},
        "smc": pair | {"method": "smc", "particles": args.particles},
    }


def answers(
    args: argparse.Namespace, stem: Path, options: dict[str, Any], most: int
) -> Iterator[list[Item]]:
    """The results on the test items in batches, and then on the timed ones, one at a time."""
    with ExitStack() as stack:
        decoder = cache(lambda: stack.enter_context(mentored.Decoder(**options, dtype=args.dtype)))
        for part, size in (("test", args.batch_size), ("timed", 1)):
            output, source = Path(f"{stem}.{part}.jsonl"), stem.with_name(f"{part}.jsonl")
            settings = options | {"dtype": args.dtype, "most": most, "batch_size": size}
            with Journal(output, source, settings) as journal:
                fill(journal, decoder, size, most, f"{stem.parent.name}, {stem.name}, {part}")
            rows = map(json.loads, output.read_text().splitlines())
            yield sorted(rows, key=lambda row: row["index"])


def fill(journal: Journal, decoder: Any, batch_size: int, most: int, label: str) -> None:
    # A few batches at once keep the batch full. An item's seed is its chunk and its place there.
    chunk_size = 1 if batch_size == 1 else 4 * batch_size
    chunks = groupby(journal.pending(), lambda row: row.index // chunk_size)
    with tqdm(desc=label, total=journal.total, initial=journal.done, disable=None) as bar:
        for chunk, group in chunks:
            rows = list(group)
            # Rows that were recorded before a kill still hold their places.
            prompts = [rows[0].prompt] * (rows[0].index % chunk_size) + [r.prompt for r in rows]
            results = decoder().generate_batch(
                prompts, most, TEMPERATURE, seed=chunk, batch_size=batch_size
            )
            for row, result in zip(rows, results[-len(rows) :], strict=True):
                fields = {"text": result.text, "right": IS_RIGHT(result.text, row.answer)}
                fields |= {"tokens": len(result.token_ids), "seconds": result.stats.seconds}
                journal.record(row, fields)
                bar.update()


def scores(tested: list[Item], timed: list[Item], by_target: list[Item]) -> list[str]:
    """Accuracy, its paired change from the target's, and speed."""
    right = binomtest(sum(int(row["right"]) for row in tested), len(tested))
    low, high = right.proportion_ci(method="wilson")
    change, speed = Ratios(), Ratios()
    for row, other in zip(tested, by_target, strict=True):
        change.add(row["right"] - other["right"])
    for row in timed:
        speed.add(row["tokens"], row["seconds"])
    return [
        f"{right.statistic:.3f} ({low:.3f} to {high:.3f})",
        with_margin(*change.estimate(), "+.3f"),
        with_margin(*speed.estimate(), ".1f"),
    ]


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)


def study(args: argparse.Namespace, task: Task) -> None:
    folder = make_folder(Path(args.output, task.name).absolute())
    most, head = args.max_new_tokens or task.max_new_tokens, folder / "head"
    saved(folder / "test.jsonl", task.test)
    saved(folder / "timed.jsonl", task.test[: args.timed])
    flags = ["--target", args.target, "--draft", args.draft, "--dtype", args.dtype]
    flags += ["--input", saved(folder / "tuning.jsonl", task.tuning), "--max-new-tokens", most]
    flags += ["--temperature", TEMPERATURE, "--batch-size", args.batch_size]
    tuned = command(folder / "tune.json", "tune", *flags, "--max-prompts", args.tune_prompts)
    print_table(
        f"{task.name}: acceptance at equal mean KL, from {tuned['tokens']} tokens",
        ["rule", *(f"KL {kl}" for kl in tuned["equal_kl"][0]["kl"])],
        [
            [row["family"], *("" if x is None else f"{x:.3f}" for x in row["overlap"])]
            for row in tuned["equal_kl"]
        ],
    )
    flags += ["--output", head, "--resume", "--reward", "number", "--steps", args.steps]
    static = command(folder / "train.json", "train", *flags)["rows"][1]["rule"]
    results = {
        name: list(answers(args, folder / name.replace(" ", "-"), options, most))
        for name, options in configurations(args, head, static).items()
    }
    print_table(
        f"{task.name}: {len(task.test)} items, with 95% intervals",
        ["configuration", "accuracy", "against the target", "tokens a second, one at a time"],
        [[name, *scores(*parts, results["target alone"][0])] for name, parts in results.items()],
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", required=True, metavar="DIR")
    parser.add_argument("--gsm8k", metavar="FILE", help="test items: question and answer")
    parser.add_argument("--gsm8k-train", metavar="FILE", help="tuning items")
    parser.add_argument("--tasks", nargs="+", choices=["products", "gsm8k"], help="default: all")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--dtype", default="auto")
    for flag, default, about in (
        ("--items", 200, "test items a task"),
        ("--timed", 6, "of them, also run one at a time for speed"),
        ("--tuning-items", 400, "to train a head on"),
        ("--tune-prompts", 24, "of them, to compare the rules on"),
        ("--steps", 60, "of training"),
        ("--particles", 4, "for SMC"),
        ("--batch-size", 8, "prompts at once"),
        ("--max-new-tokens", None, "instead of each task's own limit"),
    ):
        parser.add_argument(flag, type=positive, default=default, help=f"{about} (%(default)s)")
    args = parser.parse_args()
    names = args.tasks or ["products", *["gsm8k"] * bool(args.gsm8k or args.gsm8k_train)]
    if "gsm8k" in names and not (args.gsm8k and args.gsm8k_train):
        parser.error("GSM8K needs both --gsm8k and --gsm8k-train")
    try:
        tasks = [{"products": products, "gsm8k": gsm8k}[name](args) for name in names]
        if any(len(task.tuning) < 2 for task in tasks):
            parser.error("a task needs at least two tuning items that are not test items")
        for task in tasks:
            study(args, task)
    except mentored.MentoredError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
