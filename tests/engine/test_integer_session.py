"""The engine's integer forward pass equals plain int64 arithmetic."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.compressed_models import make_pruned_model, make_random_quantized_model
from helpers.integer_reference import compute_integer_scores
from msgspec import structs

from mnistlm.compression import least_squares
from mnistlm.engine.integer_winograd_matrices import INTEGER_TRANSFORMS
from mnistlm.models.quantized import dequantize_model

CONV = {"type": "conv", "maps": 5, "kernel": 3, "padding": 1}
OUTPUT = {"name": "out", "type": "dense", "units": 7}


@pytest.fixture(autouse=True)
def shorten_calibration(monkeypatch):
    monkeypatch.setattr(least_squares, "MIN_WINDOW_COUNT", 40)
    monkeypatch.setattr(least_squares, "WINDOWS_PER_INPUT", 0)


def make_images(model, count=27):
    """Half are black and white only, which gives the most extreme sums."""
    images = np.random.default_rng(0).integers(0, 256, (count, *model.preparation.shape), np.uint8)
    images[::2] = np.where(images[::2] > 127, 255, 0)
    return images


def assert_matches_reference(model, images):
    expected = compute_integer_scores(model, images)
    np.testing.assert_array_equal(model.predict_integer_scores(images, 2), expected)
    scores = model.predict_scores(images, 1)
    np.testing.assert_array_equal(scores.argmax(axis=1), expected.argmax(axis=1))
    for index in range(3):
        np.testing.assert_array_equal(model.predict_scores(images[[index]], 1)[0], scores[index])


def list_kernel_names(model):
    return {op.kernel.name for op in model.integer_session._batch_program.plan.tasks[0]}


@pytest.mark.parametrize("seed", range(42))
def test_random_graph_matches_reference(seed):
    model, problem = make_random_quantized_model(seed)
    assert_matches_reference(model, problem.images)


@pytest.mark.parametrize(
    ("size", "tile_side"), [([2, 2], 2), ([5, 6], 3), ([7, 11], 4), ([12, 8], 4)]
)
def test_winograd_convolution_is_exact(size, tile_side):
    wide = CONV | {"maps": 35, "activation": "linear"}
    layers = [wide, wide | {"maps": 33}, OUTPUT]
    model = make_pruned_model({"input": {"size": size}, "layers": layers}, 1, 8)
    assert_matches_reference(model, make_images(model))
    assert f"integer_winograd_input_{tile_side}" in list_kernel_names(model)


@pytest.mark.parametrize("transforms", INTEGER_TRANSFORMS.values())
def test_transformed_operands_fit_int16(transforms):
    for matrix, max_magnitude in (transforms.input, 255), (transforms.kernel, 128):
        gain = np.abs(matrix).sum(axis=1).max()
        assert gain**2 * max_magnitude <= np.iinfo(np.int16).max


def test_sums_beyond_winograd_range_are_exact():
    layers = [CONV | {"name": "A", "maps": 160}, CONV | {"name": "B", "maps": 16}, OUTPUT]
    model = make_pruned_model({"input": {"size": 8}, "layers": layers}, 1, 8)
    largest = {
        f"{name}.weight": np.ones_like(model.tensors[f"{name}.weight"])
        * 127
        * scales[:, None, None, None]
        for name, scales in model.scales.items()
        if name != "out"
    }
    layer_params = dict(model.quant_config.layer_params)
    layer_params["B"] = structs.replace(layer_params["B"], scale=100 * layer_params["B"].scale)
    config = structs.replace(model.quant_config, layer_params=layer_params)
    model = replace(model, tensors=model.tensors | largest, quant_config=config)
    assert model.layers[1].accumulator_bound > INTEGER_TRANSFORMS[4].max_output
    assert_matches_reference(model, make_images(model))
    assert "integer_winograd_input_4" not in list_kernel_names(model)


@pytest.mark.parametrize(
    "first_layers",
    [
        [CONV],
        [{"type": "max-pool", "kernel": 3, "padding": 1}],
        [{"type": "average-pool", "kernel": 3, "stride": 1, "padding": "same"}],
        [CONV | {"name": "A", "maps": 1}, {"type": "multiply", "inputs": ["input", "A"]}],
        [CONV | {"name": "A"}, {"type": "concat", "inputs": ["A", "input"]}],
    ],
)
def test_input_range_beyond_int16_is_exact(first_layers):
    spec = {"input": {"size": 6, "range": [130, 131]}, "layers": [*first_layers, OUTPUT]}
    model = make_pruned_model(spec, 1, 8)
    assert_matches_reference(model, make_images(model))


@pytest.mark.parametrize("bias", [-200.0, 30.0])
def test_saturated_scores_keep_integer_argmax(bias):
    spec = {"input": {"size": 6}, "loss": "binary-cross-entropy", "layers": [OUTPUT]}
    model = make_pruned_model(spec, 1, 8)
    model = replace(model, tensors=model.tensors | {"out.bias": np.full(7, bias, np.float32)})
    images = make_images(model)
    assert_matches_reference(model, images)
    float_scores = dequantize_model(model).predict_scores(images, 1)
    np.testing.assert_allclose(model.predict_scores(images, 1), float_scores, atol=1e-6)
