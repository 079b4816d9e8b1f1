"""Hypothesis strategies for testing speculative decoding, in exact fractions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from typing import NamedTuple

from hypothesis import strategies as st

from mentored.spec.errors import MentoredError, shown
from mentored.spec.numbers import whole_number
from mentored.spec.rules import DIVERGENCES

__all__ = [
    "MarkovModel",
    "Pair",
    "distributions",
    "divergences",
    "model_pairs",
    "pairs",
    "rules",
]

_MAX_SIZE = 500
_MAX_CONTEXTS = 100

# Small weights make ties and equal ratios; large ones make ratios far from 1.
_SCALES = st.sampled_from([4, 12, 12, 100, 10_000])
_ONE_IN_EIGHT = st.integers(0, 7)


class Pair(NamedTuple):
    """Two distributions on the same tokens."""

    draft: tuple[Fraction, ...]
    target: tuple[Fraction, ...]


@dataclass(frozen=True)
class MarkovModel:
    """A callable from a prefix to the next token's law, which depends on the last few tokens."""

    laws: Mapping[tuple[int, ...], tuple[Fraction, ...]]

    def __call__(self, prefix: Sequence[int]) -> tuple[Fraction, ...]:
        memory = max(map(len, self.laws))
        try:
            return self.laws[tuple(prefix)[-memory:] if memory else ()]
        except (KeyError, TypeError):
            raise MentoredError(f"the model has no law after {shown(prefix)}") from None


def distributions(size: int, *, zeros: bool = False) -> st.SearchStrategy[tuple[Fraction, ...]]:
    """`size` fractions that sum to 1. With `zeros`, some may be 0."""
    size = whole_number(size, "size", 1, _MAX_SIZE)
    return _weights(size, _flag(zeros, "zeros")).map(_normalised)


def pairs(
    min_size: int = 2, max_size: int = 8, *, zeros: bool = False, ties: bool = True
) -> st.SearchStrategy[Pair]:
    """A draft and a target. Without `ties`, they give no token the same probability.

    `pairs(ties=False)` is Assumption 3.3 of the Mentored Decoding paper.
    """
    min_size = whole_number(min_size, "min_size", 1 if _flag(ties, "ties") else 2, _MAX_SIZE)
    max_size = whole_number(max_size, "max_size", min_size, _MAX_SIZE)
    _flag(zeros, "zeros")

    @st.composite
    def build(draw: st.DrawFn) -> Pair:
        laws = distributions(draw(st.integers(min_size, max_size)), zeros=zeros)
        pair = Pair(draw(laws), draw(laws))
        # Hypothesis likes to repeat a draw, which would make the two laws equal half the time.
        repeated = pair.draft == pair.target and len(pair.draft) > 1 and draw(_ONE_IN_EIGHT) < 7
        return _untied(pair) if repeated or not ties else pair

    return build()


def divergences() -> st.SearchStrategy[str]:
    """The names of the divergences, with Amari's at several α."""
    plain = [name for name in DIVERGENCES if name != "amari"]
    return st.sampled_from([*plain, "amari(1/2)", "amari(-3/2)", "amari(3/2)", "amari(3)"])


def rules(*, rational: bool = False) -> st.SearchStrategy[str]:
    """Rules that need no file. With `rational`, only those whose π is always rational."""
    # Hypothesis favours a list's first item, so these do not start with the lossless value.
    share = st.sampled_from([Fraction(n, 20) for n in (*range(18, 21), *range(18))])
    budget = st.sampled_from([Fraction(n * n, 400) for n in (*range(4, 21), *range(4))])
    choices = [
        st.sampled_from([f"odds={Fraction(n, 4)}" for n in (*range(8, 33), *range(4, 8))]),
        st.builds("{}={}".format, st.sampled_from(["acceptance", "ensemble"]), share),
        st.builds("{}={}".format, st.sampled_from(["tv", "tv2"]), budget),
        st.integers(1, 20).map(lambda n: f"lenience={Fraction(n, 20)}"),
        st.just("lossless"),
    ]
    if not _flag(rational, "rational"):
        choices += [
            st.builds("{}={}".format, divergences(), budget),
            st.builds("boosted({})={}".format, share, budget),
        ]
    return st.one_of(choices)


def model_pairs(
    size: int = 2, *, memory: int = 1, zeros: bool = False
) -> st.SearchStrategy[tuple[MarkovModel, MarkovModel]]:
    """A draft model and a target model on `size` tokens, each seeing the last `memory` tokens."""
    laws = distributions(size, zeros=zeros)
    memory = whole_number(memory, "memory", 0, _MAX_CONTEXTS)
    if size * sum(size**length for length in range(memory + 1)) > _MAX_SIZE:
        raise MentoredError(f"size and memory give a model of over {_MAX_SIZE} probabilities")
    contexts = [c for length in range(memory + 1) for c in product(range(size), repeat=length)]
    model = st.tuples(*[laws] * len(contexts)).map(
        lambda rows: MarkovModel(dict(zip(contexts, rows, strict=True)))
    )
    return st.tuples(model, model)


@st.composite
def _weights(draw: st.DrawFn, size: int, zeros: bool) -> list[int]:
    scale = draw(_SCALES)
    weight = st.integers(1, scale + scale // 3 if zeros else scale)
    weights = [w if (w := draw(weight)) <= scale else 0 for _ in range(size)]
    if not any(weights):
        weights[draw(st.integers(0, size - 1))] = 1
    return weights


def _normalised(weights: Sequence[int | Fraction]) -> tuple[Fraction, ...]:
    total = sum(weights)
    return tuple(Fraction(weight) / total for weight in weights)


def _untied(pair: Pair) -> Pair:
    """Nudge the draft unevenly until no tie is left: filtering would waste draws."""
    draft, step = pair.draft, len(pair.draft)
    while any(p == q for p, q in zip(draft, pair.target, strict=True)):
        draft = _normalised([p + Fraction(1, step + token) for token, p in enumerate(draft)])
        step *= 2
    return Pair(draft, pair.target)


def _flag(value: object, what: str) -> bool:
    if not isinstance(value, bool):
        raise MentoredError(f"{what} must be True or False, not {shown(value)}")
    return value
