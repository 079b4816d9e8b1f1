"""Choose the kernels for a device."""

import ctypes
import os

import torch

from mentored.gpu_impl.backends.cpu import library
from mentored.gpu_impl.backends.fbgemm import fbgemm_works
from mentored.spec.errors import unknown

KERNELS = ("native", "fbgemm", "torch")


def choose_kernel(device: torch.device) -> str:
    """The fastest that works here, from the one named by MENTORED_KERNELS down."""
    if native_kernels(device) is not None:
        return "native"
    return "fbgemm" if _first_to_try(device) != "torch" and fbgemm_works() else "torch"


def native_kernels(device: torch.device) -> ctypes.CDLL | None:
    """Our C kernels, where they are the choice."""
    if _first_to_try(device) != "native":
        return None
    flags = library.instruction_flags()
    return None if flags is None else library.load(flags)


def _first_to_try(device: torch.device) -> str:
    first = os.environ.get("MENTORED_KERNELS") or KERNELS[0]
    if first not in KERNELS:
        raise unknown("MENTORED_KERNELS", first, KERNELS)
    return first if device.type == "cpu" else "torch"
