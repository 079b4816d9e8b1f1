"""The picture of `solve --plot`: the three laws and the band; the curve and its breakpoints."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mentored.files.atomic import check_writable, write_bytes
from mentored.files.paths import as_path, same_file
from mentored.report.plots import COLORS, GREY, Axes, Figure, chart, image, literal
from mentored.solvers import Curve
from mentored.spec.errors import MentoredError

_MOST_BARS = 20
_MOST_BREAKPOINTS = 100


def check_destination(path: str, source: str | None) -> None:
    if check_writable(path).suffix.lower() not in (".svg", ".png", ".pdf"):
        raise MentoredError(f"the name of a plot must end in .svg, .png or .pdf, unlike {path}")
    if source is not None and same_file(path, source):
        raise MentoredError(f"{path} is the input file")


def write_plot(path: str, solution: Any, rule: str, tokens: Sequence[str] | None) -> None:
    figure = solution_figure(solution, rule, tokens)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        write_bytes(path, image(figure, as_path(path).suffix.lower()[1:]))


def solution_figure(solution: Any, rule: str, tokens: Sequence[str] | None) -> Figure:
    draft, target, pi = (
        np.array(law, dtype=float)
        for law in (solution.draft, solution.target, solution.distribution)
    )
    figure, left = chart("token", "probability", literal(rule), size=(9.5, 3.6))
    grid = figure.add_gridspec(1, 2, width_ratios=(3, 2))
    left.set_subplotspec(grid[0])
    right = figure.add_subplot(grid[1])
    right.spines[["top", "right"]].set_visible(False)
    right.tick_params(labelsize=9)
    _laws(left, {"draft": draft, "emitted": pi, "target": target}, tokens)
    _band(left, solution)
    left.legend(frameon=False, ncols=4, loc="lower right", bbox_to_anchor=(1, 0.98), fontsize=9)
    _frontier(right, Curve(draft, target), solution, rule)
    return figure


def _laws(axes: Axes, laws: dict[str, Any], tokens: Sequence[str] | None) -> None:
    places = np.arange(len(laws["draft"]))
    for shift, (name, law), color in zip(
        (-1, 0, 1), laws.items(), (COLORS[1], COLORS[0], GREY), strict=True
    ):
        if len(places) <= _MOST_BARS:
            axes.bar(places + 0.27 * shift, law, 0.27, label=name, color=color)
        else:
            axes.plot(places, law, label=name, color=color, linewidth=1 if shift else 2.2)
    if len(places) <= _MOST_BARS:
        labels = [literal(str(token)[:12]) for token in tokens or places]
        crowded = len(labels) * max(map(len, labels)) > 50
        axes.set_xticks(places, labels, rotation=90 * crowded)


def _band(axes: Axes, solution: Any) -> None:
    """From (1 − b)q to (1 + a)q, cut off where the laws end. An exact a may not fit a float."""
    ceiling = axes.get_ylim()[1]
    low, high = (
        np.array([min(factor * q, 1) for q in solution.target], dtype=float)
        for factor in (1 - solution.b, 1 + solution.a)
    )
    style: dict[str, Any] = {"color": COLORS[2], "alpha": 0.3, "label": "band", "zorder": 0.9}
    if len(low) <= _MOST_BARS:
        axes.bar(np.arange(len(low)), high - low, 0.9, bottom=low, edgecolor=COLORS[2], **style)
    else:
        axes.fill_between(np.arange(len(low)), low, high, linewidth=0, **style)
    axes.set_ylim(0, max(ceiling, min(1.05 * high.max(), 1.5 * ceiling)))


def _frontier(axes: Axes, curve: Curve, solution: Any, rule: str) -> None:
    ends = curve.at_odds(1).acceptance, curve.at_b(1).acceptance
    acceptances = np.linspace(*ends, 200)
    costs = [curve.divergence("kl", float(acceptance)) for acceptance in acceptances]
    axes.plot(costs, acceptances, color=GREY, label="the most for each KL")
    step = math.ceil(len(curve.breakpoints) / _MOST_BREAKPOINTS)
    bends = [at.acceptance for at in curve.breakpoints[::step]]
    label = "breakpoints" if step == 1 else f"one breakpoint in {step:,}"
    spent = [curve.divergence("kl", acceptance) for acceptance in bends]
    axes.plot(spent, bends, "s", color="black", markersize=3.5, label=label)
    point = float(solution.divergence("kl")), float(solution.acceptance)
    axes.plot(*point, "o", color=COLORS[0], label=literal(rule))
    axes.set(xlabel="KL from the target (nats)", ylabel="acceptance")
    axes.legend(frameon=False, loc="lower right", fontsize=9)
