"""Import the sampling code of an official vLLM wheel, to run under Triton's interpreter.

The samplers, their state and their kernels are vLLM's own, unchanged. The rest of vLLM needs a GPU
and many packages, so it is replaced by mocks.
"""

import os
import sys
import warnings
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock
from zipfile import ZipFile

import torch

REAL = (
    "vllm.utils.math_utils",
    "vllm.v1.outputs",
    "vllm.v1.sample.ops.topk_topp_sampler",
    "vllm.v1.sample.rejection_sampler",
    "vllm.v1.watermarking.prfs.philox",
    "vllm.v1.worker.gpu.buffer_utils",
    "vllm.v1.worker.gpu.input_batch",
    "vllm.v1.worker.gpu.sample.",
    "vllm.v1.worker.gpu.spec_decode.draft_logits",
    "vllm.v1.worker.gpu.spec_decode.rejection_sampler",
    "vllm.v1.worker.gpu.states",
    "vllm.plugins",
)


class Mocks(MetaPathFinder, Loader):
    """Leaves the modules in `REAL` to Python, and makes up every other one of vLLM's."""

    def __init__(self, folder, contents):
        self.folder, self.contents = folder, contents

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "vllm" or name.startswith(REAL):
            return None
        spec = ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = [str(self.folder.joinpath(*name.split(".")))]
        return spec

    def exec_module(self, module):
        def anything(name):
            full_name = f"{module.__name__}.{name}"
            if name.startswith("__") or full_name.startswith(REAL) or full_name in self.contents:
                raise AttributeError(name)
            return MagicMock(name=full_name)

        vars(module).update(self.contents.get(module.__name__, {}), __getattr__=anything)


def hasten_interpreter():
    """Triton patches its language anew at each nested call. Once a launch is the same, and fast."""
    from triton.runtime import interpreter

    launch, call = interpreter.GridExecutor.__call__, interpreter.InterpretedFunction.__call__
    patched = set()

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call_patching_once(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call_patching_once
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # as in log(0)


def unpack(wheel, folder):
    """Make `import vllm` find that wheel's samplers. Returns its release."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    import triton.language as tl

    hasten_interpreter()
    with ZipFile(wheel) as archive:
        wanted = tuple(name.replace(".", "/") for name in REAL)
        archive.extractall(folder, [name for name in archive.namelist() if name.startswith(wanted)])
    release = Path(wheel).name.split("-")[1]
    cpu = MagicMock(device_type="cpu")
    for kind in ("cuda", "rocm", "xpu"):
        getattr(cpu, f"is_{kind}").return_value = False
    contents = {
        "vllm": {"__version__": release},
        "vllm.envs": {"VLLM_PLUGINS": None, "VLLM_COMPUTE_NANS_IN_LOGITS": False}
        | {"VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": 8, "VLLM_MAX_NUM_BAD_WORDS": 2},
        "vllm.config.model": {"PROCESSED_LOGPROBS_MODES": ("processed_logprobs",)},
        "vllm.platforms": {"current_platform": cpu},
        "vllm.sampling_params": {"MAX_LOGPROB_TOKEN_IDS": 8, "SamplingParams": SimpleNamespace},
        "vllm.triton_utils": {
            "triton": triton,
            "tl": tl,
            "tldevice": SimpleNamespace(log1p=lambda x: tl.log(1 + x)),  # the interpreter has none
            "HAS_TRITON": False,  # top-k and top-p then take vLLM's torch path
        },
        "vllm.utils.platform_utils": {
            "is_uva_available": lambda: False,
            "is_pin_memory_available": lambda: False,
        },
        "vllm.utils.torch_utils": {
            "PIN_MEMORY": False,
            "TORCH_DTYPE_TO_ARRAY_TYPECODE": {torch.int32: "i", torch.int64: "q"}
            | {torch.float32: "f"},
        },
    }
    sys.meta_path.insert(0, Mocks(Path(folder), contents))
    return release
