"""The tokenizer and chat template in a GGUF file's metadata.

transformers has a reader too, but it splits text wrongly for vocabularies that it does not know.
"""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import transformers
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from mentored.spec.errors import shown


class _Splitting(NamedTuple):
    """How a byte-level vocabulary's text is cut into words, which the file only names."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word that is a token is never built from merges
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # to Unicode's NFC


_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
_CASED = rf"{_LEAD}{_UPPER}*{_LOWER}+", rf"{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN = rf"{_CASED[0]}|{_CASED[1]}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_GPT4O = rf"{_CASED[0]}{_SUFFIX}?|{_CASED[1]}{_SUFFIX}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2,)),
    "smollm": _Splitting((r"\p{N}", _GPT2)),
    "llama-bpe": _Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
    "llama3": _Splitting((_LLAMA3,), whole_words=True, adds_bos=True),
    "dbrx": _Splitting((_LLAMA3,)),
    "smaug-bpe": _Splitting((_LLAMA3,)),
    "qwen2": _Splitting((_QWEN2,), composes=True),
    "deepseek-r1-qwen": _Splitting((_QWEN2,), composes=True),
    "tekken": _Splitting((_TEKKEN,), whole_words=True, adds_bos=True),
    "gpt-4o": _Splitting((_GPT4O,)),
}
# A file has room for few end ids, and llama.cpp knows the rest by their text.
_END_TOKENS = (
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
)
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_SPACE = "▁"


def tokenizer_of(metadata: Mapping[str, Any]) -> Any:
    stated = _stated(metadata)
    kind, splitting = stated.get("model"), _SPLITTINGS.get(stated.get("pre", ""))
    if kind == "llama":
        tokenizer, adds_bos = _sentencepiece(stated), True
    elif kind == "gpt2" and splitting is not None:
        tokenizer, adds_bos = _byte_level(stated, splitting), splitting.adds_bos
    else:
        if "tokens" in stated:
            name = shown(stated.get("pre") if kind == "gpt2" else kind)
            message = f"the GGUF file's tokenizer is of an unknown kind, {name}, and is not used"
            warnings.warn(message, stacklevel=2)
        return None
    tokens = stated["tokens"]
    # Phi-3 drops the white space that follows the marks of a turn.
    strips = kind == "llama" and metadata["general.architecture"] == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=token_type in _SPECIAL,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, token_type in _typed(stated)
            if token_type in (*_SPECIAL, TokenType.USER_DEFINED)
        ]
    )
    ids = {name: stated.get(f"{key}_token_id", -1) for name, key in _NAMED_TOKENS.items()}
    named = {f"{name}_token": tokens[i] for name, i in ids.items() if 0 <= i < len(tokens)}
    if stated.get("add_bos_token", adds_bos) and "bos_token" in named:
        bos = {"id": "bos", "ids": [ids["bos"]], "tokens": [named["bos_token"]]}
        tokenizer.post_processor = TemplateProcessing("bos $A", special_tokens=[bos])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=_chat_template(metadata), **named
    )


def end_ids(metadata: Mapping[str, Any]) -> list[int]:
    stated = _stated(metadata)
    ids = [stated.get(f"{kind}_token_id") for kind in ("eos", "eot", "eom")]
    ids += [
        index
        for index, (token, token_type) in enumerate(_typed(stated))
        if token_type != TokenType.NORMAL and token in _END_TOKENS
    ]
    return [index for index in dict.fromkeys(ids) if index is not None]


def _stated(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}


def _typed(stated: Mapping[str, Any]) -> list[tuple[str, int]]:
    return list(zip(stated.get("tokens", ()), stated.get("token_type", ()), strict=False))


def _byte_level(stated: Mapping[str, Any], splitting: _Splitting) -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(stated["tokens"])}
    merges = [tuple(merge.split(" ")) for merge in stated.get("merges", ())]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(stated: Mapping[str, Any]) -> Tokenizer:
    """It always joins the two neighbours that make the token with the highest score."""
    tokens, scores = stated["tokens"], stated["scores"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(BPE(vocabulary, merges, byte_fallback=True))
    encoding: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if stated.get("add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer = normalizers.Sequence(encoding)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


def _chat_template(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    default = metadata.get("tokenizer.chat_template")
    names = metadata.get("tokenizer.chat_templates", ())
    others = {name: metadata[f"tokenizer.chat_template.{name}"] for name in names}
    return {"default": default, **others} if others and default else default
