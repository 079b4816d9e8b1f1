"""Small problems on which every candidate π can be listed, so that optima are found by force."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import combinations, pairwise, product

from mentored.proofs_checks.claims.helpers.definitions import Generator, overlap
from mentored.proofs_checks.strategies import Pair

# For each number of tokens, the denominator of p and q. Candidates have twice that.
_DENOMINATORS = {3: 8, 4: 6}

GRID = (
    "The grid: three tokens in eighths and four in sixths, with every candidate in steps of half"
    " that size."
)


def simplex(size: int, denominator: int) -> Iterator[tuple[Fraction, ...]]:
    """Every distribution in multiples of 1/denominator."""
    for bars in combinations(range(denominator + size - 1), size - 1):
        gaps = pairwise((-1, *bars, denominator + size - 1))
        yield tuple(Fraction(right - left - 1, denominator) for left, right in gaps)


def grid_pairs() -> Iterator[Pair]:
    """Every pair that meets Assumption 3.3, up to the order of the tokens."""
    for size, denominator in _DENOMINATORS.items():
        laws = [law for law in simplex(size, denominator) if all(law)]
        for p, q in product(laws, repeat=2):
            tokens = list(zip(q, p, strict=True))
            if tokens == sorted(tokens) and all(x != y for x, y in tokens):
                yield Pair(p, q)


def candidates(pair: Pair) -> Iterator[tuple[Fraction, ...]]:
    return simplex(len(pair.draft), 2 * _DENOMINATORS[len(pair.draft)])


def grid_problems(*generators: Generator) -> Iterator[tuple[Pair, Generator]]:
    return product(grid_pairs(), generators)


def lossy_candidates(pair: Pair) -> Iterator[tuple[tuple[Fraction, ...], Fraction]]:
    """Each candidate that accepts more than lossless decoding and less than always."""
    lossless = overlap(*pair)
    for pi in candidates(pair):
        if lossless < (acceptance := overlap(pair.draft, pi)) < 1:
            yield pi, acceptance
