"""Give any model the packed linear layers, in a copy that shares its other weights."""

import copy
import re
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mentored.gpu_impl.backends.cpu.matrix import NativeLinear
from mentored.gpu_impl.models.costs import Cost, nominal_cost
from mentored.gpu_impl.models.linear import Packer

_LAYER_SECONDS = 4e-4  # what transformers spends in Python


class _Packed(nn.Module):
    def __init__(self, layer: Any, packer: Packer, is_head: bool) -> None:
        super().__init__()
        self._transposed = isinstance(layer, Conv1D)
        weight = layer.weight.T if self._transposed else layer.weight
        self.out_features, self.in_features = weight.shape
        self.bias = None if layer.bias is None else packer.floats(layer.bias)
        self._apply_weights = packer([weight], layer.bias, vocabulary=is_head)
        self._source = None if isinstance(self._apply_weights, NativeLinear) else weight.detach()

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_weights(x)

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that read a layer's weight instead of calling the layer."""
        packed: Any = self._apply_weights
        if self._source is None:
            weight: Tensor = packed.rows(torch.arange(self.out_features))
        else:
            weight = self._source.float()
        return weight.T if self._transposed else weight


def is_customised(model: nn.Module) -> bool:
    """Whether hooks, quantisation or several devices make the model more than its weights."""
    return (
        getattr(model, "is_quantized", False)
        or len({parameter.device for parameter in model.parameters()}) > 1
        or any(
            "forward" in vars(module) or any(map(_is_foreign, _hooks(module)))
            for module in model.modules()
        )
    )


def prepared(model: Any, packer: Packer) -> tuple[Any, Cost, str]:
    """A model to run in place of `model`, which is left as it is; its cost; and its kernels."""
    twin = _twin(model).eval()
    overhead = _LAYER_SECONDS * getattr(model.config.get_text_config(), "num_hidden_layers", 1)
    customised = is_customised(model)
    kept = _kept_in_float32(model, packer)
    packs = not customised and packer.kernel != "torch"
    if packs:
        head = twin.get_output_embeddings()
        for parent in list(twin.modules()):
            for name, layer in list(parent.named_children()):
                if type(layer) in (nn.Linear, Conv1D) and id(layer.weight) not in kept:
                    setattr(parent, name, _Packed(layer, packer, layer is head))
    if not customised:
        _convert(twin, packer, kept)
    if packs:
        return twin, packer.cost(overhead), f"transformers with {packer.describe()}"
    weights = list(twin.parameters())
    size, count = sum(w.nbytes for w in weights), sum(w.numel() for w in weights)
    return twin, nominal_cost(packer.device, "torch", size, count, overhead), "transformers"


def _hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


def _is_foreign(hook: Any) -> bool:
    # transformers leaves hooks of its own on a model that was asked for hidden states.
    return not getattr(hook, "__module__", "").startswith("transformers.")


def _twin(module: Any) -> Any:
    """New modules around the same tensors."""
    twin = copy.copy(module)
    for name, value in vars(module).items():
        if name.startswith("_") and isinstance(value, dict | set):
            vars(twin)[name] = copy.copy(value)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else _twin(child)
    return twin


def _kept_in_float32(model: Any, packer: Packer) -> set[int]:
    """The ids of the parameters that transformers never rounds, such as a router's."""
    narrow = torch.bfloat16 if packer.arithmetic == torch.float32 else packer.arithmetic
    patterns = [name.replace("*", ".*") for name in model._get_dtype_plan(narrow)]
    return {
        id(parameter)
        for name, parameter in model.named_parameters()
        if any(re.search(pattern, name) for pattern in patterns)
    }


def _convert(twin: nn.Module, packer: Packer, kept: set[int]) -> None:
    """Move a twin's tensors to the device. `Module.to` would change them in the original too."""
    converted: dict[int, Any] = {}
    for module in twin.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and id(tensor) not in converted:
                    converted[id(tensor)] = tensor, _moved(tensor, packer, id(tensor) in kept)
                if tensor is not None:
                    table[name] = converted[id(tensor)][1]


def _moved(tensor: Tensor, packer: Packer, is_kept: bool) -> Tensor:
    if is_kept:
        return nn.Parameter(tensor.detach().to(packer.device, torch.float32), requires_grad=False)
    if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
        return nn.Parameter(packer.floats(tensor), requires_grad=False)
    widen = tensor.is_floating_point() and packer.arithmetic == torch.float32
    return tensor.to(packer.device, torch.float32 if widen else None)
