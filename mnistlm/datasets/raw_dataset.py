"""Reading a discovered source: its labeled splits, before any image is decoded."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from mnistlm.datasets.diagnostics import EmnistTransposed, UnlabeledRows, UnlabeledSplit
from mnistlm.datasets.discovery import discover_source, is_bundled
from mnistlm.datasets.holdout import compute_digests, find_copy_groups
from mnistlm.datasets.labels import apply_relabel
from mnistlm.datasets.options import Data, DataOptions
from mnistlm.datasets.source import (
    BUNDLED,
    TEST,
    VALIDATION,
    DataSource,
    LabelKind,
    RawSplit,
    ReadContext,
)
from mnistlm.errors import InputError
from mnistlm.imaging.config import PreprocessOverrides
from mnistlm.utils.diagnostics import Diagnostic


@dataclass(frozen=True)
class RawDataset:
    """A source whose splits are each read at most once, when they are first needed.

    Attributes:
        location: The path that the user gave, BUNDLED, or None for arrays in memory.
    """

    source: DataSource
    options: DataOptions
    location: str | None
    is_bundled: bool
    _readers: Mapping[str, Callable[[], RawSplit]]

    @property
    def primary_split(self) -> str:
        """The name of the split to train on."""
        return self.source.primary_split

    @cached_property
    def labeled_splits(self) -> list[str]:
        """The primary split, followed by the labeled ones among the test and validation splits."""
        others = [name for name in (TEST, VALIDATION) if name != self.primary_split]
        return [self.primary_split, *filter(self.has_labels, others)]

    @cached_property
    def digests(self) -> np.ndarray:
        """uint64 [N]: a hash of each sample of the primary split."""
        return compute_digests(self.read(self.primary_split))

    def read(self, name: str) -> RawSplit:
        """Return a split with its labels as stored, without the rows marked as unlabeled."""
        return self._readers[name]()

    def has_labels(self, name: str) -> bool:
        """Return whether the split exists and is labeled."""
        return name in self._readers and self.read(name).labels is not None

    def get_stored_labels(self, name: str) -> np.ndarray:
        """Return a split's labels [N] before --relabel. Raise InputError if it has none."""
        split = self.read(name)
        if split.labels is not None:
            return split.labels
        if self.options.label_column not in (None, "none"):
            raise InputError(
                f"{split.origin} has no labels in a column '{self.options.label_column}'. Check "
                "--label-column."
            )
        advice = "If they are in a file, give --labels FILE."
        if not isinstance(split.images, np.ndarray):
            advice += r" If they are in the images' names, give --label-pattern, as in '^(\w+)_'."
        raise InputError(
            f"{split.origin} has no labels: no column, array, directory or part of the file names "
            f"clearly gives them. {advice} 'mnistlm predict' takes unlabelled images."
        )

    def get_labels(self, name: str) -> np.ndarray:
        """Return a split's labels [N] after --relabel. Raise InputError if it has none."""
        return apply_relabel(self.get_stored_labels(name), self.options.relabel)

    def get_overrides(self, name: str) -> PreprocessOverrides:
        """Return the user's preprocessing options, for one split."""
        return self.options.get_overrides(self.read(name).is_transposed)

    def find_groups(self) -> np.ndarray | None:
        """Return the primary split's groups of copies. Content counts only if it gets divided."""
        is_divided = len(self.labeled_splits) == 1
        return find_copy_groups(self.read(self.primary_split), self.digests if is_divided else None)

    def collect_diagnostics(self, names: list[str]) -> list[Diagnostic]:
        """Return the diagnostics of discovery, and of reading the splits `names`."""
        diagnostics = list(self.source.diagnostics)
        for name in names:
            diagnostics += self.read(name).diagnostics
        if self.primary_split in names:
            unlabeled = (name for name in self._readers if not self.has_labels(name))
            diagnostics += [UnlabeledSplit(self.read(name).origin) for name in unlabeled]
        return diagnostics

    def take(self, name: str, rows: np.ndarray) -> "RawDataset":
        """Return the dataset with only the samples at `rows` in the split `name`."""
        subset = self.read(name).take(rows)
        return replace(self, _readers={**self._readers, name: lambda: subset})


def open_dataset(data: Data, context: ReadContext, include_siblings: bool) -> RawDataset:
    """Discover `data`. The caller must act on the source's unexplained files."""
    data = context.options.resolve_data(data)
    source = discover_source(data, context, include_siblings)
    readers = {name: cache(partial(_read_split, source, name, context)) for name in source.readers}
    path = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    location = BUNDLED if is_bundled(data) else path
    return RawDataset(source, context.options, location, is_bundled(data), readers)


def _read_split(source: DataSource, name: str, context: ReadContext) -> RawSplit:
    split = source.readers[name]()
    _validate_label_options(split, source.label_kind, context.options)
    if split.is_transposed and context.options.transpose is None:
        split = split.with_diagnostics(EmnistTransposed())
    mask = split.unlabeled_mask
    if split.labels is None or mask is None or not mask.any():
        return split
    if mask.all():
        return replace(split, labels=None)
    diagnostic = UnlabeledRows(split.origin, int(mask.sum()), len(mask))
    return split.take(np.flatnonzero(~mask)).with_diagnostics(diagnostic)


def _validate_label_options(split: RawSplit, label_kind: LabelKind, options: DataOptions) -> None:
    """Raise InputError for an option that would otherwise have no effect."""
    if split.labels is None:
        return
    if options.label_pattern and label_kind is not LabelKind.PATTERN:
        raise InputError(
            f"--label-pattern '{options.label_pattern}' is for directories of image files, but "
            f"the labels of {split.origin} are in {split.label_source or 'an array'}."
        )
    has_columns = split.label_column is not None or label_kind is LabelKind.MANIFEST
    if options.label_column not in (None, "none") and not has_columns:
        raise InputError(
            f"--label-column '{options.label_column}' names no column: the labels of "
            f"{split.origin} come from {split.label_source or 'an array'}."
        )
