"""The general runner against the tuned one: `python -m benchmarks.general_runner`."""

import argparse
from statistics import fmean
from unittest.mock import patch

from benchmarks.speed.contenders import history
from mentored import Decoder
from mentored.cli.decoding import DEFAULT_DRAFT, DEFAULT_TARGET
from mentored.gpu_impl.models import families
from mentored.measure.bench import PROMPTS
from mentored.measure.intervals import paired_ratio_interval

CONTEXT, NEW_TOKENS = 1000, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--dtype")
    args = parser.parse_args()
    tuned = Decoder(DEFAULT_TARGET, DEFAULT_DRAFT, device="cpu", dtype=args.dtype)
    with patch.object(families, "is_supported", return_value=False):
        general = Decoder(DEFAULT_TARGET, DEFAULT_DRAFT, device="cpu", dtype=args.dtype)
    earlier = history(CONTEXT - 2 * NEW_TOKENS)
    speeds: dict[Decoder, list[float]] = {general: [], tuned: []}
    for turn in range(args.turns):
        chat = [*earlier, {"role": "user", "content": PROMPTS[turn % len(PROMPTS)]}]
        for decoder in list(speeds)[:: 1 if turn % 2 else -1]:
            result = decoder.generate(chat, NEW_TOKENS, seed=turn)
            speeds[decoder].append(result.stats.tokens_per_second)
    slow, fast = map(fmean, speeds.values())
    print(f"general {slow:.1f} and tuned {fast:.1f} tokens/s, at a context of about {CONTEXT}")
    print(f"ratio {slow / fast:.2f}, 95% interval {paired_ratio_interval(*speeds.values())}")


if __name__ == "__main__":
    main()
