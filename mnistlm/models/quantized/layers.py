"""The integer constants of each layer of a quantized model, which define the integer network.

A layer accumulates weight × (code − zero_point) and its bias in 32 bits, and requantizes the sum:

    code = clip(((accumulator × multiplier + half) >> shift) + zero_point)

where half is 2^(shift − 1). A nonlinear activation then maps it to lookup_table[code].
"""

from dataclasses import dataclass, replace
from math import prod

import numpy as np

from mnistlm.errors import InputError
from mnistlm.models.model import Model
from mnistlm.models.operations import Operation, lower_node
from mnistlm.models.quantized.quant_params import (
    ACTIVATIONS,
    MAX_LOGIT_CODE,
    QMAX,
    QuantParams,
    choose_shift,
    get_input_quant_params,
    quantize_activation,
)
from mnistlm.spec import INPUT, Net, Node

MAX_CHANNEL_MULTIPLIER = 255  # for a layer with quantized weights: one byte per channel
MAX_LAYER_MULTIPLIER = (1 << 15) - 1  # for any other layer, which has a single multiplier
MAX_GAIN = 2047  # of subsampling and of an addend, which keep more bits than weights do
MAX_ACCUMULATOR = (1 << 31) - 1
MAX_EXACT_PRODUCT = 1 << 52  # accumulator × multiplier must be exact in float64
# Fractional bits of the fixed-point numbers in deslanting.
COORDINATE_BITS = 8
SLANT_BITS = 12


@dataclass(frozen=True, eq=False)
class IntegerLayer:
    """The constants of one layer; see the module's formula."""

    operation: Operation  # with integer weights and biases
    multipliers: np.ndarray  # [channel], or [1] for all channels
    shift: int
    zero_point: int  # of the pre-activation
    clip_range: tuple[int, int]  # of the pre-activation's code, inclusive
    lookup_table: np.ndarray | None
    output_params: QuantParams
    accumulator_bound: int  # on its magnitude, for any image

    @property
    def needs_rescaling(self) -> bool:
        """Whether the multiplication and the shift change the accumulator."""
        return self.shift > 0 or bool((self.multipliers != 1).any())


def has_logit_output(net: Net, node: Node) -> bool:
    """Return whether `node` is a linear output layer, whose codes are not limited to 8 bits."""
    return node is net.nodes[-1] and net.get_activation(node) == "linear"


def compute_output_scales(net: Net, layer_params: dict[str, QuantParams]) -> dict[str, float]:
    """Return the output scale of INPUT and each layer, given the pre-activations' parameters."""
    scales = {INPUT: get_input_quant_params(net).scale}
    for node in net.nodes:
        output_params, _ = quantize_activation(net.get_activation(node), layer_params[node.name])
        scales[node.name] = output_params.scale
    return scales


def build_integer_layers(
    model: Model, layer_params: dict[str, QuantParams], weight_scales: dict[str, np.ndarray]
) -> list[IntegerLayer]:
    """Convert each layer to integers. Raise InputError if an accumulator could overflow.

    Args:
        model: Its quantized layers' weights are multiples of their scales.
        layer_params: By layer name, the parameters of its pre-activations.
        weight_scales: By the name of a layer with quantized weights: [channel], or [1].
    """
    net = model.net
    output_scales = compute_output_scales(net, layer_params)
    input_params = get_input_quant_params(net)
    max_image_code = max(
        abs(input_params.offset + pixel * input_params.gain) for pixel in (0, QMAX)
    )
    layers = []
    for node in net.nodes:
        params = layer_params[node.name]
        operation, accumulator_scales = _round_operation(
            lower_node(model, node),
            [output_scales[name] for name in node.inputs],
            weight_scales.get(node.name),
        )
        has_weight_scales = node.name in weight_scales
        max_multiplier = MAX_CHANNEL_MULTIPLIER if has_weight_scales else MAX_LAYER_MULTIPLIER
        multipliers, shift = _to_fixed_point(accumulator_scales / params.scale, max_multiplier)
        max_input_codes = [max_image_code if name == INPUT else QMAX for name in node.inputs]
        bound = _compute_accumulator_bound(operation, max_input_codes)
        if not (bound <= MAX_ACCUMULATOR and bound * multipliers.max() < MAX_EXACT_PRODUCT):
            raise InputError(
                f"layer {node.name}: its accumulator can reach {bound:.3g}, with a multiplier of "
                f"{multipliers.max():.3g}, which could overflow 32-bit integers"
            )
        output_params, lookup_table = quantize_activation(net.get_activation(node), params)
        layer = IntegerLayer(
            operation=replace(
                operation, weights=operation.weights.astype(int), bias=operation.bias.astype(int)
            ),
            multipliers=multipliers.astype(int),
            shift=shift,
            zero_point=params.zero_point,
            clip_range=_get_clip_range(net, node, params),
            lookup_table=lookup_table,
            output_params=output_params,
            accumulator_bound=int(bound),
        )
        layers.append(layer)
    return layers


def _get_clip_range(net: Net, node: Node, params: QuantParams) -> tuple[int, int]:
    if has_logit_output(net, node):
        return -MAX_LOGIT_CODE, MAX_LOGIT_CODE
    activation = ACTIVATIONS[net.get_activation(node)]
    if activation.function is not None:
        return 0, QMAX
    codes = np.rint(np.array([activation.low, activation.high]) / params.scale) + params.zero_point
    min_code, max_code = codes.clip(0, QMAX).astype(int).tolist()
    return min_code, max_code


def _round_operation(
    operation: Operation, input_scales: list[float], weight_scales: np.ndarray | None
) -> tuple[Operation, np.ndarray]:
    """Return (the operation with integer-valued floats, the real value of an accumulator of 1).

    A "sum" or a "concat" has one of `input_scales` for each of its weights.
    """
    if operation.kind == "product":
        return operation, np.array([prod(input_scales)])
    weights = operation.weights.astype(float) * input_scales
    magnitudes = np.abs(weights)
    if weight_scales is not None:
        accumulator_scales = weight_scales.astype(float) * input_scales
    elif not magnitudes.any():
        accumulator_scales = np.array(input_scales[:1])
    else:
        is_plain_sum = magnitudes.min() == magnitudes.max() and not operation.bias.any()
        accumulator_scales = np.array([magnitudes.max() / (1 if is_plain_sum else MAX_GAIN)])
    rounded_weights = np.rint(weights.T / accumulator_scales).T
    biases_per_scale = len(operation.bias) // len(accumulator_scales)
    rounded_bias = np.rint(operation.bias / accumulator_scales.repeat(biases_per_scale))
    return replace(operation, weights=rounded_weights, bias=rounded_bias), accumulator_scales


def _to_fixed_point(factors: np.ndarray, max_multiplier: int) -> tuple[np.ndarray, int]:
    """Return (multipliers, shift) in lowest terms, with factors ≈ multipliers / 2^shift.

    Quantization chooses weight scales that make this exact.
    """
    shift = choose_shift(factors, max_multiplier)
    multipliers = np.rint(factors * 2.0**shift)
    while shift and not (multipliers % 2).any():
        multipliers = multipliers / 2
        shift -= 1
    return multipliers, shift


def _compute_accumulator_bound(operation: Operation, max_input_codes: list[int]) -> float:
    """Bound |accumulator|, given a bound on the magnitude of each input."""
    magnitudes = np.abs(operation.weights)
    match operation.kind:
        case "matrix":
            max_l1_norm = magnitudes.sum(axis=(1, 2, 3)).max()
        case "window-sum":
            max_l1_norm = max(magnitudes.max(), 1) * prod(operation.node.kernel)
        case "concat":
            max_l1_norm = magnitudes.max()
        case "product":
            max_l1_norm = min(max_input_codes)
        case "links":
            units, _, weight_indices = np.asarray(operation.links).T
            max_l1_norm = np.bincount(units, magnitudes[weight_indices]).max(initial=0)
        case _:
            max_l1_norm = max(magnitudes.sum(), 1)
    return float(max_l1_norm * max(max_input_codes) + np.abs(operation.bias).max(initial=0))
