"""Turn a shrunk fault into words, a table and a script that reproduces it."""

import math
from collections.abc import Sequence

from mentored.proofs_checks.audit.events import outcomes
from mentored.proofs_checks.audit.probes import Law, Probe
from mentored.proofs_checks.audit.results import Finding
from mentored.proofs_checks.audit.settings import FALSE_ALARM_RATE, Settings
from mentored.proofs_checks.audit.shrinking import Fault
from mentored.proofs_checks.audit.statistics import passing_hits
from mentored.proofs_checks.audit.trials import Mismatch


def finding(probe: Probe, fault: Fault, seen_in: Sequence[str], settings: Settings) -> Finding:
    case = {
        "draft": [_spelled(case.draft) for case in probe.cases],
        "target": [_spelled(case.target) for case in probe.cases],
        "forced_draft": probe.cases[0].forced,
        "widths": probe.widths and list(probe.widths),
        "dtype": probe.dtype,
        "batch_size": probe.batch,
        **probe.sampling.changed,
    }
    snippet = _snippet(probe, fault, settings)
    if not isinstance(fault, Mismatch):
        return Finding(fault.kind, fault.message, tuple(seen_in), case, snippet)
    where = f" of case {fault.case}" if len(probe.cases) > 1 else ""
    expected = f"it should in {100 * fault.expected:.4g}%"
    message = (
        f"`{fault.event.code}` held in {100 * fault.observed:.4g}% of {fault.tally.rows:,} rows"
        f"{where}, but {expected if fault.kind == 'law' else 'the target rules that token out'}"
    )
    table = tuple(
        (event.code, float(chance), float(hits / fault.tally.rows))
        for event, chance, hits in zip(
            outcomes(probe.size, probe.length).events, fault.chances, fault.tally.hits, strict=True
        )
        if event == fault.event
        or (event.most is None and all(place == event.least for place, _ in event.tokens))
    )
    return Finding(
        fault.kind, message, tuple(seen_in), case, snippet, fault.expected, fault.observed, table
    )


def _spelled(laws: Sequence[Law]) -> list[list[str]]:
    return [[str(mass) for mass in law] for law in laws]


def _snippet(probe: Probe, fault: Fault, settings: Settings) -> str:
    options = "" if settings.adapter == "plain" else f", adapter={settings.adapter!r}"
    options += f", rule={str(settings.rule)!r}" if settings.rule else ""
    subject = repr(settings.name) if settings.name else "your_function"
    device = "" if settings.device == "cpu" else f", device={settings.device!r}"
    lines = [
        "import torch",
        "from mentored.proofs_checks.audit import adapt",
        "",
        f"verifier = adapt({subject}{options})",
        f"torch.manual_seed({settings.seed})",
    ]
    for name in ("draft", "target"):
        laws = str([_spelled(getattr(case, name)) for case in probe.cases]).replace("'", "")
        lines.append(f"{name} = torch.tensor({laws}, dtype=torch.float32{device})")
    if probe.widths:
        lines += [
            f"widths = torch.tensor({list(probe.widths)}{device})",
            "draft, target = ((x / widths).repeat_interleave(widths, -1) for x in (draft, target))",
            f"group = torch.arange({probe.size}).repeat_interleave(widths.cpu()).tolist()",
        ]
    if probe.dtype != "float32":
        lines.append(
            f"draft, target = draft.to(torch.{probe.dtype}), target.to(torch.{probe.dtype})"
        )
    return "\n".join([*lines, *_loop(probe, fault), ""])


def _loop(probe: Probe, fault: Fault) -> list[str]:
    kinds, forced = len(probe.cases), probe.cases[0].forced
    rows = 2 * probe.rows
    if isinstance(fault, Mismatch):
        rows = kinds * max(fault.rows_to_repeat(probe.dtype, FALSE_ALARM_RATE), 32)
    calls = math.ceil(rows / probe.batch)
    tokens = f"torch.multinomial(p.flatten(0, 1).float(), 1).view(-1, {probe.length})"
    if forced is not None:
        tokens = f"torch.full((len(p), 1), {forced}, device=p.device)"
    cases = f"torch.zeros({calls * probe.batch}, dtype=torch.long)"
    if kinds > 1:
        cases = f"torch.randperm({calls * probe.batch}) % {kinds}"
    settings = "".join(f", {name}={value}" for name, value in probe.sampling.changed.items())
    lines = [
        f"cases = {cases}",
        f"for batch in cases.split({probe.batch}):",
        "    p, q = draft[batch], target[batch]",
        f"    tokens = {tokens}",
        f"    counts, following = verifier(tokens, p, q{settings})",
    ]
    if not isinstance(fault, Mismatch):
        return lines
    total = len(range(fault.case, calls * probe.batch, kinds))
    fewest, most = passing_hits(total, fault.expected, probe.dtype, FALSE_ALARM_RATE)
    if fault.kind == "ruled-out":
        most = 0
    its_case = f"int(batch[row]) == {fault.case} and " if kinds > 1 else ""
    emitted = "[*tokens[row, :accepted].tolist(), int(following[row])]"
    trial = [
        "hits = 0",
        *lines,
        "    for row, accepted in enumerate(counts.tolist()):",
        f"        emitted = {f'[group[t] for t in {emitted}]' if probe.widths else emitted}",
        f"        hits += {its_case}{fault.event.code}",
        f'assert {fewest} <= hits <= {most}, f"observed {{hits / {total}:.4g}},'
        f' expected {fault.expected:.4g}"',
    ]
    # Rows that share their randomness can land in the range by luck.
    return ["for _ in range(3):", *(f"    {line}" for line in trial)]
