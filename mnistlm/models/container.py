"""Safetensors files with a typed, versioned, checksummed header: models and checkpoints."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mnistlm.engine import Tensors
from mnistlm.errors import InputError
from mnistlm.migration import migrate_header, migrate_tensors

FORMAT_VERSION = 3
METADATA_KEY = "mnistlm"  # a single key, because safetensors writes several in a random order
SUPPORTED_DTYPES = ("F32", "I32", "I8")
Header = TypeVar("Header")


def encode_file(header: msgspec.Struct, tensors: Tensors) -> bytes:
    """Return the content of a file. Equal arguments give identical bytes."""
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    # Normalize as loading does (0 becomes 0.0), so that a resumed run writes the same bytes.
    header = msgspec.convert(msgspec.to_builtins(header), type(header))
    values = {"format_version": FORMAT_VERSION, **msgspec.to_builtins(header)}
    values["checksum"] = _compute_checksum(values, tensors)
    return save(tensors, {METADATA_KEY: msgspec.json.encode(values).decode()})


def read_file(
    path: Path, header_type: type[Header], file_kind: str, allow_edited: bool = False
) -> tuple[Header, Tensors]:
    """Read a file's header and tensors, migrated to the current format.

    Args:
        path: The safetensors file.
        header_type: The msgspec type of the header.
        file_kind: "model" or "checkpoint", for error messages.
        allow_edited: Accept a wrong checksum.
    """
    with _open_file(path, file_kind) as (file, values):
        tensors = {}
        for name in file.keys():  # noqa: SIM118 - the file is not iterable
            dtype = file.get_slice(name).get_dtype()
            if dtype not in SUPPORTED_DTYPES:
                raise InputError(f"{path}: expected float32, int32 or int8 in {name}, got {dtype}")
            tensors[name] = file.get_tensor(name)
        stored_checksum = values.pop("checksum", None)
        if not allow_edited and stored_checksum != _compute_checksum(values, tensors):
            message = f"{path} was damaged or edited after it was saved: its checksum is wrong."
            if file_kind == "model":
                message += f" If you edited it on purpose: mnistlm import {path} --edited --out DIR"
            raise InputError(message)
        header = msgspec.convert(migrate_header(values), header_type)
        return header, migrate_tensors(tensors, values["format_version"])


def read_header(path: Path, header_type: type[Header], file_kind: str) -> Header:
    """Read only the header, without verifying the checksum. See `read_file`."""
    with _open_file(path, file_kind) as (_, values):
        return msgspec.convert(migrate_header(values), header_type)


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def select_by_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """Return the tensors whose names start with `prefix`, with the prefix removed."""
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def require_tensor(tensors: Tensors, name: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return `tensors[name]`, which must exist with this dtype and shape."""
    if name not in tensors:
        raise InputError(f"the tensor {name} is missing")
    tensor = tensors[name]
    if tensor.shape != shape or tensor.dtype != dtype:
        raise InputError(f"expected {name} as {dtype} {shape}, got {tensor.dtype} {tensor.shape}")
    return tensor


@contextmanager
def _open_file(path: Path, file_kind: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield (safetensors handle, raw header). Decoding errors in the block become InputError."""
    try:
        with safe_open(path, "numpy") as file:
            header_json = (file.metadata() or {}).get(METADATA_KEY)
            if header_json is None:
                raise InputError(f"{path} is a safetensors file, but not a mnistlm {file_kind}")
            values = msgspec.json.decode(header_json, type=dict[str, Any])
            _validate_format_version(values.get("format_version"), path)
            yield file, values
    except (SafetensorError, msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is truncated, damaged or not a mnistlm {file_kind}: {error}"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _validate_format_version(version: Any, path: Path) -> None:
    if version in range(1, FORMAT_VERSION + 1):
        return
    is_newer = isinstance(version, int) and version > FORMAT_VERSION
    hint = "A newer mnistlm wrote it; upgrade to open it" if is_newer else "It is damaged"
    raise InputError(
        f"{path} has format version {version!r}; expected 1 to {FORMAT_VERSION}. {hint}."
    )


def _compute_checksum(header_values: dict[str, Any], tensors: Tensors) -> str:
    digest = hashlib.sha256(json.dumps(header_values, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].data)
    return digest.hexdigest()
