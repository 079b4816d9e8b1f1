"""Write JSON test vectors for verifiers in any language.

Each case has exact inputs, uniform draws, the outcome, and the faults that it catches. The file
holds its own JSON Schema, under "schema".
"""

import argparse
import json

from mentored.cli.output import note, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FILE", help="write them there (default: stdout)")


def run(args: argparse.Namespace) -> int:
    from mentored.files.atomic import write_text
    from mentored.proofs_checks.vectors.document import document

    vectors = document()
    text = json.dumps(vectors, indent=1, allow_nan=False)
    if args.output is not None:
        write_text(args.output, text + "\n")
        note(f"Wrote {len(vectors['cases'])} cases to {args.output}")
    if args.json:
        print_json(vectors)
    elif args.output is None:
        print(text)
    return 0
