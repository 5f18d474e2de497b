"""CSV output that is safe from formula injection in spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable

_FORMULA_PREFIX = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER_OR_SINGLE_SIGN = re.compile(r"[+-]?\d+(\.\d+)?|[=+\-@]")  # "+" may be a class name


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Encode `rows` as UTF-8 CSV. The caller must apply `escape_formula` to users' text."""
    buffer = io.BytesIO()
    with io.TextIOWrapper(buffer, "utf-8", errors="backslashreplace", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows(rows)
        stream.flush()
        return buffer.getvalue()


def escape_formula(value: str) -> str:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    if _FORMULA_PREFIX.match(value) and not _NUMBER_OR_SINGLE_SIGN.fullmatch(value):
        return f"'{value}"
    return value
