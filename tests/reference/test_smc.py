"""SMC-SD's oracle against hand-worked values and a plain simulation. Its theorems are claims."""

import math
from collections import Counter
from contextlib import suppress
from fractions import Fraction as F
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentored import MentoredError
from mentored.reference import smc
from tests.gpu_impl.toys import FALSE_ALARM, fit

JUNK = st.sampled_from(
    [None, "x", -1, 0, 1, 2, 0.5, math.nan, math.inf, True, [], [0, 0], [1, -1], [2, 1], {}, [[]]]
)


def draft(prefix):
    return [F(1, 2), F(1, 2)]


def target(prefix):
    return [F(1, 8), F(7, 8)] if prefix[-1:] == (1,) else [F(3, 4), F(1, 4)]


def test_the_worked_example():
    assert smc.weight(draft, target, [1, 1]) == F(1, 2) * F(7, 4)
    assert smc.effective_sample_size([F(3, 2), F(1, 2)]) == F(8, 5)
    assert smc.run_law(draft, target, 2, 1, 1) == {
        ((0,), F(3, 2)): F(1, 4),
        ((0,), 1): F(3, 8),
        ((1,), 1): F(1, 8),
        ((1,), F(1, 2)): F(1, 4),
    }


def test_systematic_resampling_skips_a_particle_of_no_weight():
    assert smc.resample([0, 1, 1], 0) == (1, 1, 2)
    assert smc.resampling_law([0, 1, 1]) == {(1, 1, 2): F(1, 2), (1, 2, 2): F(1, 2)}


def simulated(random, collapse):
    texts, weights = [()] * 3, [1.0] * 3
    for _ in range(2):
        for slot, text in enumerate(texts):
            drafted = (*text, random.randrange(2))
            weights[slot] *= 2 * float(target(text)[drafted[-1]])
            texts[slot] = (*drafted, int(random.random() < target(drafted)[1]))
        if collapse:
            texts, weights = random.choices(texts, weights) * 3, [1.0] * 3
        elif sum(weights) ** 2 < 0.85 * 3 * sum(w * w for w in weights):
            uniform, edges = random.random(), [sum(weights[:n]) / sum(weights) for n in (1, 2)]
            texts = [texts[sum((uniform + k) / 3 >= edge for edge in edges)] for k in range(3)]
            weights = [1.0] * 3
    return random.choices(texts, weights)[0]


@pytest.mark.parametrize("collapse", [False, True])
def test_the_enumerated_law_is_that_of_a_simulation(collapse):
    random = Random(0)
    counts = Counter(simulated(random, collapse) for _ in range(5000))
    law = smc.sequence_law(draft, target, 3, 1, 4, ess_threshold=0.85, collapse=collapse)
    assert sum(law.values()) == 1
    assert fit(counts, law) > FALSE_ALARM


def test_a_round_that_zeroes_every_weight_is_redone_by_the_target():
    runs = smc.run_law(draft, lambda _: [1, 0], 2, 1, 1)
    assert runs == {((0,), 0): F(1, 4), ((0,), 1): F(1, 2), ((0,), 2): F(1, 4)}


def test_the_speed_model():
    assert smc.speedup(4, 4, "1/20", 100) == F(25, 6)
    assert smc.speedup(4, 4, "1/20", 2) == 5 / (F(2, 5) + 10)


def test_a_law_too_large_to_enumerate_is_refused():
    with pytest.raises(MentoredError, match="outcomes to enumerate"):
        smc.sequence_law(draft, target, 200, 8, 100)


GOOD = {
    smc.weight: {"draft": draft, "target": target, "drafts": [0], "prefix": []},
    smc.effective_sample_size: {"weights": [1, 2]},
    smc.resample: {"weights": [1, 2], "uniform": 0.5},
    smc.resampling_law: {"weights": [1, 2]},
    smc.speedup: {"particles": 2, "draft_length": 2, "draft_cost": 1, "ridge": 4, "batch_size": 1},
    **dict.fromkeys(
        (smc.sequence_law, smc.run_law),
        {"draft": draft, "target": target, "particles": 2, "draft_length": 1, "length": 2}
        | {"eos": None, "ess_threshold": 1, "power": 1, "collapse": False},
    ),
}


@pytest.mark.parametrize("function", GOOD, ids=lambda function: function.__name__)
@given(st.data())
def test_junk_gives_an_answer_or_a_clear_error(function, data):
    name = data.draw(st.sampled_from(list(GOOD[function])))
    with suppress(MentoredError):
        result = function(**{**GOOD[function], name: data.draw(JUNK)})
        if isinstance(result, dict):
            assert float(sum(result.values())) == 1
        else:
            assert isinstance(result, F | tuple)
