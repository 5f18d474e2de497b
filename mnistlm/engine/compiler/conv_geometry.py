"""The byte offsets of a direct convolution's taps, positions and channels."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.ir import Tensor, make_offset_table, outer_sum
from mnistlm.engine.target import VECTOR_BYTES
from mnistlm.engine.weight_layout import get_output_channel_indices
from mnistlm.spec import Node


class ChannelBlock(NamedTuple):
    """Output channels that are all connected to all of some input channels."""

    outputs: np.ndarray
    inputs: np.ndarray


class RowBand(NamedTuple):
    """Input rows whose gradients are sums over the same kernel rows."""

    kernel_rows: slice  # that index the result
    columns: np.ndarray  # [position, (offset in dy, offset in dx)]
    weight_shifts: np.ndarray  # for each kernel row in the sum, bytes to add in the weights
    dy_shifts: np.ndarray  # and in dy


class ConvGeometry:
    """A tap is one input of a window. A position is one window.

    Attributes, in bytes:
        x_taps, weight_taps: [input channel, kernel row, kernel column]
        weight_channels: [output channel]
        x_positions, y_positions: [group, output row, output column]
    """

    def __init__(self, x: Tensor, y: Tensor, node: Node, is_fully_connected: bool) -> None:
        self.x = x
        self.node = node
        self.connection_table = None if is_fully_connected else _expand_groups(node)
        self.x_taps = outer_sum(x.channel_offsets, x.get_grid_offsets(node.kernel, node.dilation))
        tap_count = self.x_taps.size // node.groups  # of one output channel
        tap_indices = np.arange(self.x_taps.size) % tap_count
        self.weight_taps = tap_indices.reshape(self.x_taps.shape) * VECTOR_BYTES
        self.weight_channels = FLOAT32_BYTES * get_output_channel_indices(node.shape[0], tap_count)
        self.x_positions = x.get_position_offsets(node.shape[1:], node.stride)
        self.y_positions = y.get_position_offsets(node.shape[1:])

    @property
    def bias_tap(self) -> np.ndarray:
        """[1, (offset of the bias in the weights, offset of the ones in x)]"""
        return make_offset_table(self.weight_taps.max() + VECTOR_BYTES, self.x.nbytes)

    def get_taps(self, input_channels: np.ndarray, with_bias: bool = True) -> np.ndarray:
        """Return [tap, (offset in the weights, offset in x)] for `input_channels`."""
        taps = make_offset_table(self.weight_taps[input_channels], self.x_taps[input_channels])
        return np.vstack([taps, self.bias_tap]) if with_bias else taps

    def partition_outputs(self, panel_width: int) -> list[ChannelBlock]:
        """Cover the connection table with blocks, so that each output is in exactly one.

        An output stands for the `panel_width` channels that start at it.
        """
        panel_starts = np.arange(0, self.node.shape[0], panel_width)
        if self.connection_table is None:
            return [ChannelBlock(panel_starts, np.arange(self.x.shape[0]))]
        table = np.logical_or.reduceat(self.connection_table, panel_starts)
        return [
            ChannelBlock(panel_starts[panels], inputs)
            for panels, inputs in _group_equal_rows(table)
        ]

    def partition_inputs(self, panel_width: int) -> list[ChannelBlock]:
        """As `partition_outputs`, but each connected input channel is in exactly one block."""
        if self.connection_table is None:
            return self.partition_outputs(panel_width)
        panel_starts = np.arange(0, self.node.shape[0], panel_width)
        table = np.logical_or.reduceat(self.connection_table, panel_starts)
        return [
            ChannelBlock(panel_starts[panels], inputs)
            for inputs, panels in _group_equal_rows(table.T)
            if len(panels)
        ]

    @property
    def windows_overlap(self) -> bool:
        """Whether some input can be in more than one window."""
        axes = zip(self.node.window_size, self.node.stride, self.node.shape[1:], strict=True)
        return any(kernel > stride and window_count > 1 for kernel, stride, window_count in axes)

    def iter_row_bands(self) -> Iterator[RowBand]:
        """Split the input gradient into products that need no zero padding of dy.

        Horizontally, each output column is scattered to the inputs of its window. Vertically,
        each input row gathers from the kernel rows that reach it, which lengthens the reduction.
        """
        kernel_height, kernel_width = self.node.kernel
        stride = self.node.stride[0]
        output_height, output_width = self.node.shape[1:]
        if output_height == 1 or kernel_height <= stride or self.node.dilation[0] > 1:
            columns = make_offset_table(self.y_positions, self.x_positions)
            yield RowBand(slice(None), columns, np.zeros(1, int), np.zeros(1, int))
            return
        # By (first kernel row, kernel row count): the last output row that reads each input row.
        bands = defaultdict(list)
        for input_row in range(self.x.shape[1]):
            first_output = max((input_row - kernel_height) // stride + 1, 0)
            last_output = min(input_row // stride, output_height - 1)
            if first_output <= last_output:
                key = input_row - last_output * stride, last_output - first_output + 1
                bands[key].append(last_output)
        for (kernel_row, row_count), output_rows in bands.items():
            steps = np.arange(row_count)
            yield RowBand(
                slice(kernel_row, kernel_row + 1),
                make_offset_table(
                    self.y_positions[:, output_rows], self.x_positions[:, output_rows]
                ),
                weight_shifts=steps * stride * kernel_width * VECTOR_BYTES,
                dy_shifts=-steps * output_width * VECTOR_BYTES,
            )


def _expand_groups(node: Node) -> np.ndarray | None:
    """Return the connection table over all input channels: block diagonal if there are groups."""
    if node.groups == 1:
        return node.connection_table
    return np.kron(
        np.eye(node.groups, dtype=bool), np.asarray(node.connection_table)[:: node.groups]
    )


def _group_equal_rows(table: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (row indices, indices of their true columns) for each set of equal rows."""
    groups = defaultdict(list)
    for index, row in enumerate(table):
        groups[row.tobytes()].append(index)
    return [(np.array(rows), np.flatnonzero(table[rows[0]])) for rows in groups.values()]
