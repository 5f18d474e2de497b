"""Stochastic diagonal Levenberg-Marquardt (LeCun and others, 1998)."""

import numpy as np

from mnistlm.engine import (
    DiagonalEstimator,
    HessianEstimate,
    Tensors,
    TrainingSession,
    get_training_masks,
)
from mnistlm.spec import Net, Spec
from mnistlm.training.optimizers.base import Optimizer, OptimizerState

RELATIVE_DAMPING = 0.1  # times the mean curvature of a layer's weights
MIN_DAMPING = 1e-12  # a saturated layer has no curvature at all
TARGET_TRACE = 48_000  # Σ step size × curvature, at which the default learning rate suits


class DiagonalLm(Optimizer):
    """Each parameter's step size is 1 / (curvature + damping)."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._curvature: Tensors = {}

    def compute_step_sizes(self, masks: Tensors, curvature: Tensors) -> Tensors:
        if not curvature:  # no step is taken before the first estimate
            return {}
        damping = self.spec.hessian.damping
        if isinstance(damping, str):
            return _compute_relative_step_sizes(masks, curvature)
        return {
            name: mask / (curvature[name] + np.float32(damping)) for name, mask in masks.items()
        }

    def configure_session(self, session: TrainingSession, masks: Tensors) -> None:
        session.set_step_sizes(self.compute_step_sizes(masks, self._curvature))

    def create_estimator(self, net: Net, image_size: tuple[int, int]) -> DiagonalEstimator:
        return DiagonalEstimator(net, image_size)

    def apply_estimate(self, estimate: HessianEstimate, net: Net) -> None:
        self._curvature = estimate.curvature

    def get_state(self) -> OptimizerState:
        return {"curvature": self._curvature}

    def load_state(self, state: OptimizerState) -> None:
        self._curvature = state.get("curvature", {})

    def get_state_masks(self, net: Net) -> OptimizerState:
        return {"curvature": get_training_masks(net)}

    def get_curvature(self) -> Tensors:
        return self._curvature


def _compute_relative_step_sizes(masks: Tensors, curvature: Tensors) -> Tensors:
    """Return step sizes that do not depend on the scale of a layer's inputs, or of the loss.

    With the diagonal alone, every weight would correct the whole error by itself. So the steps
    are scaled to `TARGET_TRACE`, which is divided among the layers in proportion to the square
    root of their weight counts.
    """
    names_by_layer: dict[str, list[str]] = {}  # the weight tensor comes first
    for name in masks:
        names_by_layer.setdefault(name.rpartition(".")[0], []).append(name)
    layer_shares = {}
    for layer, (weight_name, *_) in names_by_layer.items():
        is_frozen = not curvature[weight_name].any()
        layer_shares[layer] = 0.0 if is_frozen else np.sqrt(np.count_nonzero(masks[weight_name]))
    trace_per_share = TARGET_TRACE / max(sum(layer_shares.values()), 1)
    step_sizes: Tensors = {}
    for layer, names in names_by_layer.items():
        diagonals = {name: curvature[name] * masks[name] for name in names}
        weight_count = max(np.count_nonzero(masks[names[0]]), 1)
        mean_curvature = diagonals[names[0]].sum(dtype=float) / weight_count
        damping = np.float32(RELATIVE_DAMPING * mean_curvature + MIN_DAMPING)
        inverses = {name: masks[name] / (diagonals[name] + damping) for name in names}
        trace = sum((inverses[name] * diagonals[name]).sum(dtype=float) for name in names)
        scale = np.float32(trace_per_share * max(layer_shares[layer], 1) / max(trace, 1))
        step_sizes |= {name: inverse * scale for name, inverse in inverses.items()}
    return step_sizes
