"""Builds the ONNX nodes of a network, in operator set 11."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mnistlm.models import Model
from mnistlm.spec import INPUT, Node, get_layer_handler
from mnistlm.spec.values import (
    LEAKY_RELU_SLOPE,
    MAX_SLANT,
    RELU6_MAX,
    SLANT_DAMPING,
    TANH_GAIN,
    TANH_SLOPE,
)
from mnistlm.spec.wiring import BIAS_SOURCE

INPUT_NAME = "pixels"
# A `connections` layer becomes a dense matrix if that is within either limit.
MAX_DENSE_ENTRIES_PER_LINK = 64
MAX_SMALL_MATRIX_ENTRIES = 1 << 16


class GraphBuilder:
    """Collects nodes and initializers. A tensor is referred to by its name."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Append a node and return its output. Inputs that are not names become initializers."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output = f"{op_type.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def add_constant(self, value: Any) -> str:
        """Store an array as float32 or int64, and return its name."""
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def add_reshape(self, x: str, *sample_shape: int) -> str:
        """Reshape `x` to [N, *sample_shape]."""
        return self.add_node("Reshape", x, [0, *sample_shape])  # 0 keeps the batch dimension


def add_model(graph: GraphBuilder, model: Model) -> str:
    """Add a model that reads INPUT_NAME, and return its scores.

    Every layer's output is [N, channel, row, column]. The scores are [N, class], or for a CTC
    model [N, frame, class + 1].
    """
    net = model.net
    x = add_input_transform(graph, model)
    outputs = {INPUT: x}
    for node in net.nodes:
        inputs = [outputs[name] for name in node.inputs]
        tensors = [model.tensors[name] for name in node.tensor_shapes]
        x = get_layer_handler(LAYERS, node)(graph, node, *inputs, *tensors)
        x = ACTIVATIONS[net.get_activation(node)](graph, x)
        outputs[node.name] = x
    if net.is_ctc:
        frames = graph.add_node("Transpose", graph.add_node("Squeeze", x, axes=[2]), perm=[0, 2, 1])
        return graph.add_node("Softmax", frames, axis=2)
    return SCORE_FUNCTIONS[net.loss.score_type](graph, graph.add_reshape(x, -1))


def add_input_transform(graph: GraphBuilder, model: Model) -> str:
    """Pad the image to the network's input size, deslant it, and map 0..255 to `input.range`."""
    net, image_size = model.net, model.preparation.size
    x = INPUT_NAME
    if net.input_size != image_size:
        top, left = net.get_image_offset(image_size)
        bottom = net.input_size[0] - image_size[0] - top
        right = net.input_size[1] - image_size[1] - left
        x = graph.add_node("Pad", x, [0, 0, top, left, 0, 0, bottom, right])
    if net.spec.input.deslant:
        x = _add_deslant(graph, x, *net.input_size)
    low, high = net.spec.input.range
    return graph.add_node("Add", graph.add_node("Mul", x, (high - low) / 255), float(low))


def _add_deslant(graph: GraphBuilder, x: str, height: int, width: int) -> str:
    """Shear each image: a row shifts by the slant times its distance from the centroid."""
    add = graph.add_node
    rows = np.arange(float(height))[:, None]
    columns = np.arange(float(width))
    mass = add("Div", x, add("Max", add("ReduceSum", x, axes=[2, 3]), 1.0))

    def add_weighted_mean(values: Any) -> str:
        return add("ReduceSum", add("Mul", mass, values), axes=[2, 3])

    dy = add("Sub", rows, add_weighted_mean(rows))
    dx = add("Sub", columns, add_weighted_mean(columns))
    variance = add("Add", add_weighted_mean(add("Mul", dy, dy)), SLANT_DAMPING)
    slant = add("Div", add_weighted_mean(add("Mul", dy, dx)), variance)
    shifts = add("Mul", add("Clip", slant, -MAX_SLANT, MAX_SLANT), dy)
    source_x = add("Clip", add("Add", shifts, columns + 1), 0.0, width + 1.0)
    padded = add("Pad", x, [0, 0, 0, 1, 0, 0, 0, 2])

    def add_gather(column: str) -> str:
        return add("GatherElements", padded, add("Cast", column, to=TensorProto.INT64), axis=3)

    left_x = add("Floor", source_x)
    left = add_gather(left_x)
    right = add_gather(add("Add", left_x, 1.0))
    return add("Add", left, add("Mul", add("Sub", right, left), add("Sub", source_x, left_x)))


def _get_window_attributes(node: Node) -> dict[str, Any]:
    return {"kernel_shape": node.kernel, "strides": node.stride, "pads": tuple(node.padding)}


def _add_max_pool(graph: GraphBuilder, node: Node, x: str) -> str:
    return graph.add_node("MaxPool", x, **_get_window_attributes(node))


def _add_average_pool(graph: GraphBuilder, node: Node, x: str) -> str:
    attributes = _get_window_attributes(node)
    if any(node.padding):
        attributes["count_include_pad"] = int(node.count_include_pad)
    return graph.add_node("AveragePool", x, **attributes)


def _add_conv(
    graph: GraphBuilder, node: Node, x: str, weights: np.ndarray, *bias: np.ndarray
) -> str:
    """`bias` has one array, or none."""
    attributes = _get_window_attributes(node)
    attributes.update(dilations=node.dilation, group=node.groups)
    if node.padding_value:
        top, left, bottom, right = attributes.pop("pads")
        x = graph.add_node("Pad", x, [0, 0, top, left, 0, 0, bottom, right], node.padding_value)
    if node.has_untied_bias:
        return graph.add_node("Add", graph.add_node("Conv", x, weights, **attributes), *bias)
    return graph.add_node("Conv", x, weights, *bias, **attributes)


def _add_dense(graph: GraphBuilder, node: Node, x: str, *tensors: np.ndarray) -> str:
    product = graph.add_node("Gemm", graph.add_reshape(x, -1), *tensors, transB=1)
    return graph.add_reshape(product, *node.shape)


def _add_dropout(graph: GraphBuilder, node: Node, x: str) -> str:
    """Add nothing: dropout is the identity in inference."""
    return x


def _add_subsample(
    graph: GraphBuilder, node: Node, x: str, gains: np.ndarray, biases: np.ndarray
) -> str:
    """Add a depthwise convolution whose kernels are constant."""
    kernels = gains.reshape(-1, 1, 1, 1) * np.ones(node.kernel)
    attributes = _get_window_attributes(node)
    return graph.add_node("Conv", x, kernels, biases, group=len(gains), **attributes)


def _add_rbf(graph: GraphBuilder, node: Node, x: str) -> str:
    """Add the negative squared distance to each class's code."""
    differences = graph.add_node("Sub", graph.add_reshape(x, 1, -1), node.codes)
    distances = graph.add_node("ReduceSumSquare", differences, axes=[2], keepdims=0)
    return graph.add_node("Neg", distances)


def _add_connections(graph: GraphBuilder, node: Node, x: str, weights: np.ndarray) -> str:
    product = _add_sparse_matmul(graph, node, graph.add_reshape(x, -1), weights)
    return graph.add_reshape(product, *node.shape)


def _add_sparse_matmul(graph: GraphBuilder, node: Node, x: str, weights: np.ndarray) -> str:
    """Apply a layer's wiring to [N, input], as one Gemm or as a Gather of each unit's inputs."""
    assert node.wiring
    units, sources, weight_indices = node.wiring.links.T
    unit_count = prod(node.shape)
    input_count = prod(node.input_shape)
    values = weights[weight_indices]
    is_bias = sources == BIAS_SOURCE
    bias = np.bincount(units[is_bias], values[is_bias], unit_count).astype(float)
    order = np.flatnonzero(~is_bias)[np.argsort(units[~is_bias], kind="stable")]
    units, sources, values = units[order], sources[order], values[order]
    max_dense_entries = max(MAX_DENSE_ENTRIES_PER_LINK * len(units), MAX_SMALL_MATRIX_ENTRIES)
    if unit_count * input_count <= max_dense_entries:
        matrix = np.zeros((unit_count, input_count))
        np.add.at(matrix, (units, sources), values)
        return graph.add_node("Gemm", x, matrix, bias, transB=1)
    fan_ins = np.bincount(units, minlength=unit_count)
    padded_sources = np.zeros((unit_count, max(fan_ins.max(), 1)), int)
    padded_values = np.zeros(padded_sources.shape)
    columns = np.arange(len(units)) - (fan_ins.cumsum() - fan_ins)[units]
    padded_sources[units, columns] = sources
    padded_values[units, columns] = values
    gathered = graph.add_node("Gather", x, padded_sources, axis=1)
    terms = graph.add_node("Mul", gathered, padded_values)
    return graph.add_node("Add", graph.add_node("ReduceSum", terms, axes=[2], keepdims=0), bias)


def _add_gelu(graph: GraphBuilder, x: str) -> str:
    erf = graph.add_node("Erf", graph.add_node("Div", x, np.sqrt(2)))
    return graph.add_node("Mul", graph.add_node("Mul", x, graph.add_node("Add", erf, 1.0)), 0.5)


def _add_scaled_tanh(graph: GraphBuilder, x: str) -> str:
    tanh = graph.add_node("Tanh", graph.add_node("Mul", x, TANH_SLOPE))
    return graph.add_node("Mul", tanh, TANH_GAIN)


# Each function takes the graph, the node, the names of its inputs, and its tensors.
LAYERS: dict[str, Callable[..., str]] = {
    "add": lambda graph, node, *inputs: graph.add_node("Sum", *inputs),
    "average-pool": _add_average_pool,
    "concat": lambda graph, node, *inputs: graph.add_node("Concat", *inputs, axis=1),
    "connections": _add_connections,
    "conv": _add_conv,
    "dense": _add_dense,
    "dropout": _add_dropout,
    "global-average-pool": _add_average_pool,
    "max-pool": _add_max_pool,
    "multiply": lambda graph, node, *inputs: graph.add_node("Mul", *inputs),
    "rbf": _add_rbf,
    "subsample": _add_subsample,
}
ACTIVATIONS: dict[str, Callable[[GraphBuilder, str], str]] = {
    "gelu": _add_gelu,
    "leaky-relu": lambda graph, x: graph.add_node("LeakyRelu", x, alpha=LEAKY_RELU_SLOPE),
    "linear": lambda graph, x: x,
    "logistic": lambda graph, x: graph.add_node("Sigmoid", x),
    "relu": lambda graph, x: graph.add_node("Relu", x),
    "relu6": lambda graph, x: graph.add_node("Clip", x, 0.0, RELU6_MAX),
    "scaled-tanh": _add_scaled_tanh,
    "silu": lambda graph, x: graph.add_node("Mul", x, graph.add_node("Sigmoid", x)),
    "tanh": lambda graph, x: graph.add_node("Tanh", x),
}
SCORE_FUNCTIONS: dict[str, Callable[[GraphBuilder, str], str]] = {
    "logistic": ACTIVATIONS["logistic"],
    "outputs": ACTIVATIONS["linear"],
    "softmax": lambda graph, x: graph.add_node("Softmax", x, axis=1),
}
