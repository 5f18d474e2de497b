"""Valid model files round-trip, and invalid ones are rejected."""

import struct
from functools import partial

import numpy as np
import pytest
from helpers.model_files import (
    FORMAT_1_DIRECTORY,
    count_loadable_files,
    generate_corruptions,
    write_edited_copy,
)
from helpers.random_networks import are_weights_identical, make_model, make_random_problem

from mnistlm import InputError
from mnistlm.models import load_model, save_model
from mnistlm.models.container import FORMAT_VERSION
from mnistlm.training.checkpoint import load_checkpoint

MODEL_PATH = FORMAT_1_DIRECTORY / "model.safetensors"


def fill_first_bias(header, tensors):
    next(tensor for name, tensor in tensors.items() if name.endswith("C1.bias")).fill(1)


@pytest.mark.parametrize("seed", range(10))
def test_model_round_trips_through_file(seed, tmp_path):
    problem = make_random_problem(seed)
    model = make_model(problem)
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path)
    assert loaded.net.spec == model.net.spec
    assert are_weights_identical(loaded.tensors, model.tensors)
    expected_scores = model.predict_scores(problem.images, 1)
    assert (loaded.predict_scores(problem.images, 1) == expected_scores).all()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda header, _: header.update(format_version=FORMAT_VERSION + 1), "newer mnistlm"),
        (lambda header, _: header["classes"].pop(), "10 outputs but 9 class names"),
        (lambda header, _: header["spec"]["layers"][0].update(kernel=4), "expected C1.weight"),
        (lambda header, _: header["form"].update(size=[99, 99]), "image size 99×99"),
        (lambda header, _: header.pop("spec"), "'layers' is missing"),
        (lambda _, tensors: tensors.pop("C1.bias"), "C1.bias is missing"),
        (lambda _, tensors: tensors["C1.bias"].fill(np.nan), "NaN"),
        (lambda _, tensors: tensors["C3.weight"].fill(1), "no connection"),
        (lambda _, tensors: tensors.update({"C1.bias": np.zeros(3)}), "float32, int32 or int8"),
        (lambda _, tensors: tensors["L5.wiring"][:, 1].fill(9999), "source unit"),
        (lambda _, tensors: tensors["L5.wiring"][:, 2].fill(-1), "a weight from 0"),
        (lambda _, tensors: tensors["L5.wiring"][:, 2].fill(9999), "expected L5.weight"),
        (lambda _, tensors: tensors.pop("L5.wiring"), "expected a wiring"),
    ],
)
def test_load_rejects_inconsistent_file(edit, message, tmp_path):
    path = write_edited_copy(MODEL_PATH, tmp_path / "m.safetensors", edit)
    with pytest.raises(InputError, match=message):
        load_model(path, allow_edited=True)


def test_edited_weights_require_edited_flag(tmp_path, run_cli_subprocess):
    path = write_edited_copy(MODEL_PATH, tmp_path / "m.safetensors", fill_first_bias)
    with pytest.raises(InputError, match="--edited"):
        load_model(path)
    assert run_cli_subprocess.json("import", path, "--edited", "--out", "mine")["members"] == 1
    assert (load_model(tmp_path / "mine").tensors["C1.bias"] == 1).all()


def test_edited_checkpoint_is_rejected(tmp_path):
    source_path = FORMAT_1_DIRECTORY / "checkpoint.safetensors"
    path = write_edited_copy(source_path, tmp_path / "checkpoint.safetensors", fill_first_bias)
    with pytest.raises(InputError, match="damaged or edited"):
        load_checkpoint(path)


def test_corrupted_model_loads_or_raises_input_error(tmp_path):
    content = MODEL_PATH.read_bytes()
    (header_length,) = struct.unpack("<Q", content[:8])
    corruptions = generate_corruptions(content, 300, header_length)
    load = partial(load_model, allow_edited=True)
    assert count_loadable_files(corruptions, tmp_path / "m.safetensors", load) < 100
