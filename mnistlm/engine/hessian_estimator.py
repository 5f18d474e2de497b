"""Estimates the input means and the Hessian diagonal that set the step sizes in training."""

from dataclasses import dataclass, field

import numpy as np

from mnistlm.engine.curvature_session import CurvatureSession
from mnistlm.engine.reparameterization import apply_gains, recenter_biases, to_training_curvature
from mnistlm.engine.runtime.samples import Samples
from mnistlm.engine.weight_layout import Tensors, get_center_shapes
from mnistlm.spec import Net

CENTER_SAMPLE_COUNT = 128


@dataclass(frozen=True)
class HessianEstimate:
    """What an optimizer does not use is empty."""

    centres: Tensors  # by layer: the means of its inputs
    curvature: Tensors = field(default_factory=dict)  # LeCun's diagonal, with those centers
    factors: Tensors = field(default_factory=dict)  # the inverse roots of the Kronecker factors
    norms: Tensors = field(default_factory=dict)  # float32 [1], by the name of a weight tensor


class HessianEstimator:
    """Estimates the centers. A subclass adds the curvature that its optimizer needs.

    It works on a copy of the weights, so it can run in a thread beside the training session.
    """

    def __init__(self, net: Net, image_size: tuple[int, int]) -> None:
        self._net = net
        self._center_shapes = get_center_shapes(net)
        severity = net.spec.distort.severity * net.spec.hessian.severity
        self._session = CurvatureSession(net, {}, image_size, severity, training=True)

    @np.errstate(all="ignore")  # the trainer detects divergence when it applies the estimate
    def compute_estimate(
        self, weights: Tensors, centers: Tensors, samples: Samples, severity: float
    ) -> HessianEstimate:
        """Estimate from a training session's folded `weights` and current `centers`."""
        merged_weights = apply_gains(self._net, weights)
        self._session.load_weights(merged_weights, centers, severity)
        new_centers = self._estimate_centers(samples[:CENTER_SAMPLE_COUNT])
        if new_centers:
            recentered = recenter_biases(merged_weights, centers, new_centers)
            self._session.load_weights(recentered, new_centers, severity)
        return self._complete_estimate(weights, new_centers, samples)

    def _complete_estimate(
        self, weights: Tensors, centers: Tensors, samples: Samples
    ) -> HessianEstimate:
        """The session holds `weights`, with their gains merged, and the new `centers`."""
        return HessianEstimate(centers)

    def _estimate_centers(self, samples: Samples) -> Tensors:
        if not self._center_shapes:
            return {}
        centers = {}
        for layer, inputs in self._session.compute_uncentered_inputs(samples).items():
            is_channelwise = self._center_shapes[layer][1:] == (1, 1)
            spatial_axes = (1, 2) if is_channelwise else ()
            centers[layer] = inputs.mean(axis=0).mean(axis=spatial_axes, keepdims=True)
        return centers


class DiagonalEstimator(HessianEstimator):
    """Also estimates the Hessian diagonal, by LeCun's approximation."""

    def _complete_estimate(
        self, weights: Tensors, centers: Tensors, samples: Samples
    ) -> HessianEstimate:
        diagonal = self._session.estimate_hessian_diagonal(samples)
        # Winograd's rounding error can make a value near zero slightly negative.
        diagonal = {name: np.maximum(values, 0) for name, values in diagonal.items()}
        return HessianEstimate(centers, to_training_curvature(self._net, diagonal, weights))
