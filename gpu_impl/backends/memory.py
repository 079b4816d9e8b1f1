"""How much memory there is, and what to say when it runs out."""

from collections.abc import Iterator
from contextlib import contextmanager

from mentored.spec.errors import MentoredError


@contextmanager
def memory_errors(advice: str) -> Iterator[None]:
    """Report every allocator's way of running out as one clear error."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        phrases = "out of memory", "allocate memory", "not enough memory"
        if isinstance(error, RuntimeError) and not any(p in str(error) for p in phrases):
            raise
        raise MentoredError(f"too little memory: {advice}") from error
