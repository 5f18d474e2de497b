"""Converts a quantized model's layers to the engine's form, whose values are code − zero_point."""

from dataclasses import replace

import numpy as np

from mnistlm.engine import DeslantSpec, IntegerLayerSpec, IntegerNetworkSpec
from mnistlm.models.quantized.layers import COORDINATE_BITS, SLANT_BITS, IntegerLayer
from mnistlm.models.quantized.quant_params import QMAX, get_input_quant_params
from mnistlm.spec import INPUT, Net
from mnistlm.spec.values import MAX_SLANT, SLANT_DAMPING

DESLANT = DeslantSpec(
    coordinate_bits=COORDINATE_BITS,
    slant_bits=SLANT_BITS,
    damping=round(SLANT_DAMPING * 4**COORDINATE_BITS),
    max_slant=round(MAX_SLANT * 2**SLANT_BITS),
)


def get_omitted_input_offset(net: Net) -> int:
    """Return the part of the input's offset that the engine's int16 input cannot hold."""
    params = get_input_quant_params(net)
    fits_int16 = abs(params.offset) + QMAX * abs(params.gain) <= np.iinfo(np.int16).max
    return 0 if fits_int16 else params.offset


def lower_integer_network(net: Net, layers: list[IntegerLayer]) -> IntegerNetworkSpec:
    """An omitted input offset moves into the layers that read the input."""
    params = get_input_quant_params(net)
    omitted_offset = get_omitted_input_offset(net)
    return IntegerNetworkSpec(
        net=net,
        layers=[_lower_layer(layer, omitted_offset) for layer in layers],
        input_gain=params.gain,
        input_offset=params.offset - omitted_offset,
        deslant=DESLANT if net.spec.input.deslant else None,
        output_scale=layers[-1].output_params.scale,
    )


def _lower_layer(layer: IntegerLayer, omitted_offset: int) -> IntegerLayerSpec:
    operation = layer.operation
    node = operation.node
    multipliers = layer.multipliers[:, None, None]
    if operation.kind == "window-sum" and operation.weights.ndim == 2:
        multipliers = multipliers * operation.weights
        operation = replace(operation, weights=np.ones(node.shape[0], int))

    addends = tuple(omitted_offset if name == INPUT else 0 for name in node.inputs)
    if any(addends) and operation.kind != "product":
        constants = map(np.full, [(*shape, 1) for shape in node.input_shapes], addends)
        bias = operation.forward(*constants)[..., 0]
    elif len(operation.bias) > node.shape[0]:
        bias = operation.bias.reshape(node.shape)
    else:
        bias = (operation.bias if operation.bias.size else np.zeros(1, int))[:, None, None]

    min_code, max_code = layer.clip_range
    lookup_table = None
    if layer.lookup_table is not None:
        lookup_table = layer.lookup_table[min_code : max_code + 1] - layer.output_params.zero_point
    return IntegerLayerSpec(
        node=node,
        kind=operation.kind,
        weights=operation.weights,
        links=operation.links,
        bias=bias,
        multipliers=multipliers,
        shift=layer.shift,
        max_product=layer.accumulator_bound * int(layer.multipliers.max()),
        clip_range=(min_code - layer.zero_point, max_code - layer.zero_point),
        lookup_table=lookup_table,
        input_addends=addends,
    )
