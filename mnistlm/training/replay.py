"""Replay: mixing MNIST into a fine-tuning set, so that the model does not forget its digits."""

from dataclasses import replace

import numpy as np

from mnistlm.datasets import ClassificationSplit, ModelInputSpec, TextLineSplit, load_split
from mnistlm.imaging import MNIST_CONFIG

DIGITS = tuple("0123456789")
REPLAY_SAMPLE_COUNT = 4000  # MNIST images that are mixed into a smaller set
REPLAY_CHARACTER_COUNT = 20_000  # MNIST images from which lines are synthesized among real ones


def starts_with_digits(classes: tuple[str, ...]) -> bool:
    """Return whether MNIST's labels index the same classes."""
    return classes[: len(DIGITS)] == DIGITS


def add_replay_samples(split: ClassificationSplit) -> ClassificationSplit:
    """Mix MNIST into `split`. Its own images are repeated to make up about a third."""
    mnist, _ = load_split(None, ModelInputSpec(MNIST_CONFIG, DIGITS), "train")
    if isinstance(split, TextLineSplit):
        return replace(split, replay_characters=mnist.take(np.arange(REPLAY_CHARACTER_COUNT)))
    images = split.images
    if images.shape[1:] != MNIST_CONFIG.size:  # characters for a CTC model may be smaller
        from mnistlm.imaging.resize import resize_and_pad

        images = resize_and_pad(images, images.shape[1:], MNIST_CONFIG.size)
    repeat_count = max(REPLAY_SAMPLE_COUNT // 2 // len(images), 1)
    return ClassificationSplit(
        np.concatenate([images] * repeat_count + [mnist.images[:REPLAY_SAMPLE_COUNT]]),
        np.concatenate([split.labels] * repeat_count + [mnist.labels[:REPLAY_SAMPLE_COUNT]]),
        name=split.name,
    )
