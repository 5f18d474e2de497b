"""Serializes a model as a TFLite file, and runs the file with LiteRT's reference kernels."""

import json
from typing import NamedTuple

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from scipy.special import expit, softmax

from mnistlm.errors import InputError
from mnistlm.interop import verification
from mnistlm.interop.input_description import describe_image_input
from mnistlm.interop.tflite_export.builder import GraphBuilder, Tensor
from mnistlm.interop.tflite_export.float_graph import add_float_model
from mnistlm.interop.tflite_export.int8_graph import add_int8_model
from mnistlm.interop.tflite_export.int8_linear import CODE_OFFSET
from mnistlm.models import Model
from mnistlm.models.quantized import QuantizedModel
from mnistlm.utils.progress import track_progress

IMAGES_PER_DIFFERING_LABEL = 1000
RUNTIME_NAME = "LiteRT"
# By `Loss.score_type`: from outputs [sample, class] to the scores of `predict`.
SCORE_FUNCTIONS = {
    "logistic": expit,
    "outputs": np.asarray,
    "softmax": lambda outputs: softmax(outputs, axis=1),
}
INT8_ADVICE = (
    "If mnistlm 0.3 or earlier quantized this model, quantize the float model again. A 'multiply' "
    "layer also rounds differently in TFLite. C export is always exact."
)


class TfliteFile(NamedTuple):
    """An exported model."""

    content: bytes
    dtype: str  # of its input and output: "float32" or "int8"
    operators: list[str]  # the builtin operators that it uses, sorted
    description: dict[str, str]  # of its input and output


def serialize_tflite(model: Model) -> TfliteFile:
    """Export a classifier. Raise InputError if TFLite Micro's operators cannot express it."""
    if model.net.spec.input.deslant:
        raise InputError(
            "cannot export the input to TFLite: TFLite Micro has no operator that can shear an "
            "image, as input.deslant = true needs. Train without it, or export C or ONNX."
        )
    graph = GraphBuilder()
    if isinstance(model, QuantizedModel):
        pixels, logits = add_int8_model(graph, model)
    else:
        pixels, logits = add_float_model(graph, model)
    description = describe_image_input(model.preparation, pixels.dtype, list(pixels.shape))
    if pixels.quantization:
        description["input_range"] = f"pixel - 128, for pixels of {description['input_range']}"
    description["output"] = _describe_output(logits)
    metadata = json.dumps({"classes": model.classes, **description}).encode()
    content = graph.serialize(pixels, logits, metadata)
    return TfliteFile(content, pixels.dtype, graph.operator_names, description)


def run_tflite(content: bytes, images: np.ndarray) -> np.ndarray:
    """Return a file's dequantized outputs [sample, class] for preprocessed uint8 images."""
    interpreter = Interpreter(
        model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    interpreter.allocate_tensors()
    (pixels,) = interpreter.get_input_details()
    (logits,) = interpreter.get_output_details()
    is_int8 = pixels["dtype"] == np.int8
    pixel_offset = CODE_OFFSET if is_int8 else 0
    outputs = np.empty((len(images), logits["shape"][1]))
    for index in track_progress(range(len(images)), "Verifying with LiteRT, images", len(images)):
        values = images[index].reshape(pixels["shape"]).astype(int) - pixel_offset
        interpreter.set_tensor(pixels["index"], values.astype(pixels["dtype"]))
        interpreter.invoke()
        outputs[index] = interpreter.get_tensor(logits["index"])[0]
    scale, zero_point = logits["quantization"]
    return scale * (outputs - zero_point) if is_int8 else outputs


def verify_tflite(model: Model, file: TfliteFile, images: np.ndarray) -> verification.Agreement:
    """Compare the file with `predict` on `images`. Raise RunError if they differ too much."""
    expected = model.predict_scores(images, 1)
    outputs = run_tflite(file.content, images)
    scores = SCORE_FUNCTIONS[model.net.loss.score_type](outputs)
    if model.net.nodes[-1].codes is not None:
        # An rbf layer's outputs lack a term that all classes share.
        scores = scores + (expected.max(axis=1) - scores.max(axis=1))[:, None]
    agreement = verification.compare_scores(scores, expected)
    # The labels are the outputs' own: a logistic function can round unequal logits to a tie.
    differing_count = int((outputs.argmax(axis=1) != expected.argmax(axis=1)).sum())
    agreement = agreement._replace(differing_labels=differing_count)
    is_int8 = isinstance(model, QuantizedModel)
    if not is_int8:
        verification.require_close_scores(agreement, expected, RUNTIME_NAME)
    advice = INT8_ADVICE if is_int8 else ""
    verification.require_same_labels(agreement, IMAGES_PER_DIFFERING_LABEL, RUNTIME_NAME, advice)
    return agreement


def _describe_output(logits: Tensor) -> str:
    description = f"{logits.dtype} {list(logits.shape)}: logits, whose argmax is the class"
    if logits.quantization:
        scale, zero_point = logits.quantization
        description += f"; scale {scale:.6g}, zero point {zero_point}"
    return description
