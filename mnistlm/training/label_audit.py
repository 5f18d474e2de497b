"""Finding wrong labels by cross-validation: each image is scored by a net that never saw it."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np

from mnistlm.datasets import ClassificationSplit, Dataset
from mnistlm.datasets.source import ALL
from mnistlm.datasets.splits import concatenate_splits
from mnistlm.errors import InputError
from mnistlm.imaging import PreprocessConfig
from mnistlm.spec import Net, apply_settings
from mnistlm.training.callbacks import ProgressCallback
from mnistlm.training.initialization import create_untrained_model
from mnistlm.training.loop import fit
from mnistlm.utils.diagnostics import Diagnostic, log_diagnostics
from mnistlm.utils.formatting import format_count, format_list

MIN_SCORE = 1e-6  # with squared error, even the highest score can be negative
MAX_SUSPECT_FRACTION = 0.2  # above this, the nets are more likely to be wrong than the labels
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Suspect:
    """An image for which another class scores higher than its label."""

    source: str | None  # path of the image file, if there is one
    split: str
    index: int  # within that split, from 0
    label: str
    predicted: str
    score: float  # of the predicted class
    label_score: float


@dataclass(frozen=True)
class Audit:
    """The result of a label audit. The labels that are most likely to be wrong come first."""

    patterns: int  # samples
    folds: int
    classes: tuple[str, ...]
    suspects: list[Suspect]
    images: np.ndarray = field(repr=False)  # of the suspects, preprocessed
    scores: np.ndarray = field(repr=False)  # [sample, class]: training, test, then validation
    preparation: PreprocessConfig = field(repr=False)

    def __repr__(self) -> str:
        return f"Audit({format_count(len(self.suspects), 'suspect')} in {self.patterns:,} samples)"


class SingletonClasses(Diagnostic, frozen=True):
    class_names: tuple[str, ...]

    def format_message(self) -> str:
        return f"A class of one image is always a suspect: {format_list(self.class_names)}."


class TooManySuspects(Diagnostic, frozen=True):
    suspect_fraction: float

    def format_message(self) -> str:
        return (
            f"The nets dispute {self.suspect_fraction:.0%} of the labels, so many suspects may be "
            "their own mistakes. A stronger spec, such as 'default', gives a better list."
        )


def audit_labels(net: Net, dataset: Dataset, fold_count: int, threads: int) -> Audit:
    """Audit all splits together. A dataset without a test split must have `test is train`."""
    if dataset.test is dataset.train:
        splits = [replace(dataset.train, name=ALL)]
    else:
        splits = [split for split in (dataset.train, dataset.test, dataset.validation) if split]
    merged = concatenate_splits(splits, ALL)
    sample_count = len(merged.labels)
    if not 2 <= fold_count <= sample_count:
        raise InputError(f"folds must be between 2 and {sample_count:,}, got {fold_count:,}")
    scores = _cross_validate(net, dataset, merged, fold_count, threads)
    label_scores = scores[np.arange(sample_count), merged.labels]
    top_scores = scores.max(axis=1)
    rows = np.flatnonzero(label_scores < top_scores)
    # By ratio, not difference: a wrong label scores nearly 0 even if two other classes are tied.
    ratios = label_scores[rows] / top_scores[rows].clip(MIN_SCORE)
    rows = rows[np.argsort(ratios, kind="stable")]
    split_names = [split.name for split in splits for _ in split.labels]
    split_indices = [index for split in splits for index in range(len(split.labels))]
    suspects = [
        Suspect(
            source=merged.sources[row] if merged.sources else None,
            split=split_names[row],
            index=split_indices[row],
            label=dataset.classes[merged.labels[row]],
            predicted=dataset.classes[scores[row].argmax()],
            score=float(top_scores[row]),
            label_score=float(label_scores[row]),
        )
        for row in rows.tolist()
    ]
    log_diagnostics(logger, _diagnose_audit(dataset.classes, merged.labels, len(suspects)))
    return Audit(
        patterns=sample_count,
        folds=fold_count,
        classes=dataset.classes,
        suspects=suspects,
        images=merged.images[rows],
        scores=scores,
        preparation=dataset.preparation,
    )


def assign_stratified_folds(labels: np.ndarray, fold_count: int, seed: int) -> np.ndarray:
    """Return int [sample]: a fold index for each, with every class divided evenly."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    sorted_by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    fold_indices = np.empty(len(labels), int)
    fold_indices[sorted_by_class] = np.arange(len(labels)) % fold_count
    return fold_indices


def _cross_validate(
    net: Net, dataset: Dataset, split: ClassificationSplit, fold_count: int, threads: int
) -> np.ndarray:
    """Return float32 [sample, class], each row from a net that was trained on the other folds."""
    seed = net.spec.train.seed
    fold_indices = assign_stratified_folds(split.labels, fold_count, seed)
    scores = np.empty((len(fold_indices), net.class_count), np.float32)
    callbacks = [ProgressCallback("Cross-validating", fold_count)]
    for fold in range(fold_count):
        in_fold = fold_indices == fold
        train_set = split.take(np.flatnonzero(~in_fold))
        untrained = create_untrained_model(
            apply_settings(net, {"train.seed": seed + fold}), dataset
        )
        model = fit(untrained, train_set, threads=threads, callbacks=callbacks).model
        scores[in_fold] = model.predict_scores(split.images[in_fold], threads)
    return scores


def _diagnose_audit(
    classes: tuple[str, ...], labels: np.ndarray, suspect_count: int
) -> list[Diagnostic]:
    diagnostics: list[Diagnostic] = []
    singletons = tuple(classes[index] for index in np.flatnonzero(np.bincount(labels) == 1))
    if singletons:
        diagnostics.append(SingletonClasses(singletons))
    if suspect_count > MAX_SUSPECT_FRACTION * len(labels):
        diagnostics.append(TooManySuspects(suspect_count / len(labels)))
    return diagnostics
