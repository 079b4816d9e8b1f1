import numpy as np
import pytest
from scipy.stats import binom

from mentored.proofs_checks.audit.events import Event, outcomes
from mentored.proofs_checks.audit.expected import event_chances
from mentored.proofs_checks.audit.probes import case
from mentored.proofs_checks.audit.statistics import p_values, passing_hits, visible_bias
from mentored.spec.rules import LOSSLESS

ROWS, LEVEL = 2000, 1e-6


@pytest.mark.parametrize("chance", [0, 1e-4, 0.3, 0.5, 0.99, 1])
def test_the_stated_level_and_power_are_true(chance):
    hits = np.arange(ROWS + 1)
    alarms = p_values(hits, ROWS, np.full(ROWS + 1, chance), "float32") < LEVEL

    def alarm_rate(real):
        return binom.pmf(hits, ROWS, real)[alarms].sum()

    assert alarm_rate(chance) <= LEVEL
    assert passing_hits(ROWS, chance, "float32", LEVEL) == (hits[~alarms][0], hits[~alarms][-1])
    bias = visible_bias(ROWS, chance, "float32", LEVEL)
    powers = [alarm_rate(real) for real in (chance - bias, chance + bias) if 0 < real < 1]
    assert min(powers) == pytest.approx(0.99)


def test_each_outcome_has_its_own_index_and_events_mean_what_they_print():
    space = outcomes(3, 2)
    for index, emitted in enumerate(space.emitted):
        accepted = len(emitted) - 1
        drafts = np.array([[*emitted[:-1], 2, 2][:2]])
        assert space.index(drafts, np.array([accepted]), np.array(emitted[-1:])) == [index]
        names = {"accepted": accepted, "emitted": list(emitted)}
        assert [eval(e.code, names) for e in space.events] == list(space.members[:, index])


@pytest.mark.parametrize(
    ("verification", "one", "both"),
    [("token", 1 / 2, 1 / 4), ("block", 1 / 2, 3 / 8), ("target-only", 3 / 8, 9 / 64)],
)
def test_the_expected_lengths_of_an_example_worked_by_hand(verification, one, both):
    chances = event_chances(case([(3, 1)] * 2, [(1, 3)] * 3), LOSSLESS, verification)
    found = dict(zip(outcomes(2, 2).events, chances, strict=True))
    assert (found[Event(1)], found[Event(2)]) == (one, both)
    assert found[Event(0, None, ((0, 0),))] == 1 / 4
