"""Labels in the names of image files, as in 7_0012.png or cat.31.jpg."""

import re
from collections.abc import Collection, Sequence

from mnistlm.datasets.labels import get_class_key
from mnistlm.utils.file_io import InputFile

FIELD = re.compile(r"[0-9]+|[^\W\d_]+")
WORDS_THEN_COUNTER = re.compile(r"(\D+?)[-_. ]*\(?([0-9]+)\)?")  # as in great_dane_12
LABEL_PREFIXES = {"label", "class", "digit", "lbl", "y", "char", "letter"}
MAX_LABEL_DIGITS = 4  # a longer number is a date or a serial number
MIN_MEAN_CLASS_SIZE = 2
MIN_COUNTER_RATIO = 2  # of a counter's distinct values to those of the label before it
MIN_KNOWN_FRACTION = 0.75  # of a test split's labels, that are training classes

Column = tuple[str, ...]  # one field of every name


def match_label_pattern(files: Sequence[InputFile], pattern: str) -> list[str | None]:
    """Return the first group of `pattern` in each file's name or else its path, or None."""
    regex = re.compile(pattern)
    group = min(regex.groups, 1)
    matches = (regex.search(file.name) or regex.search("/".join(file.parts)) for file in files)
    return [(match[group] or None) if match else None for match in matches]


def infer_labels(files: Sequence[InputFile]) -> Column | None:
    """Return the field of the names that repeats as labels do, or None unless there is just one."""
    fields = _split_names(files)
    columns = {
        position: column
        for position, column in _get_columns(fields).items()
        if _repeats_like_labels(column)
    }
    prefixed = [position for position in columns if _follows_label_prefix(fields, position)]
    candidates = list(dict.fromkeys(columns[position] for position in prefixed or columns))
    words = [column for column in candidates if not all(map(str.isdecimal, column))]
    candidates = words or candidates
    if len(candidates) == 2:
        label_count, counter_count = (len(set(column)) for column in candidates)
        if MIN_COUNTER_RATIO * label_count <= counter_count:
            return candidates[0]
    return candidates[0] if len(candidates) == 1 else None


def find_known_labels(files: Sequence[InputFile], classes: Collection[str]) -> Column | None:
    """Return the one field of the names that holds `classes`. A bare counter is not a label."""
    fields = _split_names(files)
    if all(len(name_fields) <= 1 for name_fields in fields):
        return None
    class_keys = set(map(get_class_key, classes))
    candidates = {
        column
        for column in _get_columns(fields).values()
        if sum(get_class_key(x) in class_keys for x in column) >= MIN_KNOWN_FRACTION * len(column)
    }
    if len(candidates) != 1:
        return None
    column = candidates.pop()
    is_counter = all(map(str.isdecimal, column)) and len(set(column)) == len(column)
    if is_counter and len(set(map(len, fields))) == 1:
        varying_count = sum(len(set(values)) > 1 for values in zip(*fields, strict=True))
        return column if varying_count > 1 else None
    return column


def _split_names(files: Sequence[InputFile]) -> list[list[str]]:
    """Return each name's fields. Before a final counter, a label may have several words."""
    stems = [file.name.rpartition(".")[0] for file in files]
    fields = [FIELD.findall(stem) for stem in stems]
    if len(set(map(len, fields))) > 1:
        matches = list(filter(None, map(WORDS_THEN_COUNTER.fullmatch, stems)))
        if len(matches) == len(stems):
            return [list(match.groups()) for match in matches]
    return fields


def _get_columns(fields: list[list[str]]) -> dict[int, Column]:
    """Return the fields that all names have, by position. Negative ones count from the end."""
    width = min(map(len, fields))
    positions = list(range(width))
    if any(len(name_fields) > width for name_fields in fields):
        positions += range(-width, 0)
    return {index: tuple(name_fields[index] for name_fields in fields) for index in positions}


def _repeats_like_labels(column: Column) -> bool:
    values = set(column)
    if any(value.isdecimal() and len(value) > MAX_LABEL_DIGITS for value in values):
        return False
    return 2 <= len(values) <= len(column) / MIN_MEAN_CLASS_SIZE


def _follows_label_prefix(fields: list[list[str]], position: int) -> bool:
    return all(
        position % len(name_fields) and name_fields[position - 1].lower() in LABEL_PREFIXES
        for name_fields in fields
    )
