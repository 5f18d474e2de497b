"""Direct convolution: an implicit GEMM for each fully connected block of the connection table.

A dense layer is a convolution whose kernel covers its whole input.
"""

from dataclasses import replace

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.conv_geometry import ConvGeometry
from mnistlm.engine.compiler.conv_weight_gradient import BatchWeightGradient, BlockWeightGradient
from mnistlm.engine.compiler.cost_model import Schedule
from mnistlm.engine.compiler.gemm_tiling import MAX_DEPTH, Gemm, GemmKind, emit_gemm_sum
from mnistlm.engine.compiler.ir import Tensor, make_offset_table, outer_sum, split_evenly
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.precision import Bfloat16Precision, Float32Precision
from mnistlm.engine.compiler.stages.base import ConvolutionStage, ReluFusion
from mnistlm.engine.ops import BufferRef
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.engine.weight_layout import Region
from mnistlm.spec import Node

ROWS_PER_TASK = 6 * LANES  # of a layer whose schedule has `split_by_rows`


class UntiedBias:
    """A bias for each output unit. Like a tied bias, it multiplies the extra plane of `x`.

    It needs samples in the lanes.
    """

    def __init__(self, builder: PlanBuilder, region: Region) -> None:
        self._builder = builder
        self._region = region
        (indices,) = region.indices.values()
        self._offsets = FLOAT32_BYTES * indices.ravel()

    def emit_addition(self, y: Tensor, x: Tensor, all_weights: BufferRef) -> None:
        rows = make_offset_table(self._offsets, y.unit_offsets)
        columns = make_offset_table(x.nbytes, y.group_offsets)
        biases = self._region.locate_in(all_weights)
        gemm = Gemm("outer", biases, x.ref, rows, columns, make_offset_table(0, 0))
        gemm.emit(self._builder, y.ref, abi.MODE_ADD)

    def emit_gradient(self, x: Tensor, dy: Tensor, backward: BackwardPass) -> None:
        gradient = backward.allocate_block_gradient(self._region)
        rows = make_offset_table(dy.unit_offsets, self._offsets)
        columns = make_offset_table(x.nbytes, 0)
        reductions, mode = backward.split_reduction(make_offset_table(dy.group_offsets, 0))
        for terms in reductions:
            Gemm("dot", dy.ref, x.ref, rows, columns, terms).emit(self._builder, gradient, mode)


class DirectConvolution(ConvolutionStage):
    """Convolves an input that has already been padded and centered."""

    def __init__(
        self,
        builder: PlanBuilder,
        x: Tensor,
        node: Node,
        region: Region,
        schedule: Schedule,
        untied_bias_region: Region | None = None,
    ) -> None:
        super().__init__(builder, x, node, region, schedule)
        x.enable_ones_plane()
        self._geometry = ConvGeometry(x, self.y, node, schedule.is_fully_connected)
        self._precision = (Bfloat16Precision if schedule.bfloat16 else Float32Precision)(builder)
        method = BatchWeightGradient if schedule.batch_weight_gradient else BlockWeightGradient
        self._weight_gradient = method(builder, self._geometry, region, self._precision)
        self._panel_width = builder.block.channels_per_vector
        self._untied_bias = untied_bias_region and UntiedBias(builder, untied_bias_region)

    def fuse_relu(self) -> ReluFusion:
        """Fuse only if one kernel call completes each output."""
        blocks = self._geometry.partition_outputs(self._panel_width)
        max_tap_count = max(len(block.inputs) for block in blocks) * self._geometry.x_taps[0].size
        if max_tap_count >= MAX_DEPTH["outer"] or self.schedule.bfloat16 or self._untied_bias:
            return ReluFusion.NONE
        self.applies_relu = True
        return ReluFusion.FORWARD

    def emit_forward(self, weights: BufferRef) -> None:
        mode = abi.MODE_STORE_RELU if self.applies_relu else abi.MODE_STORE
        self._emit_convolution(self.y, self.x, weights, mode)

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        tangent_y = self.allocate_tangent()
        # The extra plane of a tangent holds zeros, so no bias is added.
        self._emit_convolution(tangent_y, tangent_x, weights, abi.MODE_STORE)
        return tangent_y

    def emit_weight_jvp(self, tangent_y: Tensor, direction: BufferRef, mode: int) -> None:
        self._emit_convolution(tangent_y, self.x, direction, mode)

    def emit_gradients(
        self, x: Tensor | None, dy: Tensor, backward: BackwardPass, needs_dx: bool
    ) -> Tensor | None:
        if x is not None:
            self._weight_gradient.emit(x, dy, backward)
            if self._untied_bias:
                self._untied_bias.emit_gradient(x, dy, backward)
        return self._emit_input_gradient(dy, backward.weights) if needs_dx else None

    def _emit_convolution(self, y: Tensor, x: Tensor, all_weights: BufferRef, mode: int) -> None:
        """Emit y = weights · x. bfloat16 pairs adjacent input channels."""
        geometry = self._geometry
        weights = self.region.locate_in(all_weights)
        channel_stride = geometry.weight_taps[0].size * VECTOR_BYTES
        a = self._precision.convert_weights(weights, self.region, channel_stride)
        b = self._precision.convert_tensor(x, x.plane_stride, with_ones=True)
        columns = make_offset_table(geometry.x_positions, geometry.y_positions)
        y_channels = y.channel_offsets
        for outputs, inputs in geometry.partition_outputs(self._panel_width):
            rows = make_offset_table(geometry.weight_channels[outputs], y_channels[outputs])
            gemm = Gemm("outer", weights, x.ref, rows, columns, geometry.get_taps(inputs))
            if not self.builder.block.samples_in_lanes:
                gemm = gemm.swap_operands()
            self._emit_gemms(self._precision.convert_gemm(gemm, a, b), y.ref, mode)
        if self._untied_bias:
            self._untied_bias.emit_addition(y, x, all_weights)

    def _emit_input_gradient(self, dy: Tensor, all_weights: BufferRef) -> Tensor:
        """Emit dx = weightsᵀ · dy. bfloat16 pairs adjacent output channels."""
        geometry = self._geometry
        weights = self.region.locate_in(all_weights)
        accumulates = geometry.windows_overlap
        dx = self.builder.allocate_tensor("dx", self.x.shape, zeroed=not accumulates)
        if accumulates:
            self.builder.emit_zero_fill(dx)
        a = self._precision.convert_weights(weights, self.region, FLOAT32_BYTES)
        b = self._precision.convert_tensor(dy, dy.plane_stride)
        kind: GemmKind = "outer" if self.builder.block.samples_in_lanes else "dot"
        mode = abi.MODE_ADD if accumulates else abi.MODE_STORE
        dy_channels = dy.channel_offsets
        bands = list(geometry.iter_row_bands())
        for outputs, inputs in geometry.partition_inputs(self._panel_width):
            for band in bands:
                rows = make_offset_table(
                    geometry.weight_taps[inputs, band.kernel_rows],
                    geometry.x_taps[inputs, band.kernel_rows],
                )
                terms = make_offset_table(
                    outer_sum(geometry.weight_channels[outputs], band.weight_shifts),
                    outer_sum(dy_channels[outputs], band.dy_shifts),
                )
                gemm = Gemm(kind, weights, dy.ref, rows, band.columns, terms)
                self._emit_gemms(self._precision.convert_gemm(gemm, a, b), dx.ref, mode)
        return dx

    def _emit_gemms(self, gemms: list[Gemm], c: BufferRef, mode: int) -> None:
        if self.schedule.split_by_rows:
            self.builder.add_batch_phase(lambda: self._emit_row_tasks(gemms, c, mode))
        else:
            emit_gemm_sum(self.builder, gemms, c, mode)

    def _emit_row_tasks(self, gemms: list[Gemm], c: BufferRef, mode: int) -> None:
        """Give each task some rows for the whole batch, so that it reads only their weights."""
        builder = self.builder
        columns = np.add.outer(builder.slot_offsets, gemms[0].columns).reshape(-1, 2)
        for rows in split_evenly(gemms[0].rows, ROWS_PER_TASK, ROWS_PER_TASK // 2):
            parts = [
                replace(gemm, b=gemm.b.in_first_slot, rows=rows, columns=columns) for gemm in gemms
            ]
            with builder.open_batch_task():
                emit_gemm_sum(builder, parts, c.in_first_slot, mode)
