"""Choose the kernels for a device."""

import ctypes
import os
import warnings
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, TypeVar, cast

import torch

from mentored.gpu_impl.backends.backend import Backend, Kernel
from mentored.gpu_impl.backends.cpu import library, solvers
from mentored.gpu_impl.backends.fbgemm import fbgemm_works
from mentored.spec.errors import unknown

KERNELS = ("native", "fbgemm", "torch")  # of a CPU, the fastest first

_Plain = TypeVar("_Plain", bound=Callable[..., Any])
_TORCH = Backend("torch", torch.device("cpu"), {})


def accelerated(plain: _Plain) -> _Plain:
    """Let the backend of the first argument's device replace a function of plain torch.

    A kernel is given the positional arguments. Keywords only steer the plain function.
    """

    @wraps(plain)
    def call(*arguments: Any, **plain_options: Any) -> Any:
        return backend_for(arguments[0].device).call(plain, *arguments, **plain_options)

    return cast(_Plain, call)


def backend_for(device: torch.device) -> Backend:
    """Triton on an NVIDIA GPU and C on a CPU, unless MENTORED_KERNELS says otherwise."""
    first = _first_to_try()
    if first == "triton" or (device.type == "cuda" and first != "torch"):
        return _triton(device)
    kernels = native_kernels(device)
    return _TORCH if kernels is None else _native(kernels)


def is_static(device: torch.device) -> bool:
    """Whether rounds take the GPU's path, which a CPU does under Triton's interpreter."""
    return device.type != "cpu" or _first_to_try() == "triton"


def choose_kernel(device: torch.device) -> str:
    """For products: the fastest that works here, from the one named by MENTORED_KERNELS down."""
    if native_kernels(device) is not None:
        return "native"
    tries_fbgemm = device.type == "cpu" and _first_to_try() in ("native", "fbgemm")
    return "fbgemm" if tries_fbgemm and fbgemm_works() else "torch"


def native_kernels(device: torch.device) -> ctypes.CDLL | None:
    """Our C kernels, where they are the choice."""
    if _first_to_try() != "native" or device.type != "cpu":
        return None
    flags = library.instruction_flags()
    return None if flags is None else library.load(flags)


def _first_to_try() -> str:
    first = os.environ.get("MENTORED_KERNELS") or KERNELS[0]
    if first not in (*KERNELS, "triton"):
        raise unknown("MENTORED_KERNELS", first, (*KERNELS, "triton"))
    return first


@cache
def _native(kernels: ctypes.CDLL) -> Backend:
    names = "clamp_to_odds", "clamp_moving", "clamp_within"
    table = {name: Kernel(partial(getattr(solvers, name), kernels)) for name in names}
    return Backend("native", torch.device("cpu"), table)


@cache
def _triton(device: torch.device) -> Backend:
    try:
        from mentored.gpu_impl.backends.triton.table import KERNELS as table
    except ImportError as error:
        warnings.warn(f"decoding is slower without Triton: {error}", stacklevel=2)
        return _TORCH
    return Backend("triton", device, table)
