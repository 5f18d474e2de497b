"""The kinds of backward pass. All run the same stages; they differ in what is squared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.gradient_sinks import GradientSink, emit_block_reduction_tasks
from mnistlm.engine.compiler.ir import Tensor
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import BufferRef, Op
from mnistlm.engine.weight_layout import Region


class DeferredUpdate(NamedTuple):
    """Emits the batch tasks that pass one layer's weight gradient to a sink."""

    layer_name: str
    emit_tasks: Callable[[GradientSink], None]


@dataclass(frozen=True)
class BackwardPass:
    """Backpropagation."""

    squares_factors: ClassVar[bool] = False
    squares_sample_gradients: ClassVar[bool] = False
    reads_centered_inputs: ClassVar[bool] = False  # so they must be stored, with their padding

    builder: PlanBuilder
    weights: BufferRef
    computes_weight_gradients: bool = True
    updates: list[DeferredUpdate] = field(default_factory=list)
    prologue: list[Op] = field(default_factory=list)  # these two surround a pass that is repeated
    epilogue: list[Op] = field(default_factory=list)

    def prepare_input(self, x: Tensor) -> Tensor:
        """Return the factor that a layer's input `x` contributes to its weight gradient."""
        return x

    def allocate_block_gradient(self, region: Region) -> BufferRef:
        """Allocate the block's own gradient of `region` in its slot, and defer the reduction."""
        gradient = self.builder.allocate("dw", FLOAT32_BYTES * region.size, abi.SPACE_SLOT)
        self.defer_update(
            lambda sink: emit_block_reduction_tasks(self.builder, sink, region, gradient)
        )
        return gradient

    def split_reduction(self, terms: np.ndarray) -> tuple[list[np.ndarray], int]:
        """Split the `terms` of a block's weight gradient, which are in the order of its groups.

        Return the parts to sum separately, and the `abi.MODE_*` that writes each sum.
        """
        if self.squares_sample_gradients:  # a lane of each group is a different sample
            return np.split(terms, self.builder.block.group_count), abi.MODE_ADD_SQUARES
        return [terms], abi.MODE_STORE

    def defer_update(self, emit_tasks: Callable[[GradientSink], None]) -> None:
        """Have `emit_update_phase` call `emit_tasks` for the current layer."""
        self.updates.append(DeferredUpdate(self.builder.layer_name, emit_tasks))

    def emit_update_phase(self, sink: GradientSink) -> None:
        """Pass the whole batch's weight gradients to `sink`, in a phase of their own."""

        def emit_tasks() -> None:
            for update in reversed(self.updates):
                self.builder.layer_name = update.layer_name
                update.emit_tasks(sink)

        self.builder.add_batch_phase(emit_tasks)
        sink.emit_final_phases(self.builder)


class HessianDiagonalPass(BackwardPass):
    """LeCun's approximation of the Hessian diagonal: backpropagation with every factor squared.

    `weights` must hold the squared weights.
    """

    squares_factors = True
    reads_centered_inputs = True

    def prepare_input(self, x: Tensor) -> Tensor:
        squares = self.builder.allocate_tensor("x²", x.shape, zeroed=False)
        squares.enable_ones_plane()
        self.builder.emit("multiply", squares.ref, x.ref, x.ref, x.nbytes, False)
        return squares


class RepeatedPass(BackwardPass):
    """A pass that runs several times on one block, and adds to the block's totals each time."""

    def allocate_block_gradient(self, region: Region) -> BufferRef:
        gradient = super().allocate_block_gradient(region)
        with self.builder.redirect_ops(self.prologue):
            self.builder.emit("fill", gradient, FLOAT32_BYTES * region.size, 0)
        return gradient


class KroneckerPass(RepeatedPass):
    """Backpropagation to each layer's output, for `kronecker_moments.py`."""

    reads_centered_inputs = True


class GgnDiagonalPass(RepeatedPass):
    """Backpropagation that accumulates the square of each sample's weight gradient.

    Repeating it for each column of a square root of the loss Hessian gives the exact diagonal of
    the generalized Gauss-Newton matrix.
    """

    squares_sample_gradients = True
