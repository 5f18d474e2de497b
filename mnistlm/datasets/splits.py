"""Preprocessed, labeled splits: dividing, concatenating and fingerprinting them."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from mnistlm.datasets.source import TRAIN, VALIDATION
from mnistlm.errors import InputError

MNIST_FINGERPRINT = "f3639b56-fe3c2bd5-e4ca5f57-d43d5a64"
UNGROUPED_CHECKSUM_COUNT = 4  # images and labels, of the training and the test split


@dataclass
class ClassificationSplit:
    """One split, ready for a network.

    Attributes:
        images: uint8 [N, H, W] or [N, H, W, 3].
        labels: int32 [N], indices into the dataset's classes.
        sources: The file of each image, or None if the images were arrays.
        name: The split's name in results, such as "train" or "held-out".
        groups: int [N], equal for copies of one source image, or None if there are no copies.
    """

    images: np.ndarray
    labels: np.ndarray
    sources: Sequence[str] | None = None
    name: str = TRAIN
    groups: np.ndarray | None = field(default=None, kw_only=True)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.labels):,} {self.name} images)"

    @property
    def strata(self) -> np.ndarray:
        """int [N]: the stratum of each sample, from which a holdout draws in proportion."""
        return self.labels

    @property
    def class_indices(self) -> np.ndarray:
        """The class index of every object or character in the split."""
        return self.labels

    def take(self, rows: np.ndarray) -> Self:
        """Return a copy of the samples at the integer indices `rows`."""
        return replace(
            self,
            images=self.images[rows],
            labels=self.labels[rows],
            sources=self.sources and [self.sources[row] for row in rows],
            groups=None if self.groups is None else self.groups[rows],
        )


def concatenate_splits(parts: Sequence[ClassificationSplit], name: str) -> ClassificationSplit:
    """Concatenate `parts` into one split called `name`."""
    if len(parts) == 1:
        return replace(parts[0], name=name)
    sources = None
    if all(part.sources for part in parts):
        sources = [source for part in parts for source in part.sources or ()]
    images = np.concatenate([part.images for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    return ClassificationSplit(images, labels, sources, name)


def _order_for_holdout(strata: np.ndarray) -> np.ndarray:
    """Return the indices that may be held out, so that any prefix is a stratified sample.

    One member of each stratum is omitted, so that training keeps it.
    """
    shuffled = np.random.RandomState(0).permutation(len(strata))  # a stream NumPy never changes
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    stratum_sizes = np.bincount(strata)
    stratum_starts = np.cumsum(stratum_sizes) - stratum_sizes
    sizes = stratum_sizes[strata[order]]
    ranks = np.arange(len(strata)) - stratum_starts[strata[order]]
    is_available = ranks < sizes - 1
    quantiles = (ranks + 0.5) / sizes
    return order[is_available][np.argsort(quantiles[is_available], kind="stable")]


def select_holdout(strata: np.ndarray, count: int, groups: np.ndarray | None) -> np.ndarray:
    """Return bool [N], true for `count` samples drawn in proportion from `strata` [N].

    The result is always the same. Each of the `groups` [N] is held out whole, so the count may be
    exceeded by less than one group. They are ignored if no stratum has two groups.
    """
    max_count = len(strata) - len(np.unique(strata))
    if not 0 <= count <= max_count:
        raise InputError(
            f"Cannot hold out {count:,} of {len(strata):,} samples: at most {max_count:,} can go "
            "if each class is to keep one."
        )
    if groups is not None and count:
        _, first_rows, sizes = np.unique(groups, return_index=True, return_counts=True)
        by_first_row = np.argsort(first_rows)
        order = by_first_row[_order_for_holdout(strata[first_rows[by_first_row]])]
        group_count = np.searchsorted(np.cumsum(sizes[order]), count) + 1
        if len(order):
            return np.isin(groups, groups[first_rows[order[:group_count]]])
    mask = np.zeros(len(strata), bool)
    mask[_order_for_holdout(strata)[:count]] = True
    return mask


def divide_split(
    split: ClassificationSplit, mask: np.ndarray, name: str
) -> tuple[ClassificationSplit, ClassificationSplit]:
    """Return the samples outside `mask` as "train", and those inside it as `name`."""
    train = split.take(np.flatnonzero(~mask))
    holdout = split.take(np.flatnonzero(mask))
    return replace(train, name=TRAIN), replace(holdout, name=name)


def split_holdout(
    split: ClassificationSplit, size: float, name: str = VALIDATION
) -> tuple[ClassificationSplit, ClassificationSplit]:
    """Return (train, holdout); see `select_holdout`. `size` is a count, or a fraction below 1."""
    count = max(round(size * len(split.labels)), 1) if 0 < size < 1 else int(size)
    return divide_split(split, select_holdout(split.strata, count, split.groups), name)


def compute_fingerprint(train: ClassificationSplit, test: ClassificationSplit) -> str:
    """Return checksums of both splits' images and labels, and of the training groups if any."""
    arrays = [train.images, train.labels, test.images, test.labels]
    if train.groups is not None:
        arrays.append(train.groups.astype("<i4"))
    return "-".join(f"{zlib.crc32(array.data):08x}" for array in arrays)


def get_label_checksums(fingerprint: str) -> list[str]:
    """Return the part of a fingerprint that depends only on the labels and their order."""
    return fingerprint.split("-")[1:UNGROUPED_CHECKSUM_COUNT:2]


def allows_groups(fingerprint: str | None) -> bool:
    """Return whether the run with this fingerprint, or a new one for None, groups its copies."""
    return fingerprint is None or len(fingerprint.split("-")) > UNGROUPED_CHECKSUM_COUNT
