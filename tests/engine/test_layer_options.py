"""Layer options at geometries and values that the random nets seldom reach."""

import numpy as np
import pytest
from helpers.curvature import multiply_tensors
from helpers.gradients import compute_gradient_sum
from helpers.random_networks import assert_close, make_layer_problem

from mnistlm.engine import (
    CurvatureSession,
    InferenceSession,
    SlidingWindowSession,
    sliding_window_session,
)
from mnistlm.engine.reparameterization import recenter_biases
from mnistlm.engine.weight_layout import get_center_shapes

OUTPUT = {"type": "dense", "units": 3}
CHANNEL_COUNT = 18  # more than a vector, and not a multiple of one
STEM = {"name": "stem", "type": "conv", "maps": CHANNEL_COUNT, "kernel": 1, "activation": "tanh"}
DEPTHWISE = {"type": "conv", "maps": CHANNEL_COUNT, "groups": CHANNEL_COUNT}
LAYERS = {
    "depthwise": DEPTHWISE | {"kernel": 3, "padding": "same"},
    "strided depthwise": DEPTHWISE | {"kernel": 3, "stride": 2, "padding": "same", "bias": False},
    "large depthwise": DEPTHWISE | {"kernel": 5, "padding": 2},
    "dilated depthwise": DEPTHWISE | {"kernel": 3, "stride": 2, "dilation": [2, 3], "padding": 3},
    "depthwise with empty windows": DEPTHWISE | {"kernel": 2, "stride": 3, "padding": [3, 0, 0, 4]},
    "depthwise with constant padding": DEPTHWISE | {"kernel": 3, "padding": 1, "padding_value": -1},
    "untied depthwise": DEPTHWISE | {"kernel": 3, "bias": "untied"},
    "depth multiplier": DEPTHWISE | {"kernel": 3, "maps": 2 * CHANNEL_COUNT},
    "grouped with one output": {"type": "conv", "maps": 6, "groups": 3, "kernel": [6, 5]},
    "Winograd with constant padding": {
        "type": "conv",
        "maps": 16,
        "kernel": 3,
        "padding": [2, 0, 1, 1],
        "padding_value": -1,
    },
    "Winograd with asymmetric padding": {
        "type": "conv",
        "maps": 16,
        "kernel": 3,
        "padding": [2, 0, 1, 1],
    },
    "average with padding": {"type": "average-pool", "kernel": 3, "stride": 2, "padding": 1},
    "average without padding": {
        "type": "average-pool",
        "kernel": 3,
        "stride": 2,
        "padding": "same",
    },
    "padded maximum": {"type": "max-pool", "kernel": 3, "stride": 2, "padding": [2, 1, 1, 2]},
}


def make_problem(name, sample_count):
    return make_layer_problem(0, (6, 5), [STEM, LAYERS[name], OUTPUT], sample_count)


@pytest.mark.parametrize("name", LAYERS)
def test_scores_match_reference_in_batches_and_singly(name):
    problem = make_problem(name, sample_count=3)
    session = InferenceSession(problem.net, problem.tensors, problem.image_size)
    scores = session.evaluate(problem.samples, threads=1).scores
    expected = list(map(problem.reference.compute_scores, problem.images))
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(session.predict_single(problem.images[1])[0], scores[1])


@pytest.mark.parametrize("name", LAYERS)
def test_gradient_and_curvature_match_reference(name):
    problem = make_problem(name, sample_count=19)
    reference = problem.reference
    expected = sum(map(reference.compute_gradient, problem.images, problem.labels))
    for batch_size in (2, 19):
        gradient, _ = compute_gradient_sum(problem, batch_size)
        assert_close(gradient, reference.unflatten(expected))

    session = CurvatureSession(problem.net, problem.tensors, problem.image_size)
    for method in ("estimate_hessian_diagonal", "compute_ggn_diagonal"):
        expected = np.mean(list(map(getattr(reference, method), problem.images)), axis=0)
        assert_close(getattr(session, method)(problem.samples), reference.unflatten(expected))
    direction = reference.weights[::-1]
    samples = zip(problem.images, problem.labels, strict=True)
    expected = np.mean([reference.hessian_vector_product(direction, *pair) for pair in samples], 0)
    product = multiply_tensors(
        session.create_hessian_product, reference.unflatten(direction), problem.samples
    )
    assert_close(product, reference.unflatten(expected))


@pytest.mark.parametrize("name", LAYERS)
def test_centering_keeps_losses(name):
    problem = make_problem(name, sample_count=9)
    expected = list(map(problem.reference.compute_sample_loss, problem.images, problem.labels))
    rng = np.random.default_rng(0)
    shapes = get_center_shapes(problem.net)
    centers = {layer: rng.random(shape, np.float32) for layer, shape in shapes.items()}
    problem.tensors = recenter_biases(problem.tensors, {}, centers)
    _, losses = compute_gradient_sum(problem, 9, training=True, centers=centers)
    np.testing.assert_allclose(losses, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("activation", ["relu6", "silu"])
def test_activation_matches_reference_at_large_inputs(activation):
    problem = make_layer_problem(0, (4, 4), [STEM | {"activation": activation}, OUTPUT])
    problem.tensors["stem.weight"] *= 40
    problem.tensors["dense2.weight"] /= 10
    assert problem.tensors["stem.weight"].max() > 12
    reference = problem.reference
    expected = sum(map(reference.compute_gradient, problem.images, problem.labels))
    gradient, _ = compute_gradient_sum(problem, 5)
    assert_close(gradient, reference.unflatten(expected))


@pytest.mark.parametrize("training_width", [40, 41])
def test_sliding_windows_match_whole_line_with_same_padding(training_width, monkeypatch):
    layers = [
        {"name": "A", "type": "conv", "maps": 4, "kernel": 3, "stride": 2, "padding": "same"},
        {
            "name": "B",
            "type": "conv",
            "maps": 4,
            "groups": 4,
            "kernel": 2,
            "dilation": [1, 3],
            "padding": "same",
        },
        {
            "name": "C",
            "type": "average-pool",
            "input": "A",
            "kernel": 3,
            "stride": 1,
            "padding": "same",
        },
        {"name": "D", "type": "multiply", "inputs": ["B", "C"]},
        {"type": "concat", "inputs": ["A", "D"]},
        {"type": "max-pool", "kernel": 3, "stride": 2, "padding": "same"},
        {"type": "conv", "maps": 4, "kernel": [2, 1]},
    ]
    problem = make_layer_problem(0, (8, 200), layers, sample_count=1, loss="ctc")
    (line,) = problem.images
    expected = problem.reference.compute_scores(line).reshape(-1, 4)
    monkeypatch.setattr(sliding_window_session, "WINDOW_WIDTHS", (32, 48))
    session = SlidingWindowSession(problem.net.with_width(training_width), problem.tensors)
    (frames,) = session.predict_frames([line], threads=1)
    # The last two frames also see the window's padding.
    np.testing.assert_allclose(frames[: len(expected) - 2], expected[:-2], rtol=1e-4, atol=1e-6)
