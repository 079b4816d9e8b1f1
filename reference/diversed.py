"""DIVERSED's closed forms (Wang et al., arXiv 2604.07622). The weight w is the draft's."""

from fractions import Fraction
from typing import NamedTuple

from mentored.reference.inputs import pair, parameter
from mentored.reference.numbers import DIGITS, ONE, ZERO, Vector
from mentored.reference.positions import MAX_LENGTH, Model, Positions, Tokens, check_enumerable
from mentored.reference.solution import residual
from mentored.spec.errors import MentoredError
from mentored.spec.numbers import whole_number


class StaticEnsemble(NamedTuple):
    distribution: Vector
    keep: Vector
    residual: Vector  # for any w below 1; at 1 nothing is rejected
    acceptance: Fraction
    total_variation: Fraction  # from the target
    # Derivatives in the head's logit z, where w = sigmoid(z).
    score: Vector  # of log π, by token; 0 where π is
    acceptance_slope: Fraction


def static_ensemble(draft: object, target: object, weight: object) -> StaticEnsemble:
    """π = w·draft + (1 − w)·target, for a draft that stays on the target's support."""
    w, laws = parameter(weight, "weight", 0, 1), pair(draft, target)
    tokens = list(zip(*laws, strict=True))
    if any(p and not q for p, q in tokens):
        raise MentoredError("these formulas need a draft with no mass outside the target's support")
    distance = sum((max(ZERO, p - q) for p, q in tokens), ZERO)
    pi, slope = tuple(w * p + (1 - w) * q for p, q in tokens), w * (1 - w)
    return StaticEnsemble(
        pi,
        tuple(w + (1 - w) * min(ONE, q / p) if p else ONE if q else ZERO for p, q in tokens),
        residual(*laws),
        1 - (1 - w) * distance,
        w * distance,
        tuple(slope * (p - q) / x if x else ZERO for (p, q), x in zip(tokens, pi, strict=True)),
        slope * distance,
    )


def survival(draft: Model, target: Model, rule: object, draft_length: int) -> Vector:
    """The chances that a round keeps at least 1, 2, ... drafts. Their sum is the expected length.

    The models and the rule are as in `sequence_law`.
    """
    positions = Positions(draft, target, rule, DIGITS)
    kept: dict[Tokens, Fraction] = {(): ONE}
    chances = []
    for _ in range(whole_number(draft_length, "draft_length", 0, MAX_LENGTH)):
        check_enumerable(len(kept) * len(positions.target(())))
        kept = {
            (*prefix, token): mass * both
            for prefix, mass in kept.items()
            for token, both in enumerate(map(min, positions.draft(prefix), positions.pi(prefix)))
            if both
        }
        chances.append(sum(kept.values(), ZERO))
    return tuple(chances)
