"""The interface between the trainer and an optimizer."""

from typing import ClassVar

import numpy as np

from mnistlm.engine import (
    HessianEstimate,
    HessianEstimator,
    OptimizerConfig,
    Tensors,
    TrainingSession,
)
from mnistlm.spec import Net, Spec

OptimizerState = dict[str, Tensors]  # groups of tensors, under their names in a checkpoint


class Optimizer:
    """Configures the engine's fused update, and owns whatever it estimates about the net.

    The defaults are those of SGD with momentum. The engine holds the buffers that change at every
    step: the velocity and Adam's second moments.
    """

    # Whether estimates are made more often than once an epoch only where that costs little: fewer
    # than `hessian.per_epoch` on a small dataset, and with batch normalization folded on as few
    # samples as the estimate has.
    limits_estimate_cost: ClassVar[bool] = False

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def get_engine_config(self, sample_count: int) -> OptimizerConfig:
        """Return the update rule. The L1 and L2 penalties are divided among `sample_count`."""
        train = self.spec.train
        return OptimizerConfig(
            momentum=train.momentum,
            l1=train.l1 / sample_count,
            l2=train.l2 / sample_count,
            asynchronous=train.asynchronous,
        )

    def compute_step_sizes(self, masks: Tensors, curvature: Tensors) -> Tensors:
        """Return each parameter's factor on the learning rate, which is 0 outside `masks`."""
        return {name: mask.astype(np.float32) for name, mask in masks.items()}

    def configure_session(self, session: TrainingSession, masks: Tensors) -> None:
        """Give the session what follows from the optimizer's state, whenever that has changed."""
        session.set_step_sizes(self.compute_step_sizes(masks, {}))

    def create_estimator(self, net: Net, image_size: tuple[int, int]) -> HessianEstimator | None:
        """Return what the background thread is to run, or None if no estimate is needed."""
        if self.spec.uses_centering:
            return HessianEstimator(net, image_size)
        return None

    def apply_estimate(self, estimate: HessianEstimate, net: Net) -> None:
        """Update the optimizer's state from a result of its estimator."""

    def get_state(self) -> OptimizerState:
        """Return the tensors to checkpoint. They must not be modified in place afterwards."""
        return {}

    def load_state(self, state: OptimizerState) -> None:
        """Restore a result of `get_state`. A missing group has its initial value."""

    def get_state_masks(self, net: Net) -> OptimizerState:
        """Return a mask for each tensor of the state, by which a checkpoint is validated."""
        return {}

    def get_curvature(self) -> Tensors:
        """Return the Hessian diagonal in use, for the metrics log; empty if there is none."""
        return {}
