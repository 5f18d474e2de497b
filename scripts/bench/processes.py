"""Whole processes: each command on small and large datasets, and the time to 100 test errors."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.tables import print_header, print_row
from bench.timing import load_mnist_train

SAMPLE_COUNTS = (100, 60_000, 600_000)
MAX_TEST_SAMPLE_COUNT = 10_000
RACE_SEEDS = (0, 1, 2)
# A new parent process for each measurement, because a child's peak memory starts at its parent's.
MEASURING_PROGRAM = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float
    stdout: str


def measure_python(*arguments: object, **environment: str) -> Measurement:
    """Run Python with `arguments` and additional environment variables. Exit if it fails."""
    command = [sys.executable, "-c", MEASURING_PROGRAM, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if process.returncode:
        sys.exit(process.stderr)
    *output_lines, last_line = process.stdout.splitlines()
    seconds, megabytes = map(float, last_line.split())
    return Measurement(seconds, megabytes, "\n".join(output_lines))


def _measure_command(*arguments: object, **environment: str) -> str:
    """Run `mnistlm` with `arguments`, and return its time and peak memory as a table cell."""
    measurement = measure_python("-m", "mnistlm", *arguments, **environment)
    return f"{measurement.seconds:.2f} s, {measurement.peak_megabytes:.0f} MB"


def _prepare_commands(directory: Path, sample_count: int) -> dict[str, list[object]]:
    """Write datasets of `sample_count` images, and return each command's arguments by title."""
    mnist = load_mnist_train()
    samples = mnist.take(np.arange(sample_count) % len(mnist.labels))
    unsplit_path = directory / f"{sample_count}.npz"
    split_path = directory / f"split{sample_count}.npz"
    np.savez(unsplit_path, x=samples.images, y=samples.labels)
    np.savez(
        split_path,
        x_train=samples.images,
        y_train=samples.labels,
        x_test=samples.images[:MAX_TEST_SAMPLE_COUNT],
        y_test=samples.labels[:MAX_TEST_SAMPLE_COUNT],
    )
    run_directory = directory / "run"
    train_options = ["--out", run_directory, "--overwrite", "--data", split_path]
    return {
        "train --epochs 1": ["train", "--epochs", 1, *train_options],
        "evaluate": ["evaluate", run_directory, "--data", unsplit_path],
        "hessian": ["hessian", run_directory, "--data", unsplit_path],
        "predict --csv": ["predict", run_directory, unsplit_path, "--csv", directory / "out.csv"],
    }


def benchmark_commands() -> None:
    """Print each command's time and memory: with an empty kernel cache, then by dataset size."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        commands_by_size = [_prepare_commands(directory, count) for count in SAMPLE_COUNTS]
        size_titles = [f"{count:,}" for count in SAMPLE_COUNTS]
        print_header(["command", f"{SAMPLE_COUNTS[0]}, cold", *size_titles])
        for title, arguments in commands_by_size[0].items():
            empty_cache = str(directory / f"cache {title}")
            cold_cell = _measure_command(*arguments, MNISTLM_CACHE=empty_cache)
            warm_cells = [_measure_command(*commands[title]) for commands in commands_by_size]
            print_row(f"`{title}`", cold_cell, *warm_cells)
        print(f"\n--help: {_measure_command('--help')}; describe: {_measure_command('describe')}")
        for command, output_name in (("export", "model.onnx"), ("report", "report.html")):
            cell = _measure_command(command, directory / "run", "--out", directory / output_name)
            print(f"{command}: {cell}")


def benchmark_race() -> None:
    """Print the median time and the test errors of `train fast` and of torch_race.py."""
    runs: dict[str, list[tuple[float, int]]] = {"mnistlm": [], "PyTorch": []}
    with tempfile.TemporaryDirectory() as directory:
        for seed in RACE_SEEDS:
            options = ["--seed", seed, "--out", Path(directory, str(seed)), "--json"]
            seconds, _, stdout = measure_python("-m", "mnistlm", "train", "fast", *options)
            runs["mnistlm"].append((seconds, json.loads(stdout)["test_errors"]))
            seconds, _, stdout = measure_python(Path(__file__).with_name("torch_race.py"), seed)
            runs["PyTorch"].append((seconds, int(stdout)))
    median_seconds = {}
    for name, results in runs.items():
        durations, error_counts = zip(*results, strict=True)
        median_seconds[name] = statistics.median(durations)
        print(f"{name}: {median_seconds[name]:.2f} s, test errors {list(error_counts)}")
    print(f"speedup: {median_seconds['PyTorch'] / median_seconds['mnistlm']:.2f}x")
