"""The optimizers, by their name in `train.optimizer`."""

from mnistlm.spec import Spec
from mnistlm.training.optimizers.base import Optimizer, OptimizerState
from mnistlm.training.optimizers.diagonal_lm import DiagonalLm
from mnistlm.training.optimizers.first_order import Adam, Sgd
from mnistlm.training.optimizers.kronecker_lm import KroneckerLm

OPTIMIZERS: dict[str, type[Optimizer]] = {
    "diagonal-lm": DiagonalLm,
    "kronecker-lm": KroneckerLm,
    "sgd": Sgd,
    "adam": Adam,
}

__all__ = ["OPTIMIZERS", "Optimizer", "OptimizerState", "create_optimizer"]


def create_optimizer(spec: Spec) -> Optimizer:
    """Return a new optimizer of the type that `train.optimizer` names."""
    return OPTIMIZERS[spec.train.optimizer](spec)
