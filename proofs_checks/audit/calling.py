"""Put a batch on the device and call the verifier, with every global generator seeded."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from mentored.proofs_checks.audit.adapters import adapted
from mentored.proofs_checks.audit.breach import Breach, described
from mentored.proofs_checks.audit.loading import Function
from mentored.proofs_checks.audit.settings import Batch, Floats, Ints, Settings
from mentored.spec.errors import MentoredError, shown


class Caller:
    def __init__(self, function: Function, settings: Settings) -> None:
        self._verifier = adapted(function, settings.adapter, settings.rule)
        self._seed = settings.seed
        try:
            self._device = torch.device(settings.device)
            torch.zeros(1, device=self._device).cpu()
        except Exception as error:  # each backend has an exception of its own
            reason = str(error).partition("\n")[0][:200]
            raise MentoredError(
                f"cannot use the device {shown(settings.device)}: {reason}"
            ) from None

    def __call__(self, batch: Batch) -> tuple[Ints, Ints] | Breach:
        try:
            accepted, following = self._verifier(
                torch.tensor(batch.tokens, device=self._device),
                self._laws(batch.draft, batch),
                self._laws(batch.target, batch),
            )
        except Breach as breach:
            return breach
        except BaseException as error:  # sys.exit() in a verifier is a fault like any other
            return Breach("raises", f"it raised {described(error)}")
        return accepted.numpy(), following.numpy()

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Seed the generators that a verifier may draw from, and put them back afterwards."""
        python_state, numpy_state = random.getstate(), np.random.get_state()
        devices = [] if self._device.type == "cpu" else [self._device]
        with torch.random.fork_rng(devices, device_type=self._device.type):
            # All three are Mersenne twisters, which one seed would make draw alike.
            seeds = np.random.SeedSequence(self._seed).generate_state(3).tolist()
            random.seed(seeds[0])
            np.random.seed(seeds[1])
            (torch.manual_seed if devices else torch.default_generator.manual_seed)(seeds[2])
            try:
                yield
            finally:
                random.setstate(python_state)
                np.random.set_state(numpy_state)

    def _laws(self, laws: Floats, batch: Batch) -> torch.Tensor:
        spread = np.repeat((laws / batch.widths).astype(np.float32), batch.widths, axis=-1)
        return torch.from_numpy(spread[batch.cases]).to(self._device, getattr(torch, batch.dtype))
