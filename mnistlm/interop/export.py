"""Writing a model to a file for another runtime, in the format that the file's suffix names."""

import os
from pathlib import Path
from typing import Any

from mnistlm.errors import InputError, require_extra
from mnistlm.interop import verification
from mnistlm.models import AnyModel
from mnistlm.models.ensemble import require_single_model
from mnistlm.models.model import require_classifier
from mnistlm.utils.atomic_write import (
    C_HEADER_FORMAT,
    C_SOURCE_FORMAT,
    ONNX_FORMAT,
    TFLITE_FORMAT,
    check_writable,
    write_atomically,
)
from mnistlm.utils.diagnostics import Diagnostic


class CleaningNotExported(Diagnostic, frozen=True):
    """The model's preprocessing includes steps that the exported C does not have."""

    def format_message(self) -> str:
        return (
            "For this model 'predict' cleans, crops and centres a raw image. The device cannot: "
            "its C only inverts and resizes. Either give it crops that are centred like the "
            "training images, or train on the device's own crops with '--prepare fit'."
        )


def export_model(
    model: AnyModel, path: Path, load_images: verification.ImageLoader
) -> tuple[dict[str, Any], list[Diagnostic]]:
    """Write `model` as ONNX, TFLite or C. Return the values of `export --json`, and diagnostics.

    `load_images` is called only for a format that is verified on the model's data.
    """
    suffix = path.suffix.lower()
    if suffix == C_SOURCE_FORMAT.suffix:
        return _export_c(model, path)
    if suffix == ONNX_FORMAT.suffix:
        return _export_onnx(model, path, load_images), []
    if suffix == TFLITE_FORMAT.suffix:
        return _export_tflite(model, path, load_images), []
    raise InputError(f"cannot write {path}: the name must end in .onnx, .tflite or .c")


def _export_c(model: AnyModel, path: Path) -> tuple[dict[str, Any], list[Diagnostic]]:
    from mnistlm.interop import c_export

    require_classifier(model, "C export")
    model = require_single_model(model, "C export")
    header_path = path.with_suffix(C_HEADER_FORMAT.suffix)
    check_writable(path, C_SOURCE_FORMAT)
    check_writable(header_path, C_HEADER_FORMAT)
    files = c_export.generate_c_files(model, path.stem)
    write_atomically(path, files.source.encode())
    write_atomically(header_path, files.header.encode())
    summary = {
        "file": os.fspath(path),
        "header": os.fspath(header_path),
        "function": f"{files.prefix}_classify",
        "constant_bytes": files.constant_bytes,
        "ram_bytes": files.ram_bytes,
        "instructions": files.instruction_estimate,
        "input": c_export.describe_input(model),
    }
    return summary, [CleaningNotExported()] if c_export.needs_cleaning(model.preparation) else []


def _export_onnx(
    model: AnyModel, path: Path, load_images: verification.ImageLoader
) -> dict[str, Any]:
    check_writable(path, ONNX_FORMAT)
    with require_extra("onnx"):
        from mnistlm.interop import onnx_export

    images = None
    if onnx_export.has_quantized_member(model):
        images = verification.load_verification_images(model, load_images)
    content, agreement = onnx_export.serialize_verified_onnx(model, images)
    write_atomically(path, content)
    return {
        "file": os.fspath(path),
        "input": onnx_export.describe_input(model),
        **agreement._asdict(),
    }


def _export_tflite(
    model: AnyModel, path: Path, load_images: verification.ImageLoader
) -> dict[str, Any]:
    require_classifier(model, "TFLite export")
    model = require_single_model(model, "TFLite export")
    check_writable(path, TFLITE_FORMAT)
    with require_extra("tflite"):
        from mnistlm.interop import tflite_export

    file = tflite_export.serialize_tflite(model)
    images = verification.load_verification_images(model, load_images)
    agreement = tflite_export.verify_tflite(model, file, images)
    write_atomically(path, file.content)
    return {
        "file": os.fspath(path),
        "dtype": file.dtype,
        "file_bytes": len(file.content),
        "operators": file.operators,
        "input": file.description,
        **agreement._asdict(),
    }
