"""MATLAB files of versions 5 to 7. Version 7.3 is HDF5."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mnistlm.datasets.names import LABELS, parse_name
from mnistlm.datasets.source import ArrayEntry, Entry, ReadContext
from mnistlm.errors import InputError
from mnistlm.utils.file_io import (
    InputFile,
    check_decompressed_size,
    read_decompressed,
    translate_parser_errors,
)

ELEMENT_BYTES = {"double": 8, "int64": 8, "uint64": 8, "single": 4, "int32": 4, "uint32": 4}
UNNAMED_OBJECT = "None"  # SciPy's name for an object of a MATLAB class, such as categorical

Path = tuple[str, ...]


def matches_format(file: InputFile, header: bytes) -> bool:
    """Return whether `file`, which starts with `header`, is a MAT-file of version 5 to 7."""
    return header.startswith(b"MATLAB 5")


def list_entries(file: InputFile, context: ReadContext) -> list[Entry]:
    """Return an entry for each array in the file, including the fields of structs."""
    from scipy.io.matlab import loadmat, varmats_from_mat, whosmat

    entries: list[Entry] = []
    object_classes: dict[str, str] = {}
    byte_count = 0
    with translate_parser_errors(file, "a MATLAB file"):
        # whosmat fails on an object, so each variable is examined as a file of its own.
        for name, stream in varmats_from_mat(io.BytesIO(read_decompressed(file))):
            if name == UNNAMED_OBJECT:
                object_name, _, class_name, _ = loadmat(stream)[name][0]
                object_classes[object_name.decode()] = class_name.decode()
            elif name:  # the objects' data is in a last variable that has no name
                _, shape, class_name = whosmat(stream)[0]
                byte_count += math.prod(shape) * ELEMENT_BYTES.get(class_name, 1)
                check_decompressed_size(byte_count, file)
                variable = loadmat(stream, simplify_cells=True)[name]
                entries += [
                    ArrayEntry("MATLAB", file, partial(np.asarray, array), array.shape, path)
                    for path, array in _iterate_arrays(variable, (name,))
                ]
    validate_no_label_objects(file, object_classes, entries)
    return entries


def validate_no_label_objects(
    file: InputFile, object_classes: Mapping[str, str], entries: Sequence[Entry]
) -> None:
    """Raise InputError if the labels may be in an object, which only MATLAB can read.

    `object_classes` has the MATLAB class of each object, by variable name.
    """
    has_vector = any(sum(side > 1 for side in entry.shape) == 1 for entry in entries)
    for name, class_name in object_classes.items():
        if parse_name(name).role == LABELS or not has_vector:
            raise InputError(
                f"{file}: {name} is a {class_name} object, which only MATLAB can read. Convert it "
                f"there with double({name}) or cellstr({name}), and save the file again."
            )


def _iterate_arrays(value: Any, path: Path) -> Iterator[tuple[Path, np.ndarray]]:
    """Yield the arrays in a variable. A cell array of equal-sized elements is stacked."""
    if isinstance(value, dict):
        for key, field in value.items():
            yield from _iterate_arrays(field, (*path, key))
    elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
        yield path, value
    elif isinstance(value, np.ndarray) and len({np.shape(cell) for cell in value.flat}) == 1:
        yield path, np.array(value.ravel().tolist())
    elif isinstance(value, str) and parse_name(path[-1]).role == LABELS:
        yield path, np.array(list(value))  # a row vector with one character for each image
