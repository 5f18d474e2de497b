"""The shapes of a network's Kronecker factors, and their layout in one float32 buffer.

The weights of a convolution or dense layer are viewed as a tensor whose first axis is the output
channel, and whose other axes split the inputs of one output. Each axis has one symmetric factor.
A long axis has a block-diagonal factor, which is stored as [block, row, column]; a last block that
is smaller than the others is padded with zeros. The shapes do not depend on the CPU.
"""

from collections.abc import Iterable
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from mnistlm.engine.ops import aligned_zeros, ceil_divide, round_up
from mnistlm.engine.target import LANES
from mnistlm.engine.weight_layout import Region, Tensors
from mnistlm.spec import Net, Node

MAX_TAP_AXIS_SIZE = 32  # a larger window has one factor for its rows and one for its columns

# For training. Block sizes are powers of two, so that they are whole vectors on every CPU.
MAX_TRAINING_BLOCK_SIZE = 256
MIN_TRAINING_BLOCK_SIZE = 32
MAX_TRAINING_JOINT_FAN_IN = 32
MAX_TRAINING_COST_FRACTION = 0.04  # of the multiply-adds of a batch's forward and backward passes
PASSES_PER_STEP = 3  # forward, input gradient and weight gradient


class Factor(NamedTuple):
    """The shape of one axis's factor."""

    name: str  # LAYER.AXIS, where AXIS is "output", "input", "channel", "tap", "row" or "column"
    size: int  # the length of the axis
    block_size: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """(block count, block size, block size)"""
        return ceil_divide(self.size, self.block_size), self.block_size, self.block_size

    @property
    def blocks(self) -> list[np.ndarray]:
        """The indices along the axis that each block covers."""
        return np.split(np.arange(self.size), range(self.block_size, self.size, self.block_size))

    def get_group_mask(self, group_count: int) -> np.ndarray:
        """Return bool of `shape`: whether a row and a column are in the same equal group."""
        indices = np.arange(prod(self.shape[:2])).reshape(self.shape[:2])
        groups = indices // (self.size // group_count)
        return groups[:, :, None] == groups[:, None, :]

    def normalize(self, blocks: np.ndarray) -> np.ndarray:
        """Scale a value of this factor to a mean diagonal of 1, unless it is zero."""
        mean_diagonal = np.trace(blocks, axis1=1, axis2=2).sum() / self.size
        return blocks / (mean_diagonal or 1)


class LayerFactors(Struct, frozen=True):
    """One layer's factors, in the order of the axes."""

    output: Factor
    inputs: tuple[Factor, ...]

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.output, *self.inputs

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The shape in which the weights are viewed."""
        return tuple(factor.size for factor in self.factors)

    @property
    def multiply_add_count(self) -> int:
        """The cost of multiplying a gradient by every factor."""
        return prod(self.weight_shape) * sum(factor.block_size for factor in self.factors)

    @property
    def max_block_size(self) -> int:
        return max(factor.block_size for factor in self.factors)


def plan_layer_factors(node: Node, max_block_size: int, max_joint_fan_in: int) -> LayerFactors:
    """Choose the axes of a convolution or dense layer.

    If an output has at most `max_joint_fan_in` inputs, they are a single axis.
    """
    output_count, *input_shape = node.tensor_shapes[f"{node.name}.weight"]
    fan_in = prod(input_shape)
    height, width = node.kernel
    channel_count = fan_in // (height * width)
    if height * width <= MAX_TAP_AXIS_SIZE:
        sizes = {"channel": channel_count, "tap": height * width}
    else:
        sizes = {"channel": channel_count, "row": height, "column": width}
    sizes = {axis: size for axis, size in sizes.items() if size > 1}
    if fan_in <= max_joint_fan_in or len(sizes) <= 1:
        sizes = {"input": fan_in}

    def make_factor(axis: str, size: int) -> Factor:
        return Factor(f"{node.name}.{axis}", size, min(size, max_block_size))

    inputs = tuple(make_factor(axis, size) for axis, size in sizes.items())
    return LayerFactors(make_factor("output", output_count), inputs)


def plan_training_factors(net: Net) -> dict[str, LayerFactors]:
    """Return the factors of each convolution and dense layer that is not frozen, by layer name.

    The blocks of the costliest layer are halved until all the products are cheap beside a step.
    """
    nodes = {node.name: node for node in net.nodes if node.is_matrix and not node.frozen}
    block_sizes = dict.fromkeys(nodes, MAX_TRAINING_BLOCK_SIZE)

    def plan_layer(name: str) -> LayerFactors:
        return plan_layer_factors(nodes[name], block_sizes[name], MAX_TRAINING_JOINT_FAN_IN)

    layers = {name: plan_layer(name) for name in nodes}
    step_cost = PASSES_PER_STEP * net.spec.train.batch_size * net.connection_count
    max_cost = MAX_TRAINING_COST_FRACTION * step_cost
    while sum(layer.multiply_add_count for layer in layers.values()) > max_cost:
        reducible = [
            name for name, layer in layers.items() if layer.max_block_size > MIN_TRAINING_BLOCK_SIZE
        ]
        if not reducible:
            break
        costliest = max(reducible, key=lambda name: layers[name].multiply_add_count)
        block_sizes[costliest] //= 2
        layers[costliest] = plan_layer(costliest)
    return layers


def list_factors(layers: Iterable[LayerFactors]) -> list[Factor]:
    return [factor for layer in layers for factor in layer.factors]


class FactorLayout:
    """A buffer that holds every factor, with each row padded to whole vectors.

    Attributes:
        layers: The shapes of the factors, by layer name.
        regions: Each factor's part of `buffer`, by factor name.
        buffer: float32 [value], initially zeros.
    """

    def __init__(self, layers: dict[str, LayerFactors]) -> None:
        self.layers = layers
        self._factors = list_factors(layers.values())
        self.regions: dict[str, Region] = {}
        end = 0
        for factor in self._factors:
            size = prod(factor.shape[:2]) * get_row_length(factor)
            self.regions[factor.name] = Region(end, size, {}, np.zeros(size // LANES, bool))
            end += size
        self.buffer = aligned_zeros(end)

    def pack(self, factors: Tensors) -> None:
        """Write the factors to `buffer`. A missing one is zero."""
        for factor in self._factors:
            self._get_view(factor)[:] = factors.get(factor.name, 0)

    def unpack(self) -> Tensors:
        """Return a copy of each factor in `buffer`."""
        return {factor.name: self._get_view(factor).copy() for factor in self._factors}

    def _get_view(self, factor: Factor) -> np.ndarray:
        region = self.regions[factor.name]
        padded = self.buffer[region.start :][: region.size].reshape(*factor.shape[:2], -1)
        return padded[:, :, : factor.block_size]


def get_row_length(factor: Factor) -> int:
    """Return the floats between the rows of a factor in a `FactorLayout`."""
    return round_up(factor.block_size, LANES)
