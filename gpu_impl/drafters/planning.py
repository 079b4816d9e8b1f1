"""How many tokens to draft, from nominal costs and never from a clock."""

from typing import NamedTuple

from mentored.gpu_impl.models.runner import ModelInfo

_MARGIN = 1.04  # drafting must promise this much over plain decoding, as costs are only nominal
_SECONDS_PER_ENTRY = {"cpu": 1e-8}  # to sample and verify one entry of one law


class Plan(NamedTuple):
    speed: float  # tokens a nominal second, over the batch
    length: int


class Planner:
    """Nominal seconds of a round."""

    def __init__(self, target: ModelInfo, draft: ModelInfo | None) -> None:
        self._target, self._draft = target, draft
        self._per_law = target.vocabulary * _SECONDS_PER_ENTRY.get(target.device.type, 1e-10)

    def round(self, rows: int, drafts: int, steps: int) -> float:
        """For `drafts` tokens in all, of which the draft model makes its share in `steps`."""
        drafting = steps * self._draft.cost(rows) if self._draft else 0
        return self._target.cost(rows + drafts) + drafting + drafts * self._per_law

    def plan(self, acceptances: list[float], limits: list[int], by_model: bool) -> Plan:
        """The best length, if each row's drafts are kept independently."""
        rows = len(limits)
        best, tokens, drafts = Plan(_MARGIN * rows / self.round(rows, 0, 0), 0), float(rows), 0
        for length in range(1, max(limits) + 1):
            going = [a for a, limit in zip(acceptances, limits, strict=True) if limit >= length]
            tokens += sum(a**length for a in going)
            drafts += len(going) if self._target.skips_padding else rows
            best = max(best, Plan(tokens / self.round(rows, drafts, length * by_model), length))
        return best
