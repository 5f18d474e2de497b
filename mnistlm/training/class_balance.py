"""Oversampling and logit adjustment for rare classes (`train.balance`)."""

import numpy as np

from mnistlm.datasets import ClassificationSplit

RARITY_RATIO = 4  # a class is rare if the median sample's class is over this many times as large
OVERSAMPLED_FRACTION = 0.5  # size of a rare class after oversampling, relative to that class
ADJUSTMENT_SAMPLE_COUNT = 60  # the odds of a rare class of n samples are raised 60 / n times
MAX_ODDS_RATIO = 10


def find_rare_classes(labels: np.ndarray) -> np.ndarray:
    """Return the indices of the classes that have samples, but far fewer than is typical."""
    counts = np.bincount(labels)
    median_class_size = np.median(counts[labels])
    return np.flatnonzero((counts > 0) & (RARITY_RATIO * counts < median_class_size))


def oversample_rare_classes(split: ClassificationSplit) -> ClassificationSplit:
    """Repeat the samples of each rare class. The repeats at most about double the split."""
    labels = split.labels
    rare_classes = find_rare_classes(labels)
    if not len(rare_classes):
        return split
    counts = np.bincount(labels)
    median_class_size = np.median(counts[labels])
    target_size = min(OVERSAMPLED_FRACTION * median_class_size, len(labels) / len(rare_classes))
    repeat_counts = np.ones(len(counts), int)
    repeat_counts[rare_classes] = np.ceil(target_size / counts[rare_classes])
    return split.take(np.repeat(np.arange(len(labels)), repeat_counts[labels]))


def compute_logit_adjustments(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return float [class]: an offset, at most 0, that is added to each logit in training only.

    A net memorizes a handful of samples however often they are repeated, and gives their class
    too small a region. To overcome the offset it must enlarge that region. This is the logit
    adjustment of Menon and others (2021).
    """
    rare_classes = find_rare_classes(labels)
    odds_ratios = ADJUSTMENT_SAMPLE_COUNT / np.bincount(labels)[rare_classes]
    adjustments = np.zeros(class_count)
    adjustments[rare_classes] = -np.log(odds_ratios.clip(1, MAX_ODDS_RATIO))
    return adjustments
