"""Plots in the reports' style. Nothing here touches pyplot or leaves a global setting changed."""

import hashlib
import io
import re

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

__all__ = ["COLORS", "GREY", "Axes", "Figure", "chart", "image", "inline_svg", "literal"]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999933")
GREY = "#6b7280"


def chart(
    x_label: str = "", y_label: str = "", title: str = "", size: tuple[float, float] = (4.4, 3.3)
) -> tuple[Figure, Axes]:
    """One panel. Several panels are several charts, so that a narrow page can stack them."""
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.add_subplot()
    axes.set_prop_cycle(color=COLORS)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, loc="left", fontsize=10.5)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.grid(color="#e5e7eb", linewidth=0.6)
    axes.set_axisbelow(True)
    return figure, axes


def literal(text: str) -> str:
    """A user's text as a label: matplotlib would read what lies between two $ as a formula."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text).replace("$", r"\$")


def image(figure: Figure, kind: str = "svg") -> bytes:
    """The figure as an "svg" or "png" file, the same bytes on every run."""
    buffer = io.BytesIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type") if kind == "svg" else ())
    with matplotlib.rc_context({"svg.hashsalt": "mentored", "svg.fonttype": "path"}):
        figure.savefig(buffer, format=kind, metadata=metadata, dpi=150)
    return buffer.getvalue()


def inline_svg(figure: Figure) -> str:
    """The figure as an element whose ids clash with no other figure's on the page."""
    data = image(figure)
    text = data.decode()
    text = re.sub(r"<!--.*?-->|<style.*?</style>", "", text[text.index("<svg") :], flags=re.S)
    prefix = f"f{hashlib.sha256(data).hexdigest()[:6]}-"
    text = re.sub(r'( id="|href="#|url\(#)', rf"\g<1>{prefix}", text)
    return re.sub(r"\s+", " ", text)
