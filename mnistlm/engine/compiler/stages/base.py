"""The interface of a stage. A layer is lowered to a few stages, such as pad, convolve and ReLU.

A stage computes `y` from `x`. `dy` and `dx` are the gradients of the loss with respect to those.
`tangent_x` and `tangent_y` are their directional derivatives as the weights move.
"""

from enum import Enum, auto
from typing import ClassVar

from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.cost_model import Schedule
from mnistlm.engine.compiler.ir import Tensor
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import BufferRef
from mnistlm.engine.weight_layout import Region
from mnistlm.spec import Node, Shape


class ReluFusion(Enum):
    """The passes in which a stage applies the ReLU that follows it."""

    NONE = auto()
    FORWARD = auto()
    ALL_PASSES = auto()


class Stage:
    """Emits the ops of each pass to a plan. `weights` is always the whole network's buffer."""

    y: Tensor
    commutes_with_max_pool: ClassVar[bool] = False  # it is increasing within each channel

    def __init__(self, builder: PlanBuilder, x: Tensor) -> None:
        self.builder = builder
        self.x = x
        self.applies_relu = False

    def allocate_output(self, shape: Shape) -> Tensor:
        """Allocate `y`, all of which `emit_forward` must write."""
        return self.builder.allocate_tensor("y", shape, zeroed=False)

    def allocate_tangent(self) -> Tensor:
        return self.builder.allocate_tensor("ty", self.y.shape)

    def fuse_relu(self) -> ReluFusion:
        """Take over the following ReLU if possible. Called before `emit_forward`."""
        return ReluFusion.NONE

    def emit_forward(self, weights: BufferRef) -> None:
        """Compute `y`."""
        raise NotImplementedError

    def emit_jvp(self, tangent_x: Tensor, weights: BufferRef) -> Tensor:
        """Return the Jacobian-vector product (∂y/∂x) · `tangent_x`, which is not overwritten."""
        raise NotImplementedError

    def emit_backward(self, dy: Tensor, backward: BackwardPass, can_overwrite: bool) -> Tensor:
        """Return dx = (∂y/∂x)ᵀ · `dy`. It may reuse `dy` if `can_overwrite`."""
        raise NotImplementedError

    def emit_second_order_term(self, dy: Tensor, tangent_x: Tensor) -> Tensor | None:
        """Return the derivative of dx along `tangent_x` at fixed `dy`, or None if it is zero."""
        return None


class TrainableStage(Stage):
    """A stage with weights. It implements `emit_gradients` in place of `emit_backward`."""

    def emit_weight_jvp(self, tangent_y: Tensor, direction: BufferRef, mode: int) -> None:
        """Store or add (∂y/∂weights) · `direction` in `tangent_y`, as `mode` says."""
        raise NotImplementedError

    def emit_gradients(
        self, x: Tensor | None, dy: Tensor, backward: BackwardPass, needs_dx: bool
    ) -> Tensor | None:
        """Compute the weight gradient for input `x`, unless it is None. Return dx if `needs_dx`."""
        raise NotImplementedError


class ConvolutionStage(TrainableStage):
    """A convolution or dense layer. There is a subclass for each algorithm."""

    def __init__(
        self, builder: PlanBuilder, x: Tensor, node: Node, region: Region, schedule: Schedule
    ) -> None:
        super().__init__(builder, x)
        self.y = self.allocate_output(node.shape)
        self.region = region
        self.schedule = schedule
