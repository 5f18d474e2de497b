"""Layer-wise Optimal Brain Surgeon (Hassibi and Stork, 1993).

The loss's Hessian for one unit's weights is approximated by the second moments of the layer's
inputs, times one scalar: the second derivative of the loss by the unit's pre-activation.
"""

import numpy as np

from mnistlm.compression.calibration import CalibrationData
from mnistlm.compression.least_squares import UnitBatch, build_layer_regression, get_weight_matrix
from mnistlm.models import Model
from mnistlm.spec import Node
from mnistlm.utils.progress import track_progress

STEP_FRACTION = 1 / 12  # of a unit's remaining weights, removed before the rest are ranked again


def compute_saliency(
    model: Model, node: Node, ggn_diagonal: np.ndarray, calibration: CalibrationData
) -> np.ndarray:
    """Return the increase in loss from removing each weight of a convolution or dense layer.

    It assumes that the unit's less salient weights are already removed, and that its others are
    refitted. `ggn_diagonal`, the Gauss-Newton diagonal, and the result have the weights' shape.
    """
    regression = build_layer_regression(model, model, node, calibration)
    weights = get_weight_matrix(model, node)
    mask = weights != 0

    def compute_batch_costs(batch: UnitBatch) -> np.ndarray:
        return compute_removal_costs(batch.gather(weights).astype(float), batch.hessians)

    # A weight's curvature is about its unit's curvature times the mean square of its input.
    input_power = (mask * regression.input_mean_squares).sum(axis=1)
    total_curvature = (mask * ggn_diagonal.reshape(mask.shape)).sum(axis=1)
    unit_curvature = total_curvature / np.where(input_power, input_power, 1)
    costs = regression.map_batches(compute_batch_costs, mask)
    return (unit_curvature[:, None] * costs / 2).reshape(ggn_diagonal.shape)


def compute_removal_costs(weights: np.ndarray, hessians: np.ndarray) -> np.ndarray:
    """Greedily remove all of each unit's weights, and return the cost of each removal.

    Args:
        weights: [unit, slot].
        hessians: [unit, slot, slot], or [1, slot, slot] for all units.

    Returns:
        [unit, slot]: the increase in the unit's squared error, as a running maximum along its
        order of removal. Any threshold therefore selects a prefix of that order.

    The inverse Hessian of the remaining weights is the initial inverse minus factorᵀ·factor, where
    `factor` gains one Cholesky row per removed weight. Only the removed rows of it are computed.
    """
    unit_count, slot_count = weights.shape
    inverses = np.broadcast_to(np.linalg.inv(hessians), (unit_count, slot_count, slot_count))
    inverse_diagonal = inverses.diagonal(axis1=1, axis2=2).copy()
    weights = weights.copy()
    factor = np.empty((unit_count, slot_count, slot_count))
    costs = np.zeros((unit_count, slot_count))
    is_removed = np.zeros((unit_count, slot_count), bool)
    max_cost = np.zeros((unit_count, 1))
    units = np.arange(unit_count)[:, None]
    removed_count = 0
    while removed_count < slot_count:
        step_size = max(int(STEP_FRACTION * (slot_count - removed_count)), 1)
        single_costs = weights**2 / np.where(is_removed, 1, inverse_diagonal)
        single_costs[is_removed] = np.inf
        selected = np.argsort(single_costs, axis=1, kind="stable")[:, :step_size]

        downdate = factor[units, :removed_count, selected] @ factor[:, :removed_count]
        inverse_rows = inverses[units, selected] - downdate
        selected_block = np.take_along_axis(inverse_rows, selected[:, None], axis=2)
        whitening = np.linalg.inv(np.linalg.cholesky(selected_block))
        factor_rows = whitening @ inverse_rows
        factor[:, removed_count : removed_count + step_size] = factor_rows

        # Squared, each is the cost of one removal given those before it in this step.
        errors = whitening @ weights[units, selected, None]
        weights -= (errors * factor_rows).sum(axis=1)
        inverse_diagonal -= np.square(factor_rows).sum(axis=1)
        step_costs = np.maximum.accumulate(np.maximum(errors[..., 0] ** 2, max_cost), axis=1)
        costs[units, selected] = step_costs
        is_removed[units, selected] = True
        max_cost = step_costs[:, -1:]
        removed_count += step_size
    return costs


def refit_weights(
    original: Model, pruned: Model, nodes: list[Node], calibration: CalibrationData
) -> Model:
    """Refit the nonzero weights of `nodes` in `pruned` to the pre-activations of `original`.

    Layers are fitted in order, each on the outputs of the refitted layers before it.
    """
    for node in track_progress(nodes, "Refitting weights, layers", len(nodes)):
        regression = build_layer_regression(original, pruned, node, calibration)
        weights = regression.fit_weights(get_weight_matrix(pruned, node) != 0)
        pruned = regression.apply_weights(pruned, node, weights)
    return pruned
