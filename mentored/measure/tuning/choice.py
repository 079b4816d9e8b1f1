"""Which settings keep the limit, which deserve a real run, and which need more prompts."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scipy.special import stdtrit

from mentored.gpu_impl.engine import LOOKUP
from mentored.measure.tuning.rows import SETTING, Options, Row

_FINAL_SETUPS = 2
_WORTH_ASKING = 1.03  # a smaller gain in speed is within the noise of timing
_MOST_PROMPTS = 10**6


class Choice(NamedTuple):
    options: Sequence[Options]
    limit: float  # the greatest rise in log-loss, as a share

    def best(self, draft: str | None = None) -> Row:
        """By prediction, for one draft or for any. If none keeps the limit, the safest."""
        options = [each for each in self.options if draft in (None, each.plain["draft"])]
        # Of equally fast rows the first wins, and plain decoding should load no draft.
        options.sort(key=lambda each: each.plain["draft"] != LOOKUP)
        rows = (row for each in options for row in (each.plain, *each.fixed))
        return _fastest(rows) or self.safest(draft)

    def safest(self, draft: str | None = None) -> Row:
        """`lossless` in the first format."""
        options = [each for each in self.options if draft in (None, each.plain["draft"])]
        dtype = options[0].plain["dtype"]
        rows = (r for each in options for r in (each.plain, each.rows[0]) if r["dtype"] == dtype)
        return max(rows, key=lambda row: row["speedup"])

    def finalists(self) -> list[Row]:
        """The best row, and the best fixed and `auto` rows of the fastest formats and drafts."""
        ranked = []
        for each in self.options:
            if fixed := _fastest(each.fixed):
                ranked.append((fixed, _fastest(each.auto), each.plain))
        ranked.sort(key=lambda rows: -rows[0]["speedup"])
        found = [self.best()]
        for fixed, auto, plain in ranked[:_FINAL_SETUPS]:
            if fixed["speedup"] > plain["speedup"] and fixed not in found:
                found.append(fixed)
            if auto is not None:
                found.append(auto)
        return found

    def undecided(self, speedup: float, prompts: int) -> Row | None:
        """Of the faster rows that may or may not keep the limit, the one soonest settled."""
        found = []
        for row in (row for each in self.options for row in (each.plain, *each.fixed)):
            change, interval = row["nll_change"], row["nll_change_interval"]
            if change is None or row["speedup"] < _WORTH_ASKING * speedup or row["eligible"]:
                continue
            if interval is None or interval[0] <= self.limit:
                more = interval and more_prompts(change, interval[1], prompts, self.limit)
                about = {name: row[name] for name in (*SETTING, "speedup")}
                found.append(
                    (change > self.limit, more or math.inf, about | {"more_prompts": more})
                )
        return min(found, key=lambda entry: entry[:2])[2] if found else None


def more_prompts(mean: float, top: float, prompts: int, limit: float) -> int | None:
    """How many more like these would narrow the interval until it leaves out `limit`."""
    spread = (top - mean) * math.sqrt(prompts) / stdtrit(prompts - 1, 0.975)

    def settles(more: int) -> bool:
        margin = stdtrit(prompts + more - 1, 0.975) * spread / math.sqrt(prompts + more)
        return bool(margin < abs(limit - mean))

    more = bisect_left(range(_MOST_PROMPTS), True, lo=1, key=settles)
    return more if more < _MOST_PROMPTS else None


def _fastest(rows: Iterable[Row]) -> Row | None:
    """Of those that keep the limit."""
    return max((row for row in rows if row["eligible"]), key=lambda r: r["speedup"], default=None)
