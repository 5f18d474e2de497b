"""Converts ONNX's convolution, pooling, padding and reduction operators."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from math import inf, prod
from typing import Any

import numpy as np

from mnistlm.errors import InputError
from mnistlm.interop.onnx_import.operations import Operation
from mnistlm.interop.onnx_import.tensor_view import (
    NodeCall,
    TensorView,
    make_indices,
    make_layout_error,
)
from mnistlm.spec import Padding
from mnistlm.spec.values import MAX_CHANNELS, check_limit

NON_NEGATIVE_ACTIVATIONS = ("relu", "relu6", "logistic")
FEATURE_MAP_REQUIREMENT = "expected feature maps as [batch, channel, row, column]"


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field is an int array of (rows, columns)."""

    kernel: np.ndarray
    stride: np.ndarray
    dilation: np.ndarray
    start_padding: np.ndarray
    end_padding: np.ndarray

    @property
    def extent(self) -> np.ndarray:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def padding(self) -> Padding:
        return Padding(*self.start_padding.tolist(), *self.end_padding.tolist())

    def transpose(self) -> "Window":
        return Window(*(pair[::-1] for pair in vars(self).values()))

    def add_padding(self, padding: Padding) -> "Window":
        return replace(
            self,
            start_padding=self.start_padding + padding[:2],
            end_padding=self.end_padding + padding[2:],
        )

    def remove_padding(self) -> "Window":
        return replace(self, start_padding=np.zeros(2, int), end_padding=np.zeros(2, int))

    def create_operation(
        self, kind: str, source: Operation, channels: int, **keys: Any
    ) -> Operation:
        """Return an operation that slides this window over `source`, with further spec `keys`."""
        padded_size = self.start_padding + source.shape[1:] + self.end_padding
        if (padded_size < self.extent).any():
            raise InputError(
                f"the window must fit its input of {padded_size.tolist()}, "
                f"got {self.extent.tolist()}"
            )
        height, width = ((padded_size - self.extent) // self.stride + 1).tolist()
        keys |= {name: tuple(getattr(self, name).tolist()) for name in ("kernel", "stride")}
        keys["padding"] = self.padding
        return Operation(kind, [source], (channels, height, width), keys)


def _read_window(call: NodeCall, kernel: Any) -> Window:
    """Read a node's window. One of a single dimension is given a height of 1."""
    input_size = np.array(call.get_view().shape[2:])
    rank = len(input_size)
    if rank not in (1, 2):
        raise InputError(f"expected 1 or 2 spatial dimensions, got {rank}")
    stride = np.array(call.get_attribute("strides", [1] * rank))
    dilation = np.array(call.get_attribute("dilations", [1] * rank))
    start, end = np.reshape(call.get_attribute("pads", [0] * 2 * rank), (2, rank))
    if min(*kernel, *stride, *dilation) < 1:
        raise InputError("kernel_shape, strides and dilations must be positive")
    auto_pad = call.get_attribute("auto_pad", "NOTSET")
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        extent = (np.array(kernel) - 1) * dilation + 1
        total = np.maximum((input_size - 1) // stride * stride + extent - input_size, 0)
        start = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        end = total - start

    def to_pair(values: Any, row_value: int) -> np.ndarray:
        return np.array([row_value, *values][-2:])

    return Window(
        to_pair(kernel, 1),
        to_pair(stride, 1),
        to_pair(dilation, 1),
        to_pair(start, 0),
        to_pair(end, 0),
    )


def _get_map_indices(view: TensorView, is_transposed: bool) -> np.ndarray:
    """Return a view's indices as [channel, row, column], with rows and columns swapped if asked."""
    if view.shape[0] != 1:
        raise make_layout_error(view, FEATURE_MAP_REQUIREMENT)
    indices = view.indices.reshape(view.shape[1], -1, view.shape[-1])
    return indices.swapaxes(1, 2) if is_transposed else indices


def _create_output_view(operation: Operation, rank: int, is_transposed: bool) -> TensorView:
    """The inverse of `_get_map_indices`, for an ONNX tensor with `rank` axes."""
    indices = make_indices(operation.shape)
    if is_transposed:
        indices = indices.swapaxes(1, 2)
    return TensorView(operation, indices[None] if rank == 4 else indices[None, :, 0])


def _find_feature_maps(view: TensorView) -> tuple[Operation, bool]:
    """Return the operation whose output is `view`, and whether rows and columns are swapped.

    Channels that were sliced, repeated or shuffled get a frozen 1×1 convolution that selects them.
    """
    source = view.source
    source_indices = make_indices(source.shape)
    for is_transposed in (False, True):
        indices = _get_map_indices(view, is_transposed)
        if np.array_equal(indices, source_indices):
            return source, is_transposed
        channels = indices[:, 0, 0] // prod(source.shape[1:])
        if indices.shape[1:] == source.shape[1:] and (indices == source_indices[channels]).all():
            return _select_channels(source, channels), is_transposed
    raise make_layout_error(view, FEATURE_MAP_REQUIREMENT)


def _select_channels(source: Operation, channels: np.ndarray) -> Operation:
    check_limit(max(len(channels), source.shape[0]), MAX_CHANNELS, "channels")
    weight = (channels[:, None] == np.arange(source.shape[0])).astype(float)[:, :, None, None]
    return create_pointwise_conv(source, weight, frozen=True)


def create_pointwise_conv(source: Operation, weight: np.ndarray, **keys: Any) -> Operation:
    """Return a convolution with `weight` [output channel, input channel, 1, 1]."""
    shape = (len(weight), *source.shape[1:])
    return Operation("conv", [source], shape, {"kernel": 1, **keys}, weight)


def _find_channel_axis(view: TensorView) -> tuple[int, bool] | None:
    """Detect a 1-D convolution whose channels are the rows or the columns of a single map.

    Returns that axis of (channel, row, column), and whether the other one is transposed.
    """
    if view.source.shape[0] > 1 or view.shape[1] == 1:
        return None
    for axis in (1, 2):
        expected = make_indices(view.source.shape).swapaxes(0, axis)
        for is_transposed in (False, True):
            if np.array_equal(_get_map_indices(view, is_transposed), expected):
                return axis, is_transposed
    return None


def _convert_conv(call: NodeCall) -> TensorView:
    view = call.get_view()
    weight = call.get_constant(1).astype(float)
    window = _read_window(call, weight.shape[2:])
    weight = weight.reshape(*weight.shape[:2], *window.kernel)
    groups = call.get_attribute("group", 1)
    if weight.shape[1] * groups != view.shape[1]:
        raise InputError(f"expected {weight.shape[1] * groups} channels, got {view.shape[1]}")
    channel_axis = _find_channel_axis(view) if groups == 1 else None
    if channel_axis:
        source, is_transposed = view.source, channel_axis[1]
    else:
        source, is_transposed = _find_feature_maps(view)
    if is_transposed:
        window = window.transpose()
        weight = weight.swapaxes(2, 3)
    if channel_axis:  # the kernel spans that axis
        axis = channel_axis[0]
        if window.start_padding[axis - 1] or window.end_padding[axis - 1]:
            raise make_layout_error(view, FEATURE_MAP_REQUIREMENT)
        weight = weight.swapaxes(1, 1 + axis)
        dilation = np.where(np.arange(1, 3) == axis, 1, window.dilation)
        window = replace(window, kernel=np.array(weight.shape[2:]), dilation=dilation)

    keys = {"groups": groups, "dilation": tuple(window.dilation.tolist())}
    if source.kind == "pad" and not (source.keys["padding_value"] and any(window.padding)):
        keys["padding_value"] = source.keys["padding_value"]
        window = window.add_padding(source.keys["padding"])
        source = source.inputs[0]
    operation = window.create_operation("conv", source, len(weight), **keys)
    operation.weight = weight
    operation.bias = np.array(call.get_constant(2, 0.0), float).reshape(-1, 1, 1)
    return _create_output_view(operation, len(view.shape), is_transposed)


def _convert_pool(kind: str, call: NodeCall) -> TensorView:
    view = call.get_view()
    window = _read_window(call, call.get_attribute("kernel_shape"))
    call.require_attribute("dilations", [1] * (len(view.shape) - 2))
    source, is_transposed = _find_feature_maps(view)
    if is_transposed:
        window = window.transpose()
    overhang = Padding()
    if call.get_attribute("ceil_mode", 0):
        overhang = _compute_ceil_overhang(window, source)
    includes_padding = bool(call.get_attribute("count_include_pad", 0)) and any(window.padding)
    if includes_padding and any(overhang):  # the mean counts the padding, but not the overhang
        source = _create_pad(source, window.padding, 0.0)
        window = window.remove_padding()
        includes_padding = False
    window = window.add_padding(overhang)
    if _can_absorb_pad(kind, source, window):
        window = window.add_padding(source.keys["padding"])
        source = source.inputs[0]
        includes_padding = True
    operation = window.create_operation(kind, source, source.shape[0])
    if kind == "average-pool" and any(window.padding):
        operation.keys["count_include_pad"] = includes_padding
    return _create_output_view(operation, len(view.shape), is_transposed)


def _compute_ceil_overhang(window: Window, source: Operation) -> Padding:
    """Return the padding for the partial window of `ceil_mode`, which must start in the input."""
    input_end = window.start_padding + source.shape[1:]
    last_full_start = input_end + window.end_padding - window.extent
    overhang = -last_full_start % window.stride
    bottom, right = np.where(last_full_start + overhang < input_end, overhang, 0).tolist()
    return Padding(bottom=bottom, right=right)


def _can_absorb_pad(kind: str, source: Operation, window: Window) -> bool:
    """Return whether `source` is padding that is equivalent to the pool's own."""
    if source.kind != "pad" or any(window.padding):
        return False
    if (np.reshape(source.keys["padding"], (2, 2)) >= window.kernel).any():
        return False
    value = source.keys["padding_value"]
    if kind == "average-pool":
        return value == 0
    return value <= (0 if source.inputs[0].activation in NON_NEGATIVE_ACTIVATIONS else -inf)


def _create_pad(source: Operation, padding: Padding, value: float) -> Operation:
    channels, height, width = source.shape
    shape = (channels, padding.top + height + padding.bottom, padding.left + width + padding.right)
    return Operation("pad", [source], shape, {"padding": padding, "padding_value": value})


def _convert_pad(call: NodeCall) -> TensorView:
    view = call.get_view()
    rank = len(view.shape)
    pads = np.zeros((2, rank), int)
    padded_axes = call.get_constant(3, np.arange(rank))
    pads[:, padded_axes] = np.reshape(call.get_constant(1, attribute="pads"), (2, -1))
    if not pads.any():
        return view
    call.require_attribute("mode", "constant")
    if pads.min() < 0:
        raise InputError(f"pads must not be negative, got {pads.ravel().tolist()}")
    value = float(np.asarray(call.get_constant(2, 0.0, attribute="value")).item())

    # Find the order of the source's axes among those that have several elements or get them.
    padded_shape = view.shape + pads.sum(axis=0)
    axes = np.flatnonzero(padded_shape > 1)
    for order in permutations(range(3)):
        if len(axes) > len(order):
            break
        source_pads = np.zeros((2, 3), int)
        source_pads[:, order[: len(axes)]] = pads[:, axes]
        expected_shape = [*np.take(view.shape, axes), 1, 1, 1][:3]
        expected = make_indices(view.source.shape).transpose(order)
        if source_pads[:, 0].any() or list(expected.shape) != expected_shape:
            continue
        if np.array_equal(expected.ravel(), view.indices.ravel()):
            operation = _create_pad(
                view.source, Padding(*source_pads[:, 1:].ravel().tolist()), value
            )
            indices = make_indices(operation.shape).transpose(order)
            return TensorView(operation, indices.reshape(padded_shape))
    raise make_layout_error(view, "only rows and columns can be padded")


def _reduce_axes(
    kind: str, view: TensorView, axes: tuple[int, ...], keeps_axes: bool
) -> TensorView:
    """Convert a reduction over whole rows, whole columns or both to pooling."""
    channels, height, width = view.source.shape
    element_count = prod(view.shape[axis] for axis in axes)
    if element_count == 1:
        return TensorView(view.source, view.indices.min(axes, keepdims=keeps_axes))
    for kernel in ((height, width), (height, 1), (1, width)):
        shape = (channels, height // kernel[0], width // kernel[1])
        output_indices = np.broadcast_to(make_indices(shape), view.source.shape).ravel()
        window_indices = output_indices[view.indices]
        if prod(kernel) == element_count and not np.ptp(window_indices, axes).any():
            operation = Operation(kind, [view.source], shape, {"kernel": kernel})
            return TensorView(operation, window_indices.min(axes, keepdims=keeps_axes))
    raise make_layout_error(view, f"axes {list(axes)} must be rows or columns")


def _convert_reduction(kind: str, call: NodeCall) -> TensorView:
    call.require_attribute("noop_with_empty_axes", 0)
    view = call.get_view()
    axes = np.ravel(call.get_constant(1, [], attribute="axes")).tolist() or range(len(view.shape))
    return _reduce_axes(kind, view, tuple(axes), bool(call.get_attribute("keepdims", 1)))


def _convert_global_pool(kind: str, call: NodeCall) -> TensorView:
    view = call.get_view()
    return _reduce_axes(kind, view, tuple(range(2, len(view.shape))), keeps_axes=True)


WINDOW_CONVERTERS: dict[str, Callable[[NodeCall], TensorView]] = {
    "AveragePool": partial(_convert_pool, "average-pool"),
    "Conv": _convert_conv,
    "GlobalAveragePool": partial(_convert_global_pool, "average-pool"),
    "GlobalMaxPool": partial(_convert_global_pool, "max-pool"),
    "MaxPool": partial(_convert_pool, "max-pool"),
    "Pad": _convert_pad,
    "ReduceMax": partial(_convert_reduction, "max-pool"),
    "ReduceMean": partial(_convert_reduction, "average-pool"),
}
