"""Rewrite the results in theorems.md and the key pictures: python tools/update_theorems.py"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from statistics import median_low

from mentored.files.atomic import write_bytes, write_text
from mentored.proofs_checks.claims import boosting, topics
from mentored.proofs_checks.claims.helpers import simplex, simulation
from mentored.proofs_checks.report.results import NOT_CHECKABLE, kinds, results
from mentored.proofs_checks.runner import DEFAULT_EXAMPLES, Outcome, run_claim
from mentored.reference import Curve
from mentored.report.plots import image

DOCS = Path(__file__).parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def claims(outcomes: dict[str, Outcome]) -> str:
    parts = []
    for topic in topics():
        found = [outcomes[claim.id] for claim in topic.claims]
        rows = [
            (
                f"`{o.claim.id}`",
                o.claim.source,
                o.status if o.status == "holds" else f"**{o.status}**",
                o.evidence.label,
                f"{o.cases:,}",
            )
            for o in found
        ]
        parts += [
            f"### {topic.title}",
            table(("claim", "source", "status", "evidence", "cases"), rows),
        ]
    return "\n\n".join(parts)


def agreement(outcome: Outcome) -> str:
    gaps = defaultdict(list)
    for name, gap in outcome.gaps.items():
        gaps[name.partition(":")[0]].append(f"{gap:.1e}")
    header = ("pair", "largest gap in acceptance", "largest gap in π")
    return table(header, [(pair, *values) for pair, values in gaps.items()])


def main() -> None:
    outcomes = {claim.id: run_claim(claim) for topic in topics() for claim in topic.claims}
    if failed := [name for name, outcome in outcomes.items() if outcome.status == "failed"]:
        sys.exit(f"Nothing was written, because these claims failed: {', '.join(failed)}")
    sorted_claims = kinds(results(list(outcomes.values()), 0, DEFAULT_EXAMPLES)["claims"])
    count = {kind: len(members) for kind, members in sorted_claims.items()}
    cases = median_low(claim["cases"] for claim in sorted_claims["tested"])
    sections = {
        "counts": f"With the default settings, {count['proved']} claims are proved by machine."
        f" {count['tested']} are only tested, on a median of {cases} cases each."
        f"\n{count['refuted']} are refuted, {count['misprinted']} are misprinted, and none fails.",
        "agreement": agreement(outcomes["agreement.divergences"]),
        "claims": claims(outcomes),
        "not checkable": "\n".join(f"- {name}. {why}" for name, why in NOT_CHECKABLE.items()),
    }
    page = DOCS / "theory" / "theorems.md"
    text = re.sub(
        r"<!-- (.+?): generated -->.*?<!-- end -->",
        lambda match: f"<!-- {match[1]}: generated -->\n{sections[match[1]]}\n<!-- end -->",
        page.read_text(encoding="utf-8"),
        flags=re.S,
    )
    write_text(page, text)
    pictures = {
        "clamp": simulation.beta_clamp(Curve(*simulation.beta_pair()), Fraction(1, 2)),
        "simplex": simplex.optimal_set(Fraction(12, 26)),
        "costs": simulation.costs(simulation.ACCEPTANCE),
        "slack": boosting.slack_picture("Theorem 4.8, at odds=1.2", 2),
    }
    for name, figure in pictures.items():
        write_bytes(DOCS / "img" / f"{name}.svg", image(figure))


if __name__ == "__main__":
    main()
