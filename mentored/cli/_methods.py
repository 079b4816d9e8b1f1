"""Flags that choose a decoding method, and what a method's statistics say."""

import argparse
from typing import TYPE_CHECKING

from mentored._spec.rules import parse_rule
from mentored.cli._decoding import drift_promise

if TYPE_CHECKING:
    from mentored.gpu_impl._methods.choice import Choice
    from mentored.gpu_impl._results import Stats


def add_method_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--method", default="speculative", choices=["plain", "speculative"])


def read_choice(args: argparse.Namespace) -> "Choice":
    if args.rule is not None:
        parse_rule(args.rule)  # a misspelt rule should not wait for torch to load
    from mentored.gpu_impl._methods.choice import Choice

    length = "auto" if args.draft_length is None else args.draft_length
    return Choice.parse(args.method, args.rule, length)


def summary(stats: "Stats", tokens: int, choice: "Choice", greedy: bool) -> str:
    """The line under a generated text."""
    parts = [f"{tokens} tokens at {stats.tokens_per_second:.1f} a second"]
    if stats.acceptance is not None:
        parts.append(
            f"{stats.accepted} drafted tokens accepted ({stats.acceptance:.0%} of those judged),"
            f" {stats.tokens_per_round:.1f} tokens a round"
        )
    parts.append(f"{choice.rule}: {drift_promise(choice.rule, greedy)}")
    if stats.kl is not None:
        parts.append(f"measured KL {stats.kl:.2g}")
    return " · ".join(parts)
