"""Chooses how a batch is split into blocks, and by which algorithm each layer is computed.

The choices depend on shapes and the CPU only. They fix the order of every sum, so results do not
depend on the thread count.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from mnistlm.engine.compiler.backward_pass import BackwardPass
from mnistlm.engine.compiler.ir import Block
from mnistlm.engine.ops import ceil_divide
from mnistlm.engine.target import LANES, get_target
from mnistlm.engine.winograd_matrices import OUTPUT_TILE_SIZES
from mnistlm.spec import INPUT, Net, Node

BATCH_NORM_BLOCK_SIZE = 16  # samples that share statistics: whole vectors on every CPU
MAX_TINY_BATCH_SIZE = 4  # up to this, and to LANES / 2, channels fill the lanes better than samples

# When a block has two groups and not one.
MIN_DENSE_FRACTION = 0.25  # of the connections in dense layers, whose tiles need two groups
MAX_SMALL_BLOCK_SIZE = 16  # samples
MAX_SMALL_LAYER_UNITS = 1 << 16  # a small block of such layers still fits the cache
MAX_LOAD_IMBALANCE = 1.1  # the work of the busier of two threads, relative to blocks of one group

MIN_FULL_TABLE_DENSITY = 0.8  # above it, multiplying the zeros too beats using narrow tiles
MIN_LARGE_LAYER_PARAMETERS = 1 << 17  # above it, the weights do not fit one core's L2 cache
MAX_BATCH_GRADIENT_POSITIONS = 16  # too few output positions to amortize a dot's sum over lanes
MIN_BFLOAT16_FRACTION = 0.5  # of the connections; below it, conversion costs what it saves
MIN_BFLOAT16_CHANNELS = 4  # input channels; operands are pairs of them, so fewer gain little
MAX_SPARSE_INPUT_DENSITY = 0.25  # of nonzero inputs; above it, skipping zeros gains nothing
MIN_SPARSE_INPUT_PANELS = 24  # vectors of units, over which finding the nonzeros is amortized

# Costs, relative to one vector multiply-add of a direct convolution.
SPARSE_FMA_COST = 1.5  # a multiply-add under a sparse connection table, whose tiles are narrow
WINOGRAD_FMA_COST = 1.1  # a multiply-add between the transforms, whose reductions are short
WINOGRAD_TRANSFORM_COST = 6.0  # transforming one vector to or from one point
WINOGRAD_KERNEL_GRADIENT_COST = 12.0  # a vector of weights at one point, once for each block
WINOGRAD_KERNEL_LOAD_COST = 0.3  # a weight at one point, for each sample, in inference


@dataclass(frozen=True)
class CompileOptions:
    """What a program needs of the network."""

    backward_pass: type[BackwardPass] | None = None  # the pass that follows the forward pass
    augment: bool = False
    dropout: bool = False
    batch_norm: bool = False  # normalize with the statistics of each block
    pad_blocks: bool = False  # see `needs_padded_blocks`
    keep_layer_outputs: bool = False  # forbids optimizations that change a layer's own output
    skip_frozen: bool = False  # frozen layers get no weight gradient
    allow_winograd: bool = False  # its relative error is about 1e-6
    direct_forward: bool = False  # `allow_winograd` applies only to the derivative passes
    sparse_input: bool = False  # see `is_input_sparse`
    allow_staging: bool = False  # see `PlanBuilder`
    bfloat16: bool = False


class BatchPartition(NamedTuple):
    """The arguments of `PlanBuilder`."""

    block: Block
    block_count: int
    is_staged: bool


class Schedule(Struct, frozen=True):
    """How one convolution or dense layer is computed."""

    output_size: tuple[int, int]  # the rows and columns of its output that are computed
    winograd_tile: int = 0  # the side of an output tile; 0 for direct convolution
    is_depthwise: bool = False  # it uses the depthwise kernels, and not GEMMs
    is_fully_connected: bool = True  # absent connections are multiplied too, as zeros
    batch_weight_gradient: bool = False  # blocks save x and dy, and not their own weight gradient
    split_by_rows: bool = False  # each task computes some output units for the whole batch
    bfloat16: bool = False


def trains_in_bfloat16(net: Net) -> bool:
    """Resolve `train.precision`.

    "auto" selects bfloat16 if the CPU supports it and direct convolutions are most of the work.
    """
    train = net.spec.train
    if train.precision != "auto":
        return train.precision == "bfloat16"
    if train.asynchronous or train.batch_size <= MAX_TINY_BATCH_SIZE:
        return False
    eligible = sum(node.connection_count for node in net.nodes if _benefits_from_bfloat16(node))
    return eligible >= MIN_BFLOAT16_FRACTION * net.connection_count and get_target().has_bfloat16


def needs_padded_blocks(net: Net, batch_size: int) -> bool:
    """Return whether a batch is too small to supply its own batch normalization statistics.

    The statistics of a few samples depend on those samples, and with one sample the layer is
    instance normalization. The network would learn to rely on that, and no fixed weights could
    reproduce it. Such a batch is therefore padded to a full block with random training samples,
    which contribute to the statistics but have no loss.
    """
    return bool(net.batch_norm_layers) and batch_size < BATCH_NORM_BLOCK_SIZE


def is_input_sparse(net: Net, images: np.ndarray) -> bool:
    """Return whether so few inputs are nonzero for `images` that skipping the others pays."""
    density = np.count_nonzero(images) / (len(images) * net.channels * prod(net.input_size))
    return net.spec.input.range[0] == 0 and bool(density <= MAX_SPARSE_INPUT_DENSITY)


def skips_input_zeros(node: Node, options: CompileOptions, block: Block) -> bool:
    """Return whether `node` is a dense layer on a sparse input, with enough units to gain."""
    is_first_dense = node.layer_type == "dense" and node.inputs == (INPUT,)
    is_wide = node.shape[0] >= MIN_SPARSE_INPUT_PANELS * LANES
    return options.sparse_input and block.samples_in_lanes and is_first_dense and is_wide


def partition_batch(
    net: Net, batch_size: int, batch_norm: bool, allow_staging: bool
) -> BatchPartition:
    """Choose the block layout and the number of blocks for a batch."""
    if batch_norm:
        block = Block(True, ceil_divide(min(batch_size, BATCH_NORM_BLOCK_SIZE), LANES))
        return BatchPartition(block, ceil_divide(batch_size, BATCH_NORM_BLOCK_SIZE), False)
    is_tiny = batch_size <= min(MAX_TINY_BATCH_SIZE, LANES // 2)
    if is_tiny and not any(map(_needs_samples_in_lanes, net.nodes)):
        return BatchPartition(Block(False, batch_size), 1, False)
    vector_count = ceil_divide(batch_size, LANES)
    group_count = _choose_group_count(net, vector_count)
    block_count = ceil_divide(vector_count, group_count)
    # If large dense layers are most of the work, moving activations between cores costs less than
    # having every core read all their weights.
    large_connections = sum(node.connection_count for node in net.nodes if _is_large_dense(node))
    is_staged = allow_staging and block_count > 1 and 2 * large_connections > net.connection_count
    return BatchPartition(Block(True, group_count), block_count, is_staged)


def count_training_blocks(net: Net, batch_size: int) -> int:
    """Return the number of threads that can share a step's forward and backward passes."""
    batch_norm = bool(net.batch_norm_layers)
    return partition_batch(net, batch_size, batch_norm, allow_staging=False).block_count


def _needs_samples_in_lanes(node: Node) -> bool:
    """Return whether the outputs in a vector of channels would have different inputs."""
    if node.wiring or node.has_untied_bias:
        return True
    return node.groups > 1 and not node.is_depthwise


def _choose_group_count(net: Net, vector_count: int) -> int:
    """Return 1 or 2. Two groups give better tiles; one keeps a convolution's block in cache."""
    load_with_one_group = ceil_divide(vector_count, 2)  # in vectors, on the busier of two threads
    load_with_two_groups = 2 * ceil_divide(vector_count, 4)
    if load_with_two_groups > MAX_LOAD_IMBALANCE * load_with_one_group:
        return 1
    max_unit_count = max(prod(node.shape) for node in net.nodes)
    if 2 * LANES <= MAX_SMALL_BLOCK_SIZE and max_unit_count <= MAX_SMALL_LAYER_UNITS:
        return 2
    dense_connections = sum(node.connection_count for node in net.nodes if node.shape[1:] == (1, 1))
    return 2 if dense_connections > MIN_DENSE_FRACTION * net.connection_count else 1


def choose_schedule(
    node: Node, used_size: tuple[int, int], options: CompileOptions, partition: BatchPartition
) -> Schedule:
    """Choose the cheapest schedule for `node`, of whose output `used_size` is read."""
    if node.is_depthwise and not node.has_untied_bias:
        return Schedule(node.shape[1:], is_depthwise=True)
    samples_in_lanes = partition.block.samples_in_lanes
    # Inference uses the same tiles for one image as for many, so that the scores are identical.
    is_inference = not (options.backward_pass or options.dropout)
    if options.allow_winograd and (samples_in_lanes or is_inference):
        tile = _choose_winograd_tile(node, used_size, options, partition.block)
        if tile:
            return Schedule(used_size, winograd_tile=tile)
    is_fully_connected = _is_fully_connected(node)
    return Schedule(
        node.shape[1:],
        is_fully_connected=is_fully_connected,
        batch_weight_gradient=not samples_in_lanes or _prefers_batch_gradient(node, options),
        split_by_rows=partition.is_staged and _is_large_dense(node),
        bfloat16=options.bfloat16 and samples_in_lanes and is_fully_connected,
    )


def _prefers_batch_gradient(node: Node, options: CompileOptions) -> bool:
    if node.groups > 1:
        return False  # that method puts output channels in the lanes
    position_count = prod(node.shape[1:])
    if position_count == 1:
        return True
    if options.backward_pass and options.backward_pass.squares_sample_gradients:
        return False  # a sample's gradient must be summed over positions before it is squared
    return position_count <= MAX_BATCH_GRADIENT_POSITIONS and _is_fully_connected(node)


def _choose_winograd_tile(
    node: Node, used_size: tuple[int, int], options: CompileOptions, block: Block
) -> int:
    """Return the cheapest side of an output tile, or 0 if direct convolution is cheaper."""
    table = node.connection_table
    tiles = _get_winograd_tiles(node)
    if table is None or not tiles:
        return 0
    kernel_side = node.kernel[0]
    if options.backward_pass:
        pass_count = 3  # forward, input gradient and weight gradient
        kernel_cost = table.size * (WINOGRAD_KERNEL_GRADIENT_COST / block.sample_count)
    else:
        pass_count = 1
        kernel_cost = table.size * WINOGRAD_KERNEL_LOAD_COST
    tap_cost = table.size if _is_fully_connected(node) else SPARSE_FMA_COST * table.sum()
    costs: dict[int, float] = {0: pass_count * tap_cost * kernel_side**2 * prod(node.shape[1:])}
    point_cost = WINOGRAD_FMA_COST * table.size + WINOGRAD_TRANSFORM_COST * sum(table.shape)
    for tile in tiles:
        point_count = (tile + kernel_side - 1) ** 2
        tile_count = prod(ceil_divide(length, tile) for length in used_size)
        costs[tile] = point_count * (tile_count * (pass_count * point_cost) + kernel_cost)
    return min(costs, key=costs.__getitem__)


def _get_winograd_tiles(node: Node) -> tuple[int, ...]:
    """Return the sides of the output tiles that `node` could use; none if it is not eligible."""
    height, width = node.kernel
    if node.connection_table is None or height != width or node.stride != (1, 1):
        return ()
    if node.groups > 1 or node.dilation != (1, 1) or node.has_untied_bias:
        return ()
    return tuple(OUTPUT_TILE_SIZES.get(height, ()))


def _benefits_from_bfloat16(node: Node) -> bool:
    """Exclude dense layers, which are memory-bound, and layers where Winograd saves more."""
    is_convolution = node.connection_table is not None and node.shape[1:] != (1, 1)
    if not is_convolution or not _is_fully_connected(node):
        return False
    return node.input_shape[0] >= MIN_BFLOAT16_CHANNELS and not _get_winograd_tiles(node)


def _is_fully_connected(node: Node) -> bool:
    table = node.connection_table
    return table is None or (node.groups == 1 and bool(table.mean() > MIN_FULL_TABLE_DENSITY))


def _is_large_dense(node: Node) -> bool:
    is_dense = node.is_matrix and node.connection_table is None
    return is_dense and node.parameter_count > MIN_LARGE_LAYER_PARAMETERS
