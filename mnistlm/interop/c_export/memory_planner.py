"""The layout of activation buffers, and their offsets in one workspace."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from mnistlm.interop.c_export.arithmetic import Encoding
from mnistlm.interop.c_export.syntax import Expression, Statements, format_index, format_loop
from mnistlm.spec import Padding, Shape

ELEMENT_BYTES = {"uint8_t": 1, "int16_t": 2, "int32_t": 4, "float": 4}
ALIGNMENT_BYTES = 4


def align_size(byte_count: int) -> int:
    """Round up to a multiple of ALIGNMENT_BYTES."""
    return byte_count + -byte_count % ALIGNMENT_BYTES


@dataclass(frozen=True)
class Buffer:
    """A layer's output as [row, column, channel], with the padding that its consumers need."""

    shape: Shape  # (channels, height, width), without the padding
    encoding: Encoding
    padding: Padding
    is_channels_first: bool = False  # only for the scores, whose order is that of the classes

    @property
    def strides(self) -> tuple[int, int, int]:
        """Elements between consecutive channels, rows and columns."""
        channels, height, width = self.shape
        if self.is_channels_first:
            return height * width, width, 1
        return 1, (self.padding.left + width + self.padding.right) * channels, channels

    @property
    def element_count(self) -> int:
        if self.is_channels_first:
            return prod(self.shape)
        return (self.padding.top + self.shape[1] + self.padding.bottom) * self.strides[1]

    @property
    def byte_count(self) -> int:
        return align_size(self.element_count * ELEMENT_BYTES[self.encoding.c_type])

    def format_offset(self, channel: Expression, row: Expression, column: Expression) -> Expression:
        """Return an element's index. A negative row or column lies in the padding."""
        channel_stride, row_stride, column_stride = self.strides
        origin = self.padding.top * row_stride + self.padding.left * column_stride
        terms = (row, row_stride), (column, column_stride), (channel, channel_stride)
        return format_index(*terms, constant=origin)

    def generate_padding_fill(self, pointer: str) -> Statements:
        """Return statements that fill a padded buffer with zeros, before its interior is set."""
        if not any(self.padding):
            return []
        zero = self.encoding.zero_point
        return format_loop("i", range(self.element_count), lambda i: [f"{pointer}[{i}] = {zero};"])


class LiveRange(NamedTuple):
    """A block of the workspace that is in use from one step to another, both included."""

    name: str
    byte_count: int
    first_step: int
    last_step: int


class WorkspacePlan(NamedTuple):
    """Byte offsets by block name, and the workspace's size."""

    offsets: dict[str, int]
    byte_count: int


class _Allocation(NamedTuple):
    live_range: LiveRange
    side: int  # 0 for the workspace's start, 1 for its end
    start: int  # bytes from that side

    @property
    def stop(self) -> int:
        return self.start + self.live_range.byte_count


def plan_workspace(live_ranges: list[LiveRange]) -> WorkspacePlan:
    """Assign offsets by first fit, to blocks that are sorted by `first_step`.

    Steps allocate from the two ends of the workspace in turn, which is optimal for a chain.
    """
    allocations: list[_Allocation] = []
    total_bytes = 0
    for block in live_ranges:
        side = block.first_step % 2
        live = [other for other in allocations if other.live_range.last_step >= block.first_step]
        start = 0
        for other in sorted(live, key=lambda other: other.start):
            if other.side == side and other.start < start + block.byte_count:
                start = other.stop
        allocations.append(_Allocation(block, side, start))
        opposite_bytes = max((other.stop for other in live if other.side != side), default=0)
        total_bytes = max(total_bytes, allocations[-1].stop + opposite_bytes)
    offsets = {
        each.live_range.name: total_bytes - each.stop if each.side else each.start
        for each in allocations
    }
    return WorkspacePlan(offsets, total_bytes)
