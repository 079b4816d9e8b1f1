"""The tasks: prompts with a number for an answer. Tuning items are never tested on."""

import random
import re
from itertools import cycle
from typing import NamedTuple

from mentored import MentoredError
from mentored.gpu_impl._diversed.examples import read_examples
from mentored.gpu_impl._diversed.rewards import BUILT_IN

IS_RIGHT = BUILT_IN["number"]
_FACTORS = range(12, 100)
_SHOTS = 3
_CALCULATOR_NOTE = re.compile(r"<<.*?>>")


class Item(NamedTuple):
    messages: list[dict[str, str]]
    answer: str


class Task(NamedTuple):
    name: str
    test: list[Item]
    tuning: list[Item]
    max_new_tokens: int


def products() -> Task:
    pairs = [(a, b) for a in _FACTORS for b in _FACTORS if a <= b]
    random.Random(0).shuffle(pairs)
    items = [_item(f"What is {a} times {b}?", f"{a} times {b} is {a * b}.") for a, b in pairs]
    half = len(items) // 2
    return Task("products", items[:half], items[half:], 48)


def gsm8k(test_path: str, train_path: str) -> Task:
    """Each question follows the first training items, as earlier turns of a chat."""
    test, train = map(_solved, (test_path, train_path))
    tested = {question for question, _ in test}
    train = [solved for solved in train if solved[0] not in tested]
    if len(train) < _SHOTS + 2:
        raise MentoredError(f"{train_path} needs {_SHOTS + 2} items that are not test items")
    shots = [text for solved in train[:_SHOTS] for text in solved]
    items = ([_item(*shots, *solved) for solved in part] for part in (test, train[_SHOTS:]))
    return Task("gsm8k", *items, 256)


def _item(*turns: str) -> Item:
    """A chat whose last turn is the answer."""
    roles = cycle(("user", "assistant"))
    return Item([{"role": next(roles), "content": text} for text in turns[:-1]], turns[-1])


def _solved(path: str) -> list[tuple[str, str]]:
    rows, _ = read_examples(path, IS_RIGHT)
    return [(str(row.prompt), _CALCULATOR_NOTE.sub("", row.answer or "")) for row in rows]
