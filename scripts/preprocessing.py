"""Compares the default's choice of cleaning or distortions with both explicit choices.

python scripts/preprocessing.py cleaning DATA...
python scripts/preprocessing.py distortions DATA... --spec fast
"""

import argparse
import logging
from collections.abc import Iterator

import mnistlm
from mnistlm.datasets import Dataset
from mnistlm.evaluation.classification import count_errors
from mnistlm.spec import Settings
from mnistlm.training.config import SpecResolver, resolve_config
from mnistlm.training.loop import train_on_dataset

THREAD_COUNT = 1


def count_test_errors(resolver: SpecResolver, dataset: Dataset) -> int:
    """Train on `dataset` as `mnistlm train` would, and score its test split."""
    net = resolve_config(resolver, dataset, THREAD_COUNT).net
    model = train_on_dataset(net, dataset, THREAD_COUNT, validate=False).model
    return count_errors(model, dataset.test, THREAD_COUNT)


def compare_cleaning(path: str, spec: str, settings: Settings) -> Iterator[str]:
    """Yield the default's choice, and the errors with --prepare clean and --prepare fit."""
    resolver = SpecResolver(spec, settings)
    datasets = {
        mode: mnistlm.inspect(path, spec, prepare=mode) for mode in ("auto", "clean", "fit")
    }
    default = datasets.pop("auto")
    yield f"{len(default.train.labels)} train, {len(default.test.labels)} test"
    yield "default clean" if default.preparation.was_cleaned else "default fit"
    for mode, dataset in datasets.items():
        yield f"{mode} {count_test_errors(resolver, dataset)}"


def compare_distortions(path: str, spec: str, settings: Settings) -> Iterator[str]:
    """Yield the default's choice, and the errors with --distort and --no-distort."""
    resolver = SpecResolver(spec, settings)
    dataset = mnistlm.inspect(path, spec)
    is_distorted = resolve_config(resolver, dataset, THREAD_COUNT).net.spec.distort.severity > 0
    yield f"{len(dataset.train.labels)} train, {len(dataset.test.labels)} test"
    yield "default on" if is_distorted else "default off"
    for name, severity in ("on", resolver.load_network().spec.distort.severity), ("off", 0):
        explicit_resolver = SpecResolver(spec, {**settings, "distort.severity": severity})
        yield f"{name} {count_test_errors(explicit_resolver, dataset)}"


def main() -> None:
    comparisons = {"cleaning": compare_cleaning, "distortions": compare_distortions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("choice", choices=comparisons)
    parser.add_argument("data", nargs="+")
    parser.add_argument("--spec", default="default")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for path in args.data:
        cells = comparisons[args.choice](path, args.spec, {"train.seed": args.seed})
        print(f"{path}: {'; '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
