"""Layers without weights or windows: those that merge several inputs, and dropout."""

from typing import Annotated, ClassVar

from msgspec import Meta

from mnistlm.errors import InputError
from mnistlm.spec.layers.base import Layer, Node, ShapeContext
from mnistlm.spec.values import Activation, FractionBelowOne, LayerName, Shape
from mnistlm.utils.formatting import format_shape


class Merge(Layer, frozen=True):
    """A layer that combines the outputs of several layers."""

    inputs: Annotated[tuple[LayerName, ...], Meta(min_length=2, max_length=64)]
    activation: Activation = "linear"

    accepts_any_width: ClassVar[bool] = True

    def get_input_names(self) -> tuple[str, ...]:
        if self.input:
            raise InputError(f"{self.layer_type} takes 'inputs', got input = '{self.input}'")
        return self.inputs

    def infer_shape(self, context: ShapeContext) -> Node:
        shape = self.merge_shapes(context.input_shapes)
        return Node(self, context.input_names, context.input_shapes, shape, shape)

    def merge_shapes(self, shapes: tuple[Shape, ...]) -> Shape:
        """Return the output shape. Raises InputError if the input `shapes` are incompatible."""
        raise NotImplementedError

    def format_inputs(self, shapes: tuple[Shape, ...]) -> str:
        pairs = zip(self.inputs, shapes, strict=True)
        return ", ".join(f"{name} {format_shape(shape)}" for name, shape in pairs)


class Add(Merge, frozen=True, tag="add"):
    """The sum of several layers' outputs, as in a residual connection."""

    def merge_shapes(self, shapes: tuple[Shape, ...]) -> Shape:
        if len(set(shapes)) > 1:
            raise InputError(f"expected inputs of one shape, got {self.format_inputs(shapes)}")
        return shapes[0]


class Concat(Merge, frozen=True, tag="concat"):
    """The channels of several layers' outputs, in the order of `inputs`."""

    is_channelwise: ClassVar[bool] = False

    def merge_shapes(self, shapes: tuple[Shape, ...]) -> Shape:
        if len({shape[1:] for shape in shapes}) > 1:
            raise InputError(
                f"expected inputs of one height and width, got {self.format_inputs(shapes)}"
            )
        return sum(shape[0] for shape in shapes), shapes[0][1], shapes[0][2]


class Multiply(Merge, frozen=True, tag="multiply"):
    """The product of two layers' outputs. Either may be 1×1, as in squeeze-and-excitation."""

    def merge_shapes(self, shapes: tuple[Shape, ...]) -> Shape:
        if len(shapes) != 2:
            raise InputError(f"expected 2 inputs, got {len(shapes)}")
        smaller, larger = sorted(shapes)
        if smaller not in (larger, (larger[0], 1, 1)):
            raise InputError(
                "expected inputs of one shape, or one of them 1×1 with the other's channels, "
                f"got {self.format_inputs(shapes)}"
            )
        return larger


class Dropout(Layer, frozen=True, tag="dropout"):
    """In training, zeroes each value with probability `rate` and scales up the others."""

    rate: FractionBelowOne = 0.5

    accepts_any_width: ClassVar[bool] = True
