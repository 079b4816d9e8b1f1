"""GGUF files, against the transformers model that each was written from."""

import io

import gguf
import pytest
import sentencepiece
import torch
from gguf import TokenType
from transformers import PreTrainedTokenizerFast

from mentored import Decoder, MentoredError
from mentored.gpu_impl.loading.identity import Identity
from mentored.gpu_impl.loading.sources import Source, load_tokenizer
from tests.gpu_impl.gguf_files import described, write_gguf
from tests.gpu_impl.models.test_runners import LLAMA3, VOCABULARY, YARN, logits_of, runner_of
from tests.gpu_impl.paths import take
from tests.gpu_impl.toy_tokenizers import CORPUS
from tests.gpu_impl.toys import assert_greedy, saved, tiny

IDS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]
TEXTS = [*CORPUS, "  It's 12345 o'clock,\r\n\n\tÜber 東京 🪁!  ", "a"]
TIED = {"tie_word_embeddings": True}
GEMMA = TIED | {"query_pre_attn_scalar": 8}  # which a file leaves out, as the size of a head
QWEN = {"use_sliding_window": False, "layer_types": None}


@torch.inference_mode()
def assert_same_logits(runner, model, tolerance=2e-4):
    expected = model(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(logits_of(runner, IDS), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("path", ["native", "general"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", TIED | {"rope_parameters": LLAMA3}),
        ("qwen2", QWEN | {"rope_parameters": YARN}),
        ("qwen3", QWEN),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("gemma", TIED),
        ("gemma2", GEMMA | {"attn_logit_softcapping": 1.0, "_attn_implementation": "eager"}),
        ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "layer_types": None}),
    ],
)
def test_each_architecture(family, options, path, tmp_path, monkeypatch):
    model = tiny(family, VOCABULARY, **options)
    file = write_gguf(model, tmp_path / "model.gguf")
    assert_same_logits(runner_of(file, take(path, monkeypatch)), model)


@pytest.mark.parametrize(
    ("block_type", "path", "dtype", "kernels", "tolerance"),
    [
        ("Q8_0", "native", None, "q8 weights", 2e-3),
        ("Q5_1", "native", None, "q8+offset weights", 2e-3),
        ("Q4_0", "native", None, "q4 weights", 0.05),  # whose inputs have 8 bits
        ("Q4_1", "native", None, "q4+offset weights", 0.05),
        ("Q4_1", "native", "float32", "float32 inputs", 2e-4),
        ("Q4_0", "torch", None, "float32 inputs", 2e-4),
    ],
)
def test_a_quantised_file_is_the_model_of_its_rounded_weights(
    block_type, path, dtype, kernels, tolerance, tmp_path, monkeypatch
):
    model = tiny(vocabulary=VOCABULARY, hidden_size=64, intermediate_size=96, spread=0.1)
    file = write_gguf(model, tmp_path / "model.gguf", block_type)
    kind = gguf.GGMLQuantizationType[block_type]
    for weight in model.parameters():
        if weight.ndim == 2:
            rounded = gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind)
            weight.data = torch.from_numpy(rounded)
    runner = runner_of(file, take(path, monkeypatch), dtype)
    assert kernels in runner.info.kernels
    assert_same_logits(runner, model, tolerance)


def test_a_file_is_a_target_or_a_draft_whatever_its_name(tmp_path):
    model = tiny(vocabulary=12, seed=1)
    target = write_gguf(model, tmp_path / "sha256-0123")
    draft = write_gguf(tiny(vocabulary=12, intermediate_size=64), tmp_path / "d.GGUF", "Q4_0")
    assert_greedy(target, model, draft)
    folder = Source(saved(model, tmp_path / "folder"), "target")
    assert Identity.of(Source(target, "target")).fingerprint == Identity.of(folder).fingerprint


def test_a_file_in_parts(tmp_path):
    model = tiny(vocabulary=VOCABULARY)
    write_gguf(model, tmp_path / "model.gguf", split_max_tensors=8)
    first, *_, last = sorted(tmp_path.glob("*.gguf"))
    assert_same_logits(runner_of(first), model)
    last.unlink()
    with pytest.raises(MentoredError, match=f"no file '{last.name}'"):
        Decoder(first)


@pytest.mark.hub
def test_a_byte_level_tokenizer(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = PreTrainedTokenizerFast.from_pretrained(name)  # just as tokenizer.json has it
    file = write_gguf(tiny(), tmp_path / "a.gguf", metadata=described(theirs, "smollm"))
    ours = load_tokenizer(file)
    assert (ours.chat_template, ours.eos_token) == (theirs.chat_template, theirs.eos_token)
    for text in [*TEXTS, f"a{theirs.eos_token} b"]:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text


def test_a_sentencepiece_tokenizer(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(len(theirs))
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, TokenType.CONTROL, *[TokenType.BYTE] * 256]
    stated = {
        "model": "llama",
        "tokens": [theirs.id_to_piece(i) for i in ids],
        "scores": [theirs.get_score(i) for i in ids],
        "token_type": [int(kinds[i] if i < len(kinds) else TokenType.NORMAL) for i in ids],
        "bos_token_id": theirs.bos_id(),
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in stated.items()}
    ours = load_tokenizer(write_gguf(tiny(), tmp_path / "a.gguf", metadata=metadata))
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


def test_a_files_own_settings_and_ends_and_an_unknown_tokenizer(tmp_path):
    metadata = {
        "general.sampling.temp": 0.7,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "novel",
        "tokenizer.ggml.tokens": ["<eos>", "</s>", "<|eot_id|>"],
        "tokenizer.ggml.token_type": [1, 3, 3],
        "tokenizer.ggml.eos_token_id": 1,
    }
    source = Source(write_gguf(tiny(), tmp_path / "a.gguf", metadata=metadata), "target")
    settings = source.generation_config()
    assert (settings.temperature, settings.eos_token_id) == (0.7, [1, 2])
    with pytest.warns(UserWarning, match="unknown kind, 'novel'"):
        assert source.tokenizer() is None


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"llama.expert_count": 8}, "'llama' with experts"),
        ({"general.type": "adapter"}, "holds an 'adapter'"),
        ({"llama.block_count": 3}, "lacks the weight blk.2"),
        ({"llama.block_count": 1}, "has the weight 'blk.1"),
        ({"llama.embedding_length": None}, "metadata lacks embedding_length"),
        ({"llama.feed_forward_length": 48}, r"is \[40, 32\], but .* \[48, 32\]"),
        ({"llama.rope.scaling.type": "novel"}, "rotary scaling is 'novel'"),
    ],
)
def test_a_file_that_cannot_run_is_refused_by_name(metadata, message, tmp_path):
    with pytest.raises(MentoredError, match=message):
        Decoder(write_gguf(tiny(), tmp_path / "a.gguf", metadata=metadata))


@pytest.mark.parametrize("kept", [0, 10, 200, -500])
def test_a_file_that_is_cut_short(kept, tmp_path):
    write_gguf(tiny(), file := tmp_path / "a.gguf")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(MentoredError, match="cut short" if kept else "not a GGUF file"):
        Decoder(file)
