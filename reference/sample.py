"""A boosting sample: weighted examples, the good tokens of each, and models' outputs on them."""

from fractions import Fraction

from mentored.reference.inputs import distribution, numbers
from mentored.reference.numbers import ZERO, Vector
from mentored.reference.positions import token_set
from mentored.spec.errors import MentoredError
from mentored.spec.probabilities import listed

Rows = tuple[Vector, ...]


def table(values: object, what: str) -> Rows:
    """One row of numbers for each example, all of one length."""
    rows = tuple(numbers(row, f"{what}[{i}]") for i, row in enumerate(listed(values, what)))
    if len({len(row) for row in rows}) != 1:
        raise MentoredError(f"{what} must hold at least one row, and rows of equal length")
    return rows


def rescaled_logits(values: object, what: str) -> Rows:
    """h/h∞, where h∞ is the largest absolute logit over the sample."""
    rows = table(values, what)
    largest = max(abs(logit) for row in rows for logit in row)
    if not largest:
        raise MentoredError(f"{what} is 0 everywhere, so it cannot be rescaled")
    return tuple(tuple(logit / largest for logit in row) for row in rows)


class Sample:
    def __init__(self, good: object, weights: object) -> None:
        self.good = [token_set(row, "good") for row in listed(good, "good")]
        count = len(self.good)
        if not count:
            raise MentoredError("the sample is empty")
        uniform = (Fraction(1, count),) * count
        self.weights = uniform if weights is None else distribution(weights, "weights")
        if len(self.weights) != count:
            raise MentoredError(f"there are {count} examples but {len(self.weights)} weights")

    def check(self, rows: Rows) -> Rows:
        if len(rows) != len(self.good):
            raise MentoredError(f"there are {len(self.good)} examples but {len(rows)} rows")
        size = len(rows[0])
        if not all(0 < len(good) < size and max(good) < size for good in self.good):
            raise MentoredError(f"each example needs some, not all, of the {size} tokens as good")
        return rows

    def contrasts(self, rows: Rows) -> Vector:
        """y·row for each example: the mean over good tokens less the mean over the others."""
        contrasts = []
        for good, row in zip(self.good, self.check(rows), strict=True):
            inside = sum((row[token] for token in good), ZERO)
            contrasts.append(inside / len(good) - (sum(row) - inside) / (len(row) - len(good)))
        return tuple(contrasts)

    def margins(self, logits: Rows) -> Vector:
        """z = y·h/(2h∞), in [−1, 1], from rescaled logits."""
        return tuple(contrast / 2 for contrast in self.contrasts(logits))


def mean(weights: Vector, values: Vector) -> Fraction:
    return sum((weight * value for weight, value in zip(weights, values, strict=True)), ZERO)
