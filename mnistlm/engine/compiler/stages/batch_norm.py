"""Batch normalization over one block, with a trained shift and optionally a trained gain."""

import numpy as np

from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.ir import SampleRows, Tensor, make_offset_table
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.stages.base import ReluFusion, TrainableStage
from mnistlm.engine.ops import SAMPLE_RECORDS, Argument, BufferRef
from mnistlm.engine.target import VECTOR_BYTES
from mnistlm.engine.weight_layout import Region


class BatchNorm(TrainableStage):
    """Supports backpropagation only: curvature is computed on the folded network."""

    commutes_with_max_pool = True  # unless it has a gain, which can be negative

    def __init__(
        self, builder: PlanBuilder, x: Tensor, region: Region, includes_padding: bool
    ) -> None:
        """If `includes_padding`, the unlabeled samples that fill a block enter its statistics."""
        assert builder.block.samples_in_lanes
        super().__init__(builder, x)
        self.y = self.allocate_output(x.shape)
        self._region = region
        self._includes_padding = includes_padding
        # [channel, (mean, variance)], each broadcast to a vector
        self._moments = builder.allocate("moments", 2 * x.plane_count * VECTOR_BYTES)
        self._sample_mask = builder.allocate("mask", builder.block.sample_count * FLOAT32_BYTES)

    def fuse_relu(self) -> ReluFusion:
        self.applies_relu = True
        return ReluFusion.ALL_PASSES

    def emit_forward(self, weights: BufferRef) -> None:
        builder = self.builder
        sample_count = builder.block.sample_count
        if self._includes_padding:
            builder.emit("fill", self._sample_mask, sample_count * FLOAT32_BYTES, 1)
        else:
            builder.emit("mask_valid_samples", self._sample_mask, SAMPLE_RECORDS, sample_count)
        builder.emit("batch_norm_forward", self.y.ref, *self._get_shared_arguments(weights))

    def emit_gradients(
        self, x: Tensor | None, dy: Tensor, backward: BackwardPass, needs_dx: bool
    ) -> Tensor | None:
        dx = self.builder.allocate_tensor("dx", dy.shape, zeroed=False)
        gradient = backward.allocate_block_gradient(self._region)
        arguments = self._get_shared_arguments(backward.weights)
        self.builder.emit("batch_norm_backward", dx.ref, dy.ref, *arguments, gradient)
        return dx

    def emit_moments_to_rows(self) -> SampleRows:
        """Copy the block's [channel, (mean, variance)] to the first of some new rows."""
        indices = np.arange(2 * self.x.plane_count)
        rows = self.builder.allocate_rows("moments", len(indices))
        table = make_offset_table(FLOAT32_BYTES * indices, VECTOR_BYTES * indices)
        self.builder.emit_indexed("copy_indexed_scalars", rows.ref, self._moments, table)
        return rows

    def _get_shared_arguments(self, weights: BufferRef) -> tuple[Argument, ...]:
        """Return the arguments that the forward and backward kernels have in common."""
        x = self.x
        start = self._region.locate_in(weights)
        shifts, *gains = (
            start.offset_by(FLOAT32_BYTES * indices[0]) for indices in self._region.indices.values()
        )
        return (
            x.ref,
            self._moments,
            self._sample_mask,
            x.plane_count,
            x.plane_stride,
            x.block.group_count,
            x.group_stride,
            shifts,
            gains[0] if gains else None,
            self.applies_relu,
        )
