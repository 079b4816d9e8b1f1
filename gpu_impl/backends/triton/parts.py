# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-incomplete-defs
"""A row of the vocabulary is split into parts, one for each program, so that it fills the GPU."""

import triton
import triton.language as tl

BLOCK = 1024  # entries that a program reads at a time
CHUNK = 128  # entries that a search holds against all its candidates: more spill registers
MOST_PARTS = tl.constexpr(128)
WAYS = tl.constexpr(64)  # the candidates that one step of a search tries
INF = tl.constexpr(float("inf"))
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)


def split(vocabulary: int) -> tuple[int, dict[str, int]]:
    """How many parts, and the arguments that describe them. No batch changes them."""
    span = BLOCK * triton.cdiv(vocabulary, BLOCK * MOST_PARTS.value)
    parts = triton.cdiv(vocabulary, span)
    return parts, {"vocabulary": vocabulary, "span": span, "parts": parts, "BLOCK": BLOCK}


def split_for_search(vocabulary: int) -> dict[str, int]:
    """The same parts, read in smaller blocks."""
    return split(vocabulary)[1] | {"BLOCK": CHUNK}


@triton.jit
def over_parts(sums, parts):
    """Add up partial sums [parts, WAYS]."""
    part = tl.arange(0, MOST_PARTS)[:, None]
    return tl.sum(tl.load(sums + part * WAYS + tl.arange(0, WAYS)[None, :], part < parts, 0.0), 0)


@triton.jit
def at(values, index):
    """values[index], for a vector of WAYS."""
    return tl.sum(tl.where(tl.arange(0, WAYS) == index, values, 0.0))


@triton.jit
def between(low, high, index):
    """The `index`th of WAYS non-negative floats from `low` to `high`, even in their bit patterns.

    That narrows a bracket by the same number of bits at any magnitude.
    """
    first, last = low.to(tl.int32, bitcast=True), high.to(tl.int32, bitcast=True)
    stride = (last - first + WAYS - 2) // (WAYS - 1)
    return tl.minimum(first + index * stride, last).to(tl.float32, bitcast=True)


@triton.jit
def first_largest(values, places):
    """The largest value, and the least place that has it."""
    largest = tl.max(values)
    return largest, tl.min(tl.where(values == largest, places, 2**31 - 1))


@triton.jit
def mixed(first, second, share):
    """Exact at both ends, and where the two are equal."""
    return tl.where(first == second, first, (1 - share) * first + share * second)
