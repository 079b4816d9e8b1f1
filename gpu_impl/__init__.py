"""Torch kernels and the decoder, for any device."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["mentor", "mentor_unchecked", "verify"]

if TYPE_CHECKING:
    from mentored.gpu_impl.verification.public import mentor, verify
    from mentored.gpu_impl.verification.unchecked import mentor_unchecked
else:
    # Every vLLM process imports the plug-in through this file, so torch must not load here.
    _HOMES = {"mentor": "public", "mentor_unchecked": "unchecked", "verify": "public"}

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.verification.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
