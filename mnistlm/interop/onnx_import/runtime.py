"""Runs ONNX models, and single nodes, in ONNX Runtime."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_state

from mnistlm.errors import InputError
from mnistlm.spec.values import MAX_PARAMETERS, check_limit

RUNTIME_ERRORS = (
    runtime_state.Fail,
    runtime_state.InvalidArgument,
    runtime_state.InvalidGraph,
    runtime_state.InvalidProtobuf,
    runtime_state.NotImplemented,
    runtime_state.RuntimeException,
)
FATAL_LOG_SEVERITY = 4  # errors are raised, so they need not be logged too
NODE_IR_VERSION = 7
MAX_SHAPE_OPERAND_SIZE = 64  # shape inference gets the values of operands up to this size


def run_model(
    model: onnx.ModelProto, output_names: Sequence[str], feeds: Sequence[Mapping[str, np.ndarray]]
) -> list[list[np.ndarray]]:
    """Return the outputs for each of `feeds`, computed without graph optimizations."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = FATAL_LOG_SEVERITY
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        return [session.run(output_names, feed) for feed in feeds]
    except RUNTIME_ERRORS as error:
        raise InputError(f"ONNX Runtime cannot run it: {error}") from None


def run_node(
    node: onnx.NodeProto, operands: Sequence[np.ndarray | None], opset_version: int
) -> list[np.ndarray]:
    """Return a node's outputs. Their sizes are inferred and checked before they are allocated."""
    graph = onnx.GraphProto(name="node", node=[node])
    feed = {}
    for index, operand in enumerate(operands):
        if operand is None:
            continue
        name = graph.node[0].input[index] = f"{node.output[0]}/operand{index}"
        if operand.size <= MAX_SHAPE_OPERAND_SIZE:
            graph.initializer.append(numpy_helper.from_array(operand, name))
        else:
            element_type = helper.np_dtype_to_tensor_dtype(operand.dtype)
            graph.input.append(helper.make_tensor_value_info(name, element_type, operand.shape))
            feed[name] = operand
    opsets = [helper.make_opsetid("", opset_version)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=NODE_IR_VERSION)
    try:
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
    except onnx.shape_inference.InferenceError as error:
        raise InputError(f"its operands are not valid: {str(error).strip()}") from None
    for output in inferred:
        size = prod(dimension.dim_value for dimension in output.type.tensor_type.shape.dim)
        check_limit(size, MAX_PARAMETERS, "values in a tensor")
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, node.output))
    return run_model(model, list(node.output), [feed])[0]
