"""Integer linear maps as int8 convolutions.

A tensor stores each of mnistlm's codes, 0 to 255, as the int8 code − 128. It is normally declared
with scale 1 and zero point −128, so that TFLite's real value is the code itself and its
accumulators are never rounded from below zero. mnistlm's zero points go into the biases.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mnistlm.interop.tflite_export.builder import (
    NO_PADDING,
    POINTWISE,
    GraphBuilder,
    Quantization,
    Tensor,
    Window,
)
from mnistlm.interop.tflite_export.layout import UnsupportedLayerError, expand_to_units
from mnistlm.interop.tflite_export.requantization import (
    Requantization,
    Staircase,
    fit_requantization,
)
from mnistlm.models.quantized.layers import IntegerLayer
from mnistlm.models.quantized.quant_params import QMAX

CODE_OFFSET = 128  # code − stored int8
CODE_QUANTIZATION = Quantization(1.0, -CODE_OFFSET)
MAX_WEIGHT = 127  # in magnitude: the int8 specification excludes −128
MAX_ACCUMULATOR = (1 << 31) - 1


class Codes(NamedTuple):
    """A tensor of codes, which mnistlm's layers read as the integers gain × code + offset."""

    tensor: Tensor
    offset: int
    gain: int = 1  # positive; above 1 only for the image

    @property
    def zero_code(self) -> int | None:
        """The code that represents 0, if there is one."""
        code, remainder = divmod(-self.offset, self.gain)
        return code if not remainder and 0 <= code <= QMAX else None

    @property
    def has_declared_zero(self) -> bool:
        """Whether TFLite's zero point for the tensor is the code that represents 0."""
        return self.zero_code == get_quantization(self.tensor).zero_point + CODE_OFFSET


class LinearMap(NamedTuple):
    """accumulator[c] = gains[c] × (weights[c] · input) + bias[c], then times multipliers[c]."""

    weights: np.ndarray  # [channel, input channel of its group, row, column]
    gains: np.ndarray  # [channel] or [1], of any size and sign
    bias: np.ndarray  # [channel] or empty
    multipliers: np.ndarray  # [channel] or [1]


def get_quantization(x: Tensor) -> Quantization:
    assert x.quantization
    return x.quantization


def add_linear_map(
    graph: GraphBuilder, layer: IntegerLayer, x: Codes, linear_map: LinearMap, window: Window
) -> Tensor:
    """Return the codes of `linear_map`, requantized with the shift and zero point of `layer`."""
    if any(window.padding) and x.zero_code is None:
        return _add_with_fractional_zero(graph, layer, x, linear_map, window)
    weights, staircases = build_staircases(layer, x, linear_map)
    fits = [
        fit_requantization(staircase, range(get_max_weight_factor(layer, row, staircase), 0, -1))
        for row, staircase in zip(weights, staircases, strict=True)
    ]
    padding_value = None if x.zero_code is None else x.zero_code - CODE_OFFSET
    weight_factors, bias, multipliers = stack_fits(fits)
    weights = weights * weight_factors[:, None, None, None]
    return add_code_convolution(
        graph, x.tensor, weights, bias, multipliers, CODE_QUANTIZATION, window, padding_value
    )


def stack_fits(fits: Sequence[Requantization]) -> list[np.ndarray]:
    """Return the weight factors, the biases and the multipliers, each as [channel]."""
    return [np.array(column) for column in zip(*fits, strict=True)]


def build_staircases(
    layer: IntegerLayer, x: Codes, linear_map: LinearMap
) -> tuple[np.ndarray, list[Staircase]]:
    """Return int8 weights, and each channel's map from (weights · codes) to its output code."""
    count = len(linear_map.weights)
    gains, bias, multipliers = (expand_to_units(values, count) for values in linear_map[1:])
    max_weight = np.abs(linear_map.weights).max()
    if max_weight > MAX_WEIGHT + 1:
        raise UnsupportedLayerError(
            layer.operation.node, f"it has an integer weight of {max_weight}, which is not int8"
        )
    weights = linear_map.weights.clip(-MAX_WEIGHT, MAX_WEIGHT)
    weights = weights * np.sign(gains * multipliers)[:, None, None, None]
    slopes = np.abs(gains) * multipliers
    offsets = bias * multipliers + slopes * x.offset * weights.sum(axis=(1, 2, 3))
    offsets += layer.zero_point << layer.shift
    # Any slope suits a channel without weights. This one keeps its bias small.
    slopes = np.where(weights.any(axis=(1, 2, 3)), slopes * x.gain, 1 << layer.shift)
    pairs = zip(slopes.tolist(), offsets.tolist(), strict=True)
    return weights, [Staircase(slope, offset, layer.shift) for slope, offset in pairs]


def get_max_weight_factor(layer: IntegerLayer, weights: np.ndarray, staircase: Staircase) -> int:
    """Return the largest integer by which a channel's weights and bias can be multiplied."""
    magnitudes = np.abs(weights)
    bound = int(magnitudes.sum()) * QMAX + abs(staircase.offset) // staircase.gain + 2
    if bound * max(2 * staircase.slope, 1) > MAX_ACCUMULATOR:  # a slope above 1 is a left shift
        raise UnsupportedLayerError(
            layer.operation.node, f"its accumulator can reach {bound:.3g}, and could overflow"
        )
    return min(MAX_WEIGHT // max(int(magnitudes.max()), 1), MAX_ACCUMULATOR // bound)


def add_code_convolution(
    graph: GraphBuilder,
    x: Tensor,
    weights: np.ndarray,
    bias: np.ndarray,
    multipliers: np.ndarray,
    quantization: Quantization,
    window: Window = POINTWISE,
    padding_value: int | None = None,
) -> Tensor:
    """Return (weights · codes + bias) × multipliers + zero point, however `x` is declared."""
    declared_zero_code = get_quantization(x).zero_point + CODE_OFFSET
    bias = bias + declared_zero_code * weights.sum(axis=(1, 2, 3))
    return graph.add_convolution(
        x,
        weights,
        bias,
        window,
        padding_value=padding_value,
        multipliers=multipliers,
        quantization=quantization,
    )


def add_redeclaration(
    graph: GraphBuilder, x: Tensor, quantization: Quantization, invert: bool = False
) -> Tensor:
    """Return the same codes, or 255 − code if `invert`, declared with `quantization`."""
    if quantization == x.quantization and not invert:
        return x
    ones = np.ones(x.shape[3], int)
    weights = (-ones if invert else ones).reshape(-1, 1, 1, 1)
    bias = (QMAX if invert else 0) - (quantization.zero_point + CODE_OFFSET)
    return add_code_convolution(graph, x, weights, bias * ones, ones, quantization)


def _add_with_fractional_zero(
    graph: GraphBuilder, layer: IntegerLayer, x: Codes, linear_map: LinearMap, window: Window
) -> Tensor:
    """Pad an image in which no pixel value represents 0, such as one with the range [−2, 2].

    gain × pixel is the sum of `gain` copies of the pixel. The copies get padding values whose
    sum represents 0, and are concatenated as channels.
    """
    if not 0 <= -x.offset <= x.gain * QMAX:
        raise UnsupportedLayerError(
            layer.operation.node, "it pads the image with 0, which is outside input.range"
        )
    padding_codes = [(index - x.offset) // x.gain for index in range(x.gain)]
    copies = [
        graph.add_padding(x.tensor, window.padding, code - CODE_OFFSET) for code in padding_codes
    ]
    _, height, width, channels = copies[0].shape
    columns = [graph.add_reshape(copy, 1, height, width * channels, 1) for copy in copies]
    interleaved = graph.add_reshape(
        graph.add_concatenation(columns), 1, height, width, channels * x.gain
    )
    count = len(linear_map.weights)
    weights = linear_map.weights.clip(-MAX_WEIGHT, MAX_WEIGHT)
    offset_terms = expand_to_units(linear_map.gains, count) * x.offset * weights.sum(axis=(1, 2, 3))
    linear_map = linear_map._replace(
        weights=weights.repeat(x.gain, axis=1),
        bias=expand_to_units(linear_map.bias, count) + offset_terms,
    )
    window = window._replace(padding=NO_PADDING)
    return add_linear_map(graph, layer, Codes(interleaved, 0), linear_map, window)
