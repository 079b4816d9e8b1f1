"""What a target's generation config says about a request that leaves a setting unset."""

import warnings
from typing import Any

INHERITED = (
    *("max_new_tokens", "min_new_tokens", "min_length", "eos_token_id", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p"),
    *("typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids", "sequence_bias"),
    *("suppress_tokens", "begin_suppress_tokens"),
)
# The others that would change transformers' text, with the value at which each does nothing.
_UNUSED = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("remove_invalid_values", "token_healing"), False),
    **dict.fromkeys(("max_length", "max_time", "top_h", "dola_layers", "watermarking_config")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids")),
    **dict.fromkeys(("exponential_decay_length_penalty", "constraints")),
}


def stated_settings(config: Any) -> dict[str, Any]:
    """The settings that `config` states. It warns of those that are not honoured."""
    unused = [n for n, idle in _UNUSED.items() if getattr(config, n, None) not in (None, idle)]
    if unused:
        warnings.warn(
            f"the target's generation config sets {', '.join(unused)}, which mentored does not use",
            stacklevel=2,
        )
    return {name: v for name in INHERITED if (v := getattr(config, name, None)) is not None}
