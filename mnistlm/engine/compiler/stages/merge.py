"""Stages with several inputs: their sum, their product and their concatenation."""

from collections.abc import Sequence

import numpy as np

from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.ir import Tensor, make_offset_table, outer_sum
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.stages.base import ReluFusion, Stage
from mnistlm.engine.ops import BufferRef
from mnistlm.spec import Shape

InputTangents = Sequence[Tensor | None]  # for each input; None if it does not depend on the weights


def emit_sum(
    builder: PlanBuilder, output: Tensor, terms: Sequence[Tensor], apply_relu: bool = False
) -> None:
    """Add two or more `terms`, of which the first may be `output` itself."""
    partial_sum = terms[0]
    for index, term in enumerate(terms[1:], start=1):
        is_last = index == len(terms) - 1
        operands = output.ref, partial_sum.ref, term.ref
        builder.emit("add", *operands, output.nbytes, apply_relu and is_last)
        partial_sum = output


class MergeStage(Stage):
    """Its derivatives are by input, in place of `emit_jvp` and `emit_backward`."""

    def __init__(self, builder: PlanBuilder, *inputs: Tensor, shape: Shape) -> None:
        super().__init__(builder, inputs[0])
        self.inputs = inputs
        self.y = self.allocate_output(shape)

    def emit_merged_jvp(self, tangents: InputTangents) -> Tensor:
        """Return the tangent of `y`. At least one input has a tangent."""
        raise NotImplementedError

    def emit_input_gradient(self, index: int, dy: Tensor, backward: BackwardPass) -> Tensor:
        """Return the gradient of input `index`. `dy` is not overwritten."""
        raise NotImplementedError

    def emit_cross_term(self, index: int, dy: Tensor, tangents: InputTangents) -> Tensor | None:
        """Return the derivative of that gradient along `tangents` at fixed `dy`, or None for 0."""
        return None


class Add(MergeStage):
    """The sum of its inputs."""

    def fuse_relu(self) -> ReluFusion:
        self.applies_relu = True
        return ReluFusion.FORWARD

    def emit_forward(self, weights: BufferRef) -> None:
        emit_sum(self.builder, self.y, self.inputs, self.applies_relu)

    def emit_merged_jvp(self, tangents: InputTangents) -> Tensor:
        terms = [tangent for tangent in tangents if tangent is not None]
        if len(terms) == 1:
            return terms[0]
        tangent_y = self.allocate_tangent()
        emit_sum(self.builder, tangent_y, terms)
        return tangent_y

    def emit_input_gradient(self, index: int, dy: Tensor, backward: BackwardPass) -> Tensor:
        return dy


class Concat(MergeStage):
    """The channels of its inputs, in order."""

    def emit_forward(self, weights: BufferRef) -> None:
        for index, x in enumerate(self.inputs):
            self._emit_copy(index, x, self.y, to_merged=True)

    def emit_merged_jvp(self, tangents: InputTangents) -> Tensor:
        tangent_y = self.allocate_tangent()
        for index, tangent in enumerate(tangents):
            if tangent is not None:
                self._emit_copy(index, tangent, tangent_y, to_merged=True)
        return tangent_y

    def emit_input_gradient(self, index: int, dy: Tensor, backward: BackwardPass) -> Tensor:
        dx = self.builder.allocate_tensor("dx", self.inputs[index].shape, zeroed=False)
        self._emit_copy(index, dx, dy, to_merged=False)
        return dx

    def _emit_copy(self, index: int, part: Tensor, merged: Tensor, to_merged: bool) -> None:
        """Copy between `part` and the channels of `merged` that input `index` occupies."""
        start = sum(x.shape[0] for x in self.inputs[:index])
        channel_offsets = merged.channel_offsets[start : start + part.shape[0]]
        plane_width = part.block.channels_per_vector
        if start % plane_width == 0 and part.shape[0] % plane_width == 0:
            planes = merged.ref.offset_by(channel_offsets[0])
            operands = (planes, part.ref) if to_merged else (part.ref, planes)
            self.builder.emit("copy", *operands, part.nbytes)
            return
        positions = part.get_position_offsets(part.shape[1:])
        table = make_offset_table(
            outer_sum(channel_offsets, positions), outer_sum(part.channel_offsets, positions)
        )
        if to_merged:
            self.builder.emit_indexed("copy_indexed_scalars", merged.ref, part.ref, table)
        else:
            self.builder.emit_indexed("copy_indexed_scalars", part.ref, merged.ref, table[:, ::-1])


class Multiply(MergeStage):
    """The product of two inputs. A 1×1 input is broadcast over the other's rows and columns."""

    def emit_forward(self, weights: BufferRef) -> None:
        self._factors = [self._emit_broadcast(x) for x in self.inputs]
        self._emit_product(self.y, self._factors[0], self._factors[1])

    def emit_merged_jvp(self, tangents: InputTangents) -> Tensor:
        tangent_y = self.allocate_tangent()
        accumulate = False
        for tangent, other_factor in zip(tangents, reversed(self._factors), strict=True):
            if tangent is not None:
                self._emit_product(
                    tangent_y, self._emit_broadcast(tangent), other_factor, accumulate
                )
                accumulate = True
        return tangent_y

    def emit_input_gradient(self, index: int, dy: Tensor, backward: BackwardPass) -> Tensor:
        other_factor = self._factors[1 - index]
        product = self.builder.allocate_tensor("dx", dy.shape, zeroed=False)
        self._emit_product(product, dy, other_factor)
        if backward.squares_factors:
            self._emit_product(product, product, other_factor)
        return self._emit_reduction(product, self.inputs[index].shape)

    def emit_cross_term(self, index: int, dy: Tensor, tangents: InputTangents) -> Tensor | None:
        other_tangent = tangents[1 - index]
        if other_tangent is None:
            return None
        product = self.builder.allocate_tensor("hvp", dy.shape, zeroed=False)
        self._emit_product(product, dy, self._emit_broadcast(other_tangent))
        return self._emit_reduction(product, self.inputs[index].shape)

    def _emit_product(
        self, output: Tensor, first: Tensor, second: Tensor, accumulate: bool = False
    ) -> None:
        self.builder.emit("multiply", output.ref, first.ref, second.ref, output.nbytes, accumulate)

    def _emit_broadcast(self, x: Tensor) -> Tensor:
        """Return `x` in the shape of `y`."""
        if x.shape == self.y.shape:
            return x
        expanded = self.builder.allocate_tensor("broadcast", self.y.shape, zeroed=False)
        table = make_offset_table(
            expanded.get_vector_offsets(expanded.shape[1:]), x.get_vector_offsets((1, 1))
        )
        self.builder.emit_indexed("copy_indexed_vectors", expanded.ref, x.ref, table)
        return expanded

    def _emit_reduction(self, gradient: Tensor, shape: Shape) -> Tensor:
        """Return `gradient` summed to `shape`: the transpose of `_emit_broadcast`."""
        if gradient.shape == shape:
            return gradient
        total = self.builder.allocate_tensor("dx", shape, zeroed=False)
        windows = make_offset_table(
            total.get_vector_offsets((1, 1)), gradient.get_vector_offsets((1, 1))
        )
        taps = gradient.get_grid_offsets(gradient.shape[1:])
        self.builder.emit_indexed(
            "sum_pool_forward", total.ref, gradient.ref, windows, taps, taps.size, None, np.ones(1)
        )
        return total
