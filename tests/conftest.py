import os
import shutil

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers that each spin on every core slow one another tenfold.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


def has_gpu():
    if not shutil.which("nvidia-smi"):  # spares importing torch
        return False
    import torch

    return torch.cuda.is_available()


# Triton reads this as it is imported, which torch or transformers may do at any time.
os.environ.setdefault("TRITON_INTERPRET", "0" if has_gpu() else "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
