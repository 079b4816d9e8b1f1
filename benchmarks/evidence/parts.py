"""The questions, the most valuable first. Each prints its own tables."""

from typing import Any

import numpy as np

from benchmarks.evidence import tables
from benchmarks.evidence.study import Setting, Study
from mentored.spec.rules import DEFAULT_RULE

_PAPER_DRAFT_LENGTH = 5  # DIVERSED's
_LOOSE_ODDS = ("odds=64", "odds=1024")  # beyond tune's own, to reach a head's acceptance


def default(study: Study) -> None:
    """What the shipped default costs, and what 8-bit weights do."""
    draft = study.args.draft
    settings = {
        "lossless": Setting(draft, {"rule": "lossless"}),
        f"default, {DEFAULT_RULE}": Setting(draft, {}),
        f"int8, {DEFAULT_RULE}": Setting(draft, {}, "int8"),
    }
    tables.print_accuracy("The default", study.answers("default", settings, study.args.items))


def rules(study: Study) -> None:
    """Which rule keeps the most drafts for its drift, and whether any beats the target."""
    tuned = study.tuned("tune")
    tables.print_equal_kl(tuned)
    tables.print_log_loss(tuned)


def close(study: Study) -> None:
    """With a draft that is close to the target, where a budget is worth most."""
    draft = study.args.close_draft
    settings = {rule: Setting(draft, {"rule": rule}) for rule in ("lossless", DEFAULT_RULE)}
    for count in study.args.particles:
        settings[f"SMC, {count} particles"] = Setting(draft, {"method": "smc", "particles": count})
    answers = study.answers("close", settings, study.args.other_items)
    tables.print_accuracy(f"With the draft {draft}", answers)


def head(study: Study) -> None:
    """A DIVERSED head, beside the static ensemble and `odds` of equal acceptance."""
    trained = study.trained_head()
    tuned = study.tuned("tune-head", trained, *_LOOSE_ODDS)
    named = {"lossless": "lossless", "head": trained} | {r: r for r in matched(tuned, trained)}
    settings = {
        name: Setting(study.args.draft, {"rule": rule, "draft_length": _PAPER_DRAFT_LENGTH})
        for name, rule in named.items()
    }
    answers = study.answers("head", settings, study.args.other_items)
    tables.print_accuracy(f"A head trained for {study.args.steps} steps", answers)


def matched(tuned: dict[str, Any], rule: str) -> tuple[str, str]:
    """The ensemble and the odds whose acceptance on the tuning items is that of `rule`."""
    overlaps = {row["rule"]: row["overlap"] for row in tuned["rows"]}
    wanted, least = overlaps[rule], overlaps["lossless"]
    odds = {1.0: least} | {float(r[5:]): x for r, x in overlaps.items() if r.startswith("odds=")}
    factor = np.exp(np.interp(wanted, list(odds.values()), np.log(list(odds))))
    weight = max(0, wanted - least) / max(1 - least, 1e-9)  # acceptance is linear in it
    return f"ensemble={weight:.3f}", f"odds={factor:.2f}"


PARTS = {part.__name__: part for part in (default, rules, close, head)}
