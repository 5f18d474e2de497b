"""The engine's outputs, gradients and curvature on random nets, against the float64 reference."""

from functools import partial

import numpy as np
import pytest
from helpers.curvature import multiply_tensors
from helpers.gradients import compute_gradient_sum
from helpers.random_networks import assert_close, make_random_problem

from mnistlm.engine import CurvatureSession, InferenceSession
from mnistlm.spec.layers import LAYER_TYPES

SEEDS = range(48)


def test_random_nets_cover_every_layer_type():
    nodes = [node for seed in SEEDS for node in make_random_problem(seed).net.nodes]
    layer_types = [node.layer_type for node in nodes]
    assert set(layer_types) == set(LAYER_TYPES)
    assert layer_types.count("add") > 10


@pytest.mark.parametrize(
    "has_option",
    [
        lambda node: node.is_depthwise,
        lambda node: node.groups > 1 and not node.is_depthwise,
        lambda node: node.window_size != node.kernel,
        lambda node: node.is_matrix and not node.has_bias,
        lambda node: node.has_untied_bias,
        lambda node: node.padding_value and any(node.padding),
        lambda node: not node.padding.is_symmetric,
        lambda node: node.layer_type == "max-pool" and any(node.padding),
        lambda node: node.layer_type == "multiply" and len(set(node.input_shapes)) == 2,
        lambda node: node.activation == "relu6",
        lambda node: node.activation == "silu",
    ],
)
def test_random_nets_cover_layer_option(has_option):
    assert any(has_option(node) for seed in SEEDS for node in make_random_problem(seed).net.nodes)


@pytest.mark.parametrize("seed", SEEDS)
def test_scores_and_losses_match_reference(seed):
    problem = make_random_problem(seed)
    reference = problem.reference
    session = InferenceSession(problem.net, problem.tensors, problem.image_size)
    result = session.evaluate(problem.samples, threads=2)
    expected_scores = list(map(reference.compute_scores, problem.images))
    expected_losses = list(map(reference.compute_sample_loss, problem.images, problem.labels))
    np.testing.assert_allclose(result.scores, expected_scores, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(result.losses, expected_losses, rtol=1e-4, atol=1e-5)
    np.testing.assert_array_equal(result.predictions, result.scores.argmax(axis=1))
    np.testing.assert_array_equal(session.predict_single(problem.images[1])[0], result.scores[1])


@pytest.mark.parametrize("seed", SEEDS)
def test_gradient_with_dropout_matches_reference_at_any_batch_size(seed):
    problem = make_random_problem(seed, sample_count=37)
    reference = problem.reference
    rng_keys = problem.samples.compute_rng_keys()
    expected = sum(map(reference.compute_gradient, problem.images, problem.labels, rng_keys))
    for batch_size in (1, 2, 7, 20, 64):
        gradient, _ = compute_gradient_sum(problem, batch_size)
        assert_close(gradient, reference.unflatten(expected))


@pytest.mark.parametrize("seed", SEEDS)
def test_curvature_matches_reference(seed):
    problem = make_random_problem(seed, sample_count=19 if seed < 10 else 3)
    reference = problem.reference
    samples = problem.samples
    session = CurvatureSession(problem.net, problem.tensors, problem.image_size, threads=2)
    noise = np.random.default_rng(seed).normal(size=len(reference.weights))
    flat_direction = reference.weights * noise
    direction = reference.unflatten(flat_direction)
    # GELU's far tail has an absolute error of 1e-7, which is a large relative one.
    has_gelu = any(node.activation == "gelu" for node in problem.net.nodes)

    def assert_is_mean(actual, function, *more_arguments):
        expected = np.mean(list(map(function, problem.images, *more_arguments)), axis=0)
        assert_close(actual, reference.unflatten(expected), 1e-3 if has_gelu else 1e-4)

    assert_is_mean(session.compute_gradient(samples), reference.compute_gradient, problem.labels)
    assert_is_mean(session.estimate_hessian_diagonal(samples), reference.estimate_hessian_diagonal)
    assert_is_mean(session.compute_ggn_diagonal(samples), reference.compute_ggn_diagonal)
    assert_is_mean(
        multiply_tensors(session.create_ggn_product, direction, samples),
        partial(reference.ggn_vector_product, flat_direction),
    )
    assert_is_mean(
        multiply_tensors(session.create_hessian_product, direction, samples),
        partial(reference.hessian_vector_product, flat_direction),
        problem.labels,
    )


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_diagonal_estimate_applies_dropout_in_training_mode(seed):
    problem = make_random_problem(seed, train={"centre": False})
    reference = problem.reference
    session = CurvatureSession(problem.net, problem.tensors, problem.image_size, training=True)
    rng_keys = problem.samples.compute_rng_keys()
    per_sample = list(map(reference.estimate_hessian_diagonal, problem.images, rng_keys))
    expected = reference.unflatten(np.mean(per_sample, axis=0))
    assert_close(session.estimate_hessian_diagonal(problem.samples), expected)


@pytest.mark.parametrize("seed", [0, 4, 5])
def test_randomized_ggn_diagonal_is_unbiased(seed):
    problem = make_random_problem(seed, sample_count=3000)
    session = CurvatureSession(problem.net, problem.tensors, problem.image_size, threads=2)
    from_one_pass = session.compute_ggn_diagonal(problem.samples, 1)
    assert_close(from_one_pass, session.compute_ggn_diagonal(problem.samples), tolerance=0.2)


@pytest.mark.parametrize("kind", ["ggn", "hessian"])
@pytest.mark.parametrize("seed", SEEDS[::2])
def test_cache_budget_is_respected_and_changes_no_product(seed, kind):
    problem = make_random_problem(seed, sample_count=300)
    session = CurvatureSession(problem.net, problem.tensors, problem.image_size, threads=2)
    masks = problem.net.masks
    create_product = partial(getattr(session, f"create_{kind}_product"), problem.samples, masks)
    size = sum(mask.sum() for mask in masks.values())
    vectors = np.random.default_rng(seed).normal(size=(3, size))
    cached = create_product()
    expected = list(map(cached.multiply, vectors))
    for cache_bytes in (0, cached.cached_bytes * 2 // 3):
        product = create_product(cache_bytes)
        np.testing.assert_array_equal(list(map(product.multiply, vectors)), expected)
        assert cache_bytes / 3 <= product.cached_bytes <= cache_bytes
