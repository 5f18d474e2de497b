"""Manifests: tables that name image files, usually with a label for each."""

import os
import re
import statistics
from dataclasses import replace

import numpy as np
from msgspec import Struct

from mnistlm.datasets.image_directories import are_in_class_directories
from mnistlm.datasets.labels import get_label_key, is_indicator_matrix
from mnistlm.datasets.names import LABELS, parse_name
from mnistlm.datasets.readers.image_index import DIGIT_RUN, ImageIndex
from mnistlm.datasets.readers.label_columns import (
    INDEX_COLUMN_NAME,
    LABEL_COLUMN_NAMES,
    SPLIT_COLUMN_NAMES,
    StringTable,
    find_label_candidates,
    read_label_column,
)
from mnistlm.datasets.readers.records import Row, read_rows
from mnistlm.datasets.readers.text import NUMBER
from mnistlm.datasets.source import RawSplit, ReadContext
from mnistlm.errors import InputError
from mnistlm.imaging import ImageFile
from mnistlm.imaging.image_file import has_image_suffix
from mnistlm.utils.file_io import InputFile, read_decompressed

# The names of a box's columns, and whether the last two are its width and height.
BOX_COLUMN_NAMES: dict[tuple[str, ...], bool] = {
    ("left", "top", "width", "height"): True,
    ("x", "y", "width", "height"): True,
    ("x", "y", "w", "h"): True,
    ("left", "top", "right", "bottom"): False,
    ("xmin", "ymin", "xmax", "ymax"): False,
    ("x1", "y1", "x2", "y2"): False,
}
BOX_COLUMN_COUNT = 4
MIN_KNOWN_FRACTION = 0.75  # of a column's values that are class directories, if it is the label
MAX_COORDINATE_LENGTH = 24  # characters
PATH_COLUMN_NAME = re.compile(r".*(id|name|file|path|ima?g|pic|photo|number|sample).*")

Box = tuple[int, int, int, int]  # left, top, right, bottom, in pixels


class Manifest(Struct, frozen=True):
    """A table in which one column names images."""

    file: InputFile
    path_column: int
    has_existing_images: bool  # some of the images that it names were found


class ManifestContent(Struct, frozen=True):
    """The samples that a manifest lists."""

    file: InputFile
    samples: RawSplit
    row_splits: list[str] | None  # from a column such as 'split', if there is one
    header: list[str] | None
    metadata_columns: tuple[str, ...] = ()  # passed over in favor of the class directories


def detect_manifest(file: InputFile, first_rows: list[Row], index: ImageIndex) -> Manifest | None:
    """Return the manifest that starts with `first_rows`, or None if no column names images."""
    if not first_rows:
        return None
    width = statistics.mode(len(row.cells) for row in reversed(first_rows))
    rows = [row.cells for row in first_rows if len(row.cells) == width]
    columns = [[cells[column] for cells in rows] for column in range(width)]
    with_suffix = [column for column in range(width) if any(map(has_image_suffix, columns[column]))]
    may_be_label_vector = width == 1 and parse_name(file.name).role == LABELS
    for column in with_suffix or ([] if may_be_label_vector else range(width)):
        matched = [cell for cell in columns[column] if index.find(cell, file)]
        if with_suffix and matched:
            return Manifest(file, column, has_existing_images=True)
        if _is_id_column(columns[column], matched) and not _is_class_list(file, columns, index):
            return Manifest(file, column, has_existing_images=True)
    for column in with_suffix:
        if 2 * sum(map(has_image_suffix, columns[column])) >= len(rows):
            return Manifest(file, column, has_existing_images=False)
    return None


def _is_class_list(file: InputFile, columns: list[list[str]], index: ImageIndex) -> bool:
    """Return whether a table has one row for each class, whose numbers match images by chance."""
    if parse_name(file.name).suggests_class_list:
        return True
    return any(
        len(set(cells)) == len(cells)
        and not cells[-1].isdecimal()
        and _names_directories(cells, index)
        for cells in columns
    )


def _is_id_column(cells: list[str], matched: list[str]) -> bool:
    """Return whether `cells` name images without a suffix. Those in `matched` were found."""
    if 2 * len(matched) <= len(cells):
        return False
    if not all(map(str.isdecimal, matched)):
        return len(set(matched)) > 1
    # Numbers could also be labels, or the epochs in a training log.
    title = cells[0].lower()
    is_id_title = title.isdecimal() or any(
        pattern.fullmatch(title) for pattern in (INDEX_COLUMN_NAME, PATH_COLUMN_NAME)
    )
    return is_id_title and len(set(matched)) == len(matched)


def read_manifest(
    manifest: Manifest,
    index: ImageIndex,
    context: ReadContext,
    training: ManifestContent | None = None,
    may_be_metadata: bool = False,
) -> ManifestContent:
    """Read every row. Raise InputError for one whose image or label is missing or ambiguous.

    If the columns are among those of the `training` split's manifest, its label column applies.
    Rows whose image --images excludes are dropped. With `may_be_metadata`, a table that only
    describes the images of class directories gives no labels.
    """
    file = manifest.file
    header, rows = _split_header(manifest, read_rows(file), index)
    width = len(header) if header else statistics.mode(len(row.cells) for row in reversed(rows))
    table = StringTable.from_rows(file, header, rows, width)
    names = [table.get_lowercase_name(column) for column in range(width)]
    box_names = next((box for box in BOX_COLUMN_NAMES if set(box) <= set(names)), ())
    box_columns = [names.index(name) for name in box_names]
    split_columns = [column for column, name in enumerate(names) if name in SPLIT_COLUMN_NAMES]
    images = []
    for row_index, cell in enumerate(table.columns[manifest.path_column].tolist()):
        image = _find_image(cell, rows[row_index], file, index)
        box = _parse_box(table, row_index, box_columns, BOX_COLUMN_NAMES.get(box_names, False))
        images.append(ImageFile(image, None, box))
    row_splits = _parse_splits(table, split_columns[0]) if split_columns else None
    samples = RawSplit(file.path, images)
    excluded = {manifest.path_column, *box_columns, *split_columns}
    if header and training and training.header and set(header) <= set(training.header):
        label_column = training.samples.label_column
        if label_column in training.header:
            excluded |= {column for column, name in enumerate(header) if name != label_column}
    candidates = find_label_candidates(table, excluded, context)
    if context.options.label_column is None:
        candidates = _narrow_candidates(table, candidates, images, index, context)
    metadata_columns: tuple[str, ...] = ()
    if may_be_metadata and _is_metadata(table, candidates, images):
        metadata_columns = tuple(map(table.get_title, candidates))
    elif candidates:
        column = read_label_column(table, candidates, context)
        _validate_one_label_each(images, column.labels, table)
        if candidates == [width - 1] and not context.labels_are_text:
            _validate_last_label(column.labels, table)
        samples = replace(
            samples,
            labels=column.labels,
            label_source=f"column {column.title} of {file.name}",
            label_column=column.title,
            declared_classes=column.declared_classes,
        )
    selected_rows = np.flatnonzero([index.is_selected(image.file) for image in images])
    row_splits = row_splits and [row_splits[row] for row in selected_rows]
    return ManifestContent(file, samples.take(selected_rows), row_splits, header, metadata_columns)


def _split_header(
    manifest: Manifest, rows: list[Row], index: ImageIndex
) -> tuple[list[str] | None, list[Row]]:
    """Return the header, if there is one, and the data rows. Titles above them are dropped."""

    def get_path(row: Row) -> str:
        return row.cells[manifest.path_column] if manifest.path_column < len(row.cells) else ""

    def mask_digits(path: str) -> str:
        return DIGIT_RUN.sub("0", os.path.splitext(path)[0])

    first_found = next(
        row_index
        for row_index, path in enumerate(map(get_path, rows))
        if has_image_suffix(path) or index.find(path, manifest.file)
    )
    # An earlier row whose name has the same form is data too, although its image is missing.
    name_pattern = mask_digits(get_path(rows[first_found]))
    start = next(
        row_index
        for row_index, row in enumerate(rows)
        if mask_digits(get_path(row)) == name_pattern
    )
    body = rows[start:]
    width = statistics.mode(len(row.cells) for row in reversed(body))
    headers = [row.cells for row in rows[:start] if len(row.cells) == width]
    if not headers:
        return None, body
    header = headers[-1]
    return header, [row for row in body if row.cells != header]  # concatenated files repeat it


def _find_image(cell: str, row: Row, manifest: InputFile, index: ImageIndex) -> InputFile:
    matches = index.find(cell, manifest, row.cells)
    if len(matches) == 1:
        return matches[0]
    location = f"{manifest}, line {row.line_number} lists '{cell}'"
    if matches:
        raise InputError(
            f"{location}, which could be {matches[0]} or {matches[1]}. Give --images DIR, the "
            "directory that the list refers to."
        )
    raise InputError(
        f"{location}, but cannot find it. Restore the image or remove the row. If the images are "
        "elsewhere, give --images DIR."
    )


def _parse_box(table: StringTable, row: int, columns: list[int], has_extent: bool) -> Box | None:
    if not columns:
        return None
    cells = [str(table.columns[column][row]) for column in columns]
    for cell in cells:
        if not NUMBER.fullmatch(cell) or len(cell) > MAX_COORDINATE_LENGTH or "e" in cell.lower():
            raise InputError(
                f"{table.locate_row(row)}: expected four numbers for the image's box, found "
                f"{', '.join(cells)}."
            )
    left, top, third, fourth = (round(float(cell.replace(",", "."))) for cell in cells)
    return (left, top, left + third, top + fourth) if has_extent else (left, top, third, fourth)


def _parse_splits(table: StringTable, column: int) -> list[str] | None:
    """Return each row's split, or None if no cell of `column` names one."""
    cells = table.columns[column].tolist()
    splits = [parse_name(cell).split for cell in cells]
    if not any(splits):
        return None
    if not all(splits):
        row = splits.index("")
        raise InputError(
            f"{table.locate_row(row)}: expected train, validation or test in column "
            f"'{table.get_title(column)}', found '{cells[row]}'. Correct or remove the row, or "
            "rename the column to have it ignored."
        )
    return splits


def _narrow_candidates(
    table: StringTable,
    candidates: list[int],
    images: list[ImageFile],
    index: ImageIndex,
    context: ReadContext,
) -> list[int]:
    """Return the label columns that remain once the images' directories are considered."""
    if len(candidates) == 1:
        is_label = table.get_lowercase_name(candidates[0]) in LABEL_COLUMN_NAMES
        is_unique = len(np.unique(table.columns[candidates[0]])) == len(images)
        directory_count = len({os.path.dirname(image.file.path) for image in images})
        is_serial_number = is_unique and 1 < directory_count <= len(images) / 2
        if is_serial_number and not is_label and not context.labels_are_text:
            return []
        return candidates
    plausible = [column for column in candidates if _could_be_named_as_label(table, column)]
    numbers = table.to_numbers(candidates) if candidates else np.empty((0, 0))
    if np.isin(numbers, (0, 1)).all():
        return candidates  # one-hot
    if table.header is None and len(candidates) == BOX_COLUMN_COUNT and np.isfinite(numbers).all():
        return []
    own_directories = [os.path.dirname(image.file.path).split(os.sep) for image in images]
    for column in plausible:
        pairs = zip(table.columns[column].tolist(), own_directories, strict=True)
        if all(cell in directories for cell, directories in pairs):
            return [column]
    naming_directories = [
        column for column in plausible if _names_directories(table.columns[column].tolist(), index)
    ]
    return naming_directories if len(naming_directories) == 1 else candidates


def _could_be_named_as_label(table: StringTable, column: int) -> bool:
    return (
        table.header is None
        or parse_name(table.header[column]).suggests_labels
        or table.get_lowercase_name(column) in LABEL_COLUMN_NAMES
    )


def _is_metadata(table: StringTable, candidates: list[int], images: list[ImageFile]) -> bool:
    """Return whether the images are in class directories, and no name marks a label column.

    A single column is as likely to be the label as the directories are, so raise InputError if
    it contradicts them.
    """
    paths = [image.file.path for image in images]
    if (
        not candidates
        or parse_name(table.file.name).suggests_labels
        or any(_could_be_named_as_label(table, column) for column in candidates)
        or not are_in_class_directories(paths)
    ):
        return False
    if len(candidates) > 1:
        return not is_indicator_matrix(table.to_numbers(candidates))
    directories = list(map(os.path.dirname, paths))
    pairs = set(zip(directories, table.columns[candidates[0]].tolist(), strict=True))
    if len(pairs) > len(set(directories)):
        title = table.get_title(candidates[0])
        raise InputError(
            f"{table.file}: the labels could be column '{title}' or the images' directories, "
            f"which disagree. Give --label-column '{title}', or --label-column none for the "
            "directories."
        )
    return False


def _names_directories(cells: list[str], index: ImageIndex) -> bool:
    """Return whether `cells` have several values, and most of those name image directories."""
    keys = set(map(get_label_key, set(cells)))
    return len(keys) > 1 and len(keys & index.directory_keys) >= MIN_KNOWN_FRACTION * len(keys)


def _validate_last_label(labels: np.ndarray, table: StringTable) -> None:
    """Raise InputError if the file ends in the middle of a label, which would be a new class."""
    *earlier, last = labels.tolist()
    if last in earlier or not any(label.startswith(last) for label in earlier):
        return
    if read_decompressed(table.file).endswith(last.encode()):
        raise InputError(
            f"{table.locate_row(len(earlier))} looks cut off in its label, '{last}'. Fetch the "
            "file again. If the label is whole, end the file with a line break."
        )


def _validate_one_label_each(
    images: list[ImageFile], labels: np.ndarray, table: StringTable
) -> None:
    label_by_image: dict[tuple[str, Box | None], str] = {}
    for row, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        if label_by_image.setdefault((image.file.path, image.box), label) != label:
            raise InputError(
                f"{table.locate_row(row)} gives {image} a second, different label. Multi-label "
                "data is not supported: keep one label for each image."
            )
