"""Make a failing probe as small as it can be while it fails in the same way."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations

from mentored.proofs_checks.audit.breach import Breach
from mentored.proofs_checks.audit.probes import Case, Law, Probe
from mentored.proofs_checks.audit.trials import Mismatch

Fault = Breach | Mismatch

_BUDGET = 4  # shrinking may take this many times the rows of the probe


def shrunk(
    probe: Probe, fault: Fault, attempt: Callable[[Probe], Fault | None], level: float
) -> tuple[Probe, Fault]:
    """Every step is tried on fresh rows, so the result is a failure that was really seen."""
    budget = _BUDGET * probe.rows
    while fault.kind not in ("hangs", "crashes"):
        rows = min(probe.batch, probe.rows)
        if isinstance(fault, Mismatch):
            rows = max(fault.rows_to_repeat(probe.dtype, level), 32)
        for smaller in _smaller(probe, fault):
            smaller = replace(smaller, rows=min(rows * len(smaller.cases), budget))
            if smaller.rows < min(rows, probe.rows):
                return probe, fault
            budget -= smaller.rows if isinstance(fault, Mismatch) else 0
            again = attempt(smaller)
            if again is not None and again.kind == fault.kind:
                probe, fault = smaller, again
                break
            if again is not None and again.kind in ("hangs", "crashes"):
                return probe, fault
        else:
            break
    return probe, fault


def _smaller(probe: Probe, fault: Fault) -> Iterator[Probe]:
    def each(change: Callable[..., Case], *arguments: int) -> Probe:
        return replace(probe, cases=tuple(change(case, *arguments) for case in probe.cases))

    if len(probe.cases) > 1:
        first = fault.case if isinstance(fault, Mismatch) else 0
        others = [*probe.cases[:first], *probe.cases[first + 1 :]]
        yield from (replace(probe, cases=(case,)) for case in (probe.cases[first], *others))
        if len(others) > 1:
            yield replace(probe, cases=(probe.cases[first], others[0]))
    if probe.widths:
        yield replace(probe, widths=None)
    if probe.dtype != "float32":
        yield replace(probe, dtype="float32")
    if probe.length > 1:
        yield each(_positions, 0, probe.length - 1)
        yield each(_positions, 1, probe.length)
    is_fixed = probe.widths or probe.sampling.truncates or probe.cases[0].forced is not None
    if probe.size > 2 and not is_fixed:
        yield from (each(_merged, *tokens) for tokens in combinations(range(probe.size), 2))
    if probe.batch > 2 and isinstance(fault, Breach):
        yield replace(probe, batch=2)


def _positions(case: Case, start: int, end: int) -> Case:
    return Case(case.draft[start:end], case.target[start : end + 1])


def _merged(case: Case, kept: int, dropped: int) -> Case:
    def merge(law: Law) -> Law:
        masses = list(law)
        masses[kept] += masses.pop(dropped)
        return tuple(masses)

    return Case(tuple(map(merge, case.draft)), tuple(map(merge, case.target)))
