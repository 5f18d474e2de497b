"""Other frameworks' model files are named, with their conversion."""

import zipfile

import pytest

import mnistlm
from mnistlm import InputError
from mnistlm.utils.model_formats import detect_model_format

MESSAGES = {
    "net.tflite": "TensorFlow Lite model.*--tflite",
    "net.h5": "HDF5 file.*keras.saving.load_model",
    "net.keras": "Keras model.*keras.saving.load_model",
    "saved": "SavedModel.*--saved-model",
    "saved/saved_model.pb": r"SavedModel.*--saved-model \S*saved --output",
    "script.pt": "TorchScript module",
    "net.pt2": "torch.export program",
}
ARCHIVES = {
    "net.keras": ["config.json", "model.weights.h5"],
    "script.pt": ["script/data.pkl", "script/constants.pkl"],
    "net.pt2": ["net/archive_format"],
    "weights.pt": ["weights/data.pkl"],
    "images.zip": ["0.png"],
}


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "net.tflite").write_bytes(b"\x1c\0\0\0TFL3")
    (tmp_path / "net.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    (tmp_path / "net.onnx").write_bytes(b"\x08\x08")
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/saved_model.pb").write_bytes(b"\x08\x01")
    for name, members in ARCHIVES.items():
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for member in members:
                archive.writestr(member, "")
    return tmp_path


@pytest.mark.parametrize("name", MESSAGES)
@pytest.mark.parametrize("function_name", ["load", "describe", "import_model"])
def test_foreign_model_is_named_with_conversion(directory, name, function_name):
    with pytest.raises(InputError, match=MESSAGES[name]):
        getattr(mnistlm, function_name)(directory / name)


@pytest.mark.parametrize("name", ["net.onnx", "weights.pt"])
@pytest.mark.parametrize("function_name", ["load", "describe", "train"])
def test_importable_file_is_referred_to_import(directory, name, function_name):
    with pytest.raises(InputError, match=f"mnistlm import .*{name}"):
        getattr(mnistlm, function_name)(directory / name)


def test_other_files_have_no_format(directory):
    (directory / "truncated.pt").write_bytes((directory / "script.pt").read_bytes()[:40])
    for name in "images.zip", "truncated.pt", "missing.onnx", ".":
        assert detect_model_format(directory / name) is None
