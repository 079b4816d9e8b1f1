"""Check and time the decoder on an NVIDIA GPU, in under eight minutes: `python -m benchmarks.gpu`.

It needs no network, no model files and no install. It runs the CUDA tests and then
`mentored bench --random-weights`, and both write to --output as they go. Exits 1 if a test fails,
or either step is cut short.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from time import monotonic

import psutil
import torch

from mentored.cli.commands.bench import print_random_report
from mentored.cli.output import note, print_table
from mentored.files.atomic import make_folder

ROOT = Path(__file__).parent.parent
TESTS = [
    "tests/gpu_impl/backends/test_triton_rules.py",
    "tests/gpu_impl/backends/test_triton_model.py",
    "tests/gpu_impl/backends/test_graphs.py",
    "tests/gpu_impl/test_sequence_law.py",
]
TESTS_END, BENCH_END = 240, 460  # seconds from the start
# For 8b on an H100. By the start of a part's name: its measure, and the most that it should be.
GOALS = {
    "target pass": ("over_floor", 1.35),
    "draft step": ("over_floor", 1.8),
    "verifying": ("seconds", 1e-4),
    "round": ("over_floor", 1.1),
}


def main() -> int:
    began = monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="gpu-report", metavar="FOLDER")
    parser.add_argument("--size", default="8b", choices=["8b", "3b", "small"])
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no NVIDIA GPU. On a CPU, try: mentored bench --random-weights")
    folder = make_folder(args.output).resolve()
    file = folder / "bench.json"
    file.unlink(missing_ok=True)  # an earlier run's figures must not pass for this one's
    tests = "pytest", "-m", "cuda and not hub", "--verbose", "--tb=short", *TESTS
    bench = "mentored", "bench", "--random-weights", args.size, "--prompts", "3", "--output", file
    outcomes = {
        "tests": run(tests, folder / "tests.log", began + TESTS_END),
        "bench": run(bench, folder / "bench.log", began + BENCH_END),
    }
    if file.exists():
        report = json.loads(file.read_text())
        print_random_report(report)
        print_table(("goal for 8b on an H100", "at most", "measured", ""), goals(report["parts"]))
    for step, outcome in outcomes.items():
        print(f"{step}: {outcome}; see {folder / step}.log")
    return int(set(outcomes.values()) != {"passed"})


def run(module: tuple[object, ...], log: Path, deadline: float) -> str:
    note(f"Running {module[0]}, into {log}")
    command = [sys.executable, "-u", "-m", *map(str, module)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with log.open("w") as output:
        process = psutil.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            return "failed" if process.wait(max(0, deadline - monotonic())) else "passed"
        except psutil.TimeoutExpired:
            for each in (*process.children(recursive=True), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
            return "ran out of time"


def goals(parts: list[dict]) -> list[list[str]]:
    rows = []
    for start, (measure, most) in GOALS.items():
        values = [part[measure] for part in parts if part["name"].startswith(start)]
        verdict = "not reached" if not values else "met" if max(values) <= most else "missed"
        measured = f"{max(values):.3g}" if values else ""
        rows.append([f"{start}: {measure.replace('_', ' ')}", f"{most:g}", measured, verdict])
    return rows


if __name__ == "__main__":
    sys.exit(main())
