"""Layers that mix channels: convolution, dense, explicitly connected, and RBF."""

from dataclasses import replace
from math import prod
from typing import Annotated, ClassVar, Literal

import numpy as np
from msgspec import Meta, structs

from mnistlm.errors import InputError
from mnistlm.spec.connection_tables import Connectivity, build_connection_table, build_rbf_codes
from mnistlm.spec.layers.base import Layer, Node, ShapeContext, TrainableLayer
from mnistlm.spec.values import (
    MAX_CHANNELS,
    MAX_PARAMETERS,
    FiniteFloat,
    Length,
    PaddingKey,
    PositiveInt,
    Size2d,
    check_limit,
)
from mnistlm.spec.wiring import Wiring


class Conv(TrainableLayer, frozen=True, tag="conv"):
    """A 2D convolution. `connect` selects the input channels of each output channel.

    A key that is None has its usual default, and is omitted from files.
    """

    maps: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)]  # output channels
    kernel: Size2d
    stride: Size2d = 1
    padding: PaddingKey = 0
    connect: Connectivity = None
    padding_value: FiniteFloat | None = None
    dilation: Size2d | None = None
    groups: Annotated[int, Meta(ge=1, le=MAX_CHANNELS)] | None = None
    bias: bool | Literal["untied"] | None = None  # "untied" is one bias for each output unit
    batch_norm: bool | None = None  # overrides `train.batch_norm`

    is_matrix: ClassVar[bool] = True
    accepts_any_width: ClassVar[bool] = True

    def infer_shape(self, context: ShapeContext) -> Node:
        node = super().infer_shape(context)
        node = node.with_window(
            self.kernel, self.stride, self.padding, self.dilation or 1, context.has_variable_width
        )
        groups = self.groups or 1
        self._validate_groups(groups, node.input_shape[0])
        group_channels = node.input_shape[0] // groups
        check_limit(self.maps * group_channels, MAX_PARAMETERS, "parameters in a net")
        table = build_connection_table(self.connect, self.maps, group_channels, context.tables)
        return replace(
            node,
            shape=(self.maps, *node.shape[1:]),
            padding_value=self.padding_value or 0.0,
            groups=groups,
            connection_table=table,
        )

    def _validate_groups(self, groups: int, input_channels: int) -> None:
        if groups > 1 and self.connect is not None:
            raise InputError(f"connect requires groups=1, got {groups}")
        if input_channels % groups:
            raise InputError(
                f"groups must divide the {input_channels} input channels, got {groups}"
            )
        if self.maps % groups:
            raise InputError(f"groups must divide maps={self.maps}, got {groups}")

    def get_tensor_shapes(self, node: Node) -> dict[str, tuple[int, ...]]:
        weight_shape = self.maps, node.input_shape[0] // node.groups, *node.kernel
        if self.bias is False:
            return {"weight": weight_shape}
        bias_shape = node.shape if node.has_untied_bias else (self.maps,)
        return {"weight": weight_shape, "bias": bias_shape}

    def count_connections(self, node: Node) -> int:
        weight_count = int(self.get_weight_mask(node).sum()) * prod(node.kernel)
        bias_count = self.maps if node.has_bias else 0
        return (weight_count + bias_count) * prod(node.shape[1:])

    def get_weight_mask(self, node: Node) -> np.ndarray:
        return np.asarray(node.connection_table)[:, :, None, None]

    def get_fan_in(self, node: Node) -> np.ndarray:
        return prod(node.kernel) * self.get_weight_mask(node).sum(axis=1, keepdims=True)

    def with_output_count(self, count: int) -> "Conv":
        return structs.replace(self, maps=count, connect=None)


class Dense(TrainableLayer, frozen=True, tag="dense"):
    """A fully connected layer, treated as a convolution whose kernel is its whole input."""

    units: PositiveInt
    bias: bool | None = None  # by default, true
    batch_norm: bool | None = None  # by default, false

    is_matrix: ClassVar[bool] = True

    def infer_shape(self, context: ShapeContext) -> Node:
        node = super().infer_shape(context)
        return replace(node, shape=(self.units, 1, 1), kernel=node.input_shape[1:])

    def get_tensor_shapes(self, node: Node) -> dict[str, tuple[int, ...]]:
        weight_shape = self.units, prod(node.input_shape)
        if self.bias is False:
            return {"weight": weight_shape}
        return {"weight": weight_shape, "bias": (self.units,)}

    def get_fan_in(self, node: Node) -> np.ndarray:
        return np.array(prod(node.input_shape))

    def with_output_count(self, count: int) -> "Dense":
        return structs.replace(self, units=count)


class Connections(TrainableLayer, frozen=True, tag="connections"):
    """A sparse linear layer with shared weights, whose links are listed in `file`."""

    file: str
    shape: tuple[PositiveInt, Length, Length] | None = None  # for a following conv or pool

    def infer_shape(self, context: ShapeContext) -> Node:
        node = super().infer_shape(context)
        wiring = context.get_wiring(self)
        wiring.validate_indices(prod(node.input_shape))
        shape = self.shape or (wiring.unit_count, 1, 1)
        if prod(shape) < wiring.unit_count:
            raise InputError(
                f"shape has {prod(shape)} units, but the file lists {wiring.unit_count}"
            )
        return replace(node, shape=shape, wiring=wiring)

    def get_tensor_shapes(self, node: Node) -> dict[str, tuple[int, ...]]:
        return {"weight": (_require_wiring(node).weight_count,)}

    def get_weight_mask(self, node: Node) -> np.ndarray:
        weight_indices = _require_wiring(node).links[:, 2]
        return np.bincount(weight_indices) > 0

    def count_connections(self, node: Node) -> int:
        return len(_require_wiring(node).links)

    def get_fan_in(self, node: Node) -> np.ndarray:
        return np.array(self.count_connections(node) / _require_wiring(node).unit_count)


class Rbf(Layer, frozen=True, tag="rbf"):
    """LeNet-5's output: squared distances to fixed ±1 codes. It is computed with the loss."""

    units: PositiveInt
    codes: str | None = None  # a name in `[tables]`; by default the codes are random

    is_channelwise: ClassVar[bool] = False
    must_be_last: ClassVar[bool] = True

    def infer_shape(self, context: ShapeContext) -> Node:
        node = super().infer_shape(context)
        input_count = prod(node.input_shape)
        check_limit(self.units * input_count, MAX_PARAMETERS, "code entries")
        codes = build_rbf_codes(self.codes, self.units, input_count, context.tables)
        return replace(node, shape=(self.units, 1, 1), codes=codes)

    def count_connections(self, node: Node) -> int:
        return self.units * prod(node.input_shape)

    def with_output_count(self, count: int) -> "Rbf":
        return structs.replace(self, units=count, codes=None)


def _require_wiring(node: Node) -> Wiring:
    assert node.wiring
    return node.wiring
