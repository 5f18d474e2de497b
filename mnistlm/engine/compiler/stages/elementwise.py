"""Stages in which each output depends only on the input at the same index."""

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.ir import Tensor, get_sample_record, make_offset_table, outer_sum
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.stages.base import Stage
from mnistlm.engine.ops import BufferRef
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.spec.values import MAX_UNITS

PIECEWISE_LINEAR_ACTIVATIONS = ("relu", "leaky-relu", "relu6")


class Activation(Stage):
    """An increasing function. It is applied in place, since its output determines its slope."""

    commutes_with_max_pool = True

    def __init__(self, builder: PlanBuilder, x: Tensor, name: str, is_fused: bool = False) -> None:
        """If `is_fused`, the previous stage applies the function in the forward pass."""
        super().__init__(builder, x)
        self.y = x
        self._name = name
        self._kind = abi.ACTIVATIONS.index(name)
        self._is_fused = is_fused

    def emit_forward(self, weights: BufferRef) -> None:
        if not self._is_fused:
            x = self.x
            self.builder.emit("activation_forward", self.y.ref, x.ref, x.nbytes, self._kind)

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        tangent_y = self.allocate_tangent()
        self._emit_multiply_by_slope(tangent_y, tangent_x, square_slope=False)
        return tangent_y

    def emit_backward(self, dy: Tensor, backward: BackwardPass, can_overwrite: bool) -> Tensor:
        dx = dy if can_overwrite else self.builder.allocate_tensor("dx", dy.shape, zeroed=False)
        self._emit_multiply_by_slope(dx, dy, backward.squares_factors)
        return dx

    def emit_second_order_term(self, dy: Tensor, tangent_x: Tensor) -> Tensor | None:
        if self._name in PIECEWISE_LINEAR_ACTIVATIONS:
            return None
        term = self.builder.allocate_tensor("hvp", dy.shape, zeroed=False)
        self.builder.emit(
            "activation_hvp", term.ref, dy.ref, tangent_x.ref, self.x.ref, dy.nbytes, self._kind
        )
        return term

    def _emit_multiply_by_slope(self, output: Tensor, factor: Tensor, square_slope: bool) -> None:
        operands = output.ref, factor.ref, self.x.ref
        self.builder.emit("activation_backward", *operands, factor.nbytes, self._kind, square_slope)


class NonMonotonicActivation(Activation):
    """GELU or SiLU, whose slope needs the input, which is kept."""

    commutes_with_max_pool = False

    def __init__(self, builder: PlanBuilder, x: Tensor, name: str) -> None:
        super().__init__(builder, x, name)
        self.y = self.allocate_output(x.shape)


class Center(Stage):
    """Subtracts estimates of the input's means, which are stored in the weight buffer."""

    def __init__(self, builder: PlanBuilder, x: Tensor, center_indices: np.ndarray) -> None:
        """`center_indices` broadcasts to `x.shape`; a position's channels are consecutive."""
        super().__init__(builder, x)
        self.y = self.allocate_output(x.shape)
        self._center_indices = center_indices

    def emit_forward(self, weights: BufferRef) -> None:
        x = self.x
        center_offsets = FLOAT32_BYTES * self._center_indices[:: x.block.channels_per_vector, None]
        table = make_offset_table(x.get_vector_offsets(x.shape[1:]), center_offsets)
        self.builder.emit_indexed(
            "subtract_indexed", self.y.ref, x.ref, table, weights, x.block.samples_in_lanes
        )

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        return tangent_x

    def emit_backward(self, dy: Tensor, backward: BackwardPass, can_overwrite: bool) -> Tensor:
        return dy


class _Scale(Stage):
    """Multiplies by `_mask`, which is laid out as `x` is, and does not depend on it."""

    _mask: BufferRef

    def __init__(self, builder: PlanBuilder, x: Tensor) -> None:
        super().__init__(builder, x)
        self.y = self.allocate_output(x.shape)

    def emit_forward(self, weights: BufferRef) -> None:
        self._emit_masking(self.y, self.x)

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        tangent_y = self.allocate_tangent()
        self._emit_masking(tangent_y, tangent_x)
        return tangent_y

    def emit_backward(self, dy: Tensor, backward: BackwardPass, can_overwrite: bool) -> Tensor:
        dx = dy if can_overwrite else self.builder.allocate_tensor("dx", dy.shape, zeroed=False)
        self._emit_masking(dx, dy)
        if backward.squares_factors:
            self._emit_masking(dx, dx)
        return dx

    def _emit_masking(self, output: Tensor, source: Tensor) -> None:
        self.builder.emit("multiply", output.ref, source.ref, self._mask, source.nbytes, False)


class PositionScale(_Scale):
    """Multiplies every channel by constant `factors` [row, column]."""

    def __init__(self, builder: PlanBuilder, x: Tensor, factors: np.ndarray) -> None:
        super().__init__(builder, x)
        vectors = np.zeros((x.nbytes // VECTOR_BYTES, LANES), np.float32)
        vectors[x.get_vector_offsets(x.shape[1:]) // VECTOR_BYTES] = factors[..., None]
        self._mask = builder.add_constant(vectors)


class Dropout(_Scale):
    """Inverted dropout. A unit's mask is a hash of its counter and the sample's random key."""

    def __init__(self, builder: PlanBuilder, x: Tensor, rate: float, stream: int) -> None:
        """Layers with different values of `stream` get independent masks."""
        super().__init__(builder, x)
        self._mask = builder.allocate("mask", x.nbytes)
        self._rate = rate
        self._stream = stream

    def emit_forward(self, weights: BufferRef) -> None:
        builder = self.builder
        x = self.x
        vector_offsets = x.get_vector_offsets(x.shape[1:])[:, 0].ravel()  # in the first group
        table = builder.add_constant(np.append(vector_offsets, self._get_counters(vector_offsets)))
        key_scratch = builder.allocate("keys", 2 * VECTOR_BYTES)
        for group, group_offset in enumerate(x.group_offsets):
            builder.emit(
                "sample_dropout_mask",
                self._mask.offset_by(group_offset),
                table,
                len(vector_offsets),
                key_scratch,
                get_sample_record(group * x.block.samples_per_vector),
                x.block.samples_in_lanes,
                np.array([self._rate]),
            )
        super().emit_forward(weights)

    def _get_counters(self, vector_offsets: np.ndarray) -> np.ndarray:
        """Return counters [vector, lane]. A unit's is the same whichever axis is in the lanes."""
        x = self.x
        counters = np.zeros(x.nbytes // FLOAT32_BYTES, np.int32)  # laid out as x is
        unit_lanes = outer_sum(
            x.unit_offsets // FLOAT32_BYTES, np.arange(x.block.samples_per_vector)
        )
        counters[unit_lanes] = self._stream * MAX_UNITS + np.arange(x.unit_count)[:, None]
        return counters[outer_sum(vector_offsets // FLOAT32_BYTES, np.arange(LANES))]
