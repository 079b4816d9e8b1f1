"""The spelling of rules and divergences, parsed once into frozen values."""

import re
from dataclasses import dataclass
from fractions import Fraction

from mentored.spec.errors import MentoredError, shown, unknown
from mentored.spec.numbers import parse_number

DEFAULT_RULE = "odds=2"
DIVERGENCES = ("kl", "reverse_kl", "hellinger", "chi2", "reverse_chi2", "tv", "tv2", "amari")
RULES = (
    "lossless",
    "odds",
    *DIVERGENCES,
    "acceptance",
    "boosted",
    "ensemble",
    "diversed",
    "lenience",
)

# Past these limits, powers of a probability ratio leave floating point's range.
MAX_ALPHA = 100
MAX_VALUE = 10**30

_HEAD = re.compile(r"(?P<name>[^()]*)(?:\((?P<alpha>[^()]*)\))?")
_EXAMPLES = {"odds": "2", "acceptance": "0.9", "ensemble": "0.2", "lenience": "0.5"}


@dataclass(frozen=True)
class Divergence:
    """One of `DIVERGENCES`. Only `amari` has an alpha, which is never 0 or 1."""

    name: str
    alpha: Fraction | None = None

    def __str__(self) -> str:
        return self.name if self.alpha is None else f"{self.name}({_spelled(self.alpha)})"


@dataclass(frozen=True)
class Rule:
    """A map (draft, target) -> π, named by one of `RULES`."""

    name: str
    value: Fraction = Fraction(0)
    alpha: Fraction | None = None  # of amari and boosted
    path: str | None = None  # of diversed

    @property
    def divergence(self) -> Divergence | None:
        """The divergence that `value` bounds, if this rule is the clamp within a budget."""
        return Divergence(self.name, self.alpha) if self.name in DIVERGENCES else None

    def __str__(self) -> str:
        if self.name == "lossless":
            return self.name
        return f"{Divergence(self.name, self.alpha)}={self.path or _spelled(self.value)}"


LOSSLESS = Rule("lossless")


def parse_divergence(text: object) -> Divergence:
    """Read `kl`, `amari(1/2)` and so on."""
    if isinstance(text, Divergence):
        return text
    if not isinstance(text, str):
        raise MentoredError(f"a divergence is a name such as 'kl', not {shown(text)}")
    return Divergence(*_parse_head(text, "divergence", DIVERGENCES))


def parse_rule(text: object) -> Rule:
    """Read `lossless`, `odds=2` and so on. Case and spaces are ignored except in a path."""
    if isinstance(text, Rule):
        return text
    if not isinstance(text, str):
        raise MentoredError(f"a rule is text such as {DEFAULT_RULE!r}, not {shown(text)}")
    head, equals, tail = text.partition("=")
    name, alpha = _parse_head(head, "rule", RULES)
    if name == "lossless":
        if equals:
            raise MentoredError("the rule lossless takes no value")
        return LOSSLESS
    if not tail.strip():
        example = "PATH" if name == "diversed" else _EXAMPLES.get(name, "0.05")
        raise MentoredError(f"the rule {name} needs a value, as in {head.strip()}={example}")
    if name == "diversed":
        return Rule(name, path=tail.strip())
    value = parse_number("".join(tail.split()), f"the value of the rule {name}")
    _check_range(name, value, tail.strip())
    return Rule(name, value, alpha)


def _parse_head(text: str, kind: str, known: tuple[str, ...]) -> tuple[str, Fraction | None]:
    match = _HEAD.fullmatch("".join(text.split()).lower())
    name = match["name"].replace("-", "_") if match else text
    if name in ("pearson", "neyman"):
        raise MentoredError(
            f"{name} is ambiguous. Write chi2 for Σ(π − q)²/q (most texts' Pearson, the paper's"
            " Neyman) or reverse_chi2 for Σ(π − q)²/π (most texts' Neyman, the paper's Pearson)"
        )
    if match is None or name not in known:
        raise unknown(kind, name, known)
    if match["alpha"] is None:
        if name == "amari":
            raise MentoredError("amari needs its α, as in amari(1/2)")
        return name, Fraction(1, 2) if name == "boosted" else None
    if name not in ("amari", "boosted"):
        raise MentoredError(f"{name} takes nothing in brackets")
    alpha = parse_number(match["alpha"], f"the α of {name}")
    least, most = (0, 1) if name == "boosted" else (-MAX_ALPHA, MAX_ALPHA)
    if not least <= alpha <= most:
        raise MentoredError(f"the α of {name} must be between {least} and {most}")
    if name == "amari" and alpha in (0, 1):
        return "kl" if alpha else "reverse_kl", None
    return name, alpha


def _check_range(name: str, value: Fraction, written: str) -> None:
    if name == "odds":
        fits, span = 1 <= value <= MAX_VALUE, "between 1 and 1e30"
    elif name == "lenience":
        fits, span = Fraction(1, MAX_VALUE) <= value <= 1, "above 0 (at least 1e-30) and at most 1"
    elif name in ("acceptance", "ensemble"):
        fits, span = 0 <= value <= 1, "between 0 and 1"
    else:
        fits, span = 0 <= value <= MAX_VALUE, "between 0 and 1e30"
    if not fits:
        raise MentoredError(f"the value of the rule {name} must be {span}, not {shown(written)}")


def _spelled(number: Fraction) -> str:
    """A decimal where a short one is exact, else a fraction."""
    decimal = f"{float(number):.12g}"
    return decimal if Fraction(decimal) == number else str(number)
