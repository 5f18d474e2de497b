"""EMNIST's conventions: transposed images, and numeric labels that stand for characters."""

import re
import string
from dataclasses import replace

from mnistlm.datasets.labels import map_labels
from mnistlm.datasets.readers.text import read_sibling_lines
from mnistlm.datasets.source import Entry, RawSplit
from mnistlm.errors import InputError
from mnistlm.utils.file_io import InputFile

MERGED_MAPPING = dict(enumerate(string.digits + string.ascii_uppercase + "abdefghnqrt"))
# By subset, for copies that come without their mapping file.
DEFAULT_MAPPINGS = {
    "letters": dict(enumerate(string.ascii_uppercase, start=1)),
    "balanced": MERGED_MAPPING,
    "bymerge": MERGED_MAPPING,
    "byclass": dict(enumerate(string.digits + string.ascii_uppercase + string.ascii_lowercase)),
}
PUBLISHED_FORMATS = ("IDX", "table", "MATLAB")  # a conversion to any other may be upright


def apply_emnist_conventions(split: RawSplit, entry: Entry) -> RawSplit:
    """Mark `split` as transposed and name its classes, if `entry` is in an EMNIST file."""
    match = re.match(r"emnist[-_]?([a-z]*)", entry.file.name.lower())
    if not match or entry.format not in PUBLISHED_FORMATS:
        return split
    subset = match[1]
    split = replace(split, is_transposed=True)
    mapping = _read_mapping(entry.file, f"emnist-{subset}-mapping.txt")
    mapping = mapping or DEFAULT_MAPPINGS.get(subset, {})
    if not mapping or split.labels is None:
        return split
    character_by_label = {str(label): character for label, character in mapping.items()}

    def get_character(label: str) -> str:
        if label not in character_by_label:
            raise InputError(f"{split.origin}: EMNIST has no character for label {label}.")
        return character_by_label[label]

    return replace(split, labels=map_labels(split.labels, get_character))


def _read_mapping(file: InputFile, name: str) -> dict[int, str]:
    """Read the sibling `name`, in which each line starts with a label and a character code."""
    rows = [line.split() for line in read_sibling_lines(file, name)]
    try:
        return {int(label): chr(int(code)) for label, code, *_ in rows}
    except (ValueError, OverflowError) as error:
        raise InputError(f"{name}: expected a label and a character code on each line.") from error
