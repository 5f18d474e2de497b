"""Matching a state dict to a spec, which needs no PyTorch."""

import numpy as np
import pytest
from helpers.dataset_files import IMAGES, LABELS, encode_parquet
from helpers.datasets import write_class_directories
from helpers.random_networks import are_weights_identical
from safetensors.numpy import save_file

import mnistlm
from mnistlm import InputError

DENSE = {"type": "dense", "units": 4}
SPEC = {"input": {"size": 2}, "layers": [DENSE, {"type": "dropout", "rate": 0.1}, DENSE, DENSE]}
NORM_VALUES = {"weight": 3, "bias": 5, "running_mean": 2, "running_var": 4}


def make_norm_state(name):
    return {f"{name}.{key}": np.full(4, value, "f4") for key, value in NORM_VALUES.items()}


def make_state_dict(*linear_names, norm_names=()):
    """The weights of the nth linear module all equal n, counted from 1."""
    state = {}
    for number, name in enumerate(linear_names, 1):
        state[f"{name}.weight"] = np.full((4, 4), number, "f4")
    for name in norm_names:
        state |= make_norm_state(name)
    return state


def import_first_weights(state, **options):
    tensors = mnistlm.import_model(state, SPEC, epsilon=0, **options).tensors
    return [tensor.flat[0] for name, tensor in tensors.items() if name.endswith("weight")]


@pytest.mark.parametrize(
    "names",
    [
        ("2", "9", "10"),
        ("dense1", "dense2", "dense3"),  # the spec's own dense3 is its second dense layer
        ("module.dense1", "module.dense3", "module.dense4"),
        ("layer1.0.fc2", "layer1.1.fc1", "layer2.0.fc1"),
    ],
)
def test_import_matches_modules_of_equal_shape_in_numeric_order(names, caplog):
    assert import_first_weights(make_state_dict(*names)) == [1, 2, 3]
    assert f"dense3={names[1]}" in caplog.text


def test_import_requires_map_for_ambiguous_modules():
    state = make_state_dict("stem", "body", "head", norm_names=["norm"])
    with pytest.raises(InputError, match="assign them with --map"):
        import_first_weights(state)
    modules = {"dense1": "stem", "dense3": "body"}
    with pytest.raises(InputError, match=r"--map dense3=body\+norm"):
        import_first_weights(state, modules=modules)
    assert import_first_weights(state, modules=modules | {"dense3": "body+norm"}) == [1, 3, 3]


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    ("linear_names", "norm_name"), [(("0", "2", "5"), "3"), (("fc1", "fc2", "fc3"), "bn2")]
)
def test_import_folds_batch_norm_into_preceding_module(linear_names, norm_name, is_sorted):
    state = make_state_dict(*linear_names, norm_names=[norm_name])
    if is_sorted:  # as a safetensors file is
        state = dict(sorted(state.items()))
    tensors = mnistlm.import_model(state, SPEC, epsilon=5).tensors
    assert (tensors["dense3.weight"] == 2).all()
    assert (tensors["dense3.bias"] == 3).all()
    assert not tensors["dense1.bias"].any()


def test_import_does_not_fold_batch_norm_into_module_registered_after_it():
    state = make_norm_state("bn1") | make_state_dict("fc1", "fc2", "fc3")
    with pytest.raises(InputError, match="which layer the batch normalization bn1 follows"):
        import_first_weights(state)


@pytest.mark.parametrize(
    ("extra_tensors", "options", "message"),
    [
        ({"3.weight": np.ones((2, 4))}, {}, "no layer for the weights of 3"),
        ({"2.weight_mask": np.ones(4)}, {}, "2.weight_mask is not a weight"),
        ({"2.bias": np.ones(3)}, {}, "2.bias is not a weight"),
        ({"2.bias": np.full(4, np.nan)}, {}, "NaN"),
        (make_norm_state("4"), {}, "cannot tell which layer"),
        ({}, {"modules": {"dense1": "7"}}, "no module '7'"),
        ({}, {"classes": "abc"}, "expected 4 classes, one for each output, got 3"),
        ({}, {"classes": "abca"}, "classes must be distinct"),
        ({}, {"std": 0}, "std must be positive, got 0"),
    ],
)
def test_import_rejects_invalid_state_dict_or_option(extra_tensors, options, message):
    with pytest.raises(InputError, match=message):
        import_first_weights(make_state_dict("0", "1", "2") | extra_tensors, **options)


def test_import_rejects_too_few_modules():
    with pytest.raises(InputError, match="expected 3 modules with weights of 4×4, got 2"):
        import_first_weights(make_state_dict("0", "1"))


def test_import_rejects_checkpoint_with_several_state_dicts():
    with pytest.raises(InputError, match="several: a, b"):
        import_first_weights({"a": make_state_dict("0"), "b": make_state_dict("0")})


def test_imported_model_has_no_distortions():
    model = mnistlm.import_model(make_state_dict("0", "1", "2"), SPEC)
    assert model.spec["distort"]["severity"] == 0


def test_import_command_evaluates_model_on_its_data(
    run_cli_subprocess, tmp_path, trained_run_directory, small_spec_path
):
    model = mnistlm.load(trained_run_directory)
    modules = {"C1": "features.0", "C2": "features.2", "F3": "classifier.1", "out": "classifier.4"}
    state = {}
    for name, tensor in model.tensors.items():
        layer, kind = name.split(".")
        state[f"{modules[layer]}.{kind}"] = tensor
    save_file(state, tmp_path / "net.safetensors")
    assert "give --spec" in run_cli_subprocess("import", "net.safetensors", status=2).stderr
    stderr = run_cli_subprocess("import", "net.safetensors", "--spec", small_spec_path).stderr
    assert "C2=features.2" in stderr
    assert "MNIST's digits" in stderr
    assert f"{model.evaluate('mnist').errors:,} errors in 10,000" in stderr
    imported = mnistlm.load(tmp_path / "runs/net")
    assert are_weights_identical(imported.tensors, model.tensors)
    assert imported.evaluate().patterns == 10_000


def test_import_loads_class_directories_as_image_folder_does(tmp_path, mnist):
    images = 255 - mnist.images[:12]
    spec = {"layers": [{"type": "dense", "units": 3}]}
    write_class_directories(tmp_path, images, [1, 2, 10] * 4)
    model = mnistlm.import_model({"fc.weight": np.ones((3, 784))}, spec, data=tmp_path)
    assert model.classes == ("1", "10", "2")
    assert model.evaluate().patterns == 12
    assert (model.inputs(tmp_path / "1/0.png").images == images[0]).all()
    named = mnistlm.import_model(model.tensors, spec, data=tmp_path, classes=["one", "ten", "two"])
    assert named.evaluate().confusion == model.evaluate().confusion


def test_import_orders_outputs_as_parquet_class_label_names(tmp_path):
    rows = np.arange(60)
    (tmp_path / "test.parquet").write_bytes(encode_parquet(rows))
    labels = 9 - LABELS[rows]  # the stored indices
    pixels = IMAGES[rows].reshape(len(rows), -1) / 255
    weight = (np.linalg.pinv(pixels) @ np.eye(10)[labels]).T
    spec = {"layers": [{"type": "dense", "units": 10}]}
    model = mnistlm.import_model({"fc.weight": weight}, spec, data=tmp_path / "test.parquet")
    assert model.classes == tuple("9876543210")
    assert model.evaluate().errors == 0


def test_import_applies_pruning_mask():
    mask = np.tri(4, dtype="f4")
    state = make_state_dict("0", "1")
    state |= {"2.weight_orig": np.full((4, 4), 3, "f4"), "2.weight_mask": mask}
    model = mnistlm.import_model(state, SPEC)
    assert (model.tensors["dense4.weight"].reshape(4, 4) == 3 * mask).all()
    assert model.model.is_pruned
