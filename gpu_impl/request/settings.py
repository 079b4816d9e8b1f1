"""Check a call's settings, fill in the target's defaults, and start sequences from them."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from transformers.generation import logits_process

from mentored.gpu_impl.models.runner import ModelInfo
from mentored.gpu_impl.request.sampling import Processor, Sampling
from mentored.gpu_impl.request.sequence import Sequence
from mentored.gpu_impl.request.stopping import StopChecker
from mentored.spec.errors import MentoredError, shown, unknown
from mentored.spec.numbers import real_number, whole_number

DEFAULT_TEMPERATURE = 0.7

_WARPERS = {
    "typical_p": logits_process.TypicalLogitsWarper,
    "epsilon_cutoff": logits_process.EpsilonLogitsWarper,
}
_INHERITED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", *_WARPERS),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens", "min_new_tokens", "eos_token_id"),
    "stop_strings",
)
_OWN = ("max_new_tokens", "seed", "stop", "raw", "drift", "logits_processor")


class Settings:
    """Everything that one call says about how to generate. None means unset."""

    def __init__(self, given: Mapping[str, Any], defaults: Any, target: ModelInfo, tokenizer: Any):
        for name in given:
            if name not in _INHERITED + _OWN:
                raise unknown("setting", name, _INHERITED + _OWN)
        given = {name: value for name, value in given.items() if value is not None}
        stated = {name: getattr(defaults, name, None) for name in _INHERITED}
        if "temperature" in given:
            del stated["do_sample"]
        self._values = {k: v for k, v in stated.items() if v is not None} | given
        self._target, self._tokenizer = target, tokenizer
        self._most_tokens = self._whole("max_new_tokens", target.context)
        # Unseeded calls follow torch.manual_seed, as they do in transformers.
        seed = given["seed"] if "seed" in given else int(torch.randint(2**62, (), device="cpu"))
        self.seed = whole_number(seed, "seed", 0, 2**64 - 1)
        self.raw, self._drift = self._flag("raw", False), self._flag("drift", False)
        self._stops = self._stop_strings()
        self._eos_ids = self._ids("eos_token_id", strict="eos_token_id" in given)
        self._sampling = self._read_sampling()
        self._processor(prompt_length=1)  # bad values fail now, not at some later prompt
        named = (*_INHERITED, "logits_processor")
        self._shaping = {name: self._values[name] for name in named if name in self._values}
        self._shaping["eos_token_id"] = self._eos_ids
        self._shaping["sequence_bias"] = list(self._sequence_bias().items())

    def sequence(
        self, ids: list[int], index: int, criterion: Callable[[list[int]], bool] | None = None
    ) -> Sequence:
        """The `index`th prompt of this call, ready to run."""
        context = self._target.context
        if len(ids) >= context:
            raise MentoredError(
                f"the prompt has {len(ids):,} tokens, which leaves no room in the target's"
                f" context of {context:,}"
            )
        most = min(self._most_tokens, context - len(ids))
        return Sequence(
            ids,
            len(ids) + most,
            np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(index,))),
            self._sampling,
            StopChecker(most, frozenset(self._eos_ids), self._stops, self._tokenizer, criterion),
            self._processor(len(ids)),
            self._drift and not self._sampling.greedy,
            self._shaping,
        )

    def _read_sampling(self) -> Sampling:
        temperature = self._real("temperature", DEFAULT_TEMPERATURE, most=1e30)
        strengths = {name: self._real(name, 0, most=1) for name in _WARPERS}
        return Sampling(
            temperature if self._flag("do_sample", True) else 0,
            self._whole("top_k", 0),
            self._real("top_p", 1, most=1),
            self._real("min_p", 0, most=1),
            tuple(_WARPERS[name](value) for name, value in strengths.items() if 0 < value < 1),
        )

    def _processor(self, prompt_length: int) -> Processor | None:
        values, device = self._values, str(self._target.device)
        chain: list[Any] = []
        if bias := self._sequence_bias():
            chain.append(logits_process.SequenceBiasLogitsProcessor(bias))
        if (penalty := self._real("repetition_penalty", 1, least=1e-6, most=1e6)) != 1:
            chain.append(logits_process.RepetitionPenaltyLogitsProcessor(penalty))
        if size := self._whole("no_repeat_ngram_size", 0):
            chain.append(logits_process.NoRepeatNGramLogitsProcessor(size))
        words = [self._phrase(word, "bad_words_ids") for word in self._list("bad_words_ids")]
        # transformers never bans a lone EOS this way.
        if words := [word for word in words if len(word) > 1 or word[0] not in self._eos_ids]:
            chain.append(logits_process.NoBadWordsLogitsProcessor(words))
        if (least := self._whole("min_new_tokens", 0)) and self._eos_ids:
            early = logits_process.MinNewTokensLengthLogitsProcessor
            chain.append(early(prompt_length, least, self._eos_ids, device=device))
        if banned := self._ids("suppress_tokens"):
            chain.append(logits_process.SuppressTokensLogitsProcessor(banned, device))
        if banned := self._ids("begin_suppress_tokens"):
            at_start = logits_process.SuppressTokensAtBeginLogitsProcessor
            chain.append(at_start(banned, prompt_length, device))
        own = values.get("logits_processor", [])
        own = list(own) if isinstance(own, list | tuple) else [own]
        if not all(map(callable, own)):
            raise MentoredError("logits_processor must be a list of functions (input_ids, scores)")
        return _chained(chain + own) if chain or own else None

    def _sequence_bias(self) -> Any:
        pairs = self._values.get("sequence_bias", [])
        pairs = list(pairs.items()) if isinstance(pairs, Mapping) else self._list("sequence_bias")
        if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise MentoredError("sequence_bias must be a list of [token ids, bias] pairs")
        return {
            tuple(self._phrase(ids, "sequence_bias")): (
                bias if bias == -torch.inf else real_number(bias, "a sequence_bias", -1e30, 1e30)
            )
            for ids, bias in pairs
        }

    def _stop_strings(self) -> list[str]:
        given = self._values.get("stop", self._values.get("stop_strings", []))
        stops = list(given) if isinstance(given, list | tuple) else [given]
        if not all(isinstance(stop, str) and stop for stop in stops):
            raise MentoredError(f"stop must be non-empty text or a list of it, not {shown(given)}")
        if stops and self._tokenizer is None:
            raise MentoredError("stop strings need a tokenizer: pass tokenizer=")
        return stops

    def _ids(self, name: str, strict: bool = True) -> list[int]:
        value = self._values.get(name, [])
        ids: list[Any] = [value] if isinstance(value, Integral) else self._list(name)
        if not strict:  # a small model's configuration often keeps its family's ids
            ids = [token for token in ids if 0 <= token < self._target.vocabulary]
        return self._phrase(ids, name) if ids else []

    def _phrase(self, ids: object, name: str) -> list[int]:
        if not isinstance(ids, list | tuple) or not ids:
            raise MentoredError(f"{name} needs lists of token ids, not {shown(ids)}")
        return [whole_number(i, f"an id in {name}", 0, self._target.vocabulary - 1) for i in ids]

    def _list(self, name: str) -> list[Any]:
        value = self._values.get(name, [])
        if not isinstance(value, list | tuple | set):
            raise MentoredError(f"{name} must be a list, not {shown(value)}")
        return list(value)

    def _whole(self, name: str, default: int) -> int:
        return whole_number(self._values.get(name, default), name)

    def _real(self, name: str, default: float, least: float = 0, most: float = 1) -> float:
        return real_number(self._values.get(name, default), name, least, most)

    def _flag(self, name: str, default: bool) -> bool:
        value = self._values.get(name, default)
        if not isinstance(value, bool):
            raise MentoredError(f"{name} must be True or False, not {shown(value)}")
        return value


def _chained(processors: list[Processor]) -> Processor:
    def process(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for processor in processors:
            scores = processor(ids, scores)
        return scores

    return process
