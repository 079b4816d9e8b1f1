"""The audit's own evidence at its default settings, which takes too long for every test run.

python -m tools.audit_sweep
"""

import sys
from functools import partial

from mentored.gpu_impl import verify
from mentored.proofs_checks.audit import audit_engine, audit_verifier
from tests.proofs_checks.audit import engines, verifiers
from tests.proofs_checks.audit.test_faults import RULES

SCHEMES = list(engines.SCHEMES)
CHECKS = {
    "faults in a verifier caught": (
        verifiers.FAULTS,
        lambda fault: not audit_verifier(verifiers.planted(fault), "lossless").passed,
    ),
    "rules followed": (RULES, lambda rule: audit_verifier(verify, rule).passed),
    "seeds on which a verifier passed": (
        range(100),
        lambda seed: audit_verifier(verifiers.textbook, "lossless", seed=seed).passed,
    ),
    "faults in an engine caught": (
        engines.FAULTS,
        lambda fault: not audit_engine(engines.planted(fault)).passed,
    ),
    "seeds on which an engine passed": (
        range(100),
        lambda seed: audit_engine(correct_engine(seed), seed=seed).passed,
    ),
}


def correct_engine(seed):
    return partial(engines.engine, scheme=SCHEMES[seed % len(SCHEMES)])


def tally(title, items, holds):
    missed = [item for item in items if not holds(item)]
    print(f"{title}: {len(items) - len(missed)} of {len(items)}", *missed, sep="\n  ", flush=True)
    return len(missed)


if __name__ == "__main__":
    misses = [tally(title, *check) for title, check in CHECKS.items()]
    sys.exit(any(misses))
