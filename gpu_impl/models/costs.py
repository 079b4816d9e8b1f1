"""What a pass through a model costs, without reading a clock."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from mentored.gpu_impl.backends.cpu import library
from mentored.gpu_impl.backends.cpu.matrix import Format


@dataclass(frozen=True)
class Cost:
    """Nominal seconds of a pass, from a model's size and never from a clock."""

    overhead: float
    reading: float  # the weights, once
    per_token: float  # arithmetic, which runs while the weights are read

    def __call__(self, tokens: int) -> float:
        return self.overhead + float((self.reading**8 + (tokens * self.per_token) ** 8) ** (1 / 8))


# A draft length depends only on the ratio of reading to arithmetic. `benchmarks/round.py kernels`
# measures both. These are of one thread of a Zen 5, but NEON's and the GPU's are from data sheets.
_BYTES_PER_SECOND = 18e9
_MOST_BYTES_PER_SECOND = 80e9  # of any number of threads, on two channels of DDR5
_PRODUCTS_PER_SECOND = {  # of float32, and of int16
    "avx512-vnni": (85e9, 155e9),
    "avx512": (85e9, 125e9),
    "avx2-vnni": (45e9, 85e9),
    "avx2": (45e9, 65e9),
    "neon": (20e9, 14e9),
    "fbgemm": (38e9, 0),
    "torch": (5e9, 0),
}
_GPU_BYTES_PER_SECOND, _GPU_PRODUCTS_PER_SECOND = 3e12, 400e12  # an H100


def native_cost(size: int, weights: Mapping[Format, int], overhead: float) -> Cost:
    """Of a pass by our CPU kernels through `size` bytes, with so many weights in each format."""
    floats, integers = _PRODUCTS_PER_SECOND[library.runnable()[0]]
    seconds = 0.0
    for form, count in weights.items():
        # Applying a group's scale, or its offset, takes as long as some of its products.
        scaling = 0.12 * (form.group == 32) + 0.22 * form.offsets
        seconds += count * (1 + scaling) / integers if form.group else count / floats
    return _on_threads(overhead, size, seconds)


def nominal_cost(device: torch.device, kind: str, size: int, weights: int, overhead: float) -> Cost:
    """Of a pass by torch or fbgemm through `weights` numbers that take `size` bytes."""
    if device.type != "cpu":
        return Cost(overhead, size / _GPU_BYTES_PER_SECOND, weights / _GPU_PRODUCTS_PER_SECOND)
    return _on_threads(overhead, size, weights / _PRODUCTS_PER_SECOND[kind][0])


def _on_threads(overhead: float, size: int, arithmetic: float) -> Cost:
    """Arithmetic grows with the threads, and reading only until the memory bus is full."""
    threads = torch.get_num_threads()
    bandwidth = min(threads * _BYTES_PER_SECOND, _MOST_BYTES_PER_SECOND)
    return Cost(overhead, size / bandwidth, arithmetic / threads)
