"""Chooses the importer for ONNX, a PyTorch module or state dict, an .nnt file or a model file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mnistlm.errors import InputError, require_extra
from mnistlm.interop.import_options import ImportOptions, ImportResult
from mnistlm.interop.nnt_import import read_nnt
from mnistlm.interop.state_dict import TORCH_SUFFIXES
from mnistlm.models import AnyModel, load_model
from mnistlm.utils.model_formats import detect_model_format, reject_foreign_model
from mnistlm.utils.paths import PathLike, is_path


def has_graph(source: Any, example_input: Any) -> bool:
    """Return whether `source` is an ONNX file or a module, and so needs no spec."""
    if example_input is not None:
        return True
    if is_path(source):
        return detect_model_format(Path(source)) == "onnx"
    return not isinstance(source, Mapping)


def import_graph(source: Any, example_input: Any, options: ImportOptions) -> ImportResult:
    """Import an ONNX file, or a PyTorch module that is traced on `example_input`."""
    is_file = is_path(source) and example_input is None
    if not is_file and example_input is None:
        raise InputError(
            f"expected a path, a state dict, or a module with example_input, got a "
            f"{type(source).__name__} without example_input"
        )
    with require_extra("onnx"):
        from mnistlm.interop import onnx_import

    try:
        if is_file:
            return onnx_import.import_onnx(onnx_import.read_onnx_file(Path(source)), options)
        result = onnx_import.import_onnx(onnx_import.export_module(source, example_input), options)
        from torch.nn.utils import prune

        result.model.is_pruned = prune.is_pruned(source)
        return result
    except InputError as error:
        name = source if is_path(source) else type(source).__name__
        raise InputError(f"cannot import {name}: {error}") from None


def import_without_spec(
    source: PathLike | Mapping[str, Any], is_edited: bool, has_torch_options: bool
) -> AnyModel:
    """Read an .nnt file, or with `is_edited` a model file whose checksum is wrong.

    `has_torch_options` says that the user gave an option that applies to neither.
    """
    if not isinstance(source, Mapping):
        reject_foreign_model(Path(source), allowed_format="state-dict")
        if not Path(source).exists() and not is_edited:
            raise InputError(f"there is no file {source}")
    if isinstance(source, Mapping) or has_torch_options or Path(source).suffix in TORCH_SUFFIXES:
        raise InputError(
            "a PyTorch net's weights do not say what its layers are; give --spec, or import its "
            "ONNX export"
        )
    if is_edited:
        return load_model(source, allow_edited=True)
    if Path(source).suffix == ".safetensors":
        raise InputError(
            f"to import {source}, give --spec if it holds a PyTorch net's weights, or --edited if "
            "it is a mnistlm model that you changed"
        )
    return read_nnt(Path(source))
