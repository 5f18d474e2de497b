"""The float32 TFLite graph of a model."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from mnistlm.interop.tflite_export import layout
from mnistlm.interop.tflite_export.builder import GraphBuilder, Tensor, Window
from mnistlm.models import Model
from mnistlm.models.operations import Operation, lower_node
from mnistlm.spec import INPUT
from mnistlm.spec.values import LEAKY_RELU_SLOPE, TANH_GAIN, TANH_SLOPE

FUSED_ACTIVATIONS = {"relu": "RELU", "relu6": "RELU6"}
# TFLite Micro has neither GELU nor erf. With u = min(x², GELU_MAX_SQUARE), gelu(x) is within
# 3e-5 of x × logistic(x × (c0 + c1 u + c2 u²)).
GELU_COEFFICIENTS = 1.5950157, 0.0740113, -0.00070303
GELU_MAX_SQUARE = 36.0


def add_float_model(graph: GraphBuilder, model: Model) -> tuple[Tensor, Tensor]:
    """Return (the input, of pixels from 0 to 255, the output [1, class])."""
    net = model.net
    pixels = graph.add_tensor((1, *model.preparation.size, net.channels), "float32")
    low, high = net.spec.input.range
    x = graph.add_padding(pixels, layout.get_image_padding(model), 0)
    x = _add_with_constant(graph, "MUL", x, (high - low) / 255)
    outputs = {INPUT: _add_with_constant(graph, "ADD", x, low) if low else x}
    for node in net.nodes:
        graph.scope = node.name
        inputs = [outputs[name] for name in node.inputs]
        x = _add_layer(graph, lower_node(model, node), inputs, net.get_activation(node))
        outputs[node.name] = x
    return pixels, layout.add_class_vector(graph, x)


def _add_layer(
    graph: GraphBuilder, operation: Operation, inputs: list[Tensor], activation: str
) -> Tensor:
    node = operation.node
    match operation.kind:
        case "window-max":
            x = graph.add_max_pool(inputs[0], Window.from_node(node))
        case "sum":
            x = reduce(partial(graph.add_binary, "ADD"), inputs)
        case "product":
            x = graph.add_binary("MUL", inputs[0], inputs[1])
        case "concat":
            x = graph.add_concatenation(inputs)
        case _:
            has_channel_terms = operation.weights.ndim != 2 and len(operation.bias) <= node.shape[0]
            if activation in FUSED_ACTIVATIONS and has_channel_terms:
                return _add_linear(graph, operation, inputs[0], FUSED_ACTIVATIONS[activation])
            x = _add_linear(graph, operation, inputs[0], "NONE")
    return ACTIVATIONS[activation](graph, x)


def _add_linear(graph: GraphBuilder, operation: Operation, x: Tensor, activation: str) -> Tensor:
    """Add a "matrix", "window-sum" or "links" operation. `activation` is fused into it."""
    node = operation.node
    channels = node.shape[0]
    output_shape = layout.get_nhwc_shape(node.shape)
    order = layout.get_nhwc_order(node.shape)
    unit_bias = layout.expand_to_units(operation.bias, prod(node.shape))[order]
    if operation.kind == "links" or layout.is_fully_connected(operation):
        weights = layout.compute_dense_matrix(operation)[order, :, None, None]
        x = layout.add_flatten(graph, x)
        x = graph.add_convolution(x, weights, unit_bias, activation=activation)
        return graph.add_reshape(x, *output_shape)
    weights = operation.weights
    has_position_gains = weights.ndim == 2
    if operation.kind == "window-sum":
        gains = np.ones(channels) if has_position_gains else weights
        weights = gains[:, None, None, None] * np.ones(node.kernel)
    has_unit_bias = len(operation.bias) > channels
    bias = np.zeros(channels) if has_unit_bias else unit_bias[:channels]
    x = graph.add_convolution(x, weights, bias, Window.from_node(node), activation=activation)
    if has_position_gains:
        x = _add_with_constant(graph, "MUL", x, operation.weights[None, :, :, None])
    if has_unit_bias:
        x = _add_with_constant(graph, "ADD", x, unit_bias.reshape(output_shape))
    return x


def _add_with_constant(graph: GraphBuilder, name: str, x: Tensor, values: Any) -> Tensor:
    return graph.add_binary(name, x, graph.add_constant(np.atleast_1d(values), "float32"))


def _add_gate(graph: GraphBuilder, x: Tensor, logits: Tensor) -> Tensor:
    """Return x × logistic(logits)."""
    return graph.add_binary("MUL", x, graph.add_operator("LOGISTIC", [logits]))


def _add_gelu(graph: GraphBuilder, x: Tensor) -> Tensor:
    limit = graph.add_constant([GELU_MAX_SQUARE], "float32")
    square = graph.add_operator("MINIMUM", [graph.add_binary("MUL", x, x), limit])
    constant, linear, quadratic = GELU_COEFFICIENTS
    polynomial = _add_with_constant(graph, "MUL", square, quadratic)
    polynomial = _add_with_constant(graph, "ADD", polynomial, linear)
    polynomial = graph.add_binary("MUL", polynomial, square)
    polynomial = _add_with_constant(graph, "ADD", polynomial, constant)
    return _add_gate(graph, x, graph.add_binary("MUL", x, polynomial))


def _add_scaled_tanh(graph: GraphBuilder, x: Tensor) -> Tensor:
    tanh = graph.add_operator("TANH", [_add_with_constant(graph, "MUL", x, TANH_SLOPE)])
    return _add_with_constant(graph, "MUL", tanh, TANH_GAIN)


def _add_leaky_relu(graph: GraphBuilder, x: Tensor) -> Tensor:
    options = schema.LeakyReluOptionsT(alpha=LEAKY_RELU_SLOPE)
    return graph.add_operator("LEAKY_RELU", [x], options=options)


ACTIVATIONS: dict[str, Callable[[GraphBuilder, Tensor], Tensor]] = {
    "gelu": _add_gelu,
    "leaky-relu": _add_leaky_relu,
    "linear": lambda graph, x: x,
    "logistic": lambda graph, x: graph.add_operator("LOGISTIC", [x]),
    "relu": lambda graph, x: graph.add_operator("RELU", [x]),
    "relu6": lambda graph, x: graph.add_operator("RELU6", [x]),
    "scaled-tanh": _add_scaled_tanh,
    "silu": lambda graph, x: _add_gate(graph, x, x),
    "tanh": lambda graph, x: graph.add_operator("TANH", [x]),
}
