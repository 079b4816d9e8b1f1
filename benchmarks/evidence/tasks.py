"""The tasks: prompts with a number for an answer. Tuning items are never tested on."""

import random
import re
from itertools import cycle
from typing import NamedTuple

from mentored import MentoredError
from mentored.training.examples import read_examples
from mentored.training.rewards import BUILT_IN

IS_RIGHT = BUILT_IN["number"]
_TERMS = range(100, 1000)
_SHOTS = 3
_CALCULATOR_NOTE = re.compile(r"<<.*?>>")

Solved = tuple[str, str]  # a question and its answer


class Item(NamedTuple):
    messages: list[dict[str, str]]
    answer: str


class Task(NamedTuple):
    name: str
    test: list[Item]
    tuning: list[Item]
    max_new_tokens: int


def sums() -> Task:
    """Two numbers of three digits, for an answer that is only the sum."""
    pairs = [divmod(n, len(_TERMS)) for n in random.Random(0).sample(range(len(_TERMS) ** 2), 4000)]
    solved = [(f"{_TERMS[a]}+{_TERMS[b]}=", str(_TERMS[a] + _TERMS[b])) for a, b in pairs]
    return _task("sums", solved[:2000], solved[2000:], 8)


def gsm8k(test_path: str, train_path: str) -> Task:
    return _task("gsm8k", _solved(test_path), _solved(train_path), 256)


def _task(name: str, test: list[Solved], train: list[Solved], max_new_tokens: int) -> Task:
    """Each question follows the first training items, as earlier turns of a chat."""
    tested = {question for question, _ in test}
    train = [solved for solved in train if solved[0] not in tested]
    if len(train) < _SHOTS + 2:
        raise MentoredError(f"{name} needs {_SHOTS + 2} training items that are not test items")
    shots = [text for solved in train[:_SHOTS] for text in solved]
    items = ([_item(*shots, *solved) for solved in part] for part in (test, train[_SHOTS:]))
    return Task(name, *items, max_new_tokens)


def _item(*turns: str) -> Item:
    """A chat whose last turn is the answer."""
    roles = cycle(("user", "assistant"))
    return Item([{"role": next(roles), "content": text} for text in turns[:-1]], turns[-1])


def _solved(path: str) -> list[Solved]:
    rows, _ = read_examples(path, IS_RIGHT)
    return [(str(row.prompt), _CALCULATOR_NOTE.sub("", row.answer or "")) for row in rows]
