"""The scalar settings of a request, with their ranges. Every way in checks them here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from mentored.spec.errors import MentoredError, shown
from mentored.spec.numbers import real_number, whole_number

DEFAULT_TEMPERATURE = 0.7
DEFAULT_MAX_NEW_TOKENS = 256
MAX_TOP_LOGPROBS = 100


def _whole(least: int = 0, most: int = 2**63 - 1) -> Any:
    return field(default=None, metadata={"check": whole_number, "range": (least, most)})


def _real(least: float = 0, most: float = 1) -> Any:
    return field(default=None, metadata={"check": real_number, "range": (least, most)})


def _flag() -> Any:
    return field(default=None, metadata={"check": _boolean, "range": ()})


def _boolean(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise MentoredError(f"{what} must be True or False, not {shown(value)}")
    return value


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """None means unset. Names are transformers', or else OpenAI's."""

    max_new_tokens: int | None = _whole()
    min_new_tokens: int | None = _whole()
    min_length: int | None = _whole()
    seed: int | None = _whole(most=2**64 - 1)

    do_sample: bool | None = _flag()
    temperature: float | None = _real(most=1e30)
    top_k: int | None = _whole()
    top_p: float | None = _real()
    min_p: float | None = _real()
    typical_p: float | None = _real()
    epsilon_cutoff: float | None = _real()
    eta_cutoff: float | None = _real()

    repetition_penalty: float | None = _real(1e-6, 1e6)
    presence_penalty: float | None = _real(-100, 100)
    frequency_penalty: float | None = _real(-100, 100)
    no_repeat_ngram_size: int | None = _whole()

    raw: bool | None = _flag()
    continue_final_message: bool | None = _flag()
    skip_special_tokens: bool | None = _flag()
    drift: bool | None = _flag()
    top_logprobs: int | None = _whole(most=MAX_TOP_LOGPROBS)
    prompt_logprobs: bool | None = _flag()

    @classmethod
    def of(cls, given: Mapping[str, object], label: Callable[[str], str] = str) -> Self:
        """Check those of `given` that are fields. `label` spells a name as the user wrote it."""
        checked = {
            each.name: each.metadata["check"](value, label(each.name), *each.metadata["range"])
            for each in fields(cls)
            if (value := given.get(each.name)) is not None
        }
        return cls(**checked)


NAMES = tuple(each.name for each in fields(SamplingParams))
