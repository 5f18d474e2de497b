"""`mnistlm export`, `import`, `combine` and `quantize`."""

import json
import re

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import mnistlm


def test_checksum_error_suggests_a_working_import_command(
    run_cli, trained_run_directory, digits_npz_path
):
    model_path = trained_run_directory / "model.safetensors"
    tensors = load_file(model_path)
    tensors["out.bias"][3] = 1000
    with safe_open(model_path, "numpy") as file:
        save_file(tensors, "mine.safetensors", file.metadata())
    assert "--edited" in run_cli("import", "mine.safetensors", "--out", "DIR", status=2).stderr

    error_message = run_cli("evaluate", "mine.safetensors", status=2).stderr
    imported = run_cli.json(*re.search("mnistlm (import .*)", error_message)[1].split())
    assert imported["parameters"] == run_cli.json("describe", trained_run_directory)["parameters"]
    evaluation = run_cli.json("evaluate", imported["model"], "--data", digits_npz_path)
    confusion = np.array(evaluation["confusion"])
    assert confusion[:, 3].sum() == confusion.sum()


def test_onnx_metadata_describes_the_input(run_cli, trained_run_directory):
    summary = run_cli.json("export", trained_run_directory, "--out", "digits.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load(summary["file"]).metadata_props}
    assert summary["input"].items() <= metadata.items()
    assert summary["gap"] < 1e-4
    assert json.loads(metadata["classes"]) == list("0123456789")
    assert metadata["input_range"].startswith("0..255")
    assert "light on dark" in metadata["input_polarity"]
    assert "20×20" in metadata["input_resizing"]


@pytest.mark.parametrize("name", ["digits.pb", "digits", "digits.safetensors"])
def test_export_rejects_unknown_suffix(run_cli, trained_run_directory, name):
    assert name in run_cli("export", trained_run_directory, "--out", name, status=2).stderr
    assert not run_cli.read_files()


def test_combine_json_sums_the_members(run_cli, trained_run_directory):
    summary = run_cli.json("combine", trained_run_directory, trained_run_directory, "--out", "two")
    member = run_cli.json("describe", trained_run_directory)
    assert (summary["members"], summary["parameters"]) == (2, 2 * member["parameters"])
    assert len(mnistlm.load(summary["model"]).model.members) == 2


def test_quantize_prints_errors_before_and_after(run_cli, trained_run_directory):
    arguments = "quantize", trained_run_directory, "--bits", 2
    summary = run_cli.json(*arguments, "--out", "first")
    errors_before = run_cli.json("evaluate", trained_run_directory)["errors"]
    errors_after = run_cli.json("evaluate", "first")["errors"]
    assert summary["errors_before"] == errors_before
    assert summary["errors_after"] == errors_after
    expected = f"500 test samples: {errors_before} before quantization, {errors_after} after"
    assert expected in run_cli(*arguments, "--out", "second").stdout
