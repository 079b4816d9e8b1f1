"""The law of text sampled over HTTP, by clients that share passes, against the oracle."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from mentored.reference import sequence_law
from tests.gpu_impl.toys import FALSE_ALARM, exact_model, fit, saved, tiny
from tests.server.servers import serving

LETTERS, PROMPT, LENGTH = "abc", [0, 1, 2, 0, 1], 3


def penalised(ids, logits):
    seen = torch.bincount(ids[0, len(PROMPT) :], minlength=3)
    return logits + torch.tensor([0.5, 0, 0]) - 0.8 * seen


def truncated(ids, logits):
    return transformers.TopKLogitsWarper(2)(ids, logits / 1.5)


# Each client's fields, and the same settings for the oracle's models.
CLIENTS = [
    ({"rule": "lossless"}, None),
    ({"rule": "odds=3"}, None),
    ({"rule": "kl=0.05", "frequency_penalty": 0.8, "logit_bias": {"0": 0.5}}, penalised),
    ({"rule": "odds=2", "temperature": 1.5, "top_k": 2}, truncated),
]


@pytest.fixture(scope="module")
def pair():
    """The draft prefers what the target does not, so rejections are common."""
    draft, target = tiny(seed=1, spread=0.5), tiny(seed=1, spread=0.5)
    draft.lm_head.weight.data *= -0.3
    target.lm_head.weight.data *= 0.3
    return draft, target


@pytest.fixture(scope="module")
def lettered(tmp_path_factory, pair):
    folder = tmp_path_factory.mktemp("law")
    backend = Tokenizer(models.BPE({letter: LETTERS.index(letter) for letter in LETTERS}, []))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template="{{ messages[0].content }}"
    )
    draft, target = (saved(m, folder / str(i), tokenizer) for i, m in enumerate(pair))
    flags = "--draft-length", 2, "--dtype", "float32", "--batch-size", 300, "--temperature", 1
    with serving(folder, "--target", target, "--draft", draft, *flags) as server:
        yield server


def test_each_client_gets_its_own_law(lettered, pair):
    def sample(index):
        texts = Counter()
        for call in range(8):
            answer = lettered.client.completions.create(
                model="any",
                prompt="abcab",
                max_tokens=LENGTH,
                n=100,
                seed=100 * index + call,
                extra_body=CLIENTS[index][0],
            )
            texts.update(tuple(map(LETTERS.index, choice.text)) for choice in answer.choices)
        return texts

    with ThreadPoolExecutor(len(CLIENTS)) as pool:
        samples = list(pool.map(sample, range(len(CLIENTS))))
    for index, (fields, process) in enumerate(CLIENTS):
        exact = (exact_model(model, PROMPT, process) for model in pair)
        law = sequence_law(*exact, fields["rule"], 2, LENGTH)
        fitting = [fit(texts, law) > FALSE_ALARM for texts in samples]
        assert fitting == [other == index for other in range(len(CLIENTS))]


def test_tools_are_refused_where_the_template_ignores_them(lettered):
    with pytest.raises(openai.BadRequestError, match="ignores tools"):
        lettered.client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": "abc"}],
            tools=[{"type": "function", "function": {"name": "f"}}],
        )
