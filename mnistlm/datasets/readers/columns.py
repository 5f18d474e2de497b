"""Assigning the columns of a pixel table to pixels, label and index."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import Struct

from mnistlm.datasets.diagnostics import UnusedColumns
from mnistlm.datasets.labels import (
    decode_one_hot,
    format_class_name,
    is_indicator_matrix,
    is_one_hot,
    validate_labels_present,
)
from mnistlm.datasets.readers.label_columns import (
    INDEX_COLUMN_NAME,
    LABEL_COLUMN_ADVICE,
    LABEL_COLUMN_NAMES,
    SPLIT_COLUMN_NAMES,
    make_ambiguous_label_error,
    name_one_hot_classes,
    resolve_label_column,
)
from mnistlm.datasets.readers.text import NUMBER, is_float
from mnistlm.datasets.source import RawSplit, ReadContext
from mnistlm.errors import InputError
from mnistlm.imaging.arrays import infer_image_shape, to_image_batch
from mnistlm.imaging.config import Size
from mnistlm.utils.file_io import InputFile
from mnistlm.utils.formatting import natural_sort_key

MAX_EXTRA_COLUMN_COUNT = 2  # unnamed columns that are not pixels: an index and a label
MAX_ONE_HOT_COLUMN_COUNT = 1000
MIN_INDEX_ROW_COUNT = 100  # with fewer rows, a column of distinct values could be the label
MIN_PIXEL_NAME_FRACTION = 0.25  # of the header; under a third, so that r0, g0 and b0 all qualify
LABEL_DISSIMILARITY_RATIO = 4  # a label differs from the next column this much more than a pixel
MAX_QUOTED_CELL_LENGTH = 40


class PixelTable(Struct, frozen=True):
    """A table with one image in each row.

    Attributes:
        header: The column names, or None if there is no header.
        blocks: Consecutive rows as numbers [rows, width], with zeros in the text columns.
        text_columns: str [row_count] for each column that may not be a pixel, by index.
        line_numbers: The line of each row, from 1.
    """

    file: InputFile
    header: list[str] | None
    blocks: list[np.ndarray]
    text_columns: dict[int, np.ndarray]
    line_numbers: Sequence[int]

    @classmethod
    def from_columns(
        cls,
        file: InputFile,
        header: list[str] | None,
        columns: Sequence[np.ndarray],
        context: ReadContext,
    ) -> "PixelTable":
        """Build a table from one array [row_count] for each column."""
        text_indices = select_text_columns(header, len(columns), context, file)
        text_columns = {index: columns[index].astype(str) for index in text_indices}
        zeros = np.zeros(len(columns[0]), np.uint8)
        numbers = [zeros if index in text_columns else cells for index, cells in enumerate(columns)]
        block = np.stack(numbers, axis=1)
        return cls(file, header, [block], text_columns, range(1, len(block) + 1))

    def get_name(self, column: int) -> str:
        """Return a column's name, or "" if it has none."""
        return self.header[column] if self.header and column < len(self.header) else ""

    def locate_cell(self, row: int, column: int) -> str:
        """Describe a cell for messages, by line, column number and column name."""
        location = f"{self.file}, line {self.line_numbers[row]}, column {column + 1}"
        return f"{location} ({self.get_name(column)})" if self.get_name(column) else location

    def make_number_error(self, cell: str, row: int, column: int) -> InputError:
        """Return the error for a cell that is not a number."""
        value = f"'{cell[:MAX_QUOTED_CELL_LENGTH]}'" if cell else "an empty cell"
        return InputError(f"{self.locate_cell(row, column)}: expected a number, found {value}.")

    def are_numeric(self, columns: Sequence[int]) -> bool:
        """Return whether every cell of `columns` is a number."""
        texts = (self.text_columns[column] for column in columns if column in self.text_columns)
        return all(is_float(cell) for cells in texts for cell in np.unique(cells))

    def to_numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Return the values of `columns` as [row_count, len(columns)]."""
        parsed = {
            position: self._parse_text_column(column)
            for position, column in enumerate(columns)
            if column in self.text_columns
        }
        dtype = np.result_type(*self.blocks, *parsed.values())
        values = np.empty((len(self.line_numbers), len(columns)), dtype)
        is_contiguous = len(columns) > 0 and (np.diff(columns) == 1).all()  # a slice copies faster
        selection = slice(columns[0], columns[-1] + 1) if is_contiguous else list(columns)
        start = 0
        for block in self.blocks:
            values[start : start + len(block)] = block[:, selection]
            start += len(block)
        for position, numbers in parsed.items():
            values[:, position] = numbers
        return values

    def _parse_text_column(self, column: int) -> np.ndarray:
        cells = self.text_columns[column]
        distinct, first_rows, inverse = np.unique(cells, return_index=True, return_inverse=True)
        is_invalid = np.array([not is_float(cell) for cell in distinct])
        if is_invalid.any():
            row = int(first_rows[is_invalid].min())
            raise self.make_number_error(str(cells[row]), row, column)
        values = distinct.astype(np.float32)
        fits_uint8 = np.isin(values, range(256)).all()
        return values.astype(np.uint8 if fits_uint8 else np.float32)[inverse]


def _mask_digits(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name.lower())


def _find_non_pixel_columns(header: list[str] | None) -> list[int]:
    """Return the columns whose names do not follow the pixels' pattern, such as pixel0 or 1x1."""
    patterns = [_mask_digits(name) for name in header or []]
    min_count = max(1, MIN_PIXEL_NAME_FRACTION * len(patterns))
    pixel_patterns = {pattern for pattern, count in Counter(patterns).items() if count > min_count}
    if not pixel_patterns:  # as with A, B, C
        return [index for index, pattern in enumerate(patterns) if pattern in LABEL_COLUMN_NAMES]
    return [index for index, pattern in enumerate(patterns) if pattern not in pixel_patterns]


def select_text_columns(
    header: list[str] | None, width: int, context: ReadContext, file: InputFile
) -> list[int]:
    """Return the columns to keep as text until it is known whether they are pixels."""
    columns = {0, 1, 2, width - 2, width - 1, *_find_non_pixel_columns(header)}
    if context.options.label_column is not None:
        columns.add(resolve_label_column(context.options.label_column, header, width, file) or 0)
    return sorted(column for column in columns if 0 <= column < width)


def build_split(table: PixelTable, context: ReadContext) -> RawSplit:
    """Return the table's images, and its labels if it has any."""
    pixel_columns, label_columns, sizes = _assign_columns(table, context)
    images, diagnostics = to_image_batch(
        table.to_numbers(pixel_columns), sizes, table.file.path, len(table.line_numbers)
    )
    split = RawSplit(table.file.path, images, diagnostics=tuple(diagnostics))
    unused_names = tuple(
        table.get_name(column)
        for column in _find_non_pixel_columns(table.header)
        if column not in label_columns
        and not INDEX_COLUMN_NAME.fullmatch(table.get_name(column).lower())
    )
    if unused_names:
        split = split.with_diagnostics(UnusedColumns(unused_names))
    return _add_labels(split, table, label_columns, context) if label_columns else split


def _add_labels(
    split: RawSplit, table: PixelTable, columns: list[int], context: ReadContext
) -> RawSplit:
    if len(columns) == 1:
        labels = table.text_columns[columns[0]]
        validate_labels_present(labels, lambda row: table.locate_cell(row, columns[0]), context)
        title = table.get_name(columns[0]) or str(columns[0] + 1)
        return replace(split, labels=labels, label_column=title, label_source=f"column {title}")
    classes = name_one_hot_classes([table.get_name(column) for column in columns])
    class_indices = decode_one_hot(
        table.to_numbers(columns), lambda row: f"{table.file}, line {table.line_numbers[row]}"
    )
    title = f"{columns[0] + 1}-{columns[-1] + 1}"
    return replace(
        split,
        labels=classes[class_indices],
        label_column=title,
        label_source=f"the one-hot columns {title}",
        declared_classes=tuple(classes.tolist()),
    )


def _assign_columns(
    table: PixelTable, context: ReadContext
) -> tuple[list[int], list[int], list[Size]]:
    """Return the pixel columns in raster order, the label columns, and the likely image sizes."""
    width = table.blocks[0].shape[1]
    named_columns = _find_non_pixel_columns(table.header)
    option = context.options.label_column
    if option is None:
        label_columns = _find_labels_by_name(table, named_columns)
    else:
        column = resolve_label_column(option, table.header, width, table.file)
        label_columns = [] if column is None else [column]
    assigned = {*named_columns, *label_columns}
    columns = [column for column in range(width) if column not in assigned]
    sizes = [*_get_declared_sizes(table, columns), *context.expected_sizes]
    needs_label = option is None and not label_columns
    columns = _drop_index_column(table, columns, sizes, needs_label)
    if needs_label:
        label_columns = _find_labels_by_values(table, columns, sizes)
        columns = [column for column in columns if column not in label_columns]
    if infer_image_shape(len(columns), sizes) is None:
        raise InputError(
            f"{table.file} has {width} columns, which leaves {len(columns)} for pixels. "
            "Expected a square number of them (784 for 28×28), and at most an index and a label."
        )
    patterns = {_mask_digits(table.get_name(column)) for column in columns}
    if len(patterns) == 1 and patterns.pop().endswith("0"):  # pixel10 may precede pixel2
        columns.sort(key=lambda column: natural_sort_key(table.get_name(column).lower()))
    return columns, label_columns, sizes


def _count_extra_columns(column_count: int, sizes: list[Size]) -> int | None:
    """Return the fewest columns to remove for the rest to be an image, or None if too many."""
    for extra_count in range(MAX_EXTRA_COLUMN_COUNT + 1):
        if infer_image_shape(max(column_count - extra_count, 0), sizes):
            return extra_count
    return None


def _drop_index_column(
    table: PixelTable, columns: list[int], sizes: list[Size], needs_label: bool
) -> list[int]:
    """Return `columns` without the first, if it is not a pixel and its values are distinct."""
    extra_count = _count_extra_columns(len(columns), sizes)
    cells = table.text_columns.get(columns[0]) if columns else None
    if extra_count == 0 or cells is None or len(np.unique(cells)) < len(cells):
        return columns
    if extra_count is None:  # one-hot labels, whose first column is distinct in two rows
        min_row_count = 3
    elif extra_count == 1 and needs_label:
        min_row_count = MIN_INDEX_ROW_COUNT
    else:
        min_row_count = 1
    return columns[1:] if len(cells) >= min_row_count else columns


def _find_labels_by_name(table: PixelTable, named_columns: list[int]) -> list[int]:
    names = {column: table.get_name(column).lower() for column in named_columns}
    candidates = [column for column, name in names.items() if name in LABEL_COLUMN_NAMES]
    if not candidates:
        candidates = [
            column
            for column, name in names.items()
            if not INDEX_COLUMN_NAME.fullmatch(name)
            and name not in SPLIT_COLUMN_NAMES
            and (table.text_columns[column] != "").any()
        ]
    if len(candidates) <= 1:
        return candidates
    if table.are_numeric(candidates) and is_indicator_matrix(table.to_numbers(candidates)):
        return candidates
    raise make_ambiguous_label_error(table.file, [names[column] for column in candidates])


def _get_declared_sizes(table: PixelTable, pixel_columns: list[int]) -> list[Size]:
    """Return the size that a last column name such as '28x28' declares, if any."""
    last_name = table.get_name(pixel_columns[-1]) if pixel_columns else ""
    match = re.fullmatch(r"([0-9]{1,4})x([0-9]{1,4})", last_name)
    return [(int(match[1]), int(match[2]))] if match else []


def _find_labels_by_values(table: PixelTable, columns: list[int], sizes: list[Size]) -> list[int]:
    """Return the label columns at either end of `columns`, or [] if all are pixels."""
    extra_count = _count_extra_columns(len(columns), sizes)
    if extra_count == 0:
        return []
    if extra_count == 1:
        return [_select_label_end(table, columns)]
    for count in range(2, min(MAX_ONE_HOT_COLUMN_COUNT, len(columns) // 2)):
        if not infer_image_shape(len(columns) - count, sizes):
            continue
        for end_columns in (columns[-count:], columns[:count]):
            if table.are_numeric(end_columns) and is_one_hot(table.to_numbers(end_columns)):
                return end_columns
    return []


def _select_label_end(table: PixelTable, columns: list[int]) -> int:
    """Return the first or the last column. A corner pixel is a number, and like its neighbor."""
    error = InputError(
        f"{table.file}: the label could be the first column or the last. {LABEL_COLUMN_ADVICE}"
    )
    neighbors = {columns[0]: columns[1], columns[-1]: columns[-2]}
    cells = table.text_columns
    if not cells.keys() >= {*neighbors, *neighbors.values()}:
        raise error
    values = {end: list(map(format_class_name, np.unique(cells[end]))) for end in neighbors}
    textual = [end for end in neighbors if not any(map(NUMBER.fullmatch, values[end]))]
    integral = [end for end in neighbors if not any(re.search(r"\.\d", x) for x in values[end])]
    dissimilarity = {end: np.mean(cells[end] != cells[other]) for end, other in neighbors.items()}
    threshold = LABEL_DISSIMILARITY_RATIO * min(dissimilarity.values())
    tests = [textual, integral, [end for end in integral if dissimilarity[end] > threshold]]
    if threshold > 1:  # in photos a corner differs from its neighbor too, but has more values
        max_value_count = max(map(len, values.values())) / LABEL_DISSIMILARITY_RATIO
        tests.append([end for end in integral if len(values[end]) < max_value_count])
    for candidates in tests:
        if len(candidates) == 1:
            return candidates[0]
    raise error
