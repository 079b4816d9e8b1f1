"""A draft model that follows several continuations of one text."""

from torch import Tensor

from mentored.gpu_impl.drafters.model import ModelDrafter
from mentored.gpu_impl.request.sequence import Sequence


class BranchingDrafter(ModelDrafter):
    """A branch starts with `rows.fork`. All but its last token follow its parent's drafts."""

    def score(self, sequences: list[Sequence], drafts: list[list[int]]) -> Tensor:
        """Logits [B, k + 1, V] after each text and after each of its drafts, in one pass."""
        fed = [
            self.rows.catch_up(sequence) + self.rows.known(tokens)
            for sequence, tokens in zip(sequences, drafts, strict=True)
        ]
        rows = [self.rows[sequence] for sequence in sequences]
        scores = self.runner.extend(rows, self.runner.padded(fed), list(map(len, fed)))
        return self._resized(scores.logits)
