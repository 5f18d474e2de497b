"""Converts ONNX's matrix products, concatenation and softmax."""

from collections.abc import Callable
from math import prod

import numpy as np

from mnistlm.errors import InputError
from mnistlm.interop.onnx_import.elementwise_operators import apply_affine
from mnistlm.interop.onnx_import.operations import Operation
from mnistlm.interop.onnx_import.tensor_view import (
    NodeCall,
    TensorView,
    make_indices,
    make_layout_error,
)
from mnistlm.interop.onnx_import.window_operators import create_pointwise_conv
from mnistlm.spec.values import MAX_PARAMETERS, check_limit

SINGLE_AXIS_SOFTMAX_OPSET = 13  # before it, Softmax flattens all axes from `axis` on


def _multiply_matrix(view: TensorView, matrix: np.ndarray) -> TensorView:
    """Return `view @ matrix`: a dense layer, or a 1×1 convolution if the last axis is channels."""
    if matrix.ndim != 2 or len(matrix) != view.shape[-1]:
        raise InputError(
            f"expected a matrix of {view.shape[-1]} rows, got shape {list(matrix.shape)}"
        )
    source = view.source
    unit_count = matrix.shape[1]
    rows = view.indices.reshape(-1, len(matrix))
    if len(rows) == 1:
        check_limit(source.size * unit_count, MAX_PARAMETERS, "parameters in a net")
        weight = np.zeros((source.size, unit_count))
        np.add.at(weight, rows[0], matrix.astype(float))
        operation = Operation("dense", [source], (unit_count, 1, 1), weight=weight.T)
        return TensorView(operation, make_indices(operation.shape).reshape(*view.shape[:-1], -1))
    pixel_count = prod(source.shape[1:])
    pixels = rows[:, :1] % pixel_count
    if not np.array_equal(rows, pixels + pixel_count * np.arange(source.shape[0])):
        raise make_layout_error(view, "expected a flattened tensor, or channels on the last axis")
    operation = create_pointwise_conv(source, matrix.T.astype(float)[:, :, None, None])
    indices = pixels + pixel_count * np.arange(unit_count, dtype=np.int32)
    return TensorView(operation, indices.reshape(*view.shape[:-1], -1))


def _convert_gemm(call: NodeCall) -> TensorView:
    call.require_attribute("transA", 0)
    matrix = call.get_constant(1)
    if call.get_attribute("transB", 0):
        matrix = matrix.T
    product = _multiply_matrix(call.get_view(), matrix)
    bias = call.get_attribute("beta", 1.0) * call.get_constant(2, 0.0)
    return apply_affine(product, call.get_attribute("alpha", 1.0), bias)


def _convert_concat(call: NodeCall) -> TensorView:
    """Concatenate the sources' channels. The layout is validated by whatever reads the result."""
    views = [call.get_view(index) for index in range(len(call.operands))]
    sources = list(dict.fromkeys(view.source for view in views))
    if all(view.indices.size == view.source.size for view in views):
        sources = [view.source for view in views]  # so that a repeated input keeps its position
    height, width = sources[0].shape[1:]
    for view in views:
        if view.source.shape[1:] != (height, width):
            raise make_layout_error(view, f"expected inputs with maps of {height}×{width}")
    operation = sources[0]
    if len(sources) > 1:
        channels = sum(source.shape[0] for source in sources)
        operation = Operation("concat", sources, (channels, height, width))
    offsets = np.cumsum([0] + [source.size for source in sources]).tolist()
    if len(sources) < len(views):
        offsets = [offsets[sources.index(view.source)] for view in views]
    parts = [view.indices + offset for view, offset in zip(views, offsets, strict=False)]
    return TensorView(operation, np.concatenate(parts, call.get_attribute("axis")))


def _convert_softmax(call: NodeCall) -> TensorView:
    view = call.get_view()
    is_single_axis = call.opset_version >= SINGLE_AXIS_SOFTMAX_OPSET
    axis = call.get_attribute("axis", -1 if is_single_axis else 1)
    class_count = view.shape[axis] if is_single_axis else prod(view.shape[axis:])
    if class_count != view.indices.size:
        raise make_layout_error(view, f"attribute axis={axis} must span all outputs")
    return view.with_source(Operation("softmax", [view.source], view.source.shape))


def _convert_log(call: NodeCall) -> TensorView:
    if call.get_view().source.kind != "softmax":
        raise InputError("this operator is supported only after the final Softmax")
    return call.get_view()


MATRIX_CONVERTERS: dict[str, Callable[[NodeCall], TensorView]] = {
    "Concat": _convert_concat,
    "Gemm": _convert_gemm,
    "Log": _convert_log,
    "LogSoftmax": _convert_softmax,
    "MatMul": lambda call: _multiply_matrix(call.get_view(), call.get_constant(1)),
    "Softmax": _convert_softmax,
}
