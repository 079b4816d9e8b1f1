"""Speeds and ratios, from the recorded runs."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from benchmarks.speed.contenders import FASTEST_TYPE, IK, LLAMA, flashes, peer_name
from benchmarks.speed.records import Record, read
from mentored.measure.intervals import paired_ratio_interval

PEER_HEATS = {LLAMA: "llama", IK: "ik"}

Cost = Callable[[Record], float]  # of one run, in seconds


def per_token(run: Record) -> float:
    return float(run["seconds"] / run["tokens"])


def per_prefilled(run: Record) -> float:
    return float(run["wall"] / run["prefilled"])


def per_served(run: Record) -> float:
    return float(run["wall"] / run["tokens"])


class Race:
    """One part of one heat."""

    def __init__(self, runs: list[Record], cost: Cost) -> None:
        self.costs: dict[str, dict[int, float]] = defaultdict(dict)
        for run in runs:
            self.costs[run["name"]][run["turn"]] = cost(run)

    def seconds(self, name: str) -> float:
        return fmean(self.costs[name].values())

    def speed(self, name: str) -> float:
        return 1 / self.seconds(name)

    def fastest_peers(self) -> list[str]:
        """Each peer, in whichever of its modes was fastest here."""
        modes = ([name for name in self.costs if name.startswith(peer)] for peer in PEER_HEATS)
        return [max(names, key=self.speed) for names in modes if names]

    def ratio(self, name: str, other: str) -> str:
        """How many times as fast the first is, with its 95% interval."""
        turns = sorted(self.costs[name].keys() & self.costs[other].keys())
        above, below = ([self.costs[each][turn] for turn in turns] for each in (other, name))
        interval = paired_ratio_interval(above, below)
        margin = " ({:.2f}–{:.2f})".format(*interval) if interval else ""
        return f"{sum(above) / sum(below):.2f}{margin}"


class Results:
    def __init__(self, path: Path) -> None:
        (self.machine,) = read(path, "machine")
        self._drifts = {record["name"]: record for record in read(path, "drift")}
        self._runs, self._contenders = read(path, "run"), read(path, "contender")
        families = {each["family"] for each in self._contenders}
        self.peers = [family for family in PEER_HEATS if family in families]
        heats = {run["heat"] for run in self._runs}
        self.peer_heats = {family: heat for family, heat in PEER_HEATS.items() if heat in heats}

    def runs(self, heat: str, part: str) -> list[Record]:
        return [run for run in self._runs if (run["heat"], run["part"]) == (heat, part)]

    def race(self, heat: str, part: str = "answers", cost: Cost = per_token) -> Race:
        runs = self.runs(heat, part)
        return Race([run for run in runs if run["tokens"]] if cost is per_token else runs, cost)

    def contenders(self, heat: str) -> dict[str, Record]:
        return {each["name"]: each for each in self._contenders if each["heat"] == heat}

    def peer_speed(self, family: str, kind: str, drafts: bool) -> float:
        """As in the first heat, by the one type that ran in both."""
        flash = flashes(family, drafts)
        name, shared = (peer_name(family, each, drafts, flash) for each in (kind, FASTEST_TYPE))
        own = self.race(PEER_HEATS[family], "drafted answers" if drafts else "answers")
        return own.speed(name) / own.speed(shared) * self.race("ours").speed(shared)

    def drift(self, name: str) -> Record:
        return self._drifts[name.partition(", ")[0]]  # a peer's draft adds none

    def kl(self, name: str) -> float:
        return float(self.drift(name)["mean"])
