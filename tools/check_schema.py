"""Check structured output on a running server, at a large budget.

    mentored serve --target HuggingFaceTB/SmolLM2-360M-Instruct \\
        --draft HuggingFaceTB/SmolLM2-135M-Instruct --draft-length 4
    python tools/check_schema.py

It fails unless nine answers in ten finish, all of those validate, and drafts were accepted.
Its answers come ten at a time, where `auto` on a few cores would draft nothing.
"""

import argparse
import json
import sys
from collections import Counter

import jsonschema
import openai

ANIMALS = ("cat", "owl", "shark", "bee", "frog", "horse", "crab", "bat", "snake", "swan")
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "legs": {"type": "integer", "minimum": 0},
        "home": {"enum": ["land", "water", "air"]},
    },
    "required": ["name", "legs", "home"],
    "additionalProperties": False,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--rule", default="odds=8")
    parser.add_argument("--each", type=int, default=10, help="answers for each of ten prompts")
    args = parser.parse_args()

    client = openai.OpenAI(base_url=args.url, api_key="none", timeout=3600, max_retries=0)
    counts: Counter[str] = Counter()
    for seed, animal in enumerate(ANIMALS):
        answer = client.chat.completions.create(
            model="any",
            messages=[
                {"role": "user", "content": f"Give a {animal}'s name, legs and home as JSON."}
            ],
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
            max_tokens=64,
            n=args.each,
            seed=seed,
            extra_body={"rule": args.rule},
        )
        counts.update(drafted=answer.timings["draft_n"], tokens=answer.usage.completion_tokens)
        counts.update(accepted=answer.timings["draft_n_accepted"], answers=len(answer.choices))
        for choice in answer.choices:
            if choice.finish_reason == "stop":
                jsonschema.validate(json.loads(choice.message.content), SCHEMA)
                counts.update(finished_and_valid=1)
    print(json.dumps(counts))
    holds = counts["finished_and_valid"] >= 0.9 * counts["answers"] and counts["accepted"] > 0
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
