"""Runs an ONNX graph on one symbolic sample, which turns it into operations."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from mnistlm.errors import InputError
from mnistlm.interop.onnx_import.elementwise_operators import ELEMENTWISE_CONVERTERS
from mnistlm.interop.onnx_import.graph_input import GraphInput, ImageLayout
from mnistlm.interop.onnx_import.matrix_operators import MATRIX_CONVERTERS
from mnistlm.interop.onnx_import.operations import Operation, format_node
from mnistlm.interop.onnx_import.runtime import run_node
from mnistlm.interop.onnx_import.tensor_view import NodeCall, TensorView, Value, make_layout_error
from mnistlm.interop.onnx_import.window_operators import WINDOW_CONVERTERS
from mnistlm.spec.values import MAX_PARAMETERS, check_limit
from mnistlm.utils.formatting import format_list

CONVERTERS = ELEMENTWISE_CONVERTERS | WINDOW_CONVERTERS | MATRIX_CONVERTERS
# These only move elements, so they are applied to a view's indices.
LAYOUT_OPERATORS = {
    *("Expand", "Flatten", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"),
    "Unsqueeze",
}
# These are folded if all their inputs are constants, as in shape arithmetic. So are the above.
CONSTANT_OPERATORS = {
    *("Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Clip", "Concat", "ConstantOfShape"),
    *("DequantizeLinear", "Div", "Equal", "Exp", "Floor", "Greater", "Less", "Max", "Min", "Mod"),
    *("Mul", "Neg", "Not", "Or", "Pow", "Range", "Reciprocal", "ReduceProd", "ReduceSum"),
    *("Sigmoid", "Sqrt", "Sub", "Sum", "Where"),
    *LAYOUT_OPERATORS,
}
STRUCTURAL_OPERATORS = {"Constant", "Identity", "If", "Shape", "Size"}
STANDARD_DOMAINS = ("", "ai.onnx")
MIN_OPSET_VERSION = 7  # the oldest that ONNX Runtime supports
MAX_NODE_COUNT = 10_000
MAX_COMPUTED_VALUES = 4 * MAX_PARAMETERS  # in the outputs of all nodes together


class ConvertedGraph(NamedTuple):
    input: Operation
    output: Operation
    layout: ImageLayout


def convert_graph(model: onnx.ModelProto, graph_input: GraphInput) -> ConvertedGraph:
    """Convert the graph for the first image layout that its operators accept.

    If none does, raise the error of the layout that got furthest.
    """
    opset_version = _get_opset_version(model)
    constants = _read_initializers(model.graph)
    failures = []
    for layout in graph_input.list_layouts("tf2onnx" in model.producer_name):
        image = Operation("input", [], layout.shape)
        values = constants | {graph_input.name: TensorView(image, graph_input.get_indices(layout))}
        interpreter = Interpreter(values, opset_version, graph_input.batch_size)
        try:
            (output,) = interpreter.run_graph(model.graph)
            return ConvertedGraph(image, _get_output_operation(output), layout)
        except InputError as error:
            failures.append((interpreter.node_count, error))
    raise max(failures, key=lambda failure: failure[0])[1]


def validate_graph(model: onnx.ModelProto) -> None:
    """Raise InputError for an invalid graph, or one with operators that are never supported."""
    graph = model.graph
    check_limit(len(graph.node), MAX_NODE_COUNT, "nodes in a graph")
    supported = CONVERTERS.keys() | CONSTANT_OPERATORS | STRUCTURAL_OPERATORS
    first_nodes: dict[str, str] = {}
    for node in graph.node:
        if node.op_type not in supported or node.domain not in STANDARD_DOMAINS:
            first_nodes.setdefault(node.op_type, format_node(node))
    if first_nodes:
        noun = "operator" if len(first_nodes) == 1 else "operators"
        raise InputError(f"unsupported {noun} {format_list(list(first_nodes.values()))}")
    try:
        onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, UnicodeDecodeError) as error:
        raise InputError(f"it is not a valid ONNX model: {error}") from None
    if len(graph.output) != 1:
        names = format_list([repr(output.name) for output in graph.output])
        raise InputError(f"expected one output, got {len(graph.output)}: {names}")


class Interpreter:
    """Holds the value of each tensor by name, for a batch of one sample."""

    def __init__(self, values: dict[str, Value], opset_version: int, batch_size: int) -> None:
        self.values = values
        self.opset_version = opset_version
        self.batch_size = batch_size
        self.node_count = 0
        self.computed_value_count = 0

    def run_graph(self, graph: onnx.GraphProto) -> list[Value]:
        """Return the values of the graph's outputs."""
        for node in graph.node:
            try:
                with np.errstate(all="ignore"):  # values that are not finite are rejected later
                    self._run_node(node)
            # Besides InputError, NumPy raises these for operands of the wrong shape or type.
            except (ValueError, IndexError, TypeError) as error:
                raise InputError(f"{format_node(node)}: {error}") from None
        return [self._get_value(output.name) for output in graph.output]

    def _get_value(self, name: str) -> Value:
        if name not in self.values:
            raise InputError(f"{name!r} is a sparse tensor or a secondary output: not supported")
        return self.values[name]

    def _run_node(self, node: onnx.NodeProto) -> None:
        self.node_count += 1
        operands = [self._get_value(name) if name else None for name in node.input]
        outputs = self._compute_outputs(NodeCall(node, operands, self.opset_version))
        for name, value in zip(node.output, outputs, strict=False):
            self.values[name] = value
            self.computed_value_count += int(np.prod(value.shape))
            if isinstance(value, TensorView):
                _record_node([value.source], node)
        check_limit(self.computed_value_count, MAX_COMPUTED_VALUES, "values computed by a graph")

    def _compute_outputs(self, call: NodeCall) -> list[Any]:
        op_type = call.node.op_type
        if op_type in STRUCTURAL_OPERATORS:
            return self._run_structural_operator(call)
        views = [operand for operand in call.operands if isinstance(operand, TensorView)]
        if op_type == "CastLike" and views:  # every view stands for floats
            value = call.operands[0]
            return [value.astype(np.float32) if isinstance(value, np.ndarray) else value]
        if not views and op_type in CONSTANT_OPERATORS:
            constants = list(map(call.get_constant, range(len(call.operands))))
            return run_node(call.node, constants, self.opset_version)
        if op_type in LAYOUT_OPERATORS:
            return self._run_layout_operator(call)
        if op_type not in CONVERTERS:
            raise InputError("this operator is supported only on constants")
        return [CONVERTERS[op_type](call)]

    def _run_structural_operator(self, call: NodeCall) -> list[Any]:
        operands: list[Any] = call.operands
        match call.node.op_type:
            case "Constant":
                value = onnx.helper.get_attribute_value(call.node.attribute[0])
                if isinstance(value, onnx.TensorProto):
                    return [numpy_helper.to_array(value)]
                is_float = call.node.attribute[0].name.startswith("value_float")
                return [np.array(value, np.float32 if is_float else np.int64)]
            case "If":
                is_true = call.get_constant(0).item()
                branch = call.get_attribute("then_branch" if is_true else "else_branch")
                self.values |= _read_initializers(branch)
                return self.run_graph(branch)
            case "Shape":
                axes = slice(call.get_attribute("start"), call.get_attribute("end"))
                return [np.array(operands[0].shape[axes], np.int64)]
            case "Size":
                return [np.array(np.prod(operands[0].shape), np.int64)]
            case _:
                return operands

    def _run_layout_operator(self, call: NodeCall) -> list[TensorView]:
        view = call.get_view()
        constants = list(map(call.get_constant, range(1, len(call.operands))))
        if call.node.op_type in ("Reshape", "Expand"):
            shape = constants[0]
            if len(shape) > 1 and shape[0] == self.batch_size:  # a fixed batch size
                constants[0] = np.array([1, *shape[1:]], np.int64)
        # Old operator sets accept only floats, and float32 holds every index below MAX_UNITS.
        operands = [view.indices.astype(np.float32), *constants]
        outputs = run_node(call.node, operands, self.opset_version)
        return [TensorView(view.source, indices.astype(np.int32)) for indices in outputs]


def _get_opset_version(model: onnx.ModelProto) -> int:
    versions = [opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS]
    version = max(versions, default=0)
    if version < MIN_OPSET_VERSION:
        raise InputError(f"its operator set must be at least {MIN_OPSET_VERSION}, got {version}")
    return version


def _read_initializers(graph: onnx.GraphProto) -> dict[str, Value]:
    constants: dict[str, Value] = {}
    for tensor in graph.initializer:
        try:
            constants[tensor.name] = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"tensor {tensor.name!r} is not valid: {error}") from None
    return constants


def _record_node(operations: Iterable[Operation], node: onnx.NodeProto) -> None:
    """Store `node` in the operations that were just created for it."""
    for operation in operations:
        if operation.node is None and operation.inputs:
            operation.node = node
            _record_node(operation.inputs, node)


def _get_output_operation(output: Value) -> Operation:
    if not isinstance(output, TensorView):
        raise InputError("the output must depend on the image, got a constant")
    if not np.array_equal(output.indices.ravel(), np.arange(output.source.size)):
        raise make_layout_error(output, "the output must be all units of a layer, in their order")
    return output.source
