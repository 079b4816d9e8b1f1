"""The audit's own evidence at its default settings, which takes too long for every test run.

python -m tools.audit_sweep
"""

import sys

from mentored.gpu_impl import verify
from mentored.proofs_checks.audit import audit_verifier
from tests.proofs_checks.audit.test_faults import RULES
from tests.proofs_checks.audit.verifiers import FAULTS, planted, textbook


def tally(title, items, holds):
    missed = [item for item in items if not holds(item)]
    print(f"{title}: {len(items) - len(missed)} of {len(items)}", *missed, sep="\n  ", flush=True)
    return len(missed)


if __name__ == "__main__":
    misses = [
        tally("faults caught", FAULTS, lambda f: not audit_verifier(planted(f), "lossless").passed),
        tally("rules followed", RULES, lambda rule: audit_verifier(verify, rule).passed),
        tally(
            "seeds passed",
            range(100),
            lambda s: audit_verifier(textbook, "lossless", seed=s).passed,
        ),
    ]
    sys.exit(any(misses))
