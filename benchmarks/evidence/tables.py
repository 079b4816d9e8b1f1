"""Answers and timings as Markdown tables, with 95% intervals."""

import math
from statistics import fmean
from typing import Any

from scipy.stats import binomtest, norm

from mentored.measure.intervals import Ratios

Answers = list[dict[str, Any]]

BASELINE = "lossless"  # it has the target's law, and shares its random numbers with the budgets
SPEED_BASELINE = "target alone"


def paired_interval(gained: int, lost: int, items: int) -> tuple[float, float]:
    """For a change in accuracy (Agresti and Min, 2005). It is not empty when no answer changes."""
    gains, losses, total = gained + 0.5, lost + 0.5, items + 2
    margin = norm.ppf(0.975) * math.sqrt(gains + losses - (gains - losses) ** 2 / total) / total
    centre = (gains - losses) / total
    return max(-1, centre - margin), min(1, centre + margin)


def print_accuracy(title: str, answers: dict[str, Answers], timed: dict[str, Answers]) -> None:
    header = ["", "right, %", f"against `{BASELINE}`", "gained, lost", "same text", "acceptance"]
    header += ["KL an answer", "tokens a round", "tokens/s", "over the target"]
    rows = [
        [
            name,
            *_accuracy(own, answers[BASELINE]),
            *_drafting(own),
            *_speed(timed[name], timed[SPEED_BASELINE]),
        ]
        for name, own in answers.items()
    ]
    length = fmean(answer["tokens"] for answer in answers[BASELINE])
    _print(f"{title}: {len(answers[BASELINE])} items, {length:.0f} tokens an answer", header, rows)


def print_equal_kl(title: str, tuned: dict[str, Any]) -> None:
    _print(
        f"{title}: acceptance at equal mean KL, from {tuned['tokens']} tokens",
        ["rule", *(f"KL {kl}" for kl in tuned["equal_kl"][0]["kl"])],
        [
            [row["family"], *("" if x is None else f"{x:.3f}" for x in row["overlap"])]
            for row in tuned["equal_kl"]
        ],
    )


def _accuracy(answers: Answers, baseline: Answers) -> list[str]:
    items = len(answers)
    right = binomtest(sum(answer["right"] for answer in answers), items)
    low, high = right.proportion_ci(method="wilson")
    cells = [f"{100 * right.statistic:.1f} ({100 * low:.0f} to {100 * high:.0f})"]
    if answers is baseline:
        return [*cells, "", "", ""]
    pairs = list(zip(answers, baseline, strict=True))
    changes = [ours["right"] - theirs["right"] for ours, theirs in pairs]
    gained, lost = changes.count(1), changes.count(-1)
    low, high = paired_interval(gained, lost, items)
    return [
        *cells,
        f"{100 * fmean(changes):+.1f} ({100 * low:+.1f} to {100 * high:+.1f})",
        f"{gained}, {lost}",
        f"{fmean(ours['text'] == theirs['text'] for ours, theirs in pairs):.0%}",
    ]


def _drafting(answers: Answers) -> list[str]:
    tokens, rounds, drafted, corrected = (
        sum(answer[name] for answer in answers)
        for name in ("tokens", "rounds", "drafted", "corrected")
    )
    drifts = [answer["kl"] * answer["tokens"] for answer in answers if answer["kl"] is not None]
    return [
        f"{drafted / (drafted + corrected):.3f}" if corrected else "",
        f"{fmean(drifts):.2f}" if drifts else "",
        f"{tokens / rounds:.2f}",
    ]


def _speed(timed: Answers, baseline: Answers) -> list[str]:
    """The geometric means over items of the speed, and of its ratio to the baseline's."""
    logs = [[math.log(a["tokens"] / a["seconds"]) for a in each] for each in (timed, baseline)]
    gain = Ratios()
    for ours, theirs in zip(*logs, strict=True):
        gain.add(ours - theirs)
    mean, interval = gain.estimate()
    ratio = f"{math.exp(mean or 0):.2f}×"
    if interval is not None:
        ratio += " ({:.2f} to {:.2f})".format(*map(math.exp, interval))
    return [f"{math.exp(fmean(logs[0])):.1f}", "" if timed is baseline else ratio]


def _print(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n")
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)
