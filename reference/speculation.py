"""Every run of Saguaro's protocol on a tiny model."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from fractions import Fraction

from mentored.reference.numbers import ONE, ZERO, Vector, normalised
from mentored.reference.positions import Positions, Tokens
from mentored.reference.swarm import summed

Outcome = tuple[int, int]  # the number of drafts kept, and the token that follows them
Cache = Callable[[Tokens, Tokens], Collection[Outcome]]  # (text, drafts) -> what is prepared


def likeliest(law: Vector, count: int, skipped: Tokens = ()) -> Tokens:
    """Ties go to the lower id."""
    ranked = sorted(range(len(law)), key=lambda token: -law[token])
    return tuple(token for token in ranked if token not in skipped)[:count]


def outcomes(positions: Positions, text: Tokens, drafts: Tokens) -> dict[Outcome, Fraction]:
    """Token-by-token verification of given drafts against π."""
    law: dict[Outcome, Fraction] = {}
    reached = ONE
    for kept, token in enumerate(drafts):
        p, pi = positions.draft(text), positions.pi(text)
        keep = min(ONE, pi[token] / p[token])
        if keep < 1:
            residual = normalised(max(x - y, ZERO) for x, y in zip(pi, p, strict=True))
            law |= {(kept, t): reached * (1 - keep) * s for t, s in enumerate(residual) if s}
        text, reached = (*text, token), reached * keep
        if not reached:
            return law
    return law | {(len(drafts), t): reached * q for t, q in enumerate(positions.target(text)) if q}


@dataclass(frozen=True)
class Source:
    """What drafts a round."""

    positions: Positions
    length: int


@dataclass(frozen=True)
class Protocol:
    primary: Source  # drafts the first round, and fills the cache
    backup: Source
    cache: Cache
    length: int
    eos: Tokens

    def law(self) -> dict[Tokens, Fraction]:
        states: dict[tuple[Tokens, Source], Fraction] = {((), self.primary): ONE}
        while not all(self._has_ended(text) for text, _ in states):
            states = summed(
                (after, mass * chance)
                for state, mass in states.items()
                for after, chance in self._round(*state)
            )
        return summed((text, mass) for (text, _), mass in states.items())

    def _has_ended(self, text: Tokens) -> bool:
        return len(text) >= self.length or bool(text and text[-1] in self.eos)

    def _round(
        self, text: Tokens, source: Source
    ) -> Iterator[tuple[tuple[Tokens, Source], Fraction]]:
        """A cached branch is drawn independently of the outcome, so it can be drawn when used."""
        if self._has_ended(text):
            yield (text, source), ONE
            return
        for drafts, mass in self._drafts(text, source).items():
            prepared = self.cache(text, drafts)
            for (kept, token), chance in outcomes(source.positions, text, drafts).items():
                after = text
                for emitted in (*drafts[:kept], token):
                    after = after if self._has_ended(after) else (*after, emitted)
                following = self.primary if (kept, token) in prepared else self.backup
                yield (after, following), mass * chance

    def _drafts(self, text: Tokens, source: Source) -> dict[Tokens, Fraction]:
        law: dict[Tokens, Fraction] = {(): ONE}
        for _ in range(min(source.length, self.length - len(text))):
            law = summed(
                ((*drafts, token), mass * p)
                for drafts, mass in law.items()
                for token, p in enumerate(source.positions.draft(text + drafts))
                if p
            )
        return law
