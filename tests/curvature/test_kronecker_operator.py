"""`curvature_operator(method="kronecker")` and its damped inverse."""

import numpy as np
import pytest
from helpers.kronecker import compute_output_factor, multiply_kronecker
from helpers.random_networks import (
    Problem,
    assert_close,
    make_model,
    make_net,
    make_random_problem,
    make_random_tensors,
)

from mnistlm import InputError, Recogniser
from mnistlm.curvature import kronecker


def create_operator(problem):
    return Recogniser(make_model(problem)).curvature_operator(problem.images, method="kronecker")


def make_problem(layers, sample_count, **sections):
    rng = np.random.default_rng(0)
    net = make_net({"input": {"size": 5}, "layers": layers, **sections})
    images = rng.integers(0, 256, (sample_count, 5, 5), np.uint8)
    return Problem(net, make_random_tensors(rng, net.masks), images, None)


@pytest.fixture(params=[1024, 16], ids=["whole", "block-diagonal"])
def max_block_size(request, monkeypatch):
    monkeypatch.setattr(kronecker, "MAX_BLOCK_SIZE", request.param)


@pytest.mark.parametrize(
    ("layers", "sample_count", "loss"),
    [
        ([{"type": "dense", "units": 6}, {"type": "dense", "units": 4}], 1, "cross-entropy"),
        ([{"type": "dense", "units": 4}], 9, "squared-error"),
        ([{"type": "conv", "maps": 3, "kernel": 3, "stride": 2}], 9, "squared-error"),
    ],
    ids=["one sample", "linear dense layer", "linear convolution"],
)
def test_blocks_equal_gauss_newton_where_factorization_is_exact(layers, sample_count, loss):
    problem = make_problem(layers, sample_count, loss=loss)
    reference = problem.reference
    ggn = reference.compute_ggn(problem.images)
    expected = np.zeros_like(ggn)
    for indices in reference.weight_indices.values():
        block = np.ix_(indices.ravel(), indices.ravel())
        expected[block] = ggn[block]
    actual = create_operator(problem) @ np.eye(len(ggn))
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.max())


@pytest.mark.parametrize("seed", range(6))
def test_product_is_that_of_exposed_factors(seed, max_block_size, monkeypatch):
    # With fewer passes than the loss Hessian has root columns, the diagonal is only estimated.
    monkeypatch.setattr(kronecker, "MAX_BACKWARD_PASSES", 64)
    problem = make_random_problem(seed, sample_count=3)
    reference = problem.reference
    operator = create_operator(problem)
    direction = make_random_tensors(np.random.default_rng(seed), problem.net.masks)
    diagonal = np.mean(list(map(reference.compute_ggn_diagonal, problem.images)), axis=0)
    expected = reference.unflatten(diagonal * operator.flatten(direction))
    for node in filter(lambda node: node.is_matrix, problem.net.nodes):
        factors = [
            matrix @ np.eye(matrix.shape[0])
            for name, matrix in operator.factors.items()
            if name.startswith(f"{node.name}.")
        ]
        weight = f"{node.name}.weight"
        expected[weight] = multiply_kronecker(factors, direction[weight]) * node.masks[weight]
        if node.has_bias and not node.has_untied_bias:
            expected[f"{node.name}.bias"] = factors[0] @ direction[f"{node.name}.bias"]
    assert_close(operator.unflatten(operator @ operator.flatten(direction)), expected, 1e-3)


def test_output_factor_matches_reference():
    problem = make_random_problem(0, sample_count=3)
    expected = compute_output_factor(problem.reference, "out", problem.images)
    np.testing.assert_allclose(create_operator(problem).factors["out.output"], expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_inverse_solves_damped_system(seed, max_block_size):
    problem = make_random_problem(seed)
    operator = create_operator(problem)
    vector = operator.flatten(make_random_tensors(np.random.default_rng(seed), problem.net.masks))
    solution = operator.inverse(damping=0.1) @ vector
    np.testing.assert_allclose(operator @ solution + 0.1 * solution, vector, atol=1e-3)


@pytest.mark.parametrize("damping", [0, -1, np.inf, np.nan])
def test_inverse_rejects_invalid_damping(damping):
    operator = create_operator(make_problem([{"type": "dense", "units": 4}], 2))
    with pytest.raises(InputError, match="damping must be positive"):
        operator.inverse(damping)
