"""Optimizers that need no curvature."""

from dataclasses import replace

from mnistlm.engine import OptimizerConfig
from mnistlm.training.optimizers.base import Optimizer


class Sgd(Optimizer):
    """Stochastic gradient descent with momentum."""


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015), with `train.momentum` as β₁."""

    def get_engine_config(self, sample_count: int) -> OptimizerConfig:
        return replace(super().get_engine_config(sample_count), adam=True)
