"""Choose a device, a precision and a runner for a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil
import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm

from mentored._spec.errors import MentoredError, shown, unknown
from mentored.gpu_impl._graphs import Execution
from mentored.gpu_impl._models import llama_weights, repacking
from mentored.gpu_impl._models.general import GeneralRunner, require_rewindable
from mentored.gpu_impl._models.linear import Packer
from mentored.gpu_impl._models.llama_native import NativeLlama
from mentored.gpu_impl._models.llama_torch import TorchLlama
from mentored.gpu_impl._models.runner import Runner
from mentored.gpu_impl._models.sources import Source

DTYPES = ("float32", "bfloat16", "float16", "int8")
_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_GIGABYTE = 1e9
_GPU_HEADROOM = 0.85  # the rest is for the cache and activations


def choose_device(device: object, target: Source) -> torch.device:
    """The one asked for; else where a loaded target is; else the best that is here."""
    if device is None or (isinstance(device, str) and device == "auto"):
        if target.loaded is not None and target.loaded.device.type != "meta":  # offloaded
            return torch.device(target.loaded.device)
        gpu = "cuda" if torch.cuda.is_available() else "mps"
        device = gpu if gpu == "cuda" or torch.backends.mps.is_available() else "cpu"
    try:
        if not isinstance(device, str | torch.device) or torch.device(device).type == "meta":
            raise RuntimeError
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, ValueError):
        raise MentoredError(
            f"the device {shown(device)} is not available. Use cpu, or cuda or mps if you have one"
        ) from None


def parse_dtype(dtype: object) -> torch.dtype | None:
    name = str(dtype).removeprefix("torch.").lower()
    if dtype is None or name == "auto":
        return None
    if (name := _ALIASES.get(name, name)) not in DTYPES:
        raise unknown("dtype", name, DTYPES)
    parsed: torch.dtype = getattr(torch, name)
    return parsed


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


def load_runner(
    source: Source, device: torch.device, dtype: torch.dtype | None, execution: Execution
) -> Runner[Any]:
    """A tuned runner where one fully supports the model, else the general one."""
    model, config = source.loaded, source.config
    if model is not None:
        require_rewindable(model)
        _require_as_it_is(model, device, dtype if source.role == "target" else None)
    tensors = source.checkpoint if model is None else _tensors_of(model)
    stored, size = _measure(tensors)
    with memory_errors(f"the {source.role} did not fit; try a smaller model or dtype"):
        packer = Packer(device, stored, dtype)
        fits = model is not None or _fits(source, packer, size, stored, dtype)
        if fits and _is_stock(source) and llama_weights.is_supported(config, set(tensors)):
            weights = llama_weights.LlamaWeights(config, tensors)
            with tqdm(
                desc=f"Loading the {source.role}",
                total=len(weights.shape.windows),
                unit="layer",
                leave=False,
                delay=0.5,
                disable=None,
            ) as bar:
                if packer.native is not None:
                    return NativeLlama(weights, packer, bar.update)
                return TorchLlama(weights, packer, bar.update, execution)
        if model is None:
            model = load_transformers(source, dtype or stored, device if fits else "auto")
            require_rewindable(model)
        return GeneralRunner(*repacking.prepared(model, packer), device)


def load_transformers(source: Source, dtype: torch.dtype | None, device: torch.device | str) -> Any:
    """The model as transformers loads it. With "auto" it is spread over all devices."""
    source.checkpoint  # noqa: B018 - downloads the weights
    with source.explained():
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            source.folder,
            dtype=dtype if dtype and dtype.is_floating_point else "auto",
            device_map=None if str(device) == "cpu" else device,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise MentoredError(
            f"the {source.role} {shown(source.name, 200)} is not a whole causal language model:"
            f" it lacks the weight {missing[0]}"
        )
    return model


def _require_as_it_is(model: Any, device: torch.device, dtype: torch.dtype | None) -> None:
    """A customised model runs where and how it is, so refuse to promise anything else."""
    elsewhere = model.device != device and not hasattr(model, "hf_device_map")
    if (elsewhere or dtype not in (None, model.dtype)) and repacking.is_customised(model):
        raise MentoredError(
            f"{type(model).__name__} has hooks or is quantised or spread out, so it can only run"
            f" as it is, on {model.device} in {model.dtype}: move or convert it yourself"
        )


def _tensors_of(model: Any) -> Mapping[str, Tensor]:
    # A tied head is listed once, under the embedding's name.
    tensors = dict(model.named_parameters())
    if not repacking.is_customised(model) and any(t.is_meta for t in tensors.values()):
        raise MentoredError(f"{type(model).__name__} is on the meta device, and has no weights")
    return tensors


def _measure(tensors: Mapping[str, Tensor]) -> tuple[torch.dtype, int]:
    """The floating-point type that holds most of the weights, and their size in bytes."""
    sizes: dict[torch.dtype, int] = {}
    for tensor in tensors.values():
        sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.nbytes
    floats = [dtype for dtype in sizes if dtype.is_floating_point and dtype.itemsize > 1]
    return max(floats, key=sizes.__getitem__, default=torch.float32), sum(sizes.values())


def _is_stock(source: Source) -> bool:
    expected = llama_weights.ARCHITECTURES.get(source.config.model_type)
    if source.loaded is None:
        return (source.config.architectures or [expected]) == [expected]
    homes = ("transformers.", "torch.nn.")
    return (
        type(source.loaded).__name__ == expected
        and all(type(part).__module__.startswith(homes) for part in source.loaded.modules())
        and not repacking.is_customised(source.loaded)
    )


def _fits(
    source: Source, packer: Packer, size: int, stored: torch.dtype, dtype: torch.dtype | None
) -> bool:
    """Whether one GPU holds the model. A CPU that cannot is an error now, not a kill later."""
    held = packer.arithmetic if packer.kernel == "torch" else dtype or stored
    width = held.itemsize if packer.kernel == "torch" else min(held.itemsize, stored.itemsize)
    needed = size * width / stored.itemsize
    if packer.device.type == "cuda":
        return needed <= _GPU_HEADROOM * torch.cuda.mem_get_info(packer.device)[0]
    available = psutil.virtual_memory().available + psutil.swap_memory().free
    if needed > available:
        raise MentoredError(
            f"too little memory: the {source.role} needs {needed / _GIGABYTE:.1f} GB and"
            f" {available / _GIGABYTE:.1f} GB is available; try a smaller model or dtype"
        )
    return True
