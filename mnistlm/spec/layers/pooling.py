"""Layers that reduce each window of each channel to one value."""

from dataclasses import replace
from math import prod
from typing import ClassVar

import numpy as np

from mnistlm.errors import InputError
from mnistlm.spec.layers.base import Layer, Node, ShapeContext, TrainableLayer
from mnistlm.spec.values import PaddingKey, Size2d
from mnistlm.utils.formatting import format_shape


class Pool(Layer, frozen=True):
    """The keys of max pooling and average pooling."""

    kernel: Size2d
    stride: Size2d | None = None  # by default, the kernel
    padding: PaddingKey | None = None

    accepts_any_width: ClassVar[bool] = True

    def infer_shape(self, context: ShapeContext) -> Node:
        node = super().infer_shape(context)
        node = node.with_window(
            self.kernel,
            self.stride or self.kernel,
            self.padding or 0,
            has_variable_width=context.has_variable_width,
        )
        top, left, bottom, right = node.padding
        if max(top, bottom) >= node.kernel[0] or max(left, right) >= node.kernel[1]:
            raise InputError(
                f"padding must be smaller than the {format_shape(node.kernel)} kernel, "
                f"got {list(node.padding)}"
            )
        return node


class MaxPool(Pool, frozen=True, tag="max-pool"):
    """The maximum of each window. Padding is ignored."""


class AveragePool(Pool, frozen=True, tag="average-pool"):
    """The mean of each window."""

    # Whether padding counts as zeros. By default it does, as in PyTorch, unless the padding is
    # "same", as in Keras.
    count_include_pad: bool | None = None

    def infer_shape(self, context: ShapeContext) -> Node:
        node = super().infer_shape(context)
        if self.count_include_pad is None:
            return replace(node, count_include_pad=self.padding != "same")
        return replace(node, count_include_pad=self.count_include_pad)


class GlobalAveragePool(Layer, frozen=True, tag="global-average-pool"):
    """The mean of each channel."""

    def infer_shape(self, context: ShapeContext) -> Node:
        input_size = context.input_shapes[0][1:]
        return super().infer_shape(context).with_window(input_size, input_size)


class Subsample(TrainableLayer, frozen=True, tag="subsample"):
    """LeNet's trainable pooling: each window's sum, with a gain and a bias per channel."""

    kernel: Size2d
    stride: Size2d | None = None  # by default, the kernel

    is_channelwise: ClassVar[bool] = True
    accepts_any_width: ClassVar[bool] = True

    def infer_shape(self, context: ShapeContext) -> Node:
        return super().infer_shape(context).with_window(self.kernel, self.stride or self.kernel)

    def get_tensor_shapes(self, node: Node) -> dict[str, tuple[int, ...]]:
        return {"weight": node.shape[:1], "bias": node.shape[:1]}

    def count_connections(self, node: Node) -> int:
        return prod(node.shape) * (prod(node.kernel) + 1)

    def get_initial_weights(self, node: Node, noise: np.ndarray) -> np.ndarray:
        # After the initializer's own factor of fan_in ** -0.5, this is average pooling.
        return np.full(noise.shape, self.get_fan_in(node) ** -0.5)
