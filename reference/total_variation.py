"""Total variation has a whole set of optima (the paper's Theorem 3.4): ways to choose in it."""

from fractions import Fraction

from mentored.reference.carving import carved, geometric_weights
from mentored.reference.inputs import distribution, numbers, pair, parameter, precision
from mentored.reference.numbers import DIGITS, ZERO, Vector, bits_for, normalised
from mentored.spec.errors import MentoredError
from mentored.spec.probabilities import check_lengths

__all__ = ["carve", "geometric", "geometric_is_optimal", "is_optimal"]


def is_optimal(draft: object, target: object, pi: object, budget: object) -> bool:
    """Whether π lies between the draft and the target, token by token, and spends the budget."""
    p, q = pair(draft, target)
    mentored = distribution(pi, "pi")
    check_lengths(len(mentored), len(q), ("pi", "target"))
    spendable = min(parameter(budget, "the budget"), _distance(p, q))
    return _between(mentored, p, q) and _distance(mentored, q) == spendable


def geometric(draft: object, target: object, alpha: object, *, digits: int = DIGITS) -> Vector:
    """The geometric ensemble v_α ∝ p^α q^(1−α): the paper's (46)."""
    p, q = pair(draft, target)
    weights = geometric_weights(p, q, parameter(alpha, "alpha", 0, 1), bits_for(precision(digits)))
    if not any(weights):
        raise MentoredError("the draft and the target share no token")
    return normalised(weights)


def geometric_is_optimal(
    draft: object, target: object, alpha: object, *, digits: int = DIGITS
) -> bool:
    """Whether v_α is optimal at the budget that it spends. Lemma 4.5 is a sufficient condition."""
    return _between(geometric(draft, target, alpha, digits=digits), *pair(draft, target))


def carve(draft: object, target: object, guide: object, budget: object) -> Vector:
    """The TV-optimal π on the target's support that is nearest to `guide` in KL(π‖guide).

    The guide need not sum to 1. With v_α this is the rule `boosted`; with the target, the clamp.
    """
    p, q = pair(draft, target)
    weights = numbers(guide, "guide")
    check_lengths(len(weights), len(q), ("guide", "target"))
    if any(mass and weight <= 0 for weight, mass in zip(weights, q, strict=True)):
        raise MentoredError("the guide must be above 0 wherever the target is")
    return carved(p, q, weights, parameter(budget, "the budget"))


def _between(pi: Vector, draft: Vector, target: Vector) -> bool:
    return all(min(p, q) <= mass <= max(p, q) for mass, p, q in zip(pi, draft, target, strict=True))


def _distance(one: Vector, other: Vector) -> Fraction:
    return 1 - sum(map(min, one, other), ZERO)
