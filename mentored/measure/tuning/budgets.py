"""The rules that are tried."""

from collections.abc import Sequence

from mentored.gpu_impl.engine import LOOKUP
from mentored.spec.rules import LOSSLESS, Rule, parse_rule

# These bound the KL at every token, so a good mean hides no very bad position.
_RECOMMENDABLE = ("lossless", "odds", "kl")
# The rules under which `auto` uses lookup. Others can make a copied text loop.
_COPYING = ("lossless", "odds", "lenience")
_BUDGETS = {
    "odds": "1.1 1.25 1.5 2 3 4 8 16",
    "kl": "0.001 0.003 0.01 0.02 0.05 0.1 0.2",
    "reverse_kl": "0.005 0.015 0.05 0.15",
    "hellinger": "0.002 0.005 0.015 0.04",
    "chi2": "0.02 0.07 0.25 0.8",
    "reverse_chi2": "0.01 0.03 0.1 0.3",
    "amari(3/2)": "0.01 0.03 0.1 0.3",
    "tv": "0.02 0.05 0.1 0.2",
    "tv2": "0.04 0.1 0.2 0.4",
    "boosted": "0.02 0.05 0.1 0.2",
    "acceptance": "0.1 0.3 0.5 0.7 0.9",
    "ensemble": "0.02 0.05 0.1 0.2 0.4",
    "lenience": "0.9 0.7 0.5 0.3 0.1",
}


def rules_for(own: Sequence[Rule], draft: str, first_draft: bool, first_dtype: bool) -> list[Rule]:
    """Every rule for the first format and draft; for the others, those that could be chosen."""
    rules = rules_to_try(own)
    if not (first_draft and first_dtype):
        rules = [rule for rule in rules if can_recommend(rule, own)]
    if draft == LOOKUP:
        return [rule for rule in rules if rule.name in _COPYING or (first_draft and rule in own)]
    return [rule for rule in rules if first_draft or rule.path is None]  # a head suits one draft


def can_recommend(rule: Rule, own: Sequence[Rule]) -> bool:
    return rule.name in _RECOMMENDABLE or rule in own


def rules_to_try(own: Sequence[Rule]) -> list[Rule]:
    """`lossless`, then each family's budgets, with the user's own among them."""
    usual = (f"{name}={value}" for name, values in _BUDGETS.items() for value in values.split())
    rules = dict.fromkeys((LOSSLESS, *map(parse_rule, usual), *own))
    families = list(dict.fromkeys(family(str(rule)) for rule in rules))
    return sorted(
        rules,
        key=lambda r: (
            families.index(family(str(r))),
            -r.value if r.name == "lenience" else r.value,
        ),
    )


def family(rule: str) -> str:
    return rule.partition("=")[0]
