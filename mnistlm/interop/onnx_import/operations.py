"""The intermediate graph between ONNX nodes and a spec's layers."""

import itertools
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import onnx

from mnistlm.spec import Shape
from mnistlm.spec.values import MAX_UNITS, check_limit

_creation_counter = itertools.count()


@dataclass(eq=False)
class Operation:
    """A function of feature maps, followed by an activation.

    Attributes:
        kind: A layer type of the spec, or "input", "affine", "pad" or "softmax". An "affine"
            operation computes `weight * x + bias` elementwise.
        shape: Of the output, as (channels, height, width).
        keys: The layer's spec keys, such as "stride" and "padding".
        weight: In PyTorch's layout. For "affine", it has 3 axes and broadcasts to `shape`.
        bias: It has 3 axes and broadcasts to `shape`.
        activation: One of the spec's, or "erf", which must turn out to be part of a GELU.
        node: The ONNX node that it was made for.
        order: Larger than that of each input.
    """

    kind: str
    inputs: list["Operation"]
    shape: Shape
    keys: dict[str, Any] = field(default_factory=dict)
    weight: np.ndarray = field(default_factory=lambda: np.ones((1, 1, 1)))
    bias: np.ndarray = field(default_factory=lambda: np.zeros((1, 1, 1)))
    activation: str = "linear"
    node: onnx.NodeProto | None = None
    order: int = field(default_factory=lambda: next(_creation_counter))

    def __post_init__(self) -> None:
        check_limit(self.size, MAX_UNITS, "units in a layer")

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_scalar_affine(self) -> bool:
        """Whether it applies the same scale and shift to every element."""
        return self.kind == "affine" and self.weight.size == self.bias.size == 1

    @property
    def is_channel_affine(self) -> bool:
        """Whether it applies one scale and one shift to each channel."""
        return self.kind == "affine" and self.weight.shape[1:] == self.bias.shape[1:] == (1, 1)

    @property
    def is_activation_only(self) -> bool:
        return self.is_scalar_affine and self.weight.item() == 1 and self.bias.item() == 0


def create_affine(source: Operation, scale: Any, shift: Any) -> Operation:
    """Return `scale * source + shift`, for numbers or arrays that broadcast to its shape."""
    weight = collapse_constant_axes(scale)
    return Operation("affine", [source], source.shape, {}, weight, collapse_constant_axes(shift))


def create_activation(source: Operation, activation: str) -> Operation:
    return Operation("affine", [source], source.shape, activation=activation)


def collapse_constant_axes(values: Any) -> np.ndarray:
    """Return float64 with 3 axes, of length 1 wherever the values do not vary along the axis."""
    array = np.array(values, float, ndmin=3)
    for axis in range(3):
        first = array.take([0], axis)
        if (array == first).all():
            array = first
    return array


def sort_operations(output: Operation) -> list[Operation]:
    """Return `output` and all that it depends on, in topological order."""
    visited = {output}
    stack = [output]
    while stack:
        new_inputs = set(stack.pop().inputs) - visited
        visited |= new_inputs
        stack.extend(new_inputs)
    return sorted(visited, key=lambda operation: operation.order)


def find_consumers(output: Operation) -> dict[Operation, list[Operation]]:
    """Return each operation's consumers, once for each use. The keys are in topological order."""
    consumers: dict[Operation, list[Operation]] = {}
    for operation in sort_operations(output):
        consumers[operation] = []
        for source in operation.inputs:
            consumers[source].append(operation)
    return consumers


def format_node(node: onnx.NodeProto | None) -> str:
    """Name a node for an error message. One without a name is identified by its output."""
    if node is None:
        return "the graph's input"
    operator = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    return f"{operator} (node {node.name or ', '.join(node.output)!r})"
