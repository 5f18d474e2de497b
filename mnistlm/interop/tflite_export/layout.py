"""Converts between mnistlm's [channel, row, column] order and TFLite's NHWC."""

from dataclasses import replace
from math import prod

import numpy as np

from mnistlm.errors import InputError
from mnistlm.interop.tflite_export.builder import GraphBuilder, Tensor
from mnistlm.models import Model
from mnistlm.models.operations import Operation
from mnistlm.spec import Node, Padding

MAX_MATRIX_ENTRIES = 1 << 22  # of a layer that is expanded to a dense matrix
PROBE_BATCH_SIZE = 256  # unit vectors in each forward pass that computes such a matrix


class UnsupportedLayerError(InputError):
    """A layer has no TFLite Micro equivalent."""

    def __init__(self, node: Node, reason: str) -> None:
        super().__init__(f"cannot export layer {node.name} to TFLite: {reason}")


def get_nhwc_shape(shape: tuple[int, int, int]) -> tuple[int, int, int, int]:
    channels, height, width = shape
    return 1, height, width, channels


def get_nhwc_order(shape: tuple[int, int, int]) -> np.ndarray:
    """Return the flat [channel, row, column] index of each element in NHWC order."""
    return np.arange(prod(shape)).reshape(shape).transpose(1, 2, 0).ravel()


def get_image_padding(model: Model) -> Padding:
    """Return the black border that extends a preprocessed image to the network's input size."""
    height, width = model.preparation.size
    input_height, input_width = model.net.input_size
    top, left = model.net.get_image_offset((height, width))
    return Padding(top, left, input_height - height - top, input_width - width - left)


def is_fully_connected(operation: Operation) -> bool:
    """Return whether each output channel has one weight for each element of the input."""
    node = operation.node
    return (
        operation.kind == "matrix"
        and operation.weights.shape[1:] == tuple(node.input_shape)
        and not any(node.padding)
    )


def compute_dense_matrix(operation: Operation) -> np.ndarray:
    """Return a linear operation's matrix [unit, input in NHWC order], without its bias.

    The units stay in the order [channel, row, column].
    """
    node = operation.node
    input_count = prod(node.input_shape)
    unit_count = prod(node.shape)
    input_order = get_nhwc_order(node.input_shape)
    if is_fully_connected(operation):
        return operation.weights.reshape(unit_count, input_count)[:, input_order]
    if unit_count * input_count > MAX_MATRIX_ENTRIES:
        raise UnsupportedLayerError(
            node,
            f"its weights, bias or divisor depend on the position, so it needs a dense matrix of "
            f"{unit_count:,} × {input_count:,} weights; the limit is {MAX_MATRIX_ENTRIES:,}",
        )
    unbiased = replace(
        operation, weights=operation.weights.astype(float), bias=np.zeros_like(operation.bias)
    )
    columns = []
    for start in range(0, input_count, PROBE_BATCH_SIZE):
        unit_vectors = np.arange(input_count)[:, None] == input_order[start:][:PROBE_BATCH_SIZE]
        outputs = unbiased.forward(unit_vectors.astype(float).reshape(*node.input_shape, -1))
        columns.append(outputs.reshape(unit_count, -1))
    return np.hstack(columns).astype(operation.weights.dtype)


def expand_to_units(values: np.ndarray, count: int) -> np.ndarray:
    """Return [count] from a vector that is empty (all zeros), or has [1], [channel] or [unit]."""
    return values.repeat(count // len(values)) if len(values) else np.zeros(count, values.dtype)


def add_flatten(graph: GraphBuilder, x: Tensor) -> Tensor:
    """Reshape `x` to [1, 1, 1, element]."""
    return graph.add_reshape(x, 1, 1, 1, prod(x.shape))


def add_class_vector(graph: GraphBuilder, x: Tensor) -> Tensor:
    """Return the output layer's NHWC tensor as [1, class], in the order [channel, row, column]."""
    _, height, width, channels = x.shape
    if channels > 1 and height * width > 1:
        permutation = graph.add_constant([0, 3, 1, 2], "int32")
        x = graph.add_operator("TRANSPOSE", [x, permutation], (1, channels, height, width))
    return graph.add_reshape(x, 1, prod(x.shape))
