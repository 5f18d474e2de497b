"""Finding and reading the label column of a table."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec import Struct

from mnistlm.datasets.labels import (
    decode_one_hot,
    is_indicator_matrix,
    validate_labels_present,
)
from mnistlm.datasets.names import parse_name
from mnistlm.datasets.readers.records import Row, read_rows
from mnistlm.datasets.readers.text import NUMBER, is_float
from mnistlm.datasets.source import TEST, LabelTableEntry, ReadContext
from mnistlm.errors import InputError, format_suggestion
from mnistlm.utils.file_io import InputFile
from mnistlm.utils.formatting import common_prefix_length

LABEL_COLUMN_NAMES = {
    *("label", "labels", "class", "classes", "target", "y", "digit", "category", "text"),
    *("character", "letter", "classid", "class_id", "class_name"),
}
SPLIT_COLUMN_NAMES = {"split", "set", "subset", "usage", "data set", "partition"}
INDEX_COLUMN_NAME = re.compile(
    r"|unnamed.*|__index.*|index|idx|row|no|#|(.*[ _]|image|row)?id|(file|image)(.?name)?"
)
LABEL_COLUMN_ADVICE = "Give --label-column: a name, a number from 1, 'first', 'last' or 'none'."
MAX_LISTED_COLUMNS = 6


class StringTable(Struct, frozen=True):
    """A table of strings.

    Attributes:
        header: The column names, or None if there is no header.
        columns: For each column, str [row_count].
        locate_row: Describes a row index for messages, as in "labels.csv, line 4".
    """

    file: InputFile
    header: list[str] | None
    columns: list[np.ndarray]
    locate_row: Callable[[int], str]

    @classmethod
    def from_rows(
        cls, file: InputFile, header: list[str] | None, rows: Sequence[Row], width: int
    ) -> "StringTable":
        """Pad short rows to `width` cells. Raise InputError for a longer row."""
        for row in rows:
            if any(row.cells[width:]):
                raise InputError(
                    f"{file}, line {row.line_number} has {len(row.cells)} fields, not {width}. "
                    "Put a value that contains the delimiter in double quotes."
                )
        columns = [
            np.array([row.cells[index] if index < len(row.cells) else "" for row in rows])
            for index in range(width)
        ]
        return cls(file, header, columns, lambda row: f"{file}, line {rows[row].line_number}")

    def get_title(self, column: int) -> str:
        """Return a column's name, or else its number from 1."""
        return (self.header and self.header[column]) or str(column + 1)

    def get_lowercase_name(self, column: int) -> str:
        """Return a column's name in lowercase, or "" if it has none."""
        return self.header[column].lower() if self.header else ""

    def to_numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Return float [row_count, len(columns)], with NaN for cells that are not numbers."""
        numbers = []
        for column in columns:
            distinct, inverse = np.unique(self.columns[column], return_inverse=True)
            values = [float(cell) if is_float(cell) else np.nan for cell in distinct.tolist()]
            numbers.append(np.array(values)[inverse])
        return np.stack(numbers, axis=1)


@dataclass(frozen=True)
class LabelColumn:
    """The labels that one column, or several one-hot columns, hold."""

    labels: np.ndarray  # str [row_count]
    title: str
    declared_classes: tuple[str, ...] | None = None


def resolve_label_column(
    option: str, header: list[str] | None, width: int, file: InputFile
) -> int | None:
    """Return the index of the column that --label-column names, or None for 'none'."""
    names = [name.lower() for name in header or []]
    requested = option.strip().lower()
    if requested.isdecimal() and 1 <= int(requested) <= width:
        return int(requested) - 1
    index_by_name = {"first": 0, "last": width - 1, "none": None}
    index_by_name |= {name: index for index, name in enumerate(names)}
    if requested not in index_by_name:
        if header and parse_name(file.name).split == TEST:
            return None  # a competition's test file lacks the training file's label column
        choices = ["first", "last", "none", *dict.fromkeys(names[:3] + names[-2:])]
        suggestion = format_suggestion(requested, choices)
        raise InputError(f"{file} has no column '{option}'. {suggestion}")
    return index_by_name[requested]


def find_label_candidates(
    table: StringTable, excluded: Collection[int], context: ReadContext
) -> list[int]:
    """Return the columns that may hold the labels, among those that are not `excluded`."""
    option = context.options.label_column
    if option is not None:
        column = resolve_label_column(option, table.header, len(table.columns), table.file)
        return [] if column is None else [column]
    candidates = [
        index
        for index, cells in enumerate(table.columns)
        if index not in excluded and (cells != "").any()
    ]
    if len(candidates) <= 1:
        return candidates
    candidates = [index for index in candidates if not _is_index_column(table, index)]
    if len(candidates) > 1 and is_indicator_matrix(table.to_numbers(candidates)):
        return candidates  # one-hot, even if a class is called 'text' or 'y'
    named = [index for index in candidates if table.get_lowercase_name(index) in LABEL_COLUMN_NAMES]
    return named or candidates


def _is_index_column(table: StringTable, column: int) -> bool:
    cells = table.columns[column]
    is_unique = len(np.unique(cells)) == len(cells)
    return is_unique and bool(INDEX_COLUMN_NAME.fullmatch(table.get_lowercase_name(column)))


def read_label_column(
    table: StringTable, candidates: list[int], context: ReadContext
) -> LabelColumn:
    """Read one label column, or several one-hot ones. Raise InputError for other `candidates`."""
    titles = [table.get_title(column) for column in candidates]
    if len(candidates) == 1:
        labels = table.columns[candidates[0]]
        validate_labels_present(labels, table.locate_row, context)
        return LabelColumn(labels, titles[0])
    matrix = table.to_numbers(candidates)
    if not is_indicator_matrix(matrix):
        raise make_ambiguous_label_error(table.file, titles)
    classes = name_one_hot_classes(titles if table.header else [""] * len(titles))
    labels = classes[decode_one_hot(matrix, table.locate_row)]
    return LabelColumn(labels, ", ".join(titles), tuple(classes.tolist()))


def make_ambiguous_label_error(file: InputFile, titles: Sequence[str]) -> InputError:
    """Return the error for a table in which any of the columns `titles` could be the label."""
    choices = " or ".join(f"'{title}'" for title in titles[:MAX_LISTED_COLUMNS])
    return InputError(f"{file}: the label could be column {choices}. {LABEL_COLUMN_ADVICE}")


def name_one_hot_classes(column_names: list[str]) -> np.ndarray:
    """Return str [class_count]: the column names without their common prefix, or 0, 1, 2…"""
    common_prefix = column_names[0][: common_prefix_length(column_names)]
    prefix_length = len(re.sub(r"[^\W_]*$|\d*$", "", common_prefix))  # whole words only
    names = [re.sub(r"^\D*(?=\d+$)", "", name[prefix_length:]) for name in column_names]
    continues_numbering = all(map(str.isdecimal, names)) and int(names[0]) > 1  # V784, V785, …
    if not all(names) or continues_numbering:
        names = [str(index) for index in range(len(names))]
    return np.array(names)


def make_label_table_entry(file: InputFile, context: ReadContext) -> LabelTableEntry:
    """Return the entry for a table that has one row for each image of an array."""
    return LabelTableEntry("table", file, partial(_read_label_table, file, context))


def _read_label_table(file: InputFile, context: ReadContext, image_count: int) -> np.ndarray:
    rows = read_rows(file)
    if not rows:
        raise InputError(f"{file} has no rows.")
    first_cells = rows[0].cells
    if len(rows) == 1 and image_count > 1:  # all labels on one line
        return np.array(first_cells)
    is_column_numbers = first_cells == [str(index) for index in range(len(first_cells))]
    is_numeric = all(map(NUMBER.fullmatch, first_cells))
    # A name that recurs below is a label, whatever the row count suggests.
    recurs = not is_numeric and any(row.cells == first_cells for row in rows[1:])
    could_be_header = is_column_numbers or not (is_numeric or recurs)
    has_label_name = first_cells[-1].lower() in LABEL_COLUMN_NAMES
    has_header = could_be_header and (has_label_name or len(rows) == image_count + 1)
    header = rows.pop(0).cells if has_header else None
    table = StringTable.from_rows(file, header, rows, len(first_cells))
    candidates = find_label_candidates(table, (), context)
    if not candidates:
        raise InputError(f"{file} has no column of labels. {LABEL_COLUMN_ADVICE}")
    return read_label_column(table, candidates, context).labels
