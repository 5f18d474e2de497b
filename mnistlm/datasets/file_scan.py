"""Sorting files by what they hold, before any of them is given a role in a dataset."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from mnistlm.datasets.names import LABELS, get_suffix, parse_name, parse_path
from mnistlm.datasets.readers import arff, cifar, hdf5, idx, matlab, npy, parquet
from mnistlm.datasets.readers.archives import ZIP_SIGNATURE, has_archive_suffix, list_members
from mnistlm.datasets.readers.image_index import ImageIndex
from mnistlm.datasets.readers.label_columns import make_label_table_entry
from mnistlm.datasets.readers.manifest import Manifest, detect_manifest
from mnistlm.datasets.readers.pixel_table import make_pixel_table_entry
from mnistlm.datasets.readers.records import STRUCTURED_SUFFIXES, Row, read_rows
from mnistlm.datasets.readers.text import LOOKAHEAD_LINE_COUNT
from mnistlm.datasets.readers.unsupported import FORMAT_BY_SUFFIX, reject_unsupported_format
from mnistlm.datasets.source import Entry, ReadContext
from mnistlm.errors import InputError
from mnistlm.imaging.image_file import IMAGE_SIGNATURES, has_image_suffix
from mnistlm.utils.file_io import InputFile, read_header

READERS = (npy, matlab, hdf5, parquet, arff, cifar, idx)  # the first that matches reads a file
DATA_FILE_NAME = re.compile(
    r".*(ubyte|idx[1-4]?(-\w+)?|images|labels|\.(np[yz]|mat|h5|hdf5?|parquet|arff|bin|csv|tsv"
    r"|txt|data?|train|test|tra|tes|xlsx|jsonl|lst|list))(\.gz)?",
    re.IGNORECASE,
)
DOCUMENTATION_NAME = re.compile(
    r"(.*[-_. ])?(read_?me|licen[cs]es?|copying|citation|changelog|credits|requirements"
    r"|(md5|sha[0-9]*|check)sums?)([-_. ].*)?",
    re.IGNORECASE,
)
PREDICTIONS_NAME = re.compile(r".*(submission|prediction).*", re.IGNORECASE)
PREDICTIONS_HEADERS = (["source", "label", "problem"], ["ImageId", "Label"])  # as `predict` writes
WEIGHTS_NAME = re.compile(
    r".*(model|weights?|checkpoint|ckpt).*\.(h5|hdf5|bin|np[yz]|mat)", re.IGNORECASE
)
WEIGHTS_ARRAY_NAME = re.compile(r"kernel|bias|weight|gamma|beta|moving_|\bvars\b", re.IGNORECASE)
SIDECAR_SUFFIXES = (".txt", ".xml", ".json", ".csv", ".dat")
MIN_SIDECAR_FRACTION = 0.1  # of the images; fewer text files share their names by chance
MIN_PIXEL_COLUMN_COUNT = 9
MAX_LABEL_COLUMN_COUNT = 200  # of a table that is named as labels, which may be one-hot


@dataclass
class FileScan:
    """Files by kind. Every scanned file is in `files`, and in at most one of the other fields.

    Attributes:
        images: Image files.
        entries: The arrays and tables that may hold images or the labels of arrays.
        manifests: Tables that name image files.
        tables: Other tables that are too narrow to hold images.
        sidecars: Text files that are named after an image.
        failures: Files that look like data but cannot be read, with the cause.
        harmless: Documentation, weights and predictions, with the reason.
    """

    files: list[InputFile] = field(default_factory=list)
    images: list[InputFile] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    manifests: list[Manifest] = field(default_factory=list)
    tables: list[InputFile] = field(default_factory=list)
    sidecars: list[InputFile] = field(default_factory=list)
    failures: dict[InputFile, InputError] = field(default_factory=dict)
    harmless: dict[InputFile, str] = field(default_factory=dict)

    def add_data_file(self, file: InputFile, index: ImageIndex, context: ReadContext) -> None:
        """Record what `file` holds. Raise InputError if it is damaged or unsupported."""
        header = read_header(file)
        for reader in READERS:
            if reader.matches_format(file, header):
                self._add_entries(file, reader.list_entries(file, context))
                return
        reject_unsupported_format(file, header)
        if header.startswith(ZIP_SIGNATURE) and get_suffix(file.name) != ".xlsx":  # an .npz
            for member in list_members(file, file.parts):
                self.add_data_file(member, index, context)
        else:
            self._add_table(file, index, context)

    def _add_entries(self, file: InputFile, entries: list[Entry]) -> None:
        names = [" ".join(entry.inner_path) for entry in entries]
        if 2 * sum(bool(WEIGHTS_ARRAY_NAME.search(name)) for name in names) > len(names):
            self.harmless[file] = "model weights"
        else:
            self.entries += entries

    def _add_table(self, file: InputFile, index: ImageIndex, context: ReadContext) -> None:
        rows = read_rows(file, LOOKAHEAD_LINE_COUNT)
        name = parse_name(file.name)
        is_named = context.options.labels is not None or name.role or name.split
        if rows and rows[0].cells[:3] in PREDICTIONS_HEADERS and not is_named:
            self.harmless[file] = "predictions"
            return
        column_count = _count_columns(rows)
        is_label_matrix = name.role == LABELS and (
            column_count < MAX_LABEL_COLUMN_COUNT or len(rows) == 1
        )
        could_hold_pixels = (
            column_count >= MIN_PIXEL_COLUMN_COUNT
            and not is_label_matrix
            and get_suffix(file.name) not in STRUCTURED_SUFFIXES
        )
        manifest = None
        if not could_hold_pixels or not _has_many_values(rows):
            manifest = detect_manifest(file, rows, index)
        if manifest and (manifest.has_existing_images or not could_hold_pixels):
            self.manifests.append(manifest)
        elif could_hold_pixels:
            self.entries.append(make_pixel_table_entry(file, column_count, context))
        else:
            self.tables.append(file)

    def get_array_entries(self, context: ReadContext) -> list[Entry]:
        """Return `entries`, and the tables whose names mark them as the labels of arrays."""
        tables = [*self.tables, *(manifest.file for manifest in self.manifests)]
        label_tables = [file for file in tables if parse_path(file.parts).role == LABELS]
        return [*self.entries, *(make_label_table_entry(file, context) for file in label_tables)]


def _count_columns(rows: list[Row]) -> int:
    """Return the width of the last row, counting each space-separated number in a cell."""
    cells = rows[-1].cells if rows else []
    return sum(len(cell.split()) if cell[:1].isdigit() else 1 for cell in cells)


def _has_many_values(rows: list[Row]) -> bool:
    """Return whether the last row is too wide and varied for metadata or one-hot labels."""
    cells = rows[-1].cells
    is_wide = _count_columns(rows) > MAX_LABEL_COLUMN_COUNT // 4
    return is_wide and (len(cells) > MAX_LABEL_COLUMN_COUNT or len(set(cells)) > len(cells) / 8)


def select_images(files: Sequence[InputFile]) -> list[InputFile]:
    """Return the image files. One whose suffix says nothing is recognized by its signature."""
    return [file for file in files if has_image_suffix(file.name) or _is_unnamed_image(file)]


def _is_unnamed_image(file: InputFile) -> bool:
    name = file.name
    suffix = get_suffix(name)
    if suffix in FORMAT_BY_SUFFIX or suffix in SIDECAR_SUFFIXES or DATA_FILE_NAME.fullmatch(name):
        return False
    is_backup = has_image_suffix(name.rstrip("~")) or has_image_suffix(name.removesuffix(suffix))
    if is_backup or has_archive_suffix(name):
        return False
    try:
        header = read_header(file)
    except InputError:  # the inventory lists the file
        return False
    return header.startswith(IMAGE_SIGNATURES) and (header[:4] != b"RIFF" or b"WEBP" in header)


def scan_files(
    files: Sequence[InputFile], images: list[InputFile], index: ImageIndex, context: ReadContext
) -> FileScan:
    """Sort `files`, of which `images` are the image files. `index` finds those by name."""
    image_paths = {image.path for image in images}
    others = [file for file in files if file.path not in image_paths]
    scan = FileScan(list(files), images, sidecars=_find_sidecars(others, images))
    sidecars = set(scan.sidecars)
    data_files = [file for file in others if DATA_FILE_NAME.fullmatch(file.name)]
    has_rival = bool(images) or any(not WEIGHTS_NAME.fullmatch(file.name) for file in data_files)
    for file in others:
        if file in sidecars:
            continue
        if DOCUMENTATION_NAME.fullmatch(file.name) and not parse_name(file.name).suggests_labels:
            scan.harmless[file] = "documentation"
        elif PREDICTIONS_NAME.fullmatch(file.name):
            scan.harmless[file] = "predictions"
        elif has_rival and WEIGHTS_NAME.fullmatch(file.name) and not parse_name(file.name).split:
            scan.harmless[file] = "model weights"
        elif DATA_FILE_NAME.fullmatch(file.name):
            try:
                scan.add_data_file(file, index, context)
            except InputError as error:
                scan.failures[file] = error
    return scan


def _names_whole_split(file_name: str) -> bool:
    """Return whether a file is named as train.csv is, which train.png would only illustrate."""
    name = parse_name(file_name)
    return bool(name.split) and not name.numbers


def _find_sidecars(files: list[InputFile], images: list[InputFile]) -> list[InputFile]:
    """Return the files such as 12.txt, 12.gt.txt or 12.png.json that belong to an image 12.png."""
    candidates = [file for file in files if get_suffix(file.name) in SIDECAR_SUFFIXES]
    if not candidates:
        return []
    stems = {image.name.rpartition(".")[0] for image in images}
    sidecars = [
        file
        for file in candidates
        if not stems.isdisjoint(file.name.rsplit(".", count)[0] for count in (1, 2))
        and not _names_whole_split(file.name)
    ]
    return sidecars if len(sidecars) >= max(2, MIN_SIDECAR_FRACTION * len(images)) else []
