"""Lanczos methods for a symmetric matrix that is available only as matrix-vector products."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mnistlm.errors import RunError

Matvec = Callable[[np.ndarray], np.ndarray]  # float32 [size] -> float32 [size]

# Bound on a residual norm, relative to its eigenvalue. The eigenvalue's error is about its square.
RESIDUAL_TOLERANCE = 1e-3
# Resolution of float32 products, relative to the eigenvalue of largest magnitude.
FLOAT32_NOISE_FLOOR = 3e-6
# Eigenvalues within this relative distance may be copies of one repeated eigenvalue.
MULTIPLICITY_TOLERANCE = 1e-3
MIN_BASIS_CAPACITY = 100
BASIS_VECTORS_PER_EIGENPAIR = 6
INITIAL_BLOCK_SIZE = 2
MAX_RESTART_COUNT = 100


@dataclass(frozen=True)
class Eigenpairs:
    """Eigenvalues in descending order, with their eigenvectors."""

    values: np.ndarray  # [pair]
    vectors: np.ndarray  # [pair, size], each of unit norm


def get_basis_capacity(eigenpair_count: int) -> int:
    """Return the maximum number of basis vectors stored to compute `eigenpair_count` pairs."""
    return max(MIN_BASIS_CAPACITY, BASIS_VECTORS_PER_EIGENPAIR * eigenpair_count)


def compute_extreme_eigenpairs(
    matvec: Matvec, size: int, largest_count: int, smallest_count: int = 0
) -> Eigenpairs:
    """Compute the largest and smallest eigenpairs of a symmetric `size` × `size` matrix.

    The method is thick-restart block Lanczos, which needs fewer products than LOBPCG at the same
    residuals, and yields both ends of the spectrum from one basis. A block of b vectors finds at
    most b copies of a repeated eigenvalue, so the block size doubles whenever b copies are found.

    Raises:
        RunError: If the residuals do not converge within `MAX_RESTART_COUNT` restarts.
    """
    eigenpair_count = largest_count + smallest_count
    solver = _BlockLanczos(matvec, size, largest_count, smallest_count)
    solver.grow_block(min(INITIAL_BLOCK_SIZE, eigenpair_count))
    while True:
        eigenpairs = solver.iterate_until_converged()
        found_all_copies = _get_max_multiplicity(eigenpairs.values) < solver.block_size
        if found_all_copies or solver.block_size >= eigenpair_count or solver.spans_whole_space:
            return eigenpairs
        solver.grow_block(min(2 * solver.block_size, eigenpair_count))


def _get_max_multiplicity(eigenvalues: np.ndarray) -> int:
    """Return the size of the largest cluster of numerically equal eigenvalues."""
    noise = FLOAT32_NOISE_FLOOR * abs(eigenvalues).max()
    is_copy = np.isclose(eigenvalues, eigenvalues[:, None], MULTIPLICITY_TOLERANCE, noise)
    return int(is_copy.sum(axis=1).max())


class _BlockLanczos:
    """An orthonormal Krylov basis V, and the projection V A Vᵀ of the matrix A onto it."""

    def __init__(self, matvec: Matvec, size: int, largest_count: int, smallest_count: int) -> None:
        self.block_size = 0
        self._matvec = matvec
        self._size = size
        self._largest_count = largest_count
        self._smallest_count = smallest_count
        self._eigenpair_count = largest_count + smallest_count
        self._capacity = min(get_basis_capacity(self._eigenpair_count), size)
        self._basis = np.zeros((self._capacity, size), np.float32)
        self._basis_count = 0  # rows of `_basis` in use
        self._projection = np.zeros((self._capacity, self._capacity))
        # The last block's products, orthogonalized against the basis. They form the next block.
        self._residual_block = np.zeros((0, size), np.float32)
        self._step_count = 0  # since the block last grew
        self._min_step_count = 0
        self._rng = np.random.default_rng(0)

    @property
    def spans_whole_space(self) -> bool:
        return self._basis_count == self._size

    def grow_block(self, block_size: int) -> None:
        """Add random directions to the block, and give them as many steps as the last ones had."""
        shape = (block_size - self.block_size, self._size)
        directions = self._rng.standard_normal(shape, np.float32)
        self._residual_block = np.vstack([self._residual_block, directions])
        self.block_size = block_size
        self._min_step_count = self._step_count
        self._step_count = 0

    def iterate_until_converged(self) -> Eigenpairs:
        """Extend the basis until the requested Ritz pairs meet `RESIDUAL_TOLERANCE`."""
        restart_count = 0
        while restart_count < MAX_RESTART_COUNT:
            self._extend_basis()
            ritz_values, coefficients = self._solve_projection()
            indices = self._select_extremes(self._largest_count, self._smallest_count)
            if self._has_converged(ritz_values, coefficients, indices):
                vectors = coefficients[indices] @ self._basis[: self._basis_count]
                return Eigenpairs(ritz_values[indices], vectors)
            is_full = self._basis_count + self.block_size > self._capacity
            if is_full and self._capacity < self._size:
                self._restart(ritz_values, coefficients)
                restart_count += 1
        raise RunError(
            f"{self._eigenpair_count:,} eigenvalues did not converge in {MAX_RESTART_COUNT} "
            "restarts; request fewer eigenvalues, or use more samples"
        )

    def _solve_projection(self) -> tuple[np.ndarray, np.ndarray]:
        """Return descending Ritz values [pair], and their vectors' coordinates [pair, basis]."""
        count = self._basis_count
        values, vectors = np.linalg.eigh(self._projection[:count, :count])
        return values[::-1], vectors[:, ::-1].T.astype(np.float32)

    def _select_extremes(self, largest_count: int, smallest_count: int) -> np.ndarray:
        """Return the indices of the first and last Ritz pairs."""
        indices = np.arange(self._basis_count)
        return indices[(indices < largest_count) | (indices >= self._basis_count - smallest_count)]

    def _has_converged(
        self, ritz_values: np.ndarray, coefficients: np.ndarray, indices: np.ndarray
    ) -> bool:
        """Return whether the Ritz pairs at `indices` are accurate enough."""
        if self.spans_whole_space:
            return True
        if len(indices) < self._eigenpair_count or self._step_count < self._min_step_count:
            return False
        # Only the last block's products leave the basis, so they determine the residuals.
        block_start = self._basis_count - len(self._residual_block)
        weights = coefficients[indices, block_start:].astype(float)
        gram = (self._residual_block @ self._residual_block.T).astype(float)
        residual_norms = np.sqrt(np.einsum("ij,jk,ik->i", weights, gram, weights).clip(0))
        noise = FLOAT32_NOISE_FLOOR * abs(ritz_values).max()
        tolerances = RESIDUAL_TOLERANCE * abs(ritz_values[indices]) + noise
        return bool((residual_norms <= tolerances).all())

    def _extend_basis(self) -> None:
        """Append the residual block to the basis, and multiply it by the matrix."""
        self._step_count += 1
        start = self._basis_count
        product_rows = []
        for vector in self._residual_block[: self._capacity - start]:
            self._basis[self._basis_count] = self._orthonormalize(vector)
            product_rows.append(self._matvec(self._basis[self._basis_count]))
            self._basis_count += 1
        stop = self._basis_count
        basis = self._basis[:stop]
        products = np.array(product_rows)
        inner_products = products @ basis.T
        self._projection[start:stop, :stop] = inner_products
        self._projection[:stop, start:stop] = inner_products.T
        self._residual_block = products - inner_products @ basis

    def _orthonormalize(self, vector: np.ndarray) -> np.ndarray:
        """Apply iterated Gram-Schmidt. A vector in the basis's span becomes a random direction."""
        basis = self._basis[: self._basis_count]
        while True:
            norm_before = np.linalg.norm(vector)
            vector = vector - (basis @ vector) @ basis
            norm_after = np.linalg.norm(vector)
            if norm_after > norm_before / 2:  # cancellation has not amplified rounding errors
                return vector / norm_after
            if not norm_after > FLOAT32_NOISE_FLOOR * norm_before:  # also true for NaN
                vector = self._rng.standard_normal(self._size, np.float32)

    def _restart(self, ritz_values: np.ndarray, coefficients: np.ndarray) -> None:
        """Shrink the basis to half its capacity, keeping the Ritz vectors at the requested ends."""
        vectors_per_pair = self._capacity // 2 / self._eigenpair_count
        indices = self._select_extremes(
            int(vectors_per_pair * self._largest_count),
            int(vectors_per_pair * self._smallest_count),
        )
        count = len(indices)
        self._basis[:count] = coefficients[indices] @ self._basis[: self._basis_count]
        self._projection[:count, :count] = np.diag(ritz_values[indices])
        self._basis_count = count


def estimate_spectral_density(
    matvec: Matvec, size: int, probe_count: int, step_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the eigenvalue distribution of a symmetric `size` × `size` matrix.

    The method is stochastic Lanczos quadrature (Golub and Welsch, 1969; Ghorbani and others, 2019),
    with `probe_count` Rademacher vectors and at most `step_count` products for each.

    Returns:
        The quadrature nodes in ascending order, and their weights, which sum to 1.
    """
    rng = np.random.default_rng(0)
    nodes_by_probe = []
    weights_by_probe = []
    for _ in range(probe_count):
        probe = rng.choice(np.array([-1, 1], np.float32), size) / np.float32(np.sqrt(size))
        tridiagonal = _tridiagonalize(matvec, probe, min(step_count, size))
        ritz_values, ritz_vectors = np.linalg.eigh(tridiagonal)
        nodes_by_probe.append(ritz_values)
        weights_by_probe.append(ritz_vectors[0] ** 2 / probe_count)
    nodes = np.concatenate(nodes_by_probe)
    order = np.argsort(nodes)
    return nodes[order], np.concatenate(weights_by_probe)[order]


def _tridiagonalize(matvec: Matvec, vector: np.ndarray, max_step_count: int) -> np.ndarray:
    """Run the Lanczos recurrence from a unit `vector`. Return the tridiagonal's lower triangle."""
    diagonal: list[float] = []
    off_diagonal = [0.0]
    previous = np.zeros_like(vector)
    for _ in range(max_step_count):
        product = matvec(vector)
        alpha = np.float32(product @ vector)
        residual = product - alpha * vector - np.float32(off_diagonal[-1]) * previous
        beta = float(np.linalg.norm(residual))
        diagonal.append(float(alpha))
        off_diagonal.append(beta)
        if beta <= FLOAT32_NOISE_FLOOR * max(map(abs, diagonal)):  # an invariant subspace
            break
        previous = vector
        vector = residual / np.float32(beta)
    return np.diag(diagonal) + np.diag(off_diagonal[1:-1], -1)
