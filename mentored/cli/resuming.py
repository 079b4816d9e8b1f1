"""What decides a batch's results, and so must be the same when it resumes."""

import argparse
import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mentored.cli.decoding import model_names
from mentored.files.journal import recorded_settings
from mentored.files.paths import as_path
from mentored.spec.params import DEFAULT_MAX_NEW_TOKENS
from mentored.spec.rules import DEFAULT_RULE, LOSSLESS

if TYPE_CHECKING:
    from mentored.gpu_impl.engine import MethodConfig, Pair

# Where and how patiently Saguaro's draft runs, which a resumed run may change.
_PLACEMENT = ("worker", "worker_timeout", "draft_device", "draft_threads")
# The first release recorded those, and not these.
UNCHECKED_IN_FIRST_RELEASE = (*_PLACEMENT, "draft_length", "weights")


def adopt_first_release_defaults(
    output: str, args: argparse.Namespace, settings: dict[str, Any]
) -> bool:
    """If the first release began `output`, fill the flags whose defaults it had otherwise."""
    recorded = recorded_settings(output)
    if recorded is None or "draft_length" in recorded:
        return False
    if args.rule is None and args.method != "smc":
        args.rule = recorded.get("rule")
    if settings["max_new_tokens"] is None:
        settings["max_new_tokens"] = recorded.get("max_new_tokens")
    return True


def run_settings(
    args: argparse.Namespace, settings: Mapping[str, Any], choice: "MethodConfig", pair: "Pair"
) -> dict[str, Any]:
    target, draft = model_names(args)
    stated = pair.generation_config
    is_greedy = settings["temperature"] == 0
    if settings["temperature"] is None:
        is_greedy = getattr(stated, "do_sample", None) is False
    lengths = settings["max_new_tokens"], getattr(stated, "max_new_tokens", None)
    return {
        "target": target,
        "draft": draft,
        "weights": _fingerprints(pair, choice),
        "dtype": args.dtype,
        "method": choice.method,
        "rule": str(choice.rule or (LOSSLESS if is_greedy else DEFAULT_RULE)),
        "draft_length": "auto" if choice.draft_length is None else choice.draft_length,
        **{name: value for name, value in choice.options.items() if name not in _PLACEMENT},
        **settings,
        "max_new_tokens": next((n for n in lengths if n is not None), DEFAULT_MAX_NEW_TOKENS),
        **{name: getattr(args, name) for name in ("system", "prefill", "template")},
    }


def _fingerprints(pair: "Pair", choice: "MethodConfig") -> list[str]:
    from mentored.gpu_impl.engine import HEAD_WEIGHTS, Identity

    found = [Identity.of(source).fingerprint for source in (pair.target, pair.draft) if source]
    if choice.rule is not None and choice.rule.path is not None:
        with suppress(OSError):  # loading the head will say what is wrong
            head = (as_path(choice.rule.path) / HEAD_WEIGHTS).read_bytes()
            found.append(hashlib.sha256(head).hexdigest()[:16])
    return found
