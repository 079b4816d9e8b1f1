"""Whatever a verifier or a caller does, the audit ends in a report or a message."""

import math
import random
import sys
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mentored import MentoredError
from mentored.gpu_impl import verify
from mentored.proofs_checks.audit import adapt, assert_verifier, audit_verifier
from tests.proofs_checks.audit.verifiers import planted, textbook


def spins(*_):
    while True:
        pass


def normalises_in_place(tokens, draft, target):
    answer = textbook(tokens, draft, target)
    target[:, :-1] -= draft
    return answer


@pytest.mark.parametrize(
    ("verifier", "kind", "message"),
    [
        (lambda *_: 1 / 0, "raises", "ZeroDivisionError"),
        (lambda *_: sys.exit(0), "raises", "SystemExit"),
        (lambda *_: None, "malformed", "returned a NoneType"),
        (lambda t, p, q: (t, t), "malformed", "accepted has shape [2, 1], not [2]"),
        (lambda t, p, q: ("a", "b"), "malformed", "not a tensor"),
        (lambda t, p, q: (p[:, 0, 0], t[:, 0]), "malformed", "not integers"),
        (lambda t, p, q: (t[:, 0] * 0 + 9, t[:, 0]), "malformed", "holds 9, outside 0 to 1"),
        (normalises_in_place, "alters-inputs", "changed target_probs"),
    ],
)
def test_a_broken_contract_is_a_finding(verifier, kind, message):
    (finding,) = audit_verifier(verifier, "lossless", samples=100).findings
    assert finding.kind == kind
    assert message in finding.message


def test_a_hang_ends_the_audit_and_leaves_no_thread():
    before = set(threading.enumerate())
    report = audit_verifier(spins, timeout=0.2)
    assert [finding.kind for finding in report.findings] == ["hangs"]
    assert [probe.status for probe in report.probes[:2]] == ["hangs", "not run"]
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_a_seed_fixes_the_report_and_leaves_the_callers_generators_alone():
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    def report(seed):
        verifier = planted("greedy bonus")
        return audit_verifier(verifier, "lossless", seed=seed, samples=300).to_json()["findings"]

    before = states()
    assert report(1) == report(1) != report(2)
    assert states() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"verifier": "no_colon"}, "MODULE:FUNCTION"),
        ({"verifier": "missing.py:f"}, "no file missing.py"),
        ({"verifier": lambda one: one}, "passes 3 arguments"),
        ({"verifier": verify, "rule": None}, "needs a rule"),
        ({"rule": "diversed=head"}, "Audit ensemble"),
        ({"adapter": "vlm"}, "Did you mean vllm"),
        ({"skip": ["zero"]}, "Did you mean zeros"),
        ({"device": "meta"}, "cannot use the device"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(MentoredError, match=cause):
        audit_verifier(**{"verifier": textbook, "rule": "lossless", **arguments})


JUNK = st.sampled_from(
    [-1, math.nan, math.inf, "?", b"x", [None], {1: 2}, object(), np.ones(2), 1j]
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from([audit_verifier, assert_verifier]),
    st.sampled_from(["verifier", "rule", *audit_verifier.__kwdefaults__]),
    JUNK,
)
def test_junk_in_any_argument_is_refused(function, name, junk):
    with pytest.raises(MentoredError):
        function(**{"verifier": textbook, name: junk})
    if name in ("verifier", "rule", "adapter"):
        with pytest.raises(MentoredError):
            adapt(**{"verifier": textbook, name: junk})
