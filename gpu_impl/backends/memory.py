"""How much memory there is, and what to say when it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from mentored.spec.errors import MentoredError

CGROUP = Path("/sys/fs/cgroup")
# The limit, the use, and the prefix of the page cache's counts: in cgroup v2, and then in v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_"),
)
_PHRASES = "out of memory", "allocate memory", "not enough memory"


def available_memory(device: torch.device) -> int:
    """Bytes that can still be allocated on `device`, within a container's limit if there is one."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return min([psutil.virtual_memory().available, *_container_headroom()])


def is_out_of_memory(error: BaseException) -> bool:
    """Allocators have no common way of saying so."""
    says_so = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _PHRASES)
    return says_so or isinstance(error, MemoryError)


@contextmanager
def memory_errors(advice: str) -> Iterator[None]:
    """Report running out of memory as one clear error."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise MentoredError(f"too little memory: {advice}") from error


def _container_headroom() -> Iterator[int]:
    for limit, usage, prefix in _CGROUP_FILES:
        try:
            headroom = int((CGROUP / limit).read_text()) - int((CGROUP / usage).read_text())
            lines = (CGROUP / limit).with_name("memory.stat").read_text().splitlines()
        except (OSError, ValueError):  # no such cgroup, or its limit is "max"
            continue
        counts = dict(line.split() for line in lines)
        page_cache = (counts.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
        yield headroom + sum(map(int, page_cache))
