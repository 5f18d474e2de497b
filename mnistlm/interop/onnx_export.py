"""Serializes a model as ONNX, and verifies the result with ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from mnistlm.imaging.text_line import LINE_END_MARGIN, LINE_FILL_FRACTION
from mnistlm.interop import onnx_quantized, verification
from mnistlm.interop.input_description import describe_image_input
from mnistlm.interop.onnx_graph import INPUT_NAME, GraphBuilder, add_model
from mnistlm.models import AnyModel
from mnistlm.models.quantized import QuantizedModel
from mnistlm.spec import Net

# For float models. Both date from 2019, so that old runtimes load the file.
OPSET_VERSION = 11
IR_VERSION = 6
OUTPUT_NAME = "scores"
VERIFICATION_IMAGE_COUNT = 64
VERIFICATION_LINE_COUNT = 8
RUN_BATCH_SIZE = 256  # images; bounds the memory of the activations
# A runtime requantizes in float32, so a quantized graph can differ from `predict` by a code.
IMAGES_PER_DIFFERING_LABEL = 50
RUNTIME_NAME = "ONNX Runtime"


def has_quantized_member(model: AnyModel) -> bool:
    return any(isinstance(member, QuantizedModel) for member in model.members)


def serialize_onnx(model: AnyModel) -> bytes:
    """Return an ONNX model with float32 input and output. An ensemble's is its members' mean."""
    graph = GraphBuilder()
    member_scores = [
        onnx_quantized.add_quantized_model(graph, member)
        if isinstance(member, QuantizedModel)
        else add_model(graph, member)
        for member in model.members
    ]
    opset_version, ir_version = OPSET_VERSION, IR_VERSION
    if has_quantized_member(model):
        onnx_quantized.upgrade_operators(graph)
        opset_version, ir_version = onnx_quantized.OPSET_VERSION, onnx_quantized.IR_VERSION
    op_type = "Mean" if len(member_scores) > 1 else "Identity"
    graph.nodes.append(helper.make_node(op_type, member_scores, [OUTPUT_NAME]))
    channels = model.preparation.channels
    height, width = model.preparation.size
    input_shape: list[int | str] = ["N", channels, height, width]
    output_shape: list[int | str] = ["N", len(model.classes)]
    if model.members[0].net.is_ctc:
        input_shape = ["N", channels, height, "W"]
        output_shape = ["N", "T", len(model.classes) + 1]
    inputs = [helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, input_shape)]
    outputs = [helper.make_tensor_value_info(OUTPUT_NAME, TensorProto.FLOAT, output_shape)]
    onnx_model = helper.make_model(
        helper.make_graph(graph.nodes, "mnistlm", inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", opset_version)],
        ir_version=ir_version,
        producer_name="mnistlm",
    )
    metadata = {"classes": json.dumps(model.classes), **describe_input(model)}
    helper.set_model_props(onnx_model, metadata)
    return onnx_model.SerializeToString()


def serialize_verified_onnx(
    model: AnyModel, images: np.ndarray | None = None
) -> tuple[bytes, verification.Agreement]:
    """Return the ONNX model, and how it compares with `model` on `images`, or on random images.

    Raises RunError if a float graph's scores differ, or too many of a quantized graph's labels.
    """
    content = serialize_onnx(model)
    onnx.checker.check_model(content)
    if images is None:
        images = _generate_verification_images(model)
    expected = _compute_engine_scores(model, images)
    agreement = verification.compare_scores(run_onnx(content, images), expected)
    if has_quantized_member(model):
        verification.require_same_labels(agreement, IMAGES_PER_DIFFERING_LABEL, RUNTIME_NAME)
    else:
        verification.require_close_scores(agreement, expected, RUNTIME_NAME)
    return content, agreement


def run_onnx(content: bytes, images: np.ndarray) -> np.ndarray:
    """Return an exported model's scores for uint8 [N, height, width] or [N, height, width, 3]."""
    pixels = np.moveaxis(images.reshape(*images.shape[:3], -1), 3, 1)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    batches = np.split(pixels, range(RUN_BATCH_SIZE, len(pixels), RUN_BATCH_SIZE))
    feeds = ({INPUT_NAME: batch.astype(np.float32)} for batch in batches)
    return np.concatenate([session.run(None, feed)[0] for feed in feeds])


def describe_input(model: AnyModel) -> dict[str, str]:
    """Return metadata that states how to compute the graph's input from an image."""
    net = model.members[0].net
    if net.is_ctc:
        return _describe_line_input(net)
    config = model.preparation
    return describe_image_input(config, "float32", ["N", config.channels, *config.size])


def _describe_line_input(net: Net) -> dict[str, str]:
    height = net.input_size[0]
    frame_stride = net.receptive_fields[net.nodes[-1].name].stride
    margin = round(LINE_END_MARGIN * height)
    return {
        "input_shape": f"float32 [N, 1, {height}, W], of any width W: grey",
        "input_range": "0..255: the background is 0, and the darkest ink 255",
        "input_polarity": "light on dark, so invert a dark-on-light image; do not threshold it",
        "input_resizing": (
            f"scale one line, keeping its aspect ratio, so that its text fills the middle "
            f"{LINE_FILL_FRACTION:.0%} of {height} rows, with {margin} blank columns at each end"
        ),
        "output": (
            f"probabilities [N, T, classes + 1], one frame for every {frame_stride} columns. Take "
            "each frame's argmax, merge repeats, and drop the last class, which is the blank"
        ),
    }


def _generate_verification_images(model: AnyModel) -> np.ndarray:
    """Return sparse random images. Those for a CTC model are wider than its training lines."""
    first = model.members[0]
    shape = (VERIFICATION_IMAGE_COUNT, *model.preparation.shape)
    if first.net.is_ctc:
        height, width = model.preparation.size
        padded_width = first.sliding_window_session.get_padded_width(2 * width)
        shape = (VERIFICATION_LINE_COUNT, height, padded_width)
    return verification.generate_random_images(shape)


def _compute_engine_scores(model: AnyModel, images: np.ndarray) -> np.ndarray:
    first = model.members[0]
    if first.net.is_ctc:
        return np.array(first.sliding_window_session.predict_frames(list(images), 1))
    return model.predict_scores(images, 1)
