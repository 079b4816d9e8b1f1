"""Text under a JSON schema, against jsonschema and against the oracle's exact law."""

import json
from collections import Counter

import jsonschema
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from mentored import Decoder, MentoredError
from mentored.reference import sequence_law
from tests.gpu_impl.toy_tokenizers import KINDS, toy_tokenizer
from tests.gpu_impl.toys import FALSE_ALARM, exact_model, fit, tiny

SCHEMA = {
    "type": "object",
    "properties": {
        "red": {"enum": ["kite", "café"]},
        "hill": {"type": "string", "maxLength": 3},
        "n": {"type": "array", "items": {"$ref": "#/$defs/small"}, "maxItems": 2},
    },
    "required": ["red", "hill", "n"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "minimum": -3, "maximum": 40}},
}


def decoder(kind="byte-level", lookup=False, **options):
    tokenizer = toy_tokenizer(kind)
    # The table is padded, as real models' are.
    shape = {"vocabulary": len(tokenizer) + 5, "eos_token_id": tokenizer.eos_token_id}
    target, draft = (tiny(seed=seed, context=512, **shape) for seed in (0, 1))
    return Decoder(target, "lookup" if lookup else draft, tokenizer=tokenizer, **options)


def assert_valid(results):
    for result in results:
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), SCHEMA)


@pytest.mark.parametrize("kind", KINDS)
def test_random_models_write_valid_json_and_drafts_are_kept(kind):
    results = decoder(kind, draft_length=3).generate_batch(
        ["a red"] * 4, 400, seed=0, rule="odds=8", json_schema=SCHEMA
    )
    assert_valid(results)
    assert all(result.stats.accepted for result in results)


@pytest.mark.parametrize("rule", ["ensemble=1", "tv=1", "acceptance=1", "kl=50", "lenience=1e-9"])
def test_no_budget_lets_an_illegal_draft_through(rule):
    """Lookup knows nothing of the grammar, and this prompt gives it nearly right text to copy."""
    prompt = '{"red": "kites", "hill": "too long", "n": [99, 1, 2]} '
    copying = decoder(lookup=True, draft_length=4, rule=rule)
    results = [copying.generate(prompt, 400, t, seed=0, json_schema=SCHEMA) for t in (0, 1)]
    assert_valid(results)
    assert all(0 < result.stats.acceptance < 1 for result in results)


@pytest.mark.parametrize("options", [{"method": "smc", "draft_length": 3}, {"method": "plain"}, {}])
def test_other_methods_keep_the_schema(options):
    assert_valid(decoder(**options).generate_batch(["a"] * 2, 400, seed=0, json_schema=SCHEMA))


@pytest.mark.parametrize("rule", ["lossless", "odds=3"])
def test_the_law_is_the_rules_on_the_masked_models(rule):
    """Every spelling in tokens counts, even of text that the schema dictates."""
    pieces, texts, eos = ["1", "2", "12", "21", "</s>"], [1, 12, 121, 212], 4
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    target, draft = (tiny(vocabulary=5, seed=seed, eos_token_id=eos) for seed in (2, 3))

    def mask(ids, logits):
        so_far = "".join(pieces[token] for token in ids[0, 1:])
        legal = [any(f"{t}</s>".startswith(so_far + piece) for t in texts) for piece in pieces]
        return logits.masked_fill(~torch.tensor(legal), -torch.inf) if any(legal) else logits

    law = sequence_law(*(exact_model(m, [0], mask) for m in (draft, target)), rule, 2, 4, eos=[eos])
    results = Decoder(target, draft, rule, draft_length=2, tokenizer=tokenizer).generate_batch(
        [[0]] * 600, 4, 1, seed=0, batch_size=200, json_schema={"enum": texts}
    )
    assert fit(Counter(tuple(result.token_ids) for result in results), law) > FALSE_ALARM


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"json_schema": "{}"}, "must be a JSON object"),
        ({"json_schema": {"const": {1}}}, "is not JSON"),
        ({"json_schema": {"type": "text"}}, "Invalid type: text"),
        ({"json_schema": {"$ref": "#"}}, "no text satisfies it"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {}, "eos_token_id": []}, "a token that ends the text"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(settings, cause):
    with pytest.raises(MentoredError, match=cause):
        decoder().generate("a", **settings)
