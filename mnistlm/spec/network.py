"""`Net`: the graph of a spec's layers, with shapes inferred and every default filled in."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mnistlm.errors import InputError, format_suggestion
from mnistlm.spec.connection_tables import append_random_codes
from mnistlm.spec.layers.base import INPUT, Layer, Node, ShapeContext, TrainableLayer, WiringLoader
from mnistlm.spec.layers.elementwise import Add
from mnistlm.spec.losses import LOSSES, Loss
from mnistlm.spec.schema import Spec, Strings, Train
from mnistlm.spec.values import (
    MAX_IMAGE_SIDE,
    MAX_PARAMETERS,
    MAX_UNITS,
    Shape,
    check_limit,
    to_pair,
)
from mnistlm.utils.formatting import format_shape

# At the default batch size.
DEFAULT_RATES = {"diagonal-lm": 0.001, "kronecker-lm": 0.02, "sgd": 0.03, "adam": 0.003}
INPUT_NAME = "input"  # refers to the image in a spec, unless an earlier layer has this name
MAX_CTC_RECEPTIVE_FIELD = MAX_IMAGE_SIDE // 2  # input columns per output column
MAX_PADDED_UNITS = 16 * MAX_UNITS


class ReceptiveField(NamedTuple):
    """Output column c depends on input columns `c * stride + first` to `c * stride + last`."""

    stride: int
    first: int
    last: int


@dataclass(frozen=True)
class Net:
    """A validated spec, with its nodes in topological order. The last node is the output."""

    spec: Spec
    nodes: tuple[Node, ...]

    @property
    def input_size(self) -> tuple[int, int]:
        """(height, width) in pixels."""
        return to_pair(self.spec.input.size)

    @property
    def channels(self) -> int:
        """The number of input channels."""
        return self.spec.input.channels

    @property
    def loss(self) -> Loss:
        return LOSSES[str(self.spec.loss)]

    @property
    def is_ctc(self) -> bool:
        """Whether it scores each class and a blank in every column of a text line."""
        return self.loss.score_type == "columns"

    @property
    def strings(self) -> Strings:
        """The `[strings]` section, or its defaults."""
        return self.spec.strings or Strings()

    @property
    def class_count(self) -> int:
        """The number of classes, excluding the CTC blank."""
        output_shape = self.nodes[-1].shape
        return output_shape[0] - 1 if self.is_ctc else prod(output_shape)

    @property
    def output_width(self) -> int:
        """The number of columns of the last layer: the time steps of a CTC network."""
        return self.nodes[-1].shape[2]

    @cached_property
    def receptive_fields(self) -> dict[str, ReceptiveField]:
        """The horizontal receptive field of INPUT and of each layer, by name."""
        fields = {INPUT: ReceptiveField(stride=1, first=0, last=0)}
        for node in self.nodes:
            inputs = [fields[name] for name in node.inputs]
            input_stride = max(field.stride for field in inputs)
            left_extent = node.padding.left
            right_extent = node.window_size[1] - 1 - node.padding.left
            fields[node.name] = ReceptiveField(
                stride=input_stride * node.stride[1],
                first=min(field.first for field in inputs) - left_extent * input_stride,
                last=max(field.last for field in inputs) + right_extent * input_stride,
            )
        return fields

    @property
    def parameter_count(self) -> int:
        return sum(node.parameter_count for node in self.nodes)

    @cached_property
    def connection_count(self) -> int:
        """The multiply-accumulates of a forward pass of one sample."""
        return sum(node.connection_count for node in self.nodes)

    @property
    def masks(self) -> dict[str, np.ndarray]:
        """For each parameter tensor, a read-only bool mask of the entries that are in use."""
        return {name: mask for node in self.nodes for name, mask in node.masks.items()}

    @cached_property
    def nodes_by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        """For INPUT and each layer name, the nodes that take it as an input."""
        consumers: dict[str, list[Node]] = {name: [] for name in (INPUT, *self.nodes_by_name)}
        for node in self.nodes:
            for name in node.inputs:
                consumers[name].append(node)
        return consumers

    @cached_property
    def batch_norm_layers(self) -> list[str]:
        """The names of the layers that are batch-normalized in training."""
        return [node.name for node in self.nodes if self._has_batch_norm(node)]

    def _has_batch_norm(self, node: Node) -> bool:
        """A layer's own key decides. Otherwise `train.batch_norm` covers the hidden convolutions.

        It excludes those with a 1×1 output, which have few values for statistics.
        """
        if getattr(node.layer, "batch_norm", None) is not None:
            return node.layer.batch_norm
        if not self.spec.train.batch_norm or node is self._last_weighted_node:
            return False
        is_convolution = node.connection_table is not None and node.shape[1:] != (1, 1)
        return is_convolution and not node.frozen and not node.has_untied_bias

    @cached_property
    def _last_weighted_node(self) -> Node:
        return [node for node in self.nodes if node.tensor_shapes][-1]

    @cached_property
    def batch_norm_gain_layers(self) -> list[str]:
        """The batch-normalized layers with a trained gain.

        They are the inputs of `add` layers, and the last layer with weights. Elsewhere the next
        layer's weights make a gain redundant.
        """
        addends = {
            name for node in self.nodes if isinstance(node.layer, Add) for name in node.inputs
        }
        candidates = addends | {self._last_weighted_node.name}
        return [name for name in self.batch_norm_layers if name in candidates]

    @property
    def targets(self) -> tuple[float, float]:
        """The squared-error targets of (an incorrect class, the correct class)."""
        is_symmetric = self.nodes[-1].activation in ("tanh", "scaled-tanh")
        return self.spec.targets or (-1.0 if is_symmetric else 0.0, 1.0)

    def get_activation(self, node: Node) -> str:
        """Return the activation computed after `node`, which excludes one fused into the loss."""
        if node is self.nodes[-1]:
            return self.loss.get_output_activation(node)
        return node.activation

    def validate_image_size(self, image_size: tuple[int, int]) -> None:
        """Raise InputError if an image of (height, width) is larger than the input."""
        if image_size[0] > self.input_size[0] or image_size[1] > self.input_size[1]:
            raise InputError(
                f"input.size must be at least the image size {format_shape(image_size)}, "
                f"got {format_shape(self.input_size)}"
            )

    def get_image_offset(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Return the (top, left) padding that centers an image of (height, width) in the input."""
        height, width = self.input_size
        return (height - image_size[0] + 1) // 2, (width - image_size[1] + 1) // 2

    def with_spec(self, spec: Spec) -> "Net":
        """Build the network of an edited spec, reusing this network's wirings."""
        wirings = {node.name: node.wiring for node in self.nodes if node.wiring}
        return build_net(spec, lambda layer: wirings[str(layer.name)])

    def with_width(self, width: int) -> "Net":
        """Return this network for an input of `width` columns."""
        resized_input = replace(self.spec.input, size=(self.input_size[0], width))
        return self.with_spec(replace(self.spec, input=resized_input))

    def without_batch_norm(self) -> "Net":
        """Return this network with no layer batch-normalized. Its tensors are the same."""
        layers = tuple(
            replace(layer, batch_norm=None) if getattr(layer, "batch_norm", None) else layer
            for layer in self.spec.layers
        )
        train = replace(self.spec.train, batch_norm=False)
        return self.with_spec(replace(self.spec, layers=layers, train=train))

    def with_class_count(self, count: int, keep_codes: bool = False) -> "Net":
        """Return this network with outputs for `count` classes.

        With `keep_codes`, the existing classes of a growing rbf layer keep their codes.
        """
        if count == self.class_count:
            return self
        *hidden_layers, old_output = self.spec.layers
        new_output = old_output.with_output_count(count + 1 if self.is_ctc else count)
        tables = self.spec.tables
        table_name = getattr(old_output, "codes", None)
        if keep_codes and table_name and count > self.class_count:
            extended_table = append_random_codes(tables[table_name], count - self.class_count)
            tables = tables | {table_name: extended_table}
            new_output = replace(new_output, codes=table_name)
        layers = (*hidden_layers, new_output)
        return self.with_spec(replace(self.spec, layers=layers, tables=tables))


def build_net(spec: Spec, get_wiring: WiringLoader) -> Net:
    """Infer each layer's shape, fill in the defaults, and validate the graph.

    `get_wiring` returns the wiring of a `connections` layer.
    """
    nodes = _build_nodes(spec, get_wiring)
    default_loss = "cross-entropy" if nodes[-1].codes is None else "distance"
    resolved_spec = replace(
        spec,
        layers=tuple(node.layer for node in nodes),
        loss=spec.loss or default_loss,
        train=replace(spec.train, rate=spec.train.rate or _get_default_rate(spec.train)),
        strings=spec.strings or (Strings() if spec.loss == "ctc" else None),
    )
    net = Net(resolved_spec, nodes)
    _validate_graph(net)
    _validate_input(net)
    _validate_optimizer(net.spec.train)
    if net.is_ctc:
        _validate_ctc_network(net)
    _validate_batch_norm(net)
    return _add_batch_norm_biases(net)


def compute_rate_scale(batch_size: int, reference_batch_size: int) -> float:
    """Return the multiplier for a learning rate that was tuned at `reference_batch_size`.

    It is linear for smaller batches, where gradient noise limits the step, and the square root
    for larger ones, where curvature does.
    """
    ratio = batch_size / reference_batch_size
    return min(ratio, ratio**0.5)


def get_default_layer_name(layer_type: object, position: int) -> str:
    """Return the name of an unnamed layer at the 1-based `position` in the spec."""
    return f"{layer_type}{position}"


def _get_default_rate(train: Train) -> float:
    return DEFAULT_RATES[train.optimizer] * compute_rate_scale(train.batch_size, Train().batch_size)


def _build_nodes(spec: Spec, get_wiring: WiringLoader) -> tuple[Node, ...]:
    shapes: dict[str, Shape] = {INPUT: (spec.input.channels, *to_pair(spec.input.size))}
    nodes: list[Node] = []
    stored_parameter_count = 0
    for layer in _fill_layer_defaults(spec):
        try:
            if layer.name in shapes:
                raise InputError("another layer has this name")
            if nodes and nodes[-1].layer.must_be_last:
                raise InputError(f"an {nodes[-1].layer_type} layer must be the last one")
            input_names = _resolve_input_names(layer, list(shapes))
            input_shapes = tuple(shapes[name] for name in input_names)
            context = ShapeContext(
                input_names, input_shapes, spec.tables, get_wiring, spec.loss == "ctc"
            )
            node = layer.infer_shape(context)
            stored_parameter_count += sum(map(prod, node.tensor_shapes.values()))
            check_limit(prod(node.shape), MAX_UNITS, "units in a layer")
            if any(node.padding):
                padded_count = node.input_shape[0] * prod(node.padded_size)
                check_limit(padded_count, MAX_PADDED_UNITS, "units in a layer's padded input")
            check_limit(stored_parameter_count, MAX_PARAMETERS, "parameters in a net")
        except InputError as error:
            raise InputError(f"layer {layer.name}: {error}") from None
        nodes.append(node)
        shapes[node.name] = node.shape
    return tuple(nodes)


def _fill_layer_defaults(spec: Spec) -> list[Layer]:
    """Return the layers, each with a name and, if it is trainable, an activation."""
    trainable_positions = [
        position
        for position, layer in enumerate(spec.layers, 1)
        if isinstance(layer, TrainableLayer)
    ]
    layers = []
    for position, layer in enumerate(spec.layers, 1):
        if isinstance(layer, TrainableLayer) and layer.activation is None:
            default_activation = "linear" if position == trainable_positions[-1] else "relu"
            layer = replace(layer, activation=spec.activation or default_activation)
        name = layer.name or get_default_layer_name(layer.layer_type, position)
        layers.append(replace(layer, name=name))
    return layers


def _resolve_input_names(layer: Layer, earlier_names: list[str]) -> tuple[str, ...]:
    """Return the layer's inputs among `earlier_names`, which starts with INPUT."""
    references = {INPUT_NAME: INPUT} | {name: name for name in earlier_names if name != INPUT}
    requested_names = layer.get_input_names()
    for name in requested_names:
        if name not in references:
            raise InputError(
                f"no earlier layer is named '{name}'. {format_suggestion(name, references)}"
            )
    return tuple(references[name] for name in requested_names) or (earlier_names[-1],)


def _validate_graph(net: Net) -> None:
    net.loss.validate_output_layer(net.nodes[-1])
    for node in net.nodes[:-1]:
        if not net.consumers[node.name]:
            raise InputError(
                f"layer {node.name}: no layer reads it, and only the last layer is the output"
            )
    weighted_nodes = [node for node in net.nodes if node.tensor_shapes]
    if not weighted_nodes:
        raise InputError("the net has no layer with weights")
    if all(node.frozen for node in weighted_nodes):
        raise InputError("every layer with weights is frozen, so there is nothing to train")


def _validate_batch_norm(net: Net) -> None:
    for name in net.batch_norm_layers:
        node = net.nodes_by_name[name]
        if node.frozen:
            raise InputError(f"layer {name}: batch_norm=true requires frozen=false, got true")
        if node.has_untied_bias:
            raise InputError(f"layer {name}: batch_norm=true requires a tied bias, got 'untied'")


def _add_batch_norm_biases(net: Net) -> Net:
    """Give a bias to each batch-normalized layer without one: its shift is folded into that."""
    unbiased = {name for name in net.batch_norm_layers if not net.nodes_by_name[name].has_bias}
    if not unbiased:
        return net
    layers = tuple(
        replace(layer, bias=None) if layer.name in unbiased else layer for layer in net.spec.layers
    )
    return net.with_spec(replace(net.spec, layers=layers))


def _validate_input(net: Net) -> None:
    low, high = net.spec.input.range
    if low == high:
        raise InputError(f"input.range must have two different values, got [{low:g}, {high:g}]")
    if net.spec.input.deslant and net.channels > 1:
        raise InputError(f"input.deslant requires input.channels=1, got {net.channels}")


def _validate_optimizer(train: Train) -> None:
    if train.asynchronous and train.optimizer == "kronecker-lm":
        raise InputError(
            "train.optimizer 'kronecker-lm' requires train.asynchronous=false, got true: its step "
            "needs a whole layer's gradient at once"
        )


def _validate_ctc_network(net: Net) -> None:
    """Raise InputError unless the network can process a grayscale line of any width."""
    for node in net.nodes:
        if not node.layer.accepts_any_width:
            raise InputError(
                f"layer {node.name}: loss 'ctc' requires layers that accept any width, "
                f"got a {node.layer_type} layer; use a convolution"
            )
        if node.has_untied_bias:
            raise InputError(f"layer {node.name}: loss 'ctc' requires a tied bias, got 'untied'")
    if net.channels > 1:
        raise InputError(f"loss 'ctc' requires input.channels=1, got {net.channels}")
    if net.spec.input.deslant:
        raise InputError("loss 'ctc' requires input.deslant=false, got true")
    field = net.receptive_fields[net.nodes[-1].name]
    field_width = field.last - field.first + 1
    check_limit(field_width, MAX_CTC_RECEPTIVE_FIELD, "columns in a ctc net's receptive field")
