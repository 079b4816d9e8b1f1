"""The picture of `solve --plot`: the three distributions, and what drift buys."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from mentored.files.atomic import check_writable, write_bytes
from mentored.files.paths import as_path, same_file
from mentored.report.plots import COLORS, GREY, Axes, chart, image, literal
from mentored.solvers import Curve
from mentored.spec.errors import MentoredError

_MOST_BARS = 20


def check_destination(path: str, source: str | None) -> None:
    if check_writable(path).suffix.lower() not in (".svg", ".png", ".pdf"):
        raise MentoredError(f"the name of a plot must end in .svg, .png or .pdf, unlike {path}")
    if source is not None and same_file(path, source):
        raise MentoredError(f"{path} is the input file")


def write_plot(path: str, solution: Any, rule: str, tokens: Sequence[str] | None) -> None:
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
    _frontier(right, Curve(draft, target), solution, rule)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        write_bytes(path, image(figure, as_path(path).suffix.lower()[1:]))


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
    axes.legend(frameon=False, ncols=3, loc="lower right", bbox_to_anchor=(1, 0.98), fontsize=9)


def _frontier(axes: Axes, curve: Curve, solution: Any, rule: str) -> None:
    ends = curve.at_odds(1).acceptance, curve.at_b(1).acceptance
    acceptances = np.linspace(*ends, 200)
    costs = [curve.divergence("kl", float(acceptance)) for acceptance in acceptances]
    axes.plot(costs, acceptances, color=GREY, label="the most for each KL")
    point = float(solution.divergence("kl")), float(solution.acceptance)
    axes.plot(*point, "o", color=COLORS[0], label=literal(rule))
    axes.set(xlabel="KL from the target (nats)", ylabel="acceptance")
    axes.legend(frameon=False, loc="lower right", fontsize=9)
