"""Assigns offsets in a thread's scratch memory, reusing memory between buffers' live ranges."""

from dataclasses import dataclass

from mnistlm.engine import abi
from mnistlm.engine.ops import Buffer, BufferRef, Task
from mnistlm.engine.target import LANES
from mnistlm.errors import InputError

MEGABYTE = 1 << 20
MAX_SCRATCH_BYTES_PER_LANE = 32 * MEGABYTE
MAX_BATCH_BYTES = (1 << 31) - 1  # of all slots together, since offset tables are int32
# A smaller buffer gets its own memory, so that its `ones_range` is filled once and not every step.
MIN_SHARED_BUFFER_BYTES = 1 << 15


@dataclass
class LiveRange:
    """The indices of the first and the last op of a task that refer to a scratch buffer."""

    task: Task
    first_op: int
    last_op: int

    def overlaps(self, other: "LiveRange") -> bool:
        if self.task is not other.task:
            return False
        return self.first_op <= other.last_op and other.first_op <= self.last_op


def check_memory_limits(scratch_bytes: int, batch_bytes: int) -> None:
    """Raise InputError if a thread's scratch memory or a batch's slots exceed their limit."""
    if scratch_bytes > MAX_SCRATCH_BYTES_PER_LANE * LANES:
        raise InputError(
            f"the net's activations need at least {scratch_bytes / LANES / MEGABYTE:,.1f} MB per "
            f"sample, over the limit of {MAX_SCRATCH_BYTES_PER_LANE // MEGABYTE} MB; use a "
            "smaller input.size or fewer channels (maps)"
        )
    if batch_bytes > MAX_BATCH_BYTES:
        raise InputError(
            f"a batch needs at least {batch_bytes // MEGABYTE:,} MB of memory, over the limit of "
            "2 GB; use a smaller train.batch_size"
        )


def can_share_memory(buffer: Buffer) -> bool:
    """Return whether other buffers may use this buffer's memory outside its live range."""
    return (
        buffer.space == abi.SPACE_SCRATCH
        and not buffer.needs_zeros
        and buffer.size >= MIN_SHARED_BUFFER_BYTES
    )


def compute_live_ranges(tasks: list[Task]) -> dict[Buffer, LiveRange]:
    """Return the live range of each scratch buffer, in order of first use.

    A scratch buffer belongs to a single task, since two tasks may run on different threads.
    """
    live_ranges: dict[Buffer, LiveRange] = {}
    for task in tasks:
        for op_index, op in enumerate(task):
            for argument in op.arguments:
                if type(argument) is not BufferRef or argument.buffer.space != abi.SPACE_SCRATCH:
                    continue
                live_range = live_ranges.get(argument.buffer)
                if live_range is None:
                    live_ranges[argument.buffer] = LiveRange(task, op_index, op_index)
                else:
                    assert live_range.task is task, f"{argument} is used by two tasks"
                    live_range.last_op = op_index
    return live_ranges


def assign_offsets(live_ranges: dict[Buffer, LiveRange]) -> dict[Buffer, int]:
    """Return the byte offset of each scratch buffer.

    Buffers that cannot share memory come first. The others are assigned by first fit, largest
    first: each gets the lowest offset that is free throughout its live range.
    """
    offsets: dict[Buffer, int] = {}
    shared_start = 0
    for buffer in live_ranges:
        if not can_share_memory(buffer):
            offsets[buffer] = shared_start
            shared_start += buffer.size

    shared = sorted(filter(can_share_memory, live_ranges), key=lambda buffer: -buffer.size)
    for index, buffer in enumerate(shared):
        live_range = live_ranges[buffer]
        conflicts = [other for other in shared[:index] if live_range.overlaps(live_ranges[other])]
        offset = shared_start
        for other in sorted(conflicts, key=offsets.__getitem__):
            if offsets[other] < offset + buffer.size:
                offset = max(offset, offsets[other] + other.size)
        offsets[buffer] = offset
    return offsets
