"""Check a verifier against mentored's test vectors, with the standard library alone.

    mentored vectors --output vectors.json
    python check_vectors.py vectors.json

Put your engine's verifier in place of `verify`, and say in `supported` which cases it takes.
"""

import json
import math
import sys
from itertools import accumulate


def supported(case):
    return case["rule"] == "lossless" and case["verification"] == "token"


def verify(tokens, draft, target, uniforms, last_uniform):
    """Lossless verification. Returns the number of drafts kept, and the token after them."""
    if any(math.isnan(mass) for row in target for mass in row):
        raise ValueError("the target has a NaN")
    kept, weights = len(tokens), target[-1]
    for position, (token, p, q) in enumerate(zip(tokens, draft, target, strict=False)):
        if uniforms[position] * p[token] >= q[token]:
            kept, weights = position, [max(0, b - a) for a, b in zip(p, q, strict=True)]
            break
    bar = last_uniform * sum(weights)
    return kept, next(token for token, total in enumerate(accumulate(weights)) if total > bar)


def outcome(case):
    target = [[math.nan if mass is None else mass for mass in row] for row in case["target"]]
    try:
        accepted, next_token = verify(
            case["draft_tokens"], case["draft"], target, case["uniforms"], case["last_uniform"]
        )
    except ValueError:
        return None
    return {"accepted": accepted, "next_token": next_token}


def main(path):
    with open(path, encoding="utf-8") as file:
        vectors = json.load(file)
    if vectors["version"] != 1:
        sys.exit(f"these vectors have version {vectors['version']}, not 1")
    cases = list(filter(supported, vectors["cases"]))
    failed = [case for case in cases if outcome(case) != case["outcome"]]
    for case in failed:
        print(f"{case['id']}: expected {case['outcome']}, got {outcome(case)}")
        print(f"  suspect: {', '.join(case['catches'])}")
    print(f"{len(cases) - len(failed)} of {len(cases)} cases passed")
    return 1 if failed or not cases else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
