"""A summary as tables and sentences, for the terminal and the report alike."""

from collections.abc import Iterable
from typing import Any

from mentored.measure.intervals import with_margin
from mentored.measure.tuning.summary import Row

HEADER = ("rule", "drafts", "acceptance", "speed-up", "mean KL", "worst KL", "log-loss", "change")


def estimate(row: Row, name: str, style: str) -> str:
    return with_margin(row[name], row[f"{name}_interval"], style)


def cells(summary: dict[str, Any], rows: Iterable[Row]) -> list[list[str]]:
    """The rows under `HEADER`, between the target alone and the draft alone."""

    def losses(row: Row) -> list[str]:
        return [estimate(row, "nll", ".3f"), estimate(row, "nll_change", "+.1%")]

    body = [
        [
            *(row["rule"], str(row["draft_length"]), estimate(row, "acceptance", ".3f")),
            *(f"{row['speedup']:.2f}×", estimate(row, "kl", ".3f"), f"{row['worst_kl']:.3f}"),
            *losses(row),
        ]
        for row in rows
    ]
    target = [
        "target alone",
        "",
        "",
        "1.00×",
        "",
        "",
        estimate(summary["target"], "nll", ".3f"),
        "",
    ]
    return [target, *body, ["draft alone", *[""] * 5, *losses(summary["draft"])]]


def basis(summary: dict[str, Any]) -> str:
    reference = summary["reference"]
    text = (
        f"{reference['tokens']:,} tokens of your {reference['prompts']:,} answers, at temperature 1"
        if reference["text"] == "answers"
        else "the same text, since there are no answers"
    )
    skipped = f" {summary['skipped']:,} rows were skipped." if summary["skipped"] else ""
    return (
        f"Acceptance, speed and KL come from {summary['tokens']:,} tokens that the target wrote for"
        f" {summary['prompts']:,} prompts at temperature {summary['temperature']:g}. Log-loss is"
        f" of {text}. Intervals are 95%.{skipped}"
    )


def recommendation(summary: dict[str, Any]) -> str:
    best, limit = summary["recommended"], f"{100 * summary['limit']:g}%"
    if best["draft_length"] == 0:
        advice = "no drafting pays on this machine: use --rule lossless --draft-length 0."
    else:
        advice = (
            f"use --rule {best['rule']} --draft-length {best['draft_length']}. Expect"
            f" {best['tokens_per_second']:.1f} tokens a second, {best['speedup']:.2f}× the target"
            " alone."
        )
    if summary["reference"]["prompts"] < 2:
        advice += " One prompt gives no interval, so no lossy rule can be vouched for."
    return f"For a log-loss at most {limit} above the target's, {advice}"


def verdict(summary: dict[str, Any]) -> str:
    """Whether π beats the target."""
    if summary["reference"]["text"] != "answers":
        return "Nothing can beat the target on its own text: give answers to test for that."
    winners = [row for row in summary["rows"] if row["beats_target"]]
    text = "No rule clearly beats the target's log-loss on your answers."
    if winners:
        best = min(winners, key=lambda row: row["nll_change"])
        text = (
            f"{len(winners)} of {len(summary['rows']) - 1} budgets beat the target's log-loss on"
            f" your answers, most of all {best['rule']}, by {estimate(best, 'nll_change', '+.1%')}."
        )
    if (boosting := summary["boosting"]) is not None:
        text += (
            f" The target's boosting edge is {boosting['target_edge']:.3f}, and the draft's after"
            f" it {boosting['draft_edge']:.3f}."
        )
    return text
