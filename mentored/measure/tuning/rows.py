"""Predictions as rows of plain JSON: one for each format, draft and rule."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from mentored.measure.tuning.budgets import can_recommend
from mentored.measure.tuning.survey import Setup, Survey
from mentored.measure.tuning.tally import Losses, Tally

Row = dict[str, Any]
SETTING = ("dtype", "draft", "rule", "draft_length")


class Options(NamedTuple):
    """Of one format and draft."""

    rows: list[Row]  # every rule at its best fixed length, `lossless` first
    fixed: list[Row]  # those whose rule may be recommended
    auto: list[Row]  # likewise under `auto`, with the fixed length's speed as a guess
    plain: Row  # no drafting


def setting(row: Row) -> tuple[Any, ...]:
    return tuple(row[name] for name in SETTING)


def predict(survey: Survey, limit: float) -> list[Options]:
    """In the order of the survey's setups. Speed-ups are over the first format with no draft."""
    baseline = _plain_speed(survey.setups, survey.setups[0].dtype)
    return [_options(survey, setup, baseline, limit) for setup in survey.setups]


def loss_fields(losses: Losses, index: int) -> Row:
    change = losses.change.estimate(index)
    beats = change.interval is not None and change.interval[1] < 0
    fields = losses.nll.estimate(index).fields("nll") | change.fields("nll_change")
    return fields | {"beats_target": beats}


def _plain_speed(setups: Sequence[Setup], dtype: str) -> float:
    return 1 / statistics.median(float(s.times.rounds[0]) for s in setups if s.dtype == dtype)


def _options(survey: Survey, setup: Setup, baseline: float, limit: float) -> Options:
    tally = setup.fixed
    doubt = 1 - (tally.acceptance.estimate(0, -1).value or 0)
    seconds = (tally.started * setup.times.seconds(doubt)[:, None, :]).sum(-1)
    rows, fixed, auto = [], [], []
    unknown = {"acceptance": None, "acceptance_interval": None}
    for index, speeds in enumerate(tally.on_samples.tokens / seconds):
        length = 1 + int(speeds[1:].argmax())
        row = {
            "dtype": setup.dtype,
            "draft": setup.draft,
            "rule": str(tally.rules[index]),
            "draft_length": length,
            **tally.acceptance.estimate(index, length).fields("acceptance"),
            **_speed(float(speeds[length]), baseline),
            **tally.overlap.estimate(index).fields("overlap"),
            **_drift(tally, index),
        }
        automatic = row | unknown | _drift(setup.auto, index) | {"draft_length": "auto"}
        recommendable = can_recommend(tally.rules[index], survey.plan.own)
        for each in (row, automatic):
            each["eligible"] = recommendable and _keeps(each, limit, survey.reference)
        rows.append(row)
        if recommendable:
            fixed.append(row)
            auto.append(automatic)
    speed = _speed(_plain_speed(survey.setups, setup.dtype), baseline)
    return Options(rows, fixed, auto, rows[0] | unknown | speed | {"draft_length": 0})


def _keeps(row: Row, limit: float, reference: str) -> bool:
    if row["rule"] == "lossless" and row["dtype"] == reference:
        return True
    interval = row["nll_change_interval"]
    return interval is not None and bool(interval[1] <= limit)


def _speed(speed: float, baseline: float) -> Row:
    return {"speedup": speed / baseline, "tokens_per_second": speed}


def _drift(tally: Tally, index: int) -> Row:
    worst = {"worst_kl": float(tally.worst_kl[index])}
    return tally.kl.estimate(index).fields("kl") | worst | loss_fields(tally.losses, index)
