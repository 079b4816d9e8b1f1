"""Tokens a second against drift."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed.contenders import DEFAULT, GGUF_TYPES, IK, LIMITS, LLAMA, within
from benchmarks.speed.results import Results

_FLOOR = 1e-4  # where a smaller KL is drawn
_OURS, _COLOURS = "#0072b2", {LLAMA: "#d55e00", IK: "#009e73"}


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(8.5, 4.8), layout="constrained")
    axes = figure.subplots()

    def point(name: str) -> tuple[float, float]:
        return max(results.kl(name), _FLOOR), results.race("ours").speed(name)

    def label(text: str, at: tuple[float, float], colour: str, above: bool, size: int) -> None:
        place = {"xytext": (0, 7 if above else -13), "textcoords": "offset points", "ha": "center"}
        axes.annotate(text, at, color=colour, fontsize=size, **place)

    curve = {limit: point(within(limit).name) for limit in LIMITS}
    style = {"color": _OURS, "linewidth": 2.5, "label": "mentored --max-kl"}
    axes.plot(*zip(*curve.values(), strict=True), "o-", **style)
    for limit, at in curve.items():
        label(f"{limit:g}", at, _OURS, True, 10)
    axes.plot(*(default := point(DEFAULT)), "s", color=_OURS, label="mentored, no flag")
    label("default", default, _OURS, True, 9)
    for family in results.peer_heats:
        colour, kinds = _COLOURS[family], GGUF_TYPES[family]
        drifts = [results.kl(f"{family} {kind}") for kind in kinds]
        alone, drafted = ([results.peer_speed(family, k, x) for k in kinds] for x in (False, True))
        axes.plot(drifts, alone, "o", color=colour, label=family)
        axes.plot(drifts, drafted, "x", color=colour, label="with a draft")
        for kind, drift, speed in zip(kinds, drifts, alone, strict=True):
            if family == LLAMA or kind not in GGUF_TYPES[LLAMA]:  # a type drifts alike in both
                label(kind, (drift, speed), colour, family == IK, 7)
    top = 1.12 * max(speed for _, speed in curve.values())
    axes.set(xscale="log", xlim=(_FLOOR / 1.4, 0.13), ylim=(0, top), ylabel="tokens a second")
    axes.set_xticks([_FLOOR, 1e-3, 1e-2, 1e-1], ["none", "0.001", "0.01", "0.1"])
    axes.set_xlabel("measured drift: mean KL from the stored weights, in nats a token")
    axes.set_title("SmolLM2-1.7B on two CPU cores: higher is faster, further left is closer")
    axes.legend(loc="lower center", ncols=3, frameon=False, fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
