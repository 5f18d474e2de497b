"""An int8 output layer whose argmax is that of mnistlm's wide integer logits.

An int8 logit is 256 of mnistlm's logit codes wide, so the two best classes of a hard image often
round to one value. The output layer therefore runs twice, on one buffer of weights:

    coarse = round(logits / 256)
    fine   = clip(logits − 256 × max(coarse))      # max(coarse) is fed back as extra inputs
    output = coarse − (fine < max(fine))           # a SUB that saturates at −1
"""

import numpy as np

from mnistlm.interop.tflite_export import int8_linear
from mnistlm.interop.tflite_export.builder import (
    NO_PADDING,
    GraphBuilder,
    Quantization,
    Tensor,
    Window,
)
from mnistlm.interop.tflite_export.int8_linear import (
    CODE_OFFSET,
    MAX_WEIGHT,
    Codes,
    LinearMap,
    add_code_convolution,
)
from mnistlm.interop.tflite_export.requantization import fit_requantization
from mnistlm.models.quantized.layers import IntegerLayer
from mnistlm.models.quantized.quant_params import LOGIT_LEVELS

COARSE_STEP = LOGIT_LEVELS // CODE_OFFSET  # logit codes in one step of the int8 output
MAX_FACTOR_PER_SLOPE = 4  # weights are scaled up until a logit code is this many accumulator units
# The last extra input is max(coarse) / FRACTION_DIVISOR. Its weight supplies the fractional part
# of a coarse step in accumulator units.
FRACTION_DIVISOR = 16
SATURATING_ZERO_POINT = -127  # leaves one value below zero


def add_logits(graph: GraphBuilder, layer: IntegerLayer, x: Codes, linear_map: LinearMap) -> Tensor:
    """Return the int8 logits [1, class] of a dense `linear_map` of `x` [1, 1, 1, input]."""
    weights, staircases = int8_linear.build_staircases(layer, x, linear_map)
    fits = []
    for row, staircase in zip(weights, staircases, strict=True):
        centered = staircase._replace(offset=staircase.offset + (CODE_OFFSET << staircase.shift))
        max_factor = int8_linear.get_max_weight_factor(layer, row, centered)
        factor = np.clip(int(MAX_FACTOR_PER_SLOPE * staircase.slope), 1, max_factor)
        fits.append(fit_requantization(centered, [int(factor)]))
    weight_factors, fine_bias, fine_multipliers = int8_linear.stack_fits(fits)
    slopes = np.array([staircase.slope for staircase in staircases]) / weight_factors
    step_accumulators = COARSE_STEP / slopes
    feedback_weights = _split_into_feedback_weights(-step_accumulators)
    feedback_count = feedback_weights.shape[1]
    weights = np.hstack([weights[:, :, 0, 0] * weight_factors[:, None], feedback_weights])
    weights = weights[:, :, None, None]

    output_quantization = Quantization(COARSE_STEP * layer.output_params.scale, 0)
    padded = graph.add_padding(x.tensor, NO_PADDING, -CODE_OFFSET, feedback_count)
    coarse_bias = np.rint(fine_bias - CODE_OFFSET / slopes)
    coarse = add_code_convolution(
        graph, padded, weights, coarse_bias, 1 / step_accumulators, output_quantization
    )
    coarse, max_coarse = _add_maximum(graph, coarse)

    feedback = _add_feedback(graph, max_coarse, feedback_count, x.tensor)
    fine = add_code_convolution(
        graph,
        graph.add_concatenation([x.tensor, feedback]),
        weights,
        np.rint(fine_bias + CODE_OFFSET * step_accumulators),
        fine_multipliers,
        output_quantization._replace(zero_point=-CODE_OFFSET),
    )
    penalty_quantization = output_quantization._replace(zero_point=SATURATING_ZERO_POINT)
    penalties = graph.add_binary("SUB", *_add_maximum(graph, fine), penalty_quantization)
    return graph.add_reshape(graph.add_binary("ADD", coarse, penalties), 1, len(weights))


def _split_into_feedback_weights(totals: np.ndarray) -> np.ndarray:
    """Return int8 [class, extra input], which multiply the extra inputs by the real `totals`."""
    integers = np.rint(totals).astype(int)
    copy_count = max(-(-np.abs(integers).max() // MAX_WEIGHT), 1)
    copy_weights = (integers[:, None] + np.arange(copy_count)) // copy_count
    fraction_weights = np.rint((totals - integers) * FRACTION_DIVISOR).astype(int)
    return np.column_stack([copy_weights, fraction_weights])


def _add_maximum(graph: GraphBuilder, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return (`x` as [1, 1, class, 1], its maximum [1, 1, 1, 1])."""
    class_count = x.shape[3]
    row = graph.add_reshape(x, 1, 1, class_count, 1)
    return row, graph.add_max_pool(row, Window(kernel=(1, class_count)))


def _add_feedback(graph: GraphBuilder, maximum: Tensor, count: int, features: Tensor) -> Tensor:
    """Return `count` extra inputs, declared like `features`: copies, and then the fraction."""
    quantization = int8_linear.get_quantization(features)
    multipliers = np.append(np.ones(count - 1), 1 / FRACTION_DIVISOR)
    bias = np.rint(-(quantization.zero_point + CODE_OFFSET) / multipliers)
    weights = np.ones((count, 1, 1, 1), int)
    return add_code_convolution(graph, maximum, weights, bias, multipliers, quantization)
