"""Every run of SMC-SD on a tiny model, one round at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, combinations_with_replacement, pairwise, product
from math import comb, factorial, prod
from typing import NamedTuple, TypeVar

from mentored.reference.numbers import DIGITS, ONE, ZERO, bits_for, normalised, power, shortened
from mentored.reference.positions import Positions, Tokens, check_enumerable

_BITS = bits_for(DIGITS)
_Key = TypeVar("_Key")


class Particle(NamedTuple):
    text: Tokens
    weight: Fraction


class State(NamedTuple):
    particles: tuple[Particle, ...]
    evidence: Fraction  # the product of the mean weights at each resampling


def summed(items: Iterable[tuple[_Key, Fraction]]) -> dict[_Key, Fraction]:
    totals: defaultdict[_Key, Fraction] = defaultdict(Fraction)
    for count, (key, mass) in enumerate(items, 1):
        check_enumerable(count)
        totals[key] = shortened(totals[key] + mass, _BITS)
    return dict(totals)


def effective_size(weights: Sequence[Fraction]) -> Fraction:
    return sum(weights, ZERO) ** 2 / sum(weight**2 for weight in weights)


def ancestors_at(weights: Sequence[Fraction], uniform: Fraction) -> Tokens:
    count, running, slot, found = len(weights), list(accumulate(normalised(weights))), 0, []
    for place in range(count):
        while running[slot] * count <= uniform + place:
            slot += 1
        found.append(slot)
    return tuple(found)


def resamplings(weights: Sequence[Fraction]) -> dict[Tokens, Fraction]:
    """The ancestors change only where the uniform carries a point across a running sum."""
    edges = {share * len(weights) % 1 for share in accumulate(normalised(weights))}
    return {ancestors_at(weights, low): high - low for low, high in pairwise(sorted({*edges, ONE}))}


def multinomial_resamplings(weights: Sequence[Fraction]) -> dict[Tokens, Fraction]:
    """Each slot draws its ancestor independently. The slots are in no order."""
    shares = {slot: share for slot, share in enumerate(normalised(weights)) if share}
    return dict(multisets(shares, len(weights)))


@dataclass(frozen=True)
class System:
    positions: Positions
    count: int
    draft_length: int
    length: int
    eos: Tokens
    threshold: Fraction
    exponent: Fraction
    collapse: bool
    multinomial: bool = False

    def runs(self, evidence: bool = True) -> dict[tuple[Tokens, Fraction], Fraction]:
        """The law of the returned text and Ẑ. Without `evidence` Ẑ reads 0, which merges states."""
        states = {State((Particle((), ONE),) * self.count, ONE if evidence else ZERO): ONE}
        while not all(map(self.is_over, states)):
            states = summed(
                (after, mass * chance)
                for state, mass in states.items()
                for after, chance in self.round(state)
            )
        return summed(
            ((text, state.evidence * total / self.count), mass * weight / total)
            for state, mass in states.items()
            if (total := sum(weight for _, weight in state.particles))
            for text, weight in state.particles
            if weight
        )

    def is_over(self, state: State) -> bool:
        return not any(map(self._is_running, state.particles))

    def round(self, state: State) -> Iterator[tuple[State, Fraction]]:
        if self.is_over(state):
            yield state, ONE
            return
        lost = ZERO
        for particles, chance in self._extended(state.particles, self.draft_length):
            if any(weight for _, weight in particles):
                yield from self._resampled(State(particles, state.evidence), chance)
            else:
                lost += chance
        if lost:  # every weight was zero: the round is redone without drafts, and Ẑ is 0
            for particles, chance in self._extended(state.particles, 0):
                yield from self._resampled(State(particles, ZERO), lost * chance)

    def blocks(self, particle: Particle, drafts: int) -> dict[Particle, Fraction]:
        """What a particle may be after `drafts` drafted tokens and a bonus token."""
        law = {particle: ONE}
        for place in range(drafts + 1):
            if not any(map(self._is_running, law)):
                break
            law = summed(
                (after, mass * chance)
                for before, mass in law.items()
                for after, chance in self._steps(before, place < drafts)
            )
        return law

    def _is_running(self, particle: Particle) -> bool:
        text, weight = particle
        return bool(weight) and len(text) < self.length and not (text and text[-1] in self.eos)

    def _steps(self, particle: Particle, is_draft: bool) -> Iterator[tuple[Particle, Fraction]]:
        if not self._is_running(particle):
            yield particle, ONE
            return
        text, weight = particle
        goal = [power(q, self.exponent, _BITS) if q else q for q in self.positions.target(text)]
        proposal = self.positions.draft(text) if is_draft else normalised(goal)
        for token, (wanted, chance) in enumerate(zip(goal, proposal, strict=True)):
            if chance:
                yield Particle((*text, token) if wanted else (), weight * wanted / chance), chance

    def _extended(
        self, particles: tuple[Particle, ...], drafts: int
    ) -> Iterator[tuple[tuple[Particle, ...], Fraction]]:
        # Only systematic resampling sees the particles' order. Without it, like ones are counted.
        ordered = self.threshold and not (self.collapse or self.multinomial)
        groups = [(p, 1) for p in particles] if ordered else sorted(Counter(particles).items())
        choices = []
        for particle, size in groups:
            choices.append(multisets(self.blocks(particle, drafts), size))
            check_enumerable(prod(map(len, choices)))
        for parts in product(*choices):
            after = tuple(particle for members, _ in parts for particle in members)
            yield after, prod((chance for _, chance in parts), start=ONE)

    def _resampled(self, state: State, chance: Fraction) -> Iterator[tuple[State, Fraction]]:
        weights = [weight for _, weight in state.particles]
        if self.collapse:
            shares = enumerate(normalised(weights))
            law = {(slot,) * self.count: share for slot, share in shares if share}
        elif not self.is_over(state) and effective_size(weights) < self.threshold * self.count:
            law = multinomial_resamplings(weights) if self.multinomial else resamplings(weights)
        else:
            yield state, chance
            return
        evidence = state.evidence * sum(weights) / self.count
        for ancestors, share in law.items():
            particles = tuple(Particle(state.particles[slot].text, ONE) for slot in ancestors)
            yield State(particles, evidence), chance * share


def multisets(law: dict[_Key, Fraction], size: int) -> list[tuple[tuple[_Key, ...], Fraction]]:
    """`size` independent draws, in no order."""
    check_enumerable(comb(len(law) + size - 1, size) * size)
    found = []
    for members in combinations_with_replacement(law, size):
        counts = Counter(members)
        orders = factorial(size) // prod(map(factorial, counts.values()))
        found.append((members, orders * prod((law[p] ** n for p, n in counts.items()), start=ONE)))
    return found
