"""A target and its draft: checked at once, and loaded when a method first needs them."""

import os
from typing import Any

import torch

from mentored.gpu_impl.backends.graphs import Execution
from mentored.gpu_impl.backends.selection import choose_kernel
from mentored.gpu_impl.loading.placement import choose_device, parse_dtype
from mentored.gpu_impl.loading.runners import load_runner
from mentored.gpu_impl.loading.sources import Source, load_tokenizer
from mentored.gpu_impl.loading.tokenizer import require_same_vocabulary
from mentored.gpu_impl.models.runner import Runner
from mentored.spec.errors import MentoredError, shown

LOOKUP = "lookup"


class Pair:
    """Several methods can share one pair, as long as their calls never overlap."""

    def __init__(
        self,
        target: object,
        draft: object,
        tokenizer: Any = None,
        device: object = None,
        dtype: object = None,
        compile: bool = False,
    ) -> None:
        self.dtype = parse_dtype(dtype)
        self.target = Source(target, "target")
        self.device = choose_device(device, self.target)
        self.execution = Execution.on(self.device, compile)
        is_lookup = draft is None or (isinstance(draft, str) and draft == LOOKUP)
        self.draft = None if is_lookup else Source(draft, "draft")  # None for lookup
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = load_tokenizer(tokenizer)
        if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
            raise MentoredError(f"tokenizer must be one of transformers', not {shown(tokenizer)}")
        self.tokenizer = self.target.tokenizer() if tokenizer is None else tokenizer
        if self.draft is not None:
            require_same_vocabulary(self.tokenizer, self.draft.tokenizer())
        self.generation_config = self.target.generation_config()
        self._runners: dict[tuple[str, torch.dtype | None], Runner[Any]] = {}

    def target_runner(self) -> Runner[Any]:
        return self._runner(self.target, self.dtype)

    def draft_runner(self, quantised: bool = False) -> Runner[Any]:
        """With `quantised`, in int8 where that is faster: it costs acceptance, never fidelity."""
        assert self.draft is not None
        if quantised and choose_kernel(self.device) == "native":
            return self._runner(self.draft, torch.int8)
        return self._runner(self.draft, None if self.dtype == torch.int8 else self.dtype)

    def _runner(self, source: Source, dtype: torch.dtype | None) -> Runner[Any]:
        key = source.role, dtype
        if key not in self._runners:
            with torch.inference_mode():
                self._runners[key] = load_runner(source, self.device, dtype, self.execution)
        return self._runners[key]
