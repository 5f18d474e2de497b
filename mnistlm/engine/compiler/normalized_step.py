"""The step of "kronecker-lm": precondition each layer's momentum, and give it a fixed norm.

It takes three phases, each of which is split into tasks for all threads:

1. The gradient becomes a Nesterov direction. Biases take an Adam step, and are then finished.
2. Some output channels of the direction are multiplied by the layer's factor along each axis, and
   their squares are summed.
3. The same channels take a step along the result, divided by the whole layer's norm.
"""

from dataclasses import dataclass
from functools import partial
from itertools import groupby
from math import prod

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.gemm_tiling import Gemm
from mnistlm.engine.compiler.gradient_sinks import OptimizerConfig, OptimizerStep
from mnistlm.engine.compiler.ir import make_offset_table, outer_sum, split_evenly
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.kronecker_layout import (
    Factor,
    FactorLayout,
    LayerFactors,
    get_row_length,
    plan_training_factors,
)
from mnistlm.engine.ops import CACHE_LINE_BYTES, STEP_COEFFICIENTS, BufferRef, wrap_array
from mnistlm.engine.runtime.memory_planner import MIN_SHARED_BUFFER_BYTES
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.engine.weight_layout import Region, WeightLayout, get_output_channel_indices
from mnistlm.spec import Net

# The size of a task in the last two phases, in vectors of weights.
TASK_VECTOR_COUNT = 8192 // LANES
MIN_TASK_PANEL_COUNT = 2  # a register tile of one column is memory-bound


@dataclass(frozen=True)
class NormalizedStep(OptimizerStep):
    """A weight's step size is the norm of its layer's step at a learning rate of 1, or else 0."""

    regions: dict[str, Region]  # of the layers that are trained, by name
    factor_layout: FactorLayout  # holds the preconditioners; a layer need not have any

    def emit_update(
        self, builder: PlanBuilder, gradient: Gemm, region: Region, is_bias: bool
    ) -> None:
        if is_bias:
            super().emit_update(builder, gradient, region, is_bias)
            return
        directions = self.locate_row(region, abi.STATE_GRADIENT)
        gradient.emit(builder, directions, abi.MODE_STORE)
        penalties = np.array([self.config.l1, self.config.l2])
        offsets = outer_sum(gradient.columns[:, 1], gradient.rows[:, 1]).ravel()
        operands = self.get_operands(region, directions, offsets)
        builder.emit("nesterov_direction", *operands, STEP_COEFFICIENTS, penalties)

    def emit_final_phases(self, builder: PlanBuilder) -> None:
        layers = [_LayerStep(self, builder, name) for name in self.regions]

        def emit_precondition_tasks() -> None:
            for layer in layers:
                layer.emit_precondition_tasks()

        def emit_step_tasks() -> None:
            for layer in layers:
                layer.emit_step_tasks()

        builder.add_batch_phase(emit_precondition_tasks)
        builder.add_batch_phase(emit_step_tasks)

    def get_operands(
        self, region: Region, directions: BufferRef, offsets: np.ndarray
    ) -> tuple[BufferRef, BufferRef, np.ndarray, int, int]:
        """Return the arguments with which each of the step's kernels starts."""
        weights = self.locate_row(region, abi.STATE_WEIGHTS)
        return weights, directions, offsets, len(offsets), self.state.strides[0]


def create_optimizer_step(net: Net, layout: WeightLayout, config: OptimizerConfig) -> OptimizerStep:
    """Allocate a zeroed optimizer state, and return the sink that updates it by `config`."""
    state = layout.allocate_rows(config.state_row_count)
    if not config.normalized:
        return OptimizerStep(state, config)
    regions = {
        name: region
        for name, region in layout.regions.items()
        if not net.nodes_by_name[name].frozen
    }
    layers = plan_training_factors(net) if config.preconditioned else {}
    return NormalizedStep(state, config, regions, FactorLayout(layers))


class _LayerStep:
    """Emits one layer's tasks of the last two phases.

    The layer's weights are stored as [panel of LANES output channels, input and then bias, lane].
    """

    def __init__(self, step: NormalizedStep, builder: PlanBuilder, name: str) -> None:
        self._step = step
        self._builder = builder
        self._name = name
        self._region = step.regions[name]
        self._factors = step.factor_layout.layers.get(name)
        self._directions = step.locate_row(self._region, abi.STATE_GRADIENT)
        if self._factors:
            self._results = step.locate_row(self._region, abi.STATE_PRECONDITIONED)
            self._fan_in = prod(self._factors.weight_shape[1:])
            self._panel_stride = (self._fan_in + 1) * VECTOR_BYTES
            self._task_panels = self._split_panels(self._factors.output)
            inputs = np.arange(self._fan_in) * VECTOR_BYTES
            self._task_offsets = [
                outer_sum(panels * self._panel_stride, inputs).ravel()
                for panels in self._task_panels
            ]
        else:
            self._results = self._directions
            offsets = np.flatnonzero(~self._region.is_bias_vector) * VECTOR_BYTES
            self._task_offsets = split_evenly(offsets, TASK_VECTOR_COUNT)
        builder.layer_name = name
        self._square_sums = builder.allocate_shared(
            "square_sums", len(self._task_offsets) * CACHE_LINE_BYTES
        )

    def emit_precondition_tasks(self) -> None:
        builder = self._builder
        builder.layer_name = self._name
        for index, offsets in enumerate(self._task_offsets):
            with builder.open_batch_task():
                if self._factors:
                    self._emit_products(self._factors, self._task_panels[index])
                operands = self._step.get_operands(self._region, self._results, offsets)
                total = self._square_sums.offset_by(index * CACHE_LINE_BYTES)
                builder.emit("sum_masked_squares", *operands, total)

    def emit_step_tasks(self) -> None:
        builder = self._builder
        builder.layer_name = self._name
        for offsets in self._task_offsets:
            with builder.open_batch_task():
                builder.emit(
                    "normalized_step",
                    *self._step.get_operands(self._region, self._results, offsets),
                    STEP_COEFFICIENTS,
                    self._square_sums,
                    len(self._task_offsets),
                )

    def _split_panels(self, output_factor: Factor) -> list[np.ndarray]:
        """Return the consecutive panels of each task, which lie in one block of the factor."""
        panels_per_task = max(TASK_VECTOR_COUNT // self._fan_in, MIN_TASK_PANEL_COUNT)
        return [
            panels
            for channels in output_factor.blocks
            for panels in split_evenly(channels[::LANES] // LANES, panels_per_task)
        ]

    def _emit_products(self, factors: LayerFactors, panels: np.ndarray) -> None:
        """Compute `panels` of the results. The products alternate between those and scratch."""
        nbytes = max(len(panels) * self._panel_stride, MIN_SHARED_BUFFER_BYTES)
        scratch = self._builder.allocate("product", nbytes, abi.SPACE_SCRATCH, zeroed=False)
        results = self._results.offset_by(panels[0] * self._panel_stride)
        target, source = (scratch, results) if len(factors.inputs) % 2 else (results, scratch)
        self._emit_output_product(factors.output, panels, target)
        input_shape = factors.weight_shape[1:]
        offsets = outer_sum(
            np.arange(len(panels)) * self._panel_stride,
            np.arange(self._fan_in).reshape(input_shape) * VECTOR_BYTES,
        )
        for axis, factor in enumerate(factors.inputs, start=1):
            target, source = source, target
            axis_offsets = np.moveaxis(offsets, axis, 0).reshape(factor.size, -1)
            self._emit_input_product(factor, axis_offsets, source, target)

    def _emit_output_product(self, factor: Factor, panels: np.ndarray, target: BufferRef) -> None:
        """Multiply along the lanes: the directions are read as scalars, the factor as vectors."""
        channels = factor.blocks[panels[0] * LANES // factor.block_size]
        channel_offsets = FLOAT32_BYTES * get_output_channel_indices(factor.size, self._fan_in)
        inputs = np.arange(self._fan_in) * VECTOR_BYTES
        gemm = Gemm(
            "outer",
            self._directions,
            self._locate_factor(factor),
            rows=make_offset_table(inputs, inputs),
            columns=make_offset_table(
                (panels * LANES - channels[0]) * FLOAT32_BYTES,
                np.arange(len(panels)) * self._panel_stride,
            ),
            terms=make_offset_table(
                channel_offsets[channels], channels * get_row_length(factor) * FLOAT32_BYTES
            ),
        )
        gemm.emit(self._builder, target, abi.MODE_STORE)

    def _emit_input_product(
        self, factor: Factor, offsets: np.ndarray, source: BufferRef, target: BufferRef
    ) -> None:
        """`offsets` is [index along the factor's axis, index along all other axes]."""
        row_stride = get_row_length(factor) * FLOAT32_BYTES
        axis_offsets = offsets[:, 0]
        make_gemm = partial(Gemm, "outer", self._locate_factor(factor), source)
        for length, blocks in groupby(factor.blocks, key=len):
            starts = np.array([block[0] for block in blocks])
            indices = np.arange(length)
            gemm = make_gemm(
                rows=make_offset_table(indices * row_stride, axis_offsets[indices]),
                columns=make_offset_table(offsets[0], offsets[0]),
                terms=make_offset_table(indices * FLOAT32_BYTES, axis_offsets[indices]),
                batches=np.stack(
                    [axis_offsets[starts], starts * row_stride, axis_offsets[starts]], axis=1
                ),
            )
            gemm.emit(self._builder, target, abi.MODE_STORE)

    def _locate_factor(self, factor: Factor) -> BufferRef:
        layout = self._step.factor_layout
        return layout.regions[factor.name].locate_in(wrap_array(layout.buffer, "factors"))
