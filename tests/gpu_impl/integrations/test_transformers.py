"""`custom_generate` against transformers' own `generate`."""

import gc
import weakref
from collections import Counter

import pytest
import torch
from transformers import TextIteratorStreamer

from mentored import MentoredError, custom_generate
from mentored.reference import sequence_law
from tests.gpu_impl.toys import FALSE_ALARM, byte_tokenizer, constant, exact_model, fit, tiny

IDS = torch.tensor([[0, 0, 0, 7, 8], [3, 4, 5, 6, 7]])
MASK = torch.tensor([[0, 0, 0, 1, 1], [1] * 5])


@pytest.fixture
def target():
    return tiny(vocabulary=90, seed=1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 2.0},
        {"eos_token_id": list(range(1, 30)), "min_new_tokens": 3, "pad_token_id": 0},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row + 1, row + 11, len(ids)]},
    ],
)
def test_a_padded_greedy_batch(target, settings):
    hook = custom_generate(tiny(vocabulary=90, seed=2), "lossless", draft_length=3)
    settings = {"attention_mask": MASK, "max_new_tokens": 12, **settings}
    expected = target.generate(IDS, **settings)
    assert torch.equal(target.generate(IDS, custom_generate=hook, **settings), expected)
    output = target.generate(IDS, custom_generate=hook, return_dict_in_generate=True, **settings)
    assert torch.equal(output.sequences, expected)


@pytest.mark.parametrize("draft_length", [3, "auto"])
def test_a_function_that_walks_a_trie_sees_only_paths_of_its_own_row(target, draft_length):
    tries = {1: {2: {9: {}}, 3: {4: {9: {}}}}}, {5: {6: {9: {}}, 7: {9: {}}}, 8: {9: {}}}

    def allowed(row, ids):
        node = tries[row]
        for token in ids[IDS.shape[1] :].tolist():
            node = node.get(token, {}) if token == 0 else node[token]
        return list(node) or [0]

    hook = custom_generate(tiny(vocabulary=90, seed=2), draft_length=draft_length)
    settings = {"attention_mask": MASK, "max_new_tokens": 6, "eos_token_id": 9, "pad_token_id": 0}
    settings["prefix_allowed_tokens_fn"] = allowed
    expected = target.generate(IDS, **settings)
    assert torch.equal(target.generate(IDS, custom_generate=hook, **settings), expected)


def test_with_no_rule_greedy_text_is_the_targets():
    target, draft = constant([0.6, 0.4]), constant([0.1, 0.9])
    for rule, token in ((None, 0), ("odds=2", 1)):
        hook = custom_generate(draft, rule, draft_length=4)
        output = target.generate(torch.tensor([[0]]), max_new_tokens=3, custom_generate=hook)
        assert output.tolist() == [[0, token, token, token]]


def test_sampling_follows_the_oracle_after_transformers_settings():
    target, draft = constant([0.1, 0.2, 0.3, 0.4]), constant([0.5, 0.3, 0.15, 0.05])
    hook = custom_generate(draft, "odds=3", draft_length=1)
    settings = {"do_sample": True, "temperature": 0.5, "max_new_tokens": 2}
    torch.manual_seed(0)
    output = target.generate(torch.zeros(600, 1).long(), custom_generate=hook, **settings)
    models = [exact_model(model, [0], lambda _, logits: 2 * logits) for model in (draft, target)]
    counts = Counter(map(tuple, output[:, 1:].tolist()))
    assert fit(counts, sequence_law(*models, "odds=3", 1, 2)) > FALSE_ALARM
    assert fit(counts, sequence_law(*models, "lossless", 1, 2)) < FALSE_ALARM


def test_streaming_and_stop_strings(target):
    tokenizer = byte_tokenizer()
    text = tokenizer.decode(target.generate(IDS[1:], max_new_tokens=12)[0, 5:])
    stop = text[4:6]
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    hook = custom_generate(target, "lossless", streamer, stop_strings=stop, tokenizer=tokenizer)
    output = target.generate(IDS[1:], max_new_tokens=12, custom_generate=hook)
    assert "".join(streamer) == tokenizer.decode(output[0, 5:]) == text[: text.index(stop) + 2]


def test_a_model_that_changes_is_packed_again(target):
    settings = {"max_new_tokens": 8, "custom_generate": custom_generate(rule="lossless")}
    before = target.generate(IDS[1:], **settings)
    rows = [int(before[0, 5]), 41]  # one small edit, which leaves every sum as it was
    target.lm_head.weight.data[rows] = target.lm_head.weight.data[rows[::-1]]
    after = target.generate(IDS[1:], **settings)
    assert after.tolist() == target.generate(IDS[1:], max_new_tokens=8).tolist() != before.tolist()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_hook_keeps_no_model_alive(family):
    model = tiny(family, 90)
    model.generate(IDS[1:], max_new_tokens=2, custom_generate=custom_generate())
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    "settings", [{"num_beams": 2}, {"return_dict_in_generate": True, "output_scores": True}]
)
def test_what_is_not_supported_is_refused_and_ends_the_stream(target, settings):
    streamer = TextIteratorStreamer(byte_tokenizer())
    hook = custom_generate(streamer=streamer)
    with pytest.raises(MentoredError, match="does not support"):
        target.generate(IDS[1:], max_new_tokens=2, custom_generate=hook, **settings)
    assert "".join(streamer) == ""


@pytest.mark.parametrize("arguments", [(None,), (3,), ("lookup", "kl"), ("lookup", "kl=1", 3)])
def test_bad_arguments(arguments):
    with pytest.raises(MentoredError):
        custom_generate(*arguments)
