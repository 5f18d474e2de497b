"""Depthwise convolution: each channel has its own kernel. See `kernels/depthwise.py`."""

from collections import defaultdict
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.cost_model import Schedule
from mnistlm.engine.compiler.ir import Tensor, make_offset_table, outer_sum
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.stages.base import ConvolutionStage, ReluFusion
from mnistlm.engine.ops import BufferRef
from mnistlm.engine.target import VECTOR_BYTES
from mnistlm.engine.weight_layout import Region
from mnistlm.spec import Node

UNCONNECTED = -1  # in a source table: no source pixel at this tap


class _TapPattern(NamedTuple):
    """The rows, or the columns, of a result whose sums run over the same taps."""

    targets: np.ndarray  # indices in the result
    sources: np.ndarray  # for each target, the index that its first tap reads
    taps: np.ndarray  # indices in the kernel
    shifts: np.ndarray  # for each tap, the distance of its source from the first tap's


class DepthwiseConvolution(ConvolutionStage):
    """Pads its input with zeros itself, by leaving out the taps that are outside it."""

    def __init__(
        self, builder: PlanBuilder, x: Tensor, node: Node, region: Region, schedule: Schedule
    ) -> None:
        super().__init__(builder, x, node, region, schedule)
        self._kernel_width = node.kernel[1]
        self._panel_size = (prod(node.kernel) + 1) * VECTOR_BYTES
        self._input_indices = [_list_input_indices(node, axis) for axis in (0, 1)]

    def fuse_relu(self) -> ReluFusion:
        self.applies_relu = True
        return ReluFusion.FORWARD

    def emit_forward(self, weights: BufferRef) -> None:
        mode = abi.MODE_STORE_RELU if self.applies_relu else abi.MODE_STORE
        self._emit_convolution(self.y, self.x, weights, self._input_indices, True, mode)

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        tangent_y = self.allocate_tangent()
        self._emit_convolution(tangent_y, tangent_x, weights, self._input_indices, False)
        return tangent_y

    def emit_weight_jvp(self, tangent_y: Tensor, direction: BufferRef, mode: int) -> None:
        self._emit_convolution(tangent_y, self.x, direction, self._input_indices, True, mode)

    def emit_gradients(
        self, x: Tensor | None, dy: Tensor, backward: BackwardPass, needs_dx: bool
    ) -> Tensor | None:
        if x is not None:
            self._emit_weight_gradient(x, dy, backward)
        if not needs_dx:
            return None
        dx = self.builder.allocate_tensor("dx", self.x.shape, zeroed=False)
        output_indices = list(map(_invert_source_table, self._input_indices, dx.shape[1:]))
        self._emit_convolution(dx, dy, backward.weights, output_indices, False)
        return dx

    def _emit_convolution(
        self,
        target: Tensor,
        source: Tensor,
        weights: BufferRef,
        source_tables: list[np.ndarray],
        add_bias: bool,
        mode: int = abi.MODE_STORE,
    ) -> None:
        self.builder.emit(
            "depthwise_conv",
            target.ref,
            source.ref,
            self.region.locate_in(weights),
            *self._build_geometry(target, source, source_tables, slice(None)),
            add_bias,
            mode,
        )

    def _emit_weight_gradient(self, x: Tensor, dy: Tensor, backward: BackwardPass) -> None:
        builder = self.builder
        add_bias = x is self.x  # the other possibility is a tangent, and the bias's input is fixed
        x = backward.prepare_input(x)
        gradient = backward.allocate_block_gradient(self.region)
        sums = builder.allocate("sums", self._panel_size)
        reductions, mode = backward.split_reduction(np.arange(builder.block.group_count))
        for groups in reductions:
            geometry = self._build_geometry(dy, x, self._input_indices, groups)
            builder.emit(
                "depthwise_weight_gradient",
                dy.ref,
                x.ref,
                gradient,
                *geometry,
                add_bias,
                mode,
                sums,
            )

    def _build_geometry(
        self,
        target: Tensor,
        source: Tensor,
        source_tables: list[np.ndarray],
        groups: np.ndarray | slice,
    ) -> tuple[np.ndarray | int, ...]:
        """Return the kernels' arguments from `segments` to `broadcast`, for `groups` of samples."""
        segments: list[np.ndarray] = []
        positions = []
        start = 0
        for rows, columns in product(*map(_group_by_taps, source_tables)):
            target_grid = _get_pixel_offsets(rows.targets, columns.targets, target.shape[2])
            source_grid = _get_pixel_offsets(rows.sources, columns.sources, source.shape[2])
            table = make_offset_table(
                outer_sum(target.group_offsets[groups], target_grid),
                outer_sum(source.group_offsets[groups], source_grid),
            )
            segments += _make_segments(
                range(start, start + len(table)),
                _get_pixel_offsets(rows.shifts, columns.shifts, source.shape[2]),
                _get_pixel_offsets(rows.taps, columns.taps, self._kernel_width),
            )
            positions.append(table)
            start += len(table)
        return (
            np.array(segments),
            len(segments),
            np.vstack(positions),
            target.plane_count,
            target.plane_stride,
            source.plane_stride,
            self._panel_size,
            self.builder.block.samples_in_lanes,
        )


def _list_input_indices(node: Node, axis: int) -> np.ndarray:
    """Return the source table [output index, tap] of input indices along `axis`."""
    starts = np.arange(node.shape[1 + axis]) * node.stride[axis] - node.padding[axis]
    indices = outer_sum(starts, np.arange(node.kernel[axis]) * node.dilation[axis])
    return np.where((indices >= 0) & (indices < node.input_shape[1 + axis]), indices, UNCONNECTED)


def _invert_source_table(input_indices: np.ndarray, input_length: int) -> np.ndarray:
    """Return the source table [input index, tap] of output indices, for the input gradient."""
    output_indices = np.full((input_length, input_indices.shape[1]), UNCONNECTED)
    outputs, taps = np.nonzero(input_indices != UNCONNECTED)
    output_indices[input_indices[outputs, taps], taps] = outputs
    return output_indices


def _group_by_taps(source_table: np.ndarray) -> list[_TapPattern]:
    """Group the rows of a source table by which of their taps are connected."""
    targets_by_mask = defaultdict(list)
    for target, is_connected in enumerate(source_table != UNCONNECTED):
        targets_by_mask[tuple(is_connected)].append(target)
    patterns = []
    for is_connected, targets in targets_by_mask.items():
        taps = np.flatnonzero(is_connected)
        sources = source_table[targets][:, taps]
        first_sources = sources[:, 0] if len(taps) else np.zeros(len(targets), int)
        shifts = sources[0] - first_sources[0]
        patterns.append(_TapPattern(np.array(targets), first_sources, taps, shifts))
    return patterns


def _get_pixel_offsets(rows: np.ndarray, columns: np.ndarray, width: int) -> np.ndarray:
    """Return the flat byte offsets of `rows` × `columns` in a grid of vectors."""
    return outer_sum(rows * width, columns).ravel() * VECTOR_BYTES


def _make_segments(
    positions: range, source_offsets: np.ndarray, weight_offsets: np.ndarray
) -> list[np.ndarray]:
    """Split the taps of some positions into segments. Without taps, one segment writes the bias."""
    tap_count = len(source_offsets)
    segments = []
    for first_tap in range(0, max(tap_count, 1), abi.SEGMENT_MAX_TAPS):
        count = min(tap_count - first_tap, abi.SEGMENT_MAX_TAPS)
        segment = np.zeros(abi.SEGMENT_FIELD_COUNT, int)
        segment[abi.SEGMENT_START] = positions.start
        segment[abi.SEGMENT_STOP] = positions.stop
        segment[abi.SEGMENT_TAP_COUNT] = count
        segment[abi.SEGMENT_IS_FIRST] = first_tap == 0
        segment[abi.SEGMENT_IS_LAST] = first_tap + count == tap_count
        segment[abi.SEGMENT_X_OFFSETS :][:count] = source_offsets[first_tap:][:count]
        segment[abi.SEGMENT_WEIGHT_OFFSETS :][:count] = weight_offsets[first_tap:][:count]
        segments.append(segment)
    return segments
