"""Small runs of SMC-SD, the quantities in its bounds, and their plots."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import combinations_with_replacement, product
from typing import Any, NamedTuple

from hypothesis import strategies as st

from mentored.proofs_checks.claims.helpers.definitions import law
from mentored.proofs_checks.strategies import MarkovModel, model_pairs
from mentored.reference import divergence, smc
from mentored.report.plots import COLORS, Figure, chart

Text = tuple[int, ...]
_Curves = Mapping[str, Sequence[Any]]

# Tokens, particles, drafts a round, length and EOS: up to three rounds, each quick to enumerate.
_SHAPES = [
    *((2, 2, 1, 4, None), (2, 3, 1, 5, 1), (3, 2, 1, 3, 2), (2, 3, 1, 3, None)),
    *((2, 2, 2, 4, None), (2, 3, 2, 7, 0), (3, 1, 2, 4, 2)),
]


class Swarm(NamedTuple):
    draft: MarkovModel
    target: MarkovModel
    particles: int
    draft_length: int
    length: int
    eos: int | None

    def law(self, **options: Any) -> dict[Text, Fraction]:
        return smc.sequence_law(*self[:5], eos=self.eos, **options)

    def runs(self, **options: Any) -> dict[tuple[Text, Fraction], Fraction]:
        return smc.run_law(*self[:5], eos=self.eos, **options)

    def goal(self) -> dict[Text, Fraction]:
        """The target's law of the text."""
        found = {}
        for tokens in product(range(len(self.target(()))), repeat=self.length):
            text = tokens[: tokens.index(self.eos) + 1] if self.eos in tokens else tokens
            chances = (self.target(text[:place])[token] for place, token in enumerate(text))
            found[text] = math.prod(chances, start=Fraction(1))
        return {text: chance for text, chance in found.items() if chance}

    def weights(self, text: Text) -> list[Fraction]:
        """What the text earns in each round."""
        return [
            smc.weight(self.draft, self.target, text[start:][: self.draft_length], text[:start])
            for start in range(0, self.length, self.draft_length + 1)
        ]

    def rhos(self) -> list[Fraction]:
        terms = ([q * w for w in self.weights(text)] for text, q in self.goal().items())
        return [sum(column, Fraction(0)) for column in zip(*terms, strict=True)]


EXAMPLE = Swarm(MarkovModel({(): law("1/2 1/2")}), MarkovModel({(): law("3/4 1/4")}), 1, 1, 1, None)


@st.composite
def swarms(draw: st.DrawFn, zeros: bool = False) -> Swarm:
    """The draft has no zeros, as every bound requires."""
    size, particles, drafts, length, eos = draw(st.sampled_from(_SHAPES))
    draft, target = draw(model_pairs(size))
    if zeros and draw(st.booleans()):
        target = draw(model_pairs(size, zeros=True))[1]
    return Swarm(draft, target, particles, drafts, length, eos)


def single_rounds() -> st.SearchStrategy[Swarm]:
    shapes = st.tuples(st.integers(1, 40), st.just(1)) | st.tuples(st.integers(1, 7), st.just(2))
    return st.builds(lambda m, s: Swarm(m[0], m[1], s[0], s[1], s[1], None), model_pairs(2), shapes)


def squared_error(swarm: Swarm) -> float:
    """Of the weighted mean of φ after one round of drafts, for the worst |φ| ≤ 1."""
    q = {text: float(chance) for text, chance in swarm.goal().items()}
    w = {text: float(swarm.weights(text)[0]) for text in q}
    # The error is convex in φ, so the worst φ takes only the values ±1.
    errors = dict.fromkeys(product((1, -1), repeat=len(q)), 0.0)
    for blocks in combinations_with_replacement(q, swarm.particles):
        counts, total = Counter(blocks), sum(w[block] for block in blocks)
        chance = math.factorial(swarm.particles) * math.prod(
            (q[block] / w[block]) ** n / math.factorial(n) for block, n in counts.items()
        )
        gaps = [counts[text] * w[text] / total - q[text] for text in q]
        for phi in errors:
            errors[phi] += chance * sum(x * gap for x, gap in zip(phi, gaps, strict=True)) ** 2
    return max(errors.values())


def one_round_figures() -> list[Figure]:
    runs = [EXAMPLE._replace(particles=count) for count in (1, 2, 4, 8, 16, 32, 64)]
    counts, (rho,) = [run.particles for run in runs], EXAMPLE.rhos()
    curves: _Curves = {
        "bias": [2 * divergence(run.law(ess_threshold=0), run.goal(), "tv") for run in runs],
        "12ρ/N": [12 * rho / count for count in counts],
        "mean squared error": [squared_error(run) for run in runs],
        "4ρ/N": [4 * rho / count for count in counts],
    }
    return [_figure("One round: an estimate", counts, curves), *_text_figures(runs, "One round")]


def many_rounds_figures() -> list[Figure]:
    runs = [EXAMPLE._replace(particles=count, length=5) for count in (1, 2, 3, 4, 6)]
    figures = _text_figures(runs, "Three rounds")
    laws = [run.law(ess_threshold=1) for run in runs[:2]]
    errors = [float(divergence(pi, runs[0].goal(), "tv")) for pi in laws]
    figures[0].axes[0].plot([1, 2], errors, "x", color="black", markersize=8)
    return figures


def _text_figures(runs: list[Swarm], title: str) -> list[Figure]:
    counts, q, rhos = [run.particles for run in runs], runs[0].goal(), runs[0].rhos()
    laws = [run.law(collapse=True) for run in runs]
    # Collapsed rounds of these models are independent and alike, so their E[−log Ẑ] add up.
    rounds = [run._replace(length=1).runs(collapse=True) for run in runs]
    tv: _Curves = {
        "TV": [divergence(pi, q, "tv") for pi in laws],
        "Σ ρ/(ρ + N)": [sum(rho / (rho + count) for rho in rhos) for count in counts],
    }
    kl: _Curves = {
        "KL(q‖π)": [divergence(q, pi, "kl") for pi in laws],
        "Σ log(1 + (ρ − 1)/N)": [sum(math.log(1 + (r - 1) / n) for r in rhos) for n in counts],
        "KL(π‖q)": [divergence(pi, q, "kl") for pi in laws],
        "E[−log Ẑ]": [len(rhos) * sum(-c * math.log(z) for (_, z), c in r.items()) for r in rounds],
    }
    return [_figure(f"{title}: TV", counts, tv), _figure(f"{title}: KL", counts, kl)]


def _figure(title: str, counts: list[int], curves: _Curves) -> Figure:
    """Each exact curve is followed by its bound."""
    figure, axes = chart("particles N", "", title)
    for place, (label, values) in enumerate(curves.items()):
        style = "--" if place % 2 else ".-"
        axes.loglog(counts, list(map(float, values)), style, color=COLORS[place // 2], label=label)
    axes.set_xticks(counts, list(map(str, counts)))
    axes.set_xticks([], minor=True)
    axes.legend(fontsize=8, frameon=False)
    return figure
