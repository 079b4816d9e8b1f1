"""Write the recorded run's plot and tables into the manual."""

import argparse
import math
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path

from benchmarks.pages import filled, table
from benchmarks.speed import heats
from benchmarks.speed.contenders import (
    DEFAULT,
    EARLIER,
    FASTEST_TYPE,
    FORMATS,
    GGUF_TYPES,
    LIMITS,
    ROOT,
    YARDSTICK,
    flashes,
    peer_name,
    within,
)
from benchmarks.speed.plot import plot
from benchmarks.speed.results import Race, Results, per_prefilled, per_served

RESULTS = Path(__file__).with_name("results.jsonl")
_OURS = [*(within(limit).name for limit in LIMITS), DEFAULT]
_EXACT = within(0).name


def pages(results: Results) -> dict[Path, str]:
    by_page = {
        "README.md": [headline],
        "docs/performance.md": [machine, ours, peers, sources, formats, jobs, larger],
    }
    return {
        ROOT / page: filled(ROOT / page, {part.__name__: part(results) for part in parts})
        for page, parts in by_page.items()
    }


def machine(results: Results) -> str:
    text = "{processor}, {threads} threads; Python {python}, torch {torch}."
    return text.format(**results.machine)


def headline(results: Results) -> str:
    race = results.race("ours")
    base, rows = max(race.fastest_peers(), key=race.speed, default=_EXACT), []
    for name in dict.fromkeys((_EXACT, YARDSTICK, within(LIMITS[-1]).name, base)):
        ratio = "1" if name == base else race.ratio(name, base)
        rows.append([_shown(name), f"{race.speed(name):.1f}", ratio, _kl(results, name)])
    return table(("", "tokens a second", f"over {_shown(base)}", "measured drift"), rows)


def ours(results: Results) -> str:
    race, rows = results.race("ours"), []
    rivals = race.fastest_peers()
    bases = dict(zip(results.peers, rivals, strict=True)) or {_shown(_EXACT): _EXACT}
    for name in (*_OURS, *rivals):
        about = results.contenders("ours")[name]
        runs = [run for run in results.runs("ours", "answers") if run["name"] == name]
        tokens, rounds = (sum(run[key] for run in runs) for key in ("tokens", "rounds"))
        cells = [_shown(name), f"{about['dtype']}, `{about['rule']}`" if about["rule"] else ""]
        cells += [_kl(results, name, margin=True), f"{race.speed(name):.1f}"]
        cells += ["" if name in bases.values() else race.ratio(name, x) for x in bases.values()]
        rows.append([*cells, f"{tokens / rounds:.2f}", f"{about['peak_bytes'] / 1e9:.1f}"])
    header = "", "weights and rule", "mean KL", "tokens/s", *(f"over {base}" for base in bases)
    return table((*header, "tokens a round", "peak GB"), rows)


def peers(results: Results) -> str:
    rows = []
    for family, heat in results.peer_heats.items():
        for kind in GGUF_TYPES[family]:
            name = f"{family} {kind}"
            speeds = [f"{results.peer_speed(family, kind, x):.1f}" for x in (False, True)]
            alone = peer_name(family, kind, False, flashes(family, False))
            peak = results.contenders(heat)[alone]["peak_bytes"] / 1e9
            rows.append([name, _kl(results, name, margin=True), *speeds, f"{peak:.1f}"])
    header = "", "mean KL", "tokens/s", "with a draft", "peak GB"
    return f"### The peers' other modes\n\n{table(header, rows)}" if rows else ""


def sources(results: Results) -> str:
    race, chosen = results.race("sources"), results.contenders("sources")[YARDSTICK]
    steps = {
        "the stored weights, with no draft": "plain",
        f"the format, `{chosen['dtype']}`": "plain, rounded",
        "speculation, under `lossless`": "rounded",
        f"the rule, `{chosen['rule']}`": YARDSTICK,
    }
    names = list(steps.values())
    rows = [
        [step, f"{race.speed(name):.1f}", race.ratio(name, names[index - 1]) if index else ""]
        for index, (step, name) in enumerate(steps.items())
    ]
    return table(("step", "tokens/s", "over the step before"), rows)


def formats(results: Results) -> str:
    cells = [_kl(results, name, margin=True) for name in FORMATS]
    return table(("format", *(f"`{name}`" for name in FORMATS)), [["mean KL", *cells]])


def jobs(results: Results) -> str:
    names = [YARDSTICK, DEFAULT]
    rows = [_job(title, race, names) for title, race in _jobs(results)]
    return table(("", *map(_shown, names), *_peer_columns(results)), rows)


def larger(results: Results) -> str:
    if not (about := results.contenders("larger")):
        return ""
    race, prefill = results.race("larger"), results.race("larger", "prefill", per_prefilled)
    names = [next(iter(about)), *race.fastest_peers()]
    rows = [_job("generating, tokens/s", race, names[:1])]
    rows.append(_job(f"prefill of {heats.LARGER_PROMPT} tokens, tokens/s", prefill, names[:1]))
    rows.append(["peak GB", *(f"{about[name]['peak_bytes'] / 1e9:.1f}" for name in names), ""])
    header = "SmolLM3-3B", f"{_shown(names[0])}, with prompt lookup", *_peer_columns(results)
    rows = [row[: len(header)] for row in rows]
    return f"## A model with no smaller sibling\n\n{table(header, rows)}"


def over_earlier(results: Results) -> Iterator[str]:
    for title, race in (("one prompt, tokens/s", results.race("sources")), *_jobs(results)):
        for name in (name for name in _OURS if {name, EARLIER} <= race.costs.keys()):
            yield f"{title}: {name} is {race.ratio(name, EARLIER)} times as fast as {EARLIER}"


def _jobs(results: Results) -> Iterator[tuple[str, Race]]:
    for part, length in ("prefill", heats.LONG_PROMPT), ("long prefill", heats.LONG_CONTEXT):
        yield f"prefill of {length:,} tokens, tokens/s", results.race("long", part, per_prefilled)
    title = f"generating at a context of {heats.LONG_CONTEXT:,}, tokens/s"
    yield title, results.race("long", "long answers")
    for count in heats.CLIENTS:
        title = f"{count} client{'s' * (count > 1)}, tokens/s"
        yield title, results.race("clients", f"{count} clients", per_served)
    last = results.race("clients", f"{count} clients", itemgetter("first"))
    yield f"the last first token of {count} clients, seconds", last
    started = results.race("start", "start", itemgetter("wall"))
    yield "from the command to its first token, seconds", started


def _job(title: str, race: Race, names: list[str]) -> list[str]:
    figure = race.seconds if title.endswith("seconds") else race.speed
    rivals = race.fastest_peers()
    cells = [f"{figure(name):.1f}" if name in race.costs else "" for name in names + rivals]
    if rivals:
        cells.append(race.ratio(names[0], max(rivals, key=race.speed)))
    return [title, *cells]


def _peer_columns(results: Results) -> list[str]:
    columns = [f"{family} {FASTEST_TYPE}" for family in results.peers]
    return [*columns, "the first, over the faster peer"] if columns else []


def _shown(name: str) -> str:
    return f"`{name}`" if name.startswith("--") else name


def _kl(results: Results, name: str, margin: bool = False) -> str:
    mean, (low, high) = results.kl(name), results.drift(name)["interval"]
    if mean < 1e-6:
        return "under 0.000001"
    digits = 1 - math.floor(math.log10(mean))  # two that are significant
    return f"{mean:.{digits}f}" + f" ± {(high - low) / 2:.{digits}f}" * margin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=RESULTS)
    results = Results(parser.parse_args().results)
    for page, text in pages(results).items():
        page.write_text(text, "utf-8")
    plot(results, ROOT / "docs/img/speed.svg")
    print(*over_earlier(results), sep="\n")


if __name__ == "__main__":
    main()
