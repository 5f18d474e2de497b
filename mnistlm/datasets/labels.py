"""Converting stored labels of any type to class names and class indices."""

import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mnistlm.datasets.readers.text import decode_text
from mnistlm.datasets.source import ReadContext
from mnistlm.errors import InputError
from mnistlm.utils.formatting import natural_sort_key

DECIMAL = re.compile(
    r"[+-]?[0-9]{1,15}(\.[0-9]*(e[+-]?[0-9]{1,2})?|e[+-][0-9]{1,2})", re.IGNORECASE
)
INTEGER = re.compile(r"-?[0-9]+")
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")  # as os.fsdecode represents it
TAG_DELIMITER = re.compile(r"\s*[,;|]\s*|\s+")

MISSING_VALUES = {"", "NaN", "nan", "NAN", "N/A", "n/a", "#N/A", "<NA>", "NULL", "#VALUE!", "#REF!"}
MISSING_VALUES_AMONG_NUMBERS = {"na", "null", "none", "inf", "-inf", "missing", "unknown"}
MIN_NUMERIC_FRACTION = 0.75  # of the labels, for the classes to count as numbered
MIN_SYLLABLE_CLASS_COUNT = 3  # with this many two-letter classes, 'NA' is a kana
QMNIST_COLUMN_COUNT = 8  # the class, followed by facts about the writer


def format_label_text(label: object) -> str:
    """Return a label as stripped NFC text. Leading zeros and decimals are kept."""
    text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
    if UNDECODED_BYTE.search(text):  # a file name in a legacy encoding
        text = decode_text(os.fsencode(text))
    return unicodedata.normalize("NFC", text.strip())


def format_class_name(label: object) -> str:
    """Return the class name of a label: 7, 7.0 and '7.000e+00' all give '7'."""
    text = format_label_text(label)
    if DECIMAL.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    return text


def get_class_key(name: str) -> str:
    """Return a key that is equal for equivalent class names, such as '07' and '7'."""
    if name.isdecimal():
        return name.lstrip("0") or "0"
    return unicodedata.normalize("NFC", name)


def get_label_key(label: object) -> str:
    """Return the class key of a stored label."""
    return get_class_key(format_class_name(label))


def is_one_hot(matrix: np.ndarray) -> bool:
    """Return whether `matrix` is [N, class_count] with one 1 in each row and otherwise 0."""
    return is_indicator_matrix(matrix) and bool(((matrix == 1).sum(axis=1) == 1).all())


def is_indicator_matrix(matrix: np.ndarray) -> bool:
    """Return whether `matrix` has two or more columns and holds only 0 and 1."""
    if matrix.ndim != 2 or matrix.shape[1] < 2 or matrix.dtype.kind not in "buif":
        return False
    return bool(((matrix == 0) | (matrix == 1)).all())


def decode_one_hot(matrix: np.ndarray, locate_row: Callable[[int], str]) -> np.ndarray:
    """Return the column index of the 1 in each row of an indicator matrix [N, class_count]."""
    label_counts = (matrix == 1).sum(axis=1)
    if (label_counts > 1).any():
        row = int((label_counts > 1).argmax())
        raise InputError(
            f"{locate_row(row)} has {label_counts[row]} labels. Multi-label data is not "
            "supported: keep one label for each image."
        )
    if (label_counts == 0).any():
        row = int(label_counts.argmin())
        raise InputError(f"{locate_row(row)} has no 1 in its one-hot label.")
    return matrix.argmax(axis=1)


def flatten_labels(labels: np.ndarray, image_count: int, origin: str) -> np.ndarray:
    """Return [image_count] labels from a vector, a column, one-hot rows or QMNIST's records."""
    if labels.ndim == 2 and len(labels) != image_count and labels.shape[1] == image_count:
        labels = labels.T
    label_count = len(labels) if labels.ndim else 1
    if labels.ndim == 0 or label_count != image_count:
        raise InputError(
            f"{origin}: the counts differ, {image_count:,} images and {label_count:,} labels."
        )
    if is_indicator_matrix(labels):
        return decode_one_hot(labels, lambda row: f"{origin}: row {row + 1}")
    if labels.shape[1:] == (QMNIST_COLUMN_COUNT,) and labels.dtype.kind == "i":
        return labels[:, 0]
    if labels.size != image_count or labels.dtype.kind not in "buifSUO":
        raise InputError(
            f"{origin}: expected one label for each image, "
            f"found {labels.dtype.name} values of shape {labels.shape}."
        )
    labels = labels.reshape(image_count)
    if labels.dtype.kind == "f":
        is_fractional = ~np.isfinite(labels) | (labels != labels.round())
        if is_fractional.any():
            row = is_fractional.argmax()
            raise InputError(f"{origin}: label {row + 1} is {labels[row]}, which is not a class.")
    if labels.dtype.kind == "O":  # strings are kept, since a transcription keeps its zeros
        return np.array([x if isinstance(x, str) else format_class_name(x) for x in labels])
    return labels


def map_labels(labels: np.ndarray, rename: Callable[[str], str]) -> np.ndarray:
    """Return str [N]: `rename` of each label's class name. It is called once for each class."""
    distinct, inverse = np.unique(labels, return_inverse=True)
    return np.array([rename(format_class_name(label)) for label in distinct.tolist()])[inverse]


def apply_relabel(labels: np.ndarray, relabel: Mapping[str, str]) -> np.ndarray:
    """Return `labels` with the substitutions of --relabel."""
    if not relabel:
        return labels
    new_by_key = {get_label_key(old): new for old, new in relabel.items()}
    return map_labels(labels, lambda name: new_by_key.get(get_class_key(name), name))


def validate_labels_present(
    labels: np.ndarray, locate_row: Callable[[int], str], context: ReadContext
) -> None:
    """Raise InputError for a string that stands for a missing label, unless --relabel names it."""
    if labels.dtype.kind not in "SU":
        return
    distinct, first_rows, counts = np.unique(labels, return_index=True, return_counts=True)
    names = [format_class_name(label) for label in distinct.tolist()]
    missing_names = _find_missing_values(names, counts, context.labels_are_text)
    for name, row in zip(names, first_rows.tolist(), strict=True):
        if name not in missing_names or name in context.options.relabel:
            continue
        if not name:
            raise InputError(f"{locate_row(row)}: expected a label, found an empty cell.")
        raise InputError(
            f"{locate_row(row)}: expected a label, found '{name}'. If it is a class, give "
            f"--relabel '{name}={name}'."
        )


def _find_missing_values(names: list[str], counts: np.ndarray, labels_are_text: bool) -> set[str]:
    """Return the `names` that stand for no label. `counts` holds the frequency of each."""
    missing = set(MISSING_VALUES)
    if sum(len(name) == 1 and not name.isalnum() for name in names) == 1:
        missing.add("?")  # among other symbols it is a class
    if sum(len(name) == 2 for name in names) < MIN_SYLLABLE_CLASS_COUNT:
        missing.add("NA")
    is_integer = np.array([bool(INTEGER.fullmatch(name)) for name in names], bool)
    if labels_are_text or counts[is_integer].sum() <= MIN_NUMERIC_FRACTION * counts.sum():
        return missing
    for name, count in zip(names, counts, strict=True):
        is_stray_word = count == 1 and len(name) > 1 and not INTEGER.fullmatch(name)
        if is_stray_word or name.lower() in MISSING_VALUES_AMONG_NUMBERS:
            missing.add(name)
    return missing


def find_combined_tags(names: Sequence[str]) -> set[str]:
    """Return the tags that the distinct labels `names` combine, if they are multi-label data.

    That is so if most labels of several words consist of labels that also occur alone, or if a few
    words form many labels of varying length. Otherwise the result is empty.
    """
    tag_lists = [TAG_DELIMITER.split(name.strip("[]").replace("'", "")) for name in names]
    single_tags = {tags[0] for tags in tag_lists if len(tags) == 1}
    combinations = [set(tags) for tags in tag_lists if len(set(tags)) > 1 and all(tags)]
    all_tags = single_tags.union(*combinations)
    combined_count = sum(tags <= single_tags for tags in combinations)
    combines_single_tags = combined_count >= max(2, len(combinations) / 2)
    has_varying_length = len({len(tags) for tags in tag_lists}) > 2
    if combines_single_tags or (has_varying_length and len(combinations) > 2 * len(all_tags)):
        return all_tags
    return set()


def find_similar_classes(classes: Sequence[str]) -> list[tuple[str, str]]:
    """Return the pairs of names that look like spellings of one class. 'a' and 'A' do not."""
    first_by_key: dict[str, str] = {}
    pairs = []
    for name in classes:
        key = unicodedata.normalize("NFKC", name)
        if len(name) > 1:
            key = key.casefold().removesuffix(".")
        if first_by_key.setdefault(key, name) != name:
            pairs.append((first_by_key[key], name))
    return pairs


def extend_classes(classes: Sequence[str], labels: np.ndarray) -> tuple[str, ...]:
    """Return `classes`, followed in natural order by the other classes in `labels`."""
    known_keys = set(map(get_class_key, classes))
    names = map(format_class_name, np.unique(labels).tolist())
    name_by_key = {get_class_key(name): name for name in names}
    new_names = [name for key, name in name_by_key.items() if key not in known_keys]
    return (*classes, *sorted(new_names, key=natural_sort_key))


def encode_labels(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return int32 [N]: the index of each label in `classes`."""
    index_by_key = {get_class_key(name): index for index, name in enumerate(classes)}
    distinct = np.unique(labels)
    indices = [index_by_key[get_label_key(label)] for label in distinct.tolist()]
    return np.array(indices, np.int32)[np.searchsorted(distinct, labels)]
