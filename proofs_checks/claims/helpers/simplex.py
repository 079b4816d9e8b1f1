"""Pictures in the triangle of distributions on three tokens: the paper's Figures 1 and 4."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from matplotlib.tri import Triangulation
from scipy.spatial import ConvexHull

from mentored.proofs_checks.claims.helpers.definitions import excess, generator, in_box, law
from mentored.proofs_checks.claims.helpers.grid import simplex
from mentored.proofs_checks.strategies import Pair
from mentored.reference import Curve
from mentored.report.plots import COLORS, GREY, Axes, Figure, chart

_CORNERS = np.array([[0, 0], [1, 0], [0.5, 3**0.5 / 2]])
_DRAFT, _TARGET = COLORS[1], COLORS[0]

PAIR = Pair(law("0.14 0.56 0.30"), law("0.66 0.14 0.20"))


def optimal_set(share: Fraction) -> Figure:
    """The two TV balls, and the segment where they touch."""
    p, q = PAIR
    budget = share * excess(p, q)
    solution = Curve(p, q).at_budget("tv", budget)
    figure, axes = _triangle(f"D = {float(budget):.2f}, P = {float(solution.acceptance):.2f}")
    box = [pi for pi in simplex(3, 50) if in_box(pi, p, q)]
    axes.fill(*_placed(_outline(box)), color=GREY, alpha=0.25, linewidth=0)
    _ball(axes, q, budget, _TARGET)
    _ball(axes, p, 1 - solution.acceptance, _DRAFT)
    optimal = [pi for pi in simplex(3, 100) if excess(pi, q) == budget and in_box(pi, p, q)]
    axes.plot(*_placed([min(optimal), max(optimal)]), color="black", linewidth=4)
    return figure


def shared_optimum(name: str) -> Figure:
    """The path of clamps, and one divergence's ball touching the TV ball on it."""
    p, q = PAIR
    curve = Curve(p, q)
    solution = curve.at_acceptance(Fraction(31, 40))
    figure, axes = _triangle(f"{name}: a = {float(solution.a):.2f}, b = {float(solution.b):.2f}")
    f = generator(name)
    _contour(axes, lambda pi: f.divergence(pi, q), solution.divergence(name))
    _ball(axes, p, 1 - solution.acceptance, _DRAFT)
    path = [curve.at_acceptance(point.acceptance).distribution for point in curve.breakpoints]
    axes.plot(*_placed(path), color="black", linewidth=2, marker="s", markevery=[1], markersize=5)
    _mark(axes, solution.distribution, "π", "black")
    return figure


def _triangle(title: str) -> tuple[Figure, Axes]:
    figure, axes = chart(title=title, size=(3.9, 3.5))
    axes.fill(*_CORNERS.T, fill=False, edgecolor=GREY)
    axes.set(aspect="equal", xlim=(-0.02, 1.02), ylim=(-0.02, 0.89))
    axes.set_axis_off()
    _mark(axes, PAIR.draft, "p", _DRAFT)
    _mark(axes, PAIR.target, "q", _TARGET)
    return figure, axes


def _placed(laws: Sequence[Sequence[Any]]) -> Any:
    return (np.array(laws, dtype=float) @ _CORNERS).T


def _outline(laws: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    return [laws[int(index)] for index in ConvexHull(_placed(laws).T).vertices]


def _mark(axes: Axes, pi: Sequence[Fraction], name: str, color: str) -> None:
    (x,), (y,) = _placed([pi])
    axes.plot(x, y, "o", color=color, zorder=5)
    axes.annotate(name, (x, y), xytext=(-4, 7), textcoords="offset points", color=color, size=12)


def _ball(axes: Axes, centre: Sequence[Fraction], radius: Fraction, color: str) -> None:
    moves = [(1, -1, 0), (1, 0, -1), (0, 1, -1), (-1, 1, 0), (-1, 0, 1), (0, -1, 1)]
    corners = np.array(centre, dtype=float) + float(radius) * np.array(moves)
    (patch,) = axes.fill(*_placed(corners.tolist()), facecolor=(color, 0.15), edgecolor=color)
    patch.set_clip_path(axes.patches[0])


def _contour(axes: Axes, function: Callable[[Sequence[Fraction]], Any], level: Any) -> None:
    edge = Fraction(1, 1000)  # some divergences are infinite on the triangle's sides
    laws = [[edge + (1 - 3 * edge) * x for x in pi] for pi in simplex(3, 48)]
    mesh, values = Triangulation(*_placed(laws)), [float(function(pi)) for pi in laws]
    axes.tricontourf(mesh, values, levels=[-1, float(level)], colors=[_TARGET], alpha=0.15)
    axes.tricontour(mesh, values, levels=[float(level)], colors=[_TARGET], linewidths=1)
