"""ONNX import as a whole: pixel scale, outputs, classes, files, limits and verification."""

import numpy as np
import onnx
import pytest
from helpers.datasets import write_class_directories
from helpers.onnx_graphs import Graph, compute_logits, draw_images, list_layers
from helpers.random_networks import make_model, make_random_problem

import mnistlm
from mnistlm import InputError, Recogniser
from mnistlm.errors import RunError
from mnistlm.interop.onnx_import import fusion, model_loading


def make_classifier(*sample_shape, class_count=3, **graph_options):
    graph = Graph("N", *sample_shape, **graph_options)
    graph.add_classifier(graph.Relu(graph.add_conv("x", 2, sample_shape[0], 3, 3)), class_count)
    return graph


@pytest.mark.parametrize(
    ("options", "expected_range"),
    [({}, [0, 1]), ({"mean": 0.5, "std": 0.25}, [-2, 2]), ({"input_range": (0, 255)}, [0, 255])],
)
def test_input_range_follows_options(tmp_path, caplog, options, expected_range):
    model = make_classifier(1, 5, 5).import_model(tmp_path, **options)
    assert model.spec["input"]["range"] == expected_range
    assert ("assumed to be pixels as 0..1" in caplog.text) == (not options)
    assert model.spec["distort"]["severity"] == 0


@pytest.mark.parametrize(("dtype", "scale"), [("uint8", 0.2), ("float32", 1 / 255)])
def test_graph_that_rescales_its_input_gets_0_to_255(tmp_path, caplog, dtype, scale):
    graph = Graph("N", 5, 5, dtype=dtype)
    graph.add_classifier(graph.Mul(graph.Cast("x", to=onnx.TensorProto.FLOAT), scale))
    assert graph.import_model(tmp_path).spec["input"]["range"] == [0, pytest.approx(255 * scale)]
    assert "assumed to be pixels as 0..255" in caplog.text


def test_channel_statistics_become_frozen_layer(tmp_path):
    graph = make_classifier(3, 5, 6)
    mean, std = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
    model = graph.import_model(tmp_path, mean=mean, std=std)
    assert model.spec["layers"][0]["name"] == "normalise"
    assert model.spec["layers"][0]["frozen"]
    images = draw_images(model)
    expected = graph.evaluate(np.moveaxis((images / 255 - mean) / std, 3, 1))
    np.testing.assert_allclose(compute_logits(model, images), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("op_types", "to_scores"),
    [
        (["Softmax"], np.array),
        (["LogSoftmax"], np.exp),
        (["Softmax", "Log", "Identity"], np.exp),
        (["Sigmoid"], np.array),
        (["Tanh"], np.array),
    ],
)
def test_scores_match_final_operator(tmp_path, op_types, to_scores):
    graph = make_classifier(1, 5, 5)
    for op_type in op_types:
        getattr(graph, op_type)(graph.nodes[-1].output[0])
    model = graph.import_model(tmp_path)
    images = draw_images(model)
    expected = to_scores(graph.evaluate(images[:, None] / 255))
    np.testing.assert_allclose(model.predict(images).scores, expected, atol=1e-5)


@pytest.mark.parametrize("ends_in_pool", [False, True])
def test_single_sigmoid_output_becomes_two_classes(tmp_path, ends_in_pool):
    graph = Graph("N", 1, 5, 5)
    x = graph.add_conv("x", 1, 1, 3, 3)
    graph.Sigmoid(graph.GlobalMaxPool(x) if ends_in_pool else graph.add_classifier(x, 1))
    model = graph.import_model(tmp_path, classes=["cat", "dog"])
    images = draw_images(model)
    expected = graph.evaluate(images[:, None] / 255).ravel()
    np.testing.assert_allclose(model.predict(images).scores[:, 1], expected, atol=1e-5)


def test_float16_graph_is_imported_as_float32(tmp_path):
    model = make_classifier(1, 5, 5, dtype=np.float16).import_model(tmp_path)
    assert model.tensors["conv1.weight"].dtype == np.float32


def test_data_gives_classes_in_image_folder_order(tmp_path, mnist, caplog):
    write_class_directories(tmp_path / "data", mnist.images[:12], [1, 2, 10] * 4)
    model = make_classifier(1, 28, 28).import_model(tmp_path, data=tmp_path / "data")
    assert model.classes == ("1", "10", "2")
    assert "errors in 12 images" in caplog.text


def test_wrong_conversion_fails_verification(tmp_path, monkeypatch):
    monkeypatch.setattr(fusion, "_scale_output", lambda *arguments: None)  # loses the dense bias
    with pytest.raises(RunError, match="differ from ONNX Runtime's"):
        make_classifier(1, 5, 5).import_model(tmp_path)


def has_importable_layers(problem):
    layer_types = {node.layer_type for node in problem.net.nodes}
    return layer_types.isdisjoint({"rbf", "connections"}) and not problem.net.spec.input.deslant


@pytest.mark.parametrize("first_seed", range(0, 1000, 47))
def test_own_export_is_reimported_with_same_scores(tmp_path, first_seed):
    problems = map(make_random_problem, range(first_seed, first_seed + 47))
    problem = next(filter(has_importable_layers, problems))
    original = Recogniser(make_model(problem), 1)
    original.export(tmp_path / "net.onnx")
    imported = mnistlm.import_model(tmp_path / "net.onnx")
    assert imported.classes == original.classes
    assert imported.model.net.input_size == problem.net.input_size
    expected = list(map(problem.reference.compute_scores, problem.images))
    scores = imported.model.predict_scores(problem.images, 1)
    np.testing.assert_allclose(scores, expected, 1e-3, 1e-4)


def test_command_reimports_exported_model(run_cli_subprocess, trained_run_directory, tmp_path):
    original = mnistlm.load(trained_run_directory)
    original.export(tmp_path / "net.onnx")
    stderr = run_cli_subprocess("import", "net.onnx", "--out", "imported").stderr
    assert f"{original.evaluate('mnist').errors:,} errors in 10,000" in stderr
    layers = list_layers(mnistlm.load(tmp_path / "imported"))
    assert layers == ["conv relu", "conv relu", "dense relu", "dense"]


def save_with_external_data(directory, location=None):
    directory.mkdir()
    options = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    path = make_classifier(1, 5, 5).save(directory, **options)
    if location:
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
    return path


def test_external_data_is_loaded(tmp_path):
    model = mnistlm.import_model(save_with_external_data(tmp_path / "model"))
    expected = make_classifier(1, 5, 5).import_model(tmp_path)
    np.testing.assert_equal(model.tensors, expected.tensors)


@pytest.mark.parametrize("kind", ["relative", "absolute", "symlink"])
def test_external_data_outside_directory_is_refused(tmp_path, kind):
    outside_path = tmp_path / "other.data"
    outside_path.write_bytes(bytes(1000))
    locations = {"relative": "../other.data", "absolute": str(outside_path), "symlink": "link.data"}
    path = save_with_external_data(tmp_path / "model", locations[kind])
    (tmp_path / "model/link.data").symlink_to(outside_path)
    with pytest.raises(InputError, match="must be inside the model's directory"):
        mnistlm.import_model(path)


def test_missing_or_truncated_external_data_is_refused(tmp_path):
    path = save_with_external_data(tmp_path / "model")
    (tmp_path / "model/net.data").write_bytes(bytes(10))
    with pytest.raises(InputError, match="external data"):
        mnistlm.import_model(path)
    (tmp_path / "model/net.data").unlink()
    with pytest.raises(InputError, match=r"there is no file 'net\.data'"):
        mnistlm.import_model(path)


@pytest.mark.parametrize("spare_bytes", [-1, 1])
def test_size_limit_counts_file_with_external_data(tmp_path, monkeypatch, spare_bytes):
    path = save_with_external_data(tmp_path / "model")
    monkeypatch.setattr(model_loading, "MAX_MODEL_BYTES", path.stat().st_size + spare_bytes)
    with pytest.raises(InputError, match="the limit is"):
        mnistlm.import_model(path)


def test_oversized_constant_is_refused_before_allocation(tmp_path):
    graph = Graph("N", 4)
    graph.MatMul("x", graph.ConstantOfShape([4, 1 << 40]))
    with pytest.raises(InputError, match=r"ConstantOfShape .* the limit is"):
        graph.import_model(tmp_path)


@pytest.mark.parametrize(
    ("input_shape", "message"),
    [
        (("N", 1, "H", "W"), "a fixed size"),
        (("N", 4, 8, 8), r"1 or 3 channels .* \[4, 8, 8\]"),
        (("N", 1, 5000, 5000), "the limit is"),
    ],
)
def test_unsupported_input_is_refused(tmp_path, input_shape, message):
    graph = Graph(*input_shape)
    graph.Relu("x")
    with pytest.raises(InputError, match=message):
        graph.import_model(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spec": "mlp"}, "holds its own layers"),
        ({"input_range": (0, 1), "std": 2}, "either --input-range"),
        ({"input_range": (1, 1)}, "two different finite numbers"),
        ({"classes": "ab"}, "expected 3 classes"),
    ],
)
def test_invalid_option_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        make_classifier(1, 5, 5).import_model(tmp_path, **options)


def test_corrupted_file_is_imported_or_refused(tmp_path):
    content = make_classifier(1, 4, 4).build().SerializeToString()
    rng = np.random.default_rng(0)
    refusal_count = 0
    for index in rng.integers(len(content), size=200):
        corrupted = content[:index] + rng.bytes(1) + content[index + 1 :]
        (tmp_path / "net.onnx").write_bytes(corrupted if index % 8 else content[:index])
        try:
            mnistlm.import_model(tmp_path / "net.onnx")
        except (InputError, RunError):
            refusal_count += 1
    assert 50 < refusal_count < 200
