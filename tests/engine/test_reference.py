"""The float64 reference against finite differences, before the engine is compared with it."""

import numpy as np
import pytest
from helpers.random_networks import make_random_problem


@pytest.mark.parametrize("seed", range(15))
def test_reference_gradient_matches_finite_differences(seed):
    problem = make_random_problem(seed)
    reference = problem.reference
    image = problem.images[0]
    label = problem.labels[0]
    gradient = reference.compute_gradient(image, label)
    for indices in reference.weight_indices.values():
        step = np.zeros_like(gradient)
        step[indices] = 1e-7 * np.random.default_rng(seed).normal(size=indices.shape)
        above = reference.compute_sample_loss(image, label, weights=reference.weights + step)
        below = reference.compute_sample_loss(image, label, weights=reference.weights - step)
        assert gradient @ step == pytest.approx((above - below) / 2, rel=1e-5, abs=1e-13)


@pytest.mark.parametrize("seed", [0, 2, 5])
def test_reference_diagonal_estimate_is_exact_for_last_layer(seed):
    problem = make_random_problem(seed)
    reference = problem.reference
    exact = reference.unflatten(reference.compute_ggn_diagonal(problem.images[0]))
    estimate = reference.unflatten(reference.estimate_hessian_diagonal(problem.images[0]))
    np.testing.assert_allclose(estimate["out.weight"], exact["out.weight"], rtol=1e-6)
