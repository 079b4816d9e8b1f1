"""Flags and set-up that the commands which load models share."""

import argparse
import math
from typing import TYPE_CHECKING

from mentored.cli.output import note
from mentored.spec.numbers import real_number, whole_number
from mentored.spec.rules import DEFAULT_RULE, Rule

if TYPE_CHECKING:
    from mentored.gpu_impl.engine import Pair

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    models = parser.add_argument_group("models")
    models.add_argument("--target", help=f"a hub name or a folder (default: {DEFAULT_TARGET})")
    models.add_argument(
        "--draft",
        help=f"likewise, or lookup (default: {DEFAULT_DRAFT}; lookup if --target is given)",
    )
    models.add_argument("--device", help="cpu, cuda or mps (default: the best that is here)")
    models.add_argument(
        "--dtype", help="float32, bfloat16, float16 or int8 (default: the weights as stored)"
    )
    models.add_argument("--compile", action="store_true", help="use torch.compile on a GPU")


def add_rule_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rule", help=f"the drift budget: lossless, odds=K, kl=D, ... (default: {DEFAULT_RULE})"
    )
    parser.add_argument(
        "--draft-length",
        type=lambda text: int(text) if text.isascii() and text.isdigit() else text,
        metavar="N",
        help="drafts a round (default: auto)",
    )


def add_sampling_arguments(
    parser: argparse.ArgumentParser, max_new_tokens: int, seed: int | None
) -> "argparse._ArgumentGroup":
    sampling = parser.add_argument_group(
        "sampling", "Unset: what the target's generation config states, else temperature 0.7."
    )
    sampling.add_argument("--max-new-tokens", type=int, default=max_new_tokens, metavar="N")
    sampling.add_argument("--temperature", type=float, metavar="T")
    sampling.add_argument("--top-k", type=int, metavar="K")
    sampling.add_argument("--top-p", type=float, metavar="P")
    sampling.add_argument("--seed", type=int, default=seed)
    sampling.add_argument("--stop", action="append", metavar="TEXT", help="end here (repeatable)")
    sampling.add_argument("--raw", action="store_true", help="skip the chat template")
    sampling.add_argument("--batch-size", type=int, default=8, metavar="N", help="rows at once")
    return sampling


def check_sampling(args: argparse.Namespace, least_tokens: int) -> None:
    """Refuse what can be refused before gigabytes are loaded."""
    whole_number(args.batch_size, "--batch-size", 1, 4096)
    whole_number(args.max_new_tokens, "--max-new-tokens", least_tokens)
    whole_number(args.top_k or 0, "--top-k")
    whole_number(args.seed or 0, "--seed", most=2**64 - 1)
    real_number(args.temperature or 0, "--temperature", most=1e30)
    real_number(args.top_p or 0, "--top-p", most=1)


def model_names(args: argparse.Namespace) -> tuple[str, str]:
    if args.target is None:
        return DEFAULT_TARGET, DEFAULT_DRAFT if args.draft is None else args.draft
    return args.target, "lookup" if args.draft is None else args.draft


def load_pair(args: argparse.Namespace, drafts: bool = True) -> "Pair":
    """The models that the flags name. Weights load when they are first used."""
    target, draft = model_names(args)
    if drafts and args.target is not None and args.draft is None:
        note("No --draft was given, so drafts come from prompt lookup.")
    from mentored.gpu_impl.engine import Pair

    return Pair(target, draft if drafts else None, None, args.device, args.dtype, args.compile)


def drift_promise(rule: Rule, greedy: bool) -> str:
    """How far `rule` lets the output drift from the target, in words."""
    value = float(rule.value)
    if rule.name == "lossless" or (rule.name == "odds" and value == 1):
        return "no drift from the target"
    if rule.name == "odds" and greedy:
        return f"each token is at least 1/{value:g} as likely as the target's best"
    if rule.name == "odds":
        tilt = value * math.log(value) / (value - 1)
        most = tilt - 1 - math.log(tilt)
        return f"odds stay within {value:g}× the target's, KL ≤ {most:.2g} nats a token"
    if rule.name == "lenience":
        return f"no token is more than {1 / value:g}× as likely as under the target"
    if rule.divergence is not None or rule.name in ("boosted", "ensemble"):
        return f"{rule.divergence or 'tv'} from the target ≤ {value:g} a token"
    return "no bound on the drift (--drift measures it)"
