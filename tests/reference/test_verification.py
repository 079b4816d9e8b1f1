from collections import Counter
from fractions import Fraction as F
from itertools import product
from math import prod
from random import Random

import pytest
from hypothesis import strategies as st

from mentored.reference import divergence, mentor, positions, sequence_law
from mentored.reference.verification import outcome, outcome_law, round_law
from tests.reference.cases import P, Q, forall, law, refused, rules, scaled

HEADS, TAILS = law("3/4 1/4"), law("1/4 3/4")
seeds, kinds = st.integers(0, 10**6), st.sampled_from(["token", "block"])


def toy(seed, size=3):
    """A model whose law, which often has zeros, depends on the whole prefix."""

    def model(prefix):
        weights = Random(f"{seed} {prefix}").choices([0, 1, 2, 3, 7], k=size)
        return scaled(weights if any(weights) else [1] * size)

    return model


def always(probabilities):
    return lambda prefix: probabilities


def kept_counts(joint):
    counts = Counter()
    for (kept, _), mass in joint.items():
        counts[kept] += mass
    return counts


def test_the_two_token_example_of_block_verification():
    arguments = (always(HEADS), always(TAILS), "lossless", 2)
    assert kept_counts(round_law(*arguments)) == dict(enumerate(law("1/2 1/4 1/4")))
    block = round_law(*arguments, verification="block")
    assert kept_counts(block) == dict(enumerate(law("1/2 1/8 3/8")))


@forall(seeds, st.integers(0, 3), kinds, examples=25)
def test_lossless_text_has_the_targets_law(seed, draft_length, kind):
    target = toy(seed + 1)
    expected = {
        text: mass
        for text in product(range(3), repeat=3)
        if (mass := prod(target(text[:i])[token] for i, token in enumerate(text)))
    }
    found = sequence_law(toy(seed), target, "lossless", draft_length, 3, verification=kind)
    assert list(found.items()) == list(expected.items())


@forall(seeds, rules, st.integers(1, 3), kinds, st.sampled_from([(), (1,)]), examples=30)
def test_text_is_whole_rounds_one_after_another_and_then_cut(seed, rule, draft_length, kind, eos):
    size = 2 if draft_length > 1 else 3
    draft, target, length = toy(seed, size), toy(seed + 1, size), 6 - size
    expected, unfinished = Counter(), Counter({(): 1})
    while unfinished:
        prefix = min(unfinished, key=len)
        mass = unfinished.pop(prefix)
        joint = round_law(draft, target, rule, draft_length, prefix=prefix, verification=kind)
        for (kept, tokens), chance in joint.items():
            assert len(tokens) == kept + 1
            text = (prefix + tokens)[:length]
            end = next((i + 1 for i, token in enumerate(text) if token in eos), length)
            (expected if len(text) >= end else unfinished)[text[:end]] += mass * chance
    found = sequence_law(draft, target, rule, draft_length, length, eos=eos, verification=kind)
    assert found == expected


@forall(seeds, rules, examples=20)
def test_a_block_keeps_no_fewer_drafts(seed, rule):
    def mean(kind):
        joint = round_law(toy(seed, 2), toy(seed + 1, 2), rule, 3, verification=kind)
        return sum(kept * mass for (kept, _), mass in joint.items())

    assert mean("block") >= mean("token")


def test_a_lossy_rule_emits_pi_and_then_a_bonus_from_the_target():
    found = sequence_law(always(HEADS), always(TAILS), "odds=2", 1, 2)
    assert found == dict(
        zip(product((0, 1), repeat=2), law("1/10 3/10 81/400 159/400"), strict=True)
    )
    plain = sequence_law(always(HEADS), always(TAILS), "odds=2", 0, 2)
    assert divergence(found, plain, "tv") == F(33, 200)


def test_a_block_reaches_the_bonus_more_often():
    arguments = (always(HEADS), always(TAILS), "odds=2", 2, 3)
    for kind, both_kept in (("token", F(1, 10)), ("block", F(3, 16))):
        expected = both_kept * TAILS[0] + (F(6, 25) - both_kept) * F(2, 5)
        assert sequence_law(*arguments, verification=kind)[0, 1, 0] == expected


def test_a_blocks_residual_is_weighted():
    found = outcome_law([0, 0], [P, P], [Q] * 3, "lossless", verification="block")
    assert {key: mass for key, mass in found.items() if key[0] == 1} == {(1, 3): F(72, 25 * 83)}


def test_the_rule_may_depend_on_the_prefix():
    found = sequence_law(always(HEADS), always(TAILS), lambda x: f"ensemble={len(x)}", 2, 2)
    assert found == dict(zip(product((0, 1), repeat=2), law("3/16 1/16 9/16 3/16"), strict=True))


def test_no_model_is_asked_twice_or_past_the_end_of_the_text():
    asked = []

    def model(prefix):
        asked.append(prefix)
        return HEADS

    found = sequence_law(model, always(TAILS), "lossless", 5, 2, eos=0)
    assert found == {(0,): F(1, 4), (1, 0): F(3, 16), (1, 1): F(9, 16)}
    assert asked == [(), (1,)]
    assert sequence_law(model, model, "lossless", 5, 0) == {(): 1}


def test_precision_reaches_pi():
    pi = mentor(P, Q, "kl=0.05", digits=5)
    assert tuple(sequence_law(always(P), always(Q), "kl=0.05", 1, 1, digits=5).values()) == pi
    assert round_law(always(P), always(Q), "kl=0.05", 1, digits=5)[1, (0, 0)] == pi[0] * Q[0]
    assert outcome_law([0], [P], [Q, Q], "kl=0.05", digits=5)[1, 0] == pi[0] / P[0] * Q[0]
    assert outcome([0], [P], [Q, Q], "kl=0.05", [pi[0] / P[0]], 0, digits=5)[0] == 0


@pytest.mark.parametrize("kind", ["token", "block"])
@pytest.mark.parametrize("tokens", list(product((0, 1), repeat=2)))
def test_outcomes_on_a_grid_of_uniforms_have_the_outcome_law(tokens, kind):
    arguments = (tokens, [law("1/2 1/2"), law("1/4 3/4")], [TAILS, HEADS, TAILS], "lossless")
    grid = product(*([F(i, steps) for i in range(steps)] for steps in (10, 6, 4)))
    counts = Counter(outcome(*arguments, [u, v], w, verification=kind) for u, v, w in grid)
    found = {key: F(count, counts.total()) for key, count in counts.items()}
    assert found == outcome_law(*arguments, verification=kind)


@pytest.mark.parametrize(
    ("token", "draft", "target", "u", "last", "expected"),
    [
        (
            0,
            P,
            Q,
            F(1, 5),
            0,
            (0, 2),
        ),  # u·p = π is a rejection, and tokens 0 and 1 have no residual
        (0, P, Q, F(1, 5), F(3, 10), (0, 3)),  # a cumulative sum must exceed the draw
        (0, P, Q, 0.19, 0.29, (1, 1)),
        (0, HEADS, (0, 1), 0, 0, (0, 1)),
        (1, HEADS, HEADS, 0.999, 0.75, (1, 1)),
        (1, (1, 0), HEADS, 0.999, 0, (1, 0)),  # drafts that the draft could not have made
        (1, (1, 0), (1, 0), 0, 0.5, (0, 0)),
    ],
)
@pytest.mark.parametrize("kind", ["token", "block"])
def test_boundaries(token, draft, target, u, last, expected, kind):
    found = outcome([token], [draft], [target] * 2, "lossless", [u], last, verification=kind)
    assert found == expected


def test_by_default_the_first_rejection_ends_the_round():
    arguments = ([0, 1], [HEADS] * 2, [TAILS] * 3, "lossless")
    assert outcome(*arguments, [0.5, 0], 0) == (0, 1)
    assert outcome(*arguments, [0.5, 0], 0, verification="block") == (2, 0)
    assert outcome_law(*arguments) == {(0, 1): F(2, 3), (2, 0): F(1, 12), (2, 1): F(1, 4)}
    assert outcome([], [], [TAILS], "odds=2", [], 0.25) == (0, 1)


def test_too_many_outcomes_are_refused(monkeypatch):
    monkeypatch.setattr(positions, "MAX_OUTCOMES", 8)
    model = always(HEADS)
    assert len(sequence_law(model, model, "lossless", 1, 3)) == 8
    for call in (
        lambda: sequence_law(model, model, "lossless", 1, 4),
        lambda: sequence_law(model, model, "lossless", 1, 9, eos=0),
        lambda: round_law(model, model, "lossless", 3),
        lambda: round_law(model, model, "lossless", 1000),
    ):
        with refused("^there are more than 8 outcomes to enumerate; use .* fewer tokens$"):
            call()


M = always(HEADS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sequence_law(3, M, "lossless", 1, 1), "^draft must be a function.*, not 3$"),
        (lambda: sequence_law(M, 3, "lossless", 1, 1), "^target must be a function"),
        (lambda: sequence_law(M, M, "nothing", 0, 0), "^unknown rule"),
        (lambda: sequence_law(M, M, "lossless", -1, 1), "^draft_length must be at least 0"),
        (lambda: sequence_law(M, M, "lossless", 1, 1001), "^length must be at most 1000"),
        (lambda: sequence_law(M, M, "lossless", 1, 1, eos=-1), "^a token of eos must be at least"),
        (
            lambda: sequence_law(M, M, "lossless", 1, 1, verification="x"),
            "^unknown verification 'x'",
        ),
        (lambda: sequence_law(M, always([]), "lossless", 1, 1), r"^target\(\(\)\) is empty$"),
        (
            lambda: sequence_law(M, lambda x: P if x else HEADS, "lossless", 0, 2),
            r"^target\(\(0,\)\) has 4 tokens but the first law has 2$",
        ),
        (lambda: round_law(M, M, "lossless", 1001), "^draft_length must be at most 1000"),
        (lambda: round_law(M, M, "lossless", 1, prefix=3), "^prefix must be a list"),
        (lambda: outcome_law(0, [P], [Q, Q], "lossless"), "^tokens must be a list"),
        (lambda: outcome_law([4], [P], [Q, Q], "lossless"), "^a drafted token must be at most 3"),
        (lambda: outcome_law([0], [P], [Q], "lossless"), "^target_probs must have 2 rows, not 1$"),
        (lambda: outcome_law([0], 3, [Q, Q], "lossless"), "^draft_probs must be a list"),
        (lambda: outcome_law([0], [[]], [Q, Q], "lossless"), r"^draft_probs\[0\] is empty$"),
        (
            lambda: outcome_law([0], [P], [Q, [1]], "lossless"),
            "^one law has 1 tokens but another has 4",
        ),
        (lambda: outcome([0], [P], [Q, Q], "lossless", [], 0), "^1 tokens need as many uniforms"),
        (lambda: outcome([0], [P], [Q, Q], "lossless", 0, 0), "^uniforms must be a list"),
        (lambda: outcome([0], [P], [Q, Q], "lossless", [1], 0), "^a uniform draw must .* below 1$"),
        (
            lambda: outcome([0], [P], [Q, Q], "lossless", [0], None),
            "^a uniform draw must be a number",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with refused(message):
        call()
