"""Padding and pooling."""

import numpy as np

from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.ir import Tensor, make_offset_table
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.stages.base import ReluFusion, Stage
from mnistlm.engine.ops import BufferRef
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.spec import Node, Padding


class Pad(Stage):
    """Adds `padding` that holds the constant `value`."""

    def __init__(self, builder: PlanBuilder, x: Tensor, padding: Padding, value: float) -> None:
        super().__init__(builder, x)
        channel_count, height, width = x.shape
        top, left, bottom, right = padding
        padded_shape = channel_count, top + height + bottom, left + width + right
        self.y = builder.allocate_tensor("padded", padded_shape)
        corner_offset = (top * padded_shape[2] + left) * VECTOR_BYTES
        self._table = make_offset_table(
            corner_offset + self.y.get_vector_offsets((height, width)),
            x.get_vector_offsets((height, width)),
        )
        self._value = value

    def emit_forward(self, weights: BufferRef) -> None:
        if self._value:  # otherwise the buffer's initial zeros remain
            border = np.setdiff1d(self.y.get_vector_offsets(self.y.shape[1:]), self._table[:, 0])
            constant = self.builder.add_constant(np.full(LANES, self._value))
            table = make_offset_table(border, 0)
            self.builder.emit_indexed("copy_indexed_vectors", self.y.ref, constant, table)
        self.builder.emit_indexed("copy_indexed_vectors", self.y.ref, self.x.ref, self._table)

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        tangent_y = self.allocate_tangent()
        self.builder.emit_indexed("copy_indexed_vectors", tangent_y.ref, tangent_x.ref, self._table)
        return tangent_y

    def emit_backward(self, dy: Tensor, backward: BackwardPass, can_overwrite: bool) -> Tensor:
        dx = self.builder.allocate_tensor("dx", self.x.shape, zeroed=False)
        self.builder.emit_indexed("copy_indexed_vectors", dx.ref, dy.ref, self._table[:, ::-1])
        return dx


class SumPool(Stage):
    """The sum of each window, multiplied by `scale`."""

    def __init__(self, builder: PlanBuilder, x: Tensor, node: Node, scale: float = 1.0) -> None:
        super().__init__(builder, x)
        self.y = self.allocate_output(node.shape)
        self._scale = scale
        self._argmax_indices: BufferRef | None = None  # if set, only these inputs are summed
        windows = make_offset_table(
            self.y.get_vector_offsets(node.shape[1:]),
            x.get_vector_offsets(node.shape[1:], node.stride),
        )
        taps = x.get_grid_offsets(node.kernel)
        self._window_arguments = (
            builder.add_constant(windows),
            len(windows),
            builder.add_constant(taps),
            taps.size,
        )
        self._windows_overlap = node.kernel[0] > node.stride[0] or node.kernel[1] > node.stride[1]
        self._windows_tile_input = self.y.unit_count * taps.size == x.unit_count

    def emit_forward(self, weights: BufferRef) -> None:
        self._emit_window_sums(self.y, self.x)

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        tangent_y = self.allocate_tangent()
        self._emit_window_sums(tangent_y, tangent_x)
        return tangent_y

    def _emit_window_sums(self, y: Tensor, x: Tensor) -> None:
        scale = np.array([self._scale])
        self.builder.emit(
            "sum_pool_forward", y.ref, x.ref, *self._window_arguments, self._argmax_indices, scale
        )

    def emit_backward(self, dy: Tensor, backward: BackwardPass, can_overwrite: bool) -> Tensor:
        writes_every_input = self._windows_overlap or self._windows_tile_input
        dx = self.builder.allocate_tensor("dx", self.x.shape, zeroed=not writes_every_input)
        if self._windows_overlap:
            self.builder.emit_zero_fill(dx)
        scale = self._scale**2 if backward.squares_factors else self._scale
        self.builder.emit(
            "pool_backward",
            dy.ref,
            dx.ref,
            *self._window_arguments,
            self._argmax_indices,
            np.array([scale]),
            self._windows_overlap,
        )
        return dx


class MaxPool(SumPool):
    """The maximum of each window. Its derivatives are those of a sum over the argmax alone."""

    def __init__(self, builder: PlanBuilder, x: Tensor, node: Node, save_argmax: bool) -> None:
        super().__init__(builder, x, node)
        if save_argmax:
            self._argmax_indices = builder.allocate("argmax", self.y.nbytes, zeroed=False)

    def fuse_relu(self) -> ReluFusion:
        self.applies_relu = True
        return ReluFusion.ALL_PASSES

    def emit_forward(self, weights: BufferRef) -> None:
        self.builder.emit(
            "max_pool_forward",
            self.y.ref,
            self.x.ref,
            *self._window_arguments,
            self._argmax_indices,
            self.applies_relu,
        )
