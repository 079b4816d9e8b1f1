"""Flags that `train` and `tune` share: a file of prompts, and how to continue them."""

import argparse
from typing import Any

from mentored._spec.errors import MentoredError
from mentored._spec.numbers import real_number, whole_number
from mentored.cli import _decoding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--input", required=True, metavar="FILE", help="plain text, JSON Lines or a table"
    )
    _decoding.add_model_arguments(parser)
    sampling = parser.add_argument_group(
        "sampling", "Use what you will generate with. Unset settings are as in generate."
    )
    sampling.add_argument("--max-new-tokens", type=int, default=128, metavar="N")
    sampling.add_argument("--temperature", type=float, metavar="T")
    sampling.add_argument("--top-k", type=int, metavar="K")
    sampling.add_argument("--top-p", type=float, metavar="P")
    sampling.add_argument("--seed", type=int, default=0)
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="end here (repeatable)")
    sampling.add_argument("--raw", action="store_true", help="skip the chat template")
    sampling.add_argument("--batch-size", type=int, default=8, metavar="N")


def settings(args: argparse.Namespace) -> dict[str, Any]:
    """The sampling settings, checked before gigabytes are loaded."""
    if _decoding.model_names(args)[1] == "lookup":
        raise MentoredError("this compares two models, so it cannot use lookup: give a --draft")
    whole_number(args.batch_size, "--batch-size", 1, 4096)
    whole_number(args.max_new_tokens, "--max-new-tokens", least=1)
    whole_number(args.top_k or 0, "--top-k")
    whole_number(args.seed, "--seed", most=2**64 - 1)
    real_number(args.temperature or 0, "--temperature", most=1e30)
    real_number(args.top_p or 0, "--top-p", most=1)
    names = "max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop", "raw"
    return {name: getattr(args, name) for name in names}
