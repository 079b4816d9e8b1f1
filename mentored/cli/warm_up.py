"""Give the disk and the compiler their work while Python is still importing torch."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_CHUNK_BYTES = 1 << 26  # large, as every read waits for the importing thread to yield the GIL


def warm_up(models: Iterable[str]) -> None:
    files = [file for model in models for file in _weights_on_disk(model)]
    threading.Thread(target=_read, args=(files,), daemon=True).start()
    from mentored.gpu_impl.backends.cpu.library import build_ahead

    build_ahead()


def _weights_on_disk(model: str) -> list[Path]:
    from huggingface_hub import try_to_load_from_cache

    with suppress(OSError, ValueError):  # loading will say what is wrong with the name
        if Path(model).is_file():  # GGUF
            return [Path(model)]
        config = try_to_load_from_cache(model, "config.json") if not Path(model).is_dir() else None
        folder = Path(config).parent if isinstance(config, str) else Path(model)
        return sorted(folder.glob("model*.safetensors"))
    return []


def _read(files: list[Path]) -> None:
    """Bring the files into the system's cache, if it has room for them beside the models."""
    import psutil

    buffer = bytearray(_CHUNK_BYTES)
    with suppress(OSError):
        if 2 * sum(file.stat().st_size for file in files) > psutil.virtual_memory().available:
            return
        for file in files:
            with file.open("rb", buffering=0) as opened:
                while opened.readinto(buffer):
                    pass
