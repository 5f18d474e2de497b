"""Converts between the weights that training updates and those of a plain network.

Input centering: a layer computes w·(x − c) + b′ in place of w·x + b. The function is the same. But
inputs with a common mean couple all the weights of a unit, which a diagonal approximation of the
Hessian cannot represent. Subtracting the mean makes the Hessian much closer to diagonal.

Batch normalization: a layer computes gain · (z − mean) / std + shift from its pre-activations z.
That is invariant to each channel's bias and to the scale of its weights. Folding sets those two so
that the layer computes the same function with fixed statistics, without disturbing training.
"""

from math import prod

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.weight_layout import Tensors
from mnistlm.spec import Net

# A channel with less variance is constant. It is not rescaled, or every fold would enlarge it.
MIN_FOLDED_VARIANCE = 1e-10


def _align_to_outputs(values: np.ndarray, tensor: np.ndarray) -> np.ndarray:
    """Reshape `values` [output channel] to broadcast along the first axis of `tensor`."""
    return values.reshape(-1, *[1] * (tensor.ndim - 1))


def _scale_outputs(weight: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return weight * _align_to_outputs(factors, weight)


def recenter_biases(tensors: Tensors, old_centers: Tensors, new_centers: Tensors) -> Tensors:
    """Return `tensors` with the biases that keep the function when the centers change.

    Centers are keyed by layer name. A missing layer has centers of zero.
    """
    recentered = dict(tensors)
    for layer in old_centers.keys() | new_centers.keys():
        center_change = new_centers.get(layer, 0) - old_centers.get(layer, 0)
        weight = tensors[f"{layer}.weight"]
        bias = tensors[f"{layer}.bias"]
        # [group, output of the group, input of the group, tap]; a dense layer is one group.
        center_change = np.reshape(center_change, (-1, 1, weight.shape[1], 1))
        grouped = weight.reshape(len(center_change), -1, weight.shape[1], prod(weight.shape[2:]))
        terms = grouped * center_change
        bias_change = terms.reshape(len(weight), -1).sum(axis=1, dtype=np.float64)
        recentered[f"{layer}.bias"] = (bias + _align_to_outputs(bias_change, bias)).astype(
            np.float32
        )
    return recentered


def fold_moments(tensors: Tensors, centers: Tensors, moments: Tensors) -> Tensors:
    """Return `tensors` with batch normalization folded into the weights and biases.

    `moments` holds each layer's [block, channel, (mean, variance)], measured without centering.
    A trained gain and its shift stay separate, since the gain may pass through zero.
    """
    folded = recenter_biases(tensors, centers, {})
    for layer, block_moments in moments.items():
        mean, variance = block_moments.mean(axis=0, dtype=np.float64).T
        inverse_std = (variance + abi.BATCH_NORM_EPSILON) ** -0.5
        scale = np.where(variance < MIN_FOLDED_VARIANCE, 1, inverse_std)
        shift = 0 if f"{layer}.gain" in tensors else tensors[f"{layer}.shift"]
        weight = _scale_outputs(tensors[f"{layer}.weight"], scale)
        bias = (tensors[f"{layer}.bias"] - mean) * scale + shift
        folded[f"{layer}.weight"] = weight.astype(np.float32)
        folded[f"{layer}.bias"] = bias.astype(np.float32)
    return recenter_biases(folded, {}, centers)


def apply_gains(net: Net, tensors: Tensors) -> Tensors:
    """Return folded `tensors` with each trained gain and its shift merged into their layer."""
    merged = dict(tensors)
    for layer in net.batch_norm_gain_layers:
        gain = tensors[f"{layer}.gain"]
        merged[f"{layer}.weight"] = _scale_outputs(tensors[f"{layer}.weight"], gain)
        merged[f"{layer}.bias"] = tensors[f"{layer}.bias"] * gain + tensors[f"{layer}.shift"]
    return merged


def to_model_tensors(net: Net, tensors: Tensors, centers: Tensors) -> Tensors:
    """Convert a training session's folded weights and centers to the tensors of a model file."""
    plain = recenter_biases(apply_gains(net, tensors), centers, {})
    return {name: plain[name] for name in net.masks}


def to_training_curvature(net: Net, diagonal: Tensors, tensors: Tensors) -> Tensors:
    """Convert the Hessian diagonal of `apply_gains(net, tensors)` to that of `tensors`.

    A shift has the curvature of the merged bias. So has a gain, since its input has variance 1.
    """
    converted = dict(diagonal)
    for layer in net.batch_norm_layers:
        converted[f"{layer}.shift"] = diagonal[f"{layer}.bias"]
    for layer in net.batch_norm_gain_layers:
        converted[f"{layer}.gain"] = diagonal[f"{layer}.bias"]
        squared_gain = np.square(tensors[f"{layer}.gain"])
        converted[f"{layer}.weight"] = _scale_outputs(diagonal[f"{layer}.weight"], squared_gain)
    return converted
