"""Evaluate every rule for every draft, from one reading of each text in one format."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mentored.gpu_impl.engine import LOOKUP, Weigher
from mentored.measure.intervals import Ratios
from mentored.measure.tuning import rivals
from mentored.measure.tuning.boosting import Edges
from mentored.measure.tuning.positions import Positions, cross_entropy
from mentored.measure.tuning.reading import Chunk, Reader
from mentored.measure.tuning.tally import Measures, Tally
from mentored.measure.tuning.texts import Text
from mentored.spec.rules import Rule


class Comparisons:
    """Other engines' rules and the paper's edges, for the first format and draft model alone."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rivals, self.edges = Ratios(len(rivals.RIVALS), 2), Edges(rules)


class Scorer:
    def __init__(
        self,
        reader: Reader,
        rules: Mapping[str, Sequence[Rule]],
        heads: Mapping[Rule, Weigher],
        comparisons: Comparisons | None,
    ) -> None:
        """`rules` are by draft: each of the reader's models, and lookup."""
        self._reader, self._rules, self._heads = reader, rules, heads
        self._first = next(iter(rules))
        self._comparisons = None if self._first == LOOKUP else comparisons
        self.fixed = {name: Tally(own) for name, own in rules.items()}
        self.auto = {name: Tally(own) for name, own in rules.items()}
        self.laws: dict[str, tuple[Tensor, Tensor]] = {}  # the draft's and the target's, for timing

    def add(self, batch: list[Text]) -> None:
        for answers in (False, True):
            if texts := [text for text in batch if text.is_answer == answers]:
                self._add(texts, answers)

    def _add(self, texts: list[Text], answers: bool) -> None:
        parts = [part for text in texts for part in self._positions(text)]
        greedy, measures = self._reader.settings.sampling.greedy, {}
        for name, rules in self._rules.items():
            positions = Positions.joined([part[name] for part in parts])
            pi = positions.mentored(rules)
            measures[name] = Measures.of(rules, positions, pi, greedy, answers)
            if self._comparisons and answers and name == self._first:
                self._comparisons.edges.add_laws(positions.target, pi)
        for name, own in measures.items():
            self.fixed[name].add(texts, own)
            self.auto[name].add(texts, own.or_worse(measures[LOOKUP]))

    def _positions(self, text: Text) -> list[dict[str, Positions]]:
        parts, by_rivals = [], []
        for chunk in self._reader.read(text):
            parts.append({name: self._shrunk(chunk, name) for name in self._rules})
            draft, target = chunk.drafts[self._first], chunk.target
            if not self.laws:
                self.laws = {name: (law[:1], target[:1]) for name, law in chunk.drafts.items()}
            if self._comparisons and text.is_answer:
                logits = chunk.by_target.logits, chunk.by_drafts[self._first].logits
                self._comparisons.edges.add_logits(*logits, chunk.tokens)
            elif self._comparisons:
                by_rivals.append(rivals.measure(draft, target, cross_entropy(target, target)))
        if self._comparisons and by_rivals:
            self._comparisons.rivals.add(torch.cat(by_rivals).sum(0).numpy(), len(text.tokens))
        return parts

    def _shrunk(self, chunk: Chunk, name: str) -> Positions:
        heads = (self._heads[rule] for rule in self._rules[name] if rule.path is not None)
        columns = (h(chunk.by_drafts[name].hidden, chunk.by_target.hidden)[:, None] for h in heads)
        weights = torch.cat((chunk.target[:, :0], *columns), 1)
        draft = chunk.drafts[name]
        positions = Positions.shrunk(draft, chunk.target, chunk.stored, chunk.tokens, weights)
        return positions._replace(drafted=chunk.matched.cpu()) if name == LOOKUP else positions
