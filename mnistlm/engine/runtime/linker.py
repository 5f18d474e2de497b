"""Encodes a plan's symbolic ops as the int64 tables that the scheduler reads (see `abi`)."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.ops import Argument, Buffer, BufferRef, ExecutionPlan, Op, Task
from mnistlm.engine.runtime.kernel_cache import get_kernel
from mnistlm.engine.runtime.memory_planner import (
    assign_offsets,
    can_share_memory,
    check_memory_limits,
    compute_live_ranges,
)


class TaskTable(NamedTuple):
    tasks: np.ndarray  # int64 [task, abi.TASK_FIELD_COUNT]
    phase_starts: np.ndarray  # int64 [phase + 1]: each phase's first task, then the task count


class LinkedPlan:
    """A plan with its buffers assigned and its ops encoded.

    It holds the plan, which keeps alive every array that the encoded ops point to.
    """

    def __init__(self, plan: ExecutionPlan) -> None:
        self.plan = plan
        self._live_ranges = compute_live_ranges(plan.tasks)
        self._scratch_offsets = assign_offsets(self._live_ranges)
        ends = (offset + buffer.size for buffer, offset in self._scratch_offsets.items())
        self.scratch_size = max(ends, default=0)  # bytes per thread
        check_memory_limits(self.scratch_size, batch_bytes=0)
        self._buffer_offsets = dict(self._scratch_offsets)  # from the base of each buffer's space
        self._encoded_tasks = {id(task): self._encode_task(task) for task in plan.tasks}

    def build_task_table(self, phases: list[list[Task]]) -> TaskTable:
        """Return the scheduler's table for some of the plan's phases."""
        block_records_bytes = self.plan.block_size * abi.RECORD_BYTES
        rows = []
        for phase in phases:
            # In a phase that runs per block, task i is block i. Other tasks ignore the offsets.
            for block_index, task in enumerate(phase):
                ops = self._encoded_tasks[id(task)]
                slot_offset = block_index * self.plan.slot_size
                records_offset = block_index * block_records_bytes
                cache_offset = block_index * self.plan.cache_size
                rows.append((ops.ctypes.data, len(ops), slot_offset, records_offset, cache_offset))
        phase_starts = np.cumsum([0, *map(len, phases)], dtype=np.int64)
        return TaskTable(np.array(rows, np.int64), phase_starts)

    def fill_ones(self, scratch: np.ndarray, slots: np.ndarray) -> None:
        """Fill each `ones_range` in new uint8 `scratch` [byte] and `slots` [block, byte]."""
        for buffer, offset in self._scratch_offsets.items():
            if not can_share_memory(buffer):
                _fill_ones_range(buffer, scratch[offset:])
        for buffer in self.plan.slot_buffers:
            _fill_ones_range(buffer, slots[:, buffer.slot_offset :])

    def fill_cache_ones(self, cache: np.ndarray) -> None:
        """Fill each `ones_range` in a new uint8 `cache` [step, block, byte]."""
        for buffer in self.plan.cache_buffers:
            _fill_ones_range(buffer, cache[..., buffer.slot_offset :])

    def _encode_task(self, task: Task) -> np.ndarray:
        """Return int64 [op, abi.OP_FIELD_COUNT]."""
        ops = self._insert_fill_ops(task)
        rows = {op: self._encode_op(op) for op in dict.fromkeys(ops)}  # a task may repeat an op
        return np.array([rows[op] for op in ops], np.int64)

    def _insert_fill_ops(self, task: Task) -> Task:
        """Refill the `ones_range` of each buffer that shares memory, just before its first use."""
        fills_before: dict[int, list[Op]] = defaultdict(list)
        for buffer, live_range in self._live_ranges.items():
            if buffer.ones_range and live_range.task is task and can_share_memory(buffer):
                offset, size = buffer.ones_range
                fill = Op(get_kernel("fill"), (BufferRef(buffer, offset), size, 1))
                fills_before[live_range.first_op].append(fill)
        ops: Task = []
        for index, op in enumerate(task):
            ops.extend(fills_before.get(index, ()))
            ops.append(op)
        return ops

    def _encode_op(self, op: Op) -> list[int]:
        padding = [0] * (abi.MAX_ARGUMENT_COUNT - len(op.arguments))
        return [op.kernel.address, *map(self._encode_argument, op.arguments), *padding]

    def _encode_argument(self, argument: Argument) -> int:
        if not isinstance(argument, BufferRef):
            return (argument or 0) * abi.SPACE_COUNT + abi.SPACE_FIXED
        buffer = argument.buffer
        if buffer not in self._buffer_offsets:  # cached, because `ndarray.ctypes` is slow
            self._buffer_offsets[buffer] = (
                buffer.slot_offset if buffer.array is None else buffer.array.ctypes.data
            )
        space = abi.SPACE_BATCH if argument.whole_batch else buffer.space
        return (self._buffer_offsets[buffer] + argument.offset) * abi.SPACE_COUNT + space


def _fill_ones_range(buffer: Buffer, memory: np.ndarray) -> None:
    """`memory` is uint8, and its last axis starts at the buffer's first byte."""
    if buffer.ones_range:
        offset, size = buffer.ones_range
        memory[..., offset : offset + size].view(np.float32)[:] = 1
