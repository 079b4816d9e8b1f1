"""What a generation returns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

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
