"""Compares optimizers on twelve networks without training settings, for docs/accuracy.md.

Only validation errors are used. Each seed takes about four minutes of one core, or about one with
--kronecker.
"""

import argparse
import time
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
from bench.tables import print_header, print_row
from recipe_nets import SPECS

import mnistlm
from mnistlm.datasets import Dataset, split_holdout
from mnistlm.spec import load_net
from mnistlm.spec.loader import DEFAULT_SETTINGS
from mnistlm.training.initialization import create_untrained_model
from mnistlm.training.loop import fit


class Candidate(NamedTuple):
    """An optimizer's settings, and the learning rates at which it is tried."""

    settings: dict
    learning_rates: list[float]


EPOCH_COUNT = 2
VALIDATION_SAMPLE_COUNT = 15_000
REPORTED_SAMPLE_COUNT = 10_000  # errors are scaled to this many samples
DEFAULT_NAME = "diagonal LM"
DEFAULT_RATE = 0.001
CONTROL_SETTINGS = {"train.optimizer": "sgd", "train.centre": True, "train.max_step": 0.003}
ADAM_SETTINGS = {"train.optimizer": "adam", "train.warmup": DEFAULT_SETTINGS["train.warmup"]}
ADAM_RATES = [0.003, 0.006, 0.012, 0.024]
CANDIDATES = {
    DEFAULT_NAME: Candidate({}, [0.0003, DEFAULT_RATE, 0.003]),
    "control": Candidate(DEFAULT_SETTINGS | CONTROL_SETTINGS, [3, 10, 30, 100]),
    "Adam": Candidate(ADAM_SETTINGS, ADAM_RATES),
    "centred Adam": Candidate(ADAM_SETTINGS | {"train.centre": True}, ADAM_RATES),
    "fixed damping": Candidate({"hessian.damping": 0.005}, [DEFAULT_RATE, 0.003, 0.01]),
    "half the bound": Candidate({"train.max_step": 0.0015}, [DEFAULT_RATE]),
    "twice the bound": Candidate({"train.max_step": 0.006}, [DEFAULT_RATE]),
}

KRONECKER_SETTINGS = {"train.optimizer": "kronecker-lm"}
KRONECKER_COLUMNS = {
    "kronecker-lm": KRONECKER_SETTINGS,
    "its control": KRONECKER_SETTINGS | {"hessian.factors": False},
    "diagonal-lm": {},
}


def measure_errors(spec: dict, settings: dict, dataset: Dataset, threads: int) -> float:
    """Train, and return the errors per 10,000 validation samples. Divergence counts as chance."""
    net = load_net(spec, {"train.epochs": EPOCH_COUNT, "train.rescue": False, **settings})
    train_set, validation_set = split_holdout(dataset.train, VALIDATION_SAMPLE_COUNT)
    try:
        _, history = fit(create_untrained_model(net, dataset), train_set, validation_set, threads)
    except mnistlm.DivergedError:
        return REPORTED_SAMPLE_COUNT * (1 - 1 / len(dataset.classes))
    return REPORTED_SAMPLE_COUNT * history[-1].held_errors / VALIDATION_SAMPLE_COUNT


def measure_mean_errors(
    label: str, settings: dict, dataset: Dataset, seeds: list[int], threads: int
) -> np.ndarray:
    """Print the errors of each network for each seed, and return their means over the seeds."""
    errors_by_seed = []
    for seed in seeds:
        seeded_settings = settings | {"train.seed": seed}
        errors = [
            measure_errors(spec, seeded_settings, dataset, threads) for spec in SPECS.values()
        ]
        print(f"{label}, seed {seed}:", *map(round, errors), flush=True)
        errors_by_seed.append(errors)
    return np.mean(errors_by_seed, axis=0)


def compare_kronecker(dataset: Dataset, seeds: list[int], threads: int) -> None:
    """Print the errors of each of KRONECKER_COLUMNS at its default rate, and the CPU time."""
    columns = []
    cpu_seconds = []
    for name, settings in KRONECKER_COLUMNS.items():
        start_time = time.process_time()
        columns.append(measure_mean_errors(name, settings, dataset, seeds, threads))
        cpu_seconds.append((time.process_time() - start_time) / len(seeds))
    rows = dict(zip(SPECS, np.transpose(columns), strict=True))
    rows["geometric mean"] = [geometric_mean(column) for column in columns]
    rows["CPU seconds for all twelve"] = cpu_seconds
    print()
    print_header(["net", *KRONECKER_COLUMNS])
    for name, row in rows.items():
        print_row(name, *(f"{value:.0f}" for value in row))


def print_table(errors: dict[tuple[str, float], np.ndarray]) -> None:
    """Print each candidate at its best single rate, and each network at its best of all settings.

    `errors` maps (candidate name, learning rate) to the errors of each network. Networks are
    averaged by the geometric mean, so that each has the same weight.
    """
    columns = {"default": errors[DEFAULT_NAME, DEFAULT_RATE]}
    for name, candidate in CANDIDATES.items():
        if len(candidate.learning_rates) > 1:
            rate = min(candidate.learning_rates, key=lambda r: geometric_mean(errors[name, r]))
            columns[f"{name}, {rate}"] = errors[name, rate]
    columns["tuned"] = np.min(list(errors.values()), axis=0)
    rows = dict(zip(SPECS, np.transpose(list(columns.values())), strict=True))
    rows["geometric mean"] = np.array([geometric_mean(column) for column in columns.values()])
    print()
    print_header(["net", *columns, "default over tuned"])
    for name, row in rows.items():
        print_row(name, *(f"{value:.0f}" for value in row), f"{row[0] / row[-1] - 1:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a dataset of 28×28 images in ten classes (default: MNIST)")
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--kronecker", action="store_true", help="compare kronecker-lm instead")
    arguments = parser.parse_args()
    dataset = mnistlm.inspect(arguments.data)
    if arguments.kronecker:
        compare_kronecker(dataset, arguments.seeds, arguments.threads)
        return
    mean_errors = {}
    for name, candidate in CANDIDATES.items():
        for rate in candidate.learning_rates:
            settings = candidate.settings | {"train.rate": rate}
            mean_errors[name, rate] = measure_mean_errors(
                f"{name}, rate {rate}", settings, dataset, arguments.seeds, arguments.threads
            )
    print_table(mean_errors)


if __name__ == "__main__":
    main()
