"""`draft_length="auto"`: choose each round's source and length, down to none.

Choices rest on each sequence's own acceptance so far and on nominal costs, never on a clock, so
the same seed gives the same text.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from mentored.gpu_impl.drafters.drafter import Drafter, Proposal, kept_drafts
from mentored.gpu_impl.drafters.lookup import LookupDrafter, Match
from mentored.gpu_impl.drafters.model import GoOn, ModelDrafter
from mentored.gpu_impl.drafters.planning import Plan, Planner
from mentored.gpu_impl.models.runner import ModelInfo
from mentored.gpu_impl.request.results import Outcome
from mentored.gpu_impl.request.sequence import Sequence

LONGEST = 15
_MEMORY = 0.997  # a round's evidence fades by this much, so an idle source gets another try
_PRIOR_TRIALS = 3
_MODEL_PRIOR = 0.75
_LOOKUP_PRIORS = {0: 0.0, 1: 0.15, 2: 0.3, 4: 0.55, 8: 0.75}  # by the size of the match
_LEAST_DOUBT = 0.05


@dataclass
class _Rate:
    """A running ratio that starts at `prior`."""

    prior: float
    events: float = 0
    trials: float = 0

    def __float__(self) -> float:
        return (self.events + self.prior * _PRIOR_TRIALS) / (self.trials + _PRIOR_TRIALS)

    def update(self, events: float, trials: float) -> None:
        self.events, self.trials = self.events * _MEMORY + events, self.trials * _MEMORY + trials


@dataclass
class _Record:
    acceptance: _Rate = field(default_factory=lambda: _Rate(_MODEL_PRIOR))
    risk: _Rate = field(default_factory=lambda: _Rate(0.45))  # rejections per unit of doubt
    lookup: dict[int, _Rate] = field(
        default_factory=lambda: {size: _Rate(prior) for size, prior in _LOOKUP_PRIORS.items()}
    )
    match: Match = field(default_factory=lambda: Match(0, []))  # this round's, used or not
    doubts: list[float] = field(default_factory=list)  # of this round's drafts
    by_model: bool = False


class AutomaticDrafter(Drafter):
    def __init__(
        self,
        target: ModelInfo,
        model: ModelDrafter | None,
        lookup: LookupDrafter | None,
        static: bool,
    ) -> None:
        self._model, self._lookup, self._static = model, lookup, static
        self._sources = [source for source in (model, lookup) if source is not None]
        self._costs = Planner(target, model.runner.info if model else None)
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()

    def start(self, sequence: Sequence) -> None:
        self._records[sequence] = _Record()
        for source in self._sources:
            source.start(sequence)

    def propose(self, sequences: list[Sequence]) -> Proposal | None:
        records = [self._records[sequence] for sequence in sequences]
        limits = [min(LONGEST, sequence.room - 1) for sequence in sequences]
        for sequence, record, limit in zip(sequences, records, limits, strict=True):
            record.doubts, record.by_model = [], False
            if self._lookup is not None:
                record.match = self._lookup.match(sequence, limit)
        rates = [float(record.lookup[record.match.size]) for record in records]
        copying = self._costs.plan(rates, [len(r.match.tokens) for r in records], by_model=False)
        if self._model is not None:
            limits = list(map(min, limits, map(self._model.room, sequences)))
            plan = self._costs.plan([float(r.acceptance) for r in records], limits, by_model=True)
            if plan.length and plan.speed > copying.speed:
                for record in records:
                    record.by_model = True
                if self._static:  # asking how sure the draft is would wait for the device
                    return self._model.draft(sequences, [min(n, plan.length) for n in limits])
                return self._model.draft(sequences, limits, self._while_it_pays(records, plan))
        if self._lookup is None:
            return None
        return self._lookup.draft([record.match.tokens[: copying.length] for record in records])

    def advance(self, sequences: list[Sequence], outcomes: list[Outcome]) -> None:
        for sequence, outcome in zip(sequences, outcomes, strict=True):
            record = self._records[sequence]
            kept = kept_drafts(outcome) * record.by_model
            judged = min(kept + 1, outcome.drafted) * record.by_model
            record.acceptance.update(kept, judged)
            record.risk.update(judged - kept, sum(record.doubts[:judged]))
            # Lookup is scored against the text even in rounds that did not use it.
            right = [a.id == b for a, b in zip(outcome.tokens, record.match.tokens, strict=False)]
            run = [*right, False].index(False)
            record.lookup[record.match.size].update(run, min(run + 1, len(right)))
            if self._model is not None and record.by_model:
                self._model.advance([sequence], [outcome])

    def finish(self, sequence: Sequence) -> None:
        for source in self._sources:
            source.finish(sequence)

    def _while_it_pays(self, records: list[_Record], plan: Plan) -> GoOn:
        """Draft on while the chance that one more token is kept is worth that token's cost."""
        rows, survival = len(records), [1.0] * len(records)

        def go_on(confidences: list[float]) -> list[bool]:
            step = len(records[0].doubts) + 1
            now, later = (self._costs.round(rows, rows * n, n) for n in (step, step + 1))
            price = (later - now) * plan.speed / rows
            for row, (record, confidence) in enumerate(zip(records, confidences, strict=True)):
                record.doubts.append(_LEAST_DOUBT + 1 - confidence)
                survival[row] *= max(0, 1 - float(record.risk) * record.doubts[-1])
            return [s * float(r.acceptance) > price for s, r in zip(survival, records, strict=True)]

        return go_on
