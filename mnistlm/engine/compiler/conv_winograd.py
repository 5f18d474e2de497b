"""Winograd convolution; `engine/winograd_matrices.py` has the transforms' matrices.

At each interpolation point the layer is a matrix product over channels. In the notation of Lavin
and Gray (2016), with v the transformed input tiles and u the transformed kernels:

    forward           m = u · v      y is the inverse transform of m
    input gradient    dv = uᵀ · dm   dm is transformed from dy, and dx from dv
    weight gradient   du = dm · vᵀ   dw is transformed from du

Transformed tiles are stored as [point, channel, tile], with a row of ones after the input
channels. Transformed kernels are [point, panel, input channel and then bias, lane]. Tiles are
processed in chunks that stay in cache, and the backward pass recomputes v. With channels in the
lanes only the forward pass is supported.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal, NamedTuple

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES, INT32_BYTES
from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.conv_direct import DirectConvolution
from mnistlm.engine.compiler.cost_model import Schedule
from mnistlm.engine.compiler.gemm_tiling import Gemm
from mnistlm.engine.compiler.ir import Tensor, make_offset_table, outer_sum, split_evenly
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.stages.base import ConvolutionStage, ReluFusion
from mnistlm.engine.compiler.stages.merge import emit_sum
from mnistlm.engine.kernel_catalog import WinogradKernel
from mnistlm.engine.ops import CACHE_LINE_BYTES, BufferRef, Op, ceil_divide, round_up
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.engine.weight_layout import Region, get_output_channel_indices
from mnistlm.engine.winograd_matrices import UNIT_POINT_INDEX
from mnistlm.spec import Node

CHUNK_BYTES = 256 << 10  # of one transformed operand
MIN_CHUNK_TILES = 6  # so that each weight that is loaded is used this many times
OUT_OF_BOUNDS = -1  # in a tile table: a pixel that is read as zero and never written

Direction = Literal["to_points", "to_spatial"]


class _TileTransform(NamedTuple):
    """The transform between the tiles of one tensor and the interpolation points."""

    operand: str  # "input" or "output"
    tile_side: int
    table: BufferRef  # offsets [tile, row, column] within a plane


class WinogradConvolution(ConvolutionStage):
    """Pads and centers its input itself. It has no Jacobian-vector product."""

    def __init__(
        self,
        builder: PlanBuilder,
        x: Tensor,
        node: Node,
        region: Region,
        schedule: Schedule,
        center_indices: np.ndarray | None,
    ) -> None:
        """`center_indices` locates each input channel's center in the weight buffer."""
        super().__init__(builder, x, node, region, schedule)
        self._center_indices = center_indices
        self._input_count = x.shape[0]
        self._output_count = node.shape[0]
        self._kernel_side = node.kernel[0]
        output_side = schedule.winograd_tile
        input_side = output_side + self._kernel_side - 1
        self._transformed_side = input_side
        self._point_count = input_side**2
        # A constant input, and therefore the bias, is nonzero at this point only.
        self._unit_point = UNIT_POINT_INDEX * (input_side + 1)

        size = schedule.output_size
        x_table = _make_tile_table(x, x.shape[1:], size, output_side, input_side, node.padding[:2])
        y_table = _make_tile_table(self.y, size, size, output_side, output_side, (0, 0))
        self._x_transform = _TileTransform("input", input_side, builder.add_constant(x_table))
        self._y_transform = _TileTransform("output", output_side, builder.add_constant(y_table))

        transposed_row_count = round_up(self.y.plane_count, builder.block.samples_per_vector)
        row_count = max(x.plane_count + 1, transposed_row_count)
        tiles_per_chunk = CHUNK_BYTES // (self._point_count * row_count * VECTOR_BYTES)
        tiles_per_chunk = max(tiles_per_chunk, MIN_CHUNK_TILES)
        self._chunks = split_evenly(np.arange(len(x_table)), tiles_per_chunk, multiple=2)
        self._row_stride = max(map(len, self._chunks)) * VECTOR_BYTES
        self._point_stride = _round_to_odd_cache_lines(row_count * self._row_stride)

        self._panel_count = ceil_divide(self._output_count, LANES)
        self._u_panel_stride = (self._input_count + 1) * VECTOR_BYTES
        self._u_point_stride = _round_to_odd_cache_lines(self._panel_count * self._u_panel_stride)
        u_indices = get_output_channel_indices(self._output_count, self._input_count)
        self._u_channels = FLOAT32_BYTES * u_indices
        self._u_by_weights: dict[BufferRef, BufferRef] = {}
        # [point, (offset in tiles, offset in kernels, offset in tiles)]
        self._point_batches = np.outer(
            np.arange(self._point_count),
            [self._point_stride, self._u_point_stride, self._point_stride],
        )

    def fuse_relu(self) -> ReluFusion:
        self.applies_relu = True
        return ReluFusion.FORWARD

    def emit_forward(self, weights: BufferRef) -> None:
        self._emit_convolution(self.y, self.x, weights, self.applies_relu)

    def _emit_convolution(
        self, y: Tensor, x: Tensor, weights: BufferRef, apply_relu: bool = False
    ) -> None:
        u = self._get_transformed_kernels(weights)
        v = self._allocate_tiles("v")
        m = self._allocate_tiles("m")
        bias_input = self._get_bias_input(x)
        emit_gemms = self._cache_ops(
            partial(self._emit_forward_gemms, m, u, v, weights, bias_input)
        )
        for chunk in self._chunks:
            self._emit_transform(self._x_transform, "to_points", v, x, chunk)
            emit_gemms(len(chunk))
            self._emit_transform(self._y_transform, "to_spatial", m, y, chunk, apply_relu)

    def _get_bias_input(self, x: Tensor | None) -> int:
        """Return what the bias multiplies: 1 with the layer's input, and 0 with its tangent."""
        return int(x is self.x)

    def emit_gradients(
        self, x: Tensor | None, dy: Tensor, backward: BackwardPass, needs_dx: bool
    ) -> Tensor | None:
        builder = self.builder
        # To stay in cache, each of two buffers holds two values in turn.
        dm = v = self._allocate_tiles("dm")
        dv = transposed_dm = self._allocate_tiles("dv")
        dx = None
        if needs_dx:
            dx = builder.allocate_tensor("dx", self.x.shape, zeroed=False)
            builder.emit_zero_fill(dx)
        bias_input = self._get_bias_input(x)
        if x is not None:
            x = backward.prepare_input(x)
        du_bytes = self._point_count * self._u_point_stride
        du = builder.allocate("du", du_bytes, abi.SPACE_SCRATCH, zeroed=False)
        emit_dv = self._cache_ops(partial(self._emit_dv_gemm, dv, dm, backward.weights))
        emit_transpose = self._cache_ops(partial(self._emit_transpose, transposed_dm, dm))
        emit_du = self._cache_ops(
            partial(self._emit_du_gemms, du, v, transposed_dm, backward.weights, bias_input)
        )
        for index, chunk in enumerate(self._chunks):
            self._emit_transform(self._y_transform, "to_points", dm, dy, chunk)
            if dx is not None:
                emit_dv(len(chunk))
                self._emit_transform(self._x_transform, "to_spatial", dv, dx, chunk)
            if x is not None:
                emit_transpose(len(chunk))
                self._emit_transform(self._x_transform, "to_points", v, x, chunk)
                emit_du(len(chunk), abi.MODE_ADD if index else abi.MODE_STORE)
        if x is not None:
            dw = backward.allocate_block_gradient(self.region)
            self._emit_kernel_transform("to_spatial", du, dw, range(self._panel_count))
        return dx

    def _emit_forward_gemms(
        self,
        m: BufferRef,
        u: BufferRef,
        v: BufferRef,
        weights: BufferRef,
        bias_input: int,
        tile_count: int,
    ) -> None:
        """Emit m = u · v at every point, and then add the bias at the unit point."""
        block = self.builder.block
        self._emit_unit_point_terms(v, weights, bias_input, tile_count)
        rows = make_offset_table(self._u_channels, self._get_channel_offsets(self._output_count))
        rows = rows[:: block.channels_per_vector]
        columns = _make_tile_columns(tile_count)
        terms = make_offset_table(
            np.arange(self._input_count + 1) * VECTOR_BYTES,
            np.append(self._get_channel_offsets(self._input_count), self._ones_row_offset),
        )
        batches = self._point_batches
        weight_gemm = Gemm("outer", u, v, rows, columns, terms[:-1], batches)
        bias_gemm = Gemm("outer", u, v, rows, columns, terms[-1:], batches[[self._unit_point]])
        if not block.samples_in_lanes:
            weight_gemm = weight_gemm.swap_operands()
            bias_gemm = bias_gemm.swap_operands()
        weight_gemm.emit(self.builder, m, abi.MODE_STORE)
        bias_gemm.emit(self.builder, m, abi.MODE_ADD)

    def _emit_dv_gemm(
        self, dv: BufferRef, dm: BufferRef, weights: BufferRef, tile_count: int
    ) -> None:
        """Emit dv = uᵀ · dm at every point."""
        u = self._get_transformed_kernels(weights)
        rows = make_offset_table(
            np.arange(self._input_count) * VECTOR_BYTES,
            self._get_channel_offsets(self._input_count),
        )
        columns = _make_tile_columns(tile_count)
        terms = make_offset_table(self._u_channels, self._get_channel_offsets(self._output_count))
        gemm = Gemm("outer", u, dm, rows, columns, terms, self._point_batches)
        gemm.emit(self.builder, dv, abi.MODE_STORE)

    def _emit_transpose(self, transposed_dm: BufferRef, dm: BufferRef, tile_count: int) -> None:
        """Transpose dm to [point, panel, tile, sample, channel], so that du sums over no lanes."""
        panel_starts = outer_sum(
            np.arange(self._point_count) * self._point_stride,
            self._get_channel_offsets(self._output_count)[::LANES],
        )
        tiles = np.arange(tile_count) * VECTOR_BYTES
        table = make_offset_table(
            outer_sum(panel_starts, tiles * LANES), outer_sum(panel_starts, tiles)
        )
        self.builder.emit_indexed(
            "transpose", transposed_dm, dm, table, VECTOR_BYTES, self._row_stride
        )

    def _emit_du_gemms(
        self,
        du: BufferRef,
        v: BufferRef,
        transposed_dm: BufferRef,
        weights: BufferRef,
        bias_input: int,
        tile_count: int,
        mode: int,
    ) -> None:
        """Emit du = dm · vᵀ at every point, and the bias gradient at the unit point."""
        self._emit_unit_point_terms(v, weights, bias_input, tile_count)
        row_count = self._input_count + 1
        rows = make_offset_table(
            self._get_channel_offsets(row_count), np.arange(row_count) * VECTOR_BYTES
        )
        columns = make_offset_table(
            self._get_channel_offsets(self._output_count)[::LANES],
            np.arange(self._panel_count) * self._u_panel_stride,
        )
        term_indices = np.arange(tile_count * LANES)  # over tiles and samples
        terms = make_offset_table(FLOAT32_BYTES * term_indices, VECTOR_BYTES * term_indices)
        batches = self._point_batches[:, [1, 0, 2]]
        weight_gemm = Gemm("outer", v, transposed_dm, rows[:-1], columns, terms, batches)
        bias_batches = batches[[self._unit_point]]
        bias_gemm = Gemm("outer", v, transposed_dm, rows[-1:], columns, terms, bias_batches)
        weight_gemm.emit(self.builder, du, mode)
        bias_gemm.emit(self.builder, du, mode)

    def _emit_unit_point_terms(
        self, v: BufferRef, weights: BufferRef, bias_input: int, tile_count: int
    ) -> None:
        """At the unit point of `v`, write the row of `bias_input` and subtract the centers."""
        point = v.offset_by(self._unit_point * self._point_stride)
        ones_row = point.offset_by(self._ones_row_offset)
        self.builder.emit("fill", ones_row, tile_count * VECTOR_BYTES, bias_input)
        if self._center_indices is None:
            return
        offsets = outer_sum(
            self._get_channel_offsets(self._input_count), np.arange(tile_count) * VECTOR_BYTES
        )
        table = make_offset_table(offsets, FLOAT32_BYTES * self._center_indices.reshape(-1, 1))
        self.builder.emit_indexed("subtract_indexed", point, point, table, weights, True)

    def _get_transformed_kernels(self, weights: BufferRef) -> BufferRef:
        """Return u for `weights`. The first call adds the prelude tasks that compute it."""
        if weights not in self._u_by_weights:
            u = self.builder.allocate_shared("u", self._point_count * self._u_point_stride)
            kernels = self.region.locate_in(weights)
            for panel in range(self._panel_count):
                with self.builder.open_prelude_task():
                    self._emit_kernel_transform("to_points", u, kernels, range(panel, panel + 1))
            self._u_by_weights[weights] = u
        return self._u_by_weights[weights]

    def _emit_kernel_transform(
        self, direction: Direction, u: BufferRef, kernels: BufferRef, panels: range
    ) -> None:
        """Transform `panels` of the kernels. Biases are copied to or from the unit point.

        The tile transform does this, with input channels in place of tiles and panels of planes.
        """
        tap_count = self._input_count * self._kernel_side**2
        panel_stride = (tap_count + 1) * VECTOR_BYTES
        self.builder.emit(
            WinogradKernel("kernel", self._kernel_side, self._transformed_side, direction).name,
            u.offset_by(panels.start * self._u_panel_stride),
            kernels.offset_by(panels.start * panel_stride),
            np.arange(tap_count) * VECTOR_BYTES,
            self._input_count,
            len(panels),
            panel_stride,
            self._u_panel_stride,
            self._u_point_stride,
            False,
        )
        next_panels = np.array(panels) + 1  # the bias is the last vector of its panel
        u_ends = self._unit_point * self._u_point_stride + next_panels * self._u_panel_stride
        biases = make_offset_table(u_ends, next_panels * panel_stride) - VECTOR_BYTES
        if direction == "to_points":
            self.builder.emit_indexed("copy_indexed_vectors", u, kernels, biases)
        else:
            self.builder.emit_indexed("copy_indexed_vectors", kernels, u, biases[:, ::-1])

    def _emit_transform(
        self,
        transform: _TileTransform,
        direction: Direction,
        points: BufferRef,
        tensor: Tensor,
        chunk: np.ndarray,
        apply_relu: bool = False,
    ) -> None:
        """Transform the consecutive tiles whose indices are `chunk`."""
        side = transform.tile_side
        self.builder.emit(
            WinogradKernel(transform.operand, side, self._transformed_side, direction).name,
            points,
            tensor.ref,
            transform.table.offset_by(chunk[0] * side**2 * INT32_BYTES),
            len(chunk),
            tensor.plane_count,
            tensor.plane_stride,
            self._row_stride,
            self._point_stride,
            apply_relu,
        )

    @property
    def _ones_row_offset(self) -> int:
        return self.x.plane_count * self._row_stride

    def _get_channel_offsets(self, channel_count: int) -> np.ndarray:
        """Return each channel's byte offset within one point of the transformed tiles."""
        rows, lanes = np.divmod(np.arange(channel_count), self.builder.block.channels_per_vector)
        return rows * self._row_stride + lanes * FLOAT32_BYTES

    def _allocate_tiles(self, name: str) -> BufferRef:
        nbytes = self._point_count * self._point_stride
        return self.builder.allocate(name, nbytes, abi.SPACE_SCRATCH, zeroed=False)

    def _cache_ops(self, emit_ops: Callable[..., None]) -> Callable[..., None]:
        """Memoize `emit_ops` by its arguments, since chunks of one size run identical ops."""

        @cache
        def record_ops(*arguments: int) -> list[Op]:
            with self.builder.redirect_ops([]) as ops:
                emit_ops(*arguments)
            return ops

        return lambda *arguments: self.builder.ops.extend(record_ops(*arguments))


class DirectForwardWinograd(WinogradConvolution):
    """For curvature products: the forward pass is direct, and the linear passes are Winograd's.

    Winograd's rounding errors would break exact ties in a ReLU or a max-pool, which blank
    backgrounds cause. The derivatives would then be of another linear piece than the gradient's.
    """

    def __init__(
        self, builder: PlanBuilder, x: Tensor, node: Node, region: Region, schedule: Schedule
    ) -> None:
        super().__init__(builder, x, node, region, schedule, center_indices=None)
        self._direct = DirectConvolution(builder, x, node, region, Schedule(node.shape[1:]))
        self.y = self._direct.y

    def fuse_relu(self) -> ReluFusion:
        return self._direct.fuse_relu()

    def emit_forward(self, weights: BufferRef) -> None:
        self._direct.emit_forward(weights)

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        tangent_y = self.allocate_tangent()
        self._emit_convolution(tangent_y, tangent_x, weights)
        return tangent_y

    def emit_weight_jvp(self, tangent_y: Tensor, direction: BufferRef, mode: int) -> None:
        if mode == abi.MODE_STORE:
            self._emit_convolution(tangent_y, self.x, direction)
            return
        term = self.allocate_tangent()
        self._emit_convolution(term, self.x, direction)
        emit_sum(self.builder, tangent_y, [tangent_y, term])


def _make_tile_columns(tile_count: int) -> np.ndarray:
    """Return the column table of a GEMM whose columns are the tiles of a chunk."""
    offsets = np.arange(tile_count) * VECTOR_BYTES
    return make_offset_table(offsets, offsets)


def _round_to_odd_cache_lines(nbytes: int) -> int:
    """Round a stride up so that consecutive points map to different cache sets."""
    return (ceil_divide(nbytes, CACHE_LINE_BYTES) | 1) * CACHE_LINE_BYTES


def _make_tile_table(
    tensor: Tensor,
    valid_size: tuple[int, int],
    output_size: tuple[int, int],
    tile_stride: int,
    tile_side: int,
    padding: tuple[int, int],
) -> np.ndarray:
    """Return offsets [tile, row, column] in a plane, for the tiles that produce `output_size`.

    Pixels outside `valid_size` (height, width) are OUT_OF_BOUNDS.
    """
    rows, columns = (
        outer_sum(np.arange(0, length, tile_stride), np.arange(tile_side)) - margin
        for length, margin in zip(output_size, padding, strict=True)
    )
    rows = rows[:, None, :, None]
    columns = columns[None, :, None, :]
    is_valid = (rows >= 0) & (rows < valid_size[0]) & (columns >= 0) & (columns < valid_size[1])
    offsets = outer_sum(tensor.group_offsets, (rows * tensor.shape[2] + columns) * VECTOR_BYTES)
    return np.where(is_valid, offsets, OUT_OF_BOUNDS).reshape(-1, tile_side, tile_side)
