"""Converts an ONNX graph, decides its input scaling and its loss, and verifies the model."""

from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import onnx

from mnistlm.errors import InputError
from mnistlm.imaging import PreprocessConfig
from mnistlm.imaging.pixel_range import UINT8_RANGE, UNIT_RANGE
from mnistlm.interop import import_diagnostics as notes
from mnistlm.interop.import_options import ImportOptions, ImportResult
from mnistlm.interop.onnx_import import fusion
from mnistlm.interop.onnx_import.graph_input import GraphInput, read_graph_input
from mnistlm.interop.onnx_import.interpreter import convert_graph, validate_graph
from mnistlm.interop.onnx_import.operations import Operation, create_affine, find_consumers
from mnistlm.interop.onnx_import.spec_builder import build_network
from mnistlm.interop.onnx_import.verification import ReferenceGraph, verify_model
from mnistlm.training.replay import DIGITS
from mnistlm.utils.diagnostics import Diagnostic

OWN_PRODUCER_NAME = "mnistlm"
MAX_UINT8_SCALE = 1 / 16  # a graph that first scales its input by less than this expects 0..255


class Head(NamedTuple):
    """The operation and the ONNX tensor that hold the logits, and the loss that scores them."""

    logits: Operation
    logits_name: str
    loss: str


def import_onnx(onnx_model: onnx.ModelProto, options: ImportOptions) -> ImportResult:
    """Return a model that computes the same logits as `onnx_model`, which gains an output."""
    validate_graph(onnx_model)
    is_own_export = onnx_model.producer_name == OWN_PRODUCER_NAME
    graph_input = read_graph_input(onnx_model.graph)
    image, output, layout = convert_graph(onnx_model, graph_input)
    head = _find_head(output, onnx_model.graph.output[0].name, is_own_export)
    output = fusion.fold_into_producers(head.logits)
    diagnostics: list[Diagnostic] = []
    if len(graph_input.sample_shape) < len(layout.shape):
        diagnostics.append(notes.InputReshaped(layout.shape, layout.is_channels_last))
    if output.size == 1:
        output = _add_zero_logit(output)
        head = head._replace(loss="cross-entropy")
        diagnostics.append(notes.BinaryOutputExpanded())

    first_operations = find_consumers(output)[image]
    scaling = options.get_input_scaling(image.shape[0])
    if scaling is None:
        expects_uint8 = is_own_export or _expects_uint8(graph_input, first_operations)
        low, high = UINT8_RANGE if expects_uint8 else UNIT_RANGE
        scaling = np.array([high - low]), np.array([low])
        diagnostics.append(notes.GraphInputRangeAssumed((low, high)))
    scale, shift = (values.reshape(-1, 1, 1) for values in scaling)
    if is_own_export and [operation.kind for operation in first_operations] == ["pad"]:
        image = first_operations[0]  # the engine pads a smaller image to `input.size` itself
    _replace_with_scaled_pixels(image, scale, shift)
    output = fusion.fold_into_producers(output)
    fusion.fold_into_consumers(output)
    net, tensors = build_network(output, head.loss)

    image_size = layout.shape[1:]
    if is_own_export:
        options = _apply_export_metadata(options, onnx_model)
    result = options.create_model(net, tensors, image_size, diagnostics)
    config = PreprocessConfig(image_size, image_size, image_size, channels=net.spec.input.channels)
    reference = ReferenceGraph(onnx_model, graph_input, layout, scale, shift, head.logits_name)
    difference = verify_model(replace(result.model, preparation=config), reference)
    result.diagnostics.append(notes.GraphVerified(len(net.nodes), difference))
    return result


def _find_head(output: Operation, output_name: str, is_own_export: bool) -> Head:
    """Separate a final softmax or sigmoid, which belongs to the loss, from the logits."""
    if output.node and output.kind == "softmax":
        return Head(output.inputs[0], output.node.input[0], "cross-entropy")
    if output.node and output.node.op_type == "Sigmoid" and output.activation == "logistic":
        return Head(output.inputs[0], output.node.input[0], "binary-cross-entropy")
    is_regression = is_own_export or output.activation in ("tanh", "scaled-tanh")
    return Head(output, output_name, "squared-error" if is_regression else "cross-entropy")


def _add_zero_logit(output: Operation) -> Operation:
    """Turn one logit z into two, (0, z), whose softmax is (1 − sigmoid(z), sigmoid(z))."""
    if output.kind != "dense" or output.activation != "linear":
        output = Operation("dense", [output], output.shape, weight=np.ones((1, 1)))
    weight = np.concatenate([np.zeros_like(output.weight), output.weight])
    bias = np.concatenate([np.zeros_like(output.bias), output.bias])
    return replace(output, shape=(2, 1, 1), weight=weight, bias=bias)


def _expects_uint8(graph_input: GraphInput, first_operations: list[Operation]) -> bool:
    return graph_input.dtype == np.uint8 or (
        bool(first_operations)
        and all(
            operation.kind == "affine" and np.abs(operation.weight).max() < MAX_UINT8_SCALE
            for operation in first_operations
        )
    )


def _replace_with_scaled_pixels(image: Operation, scale: np.ndarray, shift: np.ndarray) -> None:
    """Turn `image` into `scale * pixels + shift`, for a new input of pixels in 0..1."""
    pixels = Operation("input", [], image.shape, order=-1)
    vars(image).update(vars(create_affine(pixels, scale, shift)), order=image.order)


def _apply_export_metadata(options: ImportOptions, onnx_model: onnx.ModelProto) -> ImportOptions:
    """Use the class names that `mnistlm export` wrote, and preprocess the data as `train` does."""
    options = replace(options, is_trained_by_mnistlm=True)
    metadata = {entry.key: entry.value for entry in onnx_model.metadata_props}
    if options.classes is not None or "classes" not in metadata:
        return options
    try:
        classes = msgspec.json.decode(metadata["classes"], type=tuple[str, ...])
    except msgspec.DecodeError as error:
        raise InputError(f"its metadata 'classes' must be a JSON list of names: {error}") from None
    return options if classes == DIGITS else replace(options, classes=classes)
