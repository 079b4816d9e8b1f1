"""Choose a runner for a model, and load it."""

from typing import Any

import torch
from tqdm.auto import tqdm

from mentored.gpu_impl.backends.memory import memory_errors
from mentored.gpu_impl.loading.checkpoint import Checkpoint
from mentored.gpu_impl.loading.multimodal import text_checkpoint, text_config
from mentored.gpu_impl.loading.placement import fits_on_device
from mentored.gpu_impl.loading.sources import Source
from mentored.gpu_impl.models import families, repacking
from mentored.gpu_impl.models.formats import QUANTISED
from mentored.gpu_impl.models.general_runner import GeneralRunner
from mentored.gpu_impl.models.linear import Packer
from mentored.gpu_impl.models.native_runner import NativeRunner
from mentored.gpu_impl.models.recurrent_runner import RecurrentRunner, is_recurrent
from mentored.gpu_impl.models.runner import Runner
from mentored.gpu_impl.models.torch_runner import TorchRunner
from mentored.gpu_impl.models.weights import ModelWeights
from mentored.spec.errors import MentoredError


def load_runner(source: Source, device: torch.device, dtype: torch.dtype | None) -> Runner[Any]:
    """A tuned runner where one fully supports the model, else one that calls transformers."""
    model = source.loaded
    if model is None:
        _require_room_to_download(source, device, dtype)
        config = text_config(source.config)
        checkpoint = text_checkpoint(source.config, source.checkpoint)
    else:
        _require_as_it_is(model, device, dtype if source.role == "target" else None)
        config, checkpoint = source.config, _checkpoint_of(model)
    with memory_errors(f"the {source.role} did not fit; try a smaller model or dtype"):
        packer = Packer(device, checkpoint.dtype, dtype, keep=model is None)
        if packer.native is None or dtype not in (None, *QUANTISED):
            checkpoint = checkpoint.dequantised()
        fits = model is not None or _fits(source, checkpoint, packer, dtype)
        is_stock = families.names_its_class(config) if model is None else _is_stock(model)
        if fits and is_stock and families.is_supported(config, set(checkpoint)):
            return _tuned_runner(ModelWeights(config, checkpoint), packer, source.role)
        if model is None:
            model = load_transformers(source, dtype or checkpoint.dtype, device if fits else "auto")
        kind = RecurrentRunner if is_recurrent(model.config) else GeneralRunner
        return kind(*repacking.prepared(model, packer), device)


def load_transformers(source: Source, dtype: torch.dtype | None, device: torch.device | str) -> Any:
    """The model as transformers loads it. With "auto" it is spread over all devices."""
    with source.explained():
        return source.stored.load(
            dtype if dtype and dtype.is_floating_point else "auto",
            None if str(device) == "cpu" else device,
        )


def _tuned_runner(weights: ModelWeights, packer: Packer, role: str) -> Runner[Any]:
    with tqdm(
        desc=f"Loading the {role}",
        total=len(weights.shape.windows),
        unit="layer",
        leave=False,
        delay=0.5,
        disable=None,
    ) as bar:
        if packer.native is not None:
            return NativeRunner(weights, packer, bar.update)
        return TorchRunner(weights, packer, bar.update)


def _fits(source: Source, weights: Checkpoint, packer: Packer, dtype: torch.dtype | None) -> bool:
    if weights.size < weights.float_size:  # blocks keep their size, as float16 does
        return fits_on_device(source, packer, weights.size, torch.float16, None)
    return fits_on_device(source, packer, weights.size, weights.dtype, dtype)


def _require_room_to_download(
    source: Source, device: torch.device, dtype: torch.dtype | None
) -> None:
    with source.explained():
        size = source.stored.download_size()
    if size:
        stored = source.config.dtype or torch.bfloat16
        fits_on_device(source, Packer(device, stored, dtype), size, stored, dtype)


def _require_as_it_is(model: Any, device: torch.device, dtype: torch.dtype | None) -> None:
    """A customised model runs where and how it is, so refuse to promise anything else."""
    elsewhere = model.device != device and not hasattr(model, "hf_device_map")
    if (elsewhere or dtype not in (None, model.dtype)) and repacking.is_customised(model):
        raise MentoredError(
            f"{type(model).__name__} has hooks or is quantised or spread out, so it can only run"
            f" as it is, on {model.device} in {model.dtype}: move or convert it yourself"
        )


def _checkpoint_of(model: Any) -> Checkpoint:
    # A tied head is listed once, under the embedding's name.
    tensors = dict(model.named_parameters())
    if not repacking.is_customised(model) and any(t.is_meta for t in tensors.values()):
        raise MentoredError(f"{type(model).__name__} is on the meta device, and has no weights")
    return Checkpoint.of({name: tensor.detach for name, tensor in tensors.items()})


def _is_stock(model: Any) -> bool:
    family = families.FAMILIES.get(model.config.model_type)
    homes = ("transformers.", "torch.nn.")
    return (
        family is not None
        and type(model).__name__ == family.model_class
        and all(type(part).__module__.startswith(homes) for part in model.modules())
        and not repacking.is_customised(model)
    )
