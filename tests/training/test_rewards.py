from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mentored import MentoredError
from mentored.training.rewards import BUILT_IN, Reward, built_in, final_number, suited_to


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("16 - 3 = 13, so $1,234.50.", "1234.5"),
        ("2 + 2 = 4\n#### 18 eggs in 3 days", "18"),
        ("pages 10-12", "12"),
        ("it is -7", "-7"),
        ("a loss of −$5", "-5"),
        ("1,2,3", "3"),
        ("\\boxed{3/4}", "3/4"),
        ("about .5", "1/2"),
        ("That is all.5", "5"),
        ("1.44E+03", "1440"),
        ("１２", "12"),
        ("no digits", None),
    ],
)
def test_final_number(text, number):
    assert final_number(text) == (number and Fraction(number))


@pytest.mark.parametrize(
    ("name", "text", "answer", "value"),
    [
        ("exact", " Paris.\n", "paris", 1),
        ("exact", "Paris, Texas", "Paris", 0),
        ("number", "18.00", "so\n#### 18", 1),
        ("number", "180", "18", 0),
        ("rouge2", "the cat sat down", "The cat sat", 0.8),  # 2 of 3 pairs, and 2 of 2
        ("ROUGE-1", "кошка спит", "кошка ест", 0.5),
        ("rougeL", "猫が寝る", "猫が走る", 0.75),
    ],
)
def test_rewards(name, text, answer, value):
    assert built_in(name)(text, answer) == pytest.approx(value)


@given(st.sampled_from(sorted(BUILT_IN)), st.text(), st.text() | st.from_regex(r"[-\d,./#]*"))
def test_any_text_scores_between_0_and_1(name, text, answer):
    assert 0 <= BUILT_IN[name](text, answer) <= 1
    assert 0 <= BUILT_IN[name](answer, answer) <= 1


def test_the_default_suits_the_answers():
    assert suited_to(["12", "$1,200", "work\n#### 3", "N/A"]).name == "number"
    assert suited_to(["Paris", "12"]).name == "exact"
    assert suited_to(["The fire of 1666 burned most of London"]).name == "rouge2"


@pytest.mark.parametrize("value", [None, "1", float("nan"), float("inf"), [1], 10**400])
def test_a_reward_must_be_a_number(value):
    with pytest.raises(MentoredError, match="must return a number"):
        Reward("mine", lambda text, answer: value)("", "")
