"""Every rule as a map (draft, target) -> π, on float32 rows that sum to 1."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mentored.gpu_impl.verification.numerics import total
from mentored.gpu_impl.verification.rules.budgets import carve, clamp_moving, clamp_within
from mentored.gpu_impl.verification.rules.divergences import generator
from mentored.gpu_impl.verification.rules.odds import clamp_to_odds
from mentored.spec.rules import Rule

MIXTURES = ("ensemble", "diversed")


class FloatRule(NamedTuple):
    """A rule in plain floats, which `torch.compile` can trace."""

    name: str
    value: float
    alpha: float

    @classmethod
    def of(cls, rule: Rule) -> "FloatRule":
        return cls(rule.name, float(rule.value), float(rule.alpha or 0))

    @property
    def is_cheap(self) -> bool:
        """Whether π takes a few passes over the vocabulary, and not a long search."""
        return self.name in ("lossless", "odds", "lenience", *MIXTURES)


def mentored_probs(
    draft: Tensor, target: Tensor, rule: FloatRule, weight: Tensor | None, static: bool
) -> Tensor:
    """π for rows [..., V]. `weight` [...] replaces a mixture's own weight on the draft.

    Every rule leaves π ≥ min(draft, target), and nothing outside the target's support.
    """
    name, value, alpha = rule
    if name == "lossless":
        return target
    if name == "odds":
        return clamp_to_odds(draft, target, value, static)
    if name in MIXTURES:
        return _mixture(draft, target, value if weight is None else weight[..., None])
    if name == "lenience":
        return _lenient(draft, target, value)
    if name == "acceptance":
        return clamp_moving(draft, target, value - total(torch.minimum(draft, target)))
    if name == "tv":
        return clamp_moving(draft, target, torch.full_like(target[..., :1], value))
    if name == "boosted":
        return carve(draft, target, torch.full_like(target[..., :1], value), alpha, static)
    return clamp_within(draft, target, partial(generator, name, alpha), value, static)


def _mixture(draft: Tensor, target: Tensor, weight: Tensor | float) -> Tensor:
    allowed = torch.where(target > 0, draft, 0)
    mass = total(allowed)
    return weight * torch.where(mass > 0, allowed / mass, target) + (1 - weight) * target


def _lenient(draft: Tensor, target: Tensor, lenience: float) -> Tensor:
    kept = torch.minimum(draft, torch.where(target > 0, target / lenience, 0))
    deficit = (target - draft).clamp(min=0)
    return kept + deficit * (total(draft - kept) / total(deficit)).nan_to_num(0.0, 0.0)
