"""A pass's slots, on the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class SlotTable(NamedTuple):
    """Where one pass reads and writes, in int32. Row b's new tokens are its last `counts[b]`."""

    table: Tensor  # [B, at least the longest row]: each position's slot, and then 0
    lengths: Tensor  # [B], with the new tokens
    counts: Tensor  # [B]

    def positions(self, width: int) -> Tensor:
        """[B, width]: of each new token. Padding repeats the row's last position."""
        places = torch.arange(width, device=self.table.device)
        positions = (self.lengths - self.counts)[:, None] + places
        return torch.minimum(positions, self.lengths[:, None] - 1).clamp(min=0)
