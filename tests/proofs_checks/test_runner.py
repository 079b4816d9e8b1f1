"""The checks can fail: each way that a claim can go wrong is reported."""

import math
from fractions import Fraction

import pytest
from hypothesis import strategies as st

from mentored.proofs_checks.claim import Claim, Evidence
from mentored.proofs_checks.runner import run_claim
from mentored.proofs_checks.strategies import Pair
from mentored.proofs_checks.trial import Trial, Violation, describe

NUMBERS = st.integers(0, 1000)


def claim(check, **inputs):
    return Claim("toy", "ours", "A statement.", Evidence.EXACT, check, **inputs)


def test_a_true_statement_holds_and_counts_only_exercised_cases():
    def check(n, trial):
        if n % 2:
            return
        trial.trivial(n == 0)
        trial.at_most(n, 10, "n", slack=True)

    outcome = run_claim(claim(check, cases=lambda: range(10)))
    assert (outcome.status, outcome.tried, outcome.cases) == ("holds", 10, 4)
    assert outcome.slacks == {"n": (2.0, "8")}


def test_a_false_statement_fails_with_a_shrunk_case():
    outcome = run_claim(claim(lambda n, trial: trial.at_most(n, 6, "n"), strategy=NUMBERS))
    assert outcome.status == "failed"
    assert outcome.witnesses[0].message == f"n: {outcome.witnesses[0].case} exceeds 6"
    assert len(outcome.witnesses[0].case) == 1


@pytest.mark.parametrize(
    "check", [lambda n, trial: None, lambda n, trial: (trial.trivial(), trial.equal(n, n, "n"))]
)
def test_a_claim_that_was_never_exercised_fails(check):
    outcome = run_claim(claim(check, strategy=NUMBERS))
    assert outcome.status == "failed"
    assert "never exercised" in outcome.witnesses[0].message


def test_a_few_examples_that_miss_the_premises_are_no_failure():
    def check(n, trial):
        if n > 500:
            trial.equal(n, n, "n")

    assert run_claim(claim(check, strategy=NUMBERS), examples=1).status == "holds"


@pytest.mark.parametrize(
    "inputs",
    [
        {"strategy": NUMBERS},
        {"cases": lambda: [0]},
        {"counterexamples": [0]},
        {"cases": lambda: 1 / 0},
    ],
)
def test_a_crash_is_a_failure_and_never_a_refutation(inputs):
    outcome = run_claim(claim(lambda n, trial: 1 / 0, **inputs))
    assert outcome.status == "failed"
    assert "ZeroDivisionError" in outcome.witnesses[0].message


def test_every_counterexample_must_refute():
    def check(n, trial):
        trial.at_most(n, 6, "n")

    assert run_claim(claim(check, counterexamples=[7, 8])).status == "refuted"
    assert run_claim(claim(check, counterexamples=[7, 6])).status == "failed"


def test_the_seed_decides_the_cases():
    def drawn(seed):
        seen = []
        run_claim(
            claim(lambda n, t: (seen.append(n), t.equal(n, n, "n")), strategy=NUMBERS), seed, 20
        )
        return seen

    assert drawn(1) == drawn(1) != drawn(2)


@pytest.mark.parametrize(
    "test",
    [
        lambda trial: trial.at_most(math.nan, 1, "x"),
        lambda trial: trial.at_most(1 + Fraction(1, 10**80), 1, "x"),
        lambda trial: trial.at_most(math.inf, 1, "x", tolerance=1),
        lambda trial: trial.close([0, math.nan], [0, 0], 1, "x"),
        lambda trial: trial.close([0, 0], [0], 1, "x"),
        lambda trial: trial.close(0.1, Fraction(1, 5), 0.01, "x"),
        lambda trial: trial.equal([1, 2], (1, 3), "x"),
        lambda trial: trial.require(False, "x"),
    ],
)
def test_comparisons_reject(test):
    with pytest.raises(Violation):
        test(Trial())


def test_cases_read_as_mathematics():
    pair = Pair((Fraction(1, 2), Fraction(1, 2)), (Fraction(1), Fraction(0)))
    assert describe((pair, 0.25)) == "(draft = (1/2, 1/2), target = (1, 0), 0.25)"
