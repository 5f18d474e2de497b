"""Delimited text with one image in each row."""

import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from mnistlm.datasets.readers.columns import PixelTable, build_split, select_text_columns
from mnistlm.datasets.readers.text import (
    LOOKAHEAD_LINE_COUNT,
    NUMBER,
    Line,
    detect_delimiter,
    is_float,
    iterate_lines,
    split_cells,
)
from mnistlm.datasets.source import RawSplit, ReadContext, SampleTableEntry
from mnistlm.errors import InputError
from mnistlm.utils.file_io import InputFile
from mnistlm.utils.progress import ProgressLogger

CHUNK_CELL_COUNT = 1 << 20  # cells parsed at a time
MAX_CELL_LENGTH = 255
MAX_TITLE_WIDTH_FRACTION = 0.25  # a line with fewer cells than this part of a row is a title
MIN_NUMBERED_HEADER_WIDTH = 9
DECIMAL_COMMA = re.compile(r",(?=[0-9])")
PACKED_PIXELS = re.compile(r'"?(?:[0-9.]+ ){63,}[0-9.]+"?')  # a whole image in one cell


@dataclass(frozen=True)
class TextTable:
    """A table whose rows are still lines of text."""

    file: InputFile
    delimiter: str  # a space stands for any run of white space
    width: int
    header: list[str] | None
    rows: Iterator[Line]


def make_pixel_table_entry(
    file: InputFile, column_count: int, context: ReadContext
) -> SampleTableEntry:
    """Return the entry for a text table of about `column_count` columns."""

    def read() -> RawSplit:
        return parse_pixel_rows(_open_table(file), context)

    return SampleTableEntry("table", file, read, column_count=column_count)


def parse_pixel_rows(table: TextTable, context: ReadContext) -> RawSplit:
    """Return the images and labels in the table's rows."""
    text_indices = select_text_columns(table.header, table.width, context, table.file)
    cells_by_column: dict[int, list[str]] = {column: [] for column in text_indices}
    blocks = []
    line_numbers: list[int] = []
    progress = ProgressLogger("Reading rows")
    while lines := list(itertools.islice(table.rows, CHUNK_CELL_COUNT // table.width + 1)):
        block, chunk_cells = _parse_chunk(lines, table, text_indices)
        blocks.append(block)
        for column, cells in chunk_cells.items():
            cells_by_column[column] += cells
        line_numbers += [line.number for line in lines]
        progress.advance(len(lines))
    if not blocks:
        raise InputError(f"{table.file} has no rows of numbers.")
    text_columns = {column: np.array(cells) for column, cells in cells_by_column.items()}
    parsed = PixelTable(table.file, table.header, blocks, text_columns, line_numbers)
    return build_split(parsed, context)


def _parse_chunk(
    lines: list[Line], table: TextTable, text_indices: list[int]
) -> tuple[np.ndarray, dict[int, list[str]]]:
    """Return numbers [len(lines), width] with zeros at `text_indices`, and those columns' text."""
    texts = [_replace_decimal_commas(line.text, table.delimiter) for line in lines]
    delimiter = None if table.delimiter == " " else table.delimiter
    for dtype in (np.uint8, np.float32):  # uint8 parses faster, in a quarter of the memory
        cells: dict[int, list[str]] = {column: [] for column in text_indices}
        converters: dict = {column: partial(_collect_cell, cells[column]) for column in cells}
        try:
            block = np.loadtxt(texts, dtype, None, delimiter, converters, ndmin=2, quotechar='"')
        except ValueError:
            continue  # if float32 fails too, the cause is located below
        if block.shape == (len(texts), table.width) and np.isfinite(block).all():
            return block, cells
    raise _locate_parse_error(lines, table, text_indices)


def _replace_decimal_commas(text: str, delimiter: str) -> str:
    """Use decimal points. A comma that is a cell by itself is a label, and is kept."""
    return DECIMAL_COMMA.sub(".", text) if delimiter != "," and "," in text else text


def _collect_cell(cells: list[str], cell: str) -> int:
    if len(cell) > MAX_CELL_LENGTH:
        raise ValueError("the cell is too long")
    cells.append(cell.strip())
    return 0


def _locate_parse_error(lines: list[Line], table: TextTable, text_indices: list[int]) -> InputError:
    locator = PixelTable(table.file, table.header, [], {}, [line.number for line in lines])
    for row, line in enumerate(lines):
        text = _replace_decimal_commas(line.text, table.delimiter)
        cells = split_cells(text, table.delimiter, table.file)
        if len(cells) != table.width:
            location = locator.locate_cell(row, min(len(cells), table.width))
            return InputError(f"{location}: the row has {len(cells)} fields, not {table.width}.")
        for column, cell in enumerate(cells):
            if len(cell) > MAX_CELL_LENGTH or (column not in text_indices and not is_float(cell)):
                return locator.make_number_error(cell, row, column)
    return InputError(
        f"{table.file}, lines {lines[0].number} to {lines[-1].number}: quotes are misplaced."
    )


def _open_table(file: InputFile) -> TextTable:
    """Infer the layout from the first lines, skipping titles and empty columns at either side."""
    remaining_lines = iterate_lines(file)
    first_lines = list(itertools.islice(remaining_lines, LOOKAHEAD_LINE_COUNT))
    if not first_lines:
        raise InputError(f"{file} is empty.")
    delimiter = detect_delimiter(first_lines)
    if delimiter != " " and PACKED_PIXELS.search(first_lines[-1].text):
        unpack = partial(_unpack_pixels, example=first_lines[-1], delimiter=delimiter, file=file)
        first_lines = list(unpack(first_lines))
        remaining_lines = unpack(remaining_lines)
    padding = f" \t\n\x1a{delimiter}"
    rows = [split_cells(line.text.strip(padding), delimiter, file) for line in first_lines]
    header_index, body_indices = _find_header_and_body(rows, file)
    body_rows = [rows[index] for index in body_indices]
    body_texts = [first_lines[index].text for index in body_indices]
    width = statistics.mode(map(len, body_rows))
    header = None
    header_text = None
    if header_index is not None:
        header = _align_header(rows[header_index], body_rows, width)
        header_text = first_lines[header_index].text
        width = len(header)
    indent = min(len(text) - len(text.lstrip(delimiter)) for text in body_texts) * delimiter
    lines: Iterator[Line] = (
        Line(line.number, line.text.removeprefix(indent).rstrip(padding))
        for line in itertools.chain(first_lines[body_indices[0] :], remaining_lines)
        if line.text != header_text  # concatenated files repeat it
    )
    if delimiter != " " and any(len(cells) < width for cells in body_rows):
        lines = _restore_empty_cells(lines, body_texts[0], width, delimiter)
    return TextTable(file, delimiter, width, header, lines)


def _find_header_and_body(rows: list[list[str]], file: InputFile) -> tuple[int | None, list[int]]:
    """Return the index of the header among `rows`, if there is one, and those of the data rows."""
    widths = [sum(map(bool, cells)) for cells in rows]
    min_width = MAX_TITLE_WIDTH_FRACTION * max(widths)
    wide_indices = [index for index, width in enumerate(widths) if width > min_width]
    body_indices = [
        index for index in wide_indices if not _is_header(rows[index], index == wide_indices[0])
    ]
    if not body_indices:
        raise InputError(f"{file} has no rows of numbers.")
    header_index = wide_indices[0] if wide_indices[0] < body_indices[0] else None
    return header_index, body_indices


def _is_header(cells: list[str], is_first: bool) -> bool:
    """Return whether a row holds names, units below the names, or pandas' column numbers."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    if len(set(cells) - set(numbers)) > len(cells) / 2:
        return True
    if not is_first:
        return not numbers
    numberings = ([str(index + base) for index in range(len(numbers))] for base in (0, 1))
    return len(numbers) >= MIN_NUMBERED_HEADER_WIDTH and numbers in numberings


def _align_header(cells: list[str], body_rows: list[list[str]], width: int) -> list[str]:
    header = [cells[0].lstrip("# "), *cells[1:]]  # numpy.savetxt writes '# ' first
    if len(header) > width and not header[0]:
        header = header[1:]
    has_index = len({row[0] for row in body_rows}) == len(body_rows)
    if len(header) == width - 1 and has_index:
        header = ["", *header]
    return header


def _restore_empty_cells(
    lines: Iterator[Line], first_text: str, width: int, delimiter: str
) -> Iterator[Line]:
    """Append the trailing empty cells that were stripped although the header names them."""
    stripped_count = len(first_text.rstrip()) - len(first_text.rstrip(f" \t\n{delimiter}"))
    for number, text in lines:
        missing_count = width - 1 - text.count(delimiter)
        yield Line(number, text + delimiter * min(missing_count, stripped_count))


def _unpack_pixels(
    lines: Iterable[Line], example: Line, delimiter: str, file: InputFile
) -> Iterator[Line]:
    """Expand the cell that holds space-separated pixels in `example` to one column per pixel."""
    example_cells = split_cells(example.text, delimiter, file)
    column = max(range(len(example_cells)), key=lambda index: len(example_cells[index]))
    names = [f"pixel{index}" for index in range(len(example_cells[column].split()))]
    for number, text in lines:
        cells = split_cells(text, delimiter, file)
        if len(cells) > column:
            is_data = PACKED_PIXELS.match(cells[column])
            cells[column] = delimiter.join(cells[column].split() if is_data else names)
        yield Line(number, delimiter.join(cells))
