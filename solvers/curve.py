"""The curve of optimal clamps in float64."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mentored.solvers.breakpoints import tabulate
from mentored.solvers.divergences import Generator, as_generator
from mentored.solvers.inputs import Array, pair, parameter
from mentored.solvers.roots import EPSILON, last_within
from mentored.solvers.solution import Solution
from mentored.spec.errors import MentoredError

_REACH_SLACK = 1e-12  # an acceptance this far past the end is rounding, not a mistake


class Breakpoint(NamedTuple):
    """`mentored.reference.Breakpoint`, in floats."""

    a: float
    b: float
    acceptance: float
    target_above: float
    target_below: float


class _Point(NamedTuple):
    gain: float
    high: float
    low: float

    def toward(self, end: "_Point", t: float) -> "_Point":
        if t <= 0:
            return self
        if t >= 1:
            return end
        high = self.high + t * (end.high - self.high) if end.high < math.inf else math.inf
        low = end.low + (1 - t) * (self.low - end.low)
        return _Point(self.gain + t * (end.gain - self.gain), high, min(low, self.low))


class _Costs(NamedTuple):
    f: Generator
    inner: Array  # Σ q f(p/q) over the tokens that are not clamped, at each breakpoint
    totals: Array


class Curve:
    """`mentored.reference.Curve` in float64: the same methods, with floats and numpy arrays."""

    def __init__(self, draft: object, target: object, *, beyond_support: bool = False) -> None:
        if not isinstance(beyond_support, bool):
            raise MentoredError("beyond_support must be True or False")
        self.draft, self.target = pair(draft, target)
        self._table = table = tabulate(self.draft, self.target, beyond_support)
        self._last = len(table.gains) - 1
        self._lossless = float(np.minimum(self.draft, self.target).sum())
        self._reach = 1.0 if beyond_support else max(0.0, 1 - table.outside)
        self._costs: dict[object, _Costs] = {}

    @cached_property
    def breakpoints(self) -> tuple[Breakpoint, ...]:
        table = self._table
        above, below = self._met()
        acceptances = np.minimum(self._lossless + table.gains, self._reach)
        acceptances[table.gains == table.gains[-1]] = self._reach
        columns = [table.highs - 1, 1 - table.lows, acceptances]
        columns += [table.upper.beyond[above], table.lower.beyond[below]]
        rows = np.column_stack(columns).tolist()
        return tuple({(row[0], row[1]): Breakpoint(*row) for row in rows}.values())

    def at_acceptance(self, acceptance: object) -> Solution:
        """The π nearest the target that accepts at least this often."""
        return self._solution(self._locate(acceptance)[1])

    def at_a(self, a: object) -> Solution:
        high = 1 + parameter(a, "a")
        start, end = self._segment(int(self._table.highs.searchsorted(high, "right")) - 1)
        return self._solution(start.toward(end, _share(start.high, high, end.high)))

    def at_b(self, b: object) -> Solution:
        low = 1 - parameter(b, "b", 0, 1)
        start, end = self._segment(self._last - int(self._rising_lows.searchsorted(low)))
        return self._solution(start.toward(end, _share(start.low, low, end.low)))

    def at_odds(self, odds: object) -> Solution:
        odds = parameter(odds, "odds", 1)
        start, end = self._segment(int(self._odds.searchsorted(odds, "right")) - 1)
        spare, over = odds * start.low - start.high, end.high - odds * end.low
        if start == end or spare <= 0 or over == math.inf:
            return self._solution(start)
        if over <= 0:
            return self._solution(end)
        point = start.toward(end, spare / (spare + over))
        # Near b = 1 the interpolated low has lost its digits, and high has not.
        return self._solution(point._replace(low=min(1.0, point.high / odds)))

    def at_budget(self, name: object, budget: object, *, approximate: bool = False) -> Solution:
        """The π that accepts most within D_f(π‖q) ≤ budget; `approximate` goes by `band`."""
        limit = parameter(budget, "the budget")
        with np.errstate(all="ignore"):
            if approximate:
                f = as_generator(name)
                index = bisect_right(
                    range(1, self._last + 1), limit, key=lambda i: self._band(f, i)(self._at(i))[1]
                )
                band = self._band(f, index)
                point = _last_within(lambda at: band(at)[1], limit, *self._segment(index))
            else:
                f, inner, totals = self._costs_of(name)
                index = max(0, int(totals.searchsorted(limit, "right")) - 1)
                cost = self._cost(f, index, inner.item(index))
                point = _last_within(cost, limit, *self._segment(index))
        return self._solution(point)

    def divergence(self, name: object, acceptance: object) -> float:
        """D_f(P), the least divergence at this acceptance."""
        index, point = self._locate(acceptance)
        with np.errstate(all="ignore"):
            f, inner, _ = self._costs_of(name)
            return self._cost(f, index, inner.item(index))(point)

    def band(self, name: object, acceptance: object) -> tuple[float, float]:
        """The least and greatest values that the paper's (31) allows D_f(P)."""
        index, point = self._locate(acceptance)
        with np.errstate(all="ignore"):
            return self._band(as_generator(name), index)(point)

    @cached_property
    def _odds(self) -> Array:
        with np.errstate(all="ignore"):
            return self._table.highs / self._table.lows

    @cached_property
    def _rising_lows(self) -> Array:
        return self._table.lows[::-1].copy()

    def _met(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """The last ratio of each side that each breakpoint has met."""
        return self._table.met, np.arange(self._last + 1) - self._table.met

    def _at(self, index: int) -> _Point:
        table = self._table
        return _Point(table.gains.item(index), table.highs.item(index), table.lows.item(index))

    def _segment(self, index: int) -> tuple[_Point, _Point]:
        return self._at(index), self._at(min(index + 1, self._last))

    def _locate(self, acceptance: object) -> tuple[int, _Point]:
        wanted = parameter(acceptance, "the acceptance", 0, 1)
        if wanted > self._reach + _REACH_SLACK:
            raise MentoredError(
                f"an acceptance of {wanted} is out of reach: the target rules out"
                f" {self._table.outside:.6g} of the draft's mass, so the most is {self._reach}"
            )
        gain = wanted - self._lossless
        if gain <= 0 and wanted < 1:
            return 0, self._at(0)
        index = int(self._table.gains.searchsorted(gain, "right")) - 1
        index = self._last if wanted >= self._reach else index
        start, end = self._segment(index)
        return index, start.toward(end, _share(start.gain, gain, end.gain))

    def _solution(self, at: _Point) -> Solution:
        finished = at.gain >= self._table.gains.item(self._last)
        acceptance = self._reach if finished else min(self._lossless + at.gain, self._reach)
        build = partial(self._clamped, at)
        return Solution(self.draft, self.target, acceptance, at.high - 1, 1 - at.low, build)

    def _clamped(self, at: _Point) -> Array:
        p, q = self.draft, self.target
        if at.high < math.inf:
            # Comparing ratios leaves a token on a bound at exactly p, with no residual.
            with np.errstate(invalid="ignore", divide="ignore"):
                ratios = p / q
            pi = np.where(ratios < at.low, at.low * q, p)
            return np.where(ratios > at.high, at.high * q, pi)
        return np.where(
            q > 0, np.maximum(p, at.low * q), p * self._strayed(at) / self._table.outside
        )

    def _strayed(self, at: _Point) -> float:
        """The mass that π puts where the target has none."""
        return float(at.gain - self._table.upper.gains[-1]) if at.high == math.inf else 0.0

    def _costs_of(self, name: object) -> _Costs:
        key = name if callable(name) else as_generator(name)
        if key not in self._costs:
            f, table = as_generator(name), self._table
            inner, totals = np.zeros((2, self._last + 1))
            counts = self._met()
            for side, bounds, count in zip(
                table[:2], (table.highs, table.lows), counts, strict=True
            ):
                terms = side.masses * f.centred(side.ratios)
                inner += terms.cumsum()[count]
                mass = side.beyond[count]
                totals += mass * f.centred(np.where(mass > 0, bounds, 1.0))
            if table.highs[-1] == math.inf:
                strayed = table.gains - table.upper.gains[-1]
                totals += np.where(table.highs == math.inf, strayed * f.far(), 0)
            self._costs[key] = _Costs(f, inner, totals + inner)
        return self._costs[key]

    def _clamped_masses(self, index: int) -> tuple[float, float]:
        """q(A) and q(B) along a segment."""
        table = self._table
        met = table.met.item(index)
        return table.upper.beyond.item(met), table.lower.beyond.item(index - met)

    def _cost(self, f: Generator, index: int, inner: float) -> Callable[[_Point], float]:
        """The divergence along a segment, given what its free tokens contribute."""
        above, below = self._clamped_masses(index)

        def cost(at: _Point) -> float:
            total = inner + below * f.centred(np.float64(at.low)) if below else inner
            if above:
                total += above * f.centred(np.float64(at.high))
            elif strayed := self._strayed(at):
                total += strayed * f.far()
            return float(total)

        return cost

    def _band(self, f: Generator, index: int) -> Callable[[_Point], tuple[float, float]]:
        table, start = self._table, self._at(index)
        clamped, (above, below) = self._cost(f, index, 0.0), self._clamped_masses(index)
        top = table.upper.ratios.item(-1)
        # 1 − q(A) − q(B) would lose a tiny free mass, which a large f(u) can make count.
        free = max(1 - above - below, EPSILON if start.gain else 0.0)

        def band(at: _Point) -> tuple[float, float]:
            high = min(at.high, top)
            moved = above * (high - 1) + below * (at.low - 1) + self._strayed(at)
            known = clamped(at) + f.tilt * moved
            least, most = f.extremes(at.low, high)
            return (known + free * least, known + free * most) if free else (known, known)

        return band


def _share(start: float, value: float, end: float) -> float:
    return 0.0 if start == end else (value - start) / (end - start)


def _last_within(
    cost: Callable[[_Point], float], limit: float, start: _Point, end: _Point
) -> _Point:
    """The last point of a segment whose increasing cost is within the limit."""
    stretch = end.high / start.high if end.high < math.inf else 1.0
    t = last_within(lambda t: cost(start.toward(end, t)), limit, EPSILON / stretch)
    return start.toward(end, t)
