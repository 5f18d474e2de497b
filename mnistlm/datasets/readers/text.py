"""Text files: decoding them, and splitting their lines into cells."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mnistlm.errors import InputError
from mnistlm.utils.file_io import InputFile, check_decompressed_size, open_decompressed

MAX_LINE_LENGTH = 1 << 20  # characters
ENCODING_SAMPLE_BYTES = 4 << 20
LOOKAHEAD_LINE_COUNT = 24  # lines from which a table's layout is inferred
ENCODINGS = ["utf-8", "windows-1252", "latin-1"]  # in order of preference, after a byte-order mark
DELIMITERS = ";\t|,"  # commas come last, since they may be decimal separators
NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?", re.IGNORECASE)
QUOTED_CELL = re.compile(r'"[^"]*"')
MAX_FLOAT32 = 1e38


class Line(NamedTuple):
    """A line of a text file."""

    number: int  # from 1
    text: str


def _decode(content: bytes) -> Any:
    from bs4 import UnicodeDammit

    return UnicodeDammit(content, user_encodings=ENCODINGS)


def decode_text(content: bytes) -> str:
    """Decode UTF-8, UTF-16 with a byte-order mark, or Windows-1252."""
    return _decode(content).unicode_markup


def iterate_lines(file: InputFile) -> Iterator[Line]:
    """Yield the lines of `file` that hold more than delimiters and white space."""
    with open_decompressed(file) as stream:
        # The sample ends after a line, with a whole UTF-16 code unit.
        sample = stream.read(ENCODING_SAMPLE_BYTES) + stream.readline(MAX_LINE_LENGTH)
        sample += bytes(len(sample) % 2)
        encoding = _decode(sample).original_encoding
        stream.seek(0)
        try:
            with io.TextIOWrapper(stream, encoding) as text_stream:
                yield from _iterate_decoded_lines(text_stream, file)
        except UnicodeDecodeError as error:
            raise _make_encoding_error(file) from error


def _iterate_decoded_lines(stream: io.TextIOWrapper, file: InputFile) -> Iterator[Line]:
    character_count = 0
    for number in itertools.count(1):
        text = stream.readline(MAX_LINE_LENGTH)
        if not text:
            return
        character_count += len(text)
        check_decompressed_size(character_count, file)
        if "\0" in text:
            raise _make_encoding_error(file)
        if len(text) == MAX_LINE_LENGTH:
            raise InputError(f"{file}, line {number} is over {MAX_LINE_LENGTH:,} characters.")
        text = text.removeprefix("\ufeff")
        if text.strip(' \t\n,;|"\x1a'):
            yield Line(number, text)


def _make_encoding_error(file: InputFile) -> InputError:
    return InputError(
        f"{file} is in no format that mnistlm reads, and is not text in UTF-8, UTF-16 or "
        "Windows-1252. If it is a table, save it as CSV UTF-8."
    )


def read_sibling_lines(file: InputFile, name: str) -> list[str]:
    """Return the stripped lines of the file `name` beside `file`, or [] if there is none."""
    sibling = file.find_sibling(name)
    return [line.text.strip() for line in iterate_lines(sibling)] if sibling else []


def split_cells(text: str, delimiter: str, file: InputFile) -> list[str]:
    """Return a line's cells, without quotes or padding. A space stands for any white space."""
    if delimiter == " ":
        text = text.replace("\t", " ").strip()
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise InputError(f"{file} is not a table: {error}.") from error
    return [cell.strip() for cell in cells]


def detect_delimiter(lines: Sequence[Line]) -> str:
    """Return the first of DELIMITERS that the longest lines all contain, or else a space."""
    texts = sorted((QUOTED_CELL.sub("", line.text).strip() for line in lines), key=len)
    longest_texts = texts[len(texts) // 2 :][-3:]
    for delimiter in DELIMITERS:
        if all(delimiter in text for text in longest_texts):
            return delimiter
    return " "


def is_float(cell: str) -> bool:
    """Return whether `cell` is a number with a decimal point that float32 can hold."""
    return "," not in cell and bool(NUMBER.fullmatch(cell)) and abs(float(cell)) < MAX_FLOAT32
