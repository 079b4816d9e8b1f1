"""Test any speculative-decoding verifier, as a black box, against the exact oracle."""

from mentored.proofs_checks.audit.api import adapt, assert_verifier, audit_verifier
from mentored.proofs_checks.audit.results import Drift, Finding, ProbeResult, Report

__all__ = [
    "Drift",
    "Finding",
    "ProbeResult",
    "Report",
    "adapt",
    "assert_verifier",
    "audit_verifier",
]
