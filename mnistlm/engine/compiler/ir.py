"""The memory layout of activations, and the byte-offset tables that kernels index them with."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.ops import CACHE_LINE_BYTES, SAMPLE_RECORDS, BufferRef, ceil_divide
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.spec import Shape

ALIASING_STRIDE_BYTES = 256  # planes a multiple of this apart would map to few cache sets


def make_offset_table(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """Broadcast two arrays of offsets together, and return int32 [entry, (first, second)]."""
    table = np.empty((*np.broadcast(first, second).shape, 2), np.int32)
    table[..., 0] = first
    table[..., 1] = second
    return table.reshape(-1, 2)


def outer_sum(*offsets: np.ndarray) -> np.ndarray:
    """Return every sum of one element from each array. The result has all their axes, in order."""
    result = offsets[0]
    for addend in offsets[1:]:
        result = np.add.outer(result, addend)
    return result


def split_evenly(items: np.ndarray, target_size: int, multiple: int = 1) -> list[np.ndarray]:
    """Split `items` into near-equal parts of about `target_size`, at multiples of `multiple`."""
    part_count = ceil_divide(len(items), target_size)
    exact_boundaries = np.arange(1, part_count) * len(items) / part_count
    boundaries = np.round(exact_boundaries / multiple).astype(int) * multiple
    return [part for part in np.split(items, boundaries) if len(part)]


def get_sample_record(sample_index: int) -> BufferRef:
    """Return the record (see `abi`) of the block's sample at `sample_index`."""
    return SAMPLE_RECORDS.offset_by(abi.RECORD_BYTES * sample_index)


class Block(Struct, frozen=True):
    """The part of a batch that one task takes through the network.

    Normally the SIMD lanes hold different samples, so that any stride or connection table fills
    every vector, and a group is LANES samples. For batches too small for that, the lanes hold
    different channels, and a group is one sample.
    """

    samples_in_lanes: bool
    group_count: int

    @property
    def samples_per_vector(self) -> int:
        return LANES if self.samples_in_lanes else 1

    @property
    def channels_per_vector(self) -> int:
        return 1 if self.samples_in_lanes else LANES

    @property
    def sample_count(self) -> int:
        return self.group_count * self.samples_per_vector


class SampleRows(NamedTuple):
    """A row-major float32 matrix with one row for each sample of a block."""

    ref: BufferRef
    pitch: int  # bytes between rows; a whole number of vectors
    width: int  # floats in use in a row


@dataclass(frozen=True)
class Tensor:
    """A block's activations, stored as SIMD vectors in the order [plane, group, row, column].

    A plane is one channel if samples are in the lanes, and otherwise LANES channels. One extra
    plane follows the last. In the input of a layer with weights it holds ones, which makes the
    bias an ordinary weight in every pass. All offsets are in bytes from `ref`.
    """

    ref: BufferRef
    shape: Shape  # of one sample: (channels, height, width)
    block: Block

    @property
    def unit_count(self) -> int:
        """The number of values for one sample."""
        return prod(self.shape)

    @property
    def plane_count(self) -> int:
        return ceil_divide(self.shape[0], self.block.channels_per_vector)

    @property
    def group_stride(self) -> int:
        """Bytes between the groups of a plane."""
        return self.shape[1] * self.shape[2] * VECTOR_BYTES

    @property
    def plane_stride(self) -> int:
        """Bytes between planes."""
        stride = self.block.group_count * self.group_stride
        return stride + CACHE_LINE_BYTES if stride % ALIASING_STRIDE_BYTES == 0 else stride

    @property
    def nbytes(self) -> int:
        """The size without the extra plane, which is also that plane's offset."""
        return self.plane_count * self.plane_stride

    def enable_ones_plane(self) -> None:
        """Have the linker fill the extra plane with ones."""
        self.ref.buffer.ones_range = self.ref.offset + self.nbytes, self.plane_stride

    @property
    def channel_offsets(self) -> np.ndarray:
        channels = np.arange(self.shape[0])
        if self.block.samples_in_lanes:
            return channels * self.plane_stride
        return channels // LANES * self.plane_stride + channels % LANES * FLOAT32_BYTES

    @property
    def group_offsets(self) -> np.ndarray:
        return np.arange(self.block.group_count) * self.group_stride

    @property
    def sample_offsets(self) -> np.ndarray:
        lane_offsets = np.arange(self.block.samples_per_vector) * FLOAT32_BYTES
        return outer_sum(self.group_offsets, lane_offsets).ravel()

    @property
    def unit_offsets(self) -> np.ndarray:
        """The offsets of the first sample's values, flattened from [channel, row, column]."""
        return outer_sum(self.channel_offsets, self.get_grid_offsets(self.shape[1:])).ravel()

    def get_grid_offsets(
        self, size: tuple[int, int], stride: tuple[int, int] = (1, 1)
    ) -> np.ndarray:
        """Return offsets [row, column] of a grid of `size` points, `stride` pixels apart."""
        row_starts = np.arange(size[0]) * stride[0] * self.shape[2]
        return outer_sum(row_starts, np.arange(size[1]) * stride[1]) * VECTOR_BYTES

    def get_position_offsets(
        self, size: tuple[int, int], stride: tuple[int, int] = (1, 1)
    ) -> np.ndarray:
        """Return offsets [group, row, column] of that grid in the first plane."""
        return outer_sum(self.group_offsets, self.get_grid_offsets(size, stride))

    def get_vector_offsets(
        self, size: tuple[int, int], stride: tuple[int, int] = (1, 1)
    ) -> np.ndarray:
        """Return offsets [plane, group, row, column] of that grid in every plane."""
        plane_offsets = np.arange(self.plane_count) * self.plane_stride
        return outer_sum(plane_offsets, self.get_position_offsets(size, stride))
