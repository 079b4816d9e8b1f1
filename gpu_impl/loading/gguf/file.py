"""The metadata and tensors of a GGUF file, which may be split into parts."""

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as BlockType
from gguf import GGUFValueType

from mentored.gpu_impl.loading import hub
from mentored.gpu_impl.models.quantised import Quantised, Weight
from mentored.spec.errors import MentoredError, shown

_FLOATS = {
    BlockType.F32: torch.float32,
    BlockType.F16: torch.float16,
    BlockType.BF16: torch.bfloat16,
}
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class StoredTensor(NamedTuple):
    file: Path
    offset: int
    shape: tuple[int, ...]  # in torch's order
    block_type: BlockType

    def read(self, order: np.ndarray | None = None) -> Weight:
        """With its rows in this order. The file is mapped only while the result is in use."""
        shape = gguf.quant_shape_to_byte_shape(self.shape, self.block_type)
        data = np.asarray(np.memmap(self.file, np.uint8, "c", self.offset, shape))
        if self.block_type not in _FLOATS:
            return Quantised(data if order is None else data[order], self.block_type)
        tensor = torch.from_numpy(data).view(_FLOATS[self.block_type])
        return tensor if order is None else tensor[order]


class GGUFFile:
    def __init__(self, name: str) -> None:
        self.path, *others = _parts(name)
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, StoredTensor] = {}
        for path in (self.path, *others):
            reader = _open(path)
            if path == self.path:
                self.metadata = {key: field.contents() for key, field in reader.fields.items()}
            for tensor in reader.tensors:
                shape = tuple(reversed(tensor.shape.tolist()))
                stored = StoredTensor(path, tensor.data_offset, shape, tensor.tensor_type)
                self.tensors[tensor.name] = stored


class _Reader(gguf.GGUFReader):
    """Reads arrays in bulk: the base class spends seconds and 100s of MB on a vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, count = struct.unpack_from("=IQ", data, orig_offs)
        offset, parts = orig_offs + struct.calcsize("=IQ"), list[Any]()
        if item_type == GGUFValueType.STRING:
            for _ in range(count):
                (length,) = struct.unpack_from("=Q", data, offset)
                parts.append(data[offset + 8 : offset + 8 + length])
                offset += 8 + length
        elif item_type in self.gguf_scalar_to_np:
            parts.append(np.frombuffer(data, self.gguf_scalar_to_np[item_type], count, offset))
            offset += parts[0].nbytes
        else:
            return super()._get_field_parts(orig_offs, raw_type)
        types = [GGUFValueType.ARRAY, GGUFValueType(item_type)]
        return offset - orig_offs, parts, list(range(len(parts))), types


def _open(path: Path) -> gguf.GGUFReader:
    if not path.is_file():
        raise MentoredError(f"there is no file {shown(path.name, 200)}")
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise MentoredError("it is a file, but not a GGUF file. For others, name their folder")
    try:
        reader = _Reader(path)
    except (ValueError, IndexError, OverflowError, struct.error) as error:
        raise MentoredError(
            f"{shown(path.name, 200)} is cut short, damaged or too new for the gguf package"
            f" ({hub.first_line(error)})"
        ) from error
    if reader.byte_order != "I":
        raise MentoredError("it was written for a processor with the other byte order")
    return reader


def _parts(name: str) -> list[Path]:
    """The files of a path, or of owner/repository/file.gguf on the Hub."""
    if (path := hub.local_path(name)) is not None:
        return [path.with_name(part) for part in _part_names(path.name)]
    location, at, revision = name.partition("@")
    owner, repository, file = location.split("/", 2)
    return hub.Repository(f"{owner}/{repository}{at}{revision}").files(_part_names(file))


def _part_names(name: str) -> list[str]:
    if (split := _PART.fullmatch(name)) is None:
        return [name]
    stem, count = split.groups()
    return [f"{stem}-{part:05}-of-{count}.gguf" for part in range(1, int(count) + 1)]
