"""A profile: a recommended rule and draft length, with the models and settings that they suit."""

import os
from collections.abc import Mapping
from typing import Any

from mentored.files.documents import read_document, write_document
from mentored.files.paths import PathLike, as_path
from mentored.gpu_impl.engine import Identity, Source
from mentored.spec.errors import MentoredError, shown
from mentored.spec.numbers import real_number, whole_number
from mentored.spec.rules import Rule, parse_rule

VERSION = 1
SETTINGS = ("temperature", "top_k", "top_p", "dtype")

_ROLES = ("target", "draft")
_FIELDS: dict[str, type] = {"rule": str, "draft_length": int, "settings": dict}
_FIELDS |= {name: str for role in _ROLES for name in (role, f"{role}_fingerprint")}
_PREDICTED = ("acceptance", "tokens_per_second", "speedup", "kl", "nll_change")


def write_profile(
    path: PathLike,
    models: tuple[Source, Source],
    recommended: Mapping[str, Any],
    flags: Mapping[str, Any],
) -> None:
    fields: dict[str, object] = {}
    for source in models:
        fields[source.role], fields[f"{source.role}_fingerprint"] = Identity.of(source)
    rule = parse_rule(recommended["rule"])
    if rule.path is not None:
        rule = Rule(rule.name, path=os.path.abspath(as_path(rule.path)))
    fields |= {
        "rule": str(rule),
        "draft_length": recommended["draft_length"],
        "settings": {name: flags[name] for name in SETTINGS if flags[name] is not None},
        "predicted": {name: recommended[name] for name in _PREDICTED},
    }
    write_document(path, "profile", VERSION, fields)


def profile_defaults(path: PathLike, flags: Mapping[str, Any]) -> dict[str, Any]:
    """Values for those of `generate`'s flags that are unset. Other models are refused."""
    profile = read_document(path, "profile", VERSION, _FIELDS)
    values = {name: profile["settings"].get(name) for name in SETTINGS}
    try:
        parse_rule(profile["rule"])
        whole_number(profile["draft_length"], "draft_length")
        whole_number(values["top_k"] or 0, "top_k")
        real_number(values["temperature"] or 0, "temperature")
        real_number(values["top_p"] or 0, "top_p", most=1)
    except MentoredError as error:
        raise MentoredError(f"{path} is damaged: {error}") from None
    for role in _ROLES:
        values[role], what = profile[role], f"the profile {path}"
        name = profile[role] if flags[role] is None else flags[role]
        if name == "lookup":
            raise MentoredError(f"{what} was made for {shown(profile[role], 200)}, not for lookup")
        Identity(profile[role], profile[f"{role}_fingerprint"]).require(Source(name, role), what)
    if flags["method"] not in ("plain", "smc"):  # which take no rule
        values |= {"rule": profile["rule"], "draft_length": profile["draft_length"]}
    return {name: value for name, value in values.items() if flags[name] is None}
