"""Measures pruned and quantized MNIST models, for docs/pruning.md and docs/devices.md.

Times are CPU time on one thread, without preprocessing: the best of several alternating rounds.
"""

import argparse
import time

import numpy as np
from bench.tables import print_header, print_row

import mnistlm
from mnistlm.compression.pruning import count_nonzero_connections
from mnistlm.evaluation.classification import count_errors
from mnistlm.interop.c_export import generate_c_files
from mnistlm.models import Model, load_model
from mnistlm.models.ensemble import require_single_model

ROUND_COUNT = 5
IMAGES_PER_ROUND = 2000
BATCH_SIZES = (1, IMAGES_PER_ROUND)


def measure_microseconds_per_image(model: Model, images: np.ndarray, batch_size: int) -> float:
    batches = np.split(images, len(images) // batch_size)
    start_time = time.process_time()
    for batch in batches:
        model.predict_scores(batch, threads=1)
    return (time.process_time() - start_time) / len(images) * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="run directories or model files")
    paths = parser.parse_args().models
    models = [require_single_model(load_model(path), "This script") for path in paths]
    test_set = mnistlm.inspect().test
    images = test_set.images[:IMAGES_PER_ROUND]
    rounds = [
        [
            [measure_microseconds_per_image(model, images, size) for size in BATCH_SIZES]
            for model in models
        ]
        for _ in range(ROUND_COUNT)
    ]
    titles = "nonzero parameters", "connections", "test errors", "µs, single", "µs, batched"
    print_header(["model", *titles, "constants in C"])
    for path, model, times in zip(paths, models, np.min(rounds, axis=0), strict=True):
        print_row(
            path,
            f"{model.nonzero_parameter_count:,}",
            f"{count_nonzero_connections(model):,}",
            count_errors(model, test_set, threads=1),
            *(f"{microseconds:.1f}" for microseconds in times),
            f"{generate_c_files(model, 'net').constant_bytes / 1000:.0f} kB",
        )


if __name__ == "__main__":
    main()
