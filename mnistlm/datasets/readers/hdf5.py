"""HDF5 files, which include MATLAB's version 7.3."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from mnistlm.datasets.labels import map_labels
from mnistlm.datasets.names import get_suffix
from mnistlm.datasets.readers.matlab import validate_no_label_objects
from mnistlm.datasets.source import ArrayEntry, Entry, ReadContext
from mnistlm.errors import InputError, require_extra
from mnistlm.utils.file_io import (
    InputFile,
    check_decompressed_size,
    open_decompressed,
    translate_parser_errors,
)

SIGNATURE = b"\x89HDF\r\n\x1a\n"
MIN_USER_BLOCK_BYTES = 512  # the signature is at 0 or after a user block of 512, 1024, 2048…
SUFFIXES = (".h5", ".hdf5", ".hdf")


def matches_format(file: InputFile, header: bytes) -> bool:
    """Return whether `file` is HDF5. A user block longer than `header` needs the usual suffix."""
    has_signature = any(header.startswith(SIGNATURE, start) for start in (0, MIN_USER_BLOCK_BYTES))
    return has_signature or get_suffix(file.name) in SUFFIXES


@contextmanager
def _open_root(file: InputFile) -> Iterator[Any]:
    with require_extra("formats"):
        import h5py
    with (
        open_decompressed(file) as stream,
        translate_parser_errors(file, "HDF5"),
        h5py.File(stream) as root,
    ):
        yield root


def list_entries(file: InputFile, context: ReadContext) -> list[Entry]:
    """Return an entry for each dataset in the file."""
    entries: list[Entry] = []
    object_classes: dict[str, str] = {}

    def visit(name: str, item: Any) -> None:
        if name.startswith("#") or not getattr(item, "shape", None):  # '#refs#' is MATLAB's
            return
        if "MATLAB_object_decode" in item.attrs:
            object_classes[name] = _get_matlab_class(item)
            return
        is_matlab = bool(_get_matlab_class(item))
        entries.append(
            ArrayEntry(
                "HDF5",
                file,
                partial(_read_array, file, name),
                _get_matlab_shape(item) if is_matlab else item.shape,
                tuple(name.split("/")),
                declared_classes=tuple(_get_enum_names(item).values()) or None,
            )
        )

    with _open_root(file) as root:
        root.visititems(visit)  # follows no link to another file
    validate_no_label_objects(file, object_classes, entries)
    return entries


def _get_matlab_class(dataset: Any) -> str:
    return np.bytes_(dataset.attrs.get("MATLAB_class", b"")).decode()


def _get_matlab_shape(dataset: Any) -> tuple[int, ...]:
    """MATLAB stores its axes in reverse. Each row of a character matrix is one string."""
    shape = dataset.shape[::-1]
    if _get_matlab_class(dataset) != "char":
        return shape
    return shape[:1] if shape[0] > 1 else shape[1:]


def _get_enum_names(dataset: Any) -> dict[int, str]:
    """Return the name of each value of an enum, in ascending order. Other types give {}."""
    import h5py

    value_by_name = h5py.check_enum_dtype(dataset.dtype) or {}
    return dict(sorted((int(value), name) for name, value in value_by_name.items()))


def _read_array(file: InputFile, name: str) -> np.ndarray:
    with _open_root(file) as root:
        dataset = root[name]
        values = _read_dataset(dataset, file)
        matlab_class = _get_matlab_class(dataset)
        if matlab_class == "char":
            characters = values if len(values) > 1 else values.T
            return np.array([_decode_characters(row) for row in characters])
        if matlab_class == "cell":
            return _read_cells(root, values, file)
        enum_names = _get_enum_names(dataset)
        if enum_names:
            names = map_labels(values.ravel(), lambda value: enum_names[int(value)])
            return names.reshape(values.shape)
        return values


def _read_dataset(dataset: Any, file: InputFile) -> np.ndarray:
    if dataset.external or dataset.is_virtual:
        raise InputError(
            f"{file} ({dataset.name}) keeps its values in other files, which are not read."
        )
    check_decompressed_size(dataset.nbytes, file)
    return dataset[()].T if _get_matlab_class(dataset) else dataset[()]


def _decode_characters(code_units: np.ndarray) -> str:
    return code_units.astype("<u2").tobytes().decode("utf-16-le").rstrip()


def _read_cells(root: Any, references: np.ndarray, file: InputFile) -> np.ndarray:
    """Stack a MATLAB cell array of strings, or of arrays of one size."""
    cells = []
    byte_count = 0
    for reference in references.flat:
        dataset = root[reference]
        byte_count += dataset.nbytes
        check_decompressed_size(byte_count, file)
        values = _read_dataset(dataset, file)
        is_string = _get_matlab_class(dataset) == "char"
        cells.append(_decode_characters(values) if is_string else values.squeeze())
    return np.array(cells)
