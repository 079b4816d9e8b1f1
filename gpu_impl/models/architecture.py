"""What the tuned runners need to know of a model's design."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    windows: tuple[int, ...]  # one per layer; 0 for none
