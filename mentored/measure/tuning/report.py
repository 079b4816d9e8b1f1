"""The HTML report of `mentored tune`."""

import math
from typing import Any

from matplotlib.ticker import PercentFormatter

from mentored.gpu_impl.engine import Engine, MethodConfig, Origin, Pair, StopChecker
from mentored.measure.tuning import words
from mentored.measure.tuning.summary import EQUAL_KLS, MAIN_FAMILIES, Row, curves, family
from mentored.measure.tuning.survey import Survey
from mentored.report.page import Table, render
from mentored.report.plots import GREY, Figure, chart

_PLOTTED = ("odds", "kl", "ensemble", "lenience", "diversed")


def page(summary: dict[str, Any], survey: Survey, pair: Pair) -> str:
    assert pair.draft is not None
    assert survey.typical is not None
    rows, prompt = summary["rows"], survey.typical.row.prompt
    shown = next(row for row in rows if row["rule"] == summary["recommended"]["rule"])
    main = [row for row in rows if family(row["rule"]) in MAIN_FAMILIES or row is shown]
    equal = [
        [row["family"], *("" if x is None else f"{x:.3f}" for x in row["overlap"])]
        for row in summary["equal_kl"]
    ]
    return render(
        __package__,
        "report.html",
        title="What a drift budget costs on your text",
        models=(pair.target.name, pair.draft.name),
        words={
            say.__name__: say(summary) for say in (words.basis, words.recommendation, words.verdict)
        },
        main=Table(words.HEADER, words.cells(summary, main)),
        others=Table(words.HEADER, words.cells(summary, (row for row in rows if row not in main))),
        drift_plot=_acceptance_against_drift(summary),
        cost_plot=_loss_against_speed(summary),
        equal=Table(["rule", *(f"KL {kl}" for kl in EQUAL_KLS)], equal),
        edges=_edges(summary["boosting"]),
        shown=shown,
        prompt=prompt if isinstance(prompt, str) else prompt and prompt[-1]["content"],
        pieces=_sample(survey, pair, prompt, shown),
    )


def _sample(survey: Survey, pair: Pair, prompt: object, row: Row) -> list[tuple[str, Origin]]:
    """A real generation, as each token's text and origin."""
    engine = Engine(pair, MethodConfig.parse("speculative", row["rule"], row["draft_length"]))
    (result,) = engine.complete([engine.prepare(prompt, engine.settings(survey.given))])
    ending, pieces, shown = StopChecker(len(result.tokens), frozenset(), (), pair.tokenizer), [], 0
    for token in result.tokens:
        ending.push(token.id)
        pieces.append((ending.text[shown:], token.origin))
        shown = len(ending.text)
    return pieces


def _acceptance_against_drift(summary: dict[str, Any]) -> Figure:
    figure, axes = chart("mean KL from the target, nats a token", "acceptance", size=(5.2, 4.2))
    rivals = {row["family"] for row in summary["rivals"]}
    for name, curve in curves(summary["rows"], summary["rivals"]).items():
        if name in _PLOTTED or name in rivals:
            ours = name in ("odds", "kl")
            label = f"mentored, {name}" if ours else name
            points = sorted(curve, key=lambda point: point[1])  # a rival's KL can turn back
            axes.plot(*zip(*points, strict=True), "o-" if ours else ".--", ms=4, label=label)
    axes.set_xscale("function", functions=(lambda x: abs(x) ** 0.5, lambda x: x**2))
    most = axes.dataLim.x1 if math.isfinite(axes.dataLim.x1) and axes.dataLim.x1 > 0 else 1
    ticks = [x for x in (0, 0.01, 0.05, 0.1, 0.2, 0.4, 0.7, 1, 2, 4, 8) if not 0 < x < most / 150]
    axes.set_xticks(ticks, [f"{x:g}" for x in ticks])
    axes.set_xlim(0, 1.05 * most)
    figure.legend(loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    return figure


def _loss_against_speed(summary: dict[str, Any]) -> Figure:
    figure, axes = chart("predicted speed-up", "change in log-loss", size=(5.2, 4.2))
    for name in ("odds", "kl"):
        rows = [
            row
            for row in summary["rows"]
            if family(row["rule"]) in ("lossless", name) and row["nll_change"] is not None
        ]
        speeds, changes = ([row[key] for row in rows] for key in ("speedup", "nll_change"))
        margins = [(row["nll_change_interval"] or [row["nll_change"]])[-1] for row in rows]
        errors = [top - change for top, change in zip(margins, changes, strict=True)]
        axes.errorbar(speeds, changes, errors, fmt="o-", ms=4, elinewidth=0.8, label=name)
    axes.axhline(summary["limit"], color=GREY, linestyle=":", label="your limit")
    best = summary["recommended"]
    star = best["speedup"], best["nll_change"] or 0
    axes.plot(*star, "k*", ms=12, zorder=5, label="recommended")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside lower center", ncols=3, fontsize=8, frameon=False)
    return figure


def _edges(boosting: dict[str, Any] | None) -> Table | None:
    if boosting is None:
        return None
    rows = [
        [
            row["rule"],
            f"{row['edge']:+.3f}",
            f"{row['edge_needed']:.3f}",
            f"{row['loss_ratio']:.3f}",
        ]
        for row in boosting["rules"]
    ]
    return Table(
        ["rule", "edge γ", "γ that ensures a win", "odds against, over the target's"], rows
    )
