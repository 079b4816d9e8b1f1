import sys
import warnings
from dataclasses import replace
from functools import cache

import pytest
import torch

from mentored.gpu_impl.backends import selection


@cache
def hasten_the_interpreter():
    """It patches the language anew at every call in a kernel, and prepares checks that are off."""
    from triton.runtime import interpreter

    patch_once, builder = cache(interpreter._patch_lang), interpreter.interpreter_builder

    def call(function, *arguments, **options):
        patch_once(function.fn)
        return function.rewrite()(*arguments, **options)

    interpreter.InterpretedFunction.__call__ = call
    builder.options = replace(builder.options, sanitize_overflow=False)


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Where Triton's kernels run. A missing Triton is a failure, and so is any fallback."""
    if request.param == "interpreter" and (sys.platform != "linux" or torch.cuda.is_available()):
        pytest.skip("the interpreter is for Linux with no GPU")
    monkeypatch.setenv("MENTORED_KERNELS", "triton" if request.param == "interpreter" else "")
    if request.param == "interpreter":
        hasten_the_interpreter()
    device = torch.empty(0, device="cuda" if request.param == "cuda" else "cpu").device
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, about masked lanes
        warnings.filterwarnings("error", ".*(is not used|without Triton|without CUDA graphs)")
        backend = selection.backend_for(device)
        kernels = dict(backend.kernels)
        yield device
    backend.kernels = kernels
