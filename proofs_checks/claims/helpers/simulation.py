"""The paper's two simulations, redrawn from the exact curve: its Tables 2 to 6."""

from collections.abc import Callable
from fractions import Fraction
from math import sqrt
from random import Random
from typing import Any

from mentored.proofs_checks.claims.helpers.definitions import normalised_pair
from mentored.proofs_checks.strategies import Pair
from mentored.reference import Breakpoint, Curve
from mentored.report.plots import COLORS, Figure, chart

NAMES = (
    *("kl", "reverse_kl", "hellinger", "chi2", "reverse_chi2"),
    *("tv2", "amari(3/2)", "amari(-3/2)"),
)

Reading = tuple[str, Callable[[Breakpoint], Any]]

A: Reading = ("a", lambda at: at.a)
B: Reading = ("b", lambda at: at.b)
ACCEPTANCE: Reading = ("acceptance P", lambda at: at.acceptance)
K: Reading = ("k", lambda at: sqrt((1 + at.a) / (1 - at.b)))

_SHOWN = Fraction(99, 100)  # past this acceptance a and k grow too fast to show the rest


def beta_pair(size: int = 1000) -> Pair:
    """Beta(2, 5) against Beta(5, 2), at the middles of `size` equal cells."""
    draft = [x * (2 * size - x) ** 4 for x in range(1, 2 * size, 2)]
    return normalised_pair(draft, draft[::-1])


def _uniform_curve() -> Curve:
    """100 tokens with uniform random weights. The paper gives no seed."""
    random = Random(0)
    weights = [1 + int(random.random() * 10**6) for _ in range(200)]
    return Curve(*normalised_pair(weights[:100], weights[100:]))


def relation(x: Reading, y: Reading) -> Figure:
    points = [at for at in _uniform_curve().breakpoints if at.acceptance < _SHOWN]
    figure, axes = chart(x[0], y[0])
    axes.plot([float(x[1](at)) for at in points], [float(y[1](at)) for at in points], marker=".")
    return figure


def costs(x: Reading) -> Figure:
    curve = _uniform_curve()
    points = [at for at in curve.breakpoints if at.acceptance < _SHOWN]
    figure, axes = chart(x[0], "divergence D")
    for name in NAMES:
        spent = [float(curve.divergence(name, at.acceptance)) for at in points]
        axes.plot([float(x[1](at)) for at in points], spent, label=name, linewidth=1.3)
    axes.set_ylim(0, 1.5)
    figure.legend(fontsize=7.5, loc="outside upper center", ncols=4, frameon=False, columnspacing=1)
    return figure


def band(name: str) -> Figure:
    curve = _uniform_curve()
    lossless = curve.breakpoints[0].acceptance
    steps = [lossless * (1 + Fraction(step, 160)) for step in range(41)]
    x = [float(step) for step in steps]
    low, high = zip(*(map(float, curve.band(name, step)) for step in steps), strict=True)
    figure, axes = chart("acceptance P", "divergence D", name, size=(4.0, 2.7))
    axes.fill_between(x, low, high, color=COLORS[2], alpha=0.25, linewidth=0)
    axes.plot(x, [float(curve.divergence(name, step)) for step in steps], color="black")
    axes.plot(x[0], 0, "o", color=COLORS[1])
    return figure


def beta_clamp(curve: Curve, b: Fraction) -> Figure:
    solution = curve.at_b(b)
    p, q, pi = (
        [1000 * float(x) for x in law[::4]]
        for law in (curve.draft, curve.target, solution.distribution)
    )
    x = range(0, len(curve.draft), 4)
    title = f"b = {float(b):g}, P = {float(solution.acceptance):.3f}"
    figure, axes = chart("token", "probability × 1000", title, size=(4.0, 2.5))
    axes.fill_between(x, list(map(min, p, pi)), color=COLORS[3], alpha=0.35, linewidth=0)
    axes.plot(x, pi, color=COLORS[3], linewidth=3, label="π")
    axes.plot(x, p, color=COLORS[1], linewidth=1, label="draft")
    axes.plot(x, q, color=COLORS[0], linewidth=1, label="target")
    axes.set_ylim(0, 3.1)
    axes.legend(fontsize=8, ncols=3, loc="upper center", frameon=False, borderaxespad=0)
    return figure
