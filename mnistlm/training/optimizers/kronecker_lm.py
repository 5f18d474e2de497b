"""Normalized steps along the momentum, preconditioned by damped Kronecker factors."""

from dataclasses import replace

import numpy as np

from mnistlm.engine import (
    HessianEstimate,
    KroneckerEstimator,
    OptimizerConfig,
    Tensors,
    TrainingSession,
    list_factors,
    list_normalized_tensors,
    plan_training_factors,
)
from mnistlm.spec import Net, Spec
from mnistlm.training.optimizers.base import Optimizer, OptimizerState

RELATIVE_DECAY = 0.06  # a step removes this times the learning rate from each weight
BIAS_STEP_SIZE = 1 / 3  # Adam's learning rate for biases, shifts and gains, over `train.rate`


class KroneckerLm(Optimizer):
    """Each layer's step has `train.rate` times the norm of its weights.

    That is their initial norm, unless the layer has batch normalization. Folding rescales such a
    layer, so its norm is measured again with each estimate.
    """

    limits_estimate_cost = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._factors: Tensors = {}  # the inverse square roots, by factor name
        self._norms: Tensors = {}  # float32 [1], by the name of a weight tensor

    def get_engine_config(self, sample_count: int) -> OptimizerConfig:
        return replace(
            super().get_engine_config(sample_count),
            adam=True,
            normalized=True,
            preconditioned=self.spec.hessian.factors,
            relative_decay=RELATIVE_DECAY,
        )

    def configure_session(self, session: TrainingSession, masks: Tensors) -> None:
        step_sizes = {name: np.float32(BIAS_STEP_SIZE) * mask for name, mask in masks.items()}
        for name in list_normalized_tensors(session.net):
            step_sizes[name] = self._norms.get(name, 0) * masks[name]
        # Normalization cancels these biases. Adam would amplify their gradients' rounding errors.
        for layer in session.net.batch_norm_layers:
            if f"{layer}.bias" in step_sizes:
                step_sizes[f"{layer}.bias"][:] = 0
        session.set_step_sizes(step_sizes)
        session.set_preconditioners(self._factors)

    def create_estimator(self, net: Net, image_size: tuple[int, int]) -> KroneckerEstimator:
        layers = plan_training_factors(net) if self.spec.hessian.factors else {}
        return KroneckerEstimator(net, image_size, layers)

    def apply_estimate(self, estimate: HessianEstimate, net: Net) -> None:
        self._factors = estimate.factors
        rescaled_names = [f"{layer}.weight" for layer in net.batch_norm_layers]
        rescaled_norms = {name: estimate.norms[name] for name in rescaled_names}
        self._norms = (self._norms or estimate.norms) | rescaled_norms

    def get_state(self) -> OptimizerState:
        return {"factors": self._factors, "norms": self._norms}

    def load_state(self, state: OptimizerState) -> None:
        self._factors = state.get("factors", {})
        self._norms = state.get("norms", {})

    def get_state_masks(self, net: Net) -> OptimizerState:
        factors = list_factors(plan_training_factors(net).values())
        return {
            "factors": {factor.name: np.ones(factor.shape, bool) for factor in factors},
            "norms": {name: np.ones(1, bool) for name in list_normalized_tensors(net)},
        }
