"""A mentored distribution in float64, with the r and s that emit it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np

from mentored.solvers.divergences import as_generator, divergence
from mentored.solvers.inputs import Array


@dataclass(eq=False)
class Solution:
    """`mentored.reference.Solution`, with floats and numpy arrays."""

    draft: Array = field(repr=False)
    target: Array = field(repr=False)
    acceptance: float
    a: float
    b: float
    _build: Callable[[], Array] = field(repr=False)
    exact: ClassVar[bool] = False

    @cached_property
    def distribution(self) -> Array:
        return self._build()

    @cached_property
    def keep(self) -> Array:
        kept, undrafted = np.minimum(self.distribution, self.draft), (self.target > 0) * 1.0
        ratio: Array = np.divide(kept, self.draft, out=undrafted, where=self.draft > 0)
        return ratio

    @cached_property
    def residual(self) -> Array:
        return residual(self.draft, self.distribution)

    def divergence(self, name: object) -> float:
        """D_f(π‖target), for a name such as `"kl"` or a convex function."""
        return divergence(self.distribution, self.target, as_generator(name))


def residual(draft: Array, pi: Array) -> Array:
    excess = np.maximum(pi - draft, 0)
    return excess / excess.sum() if excess.any() else pi
