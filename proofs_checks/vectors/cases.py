"""The inputs of the test vectors. Every number is exact in float32."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from mentored.reference import mentor

Row = Sequence[float]

FAULTS = {
    "accepts-too-often": "The chance of keeping a draft is 1% too high.",
    "accepts-too-seldom": "The chance of keeping a draft is 1% too low.",
    "coin-boundary": "The test is u·p ≤ π, so u = 0 keeps a token that the target rules out.",
    "draw-boundary": "The search is for a sum ≥ u, so u = 0 draws a token of probability 0.",
    "sum-falls-short": "Rounding leaves the running sum below u, so the last id is drawn.",
    "shared-coin": "One uniform serves every position.",
    "past-rejection": "Drafts that pass after the first rejection are counted.",
    "residual-from-target": "A rejected draft is replaced from the target, not from (π − p)₊.",
    "residual-unclamped": "The replacement is drawn from |π − p|.",
    "residual-unnormalised": "The last uniform is not scaled by the residual's sum.",
    "residual-position": "The replacement comes from the first position, whichever was rejected.",
    "bonus-position": "The token after a fully kept draft comes from the position before its own.",
    "empty-residual": "A residual is normalised although nothing is rejected, which divides by 0.",
    "epsilon": "A constant such as 1e-8 is added to the draft's probability.",
    "half-precision": "Probabilities are rounded to 16 bits.",
    "rule-ignored": "The coin is compared with the target, not with π.",
    "lossless-residual": "The replacement is drawn from (q − p)₊, not from (π − p)₊.",
    "support-ignored": "An ensemble mixes in draft tokens that the target rules out.",
    "token-for-block": "Block verification stops at the first coin that fails.",
    "block-residual": "Block verification's residual lacks the weight w.",
    "nan-ignored": "A target with a NaN yields a token, not an error.",
}
_LOSSY_RULES = (
    "odds=2",
    "kl=0.05",
    "reverse_kl=0.05",
    "hellinger=0.01",
    "chi2=0.1",
    "reverse_chi2=0.1",
    "tv=0.1",
    "tv2=0.2",
    "amari(1.5)=0.05",
    "acceptance=0.75",
    "boosted(0.5)=0.1",
    "ensemble=0.25",
    "lenience=0.5",
)
_STEP = 2**-10


@dataclass(frozen=True)
class Case:
    id: str
    catches: str  # keys of FAULTS, with spaces between
    draft_tokens: Sequence[int]
    draft: Sequence[Row]
    target: Sequence[Row]
    uniforms: Row
    last_uniform: float
    rule: str = "lossless"
    verification: str = "token"


def cases() -> Iterator[Case]:
    p, q, bonus = _law(8, 4, 3, 1), _law(2, 3, 5, 6), _law(12, 1, 1, 2)
    p2, q2, cut = _law(1, 2, 5, 8), _law(7, 6, 1, 2), _law(0, 4, 4, 8)
    # Token 0 is kept below u = 1/4, and then the residual is (0, 0, 2/7, 5/7).
    one = Case("", "", [0], [p], [q, bonus], [7 / 8], 1 / 16)
    two = Case("", "", [0, 3], [p, p2], [q, q2, bonus], [1 / 8, 7 / 8], 1 / 16)
    tiny, tinier = ([2**-n, _STEP - 2**-n, 1 - _STEP, 0] for n in (30, 31))
    close = [1 / 4 + 2**-14, 1 / 4 - 2**-14, 1 / 4, 1 / 4]

    def case(name: str, catches: str, base: Case = one, **changes: object) -> Case:
        return replace(base, id=name, catches=catches, **changes)  # type: ignore[arg-type]

    yield case("just-kept", "accepts-too-seldom", uniforms=[1 / 4 - _STEP])
    yield case("just-rejected", "accepts-too-often", uniforms=[1 / 4 + _STEP])
    yield case("rejected", "residual-from-target residual-unclamped")
    yield case("small-residual", "residual-unnormalised", last_uniform=1 / 4)
    yield case("bonus", "bonus-position", uniforms=[1 / 8], last_uniform=1 / 2)
    yield case("zero-coin", "coin-boundary", target=[cut, bonus], uniforms=[0])
    yield case("zero-draw", "draw-boundary", last_uniform=0)
    yield case("one-hot-draft", "residual-from-target", draft=[_law(1, 0, 0, 0)])
    yield case("equal", "empty-residual", draft=[q], uniforms=[1 - 2**-24])
    yield case("tiny", "epsilon", draft=[tiny], target=[tinier, bonus], uniforms=[1 / 4])
    yield case("close", "half-precision", target=[close, bonus], uniforms=[1 / 2 + 2**-14])
    yield case("nan", "nan-ignored", target=[[math.nan, *q[1:]], bonus])
    # A running sum in float32 drops each of the small masses, and the last token is ruled out.
    long = [1 / 2, *[2**-26] * 64, 1 / 2 - 2**-20, 0]
    yield Case("long-sum", "sum-falls-short", [0], [long], [long, long], [1 / 2], 1 - 2**-24)
    yield case("second-rejected", "shared-coin residual-position", two)
    yield case("first-rejected", "past-rejection", two, uniforms=[7 / 8, 1 / 8])
    yield case("both-kept", "bonus-position", two, uniforms=[1 / 8, 1 / 8], last_uniform=1 / 2)

    for rule in _LOSSY_RULES:
        steps = math.floor(mentor(p, q, rule)[0] / Fraction(p[0]) / Fraction(_STEP))
        name = rule.partition("=")[0].partition("(")[0]
        kept, rejected = [(steps - 1) * _STEP], [(steps + 2) * _STEP]
        yield case(f"{name}-kept", "rule-ignored accepts-too-seldom", uniforms=kept, rule=rule)
        yield case(f"{name}-rejected", "accepts-too-often", uniforms=rejected, rule=rule)
    yield case("odds-residual", "lossless-residual", last_uniform=1 / 4, rule="odds=2")
    ruled_out = case("", "", target=[cut, bonus], uniforms=[0])
    yield case("odds-zero-coin", "coin-boundary", ruled_out, rule="odds=2")
    yield case("ensemble-support", "support-ignored", ruled_out, rule="ensemble=0.25")

    block = replace(two, draft=[p, p], target=[q, q, bonus], verification="block")
    yield case("block-recovers", "token-for-block", block, uniforms=[7 / 8, 1 / 2])
    yield case("block-residual", "block-residual", block, draft_tokens=[1, 0], last_uniform=1 / 4)


def _law(*weights: int) -> list[float]:
    return [weight / sum(weights) for weight in weights]
