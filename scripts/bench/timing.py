"""Timers, and the data and untrained models that they are used on."""

import time
from collections.abc import Callable
from functools import cache
from math import prod

import numpy as np

import mnistlm
from mnistlm.datasets import ClassificationSplit
from mnistlm.imaging import MNIST_CONFIG, PreprocessConfig
from mnistlm.models import Model
from mnistlm.spec import Net, apply_settings
from mnistlm.training.initialization import initialize_tensors
from mnistlm.training.trainer import Trainer

THREAD_COUNT = 2
ROUND_COUNT = 3  # of each measurement, of which the fastest is reported
ROUND_SECONDS = 0.25
EPOCH_SLICE_COUNT = 10  # in which interleaved epochs alternate
MAX_MARGIN_PIXELS = 12  # around a digit; in a larger input it is resized
MAX_DATASET_BYTES = 1 << 29


@cache
def load_mnist_train() -> ClassificationSplit:
    return mnistlm.inspect().train


def get_image_size(net: Net) -> tuple[int, int]:
    """Return MNIST's size if the input is only a margin larger, and otherwise the input's size."""
    margins = np.subtract(net.input_size, MNIST_CONFIG.size)
    has_small_margin = margins.min() >= 0 and margins.max() <= MAX_MARGIN_PIXELS
    return MNIST_CONFIG.size if has_small_margin else net.input_size


def create_benchmark_model(net: Net) -> Model:
    """Return an untrained model that takes the images of `load_digits`."""
    config = MNIST_CONFIG
    size = get_image_size(net)
    if net.channels == 3 or size != config.size:
        config = PreprocessConfig(size, size, size, channels=net.channels)
    return Model(net, initialize_tensors(net), tuple(map(str, range(net.class_count))), config)


def load_digits(net: Net) -> ClassificationSplit:
    """Return MNIST's training split, adapted to the input shape and class count of `net`."""
    mnist = load_mnist_train()
    size = get_image_size(net)
    sample_count = MAX_DATASET_BYTES // (net.channels * prod(size))
    images = mnist.images[:sample_count]
    for axis, length in enumerate(size, start=1):  # nearest-neighbor resampling
        images = images.take(np.arange(length) * images.shape[axis] // length, axis)
    if net.channels == 3:
        images = np.repeat(images[..., None], 3, axis=3)
    return ClassificationSplit(images, mnist.labels[:sample_count] % net.class_count)


def measure_call_rate(function: Callable[[], object]) -> float:
    """Return the calls per second over `ROUND_SECONDS`, after one warm-up call."""
    function()
    call_count = 0
    start_time = time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < ROUND_SECONDS:
        function()
        call_count += 1
    return call_count / elapsed


def measure_best_call_rates(functions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Return each function's best calls per second. Rounds alternate, so all see the same noise."""
    best_rates = dict.fromkeys(functions, 0.0)
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            best_rates[name] = max(best_rates[name], measure_call_rate(function))
    return best_rates


class TimedEpoch:
    """A real first epoch on MNIST with the default recipe, which can be run in slices."""

    def __init__(
        self, net: Net, batch_size: int, threads: int = THREAD_COUNT, **settings: object
    ) -> None:
        net = apply_settings(net, {"train.batch_size": batch_size, "train.rate": None, **settings})
        split = load_digits(net)
        self._sample_count = len(split.labels)
        self._trainer = Trainer(create_benchmark_model(net), split, threads)
        self._trainer.compile()
        self._chunks = self._trainer.train_epoch(previous_loss=0)

    def train_until(self, fraction: float) -> None:
        """Continue until `fraction` of the epoch's steps have been taken."""
        while self._trainer.position.step < fraction * self._trainer.schedule.steps_per_epoch:
            next(self._chunks)

    @property
    def samples_per_second(self) -> float:
        """The throughput of the finished epoch, without the time between its slices."""
        return self._sample_count / self._trainer.position.seconds


def measure_interleaved(*epochs: TimedEpoch) -> list[float]:
    """Run the epochs in alternating slices, and return each one's samples per second."""
    for slice_index in range(EPOCH_SLICE_COUNT):
        for epoch in epochs:
            epoch.train_until((slice_index + 1) / EPOCH_SLICE_COUNT)
    return [epoch.samples_per_second for epoch in epochs]
