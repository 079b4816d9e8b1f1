"""Laws that compete with the clamp."""

from fractions import Fraction
from typing import NamedTuple

from hypothesis import strategies as st

from mentored.proofs_checks.claims.helpers.definitions import SHARES, Law, acceptance_at
from mentored.proofs_checks.strategies import Pair, distributions, pairs
from mentored.reference import Curve

_DISTANCES = st.sampled_from([Fraction(1, 100), Fraction(1, 10), Fraction(1, 10**6), Fraction(1)])


class Contest(NamedTuple):
    pair: Pair
    rival: Law


@st.composite
def near(draw: st.DrawFn, law: Law) -> Law:
    """A law on the way from `law` to a random one: far rivals would rarely come close."""
    other, step = draw(distributions(len(law), zeros=True)), draw(_DISTANCES)
    return tuple((1 - step) * x + step * y for x, y in zip(law, other, strict=True))


@st.composite
def contests(draw: st.DrawFn, problems: st.SearchStrategy[Pair]) -> Contest:
    pair = draw(problems)
    best = Curve(*pair).at_acceptance(acceptance_at(pair, draw(SHARES)))
    return Contest(pair, draw(near(best.distribution)))


class Scheme(NamedTuple):
    pair: Pair
    keep: Law
    residual: Law


@st.composite
def schemes(draw: st.DrawFn, zeros: bool = True) -> Scheme:
    pair = draw(pairs(zeros=zeros))
    keep = [Fraction(draw(st.integers(0, 6)), 6) for _ in pair.draft]
    return Scheme(pair, keep, draw(distributions(len(keep), zeros=True)))
