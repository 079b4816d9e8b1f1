"""The planner's costs follow the instruction set, the format and the threads."""

from types import SimpleNamespace

import pytest
import torch

from mentored.gpu_impl.backends.cpu import library
from mentored.gpu_impl.drafters.planning import Planner
from mentored.gpu_impl.models.costs import native_cost
from mentored.gpu_impl.models.formats import FORMATS

BITS = {"bfloat16": 16, "float12": 12.25, "int8": 8.25}


@pytest.fixture
def draft_length(monkeypatch):
    def model(weights, name):
        cost = native_cost(weights * BITS[name] / 8, {FORMATS[name]: weights}, 1e-3)
        return SimpleNamespace(cost=cost, vocabulary=49152, device=torch.device("cpu"))

    def planned(instructions, name="float12", threads=2, rows=1):
        monkeypatch.setattr(library, "runnable", lambda: [instructions])
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        planner = Planner(model(8e9, name), model(135e6, "int8"))
        return planner.plan(rows, 0.8, 15, by_model=True).length

    return planned


def test_drafts_grow_where_arithmetic_is_cheap_beside_reading(draft_length):
    assert draft_length("avx2") < draft_length("avx512-vnni")
    assert draft_length("avx2") < draft_length("avx2", threads=16)
    assert draft_length("avx2", "bfloat16") < draft_length("avx2")
    assert draft_length("avx2", "int8") < draft_length("avx2")


@pytest.mark.parametrize("instructions", library.INSTRUCTION_SETS)
def test_one_row_drafts_and_a_large_batch_does_not(draft_length, instructions):
    assert draft_length(instructions) > 0
    assert draft_length(instructions, rows=32) == 0
