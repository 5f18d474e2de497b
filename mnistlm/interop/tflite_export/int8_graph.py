"""The int8 TFLite graph of a quantized model, which computes the codes of its integer layers."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from mnistlm.interop.tflite_export import layout
from mnistlm.interop.tflite_export.builder import (
    POINTWISE,
    GraphBuilder,
    Quantization,
    Tensor,
    Window,
)
from mnistlm.interop.tflite_export.int8_linear import (
    CODE_OFFSET,
    CODE_QUANTIZATION,
    MAX_WEIGHT,
    Codes,
    LinearMap,
    add_linear_map,
    add_redeclaration,
    get_quantization,
)
from mnistlm.interop.tflite_export.int8_logits import add_logits
from mnistlm.models.quantized import QuantizedModel
from mnistlm.models.quantized.layers import IntegerLayer, has_logit_output
from mnistlm.models.quantized.quant_params import QMAX, get_input_quant_params
from mnistlm.spec import INPUT

UNIT_GAIN = np.ones(1, int)
NO_BIAS = np.zeros(0, int)
LINEAR_KINDS = "matrix", "window-sum", "links"


def add_int8_model(graph: GraphBuilder, model: QuantizedModel) -> tuple[Tensor, Tensor]:
    """Return (the input, of pixel − 128, the output [1, class])."""
    net = model.net
    pixels = graph.add_tensor((1, *model.preparation.size, net.channels), "int8", CODE_QUANTIZATION)
    outputs = {INPUT: _add_image_codes(graph, model, pixels)}
    for layer in model.layers:
        node = layer.operation.node
        graph.scope = node.name
        inputs = [outputs[name] for name in node.inputs]
        if has_logit_output(net, node):
            return pixels, _add_logit_layer(graph, layer, inputs[0])
        codes = _add_activation(graph, layer, LAYERS[layer.operation.kind](graph, layer, *inputs))
        outputs[node.name] = Codes(codes, -layer.output_params.zero_point)
    params = layer.output_params
    output_quantization = Quantization(params.scale, params.zero_point - CODE_OFFSET)
    codes = add_redeclaration(graph, codes, output_quantization)
    return pixels, layout.add_class_vector(graph, codes)


def _add_image_codes(graph: GraphBuilder, model: QuantizedModel, pixels: Tensor) -> Codes:
    """Pad the image. Invert it if `input.range` descends, so that its gain is positive."""
    padded = graph.add_padding(pixels, layout.get_image_padding(model), -CODE_OFFSET)
    _, gain, offset = get_input_quant_params(model.net)
    if gain > 0:
        return Codes(padded, offset, gain)
    inverted = add_redeclaration(graph, padded, CODE_QUANTIZATION, invert=True)
    return Codes(inverted, offset + gain * QMAX, -gain)


def _add_logit_layer(graph: GraphBuilder, layer: IntegerLayer, x: Codes) -> Tensor:
    if layer.operation.kind not in LINEAR_KINDS:
        raise layout.UnsupportedLayerError(
            layer.operation.node,
            "int8 logits need an output layer that is a weighted sum of one input, such as "
            "dense, conv or global-average-pool",
        )
    x = x._replace(tensor=layout.add_flatten(graph, x.tensor))
    return add_logits(graph, layer, x, _build_dense_map(layer))


def _build_dense_map(layer: IntegerLayer) -> LinearMap:
    """Return a layer as a map from its flat NHWC input to its units [channel, row, column]."""
    operation = layer.operation
    shape = operation.node.shape
    gains = UNIT_GAIN
    if operation.kind == "window-sum":
        gains = operation.weights
        gains = np.tile(gains.ravel(), shape[0]) if gains.ndim == 2 else gains
        operation = replace(operation, weights=np.ones(shape[0], int))
    weights = layout.compute_dense_matrix(operation)[:, :, None, None]
    vectors = gains, operation.bias, layer.multipliers
    return LinearMap(weights, *(layout.expand_to_units(values, prod(shape)) for values in vectors))


def _add_linear_layer(graph: GraphBuilder, layer: IntegerLayer, x: Codes) -> Tensor:
    operation = layer.operation
    node = operation.node
    channels = node.shape[0]
    depends_on_position = (
        operation.kind == "links" or operation.weights.ndim == 2 or len(operation.bias) > channels
    )
    if depends_on_position or layout.is_fully_connected(operation):
        order = layout.get_nhwc_order(node.shape)
        linear_map = LinearMap(*(values[order] for values in _build_dense_map(layer)))
        x = x._replace(tensor=layout.add_flatten(graph, x.tensor))
        units = add_linear_map(graph, layer, x, linear_map, POINTWISE)
        return graph.add_reshape(units, *layout.get_nhwc_shape(node.shape))
    if operation.kind == "window-sum":
        ones = np.ones((channels, 1, *node.kernel), int)
        linear_map = LinearMap(ones, operation.weights, operation.bias, layer.multipliers)
    else:
        linear_map = LinearMap(operation.weights, UNIT_GAIN, operation.bias, layer.multipliers)
    return add_linear_map(graph, layer, x, linear_map, Window.from_node(node))


def _add_rescaling(graph: GraphBuilder, layer: IntegerLayer, x: Codes, gain: int = 1) -> Tensor:
    """Return the codes of `layer` for the accumulators gain × x."""
    if gain == x.gain == 1 and not layer.needs_rescaling and x.zero_code == layer.zero_point:
        return x.tensor
    ones = np.ones((x.tensor.shape[3], 1, 1, 1), int)
    linear_map = LinearMap(ones, np.array([gain]), NO_BIAS, layer.multipliers)
    return add_linear_map(graph, layer, x, linear_map, POINTWISE)


def _add_max_pool(graph: GraphBuilder, layer: IntegerLayer, x: Codes) -> Tensor:
    maxima = graph.add_max_pool(x.tensor, Window.from_node(layer.operation.node))
    return _add_rescaling(graph, layer, x._replace(tensor=maxima))


def _add_concat(graph: GraphBuilder, layer: IntegerLayer, *inputs: Codes) -> Tensor:
    parts = [
        add_redeclaration(graph, _add_rescaling(graph, layer, x, gain), CODE_QUANTIZATION)
        for x, gain in zip(inputs, layer.operation.weights.tolist(), strict=True)
    ]
    return graph.add_concatenation(parts)


def _add_sum(graph: GraphBuilder, layer: IntegerLayer, *inputs: Codes) -> Tensor:
    """Use ADD for two inputs. It takes each input's gain from its declared scale."""
    gains = layer.operation.weights * [x.gain for x in inputs]
    if len(inputs) != 2 or not gains.all() or any(x.zero_code is None for x in inputs):
        return _add_stacked_sum(graph, layer, *inputs)
    # One input keeps its scale; it needs no copy if its zero point is already declared.
    kept_index = int(inputs[1].has_declared_zero)
    scales = get_quantization(inputs[kept_index].tensor).scale * (gains / gains[kept_index])
    first, second = (
        _declare_zero(graph, layer, x, scale) for x, scale in zip(inputs, scales, strict=True)
    )
    quantization = _get_output_quantization(layer, scales[0] / gains[0])
    return graph.add_binary("ADD", first, second, quantization)


def _add_stacked_sum(graph: GraphBuilder, layer: IntegerLayer, *inputs: Codes) -> Tensor:
    """Sum with a depthwise convolution over copies, whose int8 weights add up to the gains."""
    _, height, width, channels = shape = inputs[0].tensor.shape
    copies: list[Tensor] = []
    weights: list[int] = []
    bias = 0
    for x, gain in zip(inputs, layer.operation.weights.tolist(), strict=True):
        column = add_redeclaration(graph, x.tensor, CODE_QUANTIZATION)
        column = graph.add_reshape(column, 1, height * width, 1, channels)
        copy_count = gain * x.gain // MAX_WEIGHT + 1
        copies += [column] * copy_count
        weights += [(gain * x.gain + index) // copy_count for index in range(copy_count)]
        bias += gain * x.offset
    stack = Codes(graph.add_concatenation(copies, axis=2), 0)
    kernels = np.tile(weights, (channels, 1, 1, 1))
    linear_map = LinearMap(kernels, UNIT_GAIN, np.array([bias]), layer.multipliers)
    sums = add_linear_map(graph, layer, stack, linear_map, Window(kernel=(1, len(weights))))
    return graph.add_reshape(sums, *shape)


def _add_product(graph: GraphBuilder, layer: IntegerLayer, *inputs: Codes) -> Tensor:
    scales = [get_quantization(x.tensor).scale for x in inputs]
    first, second = (
        _declare_zero(graph, layer, x, scale) for x, scale in zip(inputs, scales, strict=True)
    )
    quantization = _get_output_quantization(layer, prod(scales) / prod(x.gain for x in inputs))
    return graph.add_binary("MUL", first, second, quantization)


def _declare_zero(graph: GraphBuilder, layer: IntegerLayer, x: Codes, scale: float) -> Tensor:
    """Declare `x` with its true zero point, for an operator that has no bias."""
    if x.zero_code is None:
        raise layout.UnsupportedLayerError(
            layer.operation.node,
            "it multiplies the image, and input.range maps no pixel value to exactly 0",
        )
    return add_redeclaration(graph, x.tensor, Quantization(scale, x.zero_code - CODE_OFFSET))


def _get_output_quantization(layer: IntegerLayer, accumulator_scale: float) -> Quantization:
    """Return the declaration with which ADD or MUL applies the multiplier of `layer`."""
    scale = accumulator_scale * 2**layer.shift / layer.multipliers[0]
    return Quantization(float(np.float32(scale)), layer.zero_point - CODE_OFFSET)


def _add_activation(graph: GraphBuilder, layer: IntegerLayer, x: Tensor) -> Tensor:
    """Gather from the layer's table. TANH and LOGISTIC have fixed scales, and other values."""
    codes = np.arange(QMAX + 1)
    table = codes.clip(*layer.clip_range) if layer.lookup_table is None else layer.lookup_table
    if np.array_equal(table, codes):
        return x
    cast_options = schema.CastOptionsT(schema.TensorType.INT8, schema.TensorType.INT32)
    indices = graph.add_operator("CAST", [x], options=cast_options, dtype="int32")
    indices = graph.add_binary("ADD", indices, graph.add_constant([CODE_OFFSET], "int32"))
    values = graph.add_constant(table - CODE_OFFSET, "int8", CODE_QUANTIZATION)
    return graph.add_operator("GATHER", [values, indices], x.shape, schema.GatherOptionsT())


# By operation kind. Each function returns the codes of the layer's pre-activations.
LAYERS: dict[str, Callable[..., Tensor]] = {
    "concat": _add_concat,
    "links": _add_linear_layer,
    "matrix": _add_linear_layer,
    "product": _add_product,
    "sum": _add_sum,
    "window-max": _add_max_pool,
    "window-sum": _add_linear_layer,
}
