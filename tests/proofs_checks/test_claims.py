"""Every claim, on fewer cases than `mentored check` draws."""

import re

import pytest

from mentored.proofs_checks.claims import select
from mentored.proofs_checks.runner import run_claim
from mentored.report.page import prose

CLAIMS = select()


@pytest.mark.parametrize("claim", CLAIMS, ids=lambda claim: claim.id)
def test_claim(claim):
    outcome = run_claim(claim, examples=50)
    expected = "refuted" if claim.counterexamples else "holds"
    assert outcome.status == expected, outcome.witnesses
    assert outcome.evidence is claim.strongest


def test_claims_are_well_formed():
    by_id = {claim.id: claim for claim in CLAIMS}
    assert len(by_id) == len(CLAIMS)
    for claim in CLAIMS:
        assert re.fullmatch(r"[a-z0-9_]+(\.[a-z0-9_]+)+", claim.id)
        assert not re.search(r"[$\\]", prose(claim.statement + claim.spares)), claim.id
        if claim.counterexamples:
            assert not by_id[claim.repaired_by].counterexamples
            assert claim.spares
