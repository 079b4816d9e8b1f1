"""Call an engine's function with the two tables, and read the ids that it returns."""

import inspect
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool

import torch

from mentored.proofs_checks.audit.breach import Breach, described
from mentored.proofs_checks.audit.calling import Host
from mentored.proofs_checks.audit.engines.function import arguments
from mentored.proofs_checks.audit.engines.probes import THREADS, Request
from mentored.proofs_checks.audit.engines.tables import ROWS, probabilities
from mentored.proofs_checks.audit.loading import Function
from mentored.proofs_checks.audit.settings import Settings
from mentored.proofs_checks.audit.signatures import named, signature_of, told
from mentored.spec.errors import MentoredError, shown


class EngineCaller(Host):
    def __init__(self, function: Function, settings: Settings) -> None:
        super().__init__(settings)
        self._function = told(function, settings.rule)
        self.takes = named(function, "temperature", "top_k", "top_p", "eos")
        _check_signature(signature_of(self._function), self.takes)
        self._draft, self._target = (
            torch.tensor(probabilities(model), dtype=torch.float32, device=self.device)
            for model in ("draft", "target")
        )

    def __call__(self, requests: Sequence[Request]) -> list[list[int] | Breach]:
        if len(requests) == 1:
            return [self._answer(requests[0])]
        with ThreadPool(THREADS) as pool:  # its threads are daemons, so a hang cannot hold the exit
            return pool.map(self._answer, requests, chunksize=1)

    def _answer(self, request: Request) -> list[int] | Breach:
        draft = self._draft.roll(1, 0) if request.other_draft else self._draft.clone()
        given = arguments(request, self.takes)
        first = [given.pop(name) for name in ("prompt", "length", "seed")]
        try:
            output = self._function(draft, self._target.clone(), *first, **given)
        except BaseException as error:
            return Breach("raises", f"it raised {described(error)}")
        try:
            tokens = torch.as_tensor(output).tolist()
        except (TypeError, ValueError, RuntimeError):
            tokens = None
        if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
            return Breach("malformed", f"it returned {shown(output)}, not a list of token ids")
        if not all(0 <= token < len(ROWS) for token in tokens):
            return Breach("malformed", f"the ids {shown(tokens)} are not all 0 to {len(ROWS) - 1}")
        return tokens


def _check_signature(signature: inspect.Signature | None, takes: frozenset[str]) -> None:
    try:
        if signature:
            signature.bind(*[None] * 5, **dict.fromkeys(takes))
    except TypeError as error:
        raise MentoredError(
            "an engine is called as f(draft, target, prompt, length, seed), which does not suit"
            f" f{signature}: {error}"
        ) from None
