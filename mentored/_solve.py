"""One problem, in the arithmetic that its numbers ask for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from mentored.reference import rules as exact
from mentored.spec.probabilities import listed
from mentored.spec.rules import DEFAULT_RULE

if TYPE_CHECKING:
    from mentored import reference, solvers


def solve(
    draft: object, target: object, rule: object = DEFAULT_RULE
) -> "reference.Solution | solvers.Solution":
    """The distribution that a rule emits, with its acceptance, for two lists of probabilities.

    Fractions, whole numbers and strings such as `"3/10"` are solved exactly, for up to 300,000
    tokens. A float, an array or a tensor anywhere means float64, for up to 1,000,000. Sums that
    miss 1 only by rounding are normalised. A pair `(f, budget)` is the rule for your own f.
    """
    rule = exact.oracle_rule(rule)
    draft, target = _reusable(draft, "draft"), _reusable(target, "target")
    if _has_floats(draft, "draft") or _has_floats(target, "target"):
        from mentored.solvers import Curve  # loads numpy
        from mentored.solvers import rules as floating

        if isinstance(rule, exact.BudgetRule):
            return Curve(draft, target).at_budget(rule.f, rule.budget)
        return floating.solve(draft, target, rule)
    return exact.solve(draft, target, rule)


def _reusable(values: object, what: str) -> object:
    return listed(values, what) if isinstance(values, Iterator) else values


def _has_floats(values: object, what: str) -> bool:
    if getattr(values, "dtype", object) != object:  # noqa: E721 (dtypes compare by ==)
        return True
    return any(isinstance(item, float) or hasattr(item, "dtype") for item in listed(values, what))
