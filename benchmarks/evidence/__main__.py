"""Task accuracy against speed, the most valuable part first. Run it again to resume.

    python -m benchmarks.evidence gsm8k --output DIR --test test.jsonl --train train.jsonl
    python -m benchmarks.evidence sums --output DIR

The tables of whatever has finished go to stdout, in Markdown. docs/evidence.md has the method.
"""

import argparse
from contextlib import suppress

from benchmarks.evidence import tasks
from benchmarks.evidence.parts import PARTS
from benchmarks.evidence.study import Study, UnfinishedError
from mentored import MentoredError
from mentored.cli.decoding import DEFAULT_DRAFT, DEFAULT_TARGET


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if args.task == "gsm8k" and not (args.test and args.train):
        parser.error("gsm8k needs both --test and --train")
    try:
        task = tasks.gsm8k(args.test, args.train) if args.task == "gsm8k" else tasks.sums()
        study = Study(args, task)
        for name, part in PARTS.items():
            if name in args.only:
                with suppress(UnfinishedError):
                    part(study)
    except MentoredError as error:
        parser.error(str(error))
    if study.is_unfinished:
        print("\nTime ran out before the end. Run the same command again to go on.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=["sums", "gsm8k"])
    parser.add_argument("--output", required=True, metavar="DIR")
    parser.add_argument("--test", metavar="FILE", help="GSM8K's test items")
    parser.add_argument("--train", metavar="FILE", help="GSM8K's training items")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts")
    parser.add_argument(
        "--hours", type=float, default=3, help="start nothing after this long; 0 only prints (3)"
    )
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--close-draft", default="self", help="for the part close (self)")
    parser.add_argument("--particles", type=positive, nargs="+", default=[2, 8], help="(2 8)")
    for flag, default, about in (
        ("--items", 300, "test items for the part default"),
        ("--other-items", 24, "of them, for the parts close and head"),
        ("--timed", 24, "of them that run alone and are timed; the rest share passes"),
        ("--block", 8, "timed items that one setting answers before the next takes its turn"),
        ("--tune-prompts", 16, "tuning items to compare the rules on"),
        ("--steps", 25, "of training the head, on the other tuning items; the paper took 100"),
        ("--max-new-tokens", None, "instead of the task's own limit"),
    ):
        parser.add_argument(flag, type=positive, default=default, help=f"{about} (%(default)s)")
    return parser


if __name__ == "__main__":
    main()
