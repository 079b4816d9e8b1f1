"""The rules to try, and a survey's results as plain JSON."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from mentored.measure.tuning.costs import RoundTimes
from mentored.measure.tuning.rivals import RIVALS
from mentored.measure.tuning.survey import Losses, Survey
from mentored.spec.rules import LOSSLESS, Rule, parse_rule

VERSION = 1
EQUAL_KLS = (0.01, 0.03, 0.1)
MAIN_FAMILIES = ("lossless", "odds", "kl", "diversed")

# These bound the KL at every token, so a good mean hides no very bad position.
_RECOMMENDABLE = ("lossless", "odds", "kl")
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

Row = dict[str, Any]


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


def summarise(
    survey: Survey, costs: RoundTimes, limit: float, own: Sequence[Rule]
) -> dict[str, Any]:
    """`limit` is the greatest rise in log-loss, as a share. The user's `own` rules may win too."""
    answered = survey.on_answers.tokens > 0
    losses = survey.on_answers if answered else survey.on_samples
    doubt = 1 - (survey.acceptance.estimate(0, -1).value or 0)
    seconds = (survey.started * costs.seconds(doubt)[:, None, :]).sum(-1)
    speeds = survey.on_samples.tokens / seconds
    rows = [_row(survey, losses, index, speeds[index]) for index in range(len(survey.rules))]
    allowed = [
        row
        for rule, row in zip(survey.rules, rows, strict=True)
        if (rule.name in _RECOMMENDABLE or rule in own) and _is_within(row, limit)
    ]
    rivals = [
        {"family": name, "setting": setting}
        | survey.rivals.estimate(index, 0).fields("overlap")
        | survey.rivals.estimate(index, 1).fields("kl")
        for index, (name, setting) in enumerate(RIVALS)
    ]
    return {
        "version": VERSION,
        "prompts": survey.kl.prompts,
        "skipped": survey.skipped,
        "tokens": survey.on_samples.tokens,
        "temperature": survey.sampling.temperature,
        "reference": {
            "text": "answers" if answered else "samples",
            "prompts": losses.nll.prompts,
            "tokens": losses.tokens,
        },
        "target": losses.nll.estimate(0).fields("nll") | {"tokens_per_second": float(speeds[0, 0])},
        "draft": _loss_fields(losses, -1),
        "limit": limit,
        "recommended": _recommended(allowed, float(speeds[0, 0])),
        "rows": rows,
        "rivals": rivals,
        "equal_kl": at_equal_kl(rows, rivals),
        "boosting": survey.edges.summary(),
    }


def curves(rows: Sequence[Row], rivals: Sequence[Row]) -> dict[str, list[tuple[float, float]]]:
    """Each family's (mean KL, acceptance per position). Our own all start at `lossless`."""
    points: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for row in rows[1:]:
        name = family(row["rule"])
        points[name] = [*(points[name] or [(0, rows[0]["overlap"])]), (row["kl"], row["overlap"])]
    for row in rivals:
        points[row["family"]].append((row["kl"], row["overlap"]))
    return {name: sorted(p for p in curve if None not in p) for name, curve in points.items()}


def at_equal_kl(rows: Sequence[Row], rivals: Sequence[Row]) -> list[Row]:
    """Each family's acceptance at `EQUAL_KLS`, or None where its budgets do not span one."""
    table = []
    for name, curve in curves(rows, rivals).items():
        drifts, overlaps = np.array(curve).reshape(-1, 2).T
        # Acceptance grows about as the square root of the KL.
        found = np.interp(np.sqrt(EQUAL_KLS), np.sqrt(drifts), overlaps, np.nan, np.nan)
        known = [None if np.isnan(value) else value for value in found.tolist()]
        table.append({"family": name, "kl": EQUAL_KLS, "overlap": known})
    return table


def _row(survey: Survey, losses: Losses, index: int, speeds: np.ndarray) -> Row:
    length = 1 + int(speeds[1:].argmax())
    return {
        "rule": str(survey.rules[index]),
        "draft_length": length,
        **survey.acceptance.estimate(index, length).fields("acceptance"),
        "speedup": float(speeds[length] / speeds[0]),
        "tokens_per_second": float(speeds[length]),
        **survey.overlap.estimate(index).fields("overlap"),
        **survey.kl.estimate(index).fields("kl"),
        "worst_kl": float(survey.worst_kl[index]),
        **_loss_fields(losses, index),
    }


def _loss_fields(losses: Losses, index: int) -> Row:
    change = losses.change.estimate(index)
    beats = change.interval is not None and change.interval[1] < 0
    fields = losses.nll.estimate(index).fields("nll") | change.fields("nll_change")
    return fields | {"beats_target": beats}


def _is_within(row: Row, limit: float) -> bool:
    interval = row["nll_change_interval"]
    return row["rule"] == "lossless" or (interval is not None and interval[1] <= limit)


def _recommended(allowed: list[Row], plain_speed: float) -> Row:
    best = max(allowed, key=lambda row: row["speedup"])
    if best["speedup"] > 1:
        return best
    plain = {"draft_length": 0, "speedup": 1.0, "tokens_per_second": plain_speed}
    return allowed[0] | plain | {"acceptance": None, "acceptance_interval": None}
