"""Tell models apart by their weights, for files that suit one pair only."""

import hashlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from mentored.gpu_impl.loading.sources import Source
from mentored.gpu_impl.models.quantised import Weight, as_floats
from mentored.spec.errors import MentoredError, shown

_ROWS = 256  # of each matrix


class Identity(NamedTuple):
    name: str
    fingerprint: str  # empty if the weights cannot be read

    @classmethod
    def of(cls, source: Source) -> "Identity":
        path = os.path.expanduser(source.name)
        name = os.path.abspath(path) if os.path.exists(path) else source.name
        return cls(name, _fingerprint(source))

    def require(self, source: Source, what: str) -> None:
        """Refuse any other model. A copy, under another name or in another dtype, is the same."""
        found = Identity.of(source)
        comparable = self.fingerprint and found.fingerprint
        if self.fingerprint != found.fingerprint if comparable else self.name != found.name:
            other = "other weights" if found.name == self.name else shown(source.name, 200)
            raise MentoredError(
                f"{what} was made for the {source.role} {shown(self.name, 200)}, not for {other}"
            )


def _fingerprint(source: Source) -> str:
    """A digest of the signs in the last attention layer: fine-tuning flips some, rounding none."""
    config = source.config.get_text_config(decoder=True)
    layer = f".{getattr(config, 'num_hidden_layers', 1) - 1}."
    tensors: Mapping[str, Weight]
    tensors = source.checkpoint if source.loaded is None else dict(source.loaded.named_parameters())
    names = [name for name in tensors if layer in name]
    # A recurrent layer has no attention.
    names = [name for name in names if "att" in name.partition(layer)[2]] or names
    matrices = [tensor for name in names if (tensor := as_floats(tensors[name])).ndim == 2]
    if not matrices or any(m.is_meta or not m.is_floating_point() for m in matrices):
        return ""
    signs = (m.detach()[:_ROWS].float().signbit().cpu().numpy().tobytes() for m in matrices)
    return hashlib.sha256(b"".join(sorted(signs))).hexdigest()[:16]
