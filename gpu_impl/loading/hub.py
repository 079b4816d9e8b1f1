"""Find a model's files: on this disk, in the Hugging Face Hub's cache, or else on the Hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.file_download import repo_folder_name

from mentored.spec.errors import MentoredError, shown

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
)
_JSON = ["*config.json", "*.safetensors.index.json", "*token*.json", "*vocab.json", "tekken.json"]
_AT_TOP = [*_JSON, "chat_template.json", "*.model", "merges.txt", "vocab.txt", "*.tiktoken"]
_DESCRIPTIONS = [*_AT_TOP, "*.jinja"]  # further chat templates have a folder of their own
_NESTED = [f"*/{pattern}" for pattern in _AT_TOP]


class Repository:
    """A folder, or a repository on the Hub. The Hub is asked only for what is not on disk."""

    def __init__(self, name: str) -> None:
        self._local = self._folder = local_path(name)
        self._id, _, revision = name.partition("@")
        self._revision = revision or None

    def cached(self) -> Path | None:
        """The folder, with whatever it holds so far. It stays the same if its branch moves."""
        for file in (CONFIG, ADAPTER_CONFIG, TOKENIZER_CONFIG):
            if self._folder is None:
                with suppress(ValueError):  # no repository could have this name
                    found = try_to_load_from_cache(self._id, file, revision=self._revision)
                    self._folder = Path(found).parent if isinstance(found, str) else None
        return self._folder

    def descriptions(self) -> Path:
        """The folder, with the model's configs and tokenizer, and not yet its weights."""
        folder = self.cached()
        if folder is None:
            return self._download_descriptions()
        if self._local is None and not self._is_described(folder):
            with suppress(MentoredError):  # offline, what is here may be all that there is
                self._download_descriptions()
        return folder

    def files(self, names: list[str]) -> list[Path]:
        """Where these files are, unless the repository has none such."""
        folder = self.cached() or self._snapshot_with(names)
        if folder is None:
            folder = self._download(names)
        elif self._local is None and not all((folder / name).is_file() for name in names):
            self._download(names)
        return [folder / name for name in names]

    def _is_described(self, folder: Path) -> bool:
        has_configs = (folder / CONFIG).is_file() and (folder / GENERATION_CONFIG).is_file()
        return (
            has_configs
            and has_tokenizer(folder)
            # Newer clients keep each repository's list of files, and notice one that is missing.
            and self._snapshot_with(_DESCRIPTIONS, _NESTED) is not None
        )

    def _snapshot_with(self, wanted: list[str], unwanted: list[str] | None = None) -> Path | None:
        try:
            folder = snapshot_download(
                self._id,
                revision=self._revision,
                allow_patterns=wanted,
                ignore_patterns=unwanted,
                local_files_only=True,
            )
        except (OSError, ValueError):
            return None
        return Path(folder)

    def _download_descriptions(self) -> Path:
        with _fetching():
            listed = HfApi().model_info(self._id, revision=self._revision).siblings or []
        names = [
            name
            for name in (file.rfilename for file in listed)
            if _matches(name, _DESCRIPTIONS) and not _matches(name, _NESTED)
        ]
        # The configs come last, so that a download that was cut short does not look whole.
        return self._download(sorted(names, key=lambda name: name in (CONFIG, GENERATION_CONFIG)))

    def _download(self, names: list[str]) -> Path:
        """One by one: `snapshot_download` needs a listing that some mirrors do not serve."""
        folder = self.cached() or self._snapshot_with([])
        for name in names:
            # A cached folder is named by its commit. Files from a later one might not fit it.
            revision = self._revision if folder is None else folder.name
            with _fetching(), suppress(RemoteEntryNotFoundError):
                path = Path(hf_hub_download(self._id, name, revision=revision))
                folder = self._folder = path.parents[name.count("/")]
        home = repo_folder_name(repo_id=self._id, repo_type="model")
        return folder or Path(constants.HF_HUB_CACHE, home)  # which has none of them


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


@contextmanager
def _fetching() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the HTTP client's errors differ between the hub's releases
        raise MentoredError(
            "it is not a folder, and could not be fetched from the Hugging Face Hub. Check the"
            f" name, your connection and, for a gated model, your login. ({first_line(error)})"
        ) from error


def local_path(name: str) -> Path | None:
    """What `name` is on this disk, or None for a name on the Hub."""
    path = os.path.expanduser(name)
    if os.path.exists(path):
        return Path(path)
    repository = name.partition("@")[0]
    if repository != name and os.path.exists(os.path.expanduser(repository)):
        raise MentoredError(f"{shown(repository, 200)} is on this disk, so it has no revisions")
    parts = repository.split("/")
    if is_gguf(repository):  # on the Hub it is owner/repository/file
        on_hub = len(parts) > 2 and not os.path.isdir(parts[0])
    else:
        on_hub = len(parts) <= 2 and not repository.endswith(("/", ".safetensors"))
    if not on_hub or os.path.isabs(name) or name.startswith((".", "~")):
        raise MentoredError("it is not a folder or a file: there is no such path")
    return None


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _TOKENIZER_FILES)


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
