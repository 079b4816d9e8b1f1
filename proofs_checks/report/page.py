"""The HTML page."""

from collections.abc import Mapping
from typing import Any

import mpmath

from mentored.proofs_checks.claim import Evidence, Exhibit
from mentored.proofs_checks.claims import topics
from mentored.proofs_checks.runner import DIGITS
from mentored.report.page import Table, render


def page(results: Mapping[str, Any]) -> str:
    """The claims in `results`, each topic with its figures."""
    claims = {claim["id"]: claim for claim in results["claims"]}
    sections = [
        {"topic": topic, "claims": shown, "exhibits": [_drawn(e) for e in topic.exhibits]}
        for topic in topics()
        if (shown := [claims[claim.id] for claim in topic.claims if claim.id in claims])
    ]
    evidence = Table(["Evidence", "Meaning"], [[e.label, e.meaning] for e in Evidence], left=2)
    return render(
        "mentored.proofs_checks.report",
        "report.html",
        "Mentored decoding, statement by statement",
        results=results,
        claims=claims,
        sections=sections,
        evidence=evidence,
    )


def _drawn(exhibit: Exhibit) -> dict[str, Any]:
    try:
        with mpmath.workdps(DIGITS):
            return {"about": exhibit, "panels": exhibit.draw(), "error": None}
    except Exception as error:  # the report on broken code is the one most needed
        return {"about": exhibit, "panels": [], "error": f"{type(error).__name__}: {error}"}
