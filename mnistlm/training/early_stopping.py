"""`train.keep_best` and `train.early_stopping`.

Both are functions of the history alone, so resuming and rolling back need no further state.
"""

from collections.abc import Sequence

from mnistlm.datasets import VALIDATION, Dataset
from mnistlm.errors import InputError
from mnistlm.spec.schema import Train
from mnistlm.training.callbacks import Epoch


def require_validation_split(train: Train, dataset: Dataset) -> None:
    """Raise InputError if either key is set, and only test errors could guide it."""
    if train.selects_epoch and not train.validation and not dataset.validation:
        key = "train.keep_best" if train.keep_best else "train.early_stopping"
        raise InputError(
            f"{key} needs a validation split, since the test set must not select a model, and "
            "train.validation is 0. Hold out some training samples with --validation 0.1."
        )


def find_best_epoch(history: Sequence[Epoch]) -> Epoch | None:
    """Return the first epoch with the fewest validation errors, if any epoch was validated."""
    validated_epochs = (epoch for epoch in history if epoch.held_out == VALIDATION)
    return min(validated_epochs, key=lambda epoch: epoch.held_errors, default=None)


def find_kept_epoch(train: Train, history: Sequence[Epoch]) -> Epoch | None:
    """Return the epoch whose weights are the run's result; None before the first has finished."""
    best_epoch = find_best_epoch(history) if train.keep_best else None
    return best_epoch or (history[-1] if history else None)


def should_stop_early(train: Train, history: Sequence[Epoch]) -> bool:
    """Return whether `train.early_stopping` epochs have passed since the best one."""
    best_epoch = find_best_epoch(history) if train.early_stopping else None
    return best_epoch is not None and len(history) - best_epoch.epoch >= train.early_stopping
