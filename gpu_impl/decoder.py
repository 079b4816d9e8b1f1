"""The public decoder."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import torch

from mentored.gpu_impl.engine.engine import DEFAULT_BATCH_SIZE, Engine
from mentored.gpu_impl.engine.registry import MethodConfig
from mentored.gpu_impl.loading.pair import Pair
from mentored.gpu_impl.request.results import Result
from mentored.spec.errors import MentoredError, shown
from mentored.spec.numbers import whole_number

Model = str | os.PathLike[str] | torch.nn.Module
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | torch.Tensor


class Decoder:
    """Generates text from `target`, faster with the help of `draft`, within the drift of `rule`.

    Models are hub names, folders or loaded transformers models, which are never altered. `draft`
    may be "lookup", which copies from the text so far. `rule` is "odds=2" unless given. An
    integer `draft_length` drafts that many tokens from the given draft alone, unmodified; "auto"
    may use every trick. `options` are the method's own. Threads may share a decoder.
    """

    def __init__(
        self,
        target: Model,
        draft: Model | None = "lookup",
        rule: str | None = None,
        method: str = "speculative",
        draft_length: int | Literal["auto"] = "auto",
        tokenizer: Any = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        *,
        compile: bool = False,
        **options: Any,
    ) -> None:
        choice = MethodConfig.parse(method, rule, draft_length, **options)
        if not isinstance(compile, bool):
            raise MentoredError(f"compile must be True or False, not {shown(compile)}")
        pair = Pair(target, None if method == "plain" else draft, tokenizer, device, dtype, compile)
        self._engine = Engine(pair, choice.build(pair))

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        **settings: Any,
    ) -> Result:
        """Continue text, chat messages or token ids.

        Further `settings` carry their transformers names. Unset ones are what the target's
        generation config states, else temperature 0.7 and no truncation. `raw=True` skips the
        chat template, and `drift=True` measures `stats.kl`.
        """
        settings |= _named(max_new_tokens, temperature, top_k, top_p, seed, stop)
        generation = self._engine.prepare(prompt, self._engine.settings(settings))
        return self._engine.complete([generation])[0]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        **settings: Any,
    ) -> Iterator[str]:
        """The text of `generate`, in pieces that never split a character or start a stop string."""
        settings |= _named(max_new_tokens, temperature, top_k, top_p, seed, stop)
        generation = self._engine.prepare(prompt, self._engine.settings(settings))
        if self._engine.tokenizer is None:
            raise MentoredError("streaming text needs a tokenizer: pass tokenizer=")
        return self._engine.pieces(generation)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 256,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
        **settings: Any,
    ) -> list[Result]:
        """`generate` for each prompt, in order. Prompt i's randomness comes from (seed, i)."""
        scalar = getattr(prompts, "ndim", None) == 0
        if (
            scalar
            or isinstance(prompts, str | bytes | Mapping)
            or not isinstance(prompts, Iterable)
        ):
            raise MentoredError(f"prompts must be a list of prompts, not {shown(prompts)}")
        batch_size = whole_number(batch_size, "batch_size", least=1)
        settings |= _named(max_new_tokens, temperature, top_k, top_p, seed, stop)
        checked = self._engine.settings(settings)
        generations = []
        for index, prompt in enumerate(prompts):
            try:
                generations.append(self._engine.prepare(prompt, checked, index))
            except MentoredError as error:
                raise MentoredError(f"prompts[{index}]: {error}") from None
        return self._engine.complete(generations, batch_size)

    def close(self) -> None:
        """Free the models, and stop any process that the method started."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _named(*values: object) -> dict[str, object]:
    names = "max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop"
    return dict(zip(names, values, strict=True))
