"""Find a model by hub name, folder or object, and read what describes it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from mentored.spec.errors import MentoredError, shown

_DESCRIPTIONS = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt", "*.tiktoken"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint(Mapping[str, Tensor]):
    """Tensors in safetensors files. Each is mapped only while it is in use."""

    def __init__(self, files: list[Path]) -> None:
        self.size = sum(file.stat().st_size for file in files)
        self._homes: dict[str, Path] = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                self._homes.update(dict.fromkeys(opened.keys(), file))

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._homes[name], "pt") as opened:
            tensor: Tensor = opened.get_tensor(name)
            return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


class Source:
    """One model, before it is loaded. No pickle is read and no remote code is run."""

    def __init__(self, model: object, role: str) -> None:
        self.role = role
        self.loaded: Any = None
        if isinstance(model, torch.nn.Module):
            self.loaded = getattr(model, "_orig_mod", model)  # beneath torch.compile
            adapter = getattr(self.loaded, "active_peft_config", None)
            if adapter is not None and not adapter.is_prompt_learning:
                self.loaded = self.loaded.get_base_model()  # holds the adapters' layers
        # transformers' modelling code takes seconds to import, and the tuned runners need none.
        if self.loaded is not None and isinstance(self.loaded, transformers.PreTrainedModel):
            self.name = self.loaded.name_or_path or type(self.loaded).__name__
            self.config: Any = self.loaded.config
        elif isinstance(model, str | os.PathLike) and os.fspath(model):
            self.name = os.fspath(model)
            with self.explained():
                self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        else:
            raise MentoredError(
                f"the {role} must be a hub name, a folder or a transformers model,"
                f" not {shown(model)}"
            )

    @cached_property
    def folder(self) -> Path:
        folder = _locate(self.name, _DESCRIPTIONS, ["config.json"])
        if not (folder / "config.json").is_file():
            raise MentoredError(f"the {self.role} {shown(self.name, 200)} has no config.json")
        return folder

    @cached_property
    def checkpoint(self) -> Checkpoint:
        names = [_SINGLE]
        with self.explained():
            if not (self.folder / _SINGLE).is_file() and (self.folder / _INDEX).is_file():
                index = json.loads((self.folder / _INDEX).read_text("utf-8"))
                names = sorted(set(index["weight_map"].values()))
            if not all((self.folder / name).is_file() for name in names):
                self.folder = _locate(self.name, [*_DESCRIPTIONS, *names], names)
            if not all((self.folder / name).is_file() for name in names):
                raise MentoredError(
                    f"the {self.role} {shown(self.name, 200)} lacks its safetensors weights."
                    " Pickles are never opened: load one that you trust with transformers, and"
                    " pass the model"
                )
            return Checkpoint([self.folder / name for name in names])

    def generation_config(self) -> Any:
        if self.loaded is not None:
            return getattr(self.loaded, "generation_config", None) or GenerationConfig()
        with self.explained():
            if (self.folder / "generation_config.json").is_file():
                return GenerationConfig.from_pretrained(self.folder)
            return GenerationConfig.from_model_config(self.config)

    def tokenizer(self) -> Any:
        """The one stored with the model, or None. A loaded model's is sought only on disk."""
        if self.loaded is None:
            folder: Path | None = self.folder
        else:
            folder = _on_disk(self.loaded.name_or_path, _DESCRIPTIONS)
        if folder is None or not any((folder / name).is_file() for name in _TOKENIZER_FILES):
            return None
        with self.explained():
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a failure to read this model into one short message."""
        try:
            yield
        except (MentoredError, MemoryError):
            raise
        except Exception as error:  # the hub, tokenizers and safetensors share no base class
            reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
            raise MentoredError(
                f"cannot load the {self.role} {shown(self.name, 200)}: {reason}"
            ) from error


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    folder = _locate(os.fspath(name), _DESCRIPTIONS, ["tokenizer_config.json"])
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise MentoredError(f"cannot load the tokenizer {shown(name, 200)}: {error}") from error


def _on_disk(name: str, patterns: list[str]) -> Path | None:
    if not name:
        return None
    if os.path.isdir(folder := os.path.expanduser(name)):
        return Path(folder)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
    except (OSError, ValueError):
        return None


def _locate(name: str, patterns: list[str], needed: list[str]) -> Path:
    """The model's folder. The hub is asked only for what is not on disk."""
    folder = _on_disk(name, patterns)
    if folder is not None and (
        os.path.isdir(os.path.expanduser(name)) or all((folder / file).exists() for file in needed)
    ):
        return folder
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the HTTP client's errors differ between the hub's releases
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise MentoredError(
            f"{shown(name, 200)} is not a folder, and could not be fetched from the Hugging Face"
            f" Hub. Check the name, your connection and, for a gated model, your login. ({reason})"
        ) from error
