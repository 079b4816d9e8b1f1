"""Geometric ensembles, and the TV-optimal π nearest to one."""

from fractions import Fraction

from mentored.reference.numbers import ZERO, Rounded, Vector, by_size, clamp, power, shortened


def geometric_weights(draft: Vector, target: Vector, alpha: Fraction, bits: int) -> Vector:
    """p^α q^(1−α), before normalising."""
    return tuple(
        shortened(q * power(p / q, alpha, bits), bits) if q else p if alpha == 1 else ZERO
        for p, q in zip(draft, target, strict=True)
    )


def carved(draft: Vector, target: Vector, guide: Vector, budget: Fraction) -> Vector:
    """clamp(λ₊g, q, p) where p > q > 0 and clamp(λ₋g, p, q) where p < q, each moving `budget`.

    The guide is above 0 on the target's support. A budget past the curve's end stops there.
    """
    rising = [i for i, q in enumerate(target) if draft[i] > q > 0]
    falling = [i for i, q in enumerate(target) if draft[i] < q]
    moved = min(budget, sum((draft[i] - target[i] for i in rising), ZERO))
    pi = list(target)
    for side, low, high, change in (
        (rising, target, draft, moved),
        (falling, draft, target, -moved),
    ):
        total = sum((target[i] for i in side), change)
        boxes = [(guide[i], low[i], high[i]) for i in side]
        for i, mass in zip(side, _filled(boxes, total), strict=True):
            pi[i] = mass
    return tuple(pi)


def _filled(boxes: list[tuple[Fraction, Fraction, Fraction]], total: Fraction) -> list[Fraction]:
    """clamp(λg, low, high) for each (g, low, high), with the λ at which they sum to `total`."""
    # The sum is fixed + λ·slope between the values of λ at which a token leaves or meets a bound.
    events = [(low / g, -low, g) for g, low, _ in boxes]
    events += [(high / g, high, -g) for g, _, high in boxes]
    fixed, slope, level = sum((low for _, low, _ in boxes), ZERO), ZERO, ZERO
    for level, to_fixed, to_slope in sorted(events, key=lambda event: by_size(event[0])):
        if fixed + level * slope >= total:
            break
        fixed, slope = fixed + to_fixed, slope + to_slope
    if slope:
        level = (total - fixed) / slope
    masses = [clamp(level * g, low, high) for g, low, high in boxes]
    free = sum(low < mass < high for mass, (_, low, high) in zip(masses, boxes, strict=True))
    if free > 1 or isinstance(total, Rounded):
        return masses
    return [Fraction(mass) for mass in masses]  # the total fixes a lone free token, whatever g is
