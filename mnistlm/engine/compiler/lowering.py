"""Lowers each layer to a sequence of stages, and reorders stages where that saves work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from mnistlm.engine.compiler.conv_depthwise import DepthwiseConvolution
from mnistlm.engine.compiler.conv_direct import DirectConvolution
from mnistlm.engine.compiler.conv_winograd import DirectForwardWinograd, WinogradConvolution
from mnistlm.engine.compiler.cost_model import (
    BatchPartition,
    CompileOptions,
    choose_schedule,
    skips_input_zeros,
)
from mnistlm.engine.compiler.dense_sparse_input import SparseInputDense
from mnistlm.engine.compiler.stages.base import Stage
from mnistlm.engine.compiler.stages.batch_norm import BatchNorm
from mnistlm.engine.compiler.stages.elementwise import (
    Activation,
    Center,
    Dropout,
    NonMonotonicActivation,
    PositionScale,
)
from mnistlm.engine.compiler.stages.merge import Add, Concat, Multiply
from mnistlm.engine.compiler.stages.sparse_linear import SparseLinear
from mnistlm.engine.compiler.stages.spatial import MaxPool, Pad, SumPool
from mnistlm.engine.weight_layout import WeightLayout
from mnistlm.spec import INPUT, Net, Node, Padding, get_layer_handler
from mnistlm.spec.values import NON_MONOTONIC_ACTIVATIONS


@dataclass(frozen=True)
class LoweringContext:
    """All that lowering depends on."""

    net: Net
    layout: WeightLayout
    options: CompileOptions
    partition: BatchPartition

    def has_batch_norm(self, node: Node) -> bool:
        return self.options.batch_norm and node.name in self.layout.batch_norm_regions


class StageSpec:
    """A stage that is not built yet: its class, and its arguments after the builder and inputs."""

    def __init__(self, stage_class: type[Stage], layer: Node, **arguments: Any) -> None:
        self.stage_class = stage_class
        self.layer = layer
        self.arguments = arguments

    @property
    def is_relu(self) -> bool:
        return self.stage_class is Activation and self.arguments["name"] == "relu"


def lower_network(context: LoweringContext) -> dict[str, list[StageSpec]]:
    """Return the stages of each layer, by layer name."""
    stages = {node.name: _lower_layer(node, context) for node in context.net.nodes}
    if not context.options.keep_layer_outputs:
        _hoist_max_pools(context.net, stages)
    return stages


def _lower_layer(node: Node, context: LoweringContext) -> list[StageSpec]:
    stages = get_layer_handler(LOWERINGS, node)(node, context)
    activation = context.net.get_activation(node)
    if activation != "linear":
        stage_class = (
            NonMonotonicActivation if activation in NON_MONOTONIC_ACTIVATIONS else Activation
        )
        stages.append(StageSpec(stage_class, node, name=activation))
    return stages


def _hoist_max_pools(net: Net, stages: dict[str, list[StageSpec]]) -> None:
    """Move each max-pool before the stages that it commutes with, which then see fewer values."""
    for node in net.nodes:
        if node.layer_type != "max-pool":
            continue
        pool_stages = stages[node.name]
        insertion_index = len(pool_stages)
        source = node.inputs[0]
        while source != INPUT and len(net.consumers[source]) == 1:
            source_stages = stages[source]
            while source_stages and _commutes_with_max_pool(source_stages[-1], net):
                pool_stages.insert(insertion_index, source_stages.pop())
            if source_stages:
                break
            source = net.nodes_by_name[source].inputs[0]


def _commutes_with_max_pool(stage: StageSpec, net: Net) -> bool:
    has_gain = stage.stage_class is BatchNorm and stage.layer.name in net.batch_norm_gain_layers
    return stage.stage_class.commutes_with_max_pool and not has_gain


def _lower_padding(node: Node, value: float) -> tuple[list[StageSpec], Node]:
    """Return the stages that pad the input with `value`, and `node` for that padded input."""
    if not any(node.padding):
        return [], node
    padded_shape = node.input_shape[0], *node.padded_size
    unpadded = replace(node, input_shape=padded_shape, padding=Padding())
    return [StageSpec(Pad, node, padding=node.padding, value=value)], unpadded


def _lower_convolution(node: Node, context: LoweringContext) -> list[StageSpec]:
    layout = context.layout
    options = context.options
    schedule = choose_schedule(node, _get_used_size(node, context), options, context.partition)
    # Batch normalization subtracts the mean, which makes centering redundant.
    center_indices = None if context.has_batch_norm(node) else layout.center_indices.get(node.name)
    stores_input = options.backward_pass and options.backward_pass.reads_centered_inputs
    # Winograd convolution can pad and center by itself, unless the backward pass needs that input.
    # Depthwise convolution can only pad.
    has_winograd_forward = schedule.winograd_tile and not options.direct_forward
    can_read_raw_input = has_winograd_forward or (schedule.is_depthwise and center_indices is None)
    reads_raw_input = can_read_raw_input and not stores_input
    stages: list[StageSpec] = []
    if not reads_raw_input or node.padding_value:
        stages, node = _lower_padding(node, node.padding_value)
    if not reads_raw_input and center_indices is not None:
        stages.append(StageSpec(Center, node, center_indices=center_indices))
        center_indices = None
    arguments = {"node": node, "region": layout.regions[node.name], "schedule": schedule}
    if has_winograd_forward:
        arguments["center_indices"] = center_indices
        stages.append(StageSpec(WinogradConvolution, node, **arguments))
    elif schedule.winograd_tile:
        stages.append(StageSpec(DirectForwardWinograd, node, **arguments))
    elif skips_input_zeros(node, options, context.partition.block):
        stages.append(StageSpec(SparseInputDense, node, **arguments))
    elif schedule.is_depthwise:
        stages.append(StageSpec(DepthwiseConvolution, node, **arguments))
    else:
        arguments["untied_bias_region"] = layout.untied_bias_regions.get(node.name)
        stages.append(StageSpec(DirectConvolution, node, **arguments))
    if context.has_batch_norm(node):
        region = layout.batch_norm_regions[node.name]
        stages.append(
            StageSpec(BatchNorm, node, region=region, includes_padding=options.pad_blocks)
        )
    return stages


def _get_used_size(node: Node, context: LoweringContext) -> tuple[int, int]:
    """Return the rows and columns of the output that are read: a max-pool can skip the last."""
    consumers = context.net.consumers[node.name]
    feeds_only_max_pool = [consumer.layer_type for consumer in consumers] == ["max-pool"]
    # Batch normalization reads the whole output if the pool is not hoisted past it.
    normalizes_before_pool = context.has_batch_norm(node) and (
        node.activation in NON_MONOTONIC_ACTIVATIONS
        or node.name in context.net.batch_norm_gain_layers
    )
    if context.options.keep_layer_outputs or not feeds_only_max_pool or normalizes_before_pool:
        return node.shape[1:]
    pool = consumers[0]
    if any(pool.padding):
        return node.shape[1:]
    axes = zip(pool.shape[1:], pool.stride, pool.kernel, strict=True)
    height, width = ((window_count - 1) * stride + kernel for window_count, stride, kernel in axes)
    return height, width


def _lower_subsample(node: Node, context: LoweringContext) -> list[StageSpec]:
    """A sum-pool, and then a depthwise 1×1 convolution for the trained gains and biases."""
    diagonal = np.eye(node.shape[0], dtype=bool)
    depthwise = replace(node, kernel=(1, 1), stride=(1, 1), connection_table=diagonal)
    schedule = choose_schedule(depthwise, node.shape[1:], context.options, context.partition)
    region = context.layout.regions[node.name]
    return [
        StageSpec(SumPool, node, node=node),
        StageSpec(DirectConvolution, node, node=depthwise, region=region, schedule=schedule),
    ]


def _lower_connections(node: Node, context: LoweringContext) -> list[StageSpec]:
    return [StageSpec(SparseLinear, node, node=node, region=context.layout.regions[node.name])]


def _lower_max_pool(node: Node, context: LoweringContext) -> list[StageSpec]:
    has_backward_pass = context.options.backward_pass is not None
    stages, unpadded = _lower_padding(node, -np.inf)
    return [*stages, StageSpec(MaxPool, node, node=unpadded, save_argmax=has_backward_pass)]


def _lower_average_pool(node: Node, context: LoweringContext) -> list[StageSpec]:
    stages, unpadded = _lower_padding(node, 0.0)
    if node.count_include_pad or not any(node.padding):
        return [*stages, StageSpec(SumPool, node, node=unpadded, scale=1 / prod(node.kernel))]
    return [
        *stages,
        StageSpec(SumPool, node, node=unpadded),
        StageSpec(PositionScale, node, factors=1 / node.get_window_counts()),
    ]


def _lower_dropout(node: Node, context: LoweringContext) -> list[StageSpec]:
    if not context.options.dropout or not node.layer.rate:
        return []
    stream = context.net.nodes.index(node) + 1
    return [StageSpec(Dropout, node, rate=node.layer.rate, stream=stream)]


# By layer type: the stages that come before the layer's activation.
LOWERINGS: dict[str, Callable[[Node, LoweringContext], list[StageSpec]]] = {
    "add": lambda node, context: [StageSpec(Add, node, shape=node.shape)],
    "average-pool": _lower_average_pool,
    "concat": lambda node, context: [StageSpec(Concat, node, shape=node.shape)],
    "connections": _lower_connections,
    "conv": _lower_convolution,
    "dense": _lower_convolution,
    "dropout": _lower_dropout,
    "global-average-pool": _lower_average_pool,
    "max-pool": _lower_max_pool,
    "multiply": lambda node, context: [StageSpec(Multiply, node, shape=node.shape)],
    "rbf": lambda node, context: [],  # `RbfHead` computes it
    "subsample": _lower_subsample,
}
