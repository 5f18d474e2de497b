"""The IDX format: two zero bytes, a type code, a rank, the shape, then big-endian values."""

import math
from functools import partial

import numpy as np

from mnistlm.datasets.source import ArrayEntry, Entry, ReadContext
from mnistlm.errors import InputError
from mnistlm.utils.file_io import (
    BinaryStream,
    InputFile,
    check_decompressed_size,
    open_decompressed,
)

DTYPE_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
MAX_RANK = 4
CHUNK_BYTES = 1 << 18  # gzip copies its output, so a chunk should fit in the cache


def matches_format(file: InputFile, header: bytes) -> bool:
    """Return whether `header` starts with an IDX magic number."""
    if len(header) < 4 or header[:2] != b"\0\0":
        return False
    return header[2] in DTYPE_BY_CODE and 1 <= header[3] <= MAX_RANK


def list_entries(file: InputFile, context: ReadContext) -> list[Entry]:
    """Return the file's one array."""
    with open_decompressed(file) as stream:
        _, shape = _read_dtype_and_shape(stream, file)
    return [ArrayEntry("IDX", file, partial(_read_array, file), shape)]


def _read_dtype_and_shape(
    stream: BinaryStream, file: InputFile
) -> tuple[np.dtype, tuple[int, ...]]:
    _, _, type_code, rank = stream.read(4)
    shape = tuple(_read_bytes(stream, 4 * rank, file).view(">u4").tolist())
    if 0 in shape:
        raise InputError(f"{file} holds no data: its shape is {shape}.")
    return np.dtype(DTYPE_BY_CODE[type_code]), shape


def _read_array(file: InputFile) -> np.ndarray:
    with open_decompressed(file) as stream:
        dtype, shape = _read_dtype_and_shape(stream, file)
        content = _read_bytes(stream, math.prod(shape) * dtype.itemsize, file)
        if stream.read(1):  # reading to the end also makes gzip verify its CRC
            raise InputError(f"{file} is damaged: it is longer than its shape, {shape}, says.")
    return content.view(dtype).reshape(shape)


def _read_bytes(stream: BinaryStream, byte_count: int, file: InputFile) -> np.ndarray:
    """Return exactly `byte_count` bytes, as a writable uint8 array."""
    check_decompressed_size(byte_count, file)
    try:
        content = np.empty(byte_count, np.uint8)
    except MemoryError as error:
        raise InputError(f"{file} needs {byte_count:,} bytes, more than is free.") from error
    offset = 0
    while offset < byte_count:
        read_count = stream.readinto(content.data[offset : offset + CHUNK_BYTES])
        if not read_count:
            raise InputError(
                f"{file} is cut off: {offset:,} of {byte_count:,} bytes. Fetch it again."
            )
        offset += read_count
    return content
