"""Rewards for a generated text, given the answer. Text is only ever compared, never run."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from mentored.spec.errors import MentoredError, shown, unknown

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_DECIMAL = rf"(?:{_DIGITS})(?:[eE][+-]?\d{{1,3}}(?!\w))?"
_NUMBER = re.compile(rf"(?P<minus>(?<![\w)])[-−]\$?)?(?P<top>{_DECIMAL})(?:/(?P<bottom>\d+))?")
_FIGURES = re.compile(r"[\W\d]*\d(?:[\W\d]|(?<=\d)[eE](?=[+\-\d]))*")  # digits, and no words
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")
_FINAL = "####"  # GSM8K's mark before the result
_SHORT_ANSWER = 3  # words
_MOST_DIGITS = 1000


class Reward(NamedTuple):
    name: str
    function: Callable[[str, Any], Any]  # (text, answer) -> a number
    binary: bool = False

    def __call__(self, text: str, answer: str | None) -> float:
        try:
            value = self.function(text, answer)
        except Exception as error:  # it may be the user's own code
            raise MentoredError(
                f"the reward {self.name} raised {type(error).__name__} ({error}) on {shown(text)}"
            ) from error
        try:
            number = math.nan if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.nan
        if not abs(number) <= 1e12:
            raise MentoredError(
                f"the reward {self.name} must return a number within ±1e12, not {shown(value)}"
            )
        return number


def final_number(text: str) -> Fraction | None:
    """The first number after the last ####, or else the last number."""
    _, mark, tail = text.rpartition(_FINAL)
    marked = _NUMBER.search(tail) if mark else None
    found = marked or next(reversed(list(_NUMBER.finditer(text))), None)
    if found is None or len(found[0]) > _MOST_DIGITS:
        return None
    value = Fraction(Decimal(found["top"].replace(",", ""))) / (int(found["bottom"] or 1) or 1)
    return -value if found["minus"] else value


def has_clear_number(answer: str) -> bool:
    """False also for 12,5 or 1 440 or (3), of which `final_number` would read only a part."""
    bare = answer.rpartition(_FINAL)[2].strip().lstrip("+$€£ ").rstrip("$€£%. \xa0")
    return final_number(answer) is not None and bool(
        _NUMBER.fullmatch(bare) or not _FIGURES.fullmatch(bare) or "=" in bare
    )


def _same_number(text: str, answer: str) -> bool:
    wanted = final_number(answer)
    return wanted is not None and final_number(text) == wanted


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def _same_text(text: str, answer: str) -> bool:
    return _folded(text) == _folded(answer)


class _Words:
    """rouge-score's own tokenizer drops every letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(_folded(text))


@cache
def _scorer(kind: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([kind], tokenizer=_Words())


def _rouge(kind: str) -> Callable[[str, str], float]:
    return lambda text, answer: _scorer(kind).score(answer, text)[kind].fmeasure


BUILT_IN = {
    reward.name: reward
    for reward in (
        Reward("exact", _same_text, binary=True),
        Reward("number", _same_number, binary=True),
        Reward("rouge1", _rouge("rouge1")),
        Reward("rouge2", _rouge("rouge2")),
        Reward("rougel", _rouge("rougeL")),
    )
}
_ALIASES = {"rouge": "rouge2", "exactmatch": "exact", "finalnumber": "number"}


def built_in(name: str) -> Reward:
    key = re.sub(r"[\s_-]", "", name.lower())
    if (key := _ALIASES.get(key, key)) not in BUILT_IN:
        raise unknown("reward", name, [*BUILT_IN, "MODULE:FUNCTION"])
    return BUILT_IN[key]


def suited_to(answers: Sequence[str]) -> Reward:
    """`number` for numbers and worked solutions, `exact` for a few words, else `rouge2`."""
    numeric = sum(bool(_FIGURES.fullmatch(answer.rpartition(_FINAL)[2])) for answer in answers)
    if numeric > 2 / 3 * len(answers):  # a stray N/A is then refused, and changes no reward
        return BUILT_IN["number"]
    lengths = sorted(len(_Words().tokenize(answer)) for answer in answers)
    return BUILT_IN["exact" if lengths[len(lengths) // 2] <= _SHORT_ANSWER else "rouge2"]
