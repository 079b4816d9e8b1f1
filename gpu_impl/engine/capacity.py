"""How many tokens the KV caches may hold, from the memory that is left once the models are in."""

from typing import Any

from mentored.gpu_impl.backends.memory import available_memory
from mentored.gpu_impl.models.runner import Runner

# The rest is for activations and probabilities, and on a CPU for other programs.
_CPU_SHARE, _GPU_SHARE = 0.6, 0.75
_GPU_TOKENS = 2**18  # a GPU's cache is allocated at once, so a small model must not take it all


def bound_caches(runners: list[Runner[Any]]) -> int:
    """Give the runners, the target first, one bound in tokens, and return it."""
    target = runners[0].info
    per_token = max(1, sum(runner.info.cache_bytes for runner in runners))
    share = _CPU_SHARE if target.device.type == "cpu" else _GPU_SHARE
    tokens = int(share * available_memory(target.device)) // per_token
    if target.device.type != "cpu":
        tokens = min(tokens, max(_GPU_TOKENS, 2 * target.context))
    return min([runner.bound(tokens) for runner in runners])
