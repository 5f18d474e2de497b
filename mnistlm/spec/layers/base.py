"""`Layer`, the configuration of one layer, and `Node`, a layer with its inferred shapes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct

from mnistlm.errors import InputError
from mnistlm.spec.values import Activation, LayerName, Padding, PaddingKey, Section, Shape, to_pair
from mnistlm.spec.wiring import Wiring
from mnistlm.utils.formatting import format_shape

INPUT = ""  # the key of the network's input among layer names, which are never empty
NO_PADDING = Padding()
WiringLoader = Callable[[Any], Wiring]  # called with a `Connections` layer


class ShapeContext(Struct, frozen=True):
    """The arguments of `Layer.infer_shape`."""

    input_names: tuple[str, ...]
    input_shapes: tuple[Shape, ...]
    tables: dict[str, str]  # the spec's `[tables]` section
    get_wiring: WiringLoader
    has_variable_width: bool  # the network also runs on inputs of other widths


class Layer(Section, frozen=True, kw_only=True, tag_field="type"):
    """A layer's keys in a spec, and the rules for its output shape and parameters."""

    name: LayerName | None = None
    input: LayerName | None = None  # by default, the previous layer

    is_channelwise: ClassVar[bool] = True  # output channel c depends only on input channel c
    must_be_last: ClassVar[bool] = False
    accepts_any_width: ClassVar[bool] = False  # it is equivariant to horizontal shifts

    @property
    def layer_type(self) -> str:
        """The value of its `type` key."""
        return str(self.__struct_config__.tag)

    def get_input_names(self) -> tuple[str, ...]:
        """Return the inputs that the spec names explicitly; empty for the previous layer."""
        return (self.input,) if self.input else ()

    def infer_shape(self, context: ShapeContext) -> "Node":
        """Return the node for this layer. By default, the output has the input's shape."""
        input_shape = context.input_shapes[0]
        return Node(self, context.input_names, context.input_shapes, input_shape, input_shape)

    def get_tensor_shapes(self, node: "Node") -> dict[str, tuple[int, ...]]:
        """Return the shape of each parameter tensor, keyed by "weight" or "bias"."""
        return {}

    def get_weight_mask(self, node: "Node") -> np.ndarray:
        """Return which weights belong to a connection, as bool broadcastable to the weights."""
        return np.array(True)

    def count_connections(self, node: "Node") -> int:
        """Return the multiply-accumulates for one sample, counting each bias addition as one."""
        return node.parameter_count * prod(node.shape[1:])

    def get_fan_in(self, node: "Node") -> np.ndarray:
        """Return the number of inputs of each output unit, broadcastable to the weights."""
        return np.array(prod(node.kernel))

    def get_initial_weights(self, node: "Node", noise: np.ndarray) -> np.ndarray:
        """Return the weights that `init = "auto"` scales, given standard normal `noise`."""
        return noise

    def with_output_count(self, count: int) -> "Layer":
        """Return a copy with `count` output channels or units, if this type has such a key."""
        return self


class TrainableLayer(Layer, frozen=True, kw_only=True):
    """A layer with parameters, followed by an activation."""

    activation: Activation | None = None
    frozen: bool = False

    is_channelwise: ClassVar[bool] = False
    is_matrix: ClassVar[bool] = False  # its weights reshape to [output, input of its group, tap]


@dataclass(frozen=True, eq=False)
class Node:
    """A layer in the network's graph. Shapes are (channels, height, width), pairs (row, column)."""

    layer: Any  # a Layer; each backend's handler reads the keys of its own subclass
    inputs: tuple[str, ...]  # layer names, or INPUT
    input_shapes: tuple[Shape, ...]  # of each of `inputs`
    input_shape: Shape  # of a layer with several inputs, the same as `shape`
    shape: Shape  # of the output
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: Padding = NO_PADDING
    padding_value: float = 0.0  # conv
    count_include_pad: bool = True  # average-pool
    groups: int = 1  # conv
    connection_table: np.ndarray | None = None  # conv: bool [output, input channel of its group]
    wiring: Wiring | None = None  # connections
    codes: np.ndarray | None = None  # rbf: ±1 [class, input]

    @property
    def name(self) -> str:
        return str(self.layer.name)

    @property
    def layer_type(self) -> str:
        return self.layer.layer_type

    @property
    def activation(self) -> str:
        return getattr(self.layer, "activation", None) or "linear"

    @property
    def frozen(self) -> bool:
        return getattr(self.layer, "frozen", False)

    @property
    def is_matrix(self) -> bool:
        """Whether it is a convolution or a dense layer."""
        return getattr(self.layer, "is_matrix", False)

    @cached_property
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter tensor, by its name in a model file; the weight is first."""
        shapes = self.layer.get_tensor_shapes(self)
        return {f"{self.name}.{suffix}": shape for suffix, shape in shapes.items()}

    @property
    def masks(self) -> dict[str, np.ndarray]:
        """For each parameter tensor, a read-only bool mask of the entries that are in use."""
        masks = {f"{self.name}.weight": self.layer.get_weight_mask(self)}
        return {
            name: np.broadcast_to(masks.get(name, True), shape)
            for name, shape in self.tensor_shapes.items()
        }

    @cached_property
    def parameter_count(self) -> int:
        return sum(int(np.count_nonzero(mask)) for mask in self.masks.values())

    @property
    def connection_count(self) -> int:
        return self.layer.count_connections(self)

    @property
    def has_bias(self) -> bool:
        return f"{self.name}.bias" in self.tensor_shapes

    @property
    def has_untied_bias(self) -> bool:
        """Whether each output unit of a convolution has its own bias."""
        return getattr(self.layer, "bias", None) == "untied"

    @property
    def is_depthwise(self) -> bool:
        """Whether it is a grouped convolution with one input and one output channel per group."""
        return self.groups > 1 and self.groups == self.input_shape[0] == self.shape[0]

    @property
    def window_size(self) -> tuple[int, int]:
        """The rows and columns that the dilated kernel spans."""
        height, width = self.kernel
        return (height - 1) * self.dilation[0] + 1, (width - 1) * self.dilation[1] + 1

    @property
    def padded_size(self) -> tuple[int, int]:
        """The height and width of the input, with its padding."""
        top, left, bottom, right = self.padding
        return top + self.input_shape[1] + bottom, left + self.input_shape[2] + right

    def get_window_counts(self) -> np.ndarray:
        """Return the number of values that average pooling divides by, as int [row, column]."""
        if self.count_include_pad:
            return np.full(self.shape[1:], prod(self.kernel))
        counts = []
        for axis in (0, 1):
            starts = np.arange(self.shape[1 + axis]) * self.stride[axis] - self.padding[axis]
            stops = np.minimum(starts + self.kernel[axis], self.input_shape[1 + axis])
            counts.append(stops - np.maximum(starts, 0))
        return np.outer(*counts)

    def with_window(
        self,
        kernel: int | tuple[int, ...],
        stride: int | tuple[int, ...],
        padding: PaddingKey = 0,
        dilation: int | tuple[int, ...] = 1,
        has_variable_width: bool = False,
    ) -> "Node":
        """Return a copy with a sliding window, and the output height and width that it gives."""
        node = replace(
            self, kernel=to_pair(kernel), stride=to_pair(stride), dilation=to_pair(dilation)
        )
        if padding == "same":
            node = replace(node, padding=_compute_same_padding(node, has_variable_width))
        else:
            node = replace(node, padding=_parse_padding(padding))
        window_height, window_width = node.window_size
        padded_height, padded_width = node.padded_size
        if window_height > padded_height or window_width > padded_width:
            dilation_note = "" if node.window_size == node.kernel else " with its dilation"
            raise InputError(
                f"kernel must be no larger than its {padded_height}×{padded_width} input, "
                f"got {format_shape(node.window_size)}{dilation_note}"
            )
        output_height = (padded_height - window_height) // node.stride[0] + 1
        output_width = (padded_width - window_width) // node.stride[1] + 1
        return replace(node, shape=(self.input_shape[0], output_height, output_width))


def _parse_padding(padding: int | tuple[int, ...]) -> Padding:
    if isinstance(padding, int) or len(padding) == 2:
        return Padding(*to_pair(padding), *to_pair(padding))
    if len(padding) != 4:
        raise InputError(
            "padding must be one number, [rows, columns] or [top, left, bottom, right], "
            f"got {list(padding)}"
        )
    return Padding(*padding)


def _compute_same_padding(node: Node, has_variable_width: bool) -> Padding:
    """Pad as Keras does, for ceil(length / stride) outputs. An odd pixel goes at the end.

    Keras's left padding depends on the width modulo the stride. With `has_variable_width` it is
    that of a multiple of the stride, so that an output column does not move with the width.
    """
    totals = [
        max(window - (length % stride or stride), 0)
        for length, window, stride in zip(
            node.input_shape[1:], node.window_size, node.stride, strict=True
        )
    ]
    top = totals[0] // 2
    if has_variable_width:
        window_width = node.window_size[1]
        left = max(window_width - node.stride[1], 0) // 2
        return Padding(top, left, totals[0] - top, window_width - 1 - left)
    left = totals[1] // 2
    return Padding(top, left, totals[0] - top, totals[1] - left)
