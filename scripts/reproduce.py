"""Trains the classic systems and writes the table in docs/classics.md. About twenty minutes.

Name rows to run only those; the other rows are left as they are.
"""

import argparse
import re
import statistics
import time
from pathlib import Path
from typing import NamedTuple

from bench.tables import format_row

import mnistlm


class Experiment(NamedTuple):
    preset: str
    settings: dict
    published_error: str


DOCUMENT_PATH = Path(__file__).parents[1] / "docs" / "classics.md"
SEEDS = (0, 1, 2)
MAX_REPEATED_SECONDS = 300  # a longer run is made with one seed only
TEST_SAMPLE_COUNT = 10_000
NO_AUGMENTATION = {"distort.severity": 0}
EXPERIMENTS = {
    "oneill": Experiment("oneill", {}, "0.74% in 42 hours"),
    "lenet1989": Experiment("lenet1989", {}, "5.0% on USPS"),
    "lenet5-plain": Experiment("lenet5", NO_AUGMENTATION, "0.95%"),
    "lenet5": Experiment("lenet5", {}, "0.8%"),
    "simard": Experiment("simard", {}, "0.4%"),
    "simard-mlp-plain": Experiment("simard-mlp", NO_AUGMENTATION | {"train.epochs": 30}, "1.6%"),
    "simard-mlp": Experiment("simard-mlp", {}, "0.7%"),
    "mlp": Experiment("mlp", {}, "–"),
    "mlp-l1": Experiment("mlp", {"train.l1": 0.1}, "–"),
    "mlp-l2": Experiment("mlp", {"train.l2": 0.1}, "–"),
    "mlp-dropout": Experiment("mlp", {"layers.drop.rate": 0.1}, "–"),
}


def run_experiment(name: str) -> str:
    """Train the experiment with each seed, and return its row of the table."""
    preset, settings, published_error = EXPERIMENTS[name]
    error_counts = []
    durations = []
    for seed in SEEDS:
        start_time = time.perf_counter()
        outcome = mnistlm.train(preset, seed=seed, settings=settings).outcome
        durations.append(time.perf_counter() - start_time)
        error_counts.append(outcome.test_errors)
        if durations[0] > MAX_REPEATED_SECONDS:
            break
    settings_text = " ".join(f"`{key}={value}`" for key, value in settings.items())
    return format_row(
        name,
        f"`{preset}` {settings_text}",
        published_error,
        f"**{statistics.median(error_counts) / TEST_SAMPLE_COUNT:.2%}**",
        ", ".join(map(str, error_counts)),
        f"{statistics.median(durations):.0f} s",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"any of {', '.join(EXPERIMENTS)}")
    names = parser.parse_args().rows or list(EXPERIMENTS)
    unknown_names = [name for name in names if name not in EXPERIMENTS]
    if unknown_names:
        parser.error(f"unknown rows: {', '.join(unknown_names)}")
    for name in names:
        row = run_experiment(name)
        print(row, flush=True)
        document = DOCUMENT_PATH.read_text("utf-8")
        document, match_count = re.subn(rf"(?m)^\| {name} \|.*$", row, document, count=1)
        if not match_count:
            parser.error(f"{DOCUMENT_PATH} has no row named {name}")
        DOCUMENT_PATH.write_text(document, "utf-8")


if __name__ == "__main__":
    main()
