"""What a generation returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mentored.spec.errors import MentoredError

Origin = Literal["drafted", "corrected", "bonus"]
FinishReason = Literal["stop", "length"]


class Token(NamedTuple):
    id: int
    logprob: float  # the target's, after the sampling settings; at temperature 1 when greedy
    origin: Origin  # a kept draft, the replacement of a rejected one, or the target's own


@dataclass(frozen=True, kw_only=True)
class Stats:
    acceptance: float | None  # kept drafts over kept drafts plus rejections
    kl: float | None  # the mean KL(π‖target) per token, in nats, where it was computed
    tokens_per_round: float
    tokens_per_second: float  # leaves out loading and the prompt
    rounds: int
    drafted: int
    accepted: int
    seconds: float
    prompt_tokens: int
    hit_rate: float | None = None  # saguaro: the share of rounds whose drafts were made ahead
    # smc: −log Ẑ per token, in nats, or None if Ẑ = 0. The mean of −log Ẑ over many runs bounds
    # the text's KL from the target; one run's can be negative.
    kl_bound: float | None = None


@dataclass(frozen=True, kw_only=True)
class Result:
    text: str  # up to a stop string; empty without a tokenizer
    token_ids: list[int]  # new tokens only, a final EOS included
    finish_reason: FinishReason
    stats: Stats
    tokens: list[Token]


@dataclass(frozen=True)
class Outcome:
    """What a round made final for one sequence."""

    tokens: list[Token]  # the loop drops any that follow an ending
    drafted: int = 0
    kl: list[float] = field(default_factory=list)  # for the leading tokens; the rest have none
    error: MentoredError | None = None  # ends the sequence after `tokens`
    stats: Mapping[str, float | None] = field(default_factory=dict)  # fields of `Stats`, so far
