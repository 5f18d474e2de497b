"""Post-training quantization: 8-bit activations, and weights of 8, 4 or 2 bits."""

from dataclasses import replace
from typing import cast, get_args

import numpy as np

from mnistlm.compression.calibration import CalibrationData
from mnistlm.compression.gptq import get_rounding_range, round_weights
from mnistlm.compression.least_squares import build_layer_regression, get_weight_matrix
from mnistlm.errors import InputError
from mnistlm.models import Model
from mnistlm.models.operations import Operation, lower_node
from mnistlm.models.quantized import QuantConfig, QuantizedModel, dequantize_model
from mnistlm.models.quantized.layers import (
    MAX_CHANNEL_MULTIPLIER,
    compute_output_scales,
    has_logit_output,
)
from mnistlm.models.quantized.model import Bits, has_quantized_weights
from mnistlm.models.quantized.quant_params import (
    ACTIVATIONS,
    LOGIT_LEVELS,
    QuantParams,
    choose_shift,
    quantize_activation,
)
from mnistlm.models.quantized.serialization import dequantize_weights
from mnistlm.spec import INPUT, Node
from mnistlm.utils.progress import track_progress

RANGE_SAMPLE_COUNT = 1024  # samples that calibrate the range of each layer's pre-activations
# By bits: the candidate weight scales, as fractions of the smallest scale that clips no weight.
SCALE_FRACTIONS = {8: np.ones(1), 4: np.linspace(0.55, 1, 10), 2: np.linspace(0.25, 0.8, 12)}
MAX_INTEGER_BIAS = 1 << 24  # sets a lower bound on each weight scale


def validate_bits(bits: int) -> Bits:
    """Raise InputError unless the C export can pack weights of `bits` bits into bytes."""
    if bits not in get_args(Bits):
        raise InputError(f"expected 8, 4 or 2 bits, got {bits}")
    return cast(Bits, int(bits))


def quantize_model(model: Model, bits: Bits, calibration: CalibrationData) -> QuantizedModel:
    """Quantize a classifier, layer by layer.

    Each layer is fitted to its original pre-activations, from the outputs of the quantized layers
    before it. Weights that are zero stay zero.
    """
    original = dequantize_model(model)
    layer_params = _calibrate_activations(original, calibration)
    output_scales = compute_output_scales(original.net, layer_params)
    nodes = list(filter(has_quantized_weights, original.net.nodes))
    rounded = original
    weight_scales = {}
    for node in track_progress(nodes, "Rounding weights, layers", len(nodes)):
        input_scale = output_scales[node.inputs[0]]
        scale_ratio = layer_params[node.name].scale / input_scale
        if node.is_matrix:
            regression = build_layer_regression(original, rounded, node, calibration)
            mask = get_weight_matrix(original, node) != 0
            weights = regression.fit_weights(mask)
            max_targets = np.abs(regression.target_means).reshape(len(weights), -1).max(axis=1)
            min_scales = max_targets / (input_scale * MAX_INTEGER_BIAS)
            candidates = _list_candidate_scales(weights, bits, min_scales, scale_ratio)
            integer_weights, scales = round_weights(weights, mask, candidates, bits, regression)
            weights = dequantize_weights(integer_weights, scales)
            rounded = regression.apply_weights(rounded, node, weights)
        else:
            rounded, scales = _round_to_nearest(rounded, node, bits, scale_ratio)
        weight_scales[node.name] = scales
    return QuantizedModel.from_model(rounded, QuantConfig(bits, layer_params), weight_scales)


def _calibrate_activations(model: Model, calibration: CalibrationData) -> dict[str, QuantParams]:
    """Return the quantization parameters of each layer's pre-activations, by layer name."""
    net = model.net
    operations = [lower_node(model, node) for node in net.nodes]
    ranges = _measure_ranges(model, operations, calibration)
    layer_params: dict[str, QuantParams] = {}
    for operation, (low, high) in zip(operations, ranges, strict=True):
        node = operation.node
        input_name = node.inputs[0]
        if has_logit_output(net, node):
            params = QuantParams.from_range(0, max(-low, high), LOGIT_LEVELS)
        elif operation.kind == "window-max" and input_name != INPUT:
            # A maximum selects one of its input's codes, so it needs no requantization.
            input_activation = net.nodes_by_name[input_name].activation
            params, _ = quantize_activation(input_activation, layer_params[input_name])
        else:
            activation = ACTIVATIONS[net.get_activation(node)]
            params = QuantParams.from_range(max(low, activation.low), min(high, activation.high))
        layer_params[node.name] = params
    return layer_params


def _measure_ranges(
    model: Model, operations: list[Operation], calibration: CalibrationData
) -> list[list[float]]:
    """Return [minimum, maximum] of each operation's outputs, extended to include zero."""
    input_names = tuple(name for name, consumers in model.net.consumers.items() if consumers)
    ranges = [[0.0, 0.0] for _ in operations]
    for (activations,) in calibration.iterate_activations([model], input_names, RANGE_SAMPLE_COUNT):
        for bounds, operation in zip(ranges, operations, strict=True):
            outputs = operation.forward(*(activations[name] for name in operation.node.inputs))
            low, high = float(outputs.min()), float(outputs.max())
            if not np.isfinite([low, high]).all():
                raise InputError(
                    f"cannot quantize: the outputs of layer {operation.node.name} overflow float32"
                )
            bounds[:] = min(bounds[0], low), max(bounds[1], high)
    return ranges


def _list_candidate_scales(
    weights: np.ndarray, bits: int, min_scales: np.ndarray, scale_ratio: float
) -> np.ndarray:
    """Return float32 scales [unit, candidate] for `weights` [unit, input].

    `scale_ratio` is the layer's pre-activation scale over its input scale. Each candidate is
    scale_ratio × m / 2^shift, for a byte m and one shift per layer, so that the requantization
    multiplier m is exact.

    m also has so few significant bits that a weight times its odd part fits in int8. TFLite, which
    rounds twice, can then reproduce every code, with a multiplier that is a power of two.
    """
    low, high = get_rounding_range(bits)
    unclipped_scales = np.maximum(weights.max(axis=1) / high, weights.min(axis=1) / low)
    scales = np.maximum(unclipped_scales[:, None] * SCALE_FRACTIONS[bits], min_scales[:, None])
    factors = scales / scale_ratio
    if not factors.any():
        return np.full(factors.shape, scale_ratio, np.float32)
    significant_bits = (np.iinfo(np.int8).max // -low).bit_length()
    mantissas, exponents = np.frexp(factors)
    factors = np.ldexp(np.ceil(np.ldexp(mantissas, significant_bits)), exponents - significant_bits)
    shift = choose_shift(factors, MAX_CHANNEL_MULTIPLIER)
    multipliers = np.ceil(factors * 2.0**shift).clip(1)
    return (multipliers * (scale_ratio / 2.0**shift)).astype(np.float32)


def _round_to_nearest(
    model: Model, node: Node, bits: int, scale_ratio: float
) -> tuple[Model, np.ndarray]:
    """Round a `connections` layer, whose shared weights rule out per-unit compensation.

    Return (the model with rounded weights, their scale [1]).
    """
    (weight_name,) = node.tensor_shapes
    weights = model.tensors[weight_name]
    candidates = _list_candidate_scales(weights[None], bits, np.zeros(1), scale_ratio).T
    integer_weights = np.rint(weights / candidates).clip(*get_rounding_range(bits))
    best_index = np.square(integer_weights * candidates - weights).sum(axis=1).argmin()
    scale = candidates[best_index]
    rounded_weights = dequantize_weights(integer_weights[best_index], scale)
    return replace(model, tensors=model.tensors | {weight_name: rounded_weights}), scale
