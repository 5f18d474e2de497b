"""Kernels for convolutions and dense layers, and the choice among them.

A dense layer is a convolution whose kernel is its whole input. Weights are rearranged to
[filter, kernel row, kernel column, channel], the order of the input buffer.
"""

from dataclasses import dataclass
from functools import cached_property
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from mnistlm.interop.c_export import dot_product
from mnistlm.interop.c_export.constants import (
    PACKED_BIT_WIDTHS,
    ConstantPool,
    ElementReader,
    count_bits_per_element,
    get_narrowest_dtype,
)
from mnistlm.interop.c_export.dot_product import INPUTS_PER_WORD
from mnistlm.interop.c_export.memory_planner import Buffer
from mnistlm.interop.c_export.steps import Kernel, Step
from mnistlm.interop.c_export.syntax import (
    Expression,
    Statements,
    format_block,
    format_index,
    format_loop,
    format_sum,
)
from mnistlm.models.operations import Operation

# Limits that keep a tile's sums in the 14 registers of a Cortex-M.
MAX_TILE_FILTERS = 6
MAX_TILE_COLUMNS = 6
MAX_CHUNK_LENGTH = 64  # inputs whose weights a dense layer unpacks at a time
GAP_BIT_WIDTHS = (2, 4, 8, 16)
MAX_SPARSE_COST_RATIO = 0.65  # of the dense estimate; at -Os sparse loops take up to 1.45× theirs
# Estimated Cortex-M4 instructions.
DOT_CALL_INSTRUCTIONS = 22
DOT_ROW_INSTRUCTIONS = 8
SUM_TRANSFER_INSTRUCTIONS = 1.5  # to load and store one filter's sum around a call
UNPACK_INSTRUCTIONS_PER_WEIGHT = 2.0
PACKED_READ_INSTRUCTIONS = 7  # to extract a field of 2 or 4 bits


@dataclass(frozen=True)
class Convolution:
    """A convolution or dense layer, with the buffer that it reads."""

    step: Step
    operation: Operation
    input: Buffer
    value_type: str

    @cached_property
    def weights(self) -> np.ndarray:
        """[filter, window row, window column, channel], with zeros for groups and dilation."""
        node = self.operation.node
        stored = self.operation.weights.transpose(0, 2, 3, 1)
        if node.groups == 1 and node.dilation == (1, 1):
            return stored
        weights = np.zeros((len(stored), *node.window_size, node.input_shape[0]), stored.dtype)
        taps = weights[:, :: node.dilation[0], :: node.dilation[1]]
        groups = zip(np.split(taps, node.groups), np.split(stored, node.groups), strict=True)
        for index, (group_taps, group_weights) in enumerate(groups):
            np.split(group_taps, node.groups, axis=3)[index][...] = group_weights
        return weights

    @cached_property
    def biases(self) -> np.ndarray:
        """[filter], with the correction for the input's zero point, but no untied biases."""
        correction = self.input.encoding.zero_point * self.weights.sum(axis=(1, 2, 3))
        has_filter_biases = len(self.operation.bias) == len(self.weights)
        bias = self.operation.bias if has_filter_biases else 0
        return (bias - correction).astype(self.weights.dtype)

    @property
    def position_count(self) -> int:
        """How many positions are computed, which fused pooling may reduce."""
        if self.step.pooling:
            return prod(self.step.pooling.node.shape[1:]) * prod(self.step.pooling.node.kernel)
        return prod(self.operation.node.shape[1:])

    def format_window(self, channel: Expression, row: Expression, column: Expression) -> str:
        """Return a pointer to the first input of the window at an output position."""
        node = self.operation.node
        padding = node.padding
        _, row_stride, column_stride = self.input.strides
        corner = self.input.format_offset(0, -padding.top, -padding.left)
        terms = (row, node.stride[0] * row_stride), (column, node.stride[1] * column_stride)
        return format_sum(("input", 1), *terms, (channel, 1), (corner, 1))

    def get_tap_offsets(self) -> np.ndarray:
        """Return [kernel row, kernel column, channel]: each input's offset within a window."""
        rows, columns, channels = np.indices(self.weights.shape[1:])
        _, row_stride, column_stride = self.input.strides
        return np.asarray(rows * row_stride + columns * column_stride + channels)


def generate_convolution_kernels(
    conv: Convolution, constants: ConstantPool, max_scratch_bytes: int
) -> list[Kernel]:
    """Return kernels that cover all filters. Sparse storage is used if smaller and faster."""
    read_bias = constants.add("biases", conv.biases)
    if _is_depthwise(conv.weights):
        return [_generate_depthwise_kernel(conv, constants, read_bias)]
    windows = DenseWindows.from_convolution(conv)
    tile_filters = windows.select_tile_filters(max_scratch_bytes)
    max_instructions = MAX_SPARSE_COST_RATIO * windows.estimate_instructions(tile_filters)
    sparse = select_sparse_weights(conv, windows.bit_count, max_instructions)
    if sparse:
        return [_generate_sparse_kernel(conv, sparse, constants, read_bias)]
    return [
        _generate_dense_kernel(windows, channels, constants, read_bias)
        for channels in _split_filters(len(conv.weights), tile_filters)
    ]


def _split_filters(filter_count: int, tile_filters: int) -> list[range]:
    """Return the range of whole tiles, and that of any smaller last tile."""
    remainder = filter_count % tile_filters
    whole_tiles = range(0, filter_count - remainder, tile_filters)
    if not remainder:
        return [whole_tiles]
    return [whole_tiles, range(whole_tiles.stop, filter_count, remainder)]


@dataclass(frozen=True)
class DenseWindows:
    """A convolution's weights, cut into the runs of consecutive inputs that `dot` reads."""

    conv: Convolution
    weights: np.ndarray  # [filter, run, input], padded with zeros
    run_stride: int  # elements from one run's start to the next
    overread: int  # padded elements after the last run

    @classmethod
    def from_convolution(cls, conv: Convolution) -> "DenseWindows":
        filter_count, kernel_height = conv.weights.shape[:2]
        weights = conv.weights.reshape(filter_count, kernel_height, -1)
        run_stride = conv.input.strides[1]
        is_packed = conv.input.encoding.c_type == "uint8_t"
        multiple = INPUTS_PER_WORD if is_packed else 1
        if kernel_height > 1 and weights.shape[2] != run_stride:
            overread = -weights.shape[2] % multiple
            return cls(conv, np.pad(weights, [(0, 0), (0, 0), (0, overread)]), run_stride, overread)
        # The window is contiguous. At a single position it is cut into chunks, to limit scratch.
        input_count = weights[0].size
        is_chunked = is_packed and conv.position_count == 1
        run_count = ceil(input_count / MAX_CHUNK_LENGTH) if is_chunked else 1
        run_length = ceil(input_count / run_count / multiple) * multiple
        overread = run_count * run_length - input_count
        weights = np.pad(weights.reshape(filter_count, -1), [(0, 0), (0, overread)])
        return cls(conv, weights.reshape(filter_count, run_count, run_length), run_length, overread)

    @property
    def is_packed(self) -> bool:
        """Whether weights are unpacked to scratch memory, or else read directly."""
        return self.conv.input.encoding.c_type == "uint8_t"

    @property
    def unpacks_each_run(self) -> bool:
        """At one position no weight is used twice, so scratch need hold only one run."""
        return self.is_packed and self.conv.position_count == 1

    @cached_property
    def bits_per_weight(self) -> int:
        if self.is_packed:
            return dot_product.get_weight_bit_width(self.weights)
        return 8 * get_narrowest_dtype(self.weights).itemsize

    @property
    def bit_count(self) -> int:
        return self.weights.size * self.bits_per_weight

    def count_scratch_bytes(self, tile_filters: int) -> int:
        """Return the size of a tile's unpacked int16 weights."""
        if not self.is_packed:
            return 0
        _, run_count, run_length = self.weights.shape
        weight_count = tile_filters * run_length * (1 if self.unpacks_each_run else run_count)
        weights_per_word = dot_product.WORD_BITS // self.bits_per_weight
        return 2 * ceil(weight_count / weights_per_word) * weights_per_word

    def estimate_tile_instructions(self, tile_filters: int) -> float:
        """Estimate the dot products of one tile, without unpacking."""
        _, run_count, run_length = self.weights.shape
        if self.is_packed:
            run = run_length / INPUTS_PER_WORD * (5 + 3 * tile_filters)
        else:
            run = run_length * (4 + 2 * tile_filters)
        call = DOT_CALL_INSTRUCTIONS + SUM_TRANSFER_INSTRUCTIONS * tile_filters
        call_count = run_count if self.unpacks_each_run else 1
        return call_count * call + run_count * (run + DOT_ROW_INSTRUCTIONS)

    def estimate_unpack_instructions(self, filter_count: int) -> float:
        weight_count = filter_count * self.weights[0].size
        return UNPACK_INSTRUCTIONS_PER_WEIGHT * weight_count if self.is_packed else 0

    def estimate_instructions(self, tile_filters: int) -> float:
        """Estimate the whole layer."""
        per_position = sum(
            len(channels) * self.estimate_tile_instructions(channels.step)
            for channels in _split_filters(len(self.weights), tile_filters)
        )
        unpacking = self.estimate_unpack_instructions(len(self.weights))
        return per_position * self.conv.position_count + unpacking

    def select_tile_filters(self, max_scratch_bytes: int) -> int:
        """Return the fastest tile size whose scratch fits, or 1 if none does."""
        candidates = [
            count
            for count in range(1, min(MAX_TILE_FILTERS, len(self.weights)) + 1)
            if self.count_scratch_bytes(count) <= max_scratch_bytes
        ]
        return min(candidates, key=self.estimate_instructions, default=1)


def _generate_dense_kernel(
    windows: DenseWindows, channels: range, constants: ConstantPool, read_bias: ElementReader
) -> Kernel:
    conv, tile_filters = windows.conv, channels.step
    _, run_count, run_length = windows.weights.shape
    tiles = windows.weights[channels.start : channels.stop]
    tiles = tiles.reshape(len(channels), tile_filters, run_count, run_length)
    if windows.is_packed:
        blocks: np.ndarray = tiles.swapaxes(1, 2) if windows.unpacks_each_run else tiles
        block_length = run_length if windows.unpacks_each_run else run_count * run_length
        blocks = blocks.reshape(-1, tile_filters, block_length)
        stored = dot_product.pack_weights(blocks, windows.bits_per_weight)
        dot = dot_product.generate_packed_dot_function(tile_filters)
        unpack = dot_product.generate_unpack_function(windows.bits_per_weight)
        functions = [unpack, dot]
    else:
        dtype = get_narrowest_dtype(windows.weights)
        stored = tiles.transpose(0, 2, 3, 1).reshape(len(channels), -1).astype(dtype)
        input_type = conv.input.encoding.c_type
        dot = dot_product.generate_direct_dot_function(
            tile_filters, input_type, dtype, conv.value_type
        )
        functions = [dot]
    array = constants.define_array("last_weights" if channels.start else "weights", stored)
    block_size = stored.shape[1]

    def format_weights(channel: Expression, run: Expression = 0) -> str:
        """Return a pointer to the stored weights of a tile, or of one of its runs."""
        tile = 0 if isinstance(channel, int) else f"{channel} / {tile_filters}"
        return format_sum((array, 1), (tile, stored.size // len(channels)), (run, block_size))

    def generate_setup(channel: Expression) -> Statements:
        def generate_bias(index: Expression) -> Statements:
            return [f"biases[{index}] = {read_bias(format_index((channel, 1), (index, 1)))};"]

        statements = [f"{conv.value_type} biases[{tile_filters}];"]
        statements += format_loop("i", range(tile_filters), generate_bias)
        if windows.is_packed and not windows.unpacks_each_run:
            statements.append(f"{unpack.name}({format_weights(channel)}, {block_size}, scratch);")
        return statements

    def generate_tile(channel: Expression, row: Expression, column: Expression) -> Statements:
        window = conv.format_window(0, row, column)
        if not windows.unpacks_each_run:
            weights = "scratch" if windows.is_packed else format_weights(channel)
            runs = f"{run_count}, {run_length}, {windows.run_stride - run_length}"
            return [f"{dot.name}({window}, {weights}, biases, sums, {runs});"]

        def generate_run(run: Expression) -> Statements:
            start = format_sum((window, 1), (run, windows.run_stride))
            initial = "biases" if run == 0 else f"{run} ? sums : biases"
            return [
                f"{unpack.name}({format_weights(channel, run)}, {block_size}, scratch);",
                f"{dot.name}({start}, scratch, {initial}, sums, 1, {run_length}, 0);",
            ]

        return format_loop("run", range(run_count), generate_run)

    return Kernel(
        channels,
        generate_tile,
        windows.estimate_tile_instructions(tile_filters),
        generate_setup,
        windows.estimate_unpack_instructions(tile_filters),
        scratch_bytes=windows.count_scratch_bytes(tile_filters),
        overread_bytes=windows.overread,
        functions=functions,
    )


def _is_depthwise(weights: np.ndarray) -> bool:
    """Whether there are several channels, and each filter reads only the one of its own index."""
    is_connected = weights.any(axis=(1, 2))
    filter_count, channel_count = is_connected.shape
    if filter_count != channel_count or filter_count == 1:
        return False
    return not (is_connected & ~np.eye(filter_count, dtype=bool)).any()


def _generate_depthwise_kernel(
    conv: Convolution, constants: ConstantPool, read_bias: ElementReader
) -> Kernel:
    """Keep one channel's weights in local variables, and unroll its window."""
    weights = np.einsum("cyxc->cyx", conv.weights).reshape(len(conv.weights), -1)
    is_used = weights.any(axis=0)
    offsets = conv.get_tap_offsets()[..., 0].ravel()[is_used].tolist()
    read_weight = constants.add("weights", weights[:, is_used], allow_packing=True)

    def generate_setup(channel: Expression) -> Statements:
        statements = [f"const {conv.value_type} bias = {read_bias(channel)};"]
        for tap in range(len(offsets)):
            weight = read_weight(format_index((channel, len(offsets)), constant=tap))
            statements.append(f"const {conv.value_type} w{tap} = {weight};")
        return statements

    def generate_tile(channel: Expression, row: Expression, column: Expression) -> Statements:
        window = conv.format_window(channel, row, column)
        pointer = [f"const {conv.input.encoding.c_type} *x = {window};"] if offsets else []
        products = [f"sums[0] += w{tap} * x[{offset}];" for tap, offset in enumerate(offsets)]
        return [*pointer, "sums[0] = bias;", *products]

    tap_count = len(offsets)
    return Kernel(range(len(weights)), generate_tile, 3 * tap_count, generate_setup, 2 * tap_count)


class SparseWeights(NamedTuple):
    """Nonzero weights in compressed sparse rows, with delta-encoded input offsets."""

    starts: np.ndarray  # [filter + 1]: the index of each filter's first entry
    gaps: np.ndarray  # [entry]: its offset in the window, less that of the entry before, less 1
    weights: np.ndarray  # [entry]

    @property
    def bit_count(self) -> int:
        return sum(array.size * count_bits_per_element(array) for array in self)

    def estimate_tile_instructions(self, column_count: int) -> float:
        """Estimate one filter of average length at `column_count` positions."""
        per_entry = 5 + 2 * column_count
        for array in self.gaps, self.weights:
            is_packed = count_bits_per_element(array) in PACKED_BIT_WIDTHS
            per_entry += PACKED_READ_INSTRUCTIONS if is_packed else 1
        return 10 + 2 * column_count + per_entry * len(self.weights) / (len(self.starts) - 1)


def select_sparse_weights(
    conv: Convolution, max_bit_count: int, max_instructions: float
) -> SparseWeights | None:
    """Return the smallest encoding that is within both limits, or None."""
    column_count = _select_tile_columns(conv.step)
    tile_count = len(conv.weights) * conv.position_count / column_count
    min_tile_instructions = (5 + 2 * column_count) * np.count_nonzero(conv.weights)
    if min_tile_instructions * conv.position_count / column_count > max_instructions:
        return None
    weights = conv.weights.reshape(len(conv.weights), -1)
    offsets = conv.get_tap_offsets().ravel()
    candidates = [
        sparse
        for sparse in (_encode_sparse_weights(weights, offsets, bits) for bits in GAP_BIT_WIDTHS)
        if sparse.bit_count < max_bit_count
        and tile_count * sparse.estimate_tile_instructions(column_count) <= max_instructions
    ]
    return min(candidates, key=lambda sparse: sparse.bit_count, default=None)


def _encode_sparse_weights(
    weights: np.ndarray, offsets: np.ndarray, gap_bits: int
) -> SparseWeights:
    """Encode [filter, tap]. A gap that exceeds `gap_bits` is bridged by entries of weight zero."""
    filters, taps = np.nonzero(weights)
    is_first = np.diff(filters, prepend=-1) > 0
    gaps = offsets[taps] - np.where(is_first, -1, np.roll(offsets[taps], 1)) - 1
    filler_counts, last_gaps = np.divmod(gaps, 1 << gap_bits)
    entry_indices = (filler_counts + 1).cumsum() - 1
    entry_count = len(taps) + int(filler_counts.sum())
    entry_gaps = np.full(entry_count, (1 << gap_bits) - 1)
    entry_gaps[entry_indices] = last_gaps
    entry_weights = np.zeros(entry_count, weights.dtype)
    entry_weights[entry_indices] = weights[filters, taps]
    row_lengths = np.bincount(filters, filler_counts + 1, len(weights)).astype(int)
    return SparseWeights(np.concatenate([[0], row_lengths.cumsum()]), entry_gaps, entry_weights)


def _select_tile_columns(step: Step) -> int:
    """Return the largest divisor of the output's width that fits a tile."""
    width = step.nodes[-1].shape[2]
    return max(count for count in range(1, MAX_TILE_COLUMNS + 1) if width % count == 0)


def _generate_sparse_kernel(
    conv: Convolution, sparse: SparseWeights, constants: ConstantPool, read_bias: ElementReader
) -> Kernel:
    """Apply each stored weight to several output columns, to amortize its decoding."""
    read_start = constants.add("starts", sparse.starts)
    read_gap = constants.add("gaps", sparse.gaps, allow_packing=True)
    read_weight = constants.add("weights", sparse.weights, allow_packing=True)
    columns = range(_select_tile_columns(conv.step))
    column_stride = conv.input.strides[2] * prod(node.stride[1] for node in conv.step.nodes)

    def generate_setup(channel: Expression) -> Statements:
        return [
            f"const {conv.value_type} bias = {read_bias(channel)};",
            f"const int32_t start = {read_start(channel)};",
            f"const int32_t stop = {read_start(format_index((channel, 1), constant=1))};",
        ]

    def generate_tile(channel: Expression, row: Expression, column: Expression) -> Statements:
        entry = [
            f"{conv.value_type} weight = {read_weight('i')};",
            f"x += {read_gap('i')};",
            *(f"sum{index} += weight * x[{index * column_stride}];" for index in columns),
            "x++;",
        ]
        return [
            f"const {conv.input.encoding.c_type} *x = {conv.format_window(0, row, column)};",
            f"{conv.value_type} {', '.join(f'sum{index} = bias' for index in columns)};",
            *format_block("for (int32_t i = start; i < stop; i++)", entry),
            *(f"sums[{index}] = sum{index};" for index in columns),
        ]

    return Kernel(
        range(len(conv.weights)),
        generate_tile,
        sparse.estimate_tile_instructions(len(columns)),
        generate_setup,
        column_count=len(columns),
    )
