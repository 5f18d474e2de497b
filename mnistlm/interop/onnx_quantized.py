"""The ONNX graph of a quantized model, in the QDQ format of operator set 13.

Each activation passes through QuantizeLinear and DequantizeLinear, and each weight is an integer
initializer behind DequantizeLinear. A runtime fuses these with the operator between them into its
integer kernels. Activations are uint8, which are mnistlm's own codes.
"""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from mnistlm.interop import onnx_graph
from mnistlm.interop.onnx_graph import GraphBuilder
from mnistlm.models.quantized import QuantizedModel
from mnistlm.models.quantized.layers import IntegerLayer, has_logit_output
from mnistlm.models.quantized.quant_params import QMAX, QuantParams, get_input_quant_params
from mnistlm.spec import INPUT, get_layer_handler

OPSET_VERSION = 13  # the first with a scale for each channel
IR_VERSION = 7
# QuantizeLinear rounds halves to even, and mnistlm rounds them up. Weight scales are larger by
# this factor, a few float32 ULPs, so that a positive half rounds up.
TIE_BREAKING_FACTOR = 1 + 2**-21
# On x86 without VNNI, ONNX Runtime adds pairs of uint8 × int8 products in saturating 16 bits.
# Larger weights are therefore stored as uint8, whose kernels are exact.
MAX_INT8_WEIGHT = 64
UINT8_WEIGHT_ZERO_POINT = 128


def add_quantized_model(graph: GraphBuilder, model: QuantizedModel) -> str:
    """Add a model that reads INPUT_NAME, and return its scores [N, class]."""
    net = model.net
    input_params = get_input_quant_params(net)
    x = onnx_graph.add_input_transform(graph, model)
    zero_point = -min(input_params.offset, input_params.offset + QMAX * input_params.gain)
    if abs(input_params.gain) == 1 and 0 <= zero_point <= QMAX:
        x = _add_rounding(graph, x, QuantParams(input_params.scale, zero_point))
    outputs = {INPUT: x}
    scales = {INPUT: input_params.scale}
    for layer in model.layers:
        node = layer.operation.node
        inputs = [outputs[name] for name in node.inputs]
        tensors: list[Any] = [model.tensors[name] for name in node.tensor_shapes]
        if node.is_matrix and node.name in model.scales:
            tensors = _add_integer_tensors(graph, model, layer, scales[node.inputs[0]])
        x = get_layer_handler(onnx_graph.LAYERS, node)(graph, node, *inputs, *tensors)
        if not has_logit_output(net, node):
            x = _add_activation(graph, model, layer, x)
        outputs[node.name] = x
        scales[node.name] = layer.output_params.scale
    return onnx_graph.SCORE_FUNCTIONS[net.loss.score_type](graph, graph.add_reshape(x, -1))


def upgrade_operators(graph: GraphBuilder) -> None:
    """Convert the nodes of `onnx_graph` to operator set 13, where ReduceSum's axes are an input."""
    for node in graph.nodes:
        if node.op_type == "ReduceSum":
            (axes,) = (attribute for attribute in node.attribute if attribute.name == "axes")
            node.input.append(graph.add_constant(helper.get_attribute_value(axes)))
            node.attribute.remove(axes)


def _add_activation(graph: GraphBuilder, model: QuantizedModel, layer: IntegerLayer, x: str) -> str:
    """Round the pre-activations `x`. Where their range does not already clip, activate them."""
    node = layer.operation.node
    x = _add_rounding(graph, x, model.quant_config.layer_params[node.name])
    if layer.lookup_table is None and layer.clip_range == (0, QMAX):
        return x
    x = onnx_graph.ACTIVATIONS[model.net.get_activation(node)](graph, x)
    return _add_rounding(graph, x, layer.output_params)


def _add_rounding(graph: GraphBuilder, x: str, params: QuantParams) -> str:
    scale = graph.add_constant(params.scale)
    zero_point = _add_typed_constant(graph, np.array(params.zero_point, np.uint8))
    codes = graph.add_node("QuantizeLinear", x, scale, zero_point)
    return graph.add_node("DequantizeLinear", codes, scale, zero_point)


def _add_integer_tensors(
    graph: GraphBuilder, model: QuantizedModel, layer: IntegerLayer, input_scale: float
) -> list[Any]:
    """Return the weights of a conv or dense layer, and its bias if it has one."""
    node = layer.operation.node
    weight_name, *bias_names = node.tensor_shapes
    scales = model.scales[node.name] * np.float32(TIE_BREAKING_FACTOR)
    weights = layer.operation.weights.reshape(node.tensor_shapes[weight_name])
    if np.abs(weights).max() <= MAX_INT8_WEIGHT:
        tensors = [_add_dequantization(graph, weights.astype(np.int8), scales)]
    else:
        unsigned = (weights + UINT8_WEIGHT_ZERO_POINT).astype(np.uint8)
        tensors = [_add_dequantization(graph, unsigned, scales, UINT8_WEIGHT_ZERO_POINT)]
    if node.has_untied_bias or node.padding_value:
        # The integer bias has one value for each unit, which Conv cannot add.
        return tensors + [model.tensors[name] for name in bias_names]
    if bias_names:
        bias = layer.operation.bias.astype(np.int32)
        tensors.append(_add_dequantization(graph, bias, scales * np.float32(input_scale)))
    return tensors


def _add_dequantization(
    graph: GraphBuilder, integers: np.ndarray, scales: np.ndarray, zero_point: int = 0
) -> str:
    """Store `integers`, and return their real values. `scales` is along the first axis."""
    zero_points = np.full(len(scales), zero_point, integers.dtype)
    values, zero_points_name = (_add_typed_constant(graph, a) for a in (integers, zero_points))
    return graph.add_node("DequantizeLinear", values, scales, zero_points_name, axis=0)


def _add_typed_constant(graph: GraphBuilder, array: np.ndarray) -> str:
    """Like `GraphBuilder.add_constant`, but keep the array's dtype."""
    name = f"constant{len(graph.initializers)}"
    graph.initializers.append(numpy_helper.from_array(array, name))
    return name
