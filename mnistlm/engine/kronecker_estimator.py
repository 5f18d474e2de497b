"""Estimates the preconditioners and the weight norms of the "kronecker-lm" optimizer."""

import threading

import numpy as np

from mnistlm.engine.hessian_estimator import HessianEstimate, HessianEstimator
from mnistlm.engine.kronecker_layout import Factor, LayerFactors, list_factors
from mnistlm.engine.runtime.samples import Samples
from mnistlm.engine.weight_layout import Tensors
from mnistlm.spec import Net

ZERO_WEIGHTS_NORM = 1.0  # stands for the norm of weights that are all zero, so that they can move

# A thread limit applies to the whole process. Without this lock, one run's estimator could lift
# the limit while another's is using LAPACK.
_LAPACK_LOCK = threading.Lock()


class KroneckerEstimator(HessianEstimator):
    """`layers` are the shapes of the factors. With none, it estimates only centers and norms."""

    def __init__(
        self, net: Net, image_size: tuple[int, int], layers: dict[str, LayerFactors]
    ) -> None:
        from threadpoolctl import ThreadpoolController

        super().__init__(net, image_size)
        self._layers = layers
        self._thread_pools = ThreadpoolController()

    def _complete_estimate(
        self, weights: Tensors, centers: Tensors, samples: Samples
    ) -> HessianEstimate:
        norms = {
            name: np.array([compute_typical_norm(weights[name])], np.float32)
            for name in list_normalized_tensors(self._net)
        }
        factors = self._compute_preconditioners(weights, samples) if self._layers else {}
        return HessianEstimate(centers, factors=factors, norms=norms)

    def _compute_preconditioners(self, weights: Tensors, samples: Samples) -> Tensors:
        moments = self._session.compute_kronecker_factors(samples, self._layers, max_passes=1)
        # The session has each gain merged into its layer, but a step is taken before the gain.
        for layer in self._net.batch_norm_gain_layers:
            factor = self._layers[layer].output
            gains = np.zeros(factor.shape[:2], np.float32)
            gains.flat[: factor.size] = weights[f"{layer}.gain"]
            moments[factor.name] *= gains[:, :, None] * gains[:, None, :]
        damping = self._net.spec.hessian.factor_damping
        with _LAPACK_LOCK, self._thread_pools.limit(limits=1, user_api="blas"):
            return {
                factor.name: compute_inverse_root(factor, moments[factor.name], damping)
                for factor in list_factors(self._layers.values())
            }


def list_normalized_tensors(net: Net) -> list[str]:
    """Return the names of the tensors that take normalized steps: all trained weights."""
    return [f"{node.name}.weight" for node in net.nodes if node.tensor_shapes and not node.frozen]


def compute_typical_norm(weight: np.ndarray) -> float:
    """Return the norm that `weight` would have if each nonzero row had the median row's norm.

    Folding batch normalization can enlarge a nearly constant channel a hundredfold, and that
    channel would dominate the plain norm.
    """
    squared_norms = np.square(weight, dtype=np.float64).reshape(len(weight), -1).sum(axis=1)
    nonzero_norms = squared_norms[squared_norms != 0]
    if not len(nonzero_norms):
        return ZERO_WEIGHTS_NORM
    return float(np.sqrt(np.median(nonzero_norms) * len(nonzero_norms)))


def compute_inverse_root(factor: Factor, blocks: np.ndarray, damping: float) -> np.ndarray:
    """Return (F / mean diagonal + damping)^(−1/2) for the value F of `factor`.

    `blocks` and the result are float32 [block, row, column]. F that is not finite gives NaN.
    """
    if not np.isfinite(blocks).all():
        return np.full_like(blocks, np.nan)
    eigenvalues, eigenvectors = np.linalg.eigh(factor.normalize(blocks.astype(np.float64)))
    scales = (eigenvalues.clip(0) + damping) ** -0.5
    return ((eigenvectors * scales[:, None]) @ eigenvectors.mT).astype(np.float32)
