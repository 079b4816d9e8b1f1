"""Score a file of prompts under each format and draft, with one format in memory at a time.

Acceptance and drift are measured on text that the stored weights write, since that is what a
decoder meets. Log-loss is measured on the answers, at temperature 1, if there are any.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from mentored.files.prompts import PromptRow
from mentored.gpu_impl.engine import LOOKUP, SELF, Engine, MethodConfig, Pair, weigher_for
from mentored.measure.tuning import costs
from mentored.measure.tuning.budgets import rules_for
from mentored.measure.tuning.reading import Reader
from mentored.measure.tuning.scoring import Comparisons, Scorer
from mentored.measure.tuning.tally import Tally
from mentored.measure.tuning.texts import Text, Writer
from mentored.spec.errors import MentoredError
from mentored.spec.rules import Rule

STORED = "auto"  # the dtype that keeps the weights as they are stored
_EXACT = (STORED, "float32")


@dataclass(frozen=True)
class Plan:
    open_pair: Callable[[str, str], Pair]  # for a dtype and a draft
    dtypes: Sequence[str]  # the first of each must run; others are left out if they cannot
    drafts: Sequence[str]
    own: Sequence[Rule]  # the user's
    given: dict[str, Any]  # sampling settings
    batch_size: int
    warn: Callable[[str], object]


class Setup(NamedTuple):
    """One format with one draft."""

    dtype: str
    draft: str
    fixed: Tally  # at fixed draft lengths
    auto: Tally  # only its drift is known
    times: costs.RoundTimes


class Survey:
    def __init__(self, plan: Plan, rows: Iterable[PromptRow], count: int | None = None) -> None:
        self.plan, self.skipped = plan, 0
        self.setups: list[Setup] = []  # the first has the first dtype and draft, and every rule
        self.left_out: list[dict[str, str | None]] = []
        self.texts: list[Text] = []
        self.comparisons = Comparisons(rules_for(plan.own, plan.drafts[0], True, True))
        first, *others = plan.dtypes
        self.reference = self._start(first, rows, count)
        if self.settings.sampling.top_k == 1 and not self.settings.sampling.greedy:
            for dtype in others:
                self._leave_out(dtype, None, "top-k 1 hides its drift: use temperature 0")
            others = []
        if self.reference != first:
            self._score_again(first)
        for dtype in others:
            with self._or_leave_out(dtype, None):
                self._score_again(dtype)

    @property
    def rows(self) -> list[PromptRow]:
        return [text.row for text in self.texts if not text.is_answer]

    def _start(self, dtype: str, rows: Iterable[PromptRow], count: int | None) -> str:
        """Write the texts with the stored weights, and return the dtype that stood for them."""
        reference = dtype if dtype in _EXACT else STORED
        pair = self.plan.open_pair(reference, self.plan.drafts[0])
        try:
            pair.target_runner()
        except MentoredError as error:
            if reference == dtype:
                raise
            reference, pair = dtype, self.plan.open_pair(dtype, self.plan.drafts[0])
            pair.target_runner()
            self.plan.warn(f"Drift is from {dtype}, not from the stored weights: {error}")
        runners = [pair.target_runner(), *([] if pair.draft is None else [pair.draft_runner()])]
        if not all(runner.info.rewindable for runner in runners):
            raise MentoredError("these models cannot take back a draft, so no rule applies")
        engine = Engine(pair, MethodConfig.parse("plain"))
        self.settings, self.tokenizer = engine.settings(self.plan.given), pair.tokenizer
        context = min(runner.info.context for runner in runners)
        writer = Writer(engine, self.settings, context, self._skip)
        batches = self._kept(writer.batches(rows, self.plan.batch_size))
        if reference == dtype:
            pairs = self._with_drafts(dtype, pair, self.plan.drafts[0])
            self._score(dtype, pairs, _counted(batches, dtype, count))
            return reference
        reader = Reader(runners[0], {}, self.settings)
        with torch.inference_mode():
            for batch in _counted(batches, reference, count):
                for text in batch:
                    for _ in reader.read(text):  # which keeps what it predicts
                        pass
        return reference

    def _kept(self, batches: Iterable[list[Text]]) -> Iterator[list[Text]]:
        for batch in batches:
            self.texts += batch
            yield batch
        if not self.texts:
            raise MentoredError("none of the prompts can be used")

    def _score_again(self, dtype: str) -> None:
        gc.collect()  # the last format's weights
        size, texts = 2 * self.plan.batch_size, self.texts
        batches = (texts[start : start + size] for start in range(0, len(texts), size))
        alone = self.plan.open_pair(dtype, LOOKUP)
        alone.target_runner()
        pairs = self._with_drafts(dtype, alone, LOOKUP)
        self._score(dtype, pairs, _counted(batches, dtype, len(self.rows)))

    @torch.inference_mode()
    def _score(self, dtype: str, pairs: dict[str, Pair], batches: Iterable[list[Text]]) -> None:
        if not pairs:
            return
        target = next(iter(pairs.values())).target_runner()
        models = {name: pair.draft_runner() for name, pair in pairs.items() if name != LOOKUP}
        first, heads = self.plan.drafts[0], {}
        for rule in self.plan.own:
            if first in pairs and (head := weigher_for(pairs[first], rule)) is not None:
                heads[rule] = head
        rules = {
            name: rules_for(self.plan.own, name, name == first, not self.setups)
            for name in (*pairs, LOOKUP)
        }
        comparisons = None if self.setups else self.comparisons
        scorer = Scorer(Reader(target, models, self.settings), rules, heads, comparisons)
        for batch in batches:
            scorer.add(batch)
        text = self.texts[0].prompt + self.texts[0].tokens[: len(self.texts[0].tokens) // 2]
        for name, pair in tqdm(pairs.items(), "Timing", leave=False, disable=None):
            timed = costs.measure_costs(pair, self.plan.given, text, scorer.laws[name], rules[name])
            self.setups.append(Setup(dtype, name, scorer.fixed[name], scorer.auto[name], timed))

    def _with_drafts(self, dtype: str, opened: Pair, its_draft: str) -> dict[str, Pair]:
        pairs = {}
        for name in self.plan.drafts:
            if (dtype, name) == ("int4", SELF):  # the draft would be the target
                continue
            with self._or_leave_out(dtype, name):
                pair = opened if name == its_draft else opened.with_draft(name)
                if pair.draft is not None:
                    pair.draft_runner()
                pairs[name] = pair
        return pairs

    @contextmanager
    def _or_leave_out(self, dtype: str, draft: str | None) -> Iterator[None]:
        try:
            yield
        except MentoredError as error:
            if dtype == self.plan.dtypes[0] and draft == self.plan.drafts[0]:
                raise
            self._leave_out(dtype, draft, str(error))

    def _leave_out(self, dtype: str, draft: str | None, reason: str) -> None:
        self.left_out.append({"dtype": dtype, "draft": draft, "reason": reason})

    def _skip(self, reason: str) -> None:
        self.skipped += 1
        self.plan.warn(f"Skipped {reason}")


def _counted(batches: Iterable[list[Text]], dtype: str, count: int | None) -> Iterator[list[Text]]:
    title = "Scoring" if dtype == STORED else f"Scoring {dtype}"
    with tqdm(desc=title, total=count, unit="prompt", disable=None) as bar:
        for batch in batches:
            yield batch
            bar.update(sum(not text.is_answer for text in batch))
