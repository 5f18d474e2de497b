"""What a batch's weight gradient is used for: an optimizer step, or a running total.

A sink receives the gradient as a GEMM that has not been emitted yet. An SGD step can therefore
update the weights straight from the registers, and the gradient is never stored.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.gemm_tiling import Gemm
from mnistlm.engine.compiler.ir import make_offset_table, outer_sum, split_evenly
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import STEP_COEFFICIENTS, BufferRef, wrap_array
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.engine.weight_layout import Region

# The size of an update task: large against the cost of claiming it, small enough to balance load.
TASK_WEIGHT_VECTORS = 16_384 // LANES
TASK_INPUT_FLOATS = 1 << 17  # so that the task's inputs stay in L2
MIN_TASK_ROWS = 24
MAX_TASK_ROWS = 768
MIN_TASK_COLUMNS = 6
# Tasks are cut at multiples of these, which common register tiles divide.
TASK_ROW_MULTIPLE = 12
TASK_COLUMN_MULTIPLE = 2


@dataclass(frozen=True)
class OptimizerConfig:
    """How a gradient becomes a step, apart from each weight's own step size."""

    momentum: float = 0.0  # β₁ for Adam
    adam: bool = False  # divide by the root of the gradient's second moment
    l1: float = 0.0  # the L1 penalty for one sample
    l2: float = 0.0  # the L2 penalty for one sample
    asynchronous: bool = False  # each thread takes whole steps, without waiting for the others
    # Weights take the step of `normalized_step.py`; the fields above still apply to biases.
    normalized: bool = False
    preconditioned: bool = False  # that step has the factors of `plan_training_factors`
    relative_decay: float = 0.0  # weight decay in proportion to the learning rate

    @property
    def state_row_count(self) -> int:
        """The number of rows in the state buffer; see `abi.STATE_*`."""
        if self.normalized:
            return abi.STATE_PRECONDITIONED + 1
        last_row = abi.STATE_GRADIENT if self.adam else abi.STATE_VELOCITY
        return last_row + 1


class GradientSink:
    @property
    def is_asynchronous(self) -> bool:
        """Whether weights can change while another thread is reading them."""
        return False

    def emit_update(
        self, builder: PlanBuilder, gradient: Gemm, region: Region, is_bias: bool
    ) -> None:
        """Emit the ops that consume `gradient`, a part of the gradient of `region`."""
        raise NotImplementedError

    def emit_final_phases(self, builder: PlanBuilder) -> None:
        """Add the phases, if any, that need every gradient to have been consumed."""


@dataclass(frozen=True)
class GradientAccumulator(GradientSink):
    """Adds gradients to `total`, which is laid out as the weights are."""

    total: np.ndarray

    def emit_update(
        self, builder: PlanBuilder, gradient: Gemm, region: Region, is_bias: bool
    ) -> None:
        gradient.emit(builder, region.locate_in(wrap_array(self.total, "total")), abi.MODE_ADD)


@dataclass(frozen=True)
class OptimizerStep(GradientSink):
    """Updates `state`, which is [`config.state_row_count`, weight]."""

    state: np.ndarray
    config: OptimizerConfig

    @property
    def is_asynchronous(self) -> bool:
        return self.config.asynchronous

    def locate_row(self, region: Region, state_row: int) -> BufferRef:
        """Return the start of `region` in one of the rows `abi.STATE_*`."""
        weights = region.locate_in(wrap_array(self.state, "weights"))
        return weights.offset_by(state_row * self.state.strides[0])

    def emit_update(
        self, builder: PlanBuilder, gradient: Gemm, region: Region, is_bias: bool
    ) -> None:
        weights = self.locate_row(region, abi.STATE_WEIGHTS)
        state_stride = self.state.strides[0]
        decay_index = abi.COEF_BIAS_DECAY_FACTOR if is_bias else abi.COEF_DECAY_FACTOR
        coefficients = STEP_COEFFICIENTS.offset_by(FLOAT32_BYTES * decay_index)
        offsets = outer_sum(gradient.columns[:, 1], gradient.rows[:, 1]).ravel()
        extent = offsets, len(offsets), state_stride
        if (self.config.l1 or self.config.l2) and not is_bias:
            penalties = np.array([self.config.l1, self.config.l2])
            builder.emit("apply_weight_penalty", weights, *extent, STEP_COEFFICIENTS, penalties)
        if self.config.adam:
            stored = self.locate_row(region, abi.STATE_GRADIENT)
            gradient.emit(builder, stored, abi.MODE_STORE)
            builder.emit("adam_step", weights, stored, *extent, STEP_COEFFICIENTS, coefficients)
        else:
            mode = abi.MODE_MOMENTUM_STEP if self.config.momentum else abi.MODE_SGD_STEP
            gradient.emit(builder, weights, mode, coefficients, state_stride)


def emit_block_reduction_tasks(
    builder: PlanBuilder, sink: GradientSink, region: Region, block_gradient: BufferRef
) -> None:
    """Sum the gradients in the blocks' slots into `sink`, always in block order."""
    one = builder.add_constant(np.ones(1))
    terms = make_offset_table(0, builder.slot_offsets)
    for vectors in split_evenly(np.arange(len(region.is_bias_vector)), TASK_WEIGHT_VECTORS):
        with builder.open_batch_task():
            for is_bias in (False, True):
                offsets = vectors[region.is_bias_vector[vectors] == is_bias] * VECTOR_BYTES
                if not len(offsets):
                    continue
                rows = make_offset_table(0, 0)
                columns = make_offset_table(offsets, offsets)
                gradient = Gemm("outer", one, block_gradient.in_first_slot, rows, columns, terms)
                sink.emit_update(builder, gradient, region, is_bias)


def emit_batch_gradient_tasks(
    builder: PlanBuilder, sink: GradientSink, region: Region, gradient: Gemm
) -> None:
    """Split `gradient` into tasks for `sink`.

    Its rows are the kernel taps and then the bias. Its columns are panels of LANES output channels.
    """
    rows_per_task = TASK_INPUT_FLOATS // len(gradient.terms)
    rows_per_task = max(min(rows_per_task, MAX_TASK_ROWS), MIN_TASK_ROWS)
    row_parts = split_evenly(gradient.rows[:-1], rows_per_task, TASK_ROW_MULTIPLE)
    columns_per_task = max(TASK_WEIGHT_VECTORS // len(row_parts[0]), MIN_TASK_COLUMNS)
    column_parts = split_evenly(gradient.columns, columns_per_task, TASK_COLUMN_MULTIPLE)
    # Consecutive tasks go to one thread. In a staged plan they should share weights, as that
    # thread's forward tasks do. Otherwise they should share inputs.
    if builder.is_staged:
        parts = [(rows, columns) for columns, rows in product(column_parts, row_parts)]
    else:
        parts = list(product(row_parts, column_parts))
    for rows, columns in parts:
        with builder.open_batch_task():
            part = replace(gradient, rows=rows, columns=columns)
            sink.emit_update(builder, part, region, is_bias=False)
    with builder.open_batch_task():
        sink.emit_update(builder, replace(gradient, rows=gradient.rows[-1:]), region, is_bias=True)
