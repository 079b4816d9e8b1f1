"""Run the few best settings for real: their speed, their time for an answer, and their accuracy."""

import gc
from collections.abc import Sequence
from contextlib import closing
from statistics import fmean
from typing import NamedTuple

from tqdm import tqdm

from mentored.files.prompts import PromptRow
from mentored.gpu_impl.engine import Engine, MethodConfig, Result
from mentored.measure.accuracy import accuracy_fields
from mentored.measure.intervals import Ratios
from mentored.measure.paired import answer_each
from mentored.measure.tuning.rows import Row, setting
from mentored.measure.tuning.survey import Plan
from mentored.training.rewards import Reward, suited_to

UNCHECKED_PROMPTS = 16  # 8 gave a speed only to within 9%; accuracy needs every answer


class Trial(NamedTuple):
    row: Row  # the prediction's, with what was measured in its place
    sample: Result


class Trials(NamedTuple):
    prompts: Sequence[PromptRow]
    check: Reward | None

    @classmethod
    def on(cls, rows: Sequence[PromptRow], count: int | None) -> "Trials":
        """Answers are checked if they are numbers, or a few words long."""
        answered = [row for row in rows if row.answer is not None]
        if answered and (reward := suited_to([row.answer or "" for row in answered])).binary:
            return cls(answered[:count], reward)
        return cls(rows[: UNCHECKED_PROMPTS if count is None else count], None)

    def run(self, plan: Plan, rows: Sequence[Row], plain_speed: float) -> list[Trial]:
        """Accuracy is compared with that of the first row."""
        trials, first = [], None
        for number, row in enumerate(rows, 1):
            gc.collect()  # the last setting's weights
            results = self._answers(plan, row, f"Running setting {number} of {len(rows)}")
            fields = _measured(results, plain_speed)
            if self.check is not None:
                pairs = zip(results, self.prompts, strict=True)
                right = [bool(self.check(result.text, prompt.answer)) for result, prompt in pairs]
                first = first or right
                fields |= accuracy_fields(right, first)
            trials.append(Trial(row | fields, results[0]))
        return trials

    def _answers(self, plan: Plan, row: Row, title: str) -> list[Result]:
        """On models of its own, so that no setting finds a prompt that another has read."""
        dtype, draft, rule, length = setting(row)
        config = MethodConfig.parse(rule=rule, draft_length=length)
        with closing(Engine(plan.open_pair(dtype, draft), config)) as engine:
            warm_up = engine.settings({"max_new_tokens": 8, "seed": 0}, inherit=False)
            engine.complete([engine.prepare([0], warm_up)])
            answers = answer_each(engine, plan.given, ((p.index, p.prompt) for p in self.prompts))
            return list(tqdm(answers, title, len(self.prompts), unit="prompt", disable=None))


def decoding_seconds(result: Result) -> float:
    return result.stats.seconds


def _measured(results: list[Result], plain_speed: float) -> Row:
    speed, acceptance, whole = Ratios(), Ratios(), Ratios()
    for result in results:
        origins, seconds = [token.origin for token in result.tokens], decoding_seconds(result)
        speed.add(len(origins), seconds)
        acceptance.add(origins.count("drafted"), len(origins) - origins.count("bonus"))
        whole.add(result.stats.prompt_seconds + seconds)
    return {
        **acceptance.estimate().fields("acceptance"),
        **speed.estimate().fields("tokens_per_second"),
        "speedup": (speed.estimate().value or 0) / plain_speed,
        **whole.estimate().fields("seconds_per_answer"),
        "tokens_per_answer": fmean(len(result.tokens) for result in results),
        "cut_short": sum(result.finish_reason == "length" for result in results),
    }
