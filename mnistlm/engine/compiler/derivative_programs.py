"""Compiles the programs that sum a derivative of the loss over samples."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.compiler.backward_pass import (
    BackwardPass,
    GgnDiagonalPass,
    HessianDiagonalPass,
    KroneckerPass,
)
from mnistlm.engine.compiler.gradient_sinks import GradientAccumulator
from mnistlm.engine.compiler.graph import SecondOrderTerms, StageGraph, Vertex, VertexTensors
from mnistlm.engine.compiler.ir import Tensor
from mnistlm.engine.compiler.kronecker_moments import KroneckerMoments
from mnistlm.engine.compiler.loss_heads import emit_loss_head
from mnistlm.engine.compiler.programs import Compiler
from mnistlm.engine.kronecker_layout import FactorLayout, LayerFactors
from mnistlm.engine.loss_hessians import LossHessian
from mnistlm.engine.ops import ExecutionPlan, wrap_array
from mnistlm.engine.runtime.executor import LaunchConfig, Program
from mnistlm.spec import INPUT


class KroneckerProgram(NamedTuple):
    program: Program
    totals: FactorLayout  # to which it adds
    input_vector_counts: dict[str, int]  # see `KroneckerMoments`


class ProductConfig(NamedTuple):
    batch_size: int
    layer_names: Collection[str]  # whose weights the matrix is over
    sparse_input: bool  # see `CompileOptions`


class ProductPlan(NamedTuple):
    """Adds the product of each sample's curvature matrix with `direction` to `total`."""

    plan: ExecutionPlan
    launch: LaunchConfig
    invariant_op_count: int  # the first ops of a block, which do not depend on `direction`
    direction: np.ndarray
    total: np.ndarray


@dataclass(frozen=True)
class DerivativeCompiler:
    """Each program adds its result to `total`. The three arrays are laid out as weights are.

    J is the Jacobian of the features with respect to the weights, and H is the Hessian of the loss
    with respect to the features. The caller passes what a program needs of H, its operands, in
    each sample's result row from `abi.RESULT_SCORES` on.
    """

    compiler: Compiler
    loss_hessian: LossHessian
    weights: np.ndarray
    vector: np.ndarray  # a second input, which some programs use
    total: np.ndarray
    augment: bool

    def compile_gradient(self, batch_size: int) -> Program:
        """The gradient of the loss. It has no operands."""
        graph = self._emit_forward(BackwardPass, batch_size)
        backward = BackwardPass(graph.builder, graph.weights)
        graph.emit_backward(graph.output, self._emit_loss_gradient(graph), backward)
        return self._link([backward], batch_size, operand_count=0)

    def compile_hessian_diagonal(self, batch_size: int) -> Program:
        """LeCun's approximation. The operands are diag(H); `vector` is the squared weights."""
        graph = self._emit_forward(HessianDiagonalPass, batch_size)
        backward = HessianDiagonalPass(graph.builder, wrap_array(self.vector, "squares"))
        operand_count = _emit_backward_per_column(graph, graph.output, backward, column_count=1)
        return self._link([backward], batch_size, operand_count)

    def compile_ggn_diagonal(self, batch_size: int, layer_name: str, column_count: int) -> Program:
        """The diagonal of Jᵀ·S·Sᵀ·J. The operands are S as [column, unit].

        Here J is the Jacobian of the output of `layer_name`, so later layers get zeros.
        """
        graph = self._emit_forward(GgnDiagonalPass, batch_size)
        backward = GgnDiagonalPass(graph.builder, graph.weights)
        start = graph.layer_outputs[layer_name]
        operand_count = _emit_backward_per_column(graph, start, backward, column_count)
        return self._link([backward], batch_size, operand_count)

    def compile_kronecker_moments(
        self, batch_size: int, layers: tuple[tuple[str, LayerFactors], ...], column_count: int
    ) -> KroneckerProgram:
        """The second moments for `layers`, which go to a total of their own.

        The operands are those of `compile_ggn_diagonal`. Samples without a label are ignored.
        """
        totals = FactorLayout(dict(layers))
        graph = self._emit_forward(KroneckerPass, batch_size)
        backward = KroneckerPass(graph.builder, graph.weights, computes_weight_gradients=False)
        moments = KroneckerMoments(self.compiler.net, graph, backward, totals)
        with graph.builder.redirect_ops(backward.epilogue):
            moments.emit_input_moments()
        operand_count = _emit_backward_per_column(
            graph, graph.output, backward, column_count, moments.emit_output_moments
        )
        program = replace(self, total=totals.buffer)._link([backward], batch_size, operand_count)
        return KroneckerProgram(program, totals, moments.input_vector_counts)

    def compile_input_gradient(self, batch_size: int) -> Program:
        """A sample's result row gets the gradient of its loss with respect to the input."""
        graph = self._emit_forward(BackwardPass, batch_size)
        graph.select_variables([INPUT])
        builder = graph.builder
        backward = BackwardPass(builder, graph.weights, computes_weight_gradients=False)
        gradients = graph.emit_backward(graph.output, self._emit_loss_gradient(graph), backward)
        rows = builder.emit_tensor_to_rows(gradients[graph.layer_outputs[INPUT]])
        builder.emit_store_results(rows, abi.RESULT_SCORES)
        return self._link([backward], batch_size, rows.width)

    def plan_ggn_product(self, config: ProductConfig) -> ProductPlan:
        """Jᵀ·H·J·`vector`. The operands are `loss_hessian.compute_product_operands`."""
        graph = self._emit_product_forward(config)
        invariant_op_count = len(graph.builder.ops)
        tangents = graph.emit_jvp(wrap_array(self.vector, "direction"))
        backward = BackwardPass(graph.builder, graph.weights)
        graph.emit_backward(graph.output, self._emit_loss_hvp(graph, tangents), backward)
        return self._plan_product([backward], config.batch_size, invariant_op_count)

    def plan_hessian_product(self, config: ProductConfig) -> ProductPlan:
        """Like `plan_ggn_product`, for the Hessian of the loss."""
        graph = self._emit_product_forward(config)
        loss_pass = BackwardPass(graph.builder, graph.weights, computes_weight_gradients=False)
        gradients = graph.emit_backward(
            graph.output, self._emit_loss_gradient(graph), loss_pass, retain_gradients=True
        )
        invariant_op_count = len(graph.builder.ops)
        direction_pass = BackwardPass(graph.builder, wrap_array(self.vector, "direction"))
        tangents = graph.emit_jvp(direction_pass.weights)
        backward = BackwardPass(graph.builder, graph.weights)
        graph.emit_backward(
            graph.output,
            self._emit_loss_hvp(graph, tangents),
            backward,
            second_order=SecondOrderTerms(direction_pass, tangents, gradients),
        )
        return self._plan_product([direction_pass, backward], config.batch_size, invariant_op_count)

    def _emit_product_forward(self, config: ProductConfig) -> StageGraph:
        options = replace(
            self.compiler.get_derivative_options(self.augment),
            backward_pass=BackwardPass,
            allow_winograd=True,
            direct_forward=True,
            sparse_input=config.sparse_input,
        )
        graph = self.compiler.emit_forward(self.weights, options, config.batch_size)
        graph.select_variables(config.layer_names)
        return graph

    def _plan_product(
        self, passes: list[BackwardPass], batch_size: int, invariant_op_count: int
    ) -> ProductPlan:
        plan, launch = self._build(passes, batch_size, self.loss_hessian.product_operand_count)
        return ProductPlan(plan, launch, invariant_op_count, self.vector, self.total)

    def _emit_forward(self, backward_pass: type[BackwardPass], batch_size: int) -> StageGraph:
        options = self.compiler.get_derivative_options(self.augment)
        options = replace(options, backward_pass=backward_pass)
        return self.compiler.emit_forward(self.weights, options, batch_size)

    def _emit_loss_gradient(self, graph: StageGraph) -> Tensor:
        return emit_loss_head(graph.builder, self.compiler.net, graph.features).emit_backward()

    def _emit_loss_hvp(self, graph: StageGraph, tangents: VertexTensors) -> Tensor:
        """Return H times the tangent of the features."""
        builder = graph.builder
        tangent = builder.emit_tensor_to_rows(tangents[graph.output])
        product = builder.allocate_rows("hvp", tangent.width)
        self.loss_hessian.emit_product(builder, product, tangent)
        return builder.emit_rows_to_tensor("dy", product, graph.features.shape)

    def _link(self, passes: list[BackwardPass], batch_size: int, operand_count: int) -> Program:
        return Program(*self._build(passes, batch_size, operand_count))

    def _build(
        self, passes: list[BackwardPass], batch_size: int, operand_count: int
    ) -> tuple[ExecutionPlan, LaunchConfig]:
        for backward in passes:  # a phase for each, since they add to the same entries
            backward.emit_update_phase(GradientAccumulator(self.total))
        result_size = abi.RESULT_SCORES + operand_count
        launch = LaunchConfig(batch_size, self.compiler.image_shape, result_size)
        return passes[0].builder.build(), launch


def _emit_backward_per_column(
    graph: StageGraph,
    start: Vertex,
    backward: BackwardPass,
    column_count: int,
    use_gradients: Callable[[VertexTensors], None] | None = None,
) -> int:
    """Backpropagate each column of the operands from `start`. Return the number of operands.

    `use_gradients` emits the ops that follow each pass, given the gradient at each stage.
    """
    builder = graph.builder
    rows = builder.allocate_rows("column", start.y.unit_count)
    with builder.redirect_ops([]) as backward_ops:
        dy = builder.emit_rows_to_tensor("dy", rows, start.y.shape)
        gradients = graph.emit_backward(start, dy, backward, retain_gradients=bool(use_gradients))
        if use_gradients:
            use_gradients(gradients)
    builder.ops.extend(backward.prologue)
    for column in range(column_count):
        builder.emit_load_results(rows, abi.RESULT_SCORES + column * rows.width)
        builder.ops.extend(backward_ops)
    builder.ops.extend(backward.epilogue)
    return column_count * rows.width
