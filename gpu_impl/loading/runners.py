"""Choose a runner for a model, and load it."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm

from mentored.gpu_impl.backends.graphs import Execution
from mentored.gpu_impl.backends.memory import memory_errors
from mentored.gpu_impl.loading.placement import fits_on_device
from mentored.gpu_impl.loading.sources import Source
from mentored.gpu_impl.models import families, repacking
from mentored.gpu_impl.models.general_runner import GeneralRunner, require_rewindable
from mentored.gpu_impl.models.linear import Packer
from mentored.gpu_impl.models.native_runner import NativeRunner
from mentored.gpu_impl.models.runner import Runner
from mentored.gpu_impl.models.torch_runner import TorchRunner
from mentored.gpu_impl.models.weights import ModelWeights
from mentored.spec.errors import MentoredError, shown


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
        packer = Packer(device, stored, dtype, keep=model is None)
        fits = model is not None or fits_on_device(source, packer, size, stored, dtype)
        if fits and _is_stock(source) and families.is_supported(config, set(tensors)):
            weights = ModelWeights(config, tensors)
            with tqdm(
                desc=f"Loading the {source.role}",
                total=len(weights.shape.windows),
                unit="layer",
                leave=False,
                delay=0.5,
                disable=None,
            ) as bar:
                if packer.native is not None:
                    return NativeRunner(weights, packer, bar.update)
                return TorchRunner(weights, packer, bar.update, execution)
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
    family = families.FAMILIES.get(source.config.model_type)
    expected = family and family.model_class
    if source.loaded is None:
        return (source.config.architectures or [expected]) == [expected]
    homes = ("transformers.", "torch.nn.")
    return (
        type(source.loaded).__name__ == expected
        and all(type(part).__module__.startswith(homes) for part in source.loaded.modules())
        and not repacking.is_customised(source.loaded)
    )
