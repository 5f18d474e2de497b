"""Deciding by name and shape which arrays and tables are images, which their labels, and splits."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnistlm.datasets.names import IMAGES, LABELS, ParsedName, parse_name, parse_path
from mnistlm.datasets.source import (
    ALL,
    TRAIN,
    ArrayEntry,
    Entry,
    LabelTableEntry,
    ReadContext,
    SampleTableEntry,
)
from mnistlm.errors import InputError, format_suggestion
from mnistlm.imaging.arrays import infer_image_shape
from mnistlm.utils.file_io import InputFile
from mnistlm.utils.formatting import common_prefix_length

MIN_FLAT_PIXEL_COUNT = 25  # shorter rows of an unnamed array are one-hot labels
MIN_CERTAIN_PIXEL_COLUMN_COUNT = 64  # a narrower table beside a wider one holds something else
MAX_LISTED_CANDIDATES = 4


@dataclass(frozen=True, eq=False)
class NamedEntry:
    """An entry, with its name relative to the directory that all entries share."""

    entry: Entry
    parts: tuple[str, ...]
    name: ParsedName

    @property
    def terms(self) -> set[str | int]:
        """The words and numbers of the name, besides split, role and format."""
        return {*self.name.words, *self.name.numbers}


@dataclass(frozen=True)
class Shard:
    """The images of a split or of a part of one, and their labels if those are stored apart."""

    images: NamedEntry
    labels: NamedEntry | None


def name_entries(entries: Sequence[Entry]) -> list[NamedEntry]:
    """Name the entries. Of equally named copies, such as x and x.gz, only the first is kept."""
    prefix_length = common_prefix_length([entry.parts[:-1] for entry in entries])
    named: dict[tuple, NamedEntry] = {}
    for entry in sorted(entries, key=lambda entry: len(entry.parts)):
        parts = entry.parts[prefix_length:]
        spelling = _remove_punctuation(parts[-1])
        # Kaggle wraps a copy of each file in a directory of the same name.
        wrappers = (spelling, _remove_punctuation(os.path.splitext(parts[-1])[0]))
        directories = [part for part in parts[:-1] if _remove_punctuation(part) not in wrappers]
        name = parse_path((*directories, parts[-1]))
        named.setdefault((*directories, spelling), NamedEntry(entry, parts, name))
    return list(named.values())


def _remove_punctuation(name: str) -> str:
    return re.sub(r"\.gz\b|[-_.]", "", name)


def find_image_entries(entries: list[NamedEntry], context: ReadContext) -> list[NamedEntry]:
    """Return the entries whose name or shape is that of images."""
    is_alone = len(entries) == 1
    images = [named for named in entries if _holds_images(named, context, is_alone)]
    return [named for named in images if not _is_narrow_table(named.entry)] or images


def _is_narrow_table(entry: Entry) -> bool:
    if not isinstance(entry, SampleTableEntry) or entry.column_count is None:
        return False
    return entry.column_count < MIN_CERTAIN_PIXEL_COLUMN_COUNT


def _holds_images(named: NamedEntry, context: ReadContext, is_alone: bool) -> bool:
    entry = named.entry
    if not isinstance(entry, ArrayEntry):
        return isinstance(entry, SampleTableEntry)
    shape = tuple(side for side in entry.shape if side != 1)
    if 0 in shape or (named.name.role == LABELS and len(shape) < 3):
        return False
    if len(shape) > 2:
        return True
    is_id_vector = len(entry.shape) <= 1 and parse_name(named.parts[-1]).words  # as in image_ids
    if named.name.role == IMAGES and not is_id_vector:
        return True
    if is_alone or len(shape) < 2:
        return is_alone and bool(shape)
    pixel_counts = [*shape, shape[1] - 1]  # a row may include its label
    return shape[0] == shape[1] or any(
        count >= MIN_FLAT_PIXEL_COUNT and infer_image_shape(count, context.expected_sizes)
        for count in pixel_counts
    )


def pair_entries(
    images: list[NamedEntry],
    others: list[NamedEntry],
    context: ReadContext,
    label_file: InputFile | None,
) -> dict[str, list[Shard]]:
    """Return the shards of each split. `label_file` is the file that --labels names."""
    splits = _group_by_split(images)
    labels = [named for named in others if isinstance(named.entry, ArrayEntry | LabelTableEntry)]
    explicit = [named for named in labels if _is_in_file(named.entry, label_file)]
    has_several = sum(map(len, splits.values())) > 1
    shards: dict[str, list[Shard]] = {}
    for split, entries in splits.items():
        shards[split] = []
        for named in entries:
            candidates = [other for other in explicit if other.name.split == named.name.split]
            if not candidates and (split == TRAIN or len(splits) == 1):
                candidates = [other for other in explicit if other.name.split not in splits]
            if len(candidates) != 1:
                candidates = _find_label_candidates(
                    named, candidates or labels, context, has_several
                )
            shards[split].append(Shard(named, _require_at_most_one(candidates, named)))
    return shards


def _is_in_file(entry: Entry, file: InputFile | None) -> bool:
    return file is not None and entry.file.parts[: len(file.parts)] == file.parts


def _group_by_split(images: list[NamedEntry]) -> dict[str, list[NamedEntry]]:
    """Return each split's entries. Beside a named split, those that name none are for training."""
    groups: dict[str, list[NamedEntry]] = defaultdict(list)
    for named in images:
        groups[named.name.split].append(named)
    unassigned = groups.pop("", [])
    if not groups:
        return {ALL: _prefer_exact_names(unassigned)}
    if TRAIN not in groups:
        dataset_names = {named.name.words for group in groups.values() for named in group}
        groups[TRAIN] = [named for named in unassigned if named.name.words in dataset_names]
    splits = {TRAIN: _prefer_exact_names(groups.pop(TRAIN))}
    dataset_names = {named.name.words for named in splits[TRAIN]}
    for split, group in groups.items():
        same_dataset = [named for named in group if named.name.words in dataset_names]
        splits[split] = _prefer_exact_names(same_dataset or group)
    return {split: group for split, group in splits.items() if group}


def _prefer_exact_names(entries: list[NamedEntry]) -> list[NamedEntry]:
    """Prefer 'x' to 'mean', 'train' to 'train_old', and 'mnist_train' to 'mnist_train_100'."""
    if all(isinstance(named.entry, ArrayEntry) for named in entries):
        entries = [named for named in entries if named.name.role == IMAGES] or entries
    if len(entries) < 2 or not entries[0].name.split or get_shard_numbers(entries):
        return entries
    fewest_terms = min((named.terms for named in entries), key=len)
    if all(fewest_terms <= named.terms for named in entries):
        return [named for named in entries if named.terms == fewest_terms]
    return entries


def get_shard_numbers(entries: Sequence[NamedEntry]) -> list[int] | None:
    """Return the sorted shard numbers, if the names differ only in a number that counts them."""
    if len({(named.name.words, len(named.name.numbers)) for named in entries}) > 1:
        return None
    numbers = [(*named.name.numbers, (named.name.shard or (0, 0))[0]) for named in entries]
    counters = [sorted(column) for column in zip(*numbers, strict=True)]
    for counter in sorted(counters, key=np.ptp):
        if len(set(counter)) == len(entries) and np.ptp(counter) <= 2 * len(entries):
            return counter
    return None


def _find_label_candidates(
    images: NamedEntry, labels: list[NamedEntry], context: ReadContext, has_several: bool
) -> list[NamedEntry]:
    """Return the entries of the same split that match `images` best, by name and then length."""

    def has_label_name(other: NamedEntry) -> bool:
        return other.name.role == LABELS

    def has_same_words(other: NamedEntry) -> bool:
        return other.name.words == images.name.words

    def has_same_numbers(other: NamedEntry) -> bool:
        return (other.name.numbers, other.name.shard) == (images.name.numbers, images.name.shard)

    def has_same_length(other: NamedEntry) -> bool:
        sample_axes = images.entry.shape[:1] + images.entry.shape[-1:]
        return any(side in sample_axes for side in other.entry.shape if side > 1)

    candidates = [other for other in labels if other.name.split == images.name.split]
    option = context.options.label_column
    if option and isinstance(images.entry, ArrayEntry):
        candidates = _select_by_option(candidates, option)
    candidates = [other for other in candidates if has_label_name(other) or has_same_length(other)]
    preferences = [has_label_name, has_same_words, has_same_numbers, has_same_length]
    if has_several:
        preferences.insert(0, has_same_words)
    for is_preferred in preferences:
        candidates = list(filter(is_preferred, candidates)) or candidates
    return candidates


def _select_by_option(candidates: list[NamedEntry], option: str) -> list[NamedEntry]:
    def split_words(name: str) -> set[str]:
        return set(re.findall(r"[^\W_]+", name.lower()))

    matching = [
        other for other in candidates if split_words(option) <= split_words(other.parts[-1])
    ]
    array_names = [other.parts[-1] for other in candidates if isinstance(other.entry, ArrayEntry)]
    if array_names and not matching:
        suggestion = format_suggestion(option, array_names)
        raise InputError(f"There are no labels called '{option}'. {suggestion}")
    return matching or candidates


def _require_at_most_one(candidates: list[NamedEntry], images: NamedEntry) -> NamedEntry | None:
    if len(candidates) > 1:
        names = " or ".join(other.parts[-1] for other in candidates[:MAX_LISTED_CANDIDATES])
        raise InputError(
            f"The labels of {images.entry.origin} could be {names}. Name them with --label-column."
        )
    return candidates[0] if candidates else None
