"""From a survey to a recommendation, and all of it as plain JSON."""

from typing import Any, NamedTuple

from mentored.gpu_impl.engine import Result
from mentored.measure.accuracy import more_items
from mentored.measure.tuning.choice import Choice
from mentored.measure.tuning.equal_kl import at_equal_kl
from mentored.measure.tuning.rivals import RIVALS
from mentored.measure.tuning.rows import Row, loss_fields, predict, setting
from mentored.measure.tuning.survey import Survey
from mentored.measure.tuning.trials import Trial, Trials

VERSION = 1

Summary = dict[str, Any]


class Conclusion(NamedTuple):
    summary: Summary
    sample: Result | None  # by the recommended setting, if it was run
    prompt: object  # the sample's


def conclude(survey: Survey, limit: float, trial_prompts: int | None) -> Conclusion:
    """`limit` is the greatest rise in log-loss, as a share."""
    options = predict(survey, limit)
    choice, trials = Choice(options, limit), Trials.on(survey.rows, trial_prompts)
    baseline, tried = _baseline(choice, survey.reference), []
    if trials.prompts:
        rows = [*([baseline] if trials.check else []), *choice.finalists()]
        unique = list({setting(row): row for row in rows}.values())
        tried = trials.run(survey.plan, unique, options[0].plain["tokens_per_second"])
    winner = _winner(tried)
    best = winner.row if winner else choice.safest() if tried else choice.best()
    summary = _surveyed(survey, choice) | {
        "limit": limit,
        "recommended": best,
        "undecided": choice.undecided(
            max(best["speedup"], choice.best()["speedup"]),
            survey.setups[0].fixed.losses.nll.prompts,
        ),
        "best_by_draft": [
            best if draft == best["draft"] else choice.best(draft)
            for draft in dict.fromkeys(setup.draft for setup in survey.setups)
        ],
        "trials": _tried(trials, tried, best),
    }
    return Conclusion(summary, winner and winner.sample, winner and trials.prompts[0].prompt)


def _baseline(choice: Choice, reference: str) -> Row:
    """The stored weights' own law, drafted like the best row so as to share its random numbers."""
    best = choice.best()
    alike = next(each for each in choice.options if each.plain["draft"] == best["draft"]).rows[0]
    if alike["dtype"] != reference:  # it was not surveyed, and cannot be recommended
        alike = {"dtype": reference, "draft": best["draft"], "rule": "lossless"}
    return alike | {"draft_length": best["draft_length"]}


def _winner(tried: list[Trial]) -> Trial | None:
    """The fastest of the surveyed settings, unless it has clearly lost accuracy."""
    sound = [
        trial
        for trial in tried
        if "eligible" in trial.row and trial.row.get("accuracy_change_interval", [0])[-1] >= 0
    ]
    return max(sound, key=lambda trial: trial.row["speedup"], default=None)


def _tried(trials: Trials, tried: list[Trial], best: Row) -> Summary:
    more = None
    if "gained" in best and best is not tried[0].row:
        more = more_items(best["gained"], best["lost"], len(trials.prompts))
    return {
        "prompts": len(trials.prompts),
        "check": trials.check.name if trials.check and tried else None,
        "more_prompts": more,
        "rows": [trial.row for trial in tried],
    }


def _surveyed(survey: Survey, choice: Choice) -> Summary:
    tally, first, measured = survey.setups[0].fixed, choice.options[0], survey.comparisons.rivals
    rivals = [
        {"family": name, "setting": value}
        | measured.estimate(index, 0).fields("overlap")
        | measured.estimate(index, 1).fields("kl")
        for index, (name, value) in enumerate(RIVALS if measured.prompts else ())
    ]
    return {
        "version": VERSION,
        "prompts": tally.kl.prompts,
        "skipped": survey.skipped,
        "tokens": tally.on_samples.tokens,
        "temperature": survey.settings.sampling.temperature,
        "reference": {
            "text": "answers" if tally.on_answers.tokens else "samples",
            "prompts": tally.losses.nll.prompts,
            "tokens": tally.losses.tokens,
        },
        "reference_dtype": survey.reference,
        "target": tally.losses.nll.estimate(-1).fields("nll")
        | {"tokens_per_second": first.plain["tokens_per_second"]},
        "draft": loss_fields(tally.losses, -2),
        # The first setup comes last, so that a mapping from rule to row holds its rows.
        "rows": [row for each in reversed(choice.options) for row in each.rows],
        "plain": list({each.plain["dtype"]: each.plain for each in choice.options}.values()),
        "left_out": survey.left_out,
        "rivals": rivals,
        "equal_kl": at_equal_kl(first.rows, rivals),
        "boosting": survey.comparisons.edges.summary(),
    }
