"""Runs a quantized model's integer layers in NumPy's int64, with no engine code.

Activations are code − zero_point, as [channel, row, column, sample].
"""

import numpy as np

from mnistlm.models.quantized.layers import COORDINATE_BITS, SLANT_BITS
from mnistlm.models.quantized.quant_params import get_input_quant_params
from mnistlm.spec import INPUT
from mnistlm.spec.values import MAX_SLANT, SLANT_DAMPING


def compute_integer_scores(model, images):
    """Return the last layer's outputs [sample, class]."""
    activations = {INPUT: quantize_images(model.net, images)}
    for layer in model.layers:
        node = layer.operation.node
        sums = layer.operation.forward(*(activations[name] for name in node.inputs))
        products = sums * layer.multipliers[:, None, None, None]
        codes = ((products + (1 << layer.shift) // 2) >> layer.shift) + layer.zero_point
        codes = codes.clip(*layer.clip_range)
        if layer.lookup_table is not None:
            codes = layer.lookup_table[codes]
        activations[node.name] = codes - layer.output_params.zero_point
    return activations[node.name].reshape(-1, len(images)).T


def quantize_images(net, images):
    height, width = images.shape[1:3]
    top, left = net.get_image_offset((height, width))
    pixels = np.zeros((net.channels, *net.input_size, len(images)), np.int64)
    planes = images.reshape(len(images), height, width, net.channels).transpose(3, 1, 2, 0)
    pixels[:, top : top + height, left : left + width] = planes
    if net.spec.input.deslant:
        pixels[0] = deslant(pixels[0])
    params = get_input_quant_params(net)
    return pixels * params.gain + params.offset


def deslant(pixels):
    """Shear int64 [row, column, sample] about its center of mass, in fixed point."""
    height, width = pixels.shape[:2]
    one = 1 << COORDINATE_BITS
    rows, columns = np.indices((height, width, 1))[:2] << COORDINATE_BITS
    mass = np.maximum(pixels.sum(axis=(0, 1)), 1)

    def compute_weighted_mean(values):
        return divide_toward_zero((pixels * values).sum(axis=(0, 1)), mass)

    row_offsets = rows - compute_weighted_mean(rows)
    column_offsets = columns - compute_weighted_mean(columns)
    variance = compute_weighted_mean(row_offsets * row_offsets) + round(SLANT_DAMPING * one**2)
    covariance = compute_weighted_mean(row_offsets * column_offsets)
    max_slant = round(MAX_SLANT * 2**SLANT_BITS)
    slant = divide_toward_zero(covariance << SLANT_BITS, variance).clip(-max_slant, max_slant)

    # Interpolate linearly between two source columns, with zeros outside the image.
    source_columns = columns + (slant * row_offsets >> SLANT_BITS)
    right_weight = source_columns % one
    padded = np.pad(pixels, ((0, 0), (1, 1), (0, 0)))
    left_index = (source_columns >> COORDINATE_BITS) + 1
    left = np.take_along_axis(padded, left_index.clip(0, width + 1), axis=1)
    right = np.take_along_axis(padded, (left_index + 1).clip(0, width + 1), axis=1)
    return (left * (one - right_weight) + right * right_weight + one // 2) >> COORDINATE_BITS


def divide_toward_zero(numerator, denominator):
    """Divide integers as C does. The denominator must be positive."""
    return np.sign(numerator) * (np.abs(numerator) // denominator)
