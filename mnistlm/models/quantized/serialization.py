"""Quantized weights in a model file: LAYER.weight as int8, and LAYER.scale as float32."""

import numpy as np

from mnistlm.engine import Tensors
from mnistlm.errors import InputError
from mnistlm.models.container import require_tensor
from mnistlm.models.quantized.model import QuantConfig, QuantizedModel, has_quantized_weights
from mnistlm.spec import Net, Node
from mnistlm.utils.formatting import format_list


def get_weight_range(bits: int) -> tuple[int, int]:
    """Return the lowest and the highest signed integer of `bits` bits."""
    limit = 1 << (bits - 1)
    return -limit, limit - 1


def dequantize_weights(integer_weights: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Return float32 weights. `scales` broadcasts along the first axis."""
    weights = (integer_weights.T.astype(np.float32) * scales).T.copy()
    return weights + np.float32(0)  # turns −0 into +0


def encode_weights(model: QuantizedModel) -> Tensors:
    """Return each quantized layer's int8 weights and their scales, by tensor name."""
    tensors = {}
    for layer_name, scales in model.scales.items():
        weights = model.tensors[f"{layer_name}.weight"]
        tensors[f"{layer_name}.weight"] = np.rint(weights.T / scales).T.astype(np.int8)
        tensors[f"{layer_name}.scale"] = scales
    return tensors


def decode_weights(net: Net, config: QuantConfig, tensors: Tensors) -> tuple[Tensors, Tensors]:
    """Validate a file's tensors. Return (float weights by tensor name, scales by layer name)."""
    if config.layer_params.keys() != net.nodes_by_name.keys():
        raise InputError(
            f"rounding.grids has entries for {format_list(list(config.layer_params))}; "
            f"expected one for each layer: {format_list(list(net.nodes_by_name))}"
        )
    weights = {}
    scales = {}
    for node in filter(has_quantized_weights, net.nodes):
        integer_weights = _get_integer_weights(node, tensors, config.bits)
        scales[node.name] = _get_scales(node, tensors)
        weights[f"{node.name}.weight"] = dequantize_weights(integer_weights, scales[node.name])
    return weights, scales


def _get_integer_weights(node: Node, tensors: Tensors, bits: int) -> np.ndarray:
    name = f"{node.name}.weight"
    weights = require_tensor(tensors, name, "int8", node.tensor_shapes[name])
    low, high = get_weight_range(bits)
    if weights.min() < low or weights.max() > high:
        raise InputError(
            f"{name} has weights of more than {bits} bits: expected {low} to {high}, "
            f"got {weights.min()} to {weights.max()}"
        )
    return weights


def _get_scales(node: Node, tensors: Tensors) -> np.ndarray:
    name = f"{node.name}.scale"
    shape = (node.shape[0] if node.is_matrix else 1,)
    scales = require_tensor(tensors, name, "float32", shape)
    is_valid = np.isfinite(scales) & (scales > 0)
    if not is_valid.all():
        raise InputError(f"{name} must be positive and finite, got {scales[~is_valid][0]}")
    return scales
