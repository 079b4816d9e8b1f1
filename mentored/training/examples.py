"""The rows that a head is trained and judged on."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np

from mentored.files.paths import PathLike
from mentored.files.prompts import PromptRow, read_prompts
from mentored.spec.errors import MentoredError, shown
from mentored.training.rewards import BUILT_IN, Reward, has_clear_number, suited_to

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 100


def read_examples(path: PathLike, reward: Reward | None) -> tuple[list[PromptRow], Reward]:
    """Every row, and the reward: one that suits the answers, if none is given."""
    rows = list(read_prompts(path))
    for row in rows:
        if row.error:
            raise MentoredError(f"{path}, {row.error}")
        if row.answer is None and (reward is None or reward.name in BUILT_IN):
            raise MentoredError(
                f"{path}, line {row.line}: there is no answer. Give each prompt one, or judge"
                " texts with --reward MODULE:FUNCTION"
            )
    reward = reward or suited_to([row.answer or "" for row in rows])
    for row in rows:
        if reward is BUILT_IN["number"] and not has_clear_number(row.answer or ""):
            raise MentoredError(
                f"{path}, line {row.line}: the answer {shown(row.answer)} has no number that is"
                " clear. Write it as in -1234.5, or compare texts with --reward exact"
            )
    return rows, reward


def split(
    rows: Sequence[PromptRow], held_out: int | None, seed: int
) -> tuple[list[PromptRow], list[PromptRow]]:
    """Rows to train on, and one row each for `held_out` prompts that training never sees."""
    by_prompt = {json.dumps(row.prompt): row for row in rows}
    if held_out is None:
        share = max(1, round(_HELD_OUT_SHARE * len(by_prompt)))
        held_out = min(share, _MOST_HELD_OUT, len(by_prompt) - 1)
    if held_out >= len(by_prompt):
        raise MentoredError(
            f"holding out {held_out} of {len(by_prompt)} different prompts leaves none to train on"
        )
    prompts = list(by_prompt)
    chosen = np.random.default_rng(seed).permutation(len(prompts))[:held_out]
    apart = {prompts[index]: by_prompt[prompts[index]] for index in sorted(chosen)}
    return [row for row in rows if json.dumps(row.prompt) not in apart], list(apart.values())


def digest(rows: Sequence[PromptRow]) -> str:
    content = json.dumps([(row.prompt, row.answer) for row in rows], sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:16]
