"""Convolutions and dense layers as int16 matrix products."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import INT16_BYTES, INT32_BYTES
from mnistlm.engine.compiler.integer.ir import (
    IntegerLayerSpec,
    IntegerTensor,
    add_typed_constant,
    allocate_tensor,
    split_into_vectors,
)
from mnistlm.engine.compiler.ir import outer_sum, split_evenly
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.integer_winograd_matrices import INTEGER_TRANSFORMS
from mnistlm.engine.kernel_catalog import (
    GemmKernel,
    get_integer_tile_heights,
    get_integer_winograd_name,
)
from mnistlm.engine.ops import CACHE_LINE_BYTES, BufferRef, ceil_divide, round_up
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.spec import INPUT

WINOGRAD_TILES_PER_CHUNK = 24  # their points stay in the cache
WINOGRAD_TRANSFORM_COST = 3.0  # of one vector to or from one point, in multiply-adds of vectors
MAX_WINOGRAD_WEIGHTS_PER_TILE = 1 << 17  # transformed ones; more would not be read from the cache
PIXELS_PER_ROW = (1, 2, 4)  # choices for the adjacent output pixels in one row of a direct GEMM
MAX_HIDDEN_MAGNITUDE = 255  # of a hidden layer's output


class _Panel(NamedTuple):
    """The weights of some consecutive vectors of output channels."""

    first_vector: int
    vector_count: int
    weights: BufferRef  # int16 [batch, term, vector, lane, 2]
    terms: BufferRef
    depth: int


class _Batches(NamedTuple):
    """The last arguments of the GEMM kernel."""

    batch_count: int = 1
    c_stride: int = 0
    x_stride: int = 0


def emit_matrix(
    builder: PlanBuilder, layer: IntegerLayerSpec, sample_count: int, x: IntegerTensor
) -> IntegerTensor:
    """Emit a "matrix" operation, and return its accumulators."""
    tile_side = _choose_winograd_tile(layer, sample_count)
    if tile_side:
        return _emit_winograd(builder, layer, sample_count, x, tile_side)
    return _emit_direct(builder, layer, sample_count, x)


def _emit_direct(
    builder: PlanBuilder, layer: IntegerLayerSpec, sample_count: int, x: IntegerTensor
) -> IntegerTensor:
    """With few channels, adjacent output pixels share vectors, as one pixel of a wider kernel."""
    node = layer.node
    channel_count, height, width = node.shape
    weights = _expand_groups(layer.weights, node.groups)
    pixel_count = min(PIXELS_PER_ROW, key=lambda count: _estimate_direct_cost(layer, count))
    channel_pitch = round_up(channel_count, LANES // pixel_count)
    padded_shape = channel_count, height, round_up(width, pixel_count)
    sums = allocate_tensor(builder, padded_shape, sample_count, INT32_BYTES, channel_pitch)

    channel_offsets = np.arange(x.shape[0]) * INT16_BYTES
    taps = outer_sum(channel_offsets, x.get_grid_offsets(weights.shape[2:], node.dilation)).ravel()
    pixel_taps = outer_sum(np.arange(pixel_count) * node.stride[1] * x.pixel_stride, taps)
    tap_offsets = np.unique(pixel_taps)
    wide_weights = np.zeros((pixel_count, channel_pitch, len(tap_offsets)), np.int16)
    for pixel_weights, offsets in zip(wide_weights, pixel_taps, strict=True):
        columns = np.searchsorted(tap_offsets, offsets)
        pixel_weights[:channel_count, columns] = weights.reshape(channel_count, -1)
    panels = _pack_panels(builder, wide_weights.reshape(-1, 1, len(tap_offsets)), tap_offsets)
    windows = x.get_window_offsets(sample_count, node).reshape(-1, width)
    rows = windows[:, ::pixel_count].ravel()
    _emit_gemm(builder, sums.ref, pixel_count * sums.pixel_stride, x.ref, rows, panels, _Batches())
    return sums


def _estimate_direct_cost(layer: IntegerLayerSpec, pixel_count: int) -> int:
    """Return the multiply-adds of vectors for one sample, ignoring zero weights."""
    node = layer.node
    channel_count, height, width = node.shape
    kernel_height, kernel_width = layer.weights.shape[2:]
    window_width = (kernel_width - 1) * node.dilation[1] + 1 + (pixel_count - 1) * node.stride[1]
    tap_columns = min(window_width, kernel_width * pixel_count)
    term_count = kernel_height * ceil_divide(tap_columns * node.input_shape[0], 2)
    vector_count = ceil_divide(channel_count * pixel_count, LANES)
    return height * ceil_divide(width, pixel_count) * vector_count * term_count


def _choose_winograd_tile(layer: IntegerLayerSpec, sample_count: int) -> int:
    """Return the cheapest exact tile side, or 0 if direct convolution is cheaper."""
    node = layer.node
    is_plain_3x3 = node.kernel == (3, 3) and node.stride == node.dilation == (1, 1)
    if node.layer_type != "conv" or not is_plain_3x3 or node.groups > 1 or INPUT in node.inputs:
        return 0
    max_sum = int(np.abs(layer.weights).sum(axis=(1, 2, 3)).max()) * MAX_HIDDEN_MAGNITUDE
    pair_count = ceil_divide(node.input_shape[0], 2)
    vector_count = ceil_divide(node.shape[0], LANES)
    transformed_count = ceil_divide(pair_count, LANES) + vector_count
    point_cost = pair_count * vector_count + WINOGRAD_TRANSFORM_COST * transformed_count
    costs: dict[int, float] = {0: _estimate_direct_cost(layer, 1)}
    for side, transforms in INTEGER_TRANSFORMS.items():
        point_count = len(transforms.input) ** 2
        tile_count = prod(ceil_divide(length, side) for length in node.shape[1:])
        weight_count = point_count * node.input_shape[0] * node.shape[0]
        reuses_weights = weight_count <= MAX_WINOGRAD_WEIGHTS_PER_TILE * tile_count * sample_count
        if max_sum <= transforms.max_output and reuses_weights:
            costs[side] = point_count * tile_count * point_cost
    return min(costs, key=costs.__getitem__)


def _emit_winograd(
    builder: PlanBuilder, layer: IntegerLayerSpec, sample_count: int, x: IntegerTensor, side: int
) -> IntegerTensor:
    """Compute tiles of `side` × `side` outputs, with one product for each transformed point."""
    node = layer.node
    channel_count, height, width = node.shape
    tile_grid = ceil_divide(height, side), ceil_divide(width, side)
    tiled_shape = channel_count, side * tile_grid[0], side * tile_grid[1]
    channel_pitch = round_up(channel_count, LANES)
    sums = allocate_tensor(builder, tiled_shape, sample_count, INT32_BYTES, channel_pitch)
    kernel_transform = np.array(INTEGER_TRANSFORMS[side].kernel)
    point_count = len(kernel_transform) ** 2
    transformed = kernel_transform @ layer.weights @ kernel_transform.T
    weights = transformed.reshape(channel_count, -1, point_count).transpose(0, 2, 1)
    panels = _pack_panels(builder, weights, np.arange(x.shape[0]) * INT16_BYTES)

    input_size = round_up(x.shape[0] * INT16_BYTES, VECTOR_BYTES)  # of one tile at one point
    output_size = sums.pixel_stride
    # An extra cache line keeps the points of a tile in different cache sets.
    batches = _Batches(
        point_count,
        c_stride=WINOGRAD_TILES_PER_CHUNK * output_size + CACHE_LINE_BYTES,
        x_stride=WINOGRAD_TILES_PER_CHUNK * input_size + CACHE_LINE_BYTES,
    )
    inputs, products = (
        builder.allocate("points", point_count * stride, abi.SPACE_SCRATCH, zeroed=False)
        for stride in (batches.x_stride, batches.c_stride)
    )
    corner = x.get_window_offsets(1, node)[0]
    x_tiles = corner + x.get_position_offsets(sample_count, tile_grid, (side, side))
    sum_tiles = sums.get_position_offsets(sample_count, tile_grid, (side, side))
    input_kernel = get_integer_winograd_name("input", side)
    output_kernel = get_integer_winograd_name("output", side)
    input_layout = input_size, batches.x_stride, x.row_stride, x.pixel_stride
    output_layout = output_size, batches.c_stride, sums.row_stride, sums.pixel_stride
    for chunk in split_evenly(np.arange(len(x_tiles)), WINOGRAD_TILES_PER_CHUNK):
        rows = np.arange(len(chunk)) * input_size
        builder.emit_indexed(input_kernel, inputs, x.ref, x_tiles[chunk], *input_layout)
        _emit_gemm(builder, products, output_size, inputs, rows, panels, batches)
        builder.emit_indexed(output_kernel, products, sums.ref, sum_tiles[chunk], *output_layout)
    return sums


def _expand_groups(weights: np.ndarray, group_count: int) -> np.ndarray:
    """Return int16 [channel, input channel, row, column], with zeros outside each group."""
    channel_count, group_width, *kernel = weights.shape
    expanded = np.zeros((channel_count, group_count, group_width, *kernel), np.int16)
    channels = np.arange(channel_count)
    expanded[channels, channels // (channel_count // group_count)] = weights
    return expanded.reshape(channel_count, -1, *kernel)


def _pack_panels(
    builder: PlanBuilder, weights: np.ndarray, tap_offsets: np.ndarray
) -> list[_Panel]:
    """Pack `weights` [channel, batch, tap] in pairs of taps that are adjacent in memory.

    `tap_offsets` are increasing. A panel omits the pairs for which all its weights are zero.
    """
    indices = np.arange(len(tap_offsets))
    starts_run = np.append(True, np.diff(tap_offsets) != INT16_BYTES)
    halves = (indices - np.maximum.accumulate(indices * starts_run)) % 2
    term_offsets = tap_offsets[halves == 0]
    pairs = np.zeros((*weights.shape[:2], len(term_offsets), 2), np.int16)
    pairs[:, :, np.cumsum(halves == 0) - 1, halves] = weights
    vectors = split_into_vectors(pairs)  # [vector, lane, batch, term, 2]
    panels = []
    for first_vector, vector_count in _split_columns(len(vectors)):
        panel = vectors[first_vector : first_vector + vector_count]
        is_used = np.asarray(panel.any(axis=(0, 1, 2, 4)))
        is_used[0] |= not is_used.any()
        packed = add_typed_constant(panel[:, :, :, is_used].transpose(2, 3, 0, 1, 4), np.int16)
        terms = builder.add_constant(term_offsets[is_used])
        panels.append(_Panel(first_vector, vector_count, packed, terms, int(is_used.sum())))
    return panels


def _split_columns(vector_count: int) -> Iterator[tuple[int, int]]:
    """Yield (first vector, vector count) of each panel: two vectors, or an odd one more."""
    panel_count = max(vector_count // 2, 1)
    for index in range(panel_count):
        yield 2 * index, 2 if index < panel_count - 1 else vector_count - 2 * index


def _emit_gemm(
    builder: PlanBuilder,
    c: BufferRef,
    c_stride: int,
    x: BufferRef,
    row_offsets: np.ndarray,
    panels: list[_Panel],
    batches: _Batches,
) -> None:
    """Cover the rows with tiles of two heights that differ by one, as tall as possible."""
    rows = builder.add_constant(row_offsets)
    for panel in panels:
        max_height = get_integer_tile_heights()[panel.vector_count]
        tile_count = ceil_divide(len(row_offsets), max_height)
        height, taller_count = divmod(len(row_offsets), tile_count)
        first_row = 0
        for run in (height + 1, taller_count), (height, tile_count - taller_count):
            row_count = prod(run)
            if row_count:
                builder.emit(
                    GemmKernel("int16", run[0], panel.vector_count).name,
                    c.offset_by(first_row * c_stride + panel.first_vector * VECTOR_BYTES),
                    x,
                    panel.weights,
                    rows.offset_by(first_row * INT32_BYTES),
                    panel.terms,
                    row_count,
                    panel.depth,
                    c_stride,
                    *batches,
                )
            first_row += row_count
