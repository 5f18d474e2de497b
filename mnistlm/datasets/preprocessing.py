"""Preprocessing the splits of a dataset that has one object or character in each image."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from msgspec.structs import replace

from mnistlm.datasets.diagnostics import BlankImages, ColorStoredAsGray, UnreadableImages
from mnistlm.datasets.holdout import select_test_holdout
from mnistlm.datasets.labels import encode_labels, get_label_key
from mnistlm.datasets.options import DataOptions
from mnistlm.datasets.raw_dataset import RawDataset
from mnistlm.datasets.source import RawSplit, SkippedFile
from mnistlm.datasets.splits import ClassificationSplit
from mnistlm.errors import InputError
from mnistlm.imaging import (
    MNIST_CONFIG,
    PreprocessConfig,
    PreprocessResult,
    has_blank_class,
    preprocess_images,
)
from mnistlm.imaging.config_selection import InputConstraints, finalize_config, select_config
from mnistlm.imaging.dataset_statistics import (
    DatasetStatistics,
    compute_statistics,
    find_background_level,
)
from mnistlm.imaging.preprocess import find_blank_images
from mnistlm.utils.diagnostics import Diagnostic

MNIST_STATISTICS = DatasetStatistics(MNIST_CONFIG.size, 1, (0.0, 255.0), "uint8", [], False)
CHARACTER_CONSTRAINTS = InputConstraints(MNIST_CONFIG.size, 1)  # for synthesizing text lines
MAX_GLYPH_SIDE = 64  # pixels; larger characters are cleaned before lines are synthesized
# A few unreadable images are skipped. More than both of these limits mean a failed download.
MAX_UNREADABLE_COUNT = 5
MAX_UNREADABLE_FRACTION = 0.1


@dataclass
class PreprocessedSplits:
    """Some splits of a dataset, in the order in which they were requested.

    Attributes:
        failures: For each split, the error message of each unreadable image, by its raw index.
        statistics: Of the primary split as stored, if that was examined.
    """

    splits: Sequence[ClassificationSplit]
    classes: tuple[str, ...]
    config: PreprocessConfig
    failures: list[dict[int, str]]
    diagnostics: list[Diagnostic] = field(default_factory=list)
    statistics: DatasetStatistics | None = None

    def list_unreadable(self, raw: RawDataset) -> tuple[SkippedFile, ...]:
        """Return the images that could not be decoded."""
        return tuple(
            SkippedFile(str(raw.read(split.name).images[row]), message)
            for split, failures in zip(self.splits, self.failures, strict=True)
            for row, message in failures.items()
        )

    def collect_diagnostics(self, raw: RawDataset) -> list[Diagnostic]:
        """Return the diagnostics of discovery, reading and preprocessing, in that order."""
        unreadable = self.list_unreadable(raw)
        return [
            *raw.collect_diagnostics([split.name for split in self.splits]),
            *([UnreadableImages(unreadable)] if unreadable else []),
            *self.diagnostics,
        ]

    def find_data_loss(self, raw: RawDataset) -> list[str]:
        """Return a message for each split that lost many images, or a class, as unreadable."""
        messages = []
        for split, failures in zip(self.splits, self.failures, strict=True):
            if not failures:
                continue
            labels = raw.get_stored_labels(split.name)
            origin = raw.read(split.name).origin
            example = next(iter(failures.values()))
            max_count = max(MAX_UNREADABLE_COUNT, MAX_UNREADABLE_FRACTION * len(labels))
            lost = set(labels.tolist()) - set(drop_failures(labels, failures).tolist())
            if len(failures) > max_count:
                cause = f"{len(failures):,} of the {len(labels):,} images of {origin} cannot"
            elif lost and split.labels.ndim == 1 and split.name == raw.primary_split:
                cause = f"No image of the class '{get_label_key(min(lost))}' in {origin} can"
            else:
                continue
            messages.append(f"{cause} be read. Repair or remove them. For example: {example}")
        return messages


def drop_failures(values: np.ndarray, failures: Mapping[int, str]) -> np.ndarray:
    """Return `values` [N], which has one for each raw sample, without the unreadable samples'."""
    return np.delete(values, list(failures)) if failures else values


def list_sources(split: RawSplit, failures: Mapping[int, str]) -> list[str] | None:
    """Return the name of each readable image file, or None if the images are an array."""
    if isinstance(split.images, np.ndarray):
        return None
    return [str(image) for row, image in enumerate(split.images) if row not in failures]


def is_unmodified_mnist(raw: RawDataset, config: PreprocessConfig) -> bool:
    """Return whether `raw` is the bundled MNIST, to which `config` and the options do nothing."""
    return _is_default_mnist(raw) and replace(config, channels=1) == MNIST_CONFIG


def preprocess_for_model(
    raw: RawDataset, names: list[str], classes: tuple[str, ...], config: PreprocessConfig
) -> PreprocessedSplits:
    """Preprocess the splits `names` with an existing model's `config`."""
    results = [_preprocess_split(raw, name, config) for name in names]
    return _label_results(raw, names, results, classes, config)


def preprocess_for_finetuning(
    raw: RawDataset, names: list[str], classes: tuple[str, ...], config: PreprocessConfig
) -> PreprocessedSplits:
    """Preprocess the splits `names` with a base model's `config`, which the options may amend."""
    options = raw.options
    statistics = MNIST_STATISTICS if _is_default_mnist(raw) else _compute_primary_statistics(raw)
    if options.pixel_range:
        config = replace(
            config,
            pixel_range=options.pixel_range,
            pixel_type=statistics.pixel_type,
            is_range_explicit=True,
        )
    if options.prepare != "auto":
        config = replace(config, mode=options.prepare)
    results = [_preprocess_split(raw, name, config) for name in names]
    if not config.accepts_blank and not raw.is_bundled:
        labels = drop_failures(raw.get_labels(names[0]), results[0].failures)
        if has_blank_class(results[0].images, encode_labels(labels, classes)):
            config = replace(config, accepts_blank=True)
    preprocessed = _label_results(raw, names, results, classes, config)
    preprocessed.statistics = statistics
    return preprocessed


def preprocess_for_new_model(
    raw: RawDataset,
    names: list[str],
    classes: tuple[str, ...],
    constraints: InputConstraints,
    groups: np.ndarray | None = None,
) -> PreprocessedSplits:
    """Choose a config from the primary split, and preprocess the splits `names` with it.

    `groups` are those that the holdout will respect, if the dataset has no other labeled split.
    """
    if _is_default_mnist(raw) and min(constraints.size) >= min(MNIST_CONFIG.size):
        config = replace(MNIST_CONFIG, channels=3 if constraints.channels == 3 else 1)
        return preprocess_for_finetuning(raw, names, classes, config)
    statistics = _compute_primary_statistics(raw)
    config, diagnostics = _select_config(raw, statistics, constraints, groups)
    results = [_preprocess_split(raw, name, config) for name in names]
    labels = drop_failures(raw.get_labels(names[0]), results[0].failures)
    config = finalize_config(config, statistics, results, encode_labels(labels, classes))
    preprocessed = _label_results(raw, names, results, classes, config)
    preprocessed.diagnostics[:0] = diagnostics
    preprocessed.statistics = statistics
    return preprocessed


def _is_default_mnist(raw: RawDataset) -> bool:
    return raw.is_bundled and raw.options == DataOptions()


def _compute_primary_statistics(raw: RawDataset) -> DatasetStatistics:
    split = raw.read(raw.primary_split)
    return compute_statistics(split.images, raw.get_overrides(raw.primary_split), split.origin)


def _select_config(
    raw: RawDataset,
    statistics: DatasetStatistics,
    constraints: InputConstraints,
    groups: np.ndarray | None,
) -> tuple[PreprocessConfig, list[Diagnostic]]:
    """Choose the config from images that will be trained on, and from no held-out one."""
    split = raw.read(raw.primary_split)
    class_indices = np.unique(raw.get_labels(raw.primary_split), return_inverse=True)[1]
    if len(raw.labeled_splits) == 1 and not isinstance(split.images, np.ndarray):
        rows = np.flatnonzero(~select_test_holdout(class_indices, groups))
        split = split.take(rows)
        class_indices = class_indices[rows]
    overrides = raw.get_overrides(raw.primary_split)
    if constraints is CHARACTER_CONSTRAINTS and _need_cleaning_for_synthesis(split, statistics):
        overrides = (
            dataclasses.replace(overrides, mode="clean") if overrides.mode == "auto" else overrides
        )
    selection = select_config(statistics, constraints, overrides, split.images, class_indices)
    config = selection.config
    diagnostics: list[Diagnostic] = []
    if selection.cleaning_choice:
        diagnostics.append(selection.cleaning_choice)
    if statistics.channels > config.channels and not statistics.has_color:
        diagnostics.append(ColorStoredAsGray())
    return config, diagnostics


def _need_cleaning_for_synthesis(split: RawSplit, statistics: DatasetStatistics) -> bool:
    """Return whether the characters are photos or scans, which cannot be pasted into a line."""
    if isinstance(split.images, np.ndarray):
        return False
    is_small = statistics.size is not None and max(statistics.size) <= MAX_GLYPH_SIDE
    return not is_small or find_background_level(statistics.gray_samples) is None


def _preprocess_split(raw: RawDataset, name: str, config: PreprocessConfig) -> PreprocessResult:
    split = raw.read(name)
    if is_unmodified_mnist(raw, config) and config.channels == 1:
        return PreprocessResult.from_preprocessed(np.asarray(split.images))
    result = preprocess_images(split.images, config, raw.get_overrides(name), split.origin)
    if not len(result.images):
        raise InputError(next(iter(result.failures.values())))
    return result


def _label_results(
    raw: RawDataset,
    names: list[str],
    results: list[PreprocessResult],
    classes: tuple[str, ...],
    config: PreprocessConfig,
) -> PreprocessedSplits:
    splits = []
    diagnostics = PreprocessResult.merge_diagnostics(results)
    for name, result in zip(names, results, strict=True):
        labels = encode_labels(drop_failures(raw.get_labels(name), result.failures), classes)
        sources = list_sources(raw.read(name), result.failures)
        splits.append(ClassificationSplit(result.images, labels, sources, name))
        if sources:
            blank_sources = tuple(compress(sources, find_blank_images(result.images, config)))
            diagnostics += [BlankImages(blank_sources)] if blank_sources else []
    failures = [result.failures for result in results]
    return PreprocessedSplits(splits, classes, config, failures, diagnostics)
