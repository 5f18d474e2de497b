"""Sources whose images are arrays or table rows: accounting for their shards, and reading them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mnistlm.datasets.array_pairing import (
    NamedEntry,
    Shard,
    find_image_entries,
    get_shard_numbers,
    name_entries,
    pair_entries,
)
from mnistlm.datasets.diagnostics import PossiblyColumnMajor, SingleShard, SupersededData
from mnistlm.datasets.labels import flatten_labels, validate_labels_present
from mnistlm.datasets.names import IMAGES, LABELS
from mnistlm.datasets.readers.columns import PixelTable, build_split
from mnistlm.datasets.readers.emnist import apply_emnist_conventions
from mnistlm.datasets.source import (
    TEST,
    TRAIN,
    ArrayEntry,
    DataSource,
    Entry,
    Inventory,
    LabelKind,
    LabelTableEntry,
    RawSplit,
    ReadContext,
    SkippedFile,
    concatenate_raw_splits,
)
from mnistlm.errors import InputError
from mnistlm.imaging.arrays import infer_image_shape, is_pillow_batch, to_array, to_image_batch
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.file_io import InputFile
from mnistlm.utils.formatting import common_prefix_length, format_list

# Arrays with one of these words in their name accompany a dataset without being part of it.
AUXILIARY_WORDS = {"extra", "unlabeled", "unlabelled", "mean", "std", "sample", "example"}
MIN_SUBSET_SIZE = 10  # in train_100 beside train, the number is a size; in train_2, a shard
MAX_LISTED_ENTRIES = 8
MIN_CERTAIN_ROW_LENGTH = 64  # a matrix with shorter rows or columns may be a single image
MAX_SMOOTHNESS_SIDE = 1024  # of the part of a matrix whose differences are measured


def build_array_source(
    entries: Sequence[Entry],
    context: ReadContext,
    location: str,
    label_file: InputFile | None = None,
) -> DataSource | None:
    """Return the one dataset that `entries` form, or None if none of them holds images.

    `location` is the path that the user gave, and `label_file` the file that --labels names.
    """
    named_entries = name_entries(entries)
    images = find_image_entries(named_entries, context)
    if not images:
        return None
    image_set = set(images)
    others = [named for named in named_entries if named not in image_set]
    splits = pair_entries(images, others, context, label_file)
    shards = [shard for split_shards in splits.values() for shard in split_shards]
    used = {shard.images for shard in shards} | {shard.labels for shard in shards if shard.labels}
    unused = [named for named in named_entries if named not in used]
    inventory, diagnostics = _explain_unused_entries(unused, used, images)
    for split, split_shards in splits.items():
        first = split_shards[0].images
        if first.entry.file.path == location and first.name.shard and first.name.shard[1] > 1:
            diagnostics += (SingleShard(location, first.name.shard[1]),)
        else:
            inventory += Inventory(unexplained=_find_missing_shards(split_shards, location))
        if split != TRAIN and TRAIN in splits:
            inventory += Inventory(unexplained=_find_missing_labels(split, splits))
    # A copy of a used file, such as x.gz beside x, is as good as used.
    copies = {x.container_path for x in entries} - {x.entry.container_path for x in named_entries}
    inventory += Inventory(frozenset(copies | {named.entry.container_path for named in used}))
    readers = {
        split: partial(_read_split, split_shards, context, location)
        for split, split_shards in splits.items()
    }
    return DataSource(
        shards[0].images.entry.format, LabelKind.ARRAYS, readers, inventory, diagnostics
    )


def _explain_unused_entries(
    unused: list[NamedEntry], used: set[NamedEntry], images: list[NamedEntry]
) -> tuple[Inventory, tuple[Diagnostic, ...]]:
    """Divide the entries that are not part of the dataset into harmless and unexplained."""
    used_images = [named for named in images if named in used]
    used_containers = {named.entry.container_path for named in used}
    harmless = []
    superseded = []
    unexplained = []
    for named in unused:
        origin = named.entry.origin
        is_auxiliary = not AUXILIARY_WORDS.isdisjoint(named.name.words)
        shares_file = named.entry.container_path in used_containers
        if named in images and not (is_auxiliary or shares_file or _is_variant(named, used_images)):
            unexplained.append(
                f"{origin} holds images that belong to no split of the dataset. Name the file of "
                "training images as the data, or move this file away."
            )
        elif not shares_file and _is_orphaned_labels(named, images):
            unexplained.append(
                f"{origin} holds labels, but their images are missing. Restore the images, or "
                "move this file away."
            )
        else:
            harmless.append(SkippedFile(origin, "not part of the dataset"))
            if named in images and not {"mean", "std"} & set(named.name.words):
                superseded.append(origin)
    # The messages account for these files; `used` only keeps them from being examined again.
    accounted = frozenset(named.entry.container_path for named in unused)
    inventory = Inventory(accounted, tuple(harmless), tuple(unexplained))
    return inventory, (SupersededData(tuple(superseded)),) if superseded else ()


def _is_variant(named: NamedEntry, used_images: list[NamedEntry]) -> bool:
    """Return whether `named` is an alternative to a used split, as train_old is to train."""
    for other in used_images:
        if named.name.split and named.name.split == other.name.split:
            extra_terms = named.terms - other.terms
            return any(isinstance(term, str) or term >= MIN_SUBSET_SIZE for term in extra_terms)
    return False


def _is_orphaned_labels(named: NamedEntry, images: list[NamedEntry]) -> bool:
    """Return whether `named` is the label half of a split or shard that has no images."""
    name = named.name
    if name.role != LABELS or not name.suggests_labels:
        return False
    same_split = [other.name for other in images if other.name.split == name.split]
    if not same_split:
        return bool(name.split)
    shard_numbers = {other.numbers for other in same_split if other.numbers}
    return bool(name.numbers and shard_numbers) and name.numbers not in shard_numbers


def _find_missing_shards(shards: list[Shard], location: str) -> tuple[str, ...]:
    """Return a message if names such as train-00001-of-00004 show that a shard is missing."""
    numbering = [shard.images.name.shard for shard in shards if shard.images.name.shard]
    if not numbering:
        return ()
    indices = {index for index, _ in numbering}
    shard_count = max(count for _, count in numbering)
    if len(indices) >= shard_count:
        return ()
    first_index = 1 if shard_count in indices else 0
    missing = next(index for index in range(first_index, shard_count + 1) if index not in indices)
    return (
        f"{location} has only {len(indices):,} of the {shard_count:,} shards of "
        f"{shards[0].images.parts[-1]}: shard {missing} is missing. Fetch it, or name one shard "
        "as the data to use it alone.",
    )


def _find_missing_labels(split: str, splits: dict[str, list[Shard]]) -> tuple[str, ...]:
    """Return a message if a split lacks its label file. Only a test split may be unlabeled."""
    shard = splits[split][0]
    if splits[TRAIN][0].labels is None or shard.labels is not None:
        return ()
    if shard.images.entry.container_path == splits[TRAIN][0].images.entry.container_path:
        return ()  # no file is missing
    if split == TEST and shard.images.entry.format != "IDX":  # IDX is published with all labels
        return ()
    return (
        f"{shard.images.entry.origin} has no label file, although the training images have one. "
        "Restore it, or move the images away.",
    )


def _read_split(shards: list[Shard], context: ReadContext, location: str) -> RawSplit:
    """Read and concatenate a split's shards. Unlabeled arrays are one class each."""
    if len(shards) == 1:
        return _read_shard(shards[0], context)
    images = [shard.images for shard in shards]
    has_label_entries = any(shard.labels for shard in shards)
    if has_label_entries:
        _validate_shard_numbers(images, location)
        _validate_one_label_entry_each(shards)
    first = _read_shard(shards[0], context)
    if first.labels is not None and not has_label_entries:
        _validate_shard_numbers(images, location)
    parts = [first, *(_read_shard(shard, context) for shard in shards[1:])]
    if len({getattr(part.images, "shape", ())[1:] for part in parts}) > 1:
        raise InputError(f"The arrays in {location} hold images of different sizes.")
    unlabeled = [part.origin for part in parts if part.labels is None]
    if 0 < len(unlabeled) < len(parts):
        raise InputError(f"{unlabeled[0]} has no labels, although the rest of its split has.")
    split = concatenate_raw_splits(parts, location)
    if not unlabeled or images[0].name.role == IMAGES or images[0].name.shard:
        return split
    labels = np.repeat(_name_classes(images), [len(part.images) for part in parts])
    return replace(split, labels=labels, label_source="the names of the arrays")


def _validate_shard_numbers(images: list[NamedEntry], location: str) -> None:
    """Raise InputError unless the labeled arrays `images` are a complete sequence of shards."""
    numbers = get_shard_numbers(images)
    names = format_list(["/".join(named.parts) for named in images], MAX_LISTED_ENTRIES)
    if numbers is None:
        raise InputError(
            f"{location} holds several sets: {names}. Name the one you mean, by its directory or "
            "its file of images."
        )
    if all(named.name.shard for named in images):
        return  # the inventory has compared them with their declared count
    # A sequence that starts far from 0, as years do, has no known first shard.
    first = min(numbers[0], 1) if numbers[0] <= len(numbers) else numbers[0]
    missing = sorted(set(range(first, numbers[-1])) - set(numbers))
    if missing:
        raise InputError(
            f"{location} holds the shards {names}, but shard {missing[0]} is missing. Fetch it, "
            "or name one shard as the data to use it alone."
        )


def _validate_one_label_entry_each(shards: list[Shard]) -> None:
    for shard in shards:
        is_shared = sum(other.labels is shard.labels for other in shards) > 1
        if shard.labels and is_shared and shard.labels.name.numbers != shard.images.name.numbers:
            raise InputError(f"The label file of {shard.images.entry.origin} is missing.")


def _name_classes(images: list[NamedEntry]) -> list[str]:
    """Return each entry's directory if those differ, or else the part of its name that does."""
    directories = [named.parts[:-1] for named in images]
    if len(set(directories)) > 1:
        return [directory[-1] if directory else "" for directory in directories]
    tokens = [re.findall(r"[0-9]+|[^\W\d_]+|.", named.parts[-1]) for named in images]
    start = common_prefix_length(tokens)
    suffix_length = common_prefix_length([name_tokens[start:][::-1] for name_tokens in tokens])
    return [
        "".join(name_tokens[start : len(name_tokens) - suffix_length]) for name_tokens in tokens
    ]


def _read_shard(shard: Shard, context: ReadContext) -> RawSplit:
    entry = shard.images.entry
    label_entry = shard.labels.entry if shard.labels else None
    origin = f"{entry.origin} and {label_entry.parts[-1]}" if label_entry else entry.origin
    if isinstance(entry, ArrayEntry):
        split = _read_array(entry, label_entry, origin, context)
    else:
        split = entry.read()
    overrides_labels = context.options.labels is not None
    if label_entry and (split.labels is None or (overrides_labels and split.label_column)):
        if isinstance(label_entry, LabelTableEntry):
            labels = label_entry.read(len(split.images))
        else:
            labels = label_entry.read()
        labels = flatten_labels(labels, len(split.images), origin)
        split = RawSplit(split.origin, split.images, labels, diagnostics=split.diagnostics)
    if label_entry and not split.label_source:
        split = replace(
            split,
            label_source=label_entry.parts[-1],
            label_column=context.options.label_column,
            declared_classes=getattr(label_entry, "declared_classes", None),
        )
    split = apply_emnist_conventions(split, entry)
    is_flattened_by_matlab = entry.file.name.lower().endswith(".mat") and len(entry.shape) == 2
    if is_flattened_by_matlab and not split.is_transposed and context.options.transpose is None:
        return split.with_diagnostics(PossiblyColumnMajor())
    return split


def _read_array(
    entry: ArrayEntry, label_entry: Entry | None, origin: str, context: ReadContext
) -> RawSplit:
    array = entry.read()
    if isinstance(label_entry, ArrayEntry):
        return build_array_split(array, label_entry.read(), origin, context)
    if array.ndim == 2 and array.dtype.kind in "buif":
        if label_entry is None and _has_label_column(array.shape, context):
            table = PixelTable.from_columns(entry.file, None, list(array.T), context)
            return build_split(table, context)
        if entry.format != "NumPy" and _holds_images_in_columns(array, context):
            images, diagnostics = to_image_batch(
                array.T, context.expected_sizes, origin, len(array.T)
            )
            return RawSplit(origin, images, diagnostics=tuple(diagnostics))
    return build_array_split(array, None, origin, context)


def _is_pixel_count(count: int, context: ReadContext) -> bool:
    return infer_image_shape(count, context.expected_sizes) is not None


def _has_label_column(shape: tuple[int, ...], context: ReadContext) -> bool:
    """Return whether each row of a matrix is a flattened image and one more value."""
    height, width = shape
    if _is_pixel_count(width, context) or not _is_pixel_count(width - 1, context):
        return False
    if context.options.label_column is not None:
        return True
    could_be_columns = height >= MIN_CERTAIN_ROW_LENGTH and _is_pixel_count(height, context)
    return width >= MIN_CERTAIN_ROW_LENGTH and not could_be_columns


def _holds_images_in_columns(matrix: np.ndarray, context: ReadContext) -> bool:
    """Return whether each column of `matrix`, rather than each row, is a flattened image."""
    height, width = matrix.shape
    if height < MIN_CERTAIN_ROW_LENGTH or not _is_pixel_count(height, context):
        return False
    if not _is_pixel_count(width, context):
        return True
    sample = matrix[:MAX_SMOOTHNESS_SIDE, :MAX_SMOOTHNESS_SIDE].astype(np.float32)
    return _measure_roughness(sample) < _measure_roughness(sample.T)


def _measure_roughness(matrix: np.ndarray) -> float:
    """Return the mean difference of adjacent rows, over that of shuffled rows.

    It is about 1 if the rows are independent samples, and less if they are adjacent pixels.
    """
    shuffled = np.random.RandomState(0).permutation(matrix)
    adjacent_difference = abs(np.diff(matrix, axis=0)).mean()
    shuffled_difference = abs(np.diff(shuffled, axis=0)).mean()
    return float(adjacent_difference / shuffled_difference) if shuffled_difference else 1.0


def build_array_split(images: Any, labels: Any, origin: str, context: ReadContext) -> RawSplit:
    """Return a split from images in any supported form, and their labels or None."""
    if not is_pillow_batch(images):
        images = to_array(images)
    label_count = None
    if labels is not None:
        labels = to_array(labels)
        shape = getattr(images, "shape", ())
        lengths = [side for side in labels.shape if side in shape[:1] + shape[-1:]]
        label_count = 1 if labels.size == 1 else max(lengths or labels.shape or [0])
    batch, diagnostics = to_image_batch(images, context.expected_sizes, origin, label_count)
    if labels is not None:
        labels = flatten_labels(labels, len(batch), origin)
        validate_labels_present(labels, lambda row: f"{origin}, label {row + 1}", context)
    return RawSplit(origin, batch, labels, diagnostics=tuple(diagnostics))
