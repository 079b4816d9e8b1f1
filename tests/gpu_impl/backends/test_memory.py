"""The memory that a container leaves."""

import psutil
import pytest
import torch

from mentored.gpu_impl.backends import memory

V2 = {"memory.max": "1000\n", "memory.current": "900\n", "memory.stat": "inactive_file 300\n"}
V1 = {
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "900\n",
    "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 100\ntotal_active_file 200\n",
}


@pytest.mark.parametrize(
    ("files", "expected"), [(V2, 400), (V1, 400), ({**V2, "memory.max": "max\n"}, 5000), ({}, 5000)]
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(
    files, expected, tmp_path, monkeypatch
):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    host = psutil.virtual_memory()._replace(available=5000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    assert memory.available_memory(torch.device("cpu")) == expected
