"""The extreme eigenvalues and the spectral density of a curvature matrix."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from mnistlm.curvature import lanczos
from mnistlm.curvature.matrices import CurvatureMatrix, GGNMatrix
from mnistlm.curvature.parameter_vector import ParameterVectorizer
from mnistlm.curvature.session import create_curvature_session, select_random_samples
from mnistlm.engine import Tensors
from mnistlm.errors import InputError
from mnistlm.models import Model
from mnistlm.utils.formatting import format_list
from mnistlm.utils.progress import ProgressLogger

MAX_BASIS_BYTES = 4 << 30
DENSITY_PROBE_COUNT = 3
DENSITY_STEP_COUNT = 50
# The Gaussian kernel that smooths a density: its σ, as a fraction of the spectrum's width, and the
# margin that the curve has at each end, in σ.
KERNEL_BANDWIDTH = 0.008
CURVE_MARGIN = 5

# The budget of `estimate_coarse_density`.
COARSE_PROBE_COUNT = 2
COARSE_STEP_COUNT = 24
COARSE_SAMPLE_COUNTS = (16, 32, 64, 128, 256)
COARSE_MAX_CONNECTIONS = 1 << 27  # samples × the network's connections


@dataclass(frozen=True)
class SpectralDensity:
    """A discrete approximation of the distribution of a matrix's eigenvalues."""

    values: list[float]  # quadrature nodes, ascending
    shares: list[float]  # the fraction of all eigenvalues that each node represents
    size: int  # the number of eigenvalues

    def __repr__(self) -> str:
        limits = f"{self.values[0]:.4g} to {self.values[-1]:.4g}"
        return f"SpectralDensity(of {self.size:,} eigenvalues, {limits})"

    def curve(self, points: int = 400) -> tuple[np.ndarray, np.ndarray]:
        """Return `points` evenly spaced eigenvalues and the smoothed density, whose area is 1."""
        low = self.values[0]
        high = self.values[-1]
        sigma = KERNEL_BANDWIDTH * ((high - low) or abs(high) or 1)
        grid = np.linspace(low - CURVE_MARGIN * sigma, high + CURVE_MARGIN * sigma, points)
        kernels = np.exp(-np.square((grid[:, None] - self.values) / sigma) / 2)
        return grid, kernels @ self.shares / (sigma * np.sqrt(2 * np.pi))


@dataclass(frozen=True)
class Spectrum:
    """A matrix's extreme eigenpairs. The fields but the last are keys of `hessian --json`."""

    matrix: str  # "gauss-newton" or "hessian"
    eigenvalues: list[float]  # the largest, descending
    smallest_eigenvalues: list[float]  # descending; empty for the Gauss-Newton matrix
    eigenvalue_layer: str | None  # None for the whole network
    trace: float  # always of the Gauss-Newton matrix
    largest_stable_rate: float | None  # 2 / λmax, for full-batch gradient descent on these samples
    density: SpectralDensity | None
    eigenvectors: Tensors = field(repr=False)  # [eigenvalue, *shape], in the order of both lists

    def __repr__(self) -> str:
        values = [f"{value:.4g}" for value in self.eigenvalues + self.smallest_eigenvalues]
        return f"Spectrum({self.matrix}: {format_list(values)})"


@dataclass(frozen=True)
class SpectrumConfig:
    """The part of the spectrum to compute.

    Attributes:
        eigenvalues: How many of the largest to compute, and of an indefinite matrix also how many
            of the smallest.
        layer: Restricts the matrix to this layer's diagonal block.
        density: Whether to estimate the spectral density. None leaves that to the method.
    """

    eigenvalues: int = 0
    layer: str | None = None
    density: bool | None = None


def validate_spectrum_config(config: SpectrumConfig, matrix: CurvatureMatrix) -> None:
    """Raise InputError if `config` asks for more than the matrix has, or than fits in memory."""
    count = config.eigenvalues
    if count < 0:
        raise InputError(f"eigenvalues must be >= 0, got {count}")
    if count == 0:
        if config.layer is not None:
            raise InputError(
                f"layer='{config.layer}' applies only to eigenvalues, got eigenvalues=0"
            )
        return
    end_count = 1 if matrix.is_positive_semidefinite else 2
    max_count = matrix.size // end_count
    if count > max_count:
        raise InputError(f"eigenvalues must be at most {max_count:,}, got {count:,}")
    vector_bytes = matrix.size * np.dtype(np.float32).itemsize
    if vector_bytes * lanczos.get_basis_capacity(count * end_count) > MAX_BASIS_BYTES:
        raise InputError(
            f"eigenvalues={count:,} for {matrix.size:,} weights exceeds the limit of "
            f"{MAX_BASIS_BYTES >> 30} GB of memory; request fewer, or choose one --layer"
        )


def compute_spectrum(
    matrix: CurvatureMatrix, config: SpectrumConfig, ggn_diagonal: Tensors
) -> Spectrum:
    """Compute what a validated `config` asks for. The exact `ggn_diagonal` gives the trace."""
    largest_count = config.eigenvalues
    smallest_count = 0 if matrix.is_positive_semidefinite else largest_count
    density = None
    with _track_products(matrix, "Computing eigenvalues, products") as matvec:
        eigenpairs = lanczos.compute_extreme_eigenpairs(
            matvec, matrix.size, largest_count, smallest_count
        )
        if config.density:
            density = _estimate_density(
                matvec, matrix.size, DENSITY_PROBE_COUNT, DENSITY_STEP_COUNT
            )
    lower_bound = 0 if matrix.is_positive_semidefinite else -np.inf
    eigenvalues = eigenpairs.values.clip(lower_bound).tolist()
    eigenvectors = [matrix.vectorizer.unflatten(vector) for vector in eigenpairs.vectors]
    return Spectrum(
        matrix=matrix.name,
        eigenvalues=eigenvalues[:largest_count],
        smallest_eigenvalues=eigenvalues[largest_count:],
        eigenvalue_layer=config.layer,
        trace=float(matrix.vectorizer.flatten(ggn_diagonal).sum(dtype=float)),
        largest_stable_rate=2 / eigenvalues[0] if eigenvalues[0] > 0 else None,
        density=density,
        eigenvectors={
            name: np.stack([eigenvector[name] for eigenvector in eigenvectors])
            for name in matrix.vectorizer.shapes
        },
    )


@dataclass(frozen=True)
class CoarseDensity:
    """The result of `estimate_coarse_density`."""

    density: SpectralDensity
    sample_count: int

    @property
    def largest_eigenvalue(self) -> float:
        return self.density.values[-1]


def estimate_coarse_density(model: Model, images: np.ndarray, threads: int) -> CoarseDensity | None:
    """Estimate the Gauss-Newton spectral density on a small budget, as is enough for a plot.

    A larger network uses fewer of the `images`. Returns None if the curvature on them is zero, or
    overflows float32.
    """
    max_count = COARSE_MAX_CONNECTIONS / model.net.connection_count
    sample_count = max(
        (count for count in COARSE_SAMPLE_COUNTS if count <= max_count),
        default=min(COARSE_SAMPLE_COUNTS),
    )
    samples = select_random_samples(images, sample_count, seed=0)
    session = create_curvature_session(model, distort=False, threads=threads)
    matrix = GGNMatrix(session, samples, ParameterVectorizer(model.trainable_masks))
    product_count = COARSE_PROBE_COUNT * COARSE_STEP_COUNT
    with _track_products(matrix, "Estimating the spectrum, products", product_count) as matvec:
        density = _estimate_density(matvec, matrix.size, COARSE_PROBE_COUNT, COARSE_STEP_COUNT)
    estimate = CoarseDensity(density, len(samples))
    return estimate if 0 < estimate.largest_eigenvalue < np.inf else None


def _estimate_density(
    matvec: lanczos.Matvec, size: int, probe_count: int, step_count: int
) -> SpectralDensity:
    nodes, weights = lanczos.estimate_spectral_density(matvec, size, probe_count, step_count)
    return SpectralDensity(nodes.tolist(), weights.tolist(), size)


@contextmanager
def _track_products(
    matrix: CurvatureMatrix, description: str, total: int | None = None
) -> Iterator[lanczos.Matvec]:
    """Yield a `matrix.matvec` that logs progress, with BLAS limited to one thread meanwhile.

    Idle BLAS threads would spin on the cores that the engine's workers need.
    """
    from threadpoolctl import threadpool_limits

    progress = ProgressLogger(description, total)

    def matvec(vector: np.ndarray) -> np.ndarray:
        progress.advance()
        return matrix.matvec(vector)

    with threadpool_limits(1, "blas"):
        yield matvec
