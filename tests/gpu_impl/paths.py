"""Every way in which a decoder can run."""

import pytest
import torch

from mentored.gpu_impl.backends.graphs import Execution
from mentored.gpu_impl.backends.selection import choose_kernel
from mentored.gpu_impl.models import families

PATHS = [
    "native",
    "fbgemm",
    "torch",
    "static",
    "general",
    pytest.param("cuda", marks=pytest.mark.cuda),
]
AVX2 = ("-mavx2", "-mfma", "-mf16c")
needs_native = pytest.mark.skipif(
    choose_kernel(torch.device("cpu")) != "native", reason="needs x86 Linux and a C compiler"
)


def take(path, monkeypatch):
    """Make decoders take `path`, and return their device. "static" is the GPU's code on a CPU."""
    if path in ("fbgemm", "torch", "static"):
        monkeypatch.setenv("MENTORED_KERNELS", "fbgemm" if path == "fbgemm" else "torch")
    if path == "static":
        monkeypatch.setattr(Execution, "on", lambda device, compile: Execution(static=True))
    if path == "general":
        monkeypatch.setattr(families, "is_supported", lambda config, names: False)
    return "cuda" if path == "cuda" else "cpu"
