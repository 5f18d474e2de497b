"""Loading a whole dataset for training: discover, read, preprocess, split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np

from mnistlm.datasets.description import DatasetDescription
from mnistlm.datasets.diagnostics import (
    CopiesKeptTogether,
    HoldoutCreated,
    LabelsLookLikeText,
    LabelsTakenAsCharacters,
    MissingClasses,
    NegativeLabel,
    SimilarClasses,
    SplitLeakage,
    TagCombinations,
)
from mnistlm.datasets.holdout import (
    HELD_OUT,
    count_leaked_samples,
    encode_digests,
    select_test_holdout,
)
from mnistlm.datasets.inventory import raise_if_unexplained
from mnistlm.datasets.labels import (
    apply_relabel,
    extend_classes,
    find_combined_tags,
    find_similar_classes,
    format_class_name,
)
from mnistlm.datasets.line_loader import (
    LineConstraints,
    has_single_character_labels,
    holds_lines,
    make_line_config,
    preprocess_lines,
    validate_line_lengths,
)
from mnistlm.datasets.options import Data, DataOptions
from mnistlm.datasets.preprocessing import (
    CHARACTER_CONSTRAINTS,
    PreprocessedSplits,
    drop_failures,
    is_unmodified_mnist,
    preprocess_for_finetuning,
    preprocess_for_new_model,
)
from mnistlm.datasets.raw_dataset import RawDataset, open_dataset
from mnistlm.datasets.source import TRAIN, LabelKind, ReadContext
from mnistlm.datasets.splits import (
    MNIST_FINGERPRINT,
    ClassificationSplit,
    allows_groups,
    compute_fingerprint,
    divide_split,
)
from mnistlm.datasets.text_lines import TextLineSplit
from mnistlm.errors import InputError
from mnistlm.imaging import PreprocessConfig
from mnistlm.imaging.config_selection import InputConstraints
from mnistlm.imaging.dataset_statistics import compute_statistics
from mnistlm.spec.values import NUMBER_CLASSES
from mnistlm.utils.diagnostics import Diagnostic, format_diagnostics
from mnistlm.utils.formatting import format_list

DIGITS = tuple("0123456789")
LINE_STATISTICS_SAMPLE_COUNT = 50
MAX_SIMILAR_PAIR_COUNT = 3  # that are reported
# Labels look like transcriptions if there are enough of them and few repeat.
MIN_TEXT_LABEL_COUNT = 20
SUSPICIOUS_DISTINCT_FRACTION = 1 / 3
MAX_DISTINCT_FRACTION = 0.9


@dataclass
class Dataset:
    """A preprocessed dataset.

    Attributes:
        test: What is scored at the end. Its `name` says which split it is.
        validation: The source's validation split, if it has a test split too.
        fingerprint: Checksums of `train` and `test`, by which a run recognizes its data.
        declared_classes: The source's own class order, if its format records one.
    """

    train: ClassificationSplit
    test: ClassificationSplit
    validation: ClassificationSplit | None
    classes: tuple[str, ...]
    preparation: PreprocessConfig
    description: DatasetDescription
    fingerprint: str
    diagnostics: tuple[Diagnostic, ...] = ()
    declared_classes: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        return f"Dataset({self.train}, {self.test}, classes {format_list(self.classes)})"

    def drop_leading_classes(self, count: int) -> "Dataset":
        """Return the dataset without its first `count` classes, which must have no samples."""

        def renumber(split: ClassificationSplit) -> ClassificationSplit:
            return replace(split, labels=split.labels - count)

        train = renumber(self.train)
        test = renumber(self.test)
        classes = self.classes[count:]
        class_counts = {
            name: sizes[count:] for name, sizes in self.description.class_counts.items()
        }
        return replace(
            self,
            train=train,
            test=test,
            validation=self.validation and renumber(self.validation),
            classes=classes,
            description=msgspec.structs.replace(
                self.description, classes=classes, class_counts=class_counts
            ),
            fingerprint=compute_fingerprint(train, test),
        )


@dataclass(frozen=True)
class ModelInputSpec:
    """What an existing model fixes about the data that it is given.

    Attributes:
        fingerprint: Of the dataset that it was trained on, if the data may be that one.
        line_constraints: For a CTC model.
        holdout_digests: From its run's description, to find the held-out samples by content.
    """

    preparation: PreprocessConfig
    classes: tuple[str, ...]
    fingerprint: str | None = None
    line_constraints: LineConstraints | None = None
    holdout_digests: str = ""


def load_dataset(
    data: Data,
    constraints: InputConstraints,
    options: DataOptions | None = None,
    model_input: ModelInputSpec | None = None,
    create_holdout: bool = True,
) -> Dataset:
    """Load every labeled split of `data`, for a new model or for the one that `model_input` has.

    An existing model's classes come first, and new ones follow. If `model_input` has a fingerprint,
    as when a run is resumed, the data is divided as that run divided it. Without `create_holdout`,
    a dataset that has no test split stays whole, and is its own `test`.
    """
    sizes = model_input.preparation.expected_sizes if model_input else (constraints.size,)
    labels_are_text = isinstance(constraints, LineConstraints)
    context = ReadContext(options or DataOptions(), sizes, labels_are_text)
    raw = open_dataset(data, context, include_siblings=True)
    run_fingerprint = model_input.fingerprint if model_input else None
    problems = list(raw.source.inventory.unexplained)
    if run_fingerprint is None:
        raise_if_unexplained(problems)
    label_problems, diagnostics = _check_labels(raw, labels_are_text)
    problems += label_problems
    if run_fingerprint is None:
        raise_if_unexplained(problems)
    groups = raw.find_groups() if allows_groups(run_fingerprint) and not raw.is_bundled else None
    preprocessed = _preprocess(raw, constraints, model_input, groups)
    problems += preprocessed.find_data_loss(raw)
    diagnostics = [*preprocessed.collect_diagnostics(raw), *diagnostics]
    dataset = _build_dataset(raw, preprocessed, groups, create_holdout, diagnostics)
    if dataset.fingerprint != run_fingerprint:  # a run may go on with the samples that it had
        raise_if_unexplained(problems)
    if isinstance(constraints, LineConstraints) and not isinstance(dataset.train, TextLineSplit):
        _validate_plain_background(dataset.preparation, raw.read(raw.primary_split).origin)
        return replace(dataset, preparation=make_line_config(constraints.size))
    return dataset


def _check_labels(raw: RawDataset, labels_are_text: bool) -> tuple[list[str], list[Diagnostic]]:
    """Return errors and warnings for labels that are tags or transcriptions, not classes."""
    labels = raw.get_labels(raw.primary_split)
    if labels_are_text or labels.dtype.kind not in "SU":
        return [], []
    split = raw.read(raw.primary_split)
    is_from_column = split.label_column is not None
    may_refuse = is_from_column and raw.options.label_column is None
    override = f"To make each of them a class anyway, give --label-column '{split.label_column}'."
    names = [format_class_name(label) for label in np.unique(labels).tolist()]
    tags = find_combined_tags(names) if is_from_column and not split.declared_classes else set()
    if tags and may_refuse:
        message = (
            f"{split.origin} is multi-label data, which is not supported: {len(tags):,} tags "
            f"({format_list(sorted(tags), 4)}) form {len(names):,} label combinations. {override}"
        )
        return [message], []
    if tags:
        return [], [TagCombinations(len(tags), len(names))]
    if len(labels) < MIN_TEXT_LABEL_COUNT:
        return [], []
    distinct_fraction = sum(len(name) > 1 for name in names) / len(labels)
    if may_refuse and distinct_fraction > MAX_DISTINCT_FRACTION:
        message = (
            f"{split.origin} has {len(names):,} different labels for {len(labels):,} images. If "
            "they are the texts of lines, train the preset 'reader', or give --from reader in "
            f"place of the spec. {override}"
        )
        return [message], []
    is_suspicious = distinct_fraction > SUSPICIOUS_DISTINCT_FRACTION
    is_directory_name = raw.source.label_kind is LabelKind.DIRECTORIES
    return [], [LabelsLookLikeText()] if is_suspicious and not is_directory_name else []


def _preprocess(
    raw: RawDataset,
    constraints: InputConstraints,
    model_input: ModelInputSpec | None,
    groups: np.ndarray | None,
) -> PreprocessedSplits:
    names = raw.labeled_splits
    classes = model_input.classes if model_input else ()
    if isinstance(constraints, LineConstraints):
        return _preprocess_for_ctc(raw, constraints, classes, groups)
    classes = _collect_classes(raw, classes)
    if model_input:
        return preprocess_for_finetuning(raw, names, classes, model_input.preparation)
    return preprocess_for_new_model(raw, names, classes, constraints, groups)


def _preprocess_for_ctc(
    raw: RawDataset,
    constraints: LineConstraints,
    classes: tuple[str, ...],
    groups: np.ndarray | None,
) -> PreprocessedSplits:
    """Preprocess text lines, or else the single characters from which lines are synthesized."""
    strings = constraints.net.strings
    primary = raw.read(raw.primary_split)
    if holds_lines(raw, raw.primary_split, strings.data):
        lines = preprocess_lines(raw, raw.labeled_splits, constraints, classes)
        assert isinstance(lines.splits[0], TextLineSplit)
        lines.diagnostics += validate_line_lengths(lines.splits[0], constraints.net)
        sample = primary.images[:LINE_STATISTICS_SAMPLE_COUNT]
        lines.statistics = compute_statistics(sample, raw.options.get_overrides(), primary.origin)
        return lines
    if strings.numbers and (raw.is_bundled or not constraints.free_numbers):
        classes = (*classes, *(name for name in NUMBER_CLASSES if name not in classes))
    classes = _collect_classes(raw, classes)
    names = raw.labeled_splits
    characters = preprocess_for_new_model(raw, names, classes, CHARACTER_CONSTRAINTS, groups)
    if strings.data == "auto" and not has_single_character_labels(raw, raw.primary_split):
        characters.diagnostics.append(LabelsTakenAsCharacters())
    return characters


def _collect_classes(raw: RawDataset, classes: tuple[str, ...]) -> tuple[str, ...]:
    """Return `classes`, extended by those of each labeled split in turn."""
    for name in raw.labeled_splits:
        classes = extend_classes(classes, raw.get_labels(name))
    if len(classes) < 2:
        origin = raw.read(raw.primary_split).origin
        raise InputError(f"{origin} has only the class '{classes[0]}'; a net needs two.")
    return classes


def _validate_plain_background(config: PreprocessConfig, origin: str) -> None:
    if config.max_border_mean is None and config.mode != "none":
        raise InputError(
            f"Lines are composed from characters on a plain background, and {origin} has none. "
            "For photos of writing, give --prepare clean."
        )


def _build_dataset(
    raw: RawDataset,
    preprocessed: PreprocessedSplits,
    groups: np.ndarray | None,
    create_holdout: bool,
    diagnostics: list[Diagnostic],
) -> Dataset:
    """Assign the preprocessed splits their roles, holding out a test split if there is none."""
    primary, *others = preprocessed.splits
    classes = preprocessed.classes
    failures = preprocessed.failures[0]
    if groups is not None:
        primary = replace(primary, groups=drop_failures(groups, failures))
    holdout_digests = ""
    if others:
        train, test = primary, others[0]
    else:
        train = test = replace(primary, name=TRAIN)
    if not others and create_holdout:
        mask = select_test_holdout(primary.strata, primary.groups)
        diagnostics = [*diagnostics, *_describe_holdout(mask, primary.groups)]
        if mask.any():
            train, test = divide_split(primary, mask, HELD_OUT)
            holdout_digests = encode_digests(drop_failures(raw.digests, failures)[mask])
    if not raw.is_bundled:
        diagnostics = [*diagnostics, *_compare_splits(train, test, classes)]
    if not isinstance(train, TextLineSplit):
        similar_pairs = find_similar_classes(classes)[:MAX_SIMILAR_PAIR_COUNT]
        diagnostics = [*diagnostics, *(SimilarClasses(*pair) for pair in similar_pairs)]
        if {"-1", "0", "2"} <= set(classes) and "-2" not in classes:
            diagnostics.append(NegativeLabel())
    diagnostics = list(dict.fromkeys(diagnostics))
    is_mnist = is_unmodified_mnist(raw, preprocessed.config) and classes[: len(DIGITS)] == DIGITS
    return Dataset(
        train=train,
        test=test,
        validation=others[1] if len(others) > 1 else None,
        classes=classes,
        preparation=preprocessed.config,
        description=_describe(raw, preprocessed, diagnostics, holdout_digests),
        fingerprint=MNIST_FINGERPRINT if is_mnist else compute_fingerprint(train, test),
        diagnostics=tuple(diagnostics),
        declared_classes=_get_declared_classes(raw),
    )


def _describe_holdout(mask: np.ndarray, groups: np.ndarray | None) -> list[Diagnostic]:
    diagnostics: list[Diagnostic] = [HoldoutCreated(int(mask.sum()), len(mask))]
    if groups is not None and mask.any() and not np.isin(groups[mask], groups[~mask]).any():
        diagnostics.append(CopiesKeptTogether(len(groups), len(np.unique(groups))))
    return diagnostics


def _compare_splits(
    train: ClassificationSplit, test: ClassificationSplit, classes: Sequence[str]
) -> list[Diagnostic]:
    """Return diagnostics for classes that one split lacks, and for samples that both have."""
    diagnostics: list[Diagnostic] = []
    for split, other in ((train, test), (test, train)):
        missing = np.setdiff1d(other.class_indices, split.class_indices).tolist()
        if missing:
            names = tuple(classes[index] for index in missing)
            diagnostics.append(MissingClasses(split.name, names))
    leaked_count = 0 if test is train else count_leaked_samples(test, train)
    if leaked_count:
        diagnostics.append(SplitLeakage(test.name, leaked_count, len(test.labels)))
    return diagnostics


def _get_declared_classes(raw: RawDataset) -> tuple[str, ...] | None:
    declared = raw.read(raw.primary_split).declared_classes
    if declared is None:
        return None
    renamed = apply_relabel(np.array(declared), raw.options.relabel)
    return tuple(dict.fromkeys(map(format_class_name, renamed.tolist())))


def _describe(
    raw: RawDataset,
    preprocessed: PreprocessedSplits,
    diagnostics: list[Diagnostic],
    holdout_digests: str,
) -> DatasetDescription:
    primary = raw.read(raw.primary_split)
    statistics = preprocessed.statistics
    assert statistics is not None
    class_count = len(preprocessed.classes)
    skipped = [*raw.source.inventory.harmless, *preprocessed.list_unreadable(raw)]
    return DatasetDescription(
        source=raw.location,
        format=raw.source.format,
        splits={split.name: len(split.labels) for split in preprocessed.splits},
        classes=preprocessed.classes,
        class_counts={
            split.name: np.bincount(split.class_indices, minlength=class_count).tolist()
            for split in preprocessed.splits
        },
        size=statistics.size,
        channels=statistics.channels,
        pixel_type=statistics.pixel_type,
        pixel_range=statistics.pixel_range,
        labels=primary.label_source,
        label_column=primary.label_column,
        transposed=raw.get_overrides(raw.primary_split).transpose,
        skipped=[] if raw.is_bundled else skipped,
        notes=format_diagnostics(diagnostics),
        holdout_digests=holdout_digests,
    )
