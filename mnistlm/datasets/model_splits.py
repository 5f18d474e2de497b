"""Loading splits for a trained model, and finding again what its training held out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import Struct

from mnistlm.datasets.dataset import ModelInputSpec
from mnistlm.datasets.description import DatasetDescription
from mnistlm.datasets.diagnostics import (
    OwnDatasetSplit,
    PossiblyOwnDataset,
    ScoredOnTrainingImages,
    UnexplainedInRunData,
)
from mnistlm.datasets.holdout import HELD_OUT, find_recorded_holdout, select_test_holdout
from mnistlm.datasets.inventory import raise_if_unexplained
from mnistlm.datasets.labels import extend_classes, get_class_key, get_label_key
from mnistlm.datasets.line_loader import holds_lines, preprocess_lines
from mnistlm.datasets.options import Data, DataOptions
from mnistlm.datasets.preprocessing import (
    CHARACTER_CONSTRAINTS,
    PreprocessedSplits,
    drop_failures,
    preprocess_for_model,
    preprocess_for_new_model,
)
from mnistlm.datasets.raw_dataset import RawDataset, open_dataset
from mnistlm.datasets.source import ALL, TEST, TRAIN, VALIDATION, ReadContext
from mnistlm.datasets.splits import (
    MNIST_FINGERPRINT,
    ClassificationSplit,
    allows_groups,
    compute_fingerprint,
    concatenate_splits,
    divide_split,
    get_label_checksums,
)
from mnistlm.datasets.text_lines import TextLineSplit
from mnistlm.errors import InputError, format_suggestion
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_list

SPLIT_BY_OPTION = {TRAIN: TRAIN, TEST: TEST, "val": VALIDATION, VALIDATION: VALIDATION, ALL: ALL}

LoadedSplit = tuple[ClassificationSplit, list[Diagnostic]]


def load_split(
    data: Data,
    model_input: ModelInputSpec,
    split: str | None = None,
    options: DataOptions | None = None,
    *,
    run_description: DatasetDescription | None = None,
    include_siblings: bool = False,
    max_count: int | None = None,
) -> LoadedSplit:
    """Return one split with a trained model's preprocessing and classes, and diagnostics.

    If `data` is the model's own dataset and has no test split, it is divided as in training.

    Args:
        split: "train", "validation", "test" or "all". None selects the best one to test on.
        run_description: The dataset as training found it, if that was at the same path.
        include_siblings: Adds the splits beside a named training file, as training does.
        max_count: Image files beyond this number may be left out, to save decoding them.
    """
    if split is not None and split not in SPLIT_BY_OPTION:
        raise InputError(
            f"there is no split '{split}'. {format_suggestion(split, SPLIT_BY_OPTION)}"
        )
    loader = _open(data, model_input, options, run_description, include_siblings)
    return loader.load(SPLIT_BY_OPTION.get(split or ""), max_count)


def load_train_and_holdout(
    data: Data,
    model_input: ModelInputSpec,
    options: DataOptions | None = None,
    *,
    run_description: DatasetDescription | None = None,
    include_siblings: bool = False,
) -> tuple[ClassificationSplit, ClassificationSplit | None, list[Diagnostic]]:
    """Return the training split, a disjoint split or None, and diagnostics: see `load_split`.

    The disjoint split is the validation split, or else the test split or the held-out part.
    """
    loader = _open(data, model_input, options, run_description, include_siblings)
    train, diagnostics = loader.load(TRAIN)
    if len(loader.raw.labeled_splits) == 1 and not loader.may_have_holdout():
        return train, None, diagnostics
    has_validation = VALIDATION in loader.raw.labeled_splits[1:]
    holdout, _ = loader.load(VALIDATION if has_validation else None)
    is_disjoint = holdout.name not in (TRAIN, loader.raw.primary_split)
    return train, holdout if is_disjoint else None, diagnostics


def _open(
    data: Data,
    model_input: ModelInputSpec,
    options: DataOptions | None,
    run_description: DatasetDescription | None,
    include_siblings: bool,
) -> "_ModelData":
    sizes = model_input.preparation.expected_sizes
    context = ReadContext(options or DataOptions(), sizes, bool(model_input.line_constraints))
    raw = open_dataset(data, context, include_siblings)
    problems = raw.source.inventory.unexplained
    if problems and not (run_description and _has_recorded_sample_count(raw, run_description)):
        raise_if_unexplained(problems)
    return _ModelData(raw, model_input, run_description)


def _has_recorded_sample_count(raw: RawDataset, description: DatasetDescription) -> bool:
    """Return whether `raw` has the run's samples, counting any that it skipped as unreadable."""
    count = sum(len(raw.read(name).images) for name in raw.labeled_splits)
    paths = {skipped.file for skipped in description.skipped}
    unreadable_count = sum(path in raw.source.inventory.used for path in paths)
    return count - sum(description.splits.values()) in (0, unreadable_count)


class _ModelData(Struct, frozen=True):
    """A dataset, the model that it is loaded for, and its description if it is the run's own."""

    raw: RawDataset
    model_input: ModelInputSpec
    run_description: DatasetDescription | None

    def load(self, requested: str | None, max_count: int | None = None) -> LoadedSplit:
        """Return the split `requested`, or for None the best one to test on."""
        names = self._select_splits(requested)
        if requested != ALL and names == [self.raw.primary_split] and self.may_have_holdout():
            split, diagnostics = self._load_holdout_side(requested == TRAIN, max_count)
        else:
            split, diagnostics = self._preprocess(names, max_count)
            split = replace(split, name=ALL) if requested == ALL else split
        if self.run_description and split.name == TRAIN and requested != TRAIN:
            diagnostics.append(ScoredOnTrainingImages())
        if self.raw.source.inventory.unexplained:
            diagnostics.append(UnexplainedInRunData(self.raw.source.inventory.unexplained))
        return split, list(dict.fromkeys(diagnostics))

    def may_have_holdout(self) -> bool:
        """Return whether this may be the model's own dataset, from which training held some out."""
        if self.raw.is_bundled or self.model_input.fingerprint in (None, MNIST_FINGERPRINT):
            return False
        if self.run_description and len(self.run_description.splits) > 1:
            return False
        return len(self.raw.labeled_splits) == 1

    def _select_splits(self, requested: str | None) -> list[str]:
        raw = self.raw
        available = list(raw.source.readers)
        if requested == ALL:
            return list(filter(raw.has_labels, available)) or [raw.primary_split]
        if requested == VALIDATION and requested not in available:
            raise InputError(f"The data has no validation split, only: {format_list(available)}.")
        if requested in (TRAIN, VALIDATION):
            return [requested if requested in available else raw.primary_split]
        name = next(filter(raw.has_labels, (TEST, VALIDATION)), raw.primary_split)
        if self.run_description and name == raw.primary_split:
            lost = [x for x in (TEST, VALIDATION) if x in self.run_description.splits and x != name]
            if lost and available != [TRAIN]:
                raise InputError(
                    f"{self.run_description.source} has changed since the model was trained on "
                    f"it: it no longer has a labelled {lost[0]} split. Give other --data."
                )
        return [name]

    def _load_holdout_side(self, is_train: bool, max_count: int | None) -> LoadedSplit:
        """Return the trained or the held-out samples, or all if the dataset is another one."""
        raw = self.raw
        name = raw.primary_split
        raw.get_stored_labels(name)  # raises if there are none
        encoded_digests = self.model_input.holdout_digests
        mask = find_recorded_holdout(raw.digests, encoded_digests) if encoded_digests else None
        if mask is not None:
            rows = np.flatnonzero(~mask if is_train else mask)
            if len(rows):
                split, diagnostics = self._preprocess([name], max_count, rows)
                split = replace(split, name=TRAIN if is_train else HELD_OUT)
                return split, [*diagnostics, OwnDatasetSplit(split.name, len(rows), len(mask))]
        undivided, diagnostics = self._preprocess([name], None)
        sides, labels_match = self._reproduce_holdout(undivided)
        if sides:
            split = sides[0] if is_train else sides[1]
            diagnostic = OwnDatasetSplit(split.name, len(split.labels), len(undivided.labels))
            return split, [*diagnostics, diagnostic]
        if self.run_description:
            raise InputError(
                f"{self.run_description.source} has changed since the model was trained on it, so "
                "the images that were held out cannot be told from the rest. Give other --data. "
                "To score all of them, give 'evaluate' --split all."
            )
        return undivided, [*diagnostics, *([PossiblyOwnDataset()] if labels_match else [])]

    def _reproduce_holdout(
        self, undivided: ClassificationSplit
    ) -> tuple[tuple[ClassificationSplit, ClassificationSplit] | None, bool]:
        """Divide `undivided` as training would. Return the sides, and whether the labels match.

        The sides are None unless they have the model's fingerprint.
        """
        fingerprint = str(self.model_input.fingerprint)
        mask = select_test_holdout(undivided.strata, undivided.groups)

        def divide(split: ClassificationSplit) -> tuple[ClassificationSplit, ClassificationSplit]:
            if mask.any():
                return divide_split(split, mask, HELD_OUT)
            return replace(split, name=TRAIN), replace(split, name=TRAIN)

        # The labels are compared first, so that another dataset's images are never copied.
        label_fingerprint = compute_fingerprint(
            *divide(replace(undivided, images=undivided.images[:, :0]))
        )
        if get_label_checksums(label_fingerprint) != get_label_checksums(fingerprint):
            return None, False
        sides = divide(undivided)
        is_own = compute_fingerprint(*sides) == fingerprint or self._options_change_images()
        return sides if is_own else None, True

    def _options_change_images(self) -> bool:
        """Return whether an option makes the run's own images differ from those trained on."""
        description = self.run_description
        if description is None:
            return False
        overrides = self.raw.get_overrides(self.raw.primary_split)
        return (
            overrides.transpose != description.transposed
            or overrides.pixel_range not in (None, description.pixel_range)
            or overrides.mode not in ("auto", self.model_input.preparation.mode)
        )

    def _preprocess(
        self, names: list[str], max_count: int | None, rows: np.ndarray | None = None
    ) -> LoadedSplit:
        """Preprocess and concatenate the splits `names`. `rows` selects from a single split."""
        raw = self.raw
        for name in names:
            raw.get_stored_labels(name)  # raises if there are none
        groups = self._find_groups(names)
        is_lines = self._holds_lines(names[0])
        # All lines are read, since together they decide which characters the loss ignores.
        for name in () if is_lines else names:
            images = raw.read(name).images
            selected = rows
            if max_count and not isinstance(images, np.ndarray):
                selected = _limit_rows(rows, len(images), max_count)
            if selected is not None:
                raw = raw.take(name, selected)
                groups = None if groups is None else groups[selected]
        preprocess = self._preprocess_lines if is_lines else self._preprocess_images
        preprocessed = preprocess(raw, names)
        if not self.run_description:
            raise_if_unexplained(preprocessed.find_data_loss(raw))
        split = _concatenate(preprocessed.splits)
        failures = preprocessed.failures[0]
        if groups is not None:
            split = replace(split, groups=drop_failures(groups, failures))
        if is_lines and rows is not None:
            readable_rows = drop_failures(np.arange(len(raw.read(names[0]).images)), failures)
            split = split.take(np.flatnonzero(np.isin(readable_rows, rows)))
        return split, preprocessed.collect_diagnostics(raw)

    def _holds_lines(self, name: str) -> bool:
        constraints = self.model_input.line_constraints
        if constraints is None:
            return False
        data_kind = constraints.net.strings.data if self.run_description else "auto"
        return holds_lines(self.raw, name, data_kind)

    def _find_groups(self, names: list[str]) -> np.ndarray | None:
        """Return the groups of copies that training used, so that a holdout can be repeated."""
        fingerprint = self.model_input.fingerprint
        if names != [self.raw.primary_split] or not fingerprint or not allows_groups(fingerprint):
            return None
        return self.raw.find_groups()

    def _preprocess_images(self, raw: RawDataset, names: list[str]) -> PreprocessedSplits:
        classes = self.model_input.classes
        for name in names:
            _validate_known_classes(self.raw, name, classes)
        if self.model_input.line_constraints:
            return preprocess_for_new_model(raw, names, classes, CHARACTER_CONSTRAINTS)
        return preprocess_for_model(raw, names, classes, self.model_input.preparation)

    def _preprocess_lines(self, raw: RawDataset, names: list[str]) -> PreprocessedSplits:
        known_classes = self.model_input.classes
        assert self.model_input.line_constraints is not None
        lines = preprocess_lines(raw, names, self.model_input.line_constraints, known_classes)
        unknown = lines.classes[len(known_classes) :]
        if unknown:
            raise InputError(
                f"{raw.read(names[0]).origin} has characters that the model lacks: "
                f"{format_list(list(map(repr, unknown)))}. To leave one out of the labels, give "
                f"--relabel '{unknown[0]}='; to teach it, train with --from."
            )
        return lines


def _limit_rows(rows: np.ndarray | None, row_count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` of `rows`, or of all rows for None. They are always the same."""
    rows = np.arange(row_count) if rows is None else rows
    return rows[np.sort(np.random.RandomState(0).permutation(len(rows))[:max_count])]


def _concatenate(splits: Sequence[ClassificationSplit]) -> ClassificationSplit:
    split = concatenate_splits(splits, splits[0].name)
    lines = [part for part in splits if isinstance(part, TextLineSplit)]
    if not lines:
        return split
    full_width_images = [image for part in lines for image in part.full_width_images]
    return TextLineSplit(split.images, split.labels, split.sources, split.name, full_width_images)


def _validate_known_classes(raw: RawDataset, name: str, classes: Sequence[str]) -> None:
    labels = raw.get_labels(name)
    unknown = extend_classes(classes, labels)[len(classes) :]
    if not unknown:
        return
    present_keys = set(map(get_label_key, np.unique(labels).tolist()))
    absent = [known for known in classes if get_class_key(known) not in present_keys] or classes
    raise InputError(
        f"{raw.read(name).origin} has classes that the model lacks: {format_list(unknown)}. The "
        f"model's are {format_list(classes)}. If they are the same under other names, give "
        f"--relabel {unknown[0]}={absent[0]}."
    )
