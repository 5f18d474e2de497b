"""Small tables as rows of strings, from delimited text, .xlsx or JSON Lines."""

import csv
import itertools
import json
import warnings
import zipfile
from collections.abc import Iterator
from typing import NamedTuple

from mnistlm.datasets.names import get_suffix
from mnistlm.datasets.readers.text import (
    DELIMITERS,
    LOOKAHEAD_LINE_COUNT,
    QUOTED_CELL,
    Line,
    iterate_lines,
    split_cells,
)
from mnistlm.errors import InputError, require_extra
from mnistlm.utils.file_io import (
    InputFile,
    check_decompressed_size,
    open_decompressed,
    translate_parser_errors,
)

STRUCTURED_SUFFIXES = (".xlsx", ".jsonl")  # read only as labels, never as pixels
QUOTING_DELIMITERS = ",;"  # with these, a quoted cell may span lines


class Row(NamedTuple):
    """A row of a table."""

    line_number: int  # from 1
    cells: list[str]


def read_rows(file: InputFile, max_count: int | None = None) -> list[Row]:
    """Return the non-empty rows of a table, or its first `max_count` ones."""
    readers = {".xlsx": _iterate_spreadsheet, ".jsonl": _iterate_json_lines}
    iterate_rows = readers.get(get_suffix(file.name), _iterate_delimited_text)
    return list(itertools.islice(iterate_rows(file), max_count))


def _iterate_delimited_text(file: InputFile) -> Iterator[Row]:
    remaining_lines = iterate_lines(file)
    first_lines = list(itertools.islice(remaining_lines, LOOKAHEAD_LINE_COUNT))
    delimiter = _select_delimiter(first_lines)
    lines = itertools.chain(first_lines, remaining_lines)
    for line in lines:
        text = line.text.lstrip(" ")
        if delimiter in QUOTING_DELIMITERS and '"' in text:
            continuation = (next_line.text for next_line in lines)
            texts = itertools.chain([text], continuation)
            with translate_parser_errors(file, f"a table, from line {line.number}"):
                cells = next(csv.reader(texts, delimiter=delimiter, skipinitialspace=True))
            yield Row(line.number, [cell.strip() for cell in cells])
        else:
            yield Row(line.number, split_cells(text.rstrip("\n "), delimiter, file))


def _select_delimiter(lines: list[Line]) -> str:
    """Return the delimiter that most lines contain, since a label may contain another."""
    texts = [QUOTED_CELL.sub("", line.text) for line in lines]
    line_counts = {delimiter: sum(delimiter in text for text in texts) for delimiter in DELIMITERS}
    delimiter = max(line_counts, key=line_counts.__getitem__)
    return delimiter if 2 * line_counts[delimiter] > len(lines) else " "


def _format_cell(value: object) -> str:
    return "" if value is None else str(value).strip()


def _iterate_spreadsheet(file: InputFile) -> Iterator[Row]:
    """Yield the rows of the first worksheet, padded to one width. Formulas give their values."""
    with require_extra("formats"):
        from openpyxl import load_workbook
    with open_decompressed(file) as stream, translate_parser_errors(file, "a spreadsheet"):
        members = zipfile.ZipFile(stream).infolist()
        check_decompressed_size(sum(member.file_size for member in members), file)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
            sheet = load_workbook(stream, read_only=True, data_only=True).worksheets[0]
            sheet.reset_dimensions()  # some writers declare a wrong extent
            rows = [
                Row(number, list(map(_format_cell, values)))
                for number, values in enumerate(sheet.iter_rows(values_only=True), start=1)
                if any(value is not None for value in values)
            ]
    width = max((len(row.cells) for row in rows), default=0)
    for row in rows:
        yield Row(row.line_number, row.cells + [""] * (width - len(row.cells)))


def _iterate_json_lines(file: InputFile) -> Iterator[Row]:
    """Yield the first object's keys as a header, and then each object's values for those keys."""
    keys: list[str] = []
    for line in iterate_lines(file):
        with translate_parser_errors(file, f"JSON, on line {line.number}"):
            record = json.loads(line.text)
        if not isinstance(record, dict):
            raise InputError(f"{file}, line {line.number}: expected a JSON object.")
        if not keys:
            keys = [key for key, value in record.items() if not isinstance(value, dict)]
            yield Row(line.number, keys)
        yield Row(line.number, [_format_cell(record.get(key)) for key in keys])
