"""Parquet: a column of encoded images (as on Hugging Face) or of arrays, or a column per pixel."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mnistlm.datasets.labels import format_class_name, map_labels, validate_labels_present
from mnistlm.datasets.names import IMAGES, parse_name
from mnistlm.datasets.readers.columns import PixelTable, build_split
from mnistlm.datasets.readers.label_columns import (
    StringTable,
    find_label_candidates,
    read_label_column,
)
from mnistlm.datasets.source import Entry, RawSplit, ReadContext, SampleTableEntry
from mnistlm.errors import InputError, require_extra
from mnistlm.imaging import ImageFile
from mnistlm.imaging.arrays import to_image_batch
from mnistlm.utils.file_io import (
    InputFile,
    check_decompressed_size,
    open_decompressed,
    translate_parser_errors,
)
from mnistlm.utils.formatting import format_list

NO_LABEL = "-1"  # Hugging Face's ClassLabel value for an unlabeled row
IMAGE_COLUMN_WORDS = {"pixels", "pixel", "values"}  # besides the names of the IMAGES role
DETECTION_COLUMN_NAMES = {"objects", "bbox", "bboxes", "boxes", "annotations"}

Features = dict[str, Any]  # Hugging Face's feature description, by column name


def matches_format(file: InputFile, header: bytes) -> bool:
    """Return whether `header` starts with the parquet signature."""
    return header.startswith(b"PAR1")


def list_entries(file: InputFile, context: ReadContext) -> list[Entry]:
    """Return the file's one table."""
    return [SampleTableEntry("parquet", file, partial(_read_table, file, context))]


def _read_table(file: InputFile, context: ReadContext) -> RawSplit:
    with require_extra("formats"):
        from pyarrow import parquet, types
    with open_decompressed(file) as stream, translate_parser_errors(file, "parquet"):
        parquet_file = parquet.ParquetFile(stream)
        metadata = parquet_file.metadata
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_decompressed_size(sum(group.total_byte_size for group in row_groups), file)
        check_decompressed_size(metadata.num_rows * metadata.num_columns, file)
        table = parquet_file.read()
        if not len(table):
            raise InputError(f"{file} has no rows.")
        description = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
        features = description.get("info", {}).get("features", {})
        type_tests = (types.is_nested, types.is_binary, types.is_large_binary)
        compound_names = [
            field.name for field in table.schema if any(test(field.type) for test in type_tests)
        ]
        if not compound_names:
            return _read_pixel_columns(table, features, file, context)
        image_column = _select_image_column(table, compound_names, features, file)
        split = _read_images(table[image_column].to_pylist(), file, context)
        split = _add_labels(split, table.drop_columns(compound_names), features, file, context)
        if split.labels is None and context.options.label_column is None:
            _reject_compound_labels(compound_names, file)
        return split


def _to_strings(column: Any) -> np.ndarray:
    return np.array(["" if value is None else str(value) for value in column.to_pylist()])


def _read_pixel_columns(
    table: Any, features: Features, file: InputFile, context: ReadContext
) -> RawSplit:
    columns = [
        _to_strings(column) if column.null_count else column.to_numpy() for column in table.columns
    ]
    split = build_split(
        PixelTable.from_columns(file, table.column_names, columns, context), context
    )
    return _decode_class_labels(split, features)


def _select_image_column(
    table: Any, compound_names: list[str], features: Features, file: InputFile
) -> str:
    """Prefer the column that the schema marks, then encoded bytes, then an image-like name."""

    def is_marked(name: str) -> bool:
        return isinstance(features.get(name), dict) and features[name].get("_type") == "Image"

    def holds_bytes(name: str) -> bool:
        cell = table[name][0].as_py()
        return isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)

    def has_image_name(name: str) -> bool:
        parsed = parse_name(name)
        return set(parsed.words) <= IMAGE_COLUMN_WORDS and parsed.role in (IMAGES, "")

    candidates = compound_names
    for test in (is_marked, holds_bytes, has_image_name, lambda name: name == "image"):
        candidates = list(filter(test, candidates)) or candidates
    if len(candidates) > 1:
        raise InputError(
            f"{file}: the images could be in any of the columns {format_list(candidates)}. Name "
            "one of them 'image', or remove the others."
        )
    return candidates[0]


def _read_images(cells: list[Any], file: InputFile, context: ReadContext) -> RawSplit:
    if isinstance(cells[0], list):
        images, diagnostics = to_image_batch(cells, context.expected_sizes, file.path, len(cells))
        return RawSplit(file.path, images, diagnostics=tuple(diagnostics))
    contents = [cell.get("bytes") if isinstance(cell, dict) else cell for cell in cells]
    if not any(contents):
        raise InputError(f"{file} holds no images, only their paths. Name the images' directory.")
    image_files = [
        ImageFile(InputFile(f"{file}:{row}", file.parts, content or b""))
        for row, content in enumerate(contents, start=1)
    ]
    return RawSplit(file.path, image_files)


def _get_class_names(features: Features, column: str | None) -> list[str]:
    feature = features.get(column or "")
    return feature.get("names", []) if isinstance(feature, dict) else []


def _add_labels(
    split: RawSplit, scalars: Any, features: Features, file: InputFile, context: ReadContext
) -> RawSplit:
    """Add the labels from `scalars`, the table's columns of numbers and strings."""
    names = scalars.column_names
    columns = [_to_strings(column) for column in scalars.columns]
    table = StringTable(file, names, columns, lambda row: f"{file}, row {row + 1}")
    marked = {index for index, name in enumerate(names) if _get_class_names(features, name)}
    excluded = set(range(len(names))) - marked if marked else set()
    candidates = find_label_candidates(table, excluded, context)
    if not candidates:
        return split
    if len(candidates) > 1:
        one_hot = read_label_column(table, candidates, context)
        labels, title = one_hot.labels, one_hot.title
        split = replace(split, declared_classes=one_hot.declared_classes)
    else:
        labels, title = columns[candidates[0]], names[candidates[0]]
    if title not in {names[index] for index in marked}:
        validate_labels_present(labels, table.locate_row, context)
    split = replace(split, labels=labels, label_column=title, label_source=f"column {title}")
    return _decode_class_labels(split, features)


def _decode_class_labels(split: RawSplit, features: Features) -> RawSplit:
    """Mark the unlabeled rows, and replace ClassLabel indices by their names."""
    if split.labels is None:
        return split
    classes = tuple(map(format_class_name, _get_class_names(features, split.label_column)))
    labels = map_labels(split.labels, str)
    if not classes and set(np.unique(labels).tolist()) == {NO_LABEL, "1"}:
        return split  # a binary task with the labels -1 and +1
    split = replace(split, unlabeled_mask=np.isin(labels, (NO_LABEL, "")))
    if not classes:
        return split
    name_by_label = {str(index): name for index, name in enumerate(classes)} | {
        NO_LABEL: "",
        "": "",
    }

    def get_name(label: str) -> str:
        if label not in name_by_label:
            raise InputError(
                f"{split.origin} has the label {label}, but names only {len(classes)} classes."
            )
        return name_by_label[label]

    return replace(split, labels=map_labels(labels, get_name), declared_classes=classes)


def _reject_compound_labels(compound_names: list[str], file: InputFile) -> None:
    for name in compound_names:
        if name.lower() in DETECTION_COLUMN_NAMES:
            raise InputError(
                f"{file}: column '{name}' holds object-detection annotations, which are not "
                "supported. Add a column with one label for each image."
            )
        if parse_name(name).suggests_labels:
            raise InputError(
                f"{file}: column '{name}' holds a list for each image. Multi-label data is not "
                "supported: add a column with one label for each image."
            )
