"""The two ways to compute the weight gradient of a direct convolution."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.backward_pass import BackwardPass, HessianDiagonalPass
from mnistlm.engine.compiler.conv_geometry import ConvGeometry
from mnistlm.engine.compiler.gemm_tiling import Gemm, emit_gemm_sum
from mnistlm.engine.compiler.gradient_sinks import GradientSink, emit_batch_gradient_tasks
from mnistlm.engine.compiler.ir import Tensor, make_offset_table, outer_sum
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.precision import Bfloat16Precision, Float32Precision, Operand
from mnistlm.engine.ops import CACHE_LINE_BYTES, BufferRef, ceil_divide
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.engine.weight_layout import Region


@dataclass
class WeightGradient:
    builder: PlanBuilder
    geometry: ConvGeometry
    region: Region
    precision: Float32Precision

    def emit(self, x: Tensor, dy: Tensor, backward: BackwardPass) -> None:
        """Emit a block's part of dw = dy · xᵀ, and defer the rest to the update phase."""
        raise NotImplementedError


class BlockWeightGradient(WeightGradient):
    """For few weights at many positions: each block sums its own gradient while it is in cache.

    bfloat16 pairs adjacent output columns.
    """

    def emit(self, x: Tensor, dy: Tensor, backward: BackwardPass) -> None:
        geometry = self.geometry
        x = backward.prepare_input(x)
        gradient = backward.allocate_block_gradient(self.region)
        a = self.precision.convert_tensor(dy, VECTOR_BYTES)
        b = self.precision.convert_tensor(x, geometry.node.stride[1] * VECTOR_BYTES, with_ones=True)
        positions = make_offset_table(geometry.y_positions, geometry.x_positions)
        reductions, mode = backward.split_reduction(positions)
        dy_channels = dy.channel_offsets
        for outputs, taps in self._partition_weights():
            rows = make_offset_table(dy_channels[outputs], geometry.weight_channels[outputs])
            for terms in reductions:
                gemm = Gemm("dot", dy.ref, x.ref, rows, taps[:, ::-1], terms)
                emit_gemm_sum(self.builder, self.precision.convert_gemm(gemm, a, b), gradient, mode)

    def _partition_weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return (output channels, taps) rectangles that hold each weight and bias once."""
        geometry = self.geometry
        is_fully_connected = geometry.connection_table is None
        parts = [
            (outputs, geometry.get_taps(inputs, with_bias=is_fully_connected))
            for outputs, inputs in geometry.partition_inputs(panel_width=1)
        ]
        if not is_fully_connected:
            parts.append((np.arange(geometry.node.shape[0]), geometry.bias_tap))
        return parts


class BatchWeightGradient(WeightGradient):
    """For many weights at few positions, where x and dy are smaller than the gradient.

    Each block saves x and dy in its slot, and the update phase multiplies them for the whole
    batch. dy is saved as [panel of LANES channels, position and sample], with channels in the
    lanes. bfloat16 pairs adjacent samples.
    """

    @property
    def _is_bfloat16(self) -> bool:
        return isinstance(self.precision, Bfloat16Precision)

    @property
    def _terms_per_block(self) -> int:
        """How many times one block uses each weight."""
        return self.geometry.y_positions.size * self.builder.block.samples_per_vector

    @property
    def _panel_stride(self) -> int:
        """Bytes between panels of the saved dy: an odd number of vectors, against aliasing."""
        return (self._terms_per_block | 1) * VECTOR_BYTES

    def emit(self, x: Tensor, dy: Tensor, backward: BackwardPass) -> None:
        if backward.squares_sample_gradients:
            self._emit_squared_sample_gradients(x, dy, backward)
            return
        x = backward.prepare_input(x)
        x_bytes = x.nbytes + x.plane_stride  # with the ones
        saved_x = self._save_input(x, x_bytes)
        dy_bytes = ceil_divide(dy.shape[0], LANES) * self._panel_stride
        saved_dy = self._save_output_gradient(dy, dy_bytes)
        if self._is_bfloat16:
            emit = self.builder.emit
            emit("pack_bfloat16", saved_x, saved_x, x_bytes, FLOAT32_BYTES)
            emit("pack_bfloat16", saved_dy, saved_dy, dy_bytes - VECTOR_BYTES, VECTOR_BYTES)
        backward.defer_update(
            partial(self._emit_update_tasks, saved_x.in_first_slot, saved_dy.in_first_slot)
        )

    def _save_input(self, x: Tensor, nbytes: int) -> BufferRef:
        if self.builder.is_staged and not self._is_bfloat16:
            return x.ref  # it is in the slot already, and will not be packed in place
        overrun = CACHE_LINE_BYTES if self._is_bfloat16 else 0  # packing reads one float ahead
        saved = self.builder.allocate("x", nbytes + overrun, abi.SPACE_SLOT)
        self.builder.emit("copy", saved, x.ref, nbytes)
        return saved

    def _save_output_gradient(self, dy: Tensor, nbytes: int) -> BufferRef:
        builder = self.builder
        saved = builder.allocate("dy", nbytes, abi.SPACE_SLOT)
        positions = self.geometry.y_positions.ravel()
        panel_offsets = np.arange(0, nbytes, self._panel_stride)
        table = make_offset_table(
            outer_sum(panel_offsets, positions * builder.block.samples_per_vector),
            outer_sum(dy.channel_offsets[::LANES], positions),
        )
        if builder.block.samples_in_lanes:
            builder.emit_indexed("transpose", saved, dy.ref, table, VECTOR_BYTES, dy.plane_stride)
        else:
            builder.emit_indexed("copy_indexed_vectors", saved, dy.ref, table)
        return saved

    def _emit_squared_sample_gradients(self, x: Tensor, dy: Tensor, backward: BackwardPass) -> None:
        """At one position (x·dy)² = x²·dy², so only dy² is summed as the pass is repeated."""
        builder = self.builder
        dy_squares = builder.allocate_tensor("dy²", dy.shape)
        with builder.redirect_ops(backward.prologue):
            builder.emit_zero_fill(dy_squares)
        builder.emit("multiply", dy_squares.ref, dy.ref, dy.ref, dy.nbytes, True)
        with builder.redirect_ops(backward.epilogue):
            squaring_pass = HessianDiagonalPass(builder, backward.weights, updates=backward.updates)
            self.emit(x, dy_squares, squaring_pass)

    def _emit_update_tasks(self, x: BufferRef, dy: BufferRef, sink: GradientSink) -> None:
        geometry = self.geometry
        slots = self.builder.slot_offsets
        lane_offsets = np.arange(self.builder.block.samples_per_vector) * FLOAT32_BYTES
        terms = make_offset_table(
            outer_sum(slots, geometry.x_positions, lane_offsets).ravel(),
            outer_sum(slots, np.arange(self._terms_per_block) * VECTOR_BYTES).ravel(),
        )
        for outputs, inputs in geometry.partition_outputs(panel_width=LANES):
            rows = geometry.get_taps(inputs)[:, ::-1]
            columns = make_offset_table(
                outputs // LANES * self._panel_stride, geometry.weight_channels[outputs]
            )
            gemm = Gemm("outer", x, dy, rows, columns, terms)
            (gradient,) = self.precision.convert_gemm(
                gemm, Operand(x, FLOAT32_BYTES), Operand(dy, VECTOR_BYTES)
            )
            self._emit_gradient_tasks(sink, gradient)

    def _emit_gradient_tasks(self, sink: GradientSink, gradient: Gemm) -> None:
        emit_batch_gradient_tasks(self.builder, sink, self.region, gradient)
