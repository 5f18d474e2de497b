"""Recognizes other frameworks' model files, so that an error can say how to convert them."""

from pathlib import Path, PurePosixPath

from mnistlm.errors import InputError

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
ZIP_SIGNATURE = b"PK\x03\x04"
TFLITE_IDENTIFIER = b"TFL3"  # at byte 4
SAVED_MODEL_FILE = "saved_model.pb"

_IMPORT_COMMAND = "mnistlm import net.onnx"
_TF2ONNX_COMMAND = "python -m tf2onnx.convert {flag} {{path}} --output net.onnx"
_KERAS_CONVERSION = (
    "Convert it in Python, for any input batch x: model = keras.saving.load_model(FILE); model(x); "
    f'model.export("net.onnx", format="onnx"). Then run: {_IMPORT_COMMAND}'
)
# By format: what follows "PATH is" in the error message.
FORMAT_MESSAGES = {
    "onnx": "an ONNX file. Make a model of it with: mnistlm import {path} --out DIR",
    "state-dict": (
        "a file from torch.save. If it holds a state dict, make a model of it with: "
        "mnistlm import {path} --spec net.toml"
    ),
    "tflite": (
        "a TensorFlow Lite model. If it is not quantized, convert it with: "
        f"{_TF2ONNX_COMMAND.format(flag='--tflite')}; then run: {_IMPORT_COMMAND}"
    ),
    "saved-model": (
        "a TensorFlow SavedModel. Convert it with: "
        f"{_TF2ONNX_COMMAND.format(flag='--saved-model')}; then run: {_IMPORT_COMMAND}"
    ),
    "keras": f"a Keras model. {_KERAS_CONVERSION}",
    "hdf5": f"an HDF5 file, as Keras saves a model. {_KERAS_CONVERSION}",
    "torchscript": (
        "a TorchScript module. Import it in Python with: "
        "mnistlm.import_model(torch.jit.load(FILE), example_input=x)"
    ),
    "torch-export": (
        "a torch.export program. Convert it with "
        f'torch.onnx.export(torch.export.load(FILE), f="net.onnx"), then run: {_IMPORT_COMMAND}'
    ),
}
# A member's file name that identifies a zip archive, in order of precedence.
ARCHIVE_MEMBERS = {
    "constants.pkl": "torchscript",
    "archive_format": "torch-export",
    "serialized_exported_program.json": "torch-export",
    "model.weights.h5": "keras",
    "data.pkl": "state-dict",
}


def detect_model_format(path: Path) -> str | None:
    """Return a key of FORMAT_MESSAGES, or None. ONNX has no signature, so its suffix decides."""
    if path.is_dir():
        return "saved-model" if (path / SAVED_MODEL_FILE).is_file() else None
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(len(HDF5_SIGNATURE))
    if head == HDF5_SIGNATURE:
        return "hdf5"
    if head[4:] == TFLITE_IDENTIFIER:
        return "tflite"
    if head.startswith(ZIP_SIGNATURE):
        return _detect_archive_format(path)
    if path.name == SAVED_MODEL_FILE:
        return "saved-model"
    return "onnx" if path.suffix.lower() == ".onnx" else None


def reject_foreign_model(path: Path, allowed_format: str | None = None) -> None:
    """Raise InputError, naming the conversion, if `path` is another framework's model."""
    model_format = detect_model_format(path)
    if model_format is None or model_format == allowed_format:
        return
    argument = path.parent if path.name == SAVED_MODEL_FILE else path
    raise InputError(f"{path} is {FORMAT_MESSAGES[model_format].format(path=argument)}")


def _detect_archive_format(path: Path) -> str | None:
    import zipfile  # here, because every command imports this module

    try:
        with zipfile.ZipFile(path) as archive:
            names = {PurePosixPath(name).name for name in archive.namelist()}
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        return None  # the caller's own reader reports the damage
    return next((ARCHIVE_MEMBERS[name] for name in ARCHIVE_MEMBERS if name in names), None)
