"""Optimal Brain Surgeon, against least squares solved from scratch."""

import numpy as np
import pytest
from helpers.compressed_models import make_random_model

from mnistlm.compression import least_squares, obs
from mnistlm.compression.calibration import CalibrationData


def compute_min_error(removed_indices, weights, hessian):
    """Return the lowest squared error that is possible with some weights set to zero."""
    free_indices = np.setdiff1d(np.arange(len(weights)), removed_indices)
    free_hessian = hessian[np.ix_(free_indices, free_indices)]
    refitted = np.zeros_like(weights)
    refitted[free_indices] = np.linalg.solve(free_hessian, (hessian @ weights)[free_indices])
    return (refitted - weights) @ hessian @ (refitted - weights)


def test_removal_costs_match_greedy_least_squares():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(3, 9, 20))
    all_weights = rng.normal(size=(3, 9))
    hessians = inputs @ inputs.mT
    all_costs = obs.compute_removal_costs(all_weights, hessians)
    for costs, weights, hessian in zip(all_costs, all_weights, hessians, strict=True):
        removed, remaining = [], list(range(9))
        max_increase = 0
        while remaining:
            error = compute_min_error(removed, weights, hessian)
            increases = [
                compute_min_error([*removed, index], weights, hessian) - error
                for index in remaining
            ]
            removed.append(remaining.pop(np.argmin(increases)))
            max_increase = max(max_increase, min(increases))
            assert costs[removed[-1]] == pytest.approx(max_increase)


def test_batched_removal_costs_bound_total_error():
    rng = np.random.default_rng(1)
    inputs = rng.normal(size=(1, 90, 200))
    weights = rng.normal(size=(4, 90))
    hessians = inputs @ inputs.mT
    total_errors = (weights @ hessians[0] * weights).sum(axis=1)
    ratios = obs.compute_removal_costs(weights, hessians).sum(axis=1) / total_errors
    assert ratios.min() >= 1
    assert ratios.max() < 1.5


@pytest.mark.parametrize("max_block_size", [800, 7])
@pytest.mark.parametrize("seed", range(1, 9))
def test_refit_preserves_unpruned_model(seed, max_block_size, monkeypatch):
    monkeypatch.setattr(least_squares, "MAX_BLOCK_SIZE", max_block_size)
    monkeypatch.setattr(least_squares, "MIN_WINDOW_COUNT", 100)
    model, problem = make_random_model(seed)
    nodes = [node for node in model.net.nodes if node.is_matrix]
    refitted = obs.refit_weights(model, model, nodes, CalibrationData(problem.images, 0, 1))
    scores = refitted.predict_scores(problem.images, 1)
    np.testing.assert_allclose(scores, model.predict_scores(problem.images, 1), 1e-3, 1e-4)
