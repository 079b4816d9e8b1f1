"""Mentored decoding inside transformers' `generate`."""

import copy
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PrefixConstrainedLogitsProcessor
from transformers.generation.utils import GenerateDecoderOnlyOutput

from mentored.gpu_impl.decoder import Model
from mentored.gpu_impl.engine import (
    DEFAULT_BATCH_SIZE,
    Engine,
    MethodConfig,
    Pair,
    Request,
    Settings,
)
from mentored.spec.errors import MentoredError, shown

_UNSUPPORTED = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")
_UNDERSTOOD = ("attention_mask", "position_ids", "logits_to_keep", "use_cache")
_CACHES = ("cache", "past_key_values", "cache_params")  # generate makes one, which stays unused

# Packing a model takes seconds, so each target keeps its latest engine for as long as it lives.
_ENGINES: WeakKeyDictionary[Any, tuple[object, Engine]] = WeakKeyDictionary()


def custom_generate(
    draft_model: Model = "lookup",
    rule: str | None = None,
    streamer: Any = None,
    *,
    draft_length: int | Literal["auto"] = "auto",
    stop_strings: str | Sequence[str] | None = None,
    tokenizer: Any = None,
) -> Callable[..., Any]:
    """A value for `target.generate(..., custom_generate=)`.

    transformers does not pass a streamer, stop strings or a tokenizer on to such a function, so
    give them here and not to `generate`.
    """
    choice = MethodConfig.parse("speculative", rule, draft_length)
    if not isinstance(draft_model, str | os.PathLike | torch.nn.Module):
        raise MentoredError(f"draft_model must be a model or its name, not {shown(draft_model)}")
    if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise MentoredError(f"a streamer needs put() and end(), unlike {shown(streamer)}")

    def generate(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        try:
            _refuse_unsupported(generation_config, model_kwargs, len(input_ids), streamer)
            engine = _engine(model, draft_model, choice, tokenizer)
            given = {
                "max_new_tokens": max(0, generation_config.max_length - input_ids.shape[1]),
                "temperature": 1 if generation_config.do_sample else 0,
                "stop": stop_strings,
                "eos_token_id": [],  # like the sampling settings, it arrives inside the lists
            }
            settings = engine.settings(given, inherit=False)
            mask = model_kwargs.get("attention_mask")
            requests = [
                _request(
                    engine, settings, input_ids, mask, row, logits_processor, stopping_criteria
                )
                for row in range(len(input_ids))
            ]
            _run(engine, requests, input_ids, streamer)
        finally:
            if streamer is not None:
                streamer.end()  # after an error too, or its reader would wait for ever
        sequences = _joined(input_ids, requests, generation_config)
        if generation_config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=sequences)  # type: ignore[arg-type]
        return sequences

    return generate


def _refuse_unsupported(
    config: Any, model_kwargs: dict[str, Any], rows: int, streamer: Any
) -> None:
    asked = [
        name for name in _UNSUPPORTED if config.return_dict_in_generate and getattr(config, name)
    ]
    given = {name for name, value in model_kwargs.items() if value is not None}
    asked += sorted(given - {*_UNDERSTOOD, *_CACHES})
    asked += ["num_beams"] * ((config.num_beams or 1) > 1)
    asked += ["guidance_scale"] * (config.guidance_scale not in (None, 1))
    asked += ["a streamer with several rows"] * (streamer is not None and rows > 1)
    if asked:
        raise MentoredError(f"custom_generate does not support {', '.join(asked)}")


def _engine(model: Any, draft: Model, choice: MethodConfig, tokenizer: Any) -> Engine:
    key = _fingerprint(model), _fingerprint(draft), choice, id(tokenizer)
    if model not in _ENGINES or _ENGINES[model][0] != key:
        _ENGINES.pop(model, None)
        pair = Pair(model, draft, tokenizer)
        _ENGINES[model] = key, Engine(pair, choice)
    return _ENGINES[model][1]


def _fingerprint(model: Model) -> object:
    """Changes when a model is trained, moved or replaced, which makes its packed copy stale."""
    if not isinstance(model, torch.nn.Module):
        return model
    weights = [w.detach() for w in model.parameters() if not w.is_meta]
    return ref(model), [(w.data_ptr(), w.shape, _checksum(w)) for w in weights]


def _checksum(weight: Tensor) -> int:
    """Of every bit, as `weight.data[row] = …` leaves no other trace. It costs about one pass."""
    if type(weight) is not Tensor or weight.numel() == 0:  # a quantised model runs as it is
        return 0
    rows = weight.reshape(len(weight) if weight.ndim > 1 else 1, -1).contiguous().view(torch.uint8)
    if rows.shape[1] % 8 == 0 and rows.storage_offset() % 8 == 0:
        rows = rows.view(torch.int64)
    factors = 2 * torch.arange(len(rows), device=rows.device) + 1  # so that order counts
    return int((rows.sum(1) * factors).sum())


def _request(
    engine: Engine,
    settings: Settings,
    input_ids: Tensor,
    mask: Tensor | None,
    row: int,
    processors: Any,
    criteria: Any,
) -> Request:
    """One row without its padding, which transformers' own callbacks still expect to see."""
    padded = input_ids[row]
    prompt = padded if mask is None else padded[mask[row].bool()]
    processors = LogitsProcessorList(_for_row(each, row) for each in processors)

    def as_batch(new: Tensor) -> Tensor:
        return torch.cat((input_ids, new.to(input_ids).expand(len(input_ids), -1)), 1)

    def process(seen: Tensor, scores: Tensor) -> Tensor:
        everyone = scores.repeat(len(input_ids), 1).to(input_ids.device)
        processed: Tensor = processors(as_batch(seen[:, len(prompt) :]), everyone)
        return processed[row : row + 1]

    def stops(new: list[int]) -> bool:
        return bool(criteria(as_batch(torch.tensor([new])), None)[row])

    request = engine.prepare(prompt, settings, row, stops)
    request.sequence.processor = process if processors else None
    return request


def _for_row(processor: Any, row: int) -> Any:
    """A user's `prefix_allowed_tokens_fn` must never see one row's prompt with another's text."""
    if not isinstance(processor, PrefixConstrainedLogitsProcessor):
        return processor
    allowed, twin = processor._prefix_allowed_tokens_fn, copy.copy(processor)
    twin._prefix_allowed_tokens_fn = lambda index, ids: allowed(index, ids) if index == row else [0]
    return twin


def _run(engine: Engine, requests: list[Request], input_ids: Tensor, streamer: Any) -> None:
    if streamer is not None:
        streamer.put(input_ids.cpu())
    streamed = 0
    for request in engine.run(requests, DEFAULT_BATCH_SIZE):
        if request.error is not None:
            raise request.error
        if streamer is not None:
            for token in request.tokens[streamed:]:
                streamer.put(torch.tensor([token.id]))
                streamed += 1


def _joined(input_ids: Tensor, requests: list[Request], config: Any) -> Tensor:
    new = [[token.id for token in request.tokens] for request in requests]
    width, padding = max(map(len, new)), getattr(config, "_pad_token_tensor", None)
    filler = 0 if padding is None else int(padding)
    rows = [ids + [filler] * (width - len(ids)) for ids in new]
    return torch.cat((input_ids, input_ids.new_tensor(rows)), 1)
