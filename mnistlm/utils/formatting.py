"""Formatting of lists, counts and shapes for messages, and ordering of names."""

import itertools
import re
from collections.abc import Sequence

MAX_LISTED_ITEMS = 12
_DIGIT_RUN = re.compile(r"([0-9]{1,18})")


def format_list(names: Sequence[object], max_count: int = MAX_LISTED_ITEMS) -> str:
    """Join the first `max_count` names with commas and count the rest: 'a, b and 3 more'."""
    text = ", ".join(map(str, names[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text


def format_shape(shape: Sequence[int]) -> str:
    """Format a shape as in '28×28'."""
    return "×".join(map(str, shape))


def format_count(count: int, noun: str) -> str:
    """Format a count with its pluralized noun: '1 image', '1,000 images', '2 classes'."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key that compares digit runs as numbers, so 'digit2' precedes 'digit10'."""
    parts: list = _DIGIT_RUN.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts


def common_prefix_length(sequences: Sequence[Sequence[object]]) -> int:
    """Return the number of leading items that are equal in all `sequences`."""
    columns = zip(*sequences, strict=False)
    equal_columns = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
    return sum(1 for _ in equal_columns)
