"""Lowers each layer type to one of seven operations, for quantization and export.

Activations here are [channel, row, column, sample]. With the samples last, a window is a few long
contiguous runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mnistlm.models.model import Model
from mnistlm.spec import Node, get_layer_handler
from mnistlm.spec.wiring import BIAS_SOURCE

OperationKind = Literal["matrix", "window-sum", "window-max", "sum", "concat", "product", "links"]
EMPTY = np.zeros(0, np.float32)  # the weights or the bias of an operation that has none


@dataclass(frozen=True, eq=False)
class Operation:
    """The computation of a layer before its activation, with float or integer weights.

    kind          weights                                            bias
    "matrix"      [channel, input channel of its group, row, column]  [channel], [unit] or EMPTY
    "window-sum"  [channel], the gain of each window's sum            [channel] or EMPTY
    "window-max"  EMPTY                                               EMPTY
    "sum"         [input], the gain of each addend                    EMPTY
    "concat"      [input], the gain of each input's channels          EMPTY
    "product"     EMPTY                                               EMPTY
    "links"       [weight index]                                      [unit]

    Units are in the order [channel, row, column]. Padding is zeros, except that "window-max"
    ignores it. A "window-sum" whose divisor depends on the position has gains [row, column].
    """

    node: Node
    kind: OperationKind
    weights: np.ndarray
    bias: np.ndarray
    links: np.ndarray | None = None  # [link, (unit, source, weight index)], sorted by unit

    def forward(self, *inputs: np.ndarray) -> np.ndarray:
        """Return the pre-activations, bias included, as [channel, row, column, sample]."""
        outputs = FORWARD_FUNCTIONS[self.kind](self, *inputs)
        if self.bias.any():
            outputs = outputs.reshape(len(self.bias), -1)
            outputs += self.bias[:, None]
        return outputs.reshape(*self.node.shape, -1)


def lower_node(model: Model, node: Node) -> Operation:
    """Return the operation of `node`, with the model's float weights."""
    lower = get_layer_handler(LOWERINGS, node)
    return lower(node, *(model.tensors[name] for name in node.tensor_shapes))


def extract_windows(node: Node, inputs: np.ndarray, padding_value: float = 0) -> np.ndarray:
    """Return the im2col view [channel, kernel row, kernel column, row, column, sample]."""
    if any(node.padding):
        top, left, bottom, right = node.padding
        widths = [(0, 0), (top, bottom), (left, right), (0, 0)]
        inputs = np.pad(inputs, widths, constant_values=padding_value)
    windows = sliding_window_view(inputs, _get_window_size(node), axis=(1, 2))
    row_stride, column_stride = node.stride
    row_dilation, column_dilation = node.dilation
    windows = windows[:, ::row_stride, ::column_stride, :, ::row_dilation, ::column_dilation]
    return windows.transpose(0, 4, 5, 1, 2, 3)


def _get_window_size(node: Node) -> tuple[int, int]:
    return node.window_size if node.codes is None else node.input_shape[1:]


def _lower_matrix(node: Node, weights: np.ndarray, bias: np.ndarray = EMPTY) -> Operation:
    """A nonzero `padding_value` becomes part of each unit's bias."""
    weights = weights.reshape(len(weights), -1, *node.kernel)
    if node.padding_value and any(node.padding):
        blank_input = np.zeros((*node.input_shape, 1), np.float32)
        windows = extract_windows(node, blank_input, node.padding_value)
        padding_terms = _multiply_windows(node, weights, windows).reshape(len(weights), -1)
        bias = padding_terms + (bias.reshape(len(weights), -1) if bias.size else 0)
    return Operation(node, "matrix", weights, bias.ravel())


def _lower_rbf(node: Node) -> Operation:
    """Keep only 2·x·code, the one term of −|x − code|² that differs between ±1 codes."""
    weights = 2 * np.asarray(node.codes).reshape(-1, *node.input_shape)
    return Operation(node, "matrix", weights, EMPTY)


def _lower_average_pool(node: Node) -> Operation:
    counts = node.get_window_counts()
    if counts.min() == counts.max():
        counts = np.full(node.shape[0], counts.max())
    return Operation(node, "window-sum", (1 / counts).astype(np.float32), EMPTY)


def _lower_subsample(node: Node, gains: np.ndarray, bias: np.ndarray) -> Operation:
    return Operation(node, "window-sum", gains, bias)


def _lower_max_pool(node: Node) -> Operation:
    return Operation(node, "window-max", EMPTY, EMPTY)


def _lower_add(node: Node) -> Operation:
    return Operation(node, "sum", np.ones(len(node.inputs), np.float32), EMPTY)


def _lower_concat(node: Node) -> Operation:
    return Operation(node, "concat", np.ones(len(node.inputs), np.float32), EMPTY)


def _lower_multiply(node: Node) -> Operation:
    return Operation(node, "product", EMPTY, EMPTY)


def _lower_connections(node: Node, weights: np.ndarray) -> Operation:
    """Sum the bias links into a bias vector, and drop the links whose weight is zero."""
    assert node.wiring
    units, sources, weight_indices = node.wiring.links.T
    link_weights = weights[weight_indices]
    is_bias = sources == BIAS_SOURCE
    bias = np.bincount(units, link_weights * is_bias, minlength=prod(node.shape))
    links = node.wiring.links[~is_bias & (link_weights != 0)]
    links = links[np.argsort(links[:, 0], kind="stable")]
    return Operation(node, "links", weights, bias.astype(np.float32), links)


# By layer type. Each function takes the node, then its tensors.
LOWERINGS: dict[str, Callable[..., Operation]] = {
    "add": _lower_add,
    "average-pool": _lower_average_pool,
    "concat": _lower_concat,
    "connections": _lower_connections,
    "conv": _lower_matrix,
    "dense": _lower_matrix,
    "dropout": _lower_max_pool,  # its window is 1×1, so this is the identity
    "global-average-pool": _lower_average_pool,
    "max-pool": _lower_max_pool,
    "multiply": _lower_multiply,
    "rbf": _lower_rbf,
    "subsample": _lower_subsample,
}


def _multiply_windows(node: Node, weights: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return [group, channel of the group, position and sample]."""
    tap_count = weights[0].size
    matrices = weights.reshape(node.groups, -1, tap_count)
    return matrices @ windows.reshape(node.groups, tap_count, -1)


def _forward_matrix(operation: Operation, inputs: np.ndarray) -> np.ndarray:
    node = operation.node
    return _multiply_windows(node, operation.weights, extract_windows(node, inputs))


def _forward_window_sum(operation: Operation, inputs: np.ndarray) -> np.ndarray:
    gains = operation.weights
    sums = extract_windows(operation.node, inputs).sum(axis=(1, 2), dtype=gains.dtype)
    return sums * (gains[:, None, None, None] if gains.ndim == 1 else gains[:, :, None])


def _forward_window_max(operation: Operation, inputs: np.ndarray) -> np.ndarray:
    node = operation.node
    windows = extract_windows(node, inputs, inputs.min() if any(node.padding) else 0)
    return reduce(np.maximum, (windows[:, row, column] for row, column in np.ndindex(node.kernel)))


def _forward_sum(operation: Operation, *inputs: np.ndarray) -> np.ndarray:
    return reduce(np.add, map(np.multiply, operation.weights, inputs))


def _forward_concat(operation: Operation, *inputs: np.ndarray) -> np.ndarray:
    return np.concatenate(list(map(np.multiply, operation.weights, inputs)))


def _forward_product(operation: Operation, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.multiply(first, second, dtype=operation.weights.dtype)


def _forward_links(operation: Operation, inputs: np.ndarray) -> np.ndarray:
    from scipy.sparse import coo_array

    units, sources, weight_indices = np.asarray(operation.links).T
    flat_inputs = inputs.reshape(-1, inputs.shape[-1])
    shape = len(operation.bias), len(flat_inputs)
    return coo_array((operation.weights[weight_indices], (units, sources)), shape) @ flat_inputs


# Each returns the pre-activations without the bias, in any shape of the right element order.
FORWARD_FUNCTIONS: dict[OperationKind, Callable[..., np.ndarray]] = {
    "matrix": _forward_matrix,
    "window-sum": _forward_window_sum,
    "window-max": _forward_window_max,
    "sum": _forward_sum,
    "concat": _forward_concat,
    "product": _forward_product,
    "links": _forward_links,
}
