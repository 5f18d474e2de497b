"""Winograd convolutions, sparse inputs and bfloat16 products, against the float64 reference."""

import numpy as np
import pytest
from helpers.curvature import multiply_tensors
from helpers.gradients import compute_gradient_sum
from helpers.random_networks import (
    Problem,
    are_weights_identical,
    assert_close,
    make_net,
    make_random_problem,
    make_random_tensors,
    train_model,
)
from scipy.signal import correlate2d

from mnistlm.engine import (
    CurvatureSession,
    InferenceSession,
    OptimizerConfig,
    format_plan,
    get_center_shapes,
    trains_in_bfloat16,
)
from mnistlm.engine.compiler import conv_winograd, cost_model, dense_sparse_input
from mnistlm.engine.reparameterization import recenter_biases
from mnistlm.engine.target import Target
from mnistlm.engine.winograd_matrices import (
    OUTPUT_TILE_SIZES,
    make_filter_matrix,
    make_input_matrix,
    make_output_matrix,
)
from mnistlm.spec import PRESETS, apply_settings, load_net

WINOGRAD_SIZES = [(kernel, tile) for kernel, tiles in OUTPUT_TILE_SIZES.items() for tile in tiles]


@pytest.fixture(params=WINOGRAD_SIZES, ids=str)
def winograd_problem(request, monkeypatch):
    """A problem whose convolutions are all forced to use one tile size, in many small chunks."""
    kernel_size, tile_size = request.param
    rng = np.random.default_rng([kernel_size, tile_size])

    def choose_tile(node, *_):
        return tile_size if node.layer_type == "conv" else 0

    def make_conv(name, maps, **options):
        padding = rng.integers(kernel_size // 2 - 1, kernel_size // 2 + 2, 2).tolist()
        geometry = {"maps": maps, "kernel": kernel_size, "padding": padding}
        return {"name": name, "type": "conv", **geometry, **options}

    monkeypatch.setattr(cost_model, "_choose_winograd_tile", choose_tile)
    monkeypatch.setattr(conv_winograd, "CHUNK_BYTES", 1)
    layers = [
        make_conv("A", 3, activation="tanh"),
        make_conv("B", 10, connect={"fan_in": 2}),
        make_conv("C", 3),
        {"type": "max-pool", "kernel": 3},
        {"name": "out", "type": "dense", "units": 3},
    ]
    size = rng.integers(9, 14, 2).tolist()
    train = {"epochs": 2, "batch_size": 20}
    net = make_net({"input": {"size": size}, "layers": layers, "train": train})
    assert sum("Winograd" in line for line in format_plan(net, OptimizerConfig())) == 3
    images = rng.integers(0, 256, (21, *size), np.uint8)
    return Problem(net, make_random_tensors(rng, net.masks), images, rng.integers(0, 3, 21))


def assert_training_ignores_thread_count(problem):
    assert are_weights_identical(train_model(problem, 1).tensors, train_model(problem, 3).tensors)


@pytest.mark.parametrize(("r", "m"), WINOGRAD_SIZES)
def test_winograd_matrices_compute_cross_correlation(r, m):
    n = m + r - 1
    rng = np.random.default_rng([r, m])
    tile = rng.normal(size=(n, n))
    kernel = rng.normal(size=(r, r))
    a = make_output_matrix(m, n)
    g = make_filter_matrix(r, n)
    b = make_input_matrix(n).T
    actual = a.T @ ((g @ kernel @ g.T) * (b.T @ tile @ b)) @ a
    np.testing.assert_allclose(actual, correlate2d(tile, kernel, "valid"), atol=1e-9)


def test_winograd_scores_match_reference(winograd_problem):
    problem = winograd_problem
    session = InferenceSession(problem.net, problem.tensors, problem.image_size)
    scores = session.evaluate(problem.samples, threads=2).scores
    expected = list(map(problem.reference.compute_scores, problem.images))
    np.testing.assert_allclose(scores, expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(session.predict_single(problem.images[3])[0], scores[3])


def test_winograd_derivatives_match_reference(winograd_problem):
    problem = winograd_problem
    reference = problem.reference
    gradient, _ = compute_gradient_sum(problem, batch_size=21)
    expected = sum(map(reference.compute_gradient, problem.images, problem.labels))
    assert_close(gradient, reference.unflatten(expected), tolerance=2e-4)

    session = CurvatureSession(problem.net, problem.tensors, problem.image_size, training=True)
    diagonal = session.estimate_hessian_diagonal(problem.samples)
    expected = np.mean(list(map(reference.estimate_hessian_diagonal, problem.images)), axis=0)
    assert_close(diagonal, reference.unflatten(expected), tolerance=2e-4)


def assert_products_match_reference(problem, tolerance):
    reference = problem.reference
    flat = reference.weights * np.random.default_rng(0).normal(size=len(reference.weights))
    direction = reference.unflatten(flat)
    session = CurvatureSession(problem.net, problem.tensors, problem.image_size, threads=2)
    samples = list(zip(problem.images, problem.labels, strict=True))
    ggn_products = [reference.ggn_vector_product(flat, image) for image in problem.images]
    hessian_products = [reference.hessian_vector_product(flat, *sample) for sample in samples]
    for create_product, expected in (
        (session.create_ggn_product, ggn_products),
        (session.create_hessian_product, hessian_products),
    ):
        actual = multiply_tensors(create_product, direction, problem.samples)
        assert_close(actual, reference.unflatten(np.mean(expected, axis=0)), tolerance)


def test_winograd_curvature_products_match_reference(winograd_problem):
    assert_products_match_reference(winograd_problem, tolerance=2e-4)


@pytest.mark.parametrize(
    ("unit_count", "sample_count", "channel_count"), [(385, 12, 1), (400, 37, 3), (461, 140, 1)]
)
def test_products_that_skip_zero_inputs_match_reference(
    unit_count, sample_count, channel_count, monkeypatch
):
    emit = dense_sparse_input.SparseGemm.emit
    sparse_gemms = []
    monkeypatch.setattr(
        dense_sparse_input.SparseGemm,
        "emit",
        lambda *arguments: (sparse_gemms.append(arguments), emit(*arguments)),
    )
    layers = [
        {"type": "dense", "units": unit_count, "activation": "tanh", "bias": channel_count == 1},
        {"type": "dense", "units": 3},
    ]
    net = make_net({"input": {"size": [7, 9], "channels": channel_count}, "layers": layers})
    rng = np.random.default_rng(unit_count)
    shape = (sample_count + 2, 6, 9, channel_count)
    images = (rng.integers(0, 256, shape) * (rng.random(shape) < 0.15)).astype(np.uint8).squeeze()
    images[0] = 0
    images[1] = 9
    labels = rng.integers(0, 3, len(images))
    problem = Problem(net, make_random_tensors(rng, net.masks), images, labels)
    assert_products_match_reference(problem, tolerance=1e-4)
    assert sparse_gemms


def test_winograd_centering_matches_direct_convolution(winograd_problem):
    problem = winograd_problem
    rng = np.random.default_rng(0)
    shapes = get_center_shapes(problem.net)
    centers = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    problem.tensors = recenter_biases(problem.tensors, {}, centers)
    # A batch of one always trains with direct convolutions.
    direct, _ = compute_gradient_sum(problem, 1, training=True, centers=centers)
    winograd, _ = compute_gradient_sum(problem, 21, training=True, centers=centers)
    assert_close(winograd, direct, tolerance=3e-4)


def test_winograd_training_ignores_thread_count(winograd_problem):
    assert_training_ignores_thread_count(winograd_problem)


@pytest.mark.parametrize("seed", range(24))
def test_bfloat16_gradient_is_within_rounding_error_of_reference(seed):
    problem = make_random_problem(seed, 37, train={"precision": "bfloat16"})
    # Rounding would flip some ReLUs, so they are replaced. It still changes some pools' argmax.
    relu_layers = [node.name for node in problem.net.nodes if "relu" in node.activation]
    settings = {f"layers.{name}.activation": "tanh" for name in relu_layers}
    problem.net = apply_settings(problem.net, settings)
    has_max_pool = any(node.layer_type == "max-pool" for node in problem.net.nodes)

    rng_keys = problem.samples.compute_rng_keys()
    expected = sum(
        map(problem.reference.compute_gradient, problem.images, problem.labels, rng_keys)
    )
    gradient, _ = compute_gradient_sum(problem, batch_size=20)
    actual = np.concatenate([tensor.ravel() for tensor in gradient.values()])
    relative_error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    assert relative_error > 1e-5  # so bfloat16 was used
    assert relative_error < (0.1 if has_max_pool else 0.02)


def test_bfloat16_training_ignores_thread_count():
    train = {"precision": "bfloat16", "epochs": 2}
    assert_training_ignores_thread_count(make_random_problem(1, 200, train=train))


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_auto_precision_selects_bfloat16_only_for_direct_convolutions(has_bfloat16, monkeypatch):
    monkeypatch.setattr(Target, "has_bfloat16", has_bfloat16)
    assert trains_in_bfloat16(load_net("simard", {"train.precision": "auto"})) == has_bfloat16
    assert not any(trains_in_bfloat16(load_net(preset)) for preset in PRESETS)
