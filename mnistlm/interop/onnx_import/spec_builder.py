"""Writes fused operations as a spec and its tensors."""

import re
from collections import Counter
from typing import Any

import numpy as np

from mnistlm.engine import Tensors
from mnistlm.errors import InputError
from mnistlm.interop.import_options import NORMALIZATION_LAYER
from mnistlm.interop.onnx_import.fusion import MERGE_KINDS
from mnistlm.interop.onnx_import.operations import Operation, format_node, sort_operations
from mnistlm.spec import Net, load_net
from mnistlm.spec.network import INPUT_NAME
from mnistlm.spec.values import MAX_LAYERS, check_limit

DEFAULT_KEYS = {"padding": 0, "padding_value": 0, "groups": 1, "dilation": 1}
MODULE_WEIGHT_NAME = re.compile(r"([A-Za-z][\w.]{0,47})\.weight", re.ASCII)


def build_network(output: Operation, loss: str) -> tuple[Net, Tensors]:
    """Return the network and its float32 tensors. The "input" operation is pixels in 0..1."""
    image, *operations = sort_operations(output)
    channels, *size = image.shape
    input_table = {"size": size, "channels": channels}
    names = {image: INPUT_NAME}
    scaling = operations[0]
    if scaling.is_scalar_affine and scaling.activation == "linear":
        input_table["range"] = [_round(scaling.bias), _round(scaling.bias + scaling.weight)]
        names[operations.pop(0)] = INPUT_NAME
    check_limit(len(operations), MAX_LAYERS, "layers")

    layers = []
    tensors = {}
    type_counts: Counter[str] = Counter()
    previous_name = INPUT_NAME
    for operation in operations:
        try:
            layer, parameters = _describe_layer(operation)
        except InputError as error:
            raise InputError(f"{format_node(operation.node)}: {error}") from None
        name = NORMALIZATION_LAYER if operation.kind == "affine" and operation is scaling else None
        name = name or _get_module_name(operation)
        while not name or name in names.values():
            type_counts[layer["type"]] += 1
            name = f"{layer['type']}{type_counts[layer['type']]}"
        names[operation] = name
        input_names = [names[source] for source in operation.inputs]
        if operation.kind in MERGE_KINDS:
            layer["inputs"] = input_names
        elif input_names != [previous_name]:
            layer["input"] = input_names[0]
        layers.append({"name": name, **layer})
        with np.errstate(over="ignore"):  # the caller rejects values that are not finite
            for suffix, values in parameters.items():
                tensors[f"{name}.{suffix}"] = np.array(values, np.float32, order="C")
        previous_name = name
    return load_net({"input": input_table, "loss": loss, "layers": layers}), tensors


def _round(value: np.ndarray) -> float:
    """Round to float32's precision, so that 255 × float32(1 / 255) is written as 1."""
    return float(f"{value.item():.7g}")


def _get_module_name(operation: Operation) -> str | None:
    """Return the name of the PyTorch module, if the node's weights still have it."""
    if operation.kind not in ("conv", "dense") or operation.keys.get("frozen"):
        return None
    input_names = operation.node.input[1:2] if operation.node else []
    match = MODULE_WEIGHT_NAME.fullmatch("".join(input_names))
    return match[1].replace(".", "_") if match else None  # `--set` splits its keys at dots


def _describe_layer(operation: Operation) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a layer's spec keys, and its tensors by suffix."""
    if operation.kind == "softmax" or operation.activation == "erf":
        context = "at the output" if operation.kind == "softmax" else "as part of a GELU"
        raise InputError(f"this operator is supported only {context}")
    keys = {name: _shorten_value(value) for name, value in operation.keys.items()}
    keys = {name: value for name, value in keys.items() if value != DEFAULT_KEYS.get(name)}
    channels = operation.shape[0]
    if operation.kind in ("max-pool", "average-pool"):
        is_global = operation.keys["kernel"] == operation.inputs[0].shape[1:]
        if operation.kind == "average-pool" and is_global and "padding" not in keys:
            return {"type": "global-average-pool"}, {}
        return {"type": operation.kind, **keys}, {}

    keys["activation"] = operation.activation
    if operation.kind in MERGE_KINDS:
        return {"type": operation.kind, **keys}, {}
    if operation.kind == "pad":  # padding that no window absorbed is an identity convolution
        keys |= {"maps": channels, "groups": channels, "kernel": 1, "bias": False, "frozen": True}
        return {"type": "conv", **keys}, {"weight": np.ones((channels, 1, 1, 1))}

    channel_biases = np.broadcast_to(operation.bias[:, 0, 0], channels)
    if operation.kind == "affine":
        if not operation.is_channel_affine:
            raise InputError("its constant must be one number or one for each channel")
        is_constant = operation.is_scalar_affine or operation.inputs[0].kind == "input"
        layer = {"type": "subsample", "kernel": 1, "frozen": is_constant, **keys}
        gains = np.broadcast_to(operation.weight.ravel(), channels)
        return layer, {"weight": gains, "bias": channel_biases}

    size_key = "maps" if operation.kind == "conv" else "units"
    layer = {"type": operation.kind, size_key: channels, **keys}
    parameters = {"weight": operation.weight}
    if not operation.bias.any():
        layer["bias"] = False
    elif operation.bias.shape[1:] == (1, 1):
        parameters["bias"] = channel_biases
    else:
        layer["bias"] = "untied"
        parameters["bias"] = np.broadcast_to(operation.bias, operation.shape)
    return layer, parameters


def _shorten_value(value: Any) -> Any:
    """Write a window's pair or its four paddings with as few numbers as the spec allows."""
    if not isinstance(value, tuple):
        return value
    if len(set(value)) == 1:
        return value[0]
    return list(value[:2] if value[:2] == value[2:] else value)
