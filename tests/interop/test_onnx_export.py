"""ONNX export, checked with ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers.compressed_models import make_random_quantized_model
from helpers.random_networks import Problem, make_model, make_net, make_random_problem

import mnistlm
from mnistlm import Recogniser
from mnistlm.interop.onnx_export import run_onnx, serialize_onnx, serialize_verified_onnx
from mnistlm.models import Ensemble
from mnistlm.spec.wiring import Wiring


@pytest.mark.parametrize("seed", range(30))
def test_onnx_scores_match_reference(seed):
    problem = make_random_problem(seed)
    expected = list(map(problem.reference.compute_scores, problem.images))
    content, _ = serialize_verified_onnx(make_model(problem))
    np.testing.assert_allclose(run_onnx(content, problem.images), expected, 1e-3, 1e-5)


def test_very_sparse_wiring_is_exported_as_gather():
    rng = np.random.default_rng(0)
    column_ranges = (0, 300), (-1, 400), (0, 50)
    links = np.stack([rng.integers(*bounds, 900) for bounds in column_ranges], axis=1)
    layers = [{"name": "L", "type": "connections", "file": "-"}, {"type": "dense", "units": 3}]
    net = make_net({"input": {"size": 20}, "layers": layers}, {"L": Wiring(links.astype("i4"))})
    tensors = {
        name: (rng.normal(0, 0.2, mask.shape) * mask).astype("f4")
        for name, mask in net.masks.items()
    }
    model = make_model(Problem(net, tensors, np.zeros((1, 20, 20)), None))
    content, agreement = serialize_verified_onnx(model)
    assert b"Gather" in content
    assert agreement.gap < 1e-5


def test_ensemble_scores_are_mean_of_members(
    trained_run_directory, small_spec_path, digits_npz_path, mnist
):
    first = mnistlm.load(trained_run_directory)
    second = mnistlm.train(small_spec_path, data=digits_npz_path, seed=1)
    ensemble = Ensemble((first.model, second.model))
    images = mnist.images[:50]
    expected = (first.predict(images).scores + second.predict(images).scores) / 2
    np.testing.assert_allclose(Recogniser(ensemble).predict(images).scores, expected, atol=1e-6)
    content = serialize_onnx(ensemble)
    np.testing.assert_allclose(run_onnx(content, images), expected, atol=1e-5)
    metadata = onnxruntime.InferenceSession(content).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == list("0123456789")


@pytest.mark.parametrize("seed", range(21))
def test_quantized_graph_matches_integer_network(seed):
    model, problem = make_random_quantized_model(seed)
    content = serialize_onnx(model)
    onnx.checker.check_model(content)
    expected = model.predict_scores(problem.images, 1)
    gaps = np.abs(run_onnx(content, problem.images) - expected).max(axis=1)
    assert np.median(gaps) < 0.01 * max(np.abs(expected).max(), 1)


@pytest.mark.parametrize(("bits", "weight_type"), [(8, "uint8"), (4, "int8")])
def test_quantized_graph_has_integer_weights_and_reports_true_gap(
    bits, weight_type, trained_run_directory, tmp_path
):
    model = mnistlm.load(trained_run_directory).quantize(bits)
    summary = model.export(tmp_path / "net.onnx")
    content = (tmp_path / "net.onnx").read_bytes()
    graph = onnx.load_from_string(content).graph
    arrays = map(onnx.numpy_helper.to_array, graph.initializer)
    assert {array.dtype.name for array in arrays if array.ndim > 1} == {weight_type}
    assert "QuantizeLinear" in {node.op_type for node in graph.node}
    images = model.load_split().images
    gaps = np.abs(run_onnx(content, images) - model.predict(images).scores)
    assert summary["patterns"] == len(images)
    assert summary["differing_labels"] == 0
    assert summary["gap"] == pytest.approx(gaps.max())
    assert summary["gap"] < 0.02
