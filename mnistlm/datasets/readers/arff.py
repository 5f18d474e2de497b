"""ARFF, the format of Weka and OpenML: attribute declarations followed by a table."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from mnistlm.datasets.labels import format_class_name
from mnistlm.datasets.readers.pixel_table import TextTable, parse_pixel_rows
from mnistlm.datasets.readers.text import Line, iterate_lines
from mnistlm.datasets.source import Entry, RawSplit, ReadContext, SampleTableEntry
from mnistlm.errors import InputError
from mnistlm.utils.file_io import InputFile

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(?:\{{(.*)\}})?", re.IGNORECASE)
NOMINAL_VALUE = re.compile(rf"{_QUOTED}|[^\s,][^,]*")
QUOTED_VALUE_OR_COMMENT = re.compile(rf"\s*(?:({_QUOTED})\s*|%.*)")


def matches_format(file: InputFile, header: bytes) -> bool:
    """Return whether `file`, which starts with `header`, is ARFF."""
    return ".arff" in file.name.lower() or bool(re.search(rb"(?im)^@relation\s", header))


def list_entries(file: InputFile, context: ReadContext) -> list[Entry]:
    """Return the file's one table."""
    return [SampleTableEntry("ARFF", file, partial(_read_table, file, context))]


def _read_table(file: InputFile, context: ReadContext) -> RawSplit:
    """Parse the rows as CSV, which is about forty times as fast as scipy.io.arff."""
    lines = _iterate_statements(file)
    declarations = itertools.takewhile(
        lambda line: not line.text.lower().startswith("@data"), lines
    )
    attributes = list(filter(None, (ATTRIBUTE.match(line.text) for line in declarations)))
    first_row = next(lines, None)
    if not attributes or first_row is None:
        raise InputError(f"{file} has no @attribute lines, or no rows after @data.")
    if first_row.text.startswith("{"):
        raise InputError(f"{file} is sparse ARFF. Convert it with Weka's SparseToNonSparse filter.")
    names = [_unquote(attribute[1]) for attribute in attributes]
    rows = map(_convert_to_csv, itertools.chain([first_row], lines))
    split = parse_pixel_rows(TextTable(file, ",", len(names), names, rows), context)
    if split.label_column not in names:
        return split
    nominal_values = NOMINAL_VALUE.findall(attributes[names.index(split.label_column)][2] or "")
    classes = tuple(format_class_name(_unquote(value)) for value in nominal_values)
    return replace(split, declared_classes=classes or None)


def _iterate_statements(file: InputFile) -> Iterator[Line]:
    for number, text in iterate_lines(file):
        if not text.lstrip().startswith("%"):
            yield Line(number, text.strip())


def _unquote(value: str) -> str:
    if value[0] not in "'\"":
        return value
    return re.sub(r"\\(.)", r"\1", value[1:-1])


def _convert_to_csv(line: Line) -> Line:
    """Replace ARFF's quoting by CSV's, and remove a trailing comment."""

    def convert(match: re.Match[str]) -> str:
        return '"' + _unquote(match[1]).replace('"', '""') + '"' if match[1] else ""

    if not any(character in line.text for character in "'\"%"):
        return line
    return Line(line.number, QUOTED_VALUE_OR_COMMENT.sub(convert, line.text))
