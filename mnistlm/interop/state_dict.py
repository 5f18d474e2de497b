"""Reads a PyTorch state dict as NumPy arrays. Only a `torch.save` file needs PyTorch itself."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, deserialize

from mnistlm.engine import Tensors
from mnistlm.errors import InputError, require_extra
from mnistlm.utils.formatting import format_list
from mnistlm.utils.model_formats import reject_foreign_model

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
MAX_FILE_BYTES = 2 << 30
NUMPY_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}  # by safetensors dtype
BATCH_COUNTER_SUFFIX = "num_batches_tracked"  # of batch normalization; inference does not use it
# torch.nn.utils.prune replaces NAME by these two tensors, whose product it is.
UNPRUNED_SUFFIX = "_orig"
MASK_SUFFIX = "_mask"


def to_float32_array(values: Any, name: str) -> np.ndarray:
    """Copy an array, or a PyTorch tensor on any device. `name` is for the error message."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().float().numpy()
    try:
        with np.errstate(over="ignore"):  # the caller rejects values that are not finite
            return np.array(values, np.float32, order="C")
    except (TypeError, ValueError):
        raise InputError(f"{name} must hold numbers, got {type(values).__name__}") from None


def read_state_dict(source: Path | Mapping[str, Any]) -> Tensors:
    """Return float32 tensors from a .safetensors file, a `torch.save` file, or a mapping.

    The keys keep their order. A .safetensors file records none, so its keys are sorted.
    """
    checkpoint = _load_file(source) if isinstance(source, Path) else source
    return {
        str(name): to_float32_array(values, name)
        for name, values in _find_state_dict(checkpoint).items()
        if not str(name).endswith(BATCH_COUNTER_SUFFIX)
    }


def apply_pruning_masks(state: Tensors) -> Tensors:
    """Return `state` as after `torch.nn.utils.prune.remove`, with its keys in the same order."""
    result = {}
    for key, values in state.items():
        name = key.removesuffix(UNPRUNED_SUFFIX)
        mask = state.get(name + MASK_SUFFIX) if name != key else None
        if mask is not None and mask.shape == values.shape:
            result[name] = values * mask
        else:
            result[key] = values
    applied_masks = {name + MASK_SUFFIX for name in result.keys() - state.keys()}
    return {key: values for key, values in result.items() if key not in applied_masks}


def _load_file(path: Path) -> Any:
    reject_foreign_model(path, allowed_format="state-dict")
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GB")
    return _load_torch_file(path) if path.suffix in TORCH_SUFFIXES else _load_safetensors(path)


def _load_safetensors(path: Path) -> Tensors:
    """Decode the raw buffers, because `safetensors.numpy` cannot read bfloat16."""
    try:
        entries = dict(deserialize(path.read_bytes()))
    except SafetensorError as error:
        raise InputError(f"{path} is truncated, or is not a safetensors file: {error}") from None
    tensors = {}
    for name, entry in sorted(entries.items()):
        if entry["dtype"] in NUMPY_DTYPES:
            values = np.frombuffer(entry["data"], NUMPY_DTYPES[entry["dtype"]])
        elif entry["dtype"] == "BF16":  # the upper half of a float32
            values = (np.frombuffer(entry["data"], "<u2").astype("<u4") << 16).view("<f4")
        elif name.endswith(BATCH_COUNTER_SUFFIX):
            continue
        else:
            raise InputError(f"{path}: {name} must hold floats, got {entry['dtype']}")
        tensors[name] = values.reshape(entry["shape"])
    return tensors


def _load_torch_file(path: Path) -> Any:
    with require_extra("torch"):
        import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)  # so that it runs no code
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError):
        raise InputError(
            f"{path} is damaged, or holds more than tensors, such as a whole module, which is not "
            "safe to open. Save the weights with torch.save(module.state_dict(), FILE), or call "
            "mnistlm.import_model(module, example_input=x)."
        ) from None


def _find_state_dict(checkpoint: Any) -> Mapping[Any, Any]:
    """Return `checkpoint` if it is a state dict, or else the one state dict among its values."""
    if _is_state_dict(checkpoint):
        return checkpoint
    entries = checkpoint if isinstance(checkpoint, Mapping) else {}
    keys = [key for key, value in entries.items() if _is_state_dict(value)]
    if not keys:
        raise InputError(f"expected a state dict, got a {type(checkpoint).__name__} without one")
    if len(keys) > 1:
        raise InputError(
            f"expected one state dict, got several: {format_list(keys)}. Save only one of them."
        )
    return checkpoint[keys[0]]


def _is_state_dict(value: Any) -> bool:
    if not isinstance(value, Mapping) or not value:
        return False
    return all(hasattr(item, "shape") for item in value.values())
