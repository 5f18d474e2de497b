"""From the user's `data` argument to a source: its format, splits and inventory of files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mnistlm.datasets.array_pairing import find_image_entries, name_entries
from mnistlm.datasets.array_sources import build_array_source, build_array_split
from mnistlm.datasets.diagnostics import UnlistedImages
from mnistlm.datasets.file_scan import DATA_FILE_NAME, FileScan, scan_files, select_images
from mnistlm.datasets.file_tree import list_files
from mnistlm.datasets.image_directories import build_directory_source, could_be_samples
from mnistlm.datasets.inventory import complete_inventory
from mnistlm.datasets.manifest_sources import build_manifest_source
from mnistlm.datasets.names import LABELS, get_suffix, parse_name
from mnistlm.datasets.options import Data
from mnistlm.datasets.readers import archives, unsupported
from mnistlm.datasets.readers.image_index import ImageIndex
from mnistlm.datasets.readers.label_columns import make_label_table_entry
from mnistlm.datasets.readers.manifest import read_manifest
from mnistlm.datasets.readers.pixel_table import make_pixel_table_entry
from mnistlm.datasets.readers.records import STRUCTURED_SUFFIXES
from mnistlm.datasets.siblings import is_other_half, is_other_split, list_nearby_images
from mnistlm.datasets.source import (
    ALL,
    BUNDLED,
    TEST,
    TRAIN,
    DataSource,
    Entry,
    Inventory,
    LabelKind,
    ReadContext,
    SkippedFile,
)
from mnistlm.errors import InputError
from mnistlm.imaging.image_file import IMAGE_SIGNATURES, has_image_suffix
from mnistlm.utils.file_io import InputFile, read_header
from mnistlm.utils.formatting import format_list

MAX_ARCHIVE_NESTING = 2
MAX_DIAGNOSED_FILE_COUNT = 200  # of the files that are opened to explain why no data was found


def get_bundled_directory() -> Path:
    """Return MNIST's directory: inside the package when installed, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "data" if (package / "data").is_dir() else package.parent / "data"


def is_bundled(data: Data) -> bool:
    """Return whether `data` names the bundled MNIST. An existing path of that name wins."""
    is_named = isinstance(data, str | os.PathLike) and os.fspath(data) == BUNDLED
    return data is None or (is_named and not os.path.exists(BUNDLED))


def discover_source(data: Data, context: ReadContext, include_siblings: bool = False) -> DataSource:
    """Find the splits of `data`, and account for its files. No image is decoded for training.

    `include_siblings` adds the other splits that lie beside a named file of training data.
    """
    if is_bundled(data):
        path = str(get_bundled_directory())
    elif isinstance(data, str | os.PathLike):
        path = os.path.expanduser(data)
    else:
        return _build_in_memory_source(data, context)
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist.")
    if os.path.isdir(path):
        return _discover_in_tree(list_files(path), context, path)
    file = InputFile.from_path(path)
    header = read_header(file)
    if has_image_suffix(file.name) or header.startswith(IMAGE_SIGNATURES):
        raise InputError(
            f"{path} is one image, with no label. If it is a sheet of characters, cut it up into "
            "a directory for each class, or list their boxes in a table."
        )
    zip_based_suffixes = (".npz", *STRUCTURED_SUFFIXES, *unsupported.FORMAT_BY_SUFFIX)
    is_archive = archives.is_archive_header(header) or archives.has_archive_suffix(file.name)
    if is_archive and get_suffix(file.name) not in zip_based_suffixes:
        return _discover_in_tree(archives.list_members(file, ()), context, path)
    return _discover_from_file(file, context, include_siblings)


def _build_in_memory_source(data: Any, context: ReadContext) -> DataSource:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise InputError(
            f"data must be a path or a pair (images, labels), got {type(data).__name__}."
        )
    if context.options.images or context.options.labels:
        raise InputError("The options images and labels name files, so data must be a path.")
    has_two_pairs = all(isinstance(part, tuple) and len(part) == 2 for part in data)
    pairs = {TRAIN: data[0], TEST: data[1]} if has_two_pairs else {ALL: data}
    readers = {
        split: partial(build_array_split, images, labels, "The data", context)
        for split, (images, labels) in pairs.items()
    }
    return DataSource("arrays", LabelKind.ARRAYS, readers)


def _discover_in_tree(files: list[InputFile], context: ReadContext, location: str) -> DataSource:
    """Find the one dataset among the files of a directory or archive."""
    scan, index = _scan_tree(files, context, location)
    for _ in range(MAX_ARCHIVE_NESTING):
        needed = _find_needed_archives(scan, context)
        if not needed:
            break
        members = [member for file in needed for member in archives.list_members(file, file.parts)]
        files = [file for file in files if file not in needed] + members
        scan, index = _scan_tree(files, context, location)
    if context.options.labels:
        label_file = _find_label_file(context.options.labels, files, location)
        source = _build_explicit_source(label_file, scan, index, context, location)
    else:
        source = _infer_source(scan, index, context, location)
    return complete_inventory(source, scan, context, location)


def _scan_tree(
    files: list[InputFile], context: ReadContext, location: str
) -> tuple[FileScan, ImageIndex]:
    images = select_images(files)
    if not context.options.images:
        index = ImageIndex(lambda: images)
        return scan_files(files, images, index, context), index
    selected = _select_image_directory(context.options.images, images, location)
    all_images = dict.fromkeys([*images, *selected])
    index = ImageIndex(lambda: list(all_images), selected=selected)
    files = [file for file in files if file not in all_images] + selected
    return scan_files(files, selected, index, context), index


def _resolve_option_path(option: str, location: str) -> str:
    """Return the absolute path that --images or --labels names. It may be inside an archive."""
    return os.path.abspath(os.path.join(location, option))


def _select_image_directory(option: str, images: list[InputFile], location: str) -> list[InputFile]:
    """Return the images in the directory that --images names."""
    directory = _resolve_option_path(option, location)
    prefix = os.path.join(directory, "")
    selected = [image for image in images if os.path.abspath(image.path).startswith(prefix)]
    if not selected and os.path.isdir(directory):
        selected = select_images(list_files(directory))
    if not selected:
        raise InputError(f"--images {option}: there is no such directory with image files.")
    return selected


def _find_label_file(option: str, files: Sequence[InputFile], location: str) -> InputFile:
    path = _resolve_option_path(option, location)
    for file in files:
        if file.name == os.path.basename(path) and os.path.abspath(file.path) == path:
            return file
    if not os.path.isfile(path):
        raise InputError(f"--labels {option}: there is no such file.")
    return InputFile.from_path(path)


def _find_needed_archives(scan: FileScan, context: ReadContext) -> list[InputFile]:
    """Return the archives to read: all if there is no other data, or else a missing part's."""
    candidates = [file for file in scan.files if archives.has_archive_suffix(file.name)]
    if not candidates:
        return []
    has_arrays = scan.entries and find_image_entries(name_entries(scan.entries), context)
    if not has_arrays and not could_be_samples(scan.images) and not context.options.images:
        return candidates
    loose_files = [file for file in scan.files if file not in candidates]
    loose_parts = {part for file in loose_files for part in file.parts[:-1]}
    loose_parts |= {entry.file.name for entry in scan.entries}
    splits = {parse_name(part).split for part in loose_parts}
    loose_names = {file.name for file in loose_files}
    needed = []
    for file in candidates:
        name = parse_name(file.name)
        inner_name = os.path.splitext(file.name)[0]
        is_packed_table = bool(DATA_FILE_NAME.fullmatch(inner_name)) and "." in inner_name
        if is_packed_table and inner_name not in loose_names:  # labels.csv.zip
            needed.append(file)
        elif name.split and name.split not in splits and splits - {""} and not is_packed_table:
            needed.append(file)  # test.zip beside train/
    return needed


def _infer_source(
    scan: FileScan, index: ImageIndex, context: ReadContext, location: str
) -> DataSource:
    """Prefer manifests to arrays and class directories, and those to labels in file names."""
    options = context.options
    manifests = [manifest for manifest in scan.manifests if manifest.has_existing_images]
    if manifests and not options.label_pattern:
        source = build_manifest_source(manifests, scan.images, index, context, location)
        if source:
            return source
    if scan.images and (options.images or options.label_pattern):
        return build_directory_source(scan.images, context, location)
    entries = scan.get_array_entries(context)
    if could_be_samples(scan.images):
        source = build_directory_source(scan.images, context, location)
        return _choose_between_images_and_arrays(source, entries, context, location)
    arrays = build_array_source(entries, context, location) if entries else None
    if arrays:
        return arrays
    if scan.images:
        return build_directory_source(scan.images, context, location)
    raise _explain_missing_data(scan, index, context, location)


def _choose_between_images_and_arrays(
    images: DataSource, entries: list[Entry], context: ReadContext, location: str
) -> DataSource:
    """Return the source of image files, unless only the arrays beside them are labeled."""
    try:
        arrays = build_array_source(entries, context, location) if entries else None
        samples = arrays.readers[arrays.primary_split]() if arrays else None
    except InputError:  # not a dataset: the inventory judges each of the files
        return images
    if arrays is None or samples is None or samples.labels is None:
        return images
    if images.label_kind is LabelKind.NONE:
        return arrays
    image_counts = [len(read().images) for read in images.readers.values()]
    if len(samples.images) in (*image_counts, sum(image_counts)):
        harmless = [
            SkippedFile(path, "the same samples as arrays") for path in arrays.inventory.used
        ]
        inventory = Inventory(harmless=tuple(sorted(harmless, key=lambda skipped: skipped.file)))
    else:
        message = (
            f"{location} holds labelled image files, and another dataset in {samples.origin}. "
            "Name that file as the data, or select the images with --images DIR."
        )
        inventory = Inventory(arrays.inventory.used, unexplained=(message,))
    return replace(images, inventory=images.inventory + inventory)


def _build_explicit_source(
    label_file: InputFile, scan: FileScan, index: ImageIndex, context: ReadContext, location: str
) -> DataSource:
    """Return the source whose labels are in the file that --labels names."""
    numbered_index = ImageIndex(lambda: scan.images, selected=scan.images, matches_numbers=True)
    for candidate_index in (index, numbered_index):
        label_scan = FileScan()
        label_scan.add_data_file(label_file, candidate_index, context)
        manifests = [manifest for manifest in label_scan.manifests if manifest.has_existing_images]
        if manifests:
            manifests += [
                manifest
                for manifest in scan.manifests
                if manifest.has_existing_images and is_other_split(manifest.file, label_file)
            ]
            source = build_manifest_source(
                manifests, scan.images, candidate_index, context, location
            )
            if source is None:
                raise InputError(f"--labels {label_file} has no column of labels.")
            return replace(
                source, inventory=source.inventory + Inventory(frozenset([label_file.path]))
            )
    entries = [x for x in scan.get_array_entries(context) if x.container_path != label_file.path]
    arrays = _pair_with_label_file(entries, label_file, context, location)
    if arrays is None:
        raise InputError(
            f"--labels {label_file} names none of the images in {location}. It needs a column of "
            "file names. If the images are elsewhere, give --images DIR."
        )
    return arrays


def _pair_with_label_file(
    entries: list[Entry], label_file: InputFile, context: ReadContext, location: str
) -> DataSource | None:
    """Return the array source that takes its labels from `label_file`, if there are arrays."""
    label_scan = FileScan()
    label_scan.add_data_file(label_file, ImageIndex(list, selected=()), context)
    label_entries = [entry for entry in label_scan.entries if entry.shape]
    label_entries = label_entries or [make_label_table_entry(label_file, context)]
    if not entries or not find_image_entries(name_entries(entries), context):
        return None
    source = build_array_source([*entries, *label_entries], context, location, label_file)
    if source and any(skipped.file == label_file.path for skipped in source.inventory.harmless):
        raise InputError(f"--labels {label_file} matches none of the arrays in {location}.")
    return source


def _discover_from_file(
    file: InputFile, context: ReadContext, include_siblings: bool
) -> DataSource:
    """Return the source of a named file, with the labels and perhaps the splits beside it."""
    options = context.options
    directory = os.path.dirname(file.path)
    if options.images:
        images = _select_image_directory(options.images, [], directory)
        index = ImageIndex(lambda: images, selected=images)
    else:
        index = ImageIndex(partial(list_nearby_images, directory))
    scan = FileScan()
    scan.add_data_file(file, index, context)
    name = parse_name(file.name)
    is_label_vector = name.role == LABELS and not scan.manifests
    if not scan.entries and not scan.manifests and not is_label_vector:
        _reject_structured_table(file)
        scan.entries.append(make_pixel_table_entry(file, 0, context))  # reading it gives the cause
    if name.role or name.split:
        for other in list_files(directory, max_depth=0):
            if is_other_half(other, file) or (include_siblings and is_other_split(other, file)):
                scan.add_data_file(other, index, context)
    if any(manifest.file == file for manifest in scan.manifests):
        return _build_named_manifest_source(file, scan, index, context)
    if options.images:
        raise InputError(f"--images needs a list of images as the data, but {file} names none.")
    entries = scan.get_array_entries(context)
    label_file = _find_label_file(options.labels, [], directory) if options.labels else None
    if label_file and os.path.abspath(file.path) != label_file.path:
        entries = [x for x in entries if os.path.abspath(x.container_path) != label_file.path]
        source = _pair_with_label_file(entries, label_file, context, file.path)
    else:
        source = build_array_source(entries, context, file.path)
    if source is None:
        raise _explain_missing_data(scan, index, context, file.path)
    return source


def _reject_structured_table(file: InputFile) -> None:
    """Raise InputError for a format that is read only as a label list, which `file` is not."""
    if get_suffix(file.name) == ".xlsx":
        raise unsupported.make_unsupported_error(file, unsupported.SPREADSHEET)
    if get_suffix(file.name) == ".jsonl":
        raise unsupported.make_unsupported_error(file, unsupported.JSON)


def _build_named_manifest_source(
    file: InputFile, scan: FileScan, index: ImageIndex, context: ReadContext
) -> DataSource:
    manifests = [x for x in scan.manifests if x.has_existing_images or x.file == file]
    source = build_manifest_source(manifests, [], index, context, file.path)
    if source is None:  # unlabeled, as for `predict`
        samples = read_manifest(manifests[0], index, context).samples
        return DataSource("list", LabelKind.NONE, {ALL: lambda: samples})
    paths = {image.file.path for read in source.readers.values() for image in read().images}
    listed = set(map(os.path.abspath, paths))
    unlisted = [
        neighbor.path
        for directory in sorted({os.path.dirname(path) for path in paths})
        for neighbor in list_files(directory, max_depth=0)
        if has_image_suffix(neighbor.name) and os.path.abspath(neighbor.path) not in listed
    ]
    if not unlisted or parse_name(file.name).split:  # a split's list omits the other splits
        return source
    return replace(source, diagnostics=(UnlistedImages(file.path, tuple(unlisted)),))


def _explain_missing_data(
    scan: FileScan, index: ImageIndex, context: ReadContext, location: str
) -> InputError:
    """Return the most specific error for files among which no images were found."""
    if scan.failures:
        return next(iter(scan.failures.values()))
    try:
        for file in scan.files[:MAX_DIAGNOSED_FILE_COUNT]:
            if get_suffix(file.name) not in (".json", ".pdf") and file not in scan.harmless:
                _reject_structured_table(file)
                unsupported.reject_unsupported_format(file, read_header(file))
        for manifest in scan.manifests:
            read_manifest(manifest, index, context)
    except InputError as error:
        return error
    if scan.entries:
        arrays = [f"{entry.parts[-1]} {entry.shape or ''}".strip() for entry in scan.entries]
        return InputError(
            f"{location} holds {format_list(arrays)}, and none looks like images. Expected names "
            "such as x_train and y_train, or x and y."
        )
    return InputError(
        f"Found no data in {location}. Expected IDX files, a table, arrays in a file, or a "
        "directory of images for each class."
    )
