from fractions import Fraction

import pytest
from hypothesis import find, given, settings
from hypothesis import strategies as st

from mentored import MentoredError
from mentored.proofs_checks import strategies
from mentored.spec.rules import parse_divergence, parse_rule

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def is_law(law):
    return all(isinstance(x, Fraction) and x >= 0 for x in law) and sum(law) == 1


@seeded
@given(strategies.pairs(3, 5, zeros=True))
def test_pairs_are_distributions(pair):
    assert 3 <= len(pair.draft) == len(pair.target) <= 5
    assert is_law(pair.draft)
    assert is_law(pair.target)


@seeded
@given(strategies.pairs(ties=False))
def test_pairs_without_ties_meet_the_papers_assumption(pair):
    assert is_law(pair.draft)
    assert all(0 < p != q > 0 for p, q in zip(*pair, strict=True))


@pytest.mark.parametrize(
    "corner",
    [
        lambda p, q: p == 0 < q,
        lambda p, q: q == 0 < p,
        lambda p, q: p == q == 0,
        lambda p, q: p > 100 * q > 0,
    ],
)
def test_pairs_reach_the_corners(corner):
    search = settings(seeded, max_examples=1000, phases=["generate"])
    pair = find(strategies.pairs(zeros=True), lambda pair: any(map(corner, *pair)), settings=search)
    assert any(map(corner, *pair))


@seeded
@given(strategies.rules(), strategies.divergences())
def test_names_parse(rule, divergence):
    assert parse_rule(rule).name == rule.partition("=")[0].partition("(")[0]
    assert parse_divergence(divergence).name == divergence.partition("(")[0]


@seeded
@given(strategies.model_pairs(3, zeros=True), st.lists(st.integers(0, 2)))
def test_models_remember_the_last_token(models, prefix):
    for model in models:
        assert is_law(model(prefix))
        assert model(prefix) == model(prefix[-1:])
        with pytest.raises(MentoredError, match="no law"):
            model([3])


JUNK = [None, "3", -1, 2.5, float("nan"), [], 10**9]
BUILDERS = [
    (lambda size, zeros: strategies.distributions(size, zeros=zeros), 3, True),
    (lambda a, b, ties: strategies.pairs(a, b, ties=ties).map(lambda p: p.draft), 2, 3, False),
    (lambda size, n: strategies.model_pairs(size, memory=n).map(lambda m: m[0](())), 2, 2),
]


@seeded
@given(st.sampled_from(BUILDERS), st.integers(0, 5), st.sampled_from(JUNK), st.data())
def test_sound_arguments_draw_and_bad_ones_are_refused_at_once(builder, place, junk, data):
    build, *arguments = builder
    assert is_law(data.draw(build(*arguments)))
    arguments[place % len(arguments)] = junk
    with pytest.raises(MentoredError):
        build(*arguments)
