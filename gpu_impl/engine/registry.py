"""Check the choice of a method before any model loads, and then build it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mentored.gpu_impl.loading.pair import Pair
from mentored.gpu_impl.methods import speculative_setup
from mentored.gpu_impl.methods.method import Method
from mentored.gpu_impl.methods.saguaro import setup as saguaro_setup
from mentored.gpu_impl.methods.smc import setup as smc_setup
from mentored.spec.errors import MentoredError, shown, unknown
from mentored.spec.numbers import whole_number
from mentored.spec.rules import DEFAULT_RULE, LOSSLESS, Rule, parse_rule

MAX_DRAFT_LENGTH = 256


@dataclass(frozen=True)
class MethodConfig:
    method: str
    rule: Rule
    draft_length: int | None  # None for "auto"
    options: Mapping[str, Any]  # the method's own

    @classmethod
    def parse(
        cls,
        method: object = "speculative",
        rule: object = None,
        draft_length: object = "auto",
        **options: Any,
    ) -> "MethodConfig":
        if not isinstance(method, str) or method not in _METHODS:
            raise unknown("method", method, _METHODS)
        kind = _METHODS[method]
        parsed = parse_rule(rule if rule is not None else DEFAULT_RULE if kind.drifts else LOSSLESS)
        # "lossless" describes plain decoding, but would be a false promise from smc.
        if not kind.drifts and (parsed != LOSSLESS or (method == "smc" and rule is not None)):
            raise MentoredError(f"the method {method} takes no rule")
        options = {name: value for name, value in options.items() if value is not None}
        for name in options.keys() - set(kind.options):
            raise MentoredError(f"the method {method} has no option {shown(name)}")
        length = None
        if not (isinstance(draft_length, str) and draft_length == "auto"):
            length = whole_number(draft_length, 'draft_length (or "auto")', 0, MAX_DRAFT_LENGTH)
        return cls(method, parsed, length, kind.checked(length, **options) if kind.checked else {})

    def build(self, pair: Pair) -> Method:
        return _METHODS[self.method].build(pair, self.rule, self.draft_length, **self.options)


@dataclass(frozen=True)
class _Kind:
    build: Callable[..., Method]  # (pair, rule, draft length, **options)
    drifts: bool = True  # whether it takes a rule
    options: tuple[str, ...] = ()
    checked: Callable[..., Mapping[str, Any]] | None = None  # adds the options' defaults


_METHODS = {
    "plain": _Kind(speculative_setup.plain, drifts=False),
    "speculative": _Kind(speculative_setup.speculative),
    "saguaro": _Kind(saguaro_setup.saguaro, True, saguaro_setup.OPTIONS, saguaro_setup.checked),
    "smc": _Kind(smc_setup.smc, False, smc_setup.OPTIONS, smc_setup.checked),
}
