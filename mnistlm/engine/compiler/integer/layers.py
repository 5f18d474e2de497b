"""Emits each kind of operation into int32 accumulators, and requantizes those.

Every `_emit_*` function takes the builder, the layer, a sample count and the layer's inputs, and
returns the accumulators, without the bias.
"""

from collections.abc import Callable
from math import prod

import numpy as np

from mnistlm.engine.abi import INT32_BYTES
from mnistlm.engine.compiler.integer.ir import (
    IntegerLayerSpec,
    IntegerTensor,
    add_typed_constant,
    allocate_tensor,
    split_into_vectors,
)
from mnistlm.engine.compiler.integer.matrix import emit_matrix
from mnistlm.engine.compiler.ir import make_offset_table, outer_sum
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import BufferRef, round_up
from mnistlm.engine.target import LANES
from mnistlm.spec import Node, Shape

SINGLE_TAP = np.zeros(1, int)


def emit_layer(
    builder: PlanBuilder,
    layer: IntegerLayerSpec,
    fused_pool: Node | None,
    sample_count: int,
    y: IntegerTensor,
    inputs: list[IntegerTensor],
) -> None:
    """Compute `y`: the output of `layer` or, if it is given, of the max pool that follows it."""
    emit_accumulators = _emit_depthwise if layer.node.is_depthwise else EMITTERS[layer.kind]
    sums = emit_accumulators(builder, layer, sample_count, *inputs)
    pool = layer.node if layer.kind == "window-max" else fused_pool
    kernel, stride = (pool.kernel, pool.stride) if pool else ((1, 1), (1, 1))
    size = y.shape[1:]
    is_int32_output = y.element_bytes == INT32_BYTES
    fits_int32 = layer.max_product + (1 << layer.shift) <= np.iinfo(np.int32).max
    is_wide = is_int32_output or not fits_int32
    parameters = _compute_rescaling_parameters(layer, is_wide)
    parameter_offsets = np.arange(len(parameters)) * parameters[0].nbytes
    columns = [
        y.get_position_offsets(sample_count, size),
        sums.get_position_offsets(sample_count, size, stride),
        np.resize(parameter_offsets, sample_count * prod(size)),
    ]
    low, high = layer.clip_range
    builder.emit_indexed(
        "integer_requantize_wide" if is_wide else "integer_requantize",
        y.ref,
        sums.ref,
        np.stack(columns, axis=1),
        y.vector_count,
        sums.get_grid_offsets(kernel),
        prod(kernel),
        add_typed_constant(parameters, parameters.dtype.type),
        low,
        high,
        is_int32_output if is_wide else layer.shift,
    )
    if layer.lookup_table is not None:
        offsets = outer_sum(columns[0], np.arange(y.shape[0]) * y.element_bytes).ravel()
        table = builder.add_constant(layer.lookup_table)
        builder.emit_indexed("integer_lookup", y.ref, table, offsets, low, is_int32_output)


def _compute_rescaling_parameters(layer: IntegerLayerSpec, is_wide: bool) -> np.ndarray:
    """Return [position or 1, vector, (factor, addend), lane], as float64 if `is_wide`.

    The float64 kernel rounds to nearest. An addend of half the lowest bit of the product sends
    ties upward, as the integer formula does, and all intermediate values are exact.
    """
    if is_wide:
        factors = layer.multipliers / 2.0**layer.shift
        rounding = 2.0 ** -(layer.shift + 1) if layer.shift else 0.0
    else:
        factors = layer.multipliers
        rounding = (1 << layer.shift) // 2
    addends = layer.bias * factors + rounding
    shape = layer.node.shape[0], *addends.shape[1:]
    pairs = np.stack([np.broadcast_to(values, shape) for values in (factors, addends)], axis=1)
    vectors = split_into_vectors(pairs.reshape(len(pairs), 2, -1))
    return vectors.transpose(3, 0, 2, 1).astype(np.float64 if is_wide else np.int32)


def _allocate_sums(
    builder: PlanBuilder, shape: Shape, sample_count: int, spare_channels: int = 0
) -> IntegerTensor:
    channel_pitch = round_up(shape[0] + spare_channels, LANES)
    return allocate_tensor(builder, shape, sample_count, INT32_BYTES, channel_pitch)


def _emit_weighted_sum(
    builder: PlanBuilder,
    out: BufferRef,
    x: IntegerTensor,
    positions: np.ndarray,
    tap_offsets: np.ndarray,
    weights: np.ndarray | int,
    accumulate: bool = False,
) -> None:
    """`weights` is broadcastable to [channel of x, tap]."""
    vectors = split_into_vectors(np.broadcast_to(weights, (x.shape[0], tap_offsets.size)))
    builder.emit_indexed(
        "integer_weighted_sum",
        out,
        x.ref,
        positions,
        x.vector_count,
        tap_offsets,
        tap_offsets.size,
        vectors.transpose(0, 2, 1),
        accumulate,
    )


def _emit_depthwise(
    builder: PlanBuilder, layer: IntegerLayerSpec, sample_count: int, x: IntegerTensor
) -> IntegerTensor:
    """A depthwise convolution, or a "window-sum"."""
    node = layer.node
    sums = _allocate_sums(builder, node.shape, sample_count)
    positions = make_offset_table(
        sums.get_position_offsets(sample_count, node.shape[1:]),
        x.get_window_offsets(sample_count, node),
    )
    tap_offsets = x.get_grid_offsets(node.kernel, node.dilation)
    weights = layer.weights.reshape(node.shape[0], -1)
    _emit_weighted_sum(builder, sums.ref, x, positions, tap_offsets, weights)
    return sums


def _emit_padded_copy(
    builder: PlanBuilder, layer: IntegerLayerSpec, sample_count: int, x: IntegerTensor
) -> IntegerTensor:
    """The input of a "window-max". Its padding repeats the border, which changes no maximum."""
    node = layer.node
    height, width = node.padded_size
    sums = _allocate_sums(builder, (node.shape[0], height, width), sample_count)
    x_offsets = outer_sum(
        np.arange(sample_count) * x.sample_stride,
        (np.arange(height) - node.padding.top).clip(0, x.shape[1] - 1) * x.row_stride,
        (np.arange(width) - node.padding.left).clip(0, x.shape[2] - 1) * x.pixel_stride,
    )
    sum_offsets = sums.get_position_offsets(sample_count, (height, width))
    positions = make_offset_table(sum_offsets, x_offsets.ravel())
    _emit_weighted_sum(builder, sums.ref, x, positions, SINGLE_TAP, 1)
    return sums


def _list_positions(sample_count: int, *tensors: IntegerTensor) -> np.ndarray:
    """Return offsets [position of the first tensor, tensor]. A 1×1 tensor is broadcast."""
    size = tensors[0].shape[1:]
    columns = [
        tensor.get_position_offsets(
            sample_count, size, (1, 1) if tensor.shape[1:] == size else (0, 0)
        )
        for tensor in tensors
    ]
    return np.stack(columns, axis=1)


def _emit_sum(
    builder: PlanBuilder, layer: IntegerLayerSpec, sample_count: int, *inputs: IntegerTensor
) -> IntegerTensor:
    sums = _allocate_sums(builder, layer.node.shape, sample_count)
    for index, (x, gain) in enumerate(zip(inputs, layer.weights, strict=True)):
        positions = _list_positions(sample_count, sums, x)
        _emit_weighted_sum(builder, sums.ref, x, positions, SINGLE_TAP, gain, accumulate=index > 0)
    return sums


def _emit_concat(
    builder: PlanBuilder, layer: IntegerLayerSpec, sample_count: int, *inputs: IntegerTensor
) -> IntegerTensor:
    """An input's last vector overhangs into the next input's channels, or into spare ones."""
    sums = _allocate_sums(builder, layer.node.shape, sample_count, spare_channels=LANES - 1)
    out = sums.ref
    for x, gain in zip(inputs, layer.weights, strict=True):
        positions = _list_positions(sample_count, sums, x)
        _emit_weighted_sum(builder, out, x, positions, SINGLE_TAP, gain)
        out = out.offset_by(x.shape[0] * INT32_BYTES)
    return sums


def _emit_product(
    builder: PlanBuilder,
    layer: IntegerLayerSpec,
    sample_count: int,
    first: IntegerTensor,
    second: IntegerTensor,
) -> IntegerTensor:
    sums = _allocate_sums(builder, layer.node.shape, sample_count)
    positions = _list_positions(sample_count, sums, first, second)
    refs = sums.ref, first.ref, second.ref
    counts = len(positions), sums.vector_count
    builder.emit("integer_multiply", *refs, positions, *counts, *layer.input_addends)
    return sums


def _emit_links(
    builder: PlanBuilder, layer: IntegerLayerSpec, sample_count: int, x: IntegerTensor
) -> IntegerTensor:
    sums = _allocate_sums(builder, layer.node.shape, sample_count)
    units, sources, weight_indices = np.asarray(layer.links).T
    link_ends = np.bincount(units, minlength=prod(sums.shape)).cumsum()
    unit_table = builder.add_constant(make_offset_table(sums.unit_offsets, link_ends))
    link_table = make_offset_table(x.unit_offsets[sources], layer.weights[weight_indices])
    arguments = unit_table, len(link_ends), builder.add_constant(link_table)
    for sample in range(sample_count):
        refs = sums.select_sample(sample).ref, x.select_sample(sample).ref
        builder.emit("integer_sparse_matmul", *refs, *arguments)
    return sums


# By `IntegerLayerSpec.kind`.
EMITTERS: dict[str, Callable[..., IntegerTensor]] = {
    "concat": _emit_concat,
    "links": _emit_links,
    "matrix": emit_matrix,
    "product": _emit_product,
    "sum": _emit_sum,
    "window-max": _emit_padded_copy,
    "window-sum": _emit_depthwise,
}
