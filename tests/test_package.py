"""What is imported when, and what a wheel holds."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu_impl.toys import byte_tokenizer, saved, tiny

ROOT = Path(__file__).parent.parent
FOLDERS = ("mentored", "reference", "solvers", "proofs_checks", "gpu_impl")
HELP = "from mentored.cli._main import _parser; _parser().format_help()"


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (HELP, {"torch", "numpy", "scipy", "transformers", "hypothesis", "matplotlib"}),
        ("import mentored.reference", {"torch", "numpy", "scipy"}),
        ("import mentored.solvers, mentored.proofs_checks", {"torch"}),
        ("import mentored.gpu_impl", {"transformers"}),
    ],
)
def test_heavy_imports_are_lazy(code, absent):
    command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "mentored" in loaded
    assert not absent & set(loaded)


def test_a_wheel_is_whole_and_generates_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in FOLDERS:
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=ignore)
    files = {
        Path("mentored", *path.relative_to(source).parts[name == "mentored" :])
        for name in FOLDERS
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site]
    subprocess.run([*install, source], check=True, capture_output=True)
    assert not {file for file in files if not (site / file).is_file()}

    model = saved(tiny(vocabulary=256), tmp_path / "model", byte_tokenizer())
    code = "import mentored.cli as c, mentored.gpu_impl as g; print(g.__file__); exit(c.main())"
    output = subprocess.run(
        [sys.executable, "-c", code, "generate", "hi", "--target", model, "--max-new-tokens", "3"],
        cwd=site,
        env={**os.environ, "PYTHONPATH": str(site)},
        check=True,
        capture_output=True,
        text=True,
    )
    assert output.stdout.startswith(str(site))
    assert "3 tokens" in output.stderr
