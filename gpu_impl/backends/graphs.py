"""Run a function of tensors eagerly, compiled, or as CUDA graphs."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

_WARM_UPS = 2
_MOST_GRAPHS = 128


@dataclass(frozen=True)
class Execution:
    """How a decoder's tensor code runs."""

    static: bool  # fixed shapes and steps, and no value read back inside a round
    compiler: str | None = None  # a torch.compile backend

    @classmethod
    def on(cls, device: torch.device, compile: bool = False) -> "Execution":
        static = device.type != "cpu"
        return cls(static, "inductor" if compile and static else None)


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


class Graphed:
    """On CUDA, replays one graph for each set of input shapes; elsewhere, calls the function.

    Capturing runs the function more than once, so a second run must change nothing.
    """

    def __init__(self, function: Callable[..., tuple[Tensor, ...]], execution: Execution) -> None:
        if execution.compiler is not None:
            function = torch.compile(function, fullgraph=True, backend=execution.compiler)
        self._function = function
        self._captures: dict[tuple[torch.Size, ...], _Capture] = {}
        self._may_capture = execution.static

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not (self._may_capture and inputs[0].is_cuda and torch.cuda.is_available()):
            return self._function(*inputs)
        shapes = tuple(tensor.shape for tensor in inputs)
        with torch.cuda.device(inputs[0].device):
            if shapes not in self._captures:
                if len(self._captures) >= _MOST_GRAPHS:
                    self.forget()
                try:
                    self._captures[shapes] = self._capture(inputs)
                except RuntimeError as error:
                    self._may_capture = False
                    self.forget()
                    warnings.warn(f"running without CUDA graphs: {error}", stacklevel=2)
                    return self._function(*inputs)
            capture = self._captures[shapes]
            for buffer, tensor in zip(capture.inputs, inputs, strict=True):
                buffer.copy_(tensor)
            capture.graph.replay()
            # The graphs share their memory, so the next replay overwrites these.
            return tuple(output.clone() for output in capture.outputs)

    def forget(self) -> None:
        self._captures.clear()

    def _capture(self, inputs: tuple[Tensor, ...]) -> _Capture:
        buffers = [tensor.clone() for tensor in inputs]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UPS):
                self._function(*buffers)
        torch.cuda.current_stream().wait_stream(side)
        pool = next((capture.graph.pool() for capture in self._captures.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            outputs = self._function(*buffers)
        return _Capture(graph, buffers, outputs)
