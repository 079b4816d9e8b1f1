"""Structured output: a logits processor that bans every token that would break a JSON schema.

No rule gives probability to a token that the target bans, so no budget can break the grammar.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from mentored.gpu_impl.models.kv_cache import shared_length
from mentored.spec.errors import MentoredError, shown

# Enough to indent, but not for a model to loop on spaces. It replaces the schema's own options,
# some of which would let a text through that does not validate.
_OPTIONS = {"x-guidance": {"whitespace_pattern": r"[ \n\t]{1,20}"}}
# By default the mask allows only one spelling in tokens of any text that the schema dictates.
_HEADER = '%llguidance {"no_forcing": true}\n'


class Grammar:
    """A compiled schema, which the sequences of one call share."""

    def __init__(self, schema: object, tokenizer: Any, vocabulary: int, eos_ids: list[int]) -> None:
        if not isinstance(schema, Mapping):
            raise MentoredError(f"json_schema must be a JSON object, not {shown(schema)}")
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise MentoredError("json_schema needs a fast tokenizer: pass tokenizer=")
        if not eos_ids:
            raise MentoredError("json_schema needs a token that ends the text: set eos_token_id")
        try:
            text = json.dumps({**schema, **_OPTIONS}, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise MentoredError(f"json_schema is not JSON: {error}") from None
        self.eos_ids = eos_ids
        self._start = LLMatcher(
            _token_table(tokenizer, vocabulary, eos_ids[0]),
            f"{_HEADER}start: %json {text}",
            log_level=0,
            limits=LLParserLimits(verbose_errors=False),
        )
        self._start.compute_bitmask()  # a schema that no text can begin fails only here
        if self._start.is_error():
            raise _failure(self._start)

    def matcher(self) -> LLMatcher:
        return self._start.deep_copy()


class GrammarMask:
    """It is shown drafts that are then rejected, so it rolls back to each text that it is given."""

    def __init__(self, grammar: Grammar, prompt_length: int) -> None:
        self._grammar, self._prompt_length = grammar, prompt_length
        self._restart()

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        is_legal = self._move_to(ids[0, self._prompt_length :].cpu().numpy())
        matcher = self._matcher
        banned = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: scores.shape[-1]] == 0
        if matcher.is_error():  # a matcher never recovers, and this text may be only a draft
            self._restart()
            raise _failure(matcher)
        if not is_legal:  # past an illegal draft or an EOS, where no text goes
            return scores
        banned[self._grammar.eos_ids] = not matcher.is_accepting()
        return scores.masked_fill(torch.from_numpy(banned).to(scores.device), -torch.inf)

    def _restart(self) -> None:
        self._matcher, self._consumed = self._grammar.matcher(), np.empty(0, np.int64)

    def _move_to(self, text: np.ndarray) -> bool:
        """Consume as much of `text` as is legal, and say whether that is all of it."""
        length = shared_length(self._consumed, text)
        self._matcher.rollback(len(self._consumed) - length)
        for token in text[length:].tolist():
            if token in self._grammar.eos_ids or not self._matcher.try_consume_tokens([token]):
                break
            length += 1
        self._consumed = text[:length].copy()
        return length == len(text)


@lru_cache(maxsize=4)  # building one takes about a second
def _token_table(tokenizer: Any, vocabulary: int, eos_id: int) -> LLTokenizer:
    size = max(vocabulary, len(tokenizer))
    try:
        return LLTokenizer(tokenizer.backend_tokenizer.to_str(), n_vocab=size, eos_token=eos_id)
    except ValueError as error:
        raise MentoredError(f"json_schema cannot use this tokenizer: {error}") from None


def _failure(matcher: LLMatcher) -> MentoredError:
    cause = matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2]
    if cause.startswith("NoExtension"):
        cause = "no text satisfies it"
    return MentoredError(f"the JSON schema cannot be enforced: {cause[:300]}")
