"""NumPy's .npy files. An .npz file is a zip archive of them. Nothing is unpickled."""

import math
from functools import partial

import numpy as np

from mnistlm.datasets.source import ArrayEntry, Entry, ReadContext
from mnistlm.errors import InputError
from mnistlm.utils.file_io import (
    InputFile,
    check_decompressed_size,
    open_decompressed,
    translate_parser_errors,
)

FORMAT_NAME = "a NumPy array"


def matches_format(file: InputFile, header: bytes) -> bool:
    """Return whether `header` starts with the .npy signature."""
    return header.startswith(b"\x93NUMPY")


def list_entries(file: InputFile, context: ReadContext) -> list[Entry]:
    """Return the file's one array."""
    with open_decompressed(file) as stream, translate_parser_errors(file, FORMAT_NAME):
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    return [ArrayEntry("NumPy", file, partial(_read_array, file, shape, dtype), shape)]


def _read_array(file: InputFile, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if dtype.hasobject:
        raise InputError(
            f"{file} holds more than plain arrays, and Python objects are never unpickled. Save it "
            "again after .astype(str) for labels, or numpy.stack for images."
        )
    check_decompressed_size(math.prod(shape) * dtype.itemsize, file)
    with open_decompressed(file) as stream, translate_parser_errors(file, FORMAT_NAME):
        return np.lib.format.read_array(stream, allow_pickle=False)
