"""Converts ONNX's arithmetic and activation operators."""

from collections.abc import Callable
from functools import partial, reduce
from math import inf
from typing import Any

import numpy as np
from onnx import TensorProto

from mnistlm.errors import InputError
from mnistlm.interop.onnx_import.activation_matching import simplify_elementwise
from mnistlm.interop.onnx_import.operations import Operation, create_activation, create_affine
from mnistlm.interop.onnx_import.tensor_view import NodeCall, TensorView, make_layout_error
from mnistlm.spec.values import MAX_UNITS, RELU6_MAX, check_limit

FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16)
MIN_INFINITE_BOUND = 1e30  # exporters write an absent bound of Clip as the largest float32
MAX_EXPONENT = 4
GELU_CUBIC_COEFFICIENT = 0.044715  # in the tanh approximation


def apply_affine(view: TensorView, scale: Any = 1.0, shift: Any = 0.0) -> TensorView:
    """Return `scale * view + shift`, for constants that broadcast with the ONNX tensor."""
    indices = _broadcast_indices(view, np.shape(scale), np.shape(shift))

    def to_source_layout(constant: Any, neutral_value: float) -> Any:
        if not np.isfinite(constant).all():
            raise InputError("its constants must be finite, got NaN or infinity")
        if np.size(constant) == 1:
            return np.asarray(constant).item()
        values = np.full(view.source.size, neutral_value)
        values[indices] = constant
        if not (values[indices] == constant).all():
            raise make_layout_error(view, "expected one constant for each element")
        return values.reshape(view.source.shape)

    operation = create_affine(
        view.source, to_source_layout(scale, 1.0), to_source_layout(shift, 0.0)
    )
    return TensorView(simplify_elementwise(operation), indices)


def _broadcast_indices(view: TensorView, *shapes: tuple[int, ...]) -> np.ndarray:
    indices = np.broadcast_to(view.indices, np.broadcast_shapes(view.shape, *shapes))
    check_limit(indices.size, MAX_UNITS, "units in a layer")
    return indices


def _apply_activation(view: TensorView, activation: str) -> TensorView:
    return view.with_source(simplify_elementwise(create_activation(view.source, activation)))


def _add(left: Any, right: Any) -> Any:
    """Add two values, each a view or a constant."""
    if not isinstance(right, TensorView):
        return apply_affine(left, shift=right) if isinstance(left, TensorView) else left + right
    if not isinstance(left, TensorView):
        return apply_affine(right, shift=left)
    indices = _broadcast_indices(left, right.shape)
    if left.source.shape != right.source.shape or (indices != right.indices).any():
        raise make_layout_error(right, "expected two tensors of one shape and layout")
    operation = Operation("add", [left.source, right.source], left.source.shape)
    return TensorView(simplify_elementwise(operation), indices)


def _multiply(left: Any, right: Any) -> Any:
    """Multiply two values, each a view or a constant. A 1×1 map scales the other's channels."""
    if not isinstance(right, TensorView):
        return apply_affine(left, scale=right) if isinstance(left, TensorView) else left * right
    if not isinstance(left, TensorView):
        return apply_affine(right, scale=left)
    gate, features = sorted((left, right), key=lambda view: view.source.size)
    indices = _broadcast_indices(features, gate.shape)
    channels, height, width = features.source.shape
    is_per_channel = gate.source.shape == (channels, 1, 1)
    expected_indices = indices // (height * width) if is_per_channel else indices
    has_valid_shape = is_per_channel or gate.source.shape == features.source.shape
    if not has_valid_shape or (expected_indices != gate.indices).any():
        raise make_layout_error(gate, "expected a factor for each element or for each channel")
    operation = Operation("multiply", [features.source, gate.source], features.source.shape)
    return TensorView(simplify_elementwise(operation), indices)


def _clip(view: TensorView, low: float, high: float) -> TensorView:
    """Express clipping by relu, or by relu6 if there are two bounds."""
    has_low = low > -MIN_INFINITE_BOUND
    has_high = high < MIN_INFINITE_BOUND
    if not has_low and not has_high:
        return view
    if low >= high:
        raise InputError(f"min must be less than max, got {low:g} and {high:g}")
    if has_low and has_high:
        activation, origin, unit = "relu6", low, (high - low) / RELU6_MAX
    elif has_low:
        activation, origin, unit = "relu", low, 1.0
    else:
        activation, origin, unit = "relu", high, -1.0
    clipped = _apply_activation(apply_affine(view, 1 / unit, -origin / unit), activation)
    return apply_affine(clipped, unit, origin)


def _apply_leaky_relu(view: TensorView, slope: Any) -> TensorView:
    positive_part = _apply_activation(view, "relu")
    return _add(apply_affine(view, slope), apply_affine(positive_part, 1 - slope))


def _apply_hard_sigmoid(view: TensorView, alpha: float, beta: float) -> TensorView:
    return _clip(apply_affine(view, alpha, beta), 0, 1)


def _to_scalar(constant: Any) -> float:
    if np.size(constant) != 1:
        raise InputError(f"expected one number, got a constant of shape {list(np.shape(constant))}")
    return float(np.asarray(constant).item())


def _convert_sum(call: NodeCall) -> TensorView:
    operands: list[Any] = call.operands
    return reduce(_add, operands)


def _convert_clip(call: NodeCall) -> TensorView:
    low = _to_scalar(call.get_constant(1, -inf, attribute="min"))
    high = _to_scalar(call.get_constant(2, inf, attribute="max"))
    return _clip(call.get_view(), low, high)


def _convert_extremum(call: NodeCall) -> TensorView:
    """Convert Max or Min of a tensor and a number."""
    if len(call.operands) != 2:
        raise InputError(f"expected 2 inputs, got {len(call.operands)}")
    view_index = 0 if isinstance(call.operands[0], TensorView) else 1
    bound = _to_scalar(call.get_constant(1 - view_index))
    low, high = (bound, inf) if call.node.op_type == "Max" else (-inf, bound)
    return _clip(call.get_view(view_index), low, high)


def _convert_power(call: NodeCall) -> TensorView:
    exponent = _to_scalar(call.get_constant(1))
    if exponent not in range(1, MAX_EXPONENT + 1):
        raise InputError(f"the exponent must be an integer in 1..{MAX_EXPONENT}, got {exponent:g}")
    return reduce(_multiply, [call.get_view()] * int(exponent))


def _convert_gelu(call: NodeCall) -> TensorView:
    x = call.get_view()
    if call.get_attribute("approximate", "none") == "none":
        return _apply_activation(x, "gelu")
    polynomial = _multiply(x, apply_affine(_multiply(x, x), GELU_CUBIC_COEFFICIENT, 1))
    tanh = _apply_activation(apply_affine(polynomial, np.sqrt(2 / np.pi)), "tanh")
    return _multiply(x, apply_affine(tanh, 0.5, 0.5))


def _convert_swish(call: NodeCall) -> TensorView:
    scaled = apply_affine(call.get_view(), call.get_attribute("alpha", 1.0))
    return _multiply(call.get_view(), _apply_activation(scaled, "logistic"))


def _convert_batch_norm(call: NodeCall) -> TensorView:
    call.require_attribute("training_mode", 0)
    view = call.get_view()
    channel_shape = (-1,) + (1,) * (len(view.shape) - 2)
    gain, bias, mean, variance = (
        call.get_constant(index).astype(float).reshape(channel_shape) for index in range(1, 5)
    )
    scale = gain / np.sqrt(variance + call.get_attribute("epsilon", 1e-5))
    return apply_affine(view, scale, bias - mean * scale)


def _convert_cast(call: NodeCall) -> TensorView:
    element_type = call.get_attribute("to")
    if element_type not in FLOAT_TYPES:
        type_name = TensorProto.DataType.Name(element_type)
        raise InputError(f"attribute to must be a floating-point type, got {type_name}")
    return call.get_view()


def _convert_dropout(call: NodeCall) -> TensorView:
    if call.get_constant(2, False):
        raise InputError("training_mode must be false, got true; export in evaluation mode")
    return call.get_view()


def _convert_activation(activation: str, call: NodeCall) -> TensorView:
    return _apply_activation(call.get_view(), activation)


ELEMENTWISE_CONVERTERS: dict[str, Callable[[NodeCall], TensorView]] = {
    "Add": _convert_sum,
    "BatchNormalization": _convert_batch_norm,
    "Cast": _convert_cast,
    "Clip": _convert_clip,
    "Div": lambda call: apply_affine(call.get_view(), 1 / call.get_constant(1).astype(float)),
    "Dropout": _convert_dropout,
    "Erf": partial(_convert_activation, "erf"),
    "Gelu": _convert_gelu,
    "HardSigmoid": lambda call: _apply_hard_sigmoid(
        call.get_view(), call.get_attribute("alpha", 0.2), call.get_attribute("beta", 0.5)
    ),
    "HardSwish": lambda call: _multiply(
        call.get_view(), _apply_hard_sigmoid(call.get_view(), 1 / 6, 0.5)
    ),
    "LeakyRelu": lambda call: _apply_leaky_relu(call.get_view(), call.get_attribute("alpha", 0.01)),
    "Max": _convert_extremum,
    "Min": _convert_extremum,
    "Mul": lambda call: _multiply(*call.operands),
    "Neg": lambda call: apply_affine(call.get_view(), -1.0),
    "PRelu": lambda call: _apply_leaky_relu(call.get_view(), call.get_constant(1)),
    "Pow": _convert_power,
    "Relu": partial(_convert_activation, "relu"),
    "Sigmoid": partial(_convert_activation, "logistic"),
    "Sub": lambda call: _add(call.operands[0], _multiply(call.operands[1], -1.0)),
    "Sum": _convert_sum,
    "Swish": _convert_swish,
    "Tanh": partial(_convert_activation, "tanh"),
}
