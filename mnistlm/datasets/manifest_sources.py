"""Combining a dataset's manifests, with each other and with its class directories, into splits."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mnistlm.datasets.diagnostics import MetadataIgnored
from mnistlm.datasets.image_directories import build_directory_source, infer_directory_classes
from mnistlm.datasets.labels import extend_classes, get_class_key
from mnistlm.datasets.names import parse_name, parse_path
from mnistlm.datasets.readers.image_index import ImageIndex
from mnistlm.datasets.readers.manifest import Manifest, ManifestContent, read_manifest
from mnistlm.datasets.source import (
    ALL,
    TRAIN,
    DataSource,
    Inventory,
    LabelKind,
    RawSplit,
    ReadContext,
    SkippedFile,
    concatenate_raw_splits,
    make_readers,
)
from mnistlm.errors import InputError
from mnistlm.utils.file_io import InputFile
from mnistlm.utils.formatting import common_prefix_length, format_list

FORMAT_NAME = "list"


def build_manifest_source(
    manifests: Sequence[Manifest],
    images: Sequence[InputFile],
    index: ImageIndex,
    context: ReadContext,
    location: str,
) -> DataSource | None:
    """Return the splits that `manifests` define, or None if they give no label and no split.

    A split directory among `images` that no manifest touches is labeled by its own subdirectories.
    Any other image that is not listed is left for the inventory to explain.
    """
    is_explicit = context.options.labels or context.options.label_column or not images
    may_be_metadata = not is_explicit and not context.labels_are_text
    contents = _read_manifests(manifests, index, context, may_be_metadata)
    notes = tuple(
        MetadataIgnored(content.file.path, content.metadata_columns)
        for content in contents
        if content.metadata_columns
    )[:1]
    selected = _select_manifests(contents, location)
    splits = _assemble_splits(selected)
    if all(split.labels is None for split in splits.values()):
        if not notes:
            return None
        source = build_directory_source(images, context, location)
        return replace(source, diagnostics=(*source.diagnostics, *notes))
    listed_paths = {path for split in splits.values() for path in _get_paths(split)}
    listed = [image for image in images if os.path.abspath(image.path) in listed_paths]
    unlisted = [image for image in images if os.path.abspath(image.path) not in listed_paths]
    directory_splits = _find_unlisted_splits(unlisted, listed, splits, context, location)
    splits |= directory_splits
    if ALL in splits and len(splits) > 1:
        splits[TRAIN] = splits.pop(ALL)
    used_paths = {manifest.file.path for manifest in selected} | {image.path for image in listed}
    used_paths |= {page.file.path for split in directory_splits.values() for page in split.images}
    harmless = [
        SkippedFile(manifest.file.path, "another list of images")
        for manifest in manifests
        if manifest.file.path not in used_paths
    ]
    inventory = Inventory(frozenset(used_paths), tuple(harmless))
    return DataSource(FORMAT_NAME, LabelKind.MANIFEST, make_readers(splits), inventory, notes)


def _read_manifests(
    manifests: Sequence[Manifest], index: ImageIndex, context: ReadContext, may_be_metadata: bool
) -> list[ManifestContent]:
    """Read the training split's manifest first, since it shows the others' label column."""
    contents = []
    training = None
    for manifest in sorted(manifests, key=lambda other: not _is_training_list(other)):
        content = read_manifest(manifest, index, context, training, may_be_metadata)
        if _is_training_list(manifest) and content.samples.labels is not None:
            training = content
        if content.samples.images:
            contents.append(content)
    return contents


def _is_training_list(manifest: Manifest) -> bool:
    return parse_name(manifest.file.name).split == TRAIN


def _get_paths(split: RawSplit) -> list[str]:
    return [os.path.abspath(image.file.path) for image in split.images]


def _get_named_split(manifest: ManifestContent) -> str:
    return parse_path(manifest.file.parts).split


def _select_manifests(manifests: Sequence[ManifestContent], location: str) -> list[ManifestContent]:
    """Return the manifests that give labels or splits, without rivals for the same images."""
    groups: dict[tuple[bool, str], list[ManifestContent]] = defaultdict(list)
    for manifest in manifests:
        is_labeled = manifest.samples.labels is not None
        if is_labeled or _defines_splits(manifest):
            groups[is_labeled, _get_named_split(manifest)].append(manifest)
    selected = []
    for (is_labeled, split), group in groups.items():
        if not is_labeled and (True, split) in groups and split:
            continue
        rivals = _remove_superseded(group)
        if _are_disjoint(rivals):
            selected += rivals
        elif is_labeled:
            raise InputError(
                f"{location} holds several lists of the same images: "
                f"{format_list([manifest.file for manifest in rivals])}. Name the one you mean, "
                "as the data or with --labels FILE."
            )
    return selected


def _defines_splits(manifest: ManifestContent) -> bool:
    """Return whether the manifest assigns a split that the images' directories do not."""
    if manifest.row_splits:
        return True
    split = parse_name(manifest.file.name).split
    directories = {os.path.dirname(image.file.path) for image in manifest.samples.images}
    root = os.path.dirname(manifest.file.path) or "."
    directory_splits = {
        parse_name(os.path.relpath(path or ".", root)).split for path in directories
    }
    return bool(split) and directory_splits != {split}


def _are_disjoint(manifests: list[ManifestContent]) -> bool:
    path_sets = [set(_get_paths(manifest.samples)) for manifest in manifests]
    return sum(map(len, path_sets)) == len(set().union(*path_sets))


def _remove_superseded(manifests: list[ManifestContent]) -> list[ManifestContent]:
    """Drop copies in another format, and prefer labels.csv to an overlapping labels_old.csv."""
    if _are_disjoint(manifests):
        return manifests
    distinct: dict[frozenset, ManifestContent] = {}
    for manifest in manifests:
        samples = manifest.samples
        labels = [None] * len(samples.images) if samples.labels is None else samples.labels.tolist()
        rows = zip(
            _get_paths(samples), (image.box for image in samples.images), labels, strict=True
        )
        distinct.setdefault(frozenset(rows), manifest)
    manifests = list(distinct.values())
    return [
        manifest for manifest in manifests if parse_name(manifest.file.name).is_exact
    ] or manifests


def _assemble_splits(manifests: list[ManifestContent]) -> dict[str, RawSplit]:
    """Return the listed samples by split. A list without splits supplies whatever others lack."""
    assigned: dict[str, list[RawSplit]] = defaultdict(list)
    unassigned = []
    for manifest in manifests:
        row_splits = _get_row_splits(manifest)
        if row_splits is None:
            unassigned.append(manifest.samples)
            continue
        for name, samples in _divide_rows(manifest.samples, row_splits).items():
            assigned[name].append(samples)
    splits = {name: _merge_samples(parts) for name, parts in assigned.items()}
    remainder = _merge_samples(unassigned) if unassigned else None
    splits = _label_split_lists(splits, remainder)
    if remainder is None:
        return splits
    assigned_paths = {path for split in splits.values() for path in _get_paths(split)}
    rows = np.flatnonzero([path not in assigned_paths for path in _get_paths(remainder)])
    if len(rows):
        remainder = remainder.take(rows)
        default_splits = [TRAIN if splits else ALL] * len(rows)
        row_splits = _get_directory_splits(remainder) or default_splits
        for name, samples in _divide_rows(remainder, row_splits).items():
            splits.setdefault(name, samples)
    return splits


def _get_row_splits(manifest: ManifestContent) -> list[str] | None:
    """Return each row's split by the manifest's column or else its name, or None."""
    if manifest.row_splits and len(set(manifest.row_splits)) > 1:
        return manifest.row_splits
    split = _get_named_split(manifest)
    is_named = parse_name(manifest.file.name).split
    if not split or (not is_named and _get_directory_splits(manifest.samples)):
        return None  # a list in train/ may cover test/ too
    return [split] * len(manifest.samples.images)


def _get_directories(samples: RawSplit) -> list[tuple[str, ...]]:
    """Return each image's directory, relative to the one that contains them all."""
    directories = [tuple(path.split(os.sep)[:-1]) for path in _get_paths(samples)]
    prefix_length = common_prefix_length(list(set(directories)))
    return [directory[prefix_length:] for directory in directories]


def _get_directory_splits(samples: RawSplit) -> list[str] | None:
    """Return each image's split, if all lie in split directories."""
    splits = [parse_path(directory).split for directory in _get_directories(samples)]
    return splits if all(splits) and len(set(splits)) > 1 else None


def _divide_rows(samples: RawSplit, row_splits: list[str]) -> dict[str, RawSplit]:
    splits = np.array(row_splits)
    return {
        name: samples.take(np.flatnonzero(splits == name)) for name in dict.fromkeys(row_splits)
    }


def _merge_samples(parts: list[RawSplit]) -> RawSplit:
    """Concatenate one split's lists. An unlabeled list yields to labeled ones."""
    parts = [part for part in parts if part.labels is not None] or parts
    return concatenate_raw_splits(parts, format_list([part.origin for part in parts], 2))


def _label_split_lists(
    splits: dict[str, RawSplit], labeled: RawSplit | None
) -> dict[str, RawSplit]:
    """Label the splits that are only lists of names, from `labeled` or else by directory."""
    label_by_path: dict[str, str | None] = {}
    if labeled is not None and labeled.labels is not None:
        label_by_path = dict(zip(_get_paths(labeled), labeled.labels.tolist(), strict=True))
        template = labeled
    elif splits and all(split.labels is None for split in splits.values()):
        template = concatenate_raw_splits(list(splits.values()), "")
        template = replace(template, label_source="the names of the directories")
        directories = _get_directories(template)
        classes = infer_directory_classes(list(dict.fromkeys(directories)))
        if not all(parse_name(name).split for name in classes.values()):
            label_by_path = dict(
                zip(_get_paths(template), map(classes.get, directories), strict=True)
            )
    result = dict(splits)
    for name, split in splits.items():
        labels = [label_by_path.get(path) for path in _get_paths(split)]
        if split.labels is not None or not any(labels):
            continue
        if not all(labels):
            image = split.images[labels.index(None)]
            raise InputError(f"{split.origin} lists {image}, which has no label.")
        result[name] = replace(
            split,
            labels=np.array(labels),
            label_source=template.label_source,
            label_column=template.label_column,
        )
    return result


def _find_unlisted_splits(
    unlisted: list[InputFile],
    listed: list[InputFile],
    splits: dict[str, RawSplit],
    context: ReadContext,
    location: str,
) -> dict[str, RawSplit]:
    """Return the splits that the `unlisted` images form, where none of their images is listed."""
    listed_splits = {parse_path(directory).split for directory in {x.parts[:-1] for x in listed}}
    defined = {TRAIN if name == ALL else name for name in splits}
    listed_directories = {image.parts[:-1] for image in listed}
    candidates = []
    for image in unlisted:
        split = parse_path(image.parts[:-1]).split
        is_defined = (split or TRAIN) in defined or (split and split in listed_splits)
        if not is_defined and image.parts[:-1] not in listed_directories:
            candidates.append(image)
    if not candidates:
        return {}
    labels = np.concatenate([split.labels for split in splits.values() if split.labels is not None])
    classes = extend_classes((), labels)
    source = build_directory_source(candidates, context, location, classes)
    remaining_splits = {
        TRAIN if name == ALL else name: read() for name, read in source.readers.items()
    }
    remaining_splits = {
        name: split for name, split in remaining_splits.items() if name not in defined
    }
    if (
        TRAIN in remaining_splits
        and remaining_splits[TRAIN].labels is None
        and ALL in source.readers
    ):
        del remaining_splits[TRAIN]  # stray images, not a split
    class_keys = set(map(get_class_key, classes))
    for split_data in remaining_splits.values():
        if split_data.labels is None:
            continue
        directory_classes = extend_classes((), split_data.labels)
        if class_keys.isdisjoint(map(get_class_key, directory_classes)):
            raise InputError(
                f"{split_data.origin} has the classes {format_list(directory_classes)}, but the "
                f"label list has {format_list(classes)}. Use the same names in both, or select "
                "one split with --images DIR."
            )
    return remaining_splits
