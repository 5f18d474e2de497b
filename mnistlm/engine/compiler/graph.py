"""A network's stages as a dataflow graph, with forward-mode and reverse-mode differentiation."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

from msgspec import Struct

from mnistlm.engine import abi
from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.ir import Tensor
from mnistlm.engine.compiler.lowering import LoweringContext, StageSpec, lower_network
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.compiler.stages.base import ReluFusion, Stage, TrainableStage
from mnistlm.engine.compiler.stages.merge import MergeStage, emit_sum
from mnistlm.engine.ops import BufferRef
from mnistlm.spec import INPUT

StageT = TypeVar("StageT", bound=Stage)


@dataclass(eq=False)
class Vertex:
    """A stage and its output `y`, or the network's input, which has no stage."""

    y: Tensor
    layer_name: str = INPUT
    stage: Stage | None = None
    inputs: tuple["Vertex", ...] = ()
    is_trainable: bool = False  # the stage has weights that need a gradient
    requires_grad: bool = False  # `y` depends on such weights

    @property
    def differentiable_inputs(self) -> list["Vertex"]:
        return [vertex for vertex in self.inputs if vertex.requires_grad]


VertexTensors = dict[Vertex, Tensor]


class SecondOrderTerms(Struct, frozen=True):
    """What a Hessian-vector product has besides the Gauss-Newton part (Pearlmutter, 1994).

    As the weights move along a direction, each stage's Jacobian changes, and with it the gradient
    that the stage passes back.
    """

    direction_pass: BackwardPass  # with the direction in place of the weights
    tangents: VertexTensors  # from `StageGraph.emit_jvp`
    gradients: VertexTensors  # of the loss, from `StageGraph.emit_backward`

    def emit_term(self, vertex: Vertex, stage: Stage) -> Tensor | None:
        """Return the stage's term of dx. A trainable stage also emits its term of dw."""
        dy = self.gradients[vertex]
        tangent_x = self.tangents[vertex.differentiable_inputs[0]]
        if isinstance(stage, TrainableStage) and vertex.is_trainable:
            return stage.emit_gradients(tangent_x, dy, self.direction_pass, needs_dx=True)
        return stage.emit_second_order_term(dy, tangent_x)


class StageGraph:
    """Constructing the graph emits its forward pass from the input `x`."""

    def __init__(
        self, builder: PlanBuilder, context: LoweringContext, weights: BufferRef, x: Tensor
    ) -> None:
        self.builder = builder
        self.weights = weights
        self._skip_frozen = context.options.skip_frozen
        self._vertices: list[Vertex] = []  # in topological order
        # Each is the layer's true output only with `CompileOptions.keep_layer_outputs`.
        self.layer_outputs = {INPUT: Vertex(x)}
        stages = lower_network(context)
        for node in context.net.nodes:
            inputs = tuple(self.layer_outputs[name] for name in node.inputs)
            self.layer_outputs[node.name] = self._add_layer(stages[node.name], inputs)
        self.output = self.layer_outputs[context.net.nodes[-1].name]

    @property
    def features(self) -> Tensor:
        """The input of the loss head."""
        return self.output.y

    def get_stages(self, stage_class: type[StageT]) -> dict[str, StageT]:
        """Return the instances of `stage_class`, by layer name."""
        return {
            vertex.layer_name: vertex.stage
            for vertex in self._vertices
            if isinstance(vertex.stage, stage_class)
        }

    def select_variables(self, layer_names: Collection[str]) -> None:
        """Differentiate with respect to only these layers' weights. INPUT selects the input."""
        self.layer_outputs[INPUT].requires_grad = INPUT in layer_names
        for vertex in self._vertices:
            vertex.is_trainable &= vertex.layer_name in layer_names
            vertex.requires_grad = vertex.is_trainable or bool(vertex.differentiable_inputs)

    def _add_layer(self, specs: list[StageSpec], inputs: tuple[Vertex, ...]) -> Vertex:
        """Build one layer's stages and emit their forward ops, fusing ReLUs where possible."""
        fusion = ReluFusion.NONE  # of the previous stage with this one
        for spec, next_spec in zip_longest(specs, specs[1:]):
            if fusion is ReluFusion.ALL_PASSES:
                fusion = ReluFusion.NONE
                continue
            self.builder.layer_name = spec.layer.name
            arguments = spec.arguments
            if fusion is ReluFusion.FORWARD:
                arguments = arguments | {"is_fused": True}
            stage = spec.stage_class(self.builder, *(vertex.y for vertex in inputs), **arguments)
            fusion = stage.fuse_relu() if next_spec and next_spec.is_relu else ReluFusion.NONE
            stage.emit_forward(self.weights)
            is_frozen = self._skip_frozen and spec.layer.frozen
            is_trainable = isinstance(stage, TrainableStage) and not is_frozen
            requires_grad = is_trainable or any(vertex.requires_grad for vertex in inputs)
            output = Vertex(stage.y, spec.layer.name, stage, inputs, is_trainable, requires_grad)
            self._vertices.append(output)
            inputs = (output,)
        return inputs[0]

    def emit_jvp(self, direction: BufferRef) -> VertexTensors:
        """Return the derivative of each stage's output as the weights move along `direction`."""
        tangents: VertexTensors = {}
        for vertex, stage in self._iter_differentiable(self._vertices):
            has_input_tangent = bool(vertex.differentiable_inputs)
            if isinstance(stage, MergeStage):
                tangents[vertex] = stage.emit_merged_jvp(list(map(tangents.get, vertex.inputs)))
            elif has_input_tangent:
                tangents[vertex] = stage.emit_jvp(tangents[vertex.inputs[0]], self.weights)
            else:
                tangents[vertex] = stage.allocate_tangent()
            if isinstance(stage, TrainableStage) and vertex.is_trainable:
                mode = abi.MODE_ADD if has_input_tangent else abi.MODE_STORE
                stage.emit_weight_jvp(tangents[vertex], direction, mode)
        return tangents

    def emit_backward(
        self,
        start: Vertex,
        start_gradient: Tensor,
        backward: BackwardPass,
        retain_gradients: bool = False,
        second_order: SecondOrderTerms | None = None,
    ) -> VertexTensors:
        """Backpropagate `start_gradient`, the gradient at the output of `start`.

        Return the gradient at each stage's output. Later ops overwrite these tensors unless
        `retain_gradients`.
        """
        pending: dict[Vertex, list[Tensor]] = defaultdict(list, {start: [start_gradient]})
        gradients: VertexTensors = {}
        ancestors = self._vertices[: self._vertices.index(start) + 1]
        for vertex, stage in self._iter_differentiable(reversed(ancestors)):
            terms = pending.pop(vertex)
            live_ids = {id(tensor) for tensors in pending.values() for tensor in tensors}
            dy, can_overwrite = self._sum_gradients(terms, live_ids, retain_gradients)
            gradients[vertex] = dy
            if isinstance(stage, MergeStage):
                for source, term in _emit_merge_gradients(
                    vertex, stage, dy, backward, second_order
                ):
                    pending[source].append(term)
                continue
            sources = vertex.differentiable_inputs
            if isinstance(stage, TrainableStage):
                needs_dw = vertex.is_trainable and backward.computes_weight_gradients
                x = stage.x if needs_dw else None
                dx_terms = [stage.emit_gradients(x, dy, backward, needs_dx=bool(sources))]
            else:
                dx_terms = [stage.emit_backward(dy, backward, can_overwrite)]
            if second_order and sources:
                dx_terms.append(second_order.emit_term(vertex, stage))
            for source in sources:
                pending[source] += [term for term in dx_terms if term is not None]
        for vertex, terms in pending.items():  # the network's input, if it requires a gradient
            gradients[vertex], _ = self._sum_gradients(terms, set(), retain_gradients)
        return gradients

    def _iter_differentiable(self, vertices: Iterable[Vertex]) -> Iterator[tuple[Vertex, Stage]]:
        """Yield the vertices that require a gradient, making each one's layer the current one."""
        for vertex in vertices:
            if vertex.requires_grad and vertex.stage:
                self.builder.layer_name = vertex.layer_name
                yield vertex, vertex.stage

    def _sum_gradients(
        self, terms: list[Tensor], live_ids: set[int], retain_gradients: bool
    ) -> tuple[Tensor, bool]:
        """Return the sum of `terms`, in place if possible, and whether it may be overwritten.

        `live_ids` identifies the tensors that other vertices have yet to read.
        """
        first, *others = sorted(terms, key=lambda term: id(term) in live_ids)
        is_shared = id(first) in live_ids or any(first is term for term in others)
        can_overwrite = not retain_gradients and not is_shared
        if not others:
            return first, can_overwrite
        total = first
        if not can_overwrite or first.ref.buffer.needs_zeros:  # a sum would destroy its zeros
            total = self.builder.allocate_tensor("dy", first.shape, zeroed=False)
        emit_sum(self.builder, total, [first, *others])
        return total, not retain_gradients


def _emit_merge_gradients(
    vertex: Vertex,
    stage: MergeStage,
    dy: Tensor,
    backward: BackwardPass,
    second_order: SecondOrderTerms | None,
) -> Iterator[tuple[Vertex, Tensor]]:
    """Yield (an input of `vertex`, a term of its gradient)."""
    for index, source in enumerate(vertex.inputs):
        if not source.requires_grad:
            continue
        yield source, stage.emit_input_gradient(index, dy, backward)
        if second_order:
            tangents = list(map(second_order.tangents.get, vertex.inputs))
            cross_term = stage.emit_cross_term(index, second_order.gradients[vertex], tangents)
            if cross_term is not None:
                yield source, cross_term
