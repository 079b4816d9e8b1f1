"""Small real tokenizers of each kind, with chat templates in the styles of real models."""

import json
from functools import cache

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

KINDS = ("byte-level", "sentencepiece", "metaspace")
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<think>", "</think>"]
CORPUS = ["a red kite flew over the red hill", "def f():\n    return  1", "naïve café €5 €6"]

TEMPLATES = {
    "thinking": (
        "{{ bos_token }}{% if tools %}<|turn|>tools {{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    ),
    # No generation prompt, and the first message changes once another follows the user's.
    "instruct": (
        "{{ bos_token }}{% if messages[-1].role == 'user' %}Be kind. {% endif %}"
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
        "{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
    ),
    # It reads parts itself, and closes a finished chat with EOS.
    "parts": (
        "{% for m in messages %}<|turn|>{{ m.role }}: {% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}.{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant: {% else %}{{ eos_token }}{% endif %}"
    ),
}


@cache
def toy_tokenizer(kind, template=None):
    """Each adds a BOS. The two SentencePiece kinds fall back on bytes, and differ in decoder."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind != "byte-level"))
    if kind == "byte-level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        llama = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(
            [*llama, decoders.Strip(" ", 1, 0)]
            if kind == "sentencepiece"
            else [decoders.ByteFallback(), decoders.Metaspace(prepend_scheme="first")]
        )
        options = {}
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(show_progress=False, **options))
    if kind != "byte-level":
        tokenizer = _with_byte_tokens(tokenizer)
    tokenizer.add_special_tokens(SPECIAL)
    bos = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATES.get(template),
    )


def _with_byte_tokens(tokenizer):
    state = json.loads(tokenizer.to_str())
    vocabulary = state["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    return Tokenizer.from_str(json.dumps(state))
