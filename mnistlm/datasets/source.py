"""What discovery and reading produce: a data source, and its splits as they are stored."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct

from mnistlm.datasets.options import DataOptions
from mnistlm.imaging import ImageBatch
from mnistlm.imaging.config import Size
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.file_io import InputFile

BUNDLED = "mnist"  # the `data` value that names the dataset shipped with the package

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
ALL = "all"  # the only split of a source that defines no splits


@dataclass(frozen=True)
class ReadContext:
    """What a reader needs to know besides the file's content."""

    options: DataOptions = field(default_factory=DataOptions)
    expected_sizes: Sequence[Size] = ()  # (height, width) of flattened images, besides a square
    labels_are_text: bool = False  # labels may be transcriptions rather than class names


@dataclass(frozen=True)
class RawSplit:
    """One split before preprocessing.

    Attributes:
        origin: Names the split in messages.
        images: An array [N, H, W] or [N, H, W, C] of any dtype, or N undecoded image files.
        labels: [N] numbers or strings as stored, or None if the split is unlabeled.
        label_source: Describes where the labels come from, as in "column label".
        label_column: The column or array that holds the labels, if there is one.
        unlabeled_mask: bool [N], true for rows that the format marks as having no label.
        declared_classes: The class names in the order that the file declares, if it does.
        is_transposed: The format stores images with rows and columns swapped.
    """

    origin: str
    images: ImageBatch
    labels: np.ndarray | None = None
    label_source: str | None = None
    label_column: str | None = None
    unlabeled_mask: np.ndarray | None = None
    declared_classes: tuple[str, ...] | None = None
    is_transposed: bool = False
    diagnostics: tuple[Diagnostic, ...] = ()

    def take(self, rows: np.ndarray) -> "RawSplit":
        """Return the samples at the integer indices `rows`."""
        if isinstance(self.images, np.ndarray):
            images: ImageBatch = self.images[rows]
        else:
            images = [self.images[row] for row in rows.tolist()]
        labels = None if self.labels is None else self.labels[rows]
        mask = None if self.unlabeled_mask is None else self.unlabeled_mask[rows]
        return replace(self, images=images, labels=labels, unlabeled_mask=mask)

    def with_diagnostics(self, *diagnostics: Diagnostic) -> "RawSplit":
        """Return the split with `diagnostics` appended."""
        return replace(self, diagnostics=(*self.diagnostics, *diagnostics))


@dataclass(frozen=True, eq=False)
class Entry:
    """An array or table in a file, before it is known whether it holds images or labels."""

    format: str
    file: InputFile
    read: Callable[..., Any]
    shape: tuple[int, ...] = ()
    inner_path: tuple[str, ...] = ()  # its groups and name, in a file that holds several

    @property
    def parts(self) -> tuple[str, ...]:
        """The file's path components, followed by `inner_path`."""
        return (*self.file.parts, *self.inner_path)

    @property
    def container_path(self) -> str:
        """The path of its file, or of the .npz archive that holds that file."""
        directory = os.path.dirname(self.file.path)
        return directory if directory.lower().endswith(".npz") else self.file.path

    @property
    def origin(self) -> str:
        """Names the entry in messages."""
        if not self.inner_path:
            return self.file.path
        return f"{self.file.path} ({'/'.join(self.inner_path)})"


@dataclass(frozen=True, eq=False)
class ArrayEntry(Entry):
    """An array of `shape`, which may hold images or labels."""

    read: Callable[[], np.ndarray]
    declared_classes: tuple[str, ...] | None = None  # the members of an enum, in order


@dataclass(frozen=True, eq=False)
class SampleTableEntry(Entry):
    """Rows that each hold an image and perhaps its label."""

    read: Callable[[], RawSplit]
    column_count: int | None = None  # of a text table


@dataclass(frozen=True, eq=False)
class LabelTableEntry(Entry):
    """A table of labels for images that are stored elsewhere. `read` takes the image count."""

    read: Callable[[int], np.ndarray]


class SkippedFile(Struct, frozen=True):
    """A file or directory that is not used, and is known to be harmless."""

    file: str
    reason: str


@dataclass(frozen=True)
class Inventory:
    """The assignment of a source's files to used, harmless and unexplained.

    Attributes:
        used: The paths of the files that samples or labels come from.
        harmless: Files that are not used, each with the reason.
        unexplained: One error message for each group of files or shards that is neither.
    """

    used: frozenset[str] = frozenset()
    harmless: tuple[SkippedFile, ...] = ()
    unexplained: tuple[str, ...] = ()

    def __add__(self, other: "Inventory") -> "Inventory":
        return Inventory(
            self.used | other.used,
            self.harmless + other.harmless,
            self.unexplained + other.unexplained,
        )


class LabelKind(Enum):
    """Where a source's labels come from."""

    NONE = auto()
    FILE_NAMES = auto()
    DIRECTORIES = auto()
    PATTERN = auto()  # --label-pattern
    MANIFEST = auto()
    ARRAYS = auto()  # arrays and tables that also hold the images


@dataclass(frozen=True)
class DataSource:
    """The result of discovery. A split is read only when its reader is called."""

    format: str
    label_kind: LabelKind
    readers: Mapping[str, Callable[[], RawSplit]]  # by TRAIN, VALIDATION and TEST, or by ALL
    inventory: Inventory = Inventory()
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def primary_split(self) -> str:
        """The name of the split to train on."""
        return next(name for name in (TRAIN, ALL, VALIDATION, TEST) if name in self.readers)


def make_readers(splits: Mapping[str, RawSplit]) -> dict[str, Callable[[], RawSplit]]:
    """Return `DataSource.readers` for splits that have been read already."""
    return {name: partial(splits.__getitem__, name) for name in splits}


def concatenate_raw_splits(parts: Sequence[RawSplit], origin: str) -> RawSplit:
    """Concatenate splits of one image shape. The result is unlabeled unless all are labeled."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0].images, np.ndarray):
        images: ImageBatch = np.concatenate([np.asarray(part.images) for part in parts])
    else:
        images = [image for part in parts for image in part.images]
    label_arrays = [part.labels for part in parts if part.labels is not None]
    labels = np.concatenate(label_arrays) if len(label_arrays) == len(parts) else None
    masks = [
        np.zeros(len(part.images), bool) if part.unlabeled_mask is None else part.unlabeled_mask
        for part in parts
    ]
    return replace(
        parts[0], origin=origin, images=images, labels=labels, unlabeled_mask=np.concatenate(masks)
    )
