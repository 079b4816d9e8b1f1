"""Test any speculative-decoding verifier or engine, as a black box, against the exact oracle."""

from mentored.proofs_checks.audit.api import (
    adapt,
    assert_verifier,
    audit_engine,
    audit_server,
    audit_verifier,
    write_models,
)
from mentored.proofs_checks.audit.engines.results import EngineReport
from mentored.proofs_checks.audit.results import Drift, Finding, ProbeResult, Report

__all__ = [
    "Drift",
    "EngineReport",
    "Finding",
    "ProbeResult",
    "Report",
    "adapt",
    "assert_verifier",
    "audit_engine",
    "audit_server",
    "audit_verifier",
    "write_models",
]
