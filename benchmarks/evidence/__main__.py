"""Task accuracy against speed, for every way to decode. Run it again to resume.

    python -m benchmarks.evidence sums --output DIR
    python -m benchmarks.evidence gsm8k --output DIR --test test.jsonl --train train.jsonl

The tables go to stdout, in Markdown. docs/evidence.md has the method.
"""

import argparse

from benchmarks.evidence import tables, tasks
from benchmarks.evidence.study import NAMES, Study
from mentored import MentoredError
from mentored.cli.decoding import DEFAULT_DRAFT, DEFAULT_TARGET


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=["sums", "gsm8k"])
    parser.add_argument("--output", required=True, metavar="DIR")
    parser.add_argument("--test", metavar="FILE", help="GSM8K's test items")
    parser.add_argument("--train", metavar="FILE", help="GSM8K's training items")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES, help="beside lossless")
    parser.add_argument("--head", metavar="DIR", help="use this head, and train none")
    parser.add_argument("--target", default=DEFAULT_TARGET)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--dtype", default="auto")
    for flag, default, about in (
        ("--items", 200, "test items"),
        ("--timed", 6, "of them, also run one at a time for speed"),
        ("--tune-prompts", 16, "tuning items to compare the rules on"),
        ("--steps", 30, "of training the head, on the other tuning items"),
        ("--draft-length", 3, "drafts a round"),
        ("--particles", 4, "for SMC"),
        ("--batch-size", 8, "prompts at once"),
        ("--max-new-tokens", None, "instead of the task's own limit"),
    ):
        parser.add_argument(flag, type=positive, default=default, help=f"{about} (%(default)s)")
    args = parser.parse_args()
    if args.task == "gsm8k" and not (args.test and args.train):
        parser.error("gsm8k needs both --test and --train")
    try:
        task = tasks.gsm8k(args.test, args.train) if args.task == "gsm8k" else tasks.sums()
        study = Study(args, task)
        tables.print_equal_kl(task.name, study.tuned)
        answers = study.answers([name for name in NAMES if name in (tables.BASELINE, *args.only)])
        tables.print_accuracy(f"{task.name}, with {study.static_rule}", answers, study.timings())
    except MentoredError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
