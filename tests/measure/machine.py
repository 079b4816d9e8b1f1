"""A pretended clock for `tune`, so that no test depends on a real one."""

import numpy as np

from mentored.measure.tuning import budgets, costs, trials
from mentored.measure.tuning.rounds import LONGEST

_MEASURE_COSTS = costs.measure_costs


def pretend_machine(monkeypatch, draft=0.1, formats=None, timed=True):
    """Few budgets. A round takes a second, times its format's factor, and a draft adds `draft`."""

    def measure_costs(pair, given, text, laws, rules):
        seconds = (formats or {}).get(pair.dtype, 1) * (1 + draft * np.arange(LONGEST + 1))
        if timed:
            assert _MEASURE_COSTS(pair, given, text, laws, rules).rounds.shape == seconds.shape
        return costs.RoundTimes(seconds, np.zeros(len(rules)), False)

    monkeypatch.setattr(costs, "measure_costs", measure_costs)
    monkeypatch.setattr(trials, "decoding_seconds", lambda result: seconds_of(result, draft))
    monkeypatch.setattr(budgets, "_BUDGETS", {"odds": "1.1 2 8", "ensemble": "0.3"})


def seconds_of(result, draft=0.1):
    return result.stats.rounds + draft * result.stats.drafted
