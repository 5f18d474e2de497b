"""Curvature products for a dense layer whose input is mostly zeros, as images of writing are."""

from dataclasses import dataclass, replace

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import INT32_BYTES
from mnistlm.engine.compiler.conv_direct import DirectConvolution
from mnistlm.engine.compiler.conv_weight_gradient import BatchWeightGradient
from mnistlm.engine.compiler.cost_model import Schedule
from mnistlm.engine.compiler.gemm_tiling import Gemm
from mnistlm.engine.compiler.gradient_sinks import GradientSink
from mnistlm.engine.compiler.ir import Tensor, make_offset_table, outer_sum, split_evenly
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import BufferRef
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.engine.weight_layout import Region
from mnistlm.spec import Node

ROWS_PER_TASK = 48  # of the weight gradient


@dataclass(frozen=True)
class SparseGemm(Gemm):
    """An "outer" product that skips the zeros of `a`. Its columns must be evenly spaced."""

    def emit(
        self,
        builder: PlanBuilder,
        c: BufferRef,
        mode: int,
        coefficients: BufferRef | None = None,
        state_stride: int = 0,
    ) -> None:
        assert mode in (abi.MODE_STORE, abi.MODE_ADD)
        b_start, c_start = self.columns[0]
        ((b_stride, c_stride),) = np.unique(np.diff(self.columns, axis=0), axis=0)
        workspace_bytes = INT32_BYTES * len(self.rows) * (1 + 2 * len(self.terms))
        builder.emit(
            "gemm_skip_zeros",
            c.offset_by(c_start),
            self.a,
            self.b.offset_by(b_start),
            self.rows,
            len(self.rows),
            self.terms,
            len(self.terms),
            len(self.columns),
            b_stride,
            c_stride,
            builder.allocate("nonzeros", workspace_bytes, abi.SPACE_SCRATCH, zeroed=False),
            mode,
        )


class _SparseWeightGradient(BatchWeightGradient):
    def _emit_gradient_tasks(self, sink: GradientSink, gradient: Gemm) -> None:
        """Give each task every column, so that a row's nonzeros are found only once."""
        builder = self.builder
        for rows in split_evenly(gradient.rows[:-1], ROWS_PER_TASK):
            part = SparseGemm(
                "outer", gradient.a, gradient.b, rows, gradient.columns, gradient.terms
            )
            with builder.open_batch_task():
                sink.emit_update(builder, part, self.region, is_bias=False)
        with builder.open_batch_task():
            bias_part = replace(gradient, rows=gradient.rows[-1:])
            sink.emit_update(builder, bias_part, self.region, is_bias=True)


class SparseInputDense(DirectConvolution):
    """Skips the input's zeros in the weight tangent and the weight gradient.

    Each sample has other zeros, so these products have units in the lanes.
    """

    def __init__(
        self, builder: PlanBuilder, x: Tensor, node: Node, region: Region, schedule: Schedule
    ) -> None:
        super().__init__(builder, x, node, region, schedule)
        self._weight_gradient = _SparseWeightGradient(
            builder, self._geometry, region, self._precision
        )

    def emit_weight_jvp(self, tangent_y: Tensor, direction: BufferRef, mode: int) -> None:
        assert mode == abi.MODE_STORE, "the network's input has no tangent"
        builder = self.builder
        geometry = self._geometry
        rows = builder.allocate_rows("ty", tangent_y.unit_count)
        row_offsets = np.arange(builder.block.sample_count) * rows.pitch
        panel_offsets = np.arange(0, rows.pitch, VECTOR_BYTES)
        SparseGemm(
            "outer",
            self.x.ref,
            self.region.locate_in(direction),
            rows=make_offset_table(self.x.sample_offsets, row_offsets),
            columns=make_offset_table(geometry.weight_channels[::LANES], panel_offsets),
            terms=geometry.get_taps(np.arange(self.x.shape[0]))[:, ::-1],
        ).emit(builder, rows.ref, mode)
        table = make_offset_table(
            outer_sum(tangent_y.channel_offsets[::LANES], tangent_y.group_offsets),
            outer_sum(panel_offsets, row_offsets[::LANES]),
        )
        builder.emit_indexed(
            "transpose", tangent_y.ref, rows.ref, table, tangent_y.plane_stride, rows.pitch
        )
