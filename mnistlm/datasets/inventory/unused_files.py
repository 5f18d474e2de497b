"""Classifying the unused files that are not images. Any of them might hold labels or samples."""

import os
import re
from collections import Counter

from mnistlm.datasets.file_scan import DATA_FILE_NAME, select_images
from mnistlm.datasets.image_directories import FIGURE_WORDS
from mnistlm.datasets.inventory.annotations import describe_annotation_file, describe_sidecars
from mnistlm.datasets.inventory.evidence import Evidence, Harmless, Unexplained, Verdict
from mnistlm.datasets.labels import get_label_key
from mnistlm.datasets.names import get_suffix, parse_name, parse_path
from mnistlm.datasets.readers import unsupported
from mnistlm.datasets.readers.archives import has_archive_suffix, list_members
from mnistlm.datasets.readers.label_columns import LABEL_COLUMN_NAMES
from mnistlm.datasets.readers.records import read_rows
from mnistlm.datasets.source import LabelKind
from mnistlm.errors import InputError
from mnistlm.utils.file_io import InputFile

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".numbers", ".jsonl")
CODE_OR_DOCUMENT = re.compile(r"\.(py|ipynb|m|r|sh|js|c|cpp|java|lua|md|rst|html?|pdf|docx?|log)")
PARTIAL_DOWNLOAD_SUFFIXES = (".part", ".crdownload", ".download", ".incomplete")
ARCHIVE_SAMPLE_COUNT = 32  # members from which an unused archive is classified
MIN_MENTIONED_IMAGE_COUNT = 3

NOT_DATA = Harmless("not data")
NO_LABELS = Harmless("gives no labels")
UNNEEDED_ANNOTATIONS = Harmless("annotations that are not needed")
UNSUPPORTED = Harmless("in a format that is not read")
OVERRIDDEN = Harmless("an option gives the labels")


def classify_sidecars(evidence: Evidence) -> Verdict:
    """Return one verdict for all the label files that each belong to an image."""
    sidecars = evidence.scan.sidecars
    if not evidence.has_inferred_labels or all(_mirrors_class(x, evidence) for x in sidecars):
        return UNNEEDED_ANNOTATIONS
    return _reject_label_file(describe_sidecars(sidecars), evidence)


def classify_file(file: InputFile, evidence: Evidence) -> Verdict:
    """Return the verdict for a file that is neither an image nor a sidecar."""
    try:
        return _classify_readable_file(file, evidence)
    except InputError as error:
        return _classify_unreadable_file(file, str(error), evidence)


def _reject_label_file(message: str, evidence: Evidence) -> Unexplained:
    if evidence.source.label_kind is LabelKind.DIRECTORIES:
        message += " To take the classes from the directories instead, give --images DIR."
    return Unexplained(message, is_label_file=True)


def _mirrors_class(file: InputFile, evidence: Evidence) -> bool:
    """Return whether `file` is in a directory such as Annotations/cat, beside Images/cat."""
    directory = file.parts[:-1]
    if not directory or directory in evidence.used_directories:
        return False
    return get_label_key(directory[-1]) in evidence.class_sizes


def _classify_readable_file(file: InputFile, evidence: Evidence) -> Verdict:
    """Raise InputError if the file turns out to be damaged or in an unsupported format."""
    scan = evidence.scan
    suffix = get_suffix(file.name)
    if file in scan.harmless:
        return Harmless(scan.harmless[file])
    if CODE_OR_DOCUMENT.fullmatch(suffix):
        return NOT_DATA
    if not suffix and os.path.islink(file.path) and not os.path.exists(file.path):
        return Unexplained(f"{file} is a broken symbolic link. Restore its target, or remove it.")
    if suffix in PARTIAL_DOWNLOAD_SUFFIXES:
        return Unexplained(f"{file} is an unfinished download. Complete it, or remove it.")
    if evidence.options.labels or evidence.source.label_kind is LabelKind.PATTERN:
        return OVERRIDDEN
    if has_archive_suffix(file.name):
        return _classify_archive(file, evidence)
    file_format = unsupported.FORMAT_BY_SUFFIX.get(suffix)
    if file_format is not unsupported.IMAGE and _mirrors_class(file, evidence):
        return UNNEEDED_ANNOTATIONS
    if file in scan.failures:
        raise scan.failures[file]
    if evidence.has_inferred_labels:
        # A list of the classes may mention as many names as there are classes, as in {"0": "cat"}.
        min_count = max(MIN_MENTIONED_IMAGE_COUNT, len(evidence.class_sizes) + 2)
        message = describe_annotation_file(file, evidence.image_names, min_count)
        if message:
            return _reject_label_file(message, evidence)
    if file_format:
        raise unsupported.make_unsupported_error(file, file_format)
    if evidence.holds_arrays:
        return NOT_DATA
    if file.path in evidence.entries_by_path:
        return _classify_arrays(file, evidence)
    return _classify_table(file, evidence) if DATA_FILE_NAME.fullmatch(file.name) else NOT_DATA


def _classify_unreadable_file(file: InputFile, error: str, evidence: Evidence) -> Verdict:
    """A file that cannot be read is unexplained if its name suggests labels or samples."""
    name = parse_name(file.name)
    suffix = get_suffix(file.name)
    file_format = unsupported.FORMAT_BY_SUFFIX.get(suffix)
    if file_format in (unsupported.IMAGE, unsupported.MEDICAL):
        is_figure = not FIGURE_WORDS.isdisjoint(parse_path(file.parts).words)
        holds_samples = len(file.parts) > 1 and not is_figure
    elif has_archive_suffix(file.name):
        holds_samples = evidence.options.images is None
    elif file_format is unsupported.ARCHIVE:
        holds_samples = bool(name.split) and name.split not in evidence.source.readers
    elif evidence.holds_arrays:
        used_suffixes = set(map(get_suffix, evidence.source.inventory.used))
        is_named_as_data = name.split or name.role or name.shard or suffix in used_suffixes
        holds_samples = bool(is_named_as_data) and not file_format and suffix != ".txt"
    elif _could_hold_labels(file, evidence):
        return _reject_label_file(error, evidence)
    else:
        holds_samples = False
    if holds_samples:
        return Unexplained(error)
    return UNSUPPORTED if file_format else Harmless(error)


def _is_named_as_labels(file: InputFile) -> bool:
    name = parse_name(file.name)
    return name.suggests_labels or (bool(name.split) and name.is_exact)


def _could_hold_labels(file: InputFile, evidence: Evidence) -> bool:
    suffix = get_suffix(file.name)
    if suffix in TABLE_SUFFIXES:
        return evidence.has_inferred_labels or _is_named_as_labels(file)
    if suffix in unsupported.FORMAT_BY_SUFFIX:  # JSON or pickles of class names are common
        return evidence.has_weak_labels and _is_named_as_labels(file)
    return _is_named_as_labels(file)


def _classify_archive(file: InputFile, evidence: Evidence) -> Verdict:
    members = list_members(file, (), ARCHIVE_SAMPLE_COUNT)
    data_files = select_images(members) + [
        member
        for member in members
        if DATA_FILE_NAME.fullmatch(member.name) and get_suffix(member.name) != ".txt"
    ]
    if not data_files:
        return Harmless("an archive without data")
    copy_count = sum(evidence.is_copy(member, of_used_file=False) for member in data_files)
    if 2 * copy_count >= len(data_files):
        return Harmless("an archive that is already unpacked")
    if evidence.options.images:
        return Harmless("outside --images")
    return Unexplained(
        f"{file} holds data that is not among the other files, such as {data_files[0].name}. "
        "Unpack it, move it away, or select the directory to use with --images DIR."
    )


def _classify_arrays(file: InputFile, evidence: Evidence) -> Verdict:
    """Classify a file of arrays, or a wide table, that lies beside image files."""
    for entry in evidence.entries_by_path[file.path]:
        name = parse_path((file.name, *entry.parts[len(file.parts) :]))
        if entry.shape:
            is_label_file = name.suggests_labels and 2 * max(entry.shape) >= len(
                evidence.used_images
            )
        else:
            is_label_file = name.means_labels or evidence.has_weak_labels
        if is_label_file and evidence.has_inferred_labels:
            return _reject_label_file(
                f"{entry.origin} may hold the images' labels, but it cannot be matched to them. "
                "Write a CSV with the columns file and label, and give --labels FILE.",
                evidence,
            )
    return Harmless("not part of the dataset")


def _classify_table(file: InputFile, evidence: Evidence) -> Verdict:
    """Classify a narrow table from which no label is taken."""
    manifest = next((x for x in evidence.scan.manifests if x.file.path == file.path), None)
    if manifest and manifest.has_existing_images:
        return NO_LABELS
    rows = [row.cells for row in read_rows(file)]
    width = len(rows[-1]) if rows else 0
    columns = [[cells[index] for cells in rows if len(cells) == width] for index in range(width)]
    if manifest and not evidence.has_inferred_labels and manifest.path_column < width:
        stems = (os.path.splitext(cell)[0] for cell in columns[manifest.path_column][1:])
        if evidence.image_names.issuperset(stems):
            return Harmless("lists the same images in another format")
    if not _could_be_label_table(file, rows, manifest is not None, evidence):
        return NO_LABELS
    if manifest is None and _is_class_list(rows, columns, evidence):
        return Harmless("a list of the classes")
    if any(_agrees_with_directories(cells, evidence) for cells in columns):
        return Harmless("agrees with the class directories")
    return _reject_label_file(
        f"{file} looks like a label list, but it names none of the images. Give each row its "
        f"image's file name, or give --labels {file} to match rows to images by number.",
        evidence,
    )


def _could_be_label_table(
    file: InputFile, rows: list[list[str]], has_image_names: bool, evidence: Evidence
) -> bool:
    """Return whether a table's name, header or length is that of the images' labels."""
    name = parse_name(file.name)
    has_several_columns = bool(rows) and len(rows[-1]) > 1
    if name.means_labels or (name.split and name.is_exact and has_several_columns):
        return True
    is_tabular = get_suffix(file.name) in TABLE_SUFFIXES
    if not name.suggests_labels and not (is_tabular and evidence.has_inferred_labels):
        return False
    if has_image_names or len(rows) <= 1:  # one row may be all that a download left
        return True
    if any(cell.lower() in LABEL_COLUMN_NAMES for cell in rows[0]):
        return True
    image_count = len(evidence.used_images)
    min_row_count = image_count / 2 if evidence.has_weak_labels else image_count
    return min_row_count <= len(rows) <= image_count + 1


def _is_class_list(rows: list[list[str]], columns: list[list[str]], evidence: Evidence) -> bool:
    """Return whether a table has one row for each class, or a column that names each once."""
    classes = evidence.class_sizes.keys()
    if not classes:
        return False
    if 0 <= len(rows) - len(classes) <= 1:
        return True
    if all(map(str.isdecimal, classes)):  # any column of row numbers would contain them
        return False
    key_lists = (list(map(get_label_key, cells)) for cells in columns)
    return any(len(set(keys)) == len(keys) and classes <= set(keys) for keys in key_lists)


def _agrees_with_directories(cells: list[str], evidence: Evidence) -> bool:
    """Return whether a column names the class directories, or numbers them, at their sizes."""
    if evidence.source.label_kind is not LabelKind.DIRECTORIES:
        return False
    class_sizes = evidence.class_sizes
    for body in (cells, cells[1:]):  # without a header, and with one
        sizes = Counter(map(get_label_key, body))
        is_numbered = all(map(str.isdecimal, sizes))
        if sizes == class_sizes or (
            is_numbered and list(sizes.values()) == list(class_sizes.values())
        ):
            return True
    return False
