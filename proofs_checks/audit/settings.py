"""An audit's settings, and the batches that it sends. Both cross to the verifier's process."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mentored.spec.rules import Rule

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

ADAPTERS = ("plain", "padded", "transformers", "flashinfer", "vllm", "sglang")
VERIFICATIONS = ("token", "block", "target-only")
DEFAULT_SAMPLES = 20_000
DEFAULT_TIMEOUT = 20.0
FALSE_ALARM_RATE = 1e-6


@dataclass(frozen=True)
class Settings:
    name: str | None  # MODULE:FUNCTION, if the verifier has one
    rule: Rule | None
    adapter: str
    verifications: tuple[str, ...]  # following any one of them throughout is correct
    seed: int
    samples: int
    device: str
    timeout: float
    skip: frozenset[str]


@dataclass(frozen=True)
class Batch:
    """One call's inputs in short form: each of G groups stands for `widths` equal tokens."""

    draft: Floats  # [cases, K, G]
    target: Floats  # [cases, K + 1, G]
    widths: Ints  # [G]
    dtype: str
    cases: Ints  # [B]
    tokens: Ints  # [B, K]
