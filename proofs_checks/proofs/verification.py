"""Verification emits the law that it is held to: for one token, and for a text."""

from fractions import Fraction
from typing import Any, NamedTuple

from hypothesis import strategies as st

from mentored.proofs_checks.claims.helpers.definitions import EXAMPLE, HALF, ODDS, law
from mentored.proofs_checks.claims.helpers.rivals import Scheme, schemes
from mentored.proofs_checks.proofs.proof import Induction, Proof, Step, Term
from mentored.proofs_checks.strategies import MarkovModel, Pair, model_pairs, pairs, rules
from mentored.reference import Solution, sequence_law
from mentored.reference.duals import emitted
from mentored.reference.rules import solve

LAWS = ["p >= 0 and q >= 0", "Σ(p) == Σ(q) == 1"]


def named(solution: Solution) -> dict[str, Any]:
    """A solution's parts, under the letters that the proofs give them."""
    laws = {"p": solution.draft, "q": solution.target, "π": solution.distribution}
    verifier = {"r": solution.keep, "s": solution.residual, "P": solution.acceptance}
    return {**laws, **verifier, "a": solution.a, "b": solution.b}


def verifying(law: str) -> list[str]:
    """The definitions of r, s and P for verification against `law`."""
    return [
        f"p == 0 or r == min(1, {law} / p)",
        f"Σ(pos({law} - p)) == 0 or s == pos({law} - p) / Σ(pos({law} - p))",
        "P == Σ(p * r)",
    ]


def verification_steps(law: str) -> list[Step]:
    return [
        f"p * r == min(p, {law})",
        Induction(f"Σ(p * r) + Σ(pos({law} - p)) == Σ({law})"),
        Induction(f"Σ(p * r) + TV({law}, p) == (Σ({law}) + Σ(p)) / 2"),
        Term(f"pos({law} - p)"),
        f"(1 - P) * s == pos({law} - p)",
    ]


def lossless_tie(pair: Pair) -> dict[str, Any]:
    return named(solve(*pair, "lossless"))


LOSSLESS = Proof(
    indexed="p q r s",
    constants="P",
    given=[*LAWS, *verifying("q")],
    steps=verification_steps("q"),
    shows=["p * r + (1 - P) * s == q", "P == 1 - TV(q, p)"],
    left_to_prose="That drawing from p, keeping with chance r and otherwise drawing from s gives a"
    " token the probability p·r + (1 − P)·s.",
    wrong="p * r + (1 - P) * q == q",
    tie=lossless_tie,
    strategy=pairs(zeros=True),
    example=EXAMPLE,
)


def equivalence_tie(case: tuple[Scheme, str]) -> dict[str, Any]:
    (pair, keep, residual), rule = case
    other, accepted = emitted(pair.draft, keep, residual)
    rival = {"r2": keep, "s2": residual, "π2": other, "P2": accepted}
    return {**named(solve(*pair, rule)), **rival}


EQUIVALENCE = Proof(
    indexed="p π r s r2 s2 π2",
    constants="P P2",
    given=[
        "p >= 0 and π >= 0",
        "Σ(p) == Σ(π) == 1",
        *verifying("π"),
        "0 <= r2 <= 1 and s2 >= 0",
        "Σ(s2) == 1 and P2 == Σ(p * r2)",
        "π2 == p * r2 + (1 - P2) * s2",
    ],
    steps=[
        *verification_steps("π"),
        "p * r2 <= p",
        Induction("Σ(p * r2) <= Σ(p)"),
        "p * r2 <= min(p, π2)",
        Induction("Σ(π2) == Σ(p * r2) + (1 - P2) * Σ(s2)"),
        Induction("Σ(p * r2) + TV(π2, p) <= (Σ(π2) + Σ(p)) / 2"),
    ],
    shows=["p * r + (1 - P) * s == π", "P == 1 - TV(π, p)", "P2 <= 1 - TV(π2, p)"],
    left_to_prose="That the two problems then have the same optimum: each turns a solution of the"
    " other into one of its own that emits the same law and accepts no less.",
    wrong="P2 == 1 - TV(π2, p)",
    tie=equivalence_tie,
    strategy=st.tuples(schemes(), rules(rational=True).filter(lambda r: "acceptance" not in r)),
    example=(Scheme(EXAMPLE, [HALF] * 4, EXAMPLE.target), "odds=2"),
)


class Text(NamedTuple):
    models: tuple[MarkovModel, MarkovModel]
    draft_length: int
    tokens: list[int]
    odds: Fraction = Fraction(1)


def text_tie(case: Text) -> dict[str, Any] | None:
    """Follows one text, with the chance of each count of drafts kept so far in the round."""
    (draft, target), draft_length, tokens, odds = case
    rule = "lossless" if odds == 1 else f"odds={odds}"
    chance = sequence_law(draft, target, rule, draft_length, len(tokens)).get(tuple(tokens))
    if not chance:
        return None
    rows, rounds = [], [Fraction(1)] + [Fraction(0)] * draft_length
    for place, token in enumerate(tokens):
        found = solve(draft(tokens[:place]), target(tokens[:place]), rule)
        p, q, pi, r, s = (named(found)[name][token] for name in ("p", "q", "π", "r", "s"))
        *drafted, bonus = rounds
        rows.append((p, q, pi, r, s, found.acceptance, sum(drafted) / sum(rounds)))
        ended = sum(drafted) * (1 - found.acceptance) * s + bonus * q
        rounds = [ended, *(mass * p * r for mass in drafted)]
    columns = dict(zip(_POSITION.split(), zip(*rows, strict=True), strict=True))
    return {**columns, "chance": chance, "K": odds}


def _texts(odds: st.SearchStrategy[Fraction]) -> st.SearchStrategy[Text]:
    tokens = st.lists(st.integers(0, 1), min_size=2, max_size=4)
    return st.builds(
        Text, model_pairs(2) | model_pairs(2, zeros=True), st.integers(1, 2), tokens, odds
    )


_POSITION = "p q π r s P drafted"
_EMITS = {"emits": "drafted * (p * r + (1 - P) * s) + (1 - drafted) * q"}
_CHAIN = ["0 <= drafted <= 1", "chance == Π(emits)"]
_CHAIN_RULE = (
    "The chain rule. Given the text so far, a position is drafted with some probability, and is"
    " otherwise a bonus drawn from q; which it is was settled before its token was drawn."
)
_TEXT = Text((MarkovModel({(): law("3/4 1/4")}), MarkovModel({(): law("1/4 3/4")})), 1, [0, 0, 1])

LOSSLESS_TEXT = Proof(
    over="position of the text",
    indexed=_POSITION,
    constants="chance",
    where=_EMITS,
    given=["p * r + (1 - P) * s == q", *_CHAIN],
    steps=["emits == q", Induction("Π(emits) == Π(q)")],
    shows=["chance == Π(q)"],
    left_to_prose=f"{_CHAIN_RULE} The first hypothesis is `problem.lossless`, at each prefix.",
    wrong="chance == Π(p * r)",
    tie=text_tie,
    strategy=_texts(st.just(Fraction(1))),
    example=_TEXT,
)

ODDS_TEXT = Proof(
    over="position of the text",
    indexed=_POSITION,
    constants="chance K",
    where=_EMITS,
    given=["K >= 1", "p * r + (1 - P) * s == π", "0 <= q / K <= π <= K * q", *_CHAIN],
    steps=[
        "0 <= q / K <= q <= K * q",
        "q / K <= emits <= K * q",
        Induction("0 <= Π(q / K) <= Π(emits)"),
        Induction("0 <= Π(emits) <= Π(K * q)"),
    ],
    shows=["Π(q / K) <= chance <= Π(K * q)"],
    left_to_prose=f"{_CHAIN_RULE} The hypotheses on π are `problem.equivalence` and `odds.clamp`.",
    wrong="chance <= Π(q)",
    tie=text_tie,
    strategy=_texts(ODDS),
    example=_TEXT._replace(odds=Fraction(2)),
)
