"""One problem, in the arithmetic that its numbers ask for."""

from mentored._spec.rules import DEFAULT_RULE
from mentored.reference import Solution, _rules


def solve(draft: object, target: object, rule: object = DEFAULT_RULE) -> Solution:
    """The distribution that a rule emits for two lists of probabilities."""
    return _rules.solve(draft, target, rule)
