"""The paper's three problems as cvxpy programs that know nothing of the clamp.

π stays on the target's support unless `beyond_support` is set. A solve that is not certainly
accurate raises `NotSolved`, so it can never pass for agreement. A user's own f is called with a
cvxpy expression, and must be convex by cvxpy's rules.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cvxpy
import numpy as np

from mentored.solvers.divergences import CONVEXITY_GRID, as_generator, divergence, slope_at_infinity
from mentored.solvers.inputs import Array, pair, parameter
from mentored.solvers.solution import residual
from mentored.spec.errors import MentoredError, shown
from mentored.spec.rules import Divergence, parse_divergence

__all__ = ["NotSolved", "Optimum", "dual", "md1", "md2"]

cp: Any = cvxpy  # its functions are invisible to type checkers

_FEASIBLE = 1e-6
_TOLERANCES = (1e-10, 1e-8)  # the second is tried if Clarabel cannot reach the first


class NotSolved(MentoredError):
    """The solver failed, or reported an inaccurate answer."""


@dataclass(frozen=True, eq=False)
class Optimum:
    """What a program found. `multipliers` are the dual values of its constraint and of Σπ = 1.

    For `md1` and `md2` they are the (λ, μ) of `reference.duals`; for `dual`, (1/λ, μ/λ).
    """

    distribution: Array
    acceptance: float
    divergence: float
    keep: Array
    residual: Array
    multipliers: tuple[float, float]


def md1(
    draft: object, target: object, name: object, budget: object, *, beyond_support: bool = False
) -> Optimum:
    """f-MD-1: minimise TV(π, p) over π, subject to D_f(π‖q) ≤ budget."""
    program = _Program(draft, target, name, beyond_support)
    limit = program.cost <= parameter(budget, "the budget")
    return program.solve(1 - program.overlap, limit)


def md2(
    draft: object, target: object, name: object, budget: object, *, beyond_support: bool = False
) -> Optimum:
    """f-MD-2: maximise p·r over r and s, subject to D_f(p⊙r + (1 − p·r)s‖q) ≤ budget.

    It is convex once the variable (1 − p·r)s stands in for s.
    """
    program = _Program(draft, target, name, beyond_support)
    limit = program.cost <= parameter(budget, "the budget")
    p = program.draft[program.tokens]
    keep, resampled = cp.Variable(len(p), bounds=[0, 1]), cp.Variable(len(p), nonneg=True)
    return program.solve(-(p @ keep), limit, program.pi == cp.multiply(p, keep) + resampled)


def dual(
    draft: object, target: object, name: object, acceptance: object, *, beyond_support: bool = False
) -> Optimum:
    """The dual problem: minimise D_f(π‖q), subject to accepting at least this often."""
    program = _Program(draft, target, name, beyond_support)
    limit = program.overlap >= parameter(acceptance, "the acceptance", 0, 1)
    return program.solve(program.cost, limit)


class _Program:
    """π over the tokens that may have mass, with its divergence and its acceptance."""

    def __init__(self, draft: object, target: object, name: object, beyond_support: bool) -> None:
        self.draft, self.target = pair(draft, target)
        definition: Any = getattr(name, "definition", name)  # of a reference.Generator
        self.name = None if callable(definition) else parse_divergence(definition)
        inside, outside = np.flatnonzero(self.target), np.flatnonzero(self.target == 0)
        q = self.target[inside]
        ratios = cp.Variable(len(q), nonneg=True)
        self.tokens = inside
        self.pi: Any = cp.multiply(q, ratios)
        self.cost = q @ (_own(definition, ratios) if self.name is None else _f(self.name, ratios))
        if beyond_support is True and len(outside) and (far := self._far(name)) < math.inf:
            self.tokens = np.concatenate([inside, outside])
            strayed = cp.Variable(len(outside), nonneg=True)
            self.pi, self.cost = cp.hstack([self.pi, strayed]), self.cost + far * cp.sum(strayed)
        self.overlap = cp.sum(cp.minimum(self.pi, self.draft[self.tokens]))

    def _far(self, name: object) -> float:
        """The limit of f(z)/z."""
        if self.name is None:
            return slope_at_infinity(name)
        f = as_generator(self.name)
        return f.far() + f.tilt

    def _divergence(self, pi: Array) -> float:
        if self.name is None:
            return float(self.cost.value)
        return divergence(pi, self.target, as_generator(self.name))

    def solve(self, loss: Any, limit: Any, *others: Any) -> Optimum:
        total = cp.sum(self.pi) == 1
        _solve(cp.Problem(cp.Minimize(loss), [limit, total, *others]))
        pi = np.zeros(len(self.draft))
        pi[self.tokens] = np.maximum(self.pi.value, 0)
        kept = np.minimum(pi, self.draft)
        return Optimum(
            distribution=pi,
            acceptance=float(kept.sum()),
            divergence=self._divergence(pi),
            keep=np.divide(kept, self.draft, out=(self.target > 0) * 1.0, where=self.draft > 0),
            residual=residual(self.draft, pi),
            multipliers=(float(limit.dual_value), float(total.dual_value)),
        )


def _solve(problem: Any) -> None:
    for tolerance in _TOLERANCES:
        settings = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), tolerance)
        with warnings.catch_warnings(action="ignore"):  # the status below says the same
            try:
                problem.solve(solver=cp.CLARABEL, warm_start=False, **settings)
            except (cp.SolverError, ValueError):
                status = "a numerical failure"
                continue
            status = problem.status
            if status == cp.OPTIMAL:
                if all(np.max(rule.violation()) <= _FEASIBLE for rule in problem.constraints):
                    return
                status = "an optimum that breaks a constraint"
    raise NotSolved(f"the convex solver reported {status}")


def _f(name: Divergence, z: Any) -> Any:
    """The paper's Table 1."""
    match name.name:
        case "kl":
            return -cp.entr(z)
        case "reverse_kl":
            return -cp.log(z)
        case "hellinger":
            return 1 - cp.sqrt(z)
        case "chi2":
            return cp.square(z - 1)
        case "reverse_chi2":
            return z - 2 + cp.inv_pos(z)
        case "tv":
            return cp.abs(z - 1) / 2
        case "tv2":
            return cp.maximum(cp.abs(z - 1), 4 * cp.abs(z - 1) - 2)
        case "amari" if name.alpha is not None:
            return _amari(float(name.alpha), z)
        case _:
            raise MentoredError(f"the convex programs have no divergence {shown(name.name)}")


def _amari(alpha: float, z: Any) -> Any:
    if alpha in (0, 1):
        raise MentoredError("this α is too near 0 or 1 for float64; use reverse_kl or kl")
    return (cp.power(z, alpha, approx=False) - alpha * z + alpha - 1) / (alpha * (alpha - 1))


def _own(f: Callable[[Any], Any], z: Any) -> Any:
    probe = cp.Variable(len(CONVEXITY_GRID), nonneg=True, value=CONVEXITY_GRID)
    advice = "write it with arithmetic and cvxpy's functions, as in cvxpy.abs(z - 1) ** 3"
    try:
        sample = f(probe)
    except Exception as error:  # cvxpy raises bare Exceptions too
        raise MentoredError(f"cvxpy cannot express this f; {advice}") from error
    if not (isinstance(sample, cp.Expression) and sample.shape == probe.shape):
        raise MentoredError(f"f must give one value for each ratio; {advice}")
    if not sample.is_convex():
        raise MentoredError(f"cvxpy cannot see that this f is convex; {advice}")
    # cvxpy reads (z − 1)⁶ as infinite below 1, and would solve another problem in silence.
    if not all(limit.value() for limit in sample.domain):
        raise MentoredError(f"cvxpy defines this f for only some z > 0; {advice}")
    if abs(sample.value[CONVEXITY_GRID == 1].item()) > _FEASIBLE:
        raise MentoredError("f(1) must be 0")
    return f(z)
