"""A draft model that follows several continuations of one text."""

from torch import Tensor

from mentored.gpu_impl.drafters.model import ModelDrafter
from mentored.gpu_impl.request.sequence import Sequence


class BranchingDrafter(ModelDrafter):
    def fork(self, sequence: Sequence, branch: Sequence) -> None:
        """Start `branch`, all but whose last token follows `sequence` and then its drafts."""
        self._rows[branch] = self._rows[sequence].fork()

    def score(self, sequences: list[Sequence], drafts: list[list[int]]) -> Tensor:
        """Logits [B, k + 1, V] after each text and after each of its drafts, in one pass."""
        rows, fed = [self._rows[sequence] for sequence in sequences], []
        for sequence, row, tokens in zip(sequences, rows, drafts, strict=True):
            row.rewind(len(sequence.ids) - 1)
            self.runner.prefill(row, self._known(sequence.ids[row.length : -1]))
            fed.append(self._known([sequence.ids[-1], *tokens]))
        scores = self.runner.extend(rows, self.runner.padded(fed), list(map(len, fed)))
        return self._resized(scores.logits)
