"""An audit's report as tables, for the terminal and for one HTML page."""

from mentored.proofs_checks.audit.engines.results import EngineReport
from mentored.proofs_checks.audit.results import Finding, Report
from mentored.report.page import Table, render


def probe_table(report: Report) -> Table:
    rows = [
        (p.name, p.status, f"{p.rows:,}", _cell(p.acceptance_bias, ".2%"), _cell(p.any_bias, ".1%"))
        for p in report.probes
    ]
    return Table(("probe", "result", "rows", "bias visible in acceptance", "in any event"), rows, 2)


def drift_table(report: Report) -> Table:
    rows = [
        (
            drift.name,
            "infinite" if drift.kl is None else f"{drift.kl:.4f}",
            f"{drift.tv:.3f}",
            f"{drift.lossless_acceptance:.3f}",
            f"{drift.acceptance:.3f} ± {drift.margin:.3f}",
            _cell(drift.clamp_acceptance, ".3f"),
        )
        for drift in report.drift
    ]
    return Table(("pair", "KL", "TV", "lossless accepts", "it accepts", "clamp at that KL"), rows)


def engine_table(report: EngineReport) -> Table:
    rows = [
        (p.name, p.status, f"{p.requests:,}", f"{p.tokens:,}", _cell(p.bias, ".1%"))
        for p in report.probes
    ]
    return Table(("probe", "result", "requests", "tokens", "visible bias"), rows, 2)


def tables(report: Report | EngineReport) -> list[Table]:
    if isinstance(report, EngineReport):
        return [engine_table(report)]
    return [probe_table(report), drift_table(report)]


def page(report: Report | EngineReport) -> str:
    if isinstance(report, EngineReport):
        return render(
            "mentored.proofs_checks.audit.engines",
            "report.html",
            f"Audit of {report.engine}",
            report=report,
            probes=engine_table(report),
        )
    return render(
        "mentored.proofs_checks.audit",
        "report.html",
        f"Audit of {report.verifier}",
        report=report,
        findings=[(found, _case_table(found), _event_table(found)) for found in report.findings],
        probes=probe_table(report),
        drift=drift_table(report),
    )


def _case_table(finding: Finding) -> Table:
    drafts, targets = finding.case["draft"], finding.case["target"]
    rows = [
        (str(case), str(position), ", ".join([*draft, []][position]), ", ".join(law))
        for case, (draft, target) in enumerate(zip(drafts, targets, strict=True))
        for position, law in enumerate(target)
    ]
    return Table(("case", "position", "draft", "target"), rows, 4)


def _event_table(finding: Finding) -> Table:
    rows = [(event, f"{wanted:.4f}", f"{seen:.4f}") for event, wanted, seen in finding.events]
    return Table(("event", "expected", "observed"), rows)


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
