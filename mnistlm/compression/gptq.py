"""Rounds a unit's weights one at a time, while the others compensate for the error.

This is Optimal Brain Surgeon's update in a fixed order, as in GPTQ (Frantar et al., 2022),
followed by coordinate descent.
"""

import numpy as np

from mnistlm.compression.least_squares import LayerRegression, UnitBatch
from mnistlm.models.quantized.serialization import get_weight_range

COORDINATE_DESCENT_PASSES = 2


def round_weights(
    weights: np.ndarray,
    mask: np.ndarray,
    candidate_scales: np.ndarray,
    bits: int,
    regression: LayerRegression,
) -> tuple[np.ndarray, np.ndarray]:
    """Round each unit's weights, at the scale that minimizes its pre-activation's squared error.

    Args:
        weights: [unit, input].
        mask: bool [unit, input]. Weights stay zero where it is False.
        candidate_scales: [unit, candidate].
        bits: Per weight.
        regression: Gives the Hessians of the layer.

    Returns:
        (integer-valued weights [unit, input], scales [unit]).
    """

    def round_batch(batch: UnitBatch) -> np.ndarray:
        units = batch.index[0][:, 0]
        scaled_weights = batch.gather(weights)[:, None] / candidate_scales[units, :, None]
        rounded = _round_with_compensation(scaled_weights, batch.hessians, bits)
        return rounded.transpose(0, 2, 1)

    # [unit, input, candidate]
    candidates = regression.map_batches(round_batch, mask, candidate_scales.shape[1:])
    squared_errors = np.zeros(candidate_scales.shape)
    for block in regression.blocks:
        index = block.units, block.columns
        dequantized = (candidates[index] * candidate_scales[block.units, None]).transpose(0, 2, 1)
        residuals = dequantized - weights[index][:, None]
        squared_errors[block.units] += (residuals @ block.hessian * residuals).sum(axis=2)
    units = np.arange(len(weights))
    best_candidates = squared_errors.argmin(axis=1)
    return candidates[units, :, best_candidates], candidate_scales[units, best_candidates]


def get_rounding_range(bits: int) -> tuple[int, int]:
    """Return the lowest and the highest rounded weight. TFLite's int8 weights exclude −128."""
    low, high = get_weight_range(bits)
    return max(low, -np.iinfo(np.int8).max), high


def _round_with_compensation(weights: np.ndarray, hessians: np.ndarray, bits: int) -> np.ndarray:
    """Round `weights` [unit, candidate, slot], which are already divided by their scales."""
    low, high = get_rounding_range(bits)
    slot_count = weights.shape[2]
    residuals = np.zeros_like(weights)  # weights − rounded weights

    # With hessian = U·Uᵀ and U upper triangular, the error is |residuals·U|². Its term for each
    # slot depends only on the slots up to that one, so each is minimized in turn.
    upper = np.linalg.cholesky(hessians[:, ::-1, ::-1])[:, ::-1, ::-1]
    coefficients = np.ascontiguousarray((upper / upper.diagonal(axis1=1, axis2=2)[:, None]).mT)
    for slot in range(slot_count):
        compensation = (residuals[..., :slot] @ coefficients[:, slot, :slot, None])[..., 0]
        optimum = weights[..., slot] + compensation
        residuals[..., slot] = weights[..., slot] - np.rint(optimum).clip(low, high)

    # Coordinate descent: move each weight to its best integer, given all the others.
    coefficients = hessians / hessians.diagonal(axis1=1, axis2=2)[..., None]
    for _ in range(COORDINATE_DESCENT_PASSES):
        for slot in range(slot_count):
            compensation = (residuals @ coefficients[:, slot, :, None])[..., 0]
            optimum = weights[..., slot] - residuals[..., slot] + compensation
            residuals[..., slot] = weights[..., slot] - np.rint(optimum).clip(low, high)
    return np.rint(weights - residuals)
