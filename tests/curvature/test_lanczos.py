"""The Lanczos solvers, against dense float64 eigendecompositions."""

import numpy as np
import pytest

from mnistlm.curvature.lanczos import (
    MIN_BASIS_CAPACITY,
    compute_extreme_eigenpairs,
    estimate_spectral_density,
)


def make_symmetric_matrix(eigenvalues, seed):
    size = len(eigenvalues)
    basis, _ = np.linalg.qr(np.random.default_rng(seed).standard_normal((size, size)))
    return (basis * eigenvalues) @ basis.T


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [7, 300])
def test_extreme_eigenpairs_match_dense_solver(size, seed):
    eigenvalues = np.sort(np.random.default_rng(seed).normal(0, 1, size))[::-1]
    matrix = make_symmetric_matrix(eigenvalues, seed)
    eigenpairs = compute_extreme_eigenpairs(matrix.astype("f4").dot, size, 3, 2)
    assert eigenpairs.values == pytest.approx([*eigenvalues[:3], *eigenvalues[-2:]], rel=1e-3)
    expected_products = eigenpairs.values[:, None] * eigenpairs.vectors
    np.testing.assert_allclose(eigenpairs.vectors @ matrix, expected_products, atol=5e-3)


def test_clustered_eigenvalues_converge_after_restart():
    diagonal = np.linspace(1, 0, 800, dtype="f4")
    products = []

    def matvec(vector):
        products.append(diagonal * vector)
        return products[-1]

    eigenpairs = compute_extreme_eigenpairs(matvec, len(diagonal), 4)
    assert len(products) > MIN_BASIS_CAPACITY
    assert eigenpairs.values == pytest.approx(diagonal[:4], rel=1e-3)


def test_repeated_eigenvalue_is_found_with_its_multiplicity():
    eigenvalues = np.concatenate([np.full(5, 3.0), 0.8 ** np.arange(145)])
    matrix = make_symmetric_matrix(eigenvalues, seed=0).astype("f4")
    eigenpairs = compute_extreme_eigenpairs(matrix.dot, len(matrix), 7)
    assert eigenpairs.values == pytest.approx(eigenvalues[:7], rel=1e-3)


def test_spectral_density_matches_eigenvalue_moments():
    """For a diagonal matrix, Rademacher probes add no variance."""
    diagonal = np.random.default_rng(0).normal(1, 1, 500).astype("f4")
    nodes, weights = estimate_spectral_density(
        lambda vector: diagonal * vector, 500, probe_count=2, step_count=30
    )
    for power in range(6):
        assert weights @ nodes**power == pytest.approx(np.mean(diagonal**power), rel=1e-4)
