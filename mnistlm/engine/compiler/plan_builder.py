"""Collects the ops of one step into phases and tasks, and allocates the buffers that they name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.ir import Block, SampleRows, Tensor, make_offset_table, outer_sum
from mnistlm.engine.ops import (
    CACHE_LINE_BYTES,
    SAMPLE_RECORDS,
    Argument,
    Buffer,
    BufferRef,
    ExecutionPlan,
    Op,
    Task,
    aligned_zeros,
    round_up,
    wrap_array,
)
from mnistlm.engine.runtime.kernel_cache import get_kernel
from mnistlm.engine.runtime.memory_planner import check_memory_limits
from mnistlm.engine.target import LANES
from mnistlm.spec import Shape

ArgumentLike = Argument | np.ndarray | np.integer  # an array becomes a constant
CONSTANT_NAME = "constant"  # the name of every buffer from `add_constant`


class _BatchPhase(NamedTuple):
    """A whole-batch phase, whose tasks are emitted once the slot size is known."""

    layer_name: str
    emit_tasks: Callable[[], None]


class PlanBuilder:
    """Builds an `ExecutionPlan`: a sequence of phases with a barrier after each.

    In a block phase every block runs the same ops. A batch phase has tasks of its own, which see
    the whole batch through the blocks' slots. The prelude holds tasks that depend on the weights
    alone, and runs whenever those have changed.

    A staged plan has batch phases in the middle of the network. Its activations are therefore in
    the slots and not in per-thread scratch, so that any thread can continue with them.
    """

    def __init__(self, block: Block, block_count: int = 1, is_staged: bool = False) -> None:
        self.block = block
        self.block_count = block_count
        self.is_staged = is_staged
        self.layer_name = "input"  # the layer being compiled; it labels new ops and buffers
        self.ops: list[Op] = []  # where `emit` appends
        self._prelude: list[Task] = []
        self._phases: list[Task | _BatchPhase] = [self.ops]
        self._batch_tasks: list[Task] = []  # of the batch phase being emitted
        self._slot_buffers: list[Buffer] = []
        self._slot_size = 0

    def allocate(
        self, name: str, nbytes: int, space: int | None = None, zeroed: bool = True
    ) -> BufferRef:
        """Allocate a buffer in `space`, which by default is where activations are.

        A `zeroed` buffer starts as zeros and has memory of its own. Any other may share memory,
        so in every step the ops must write each part of it before they read it.
        """
        if space is None:
            space = abi.SPACE_SLOT if self.is_staged else abi.SPACE_SCRATCH
        size = round_up(int(nbytes), CACHE_LINE_BYTES)
        buffer = Buffer(f"{self.layer_name}.{name}", space, size, needs_zeros=zeroed)
        if space == abi.SPACE_SLOT:
            buffer.slot_offset = self._slot_size
            self._slot_size += size
            self._slot_buffers.append(buffer)
        # Checked now, before the caller builds offset tables as large as the buffer.
        scratch_size = size if space == abi.SPACE_SCRATCH else 0
        check_memory_limits(scratch_size, self.block_count * self._slot_size)
        return BufferRef(buffer)

    def allocate_tensor(self, name: str, shape: Shape, zeroed: bool = True) -> Tensor:
        """Allocate activations of `shape` (channels, height, width) for each sample."""
        geometry = Tensor(BufferRef(Buffer(name, abi.SPACE_SCRATCH, 0)), shape, self.block)
        if self.block.samples_in_lanes:
            extra_plane_count = max(-shape[0] % LANES, 1)  # `transpose` reads LANES planes at once
        else:
            extra_plane_count = 1
            zeroed = True  # lanes past the last channel meet zero weights, and must not be NaN
        nbytes = geometry.nbytes + extra_plane_count * geometry.plane_stride
        return Tensor(self.allocate(name, nbytes, zeroed=zeroed), shape, self.block)

    def allocate_rows(self, name: str, width: int) -> SampleRows:
        """Allocate `width` floats for each sample. They are valid within one phase."""
        pitch = FLOAT32_BYTES * round_up(width, LANES)
        ref = self.allocate(name, self.block.sample_count * pitch, abi.SPACE_SCRATCH)
        return SampleRows(ref, pitch, width)

    def allocate_shared(self, name: str, nbytes: int) -> BufferRef:
        """Allocate memory that the prelude writes and all threads read."""
        return wrap_array(aligned_zeros(nbytes, np.uint8), f"{self.layer_name}.{name}")

    def add_constant(self, values: np.ndarray) -> BufferRef:
        """Copy `values` into the plan: as float32 if they are floats, and otherwise as int32."""
        constant = aligned_zeros(values.shape, np.float32 if values.dtype.kind == "f" else np.int32)
        constant[...] = values
        return wrap_array(constant, CONSTANT_NAME)

    @property
    def slot_offsets(self) -> np.ndarray:
        """The byte offset of each block's slot. Valid only while a batch phase is emitted."""
        return np.arange(self.block_count) * self._slot_size

    def emit(self, kernel_name: str, *arguments: ArgumentLike) -> None:
        """Append one kernel call."""
        converted = tuple(map(self._convert_argument, arguments))
        self.ops.append(Op(get_kernel(kernel_name), converted, self.layer_name))

    def _convert_argument(self, value: ArgumentLike) -> Argument:
        if isinstance(value, np.ndarray):
            return self.add_constant(value)
        return int(value) if isinstance(value, np.integer) else value

    def emit_indexed(
        self,
        kernel_name: str,
        destination: BufferRef,
        source: BufferRef,
        offset_table: np.ndarray,
        *arguments: ArgumentLike,
    ) -> None:
        """Append a call of a kernel that loops over the rows of one offset table."""
        self.emit(kernel_name, destination, source, offset_table, len(offset_table), *arguments)

    def emit_zero_fill(self, tensor: Tensor) -> None:
        self.emit("fill", tensor.ref, tensor.nbytes, 0)

    def emit_tensor_to_rows(self, tensor: Tensor) -> SampleRows:
        """Copy `tensor` to new rows, in the order [channel, row, column]."""
        rows = self.allocate_rows("rows", tensor.unit_count)
        table = _make_row_table(tensor, rows.pitch)
        self.emit_indexed("copy_indexed_scalars", rows.ref, tensor.ref, table)
        return rows

    def emit_rows_to_tensor(self, name: str, rows: SampleRows, shape: Shape) -> Tensor:
        """Copy `rows` to a new tensor: the inverse of `emit_tensor_to_rows`."""
        tensor = self.allocate_tensor(name, shape)
        table = _make_row_table(tensor, rows.pitch)[:, ::-1]
        self.emit_indexed("copy_indexed_scalars", tensor.ref, rows.ref, table)
        return tensor

    def emit_store_results(self, rows: SampleRows, start: int) -> int:
        """Copy `rows` to the samples' result rows from index `start` on. Return the end index."""
        self._emit_result_copy(rows, start, to_results=True)
        return start + rows.width

    def emit_load_results(self, rows: SampleRows, start: int) -> None:
        """Fill `rows` with what the caller has put in the result rows from index `start` on."""
        self._emit_result_copy(rows, start, to_results=False)

    def _emit_result_copy(self, rows: SampleRows, start: int, to_results: bool) -> None:
        self.emit(
            "copy_result_rows",
            rows.ref,
            rows.pitch,
            SAMPLE_RECORDS,
            self.block.sample_count,
            FLOAT32_BYTES * start,
            FLOAT32_BYTES * rows.width,
            to_results,
        )

    @contextmanager
    def redirect_ops(self, ops: list[Op]) -> Iterator[list[Op]]:
        """Make `emit` append to `ops` within the context."""
        previous_ops = self.ops
        self.ops = ops
        yield ops
        self.ops = previous_ops

    def add_batch_phase(self, emit_tasks: Callable[[], None]) -> None:
        """End the block phase, add a batch phase, and begin a new block phase.

        `build` calls `emit_tasks`, which uses `open_batch_task` for each task.
        """
        self.ops = []
        self._phases += [_BatchPhase(self.layer_name, emit_tasks), self.ops]

    @contextmanager
    def open_batch_task(self) -> Iterator[None]:
        """Make the ops emitted within the context one task of the current batch phase."""
        with self.redirect_ops([]) as task:
            yield
        self._batch_tasks.append(task)

    @contextmanager
    def open_prelude_task(self) -> Iterator[None]:
        """Make the ops emitted within the context one task of the prelude."""
        with self.redirect_ops([]) as task:
            yield
        self._prelude.append(task)

    def build(self) -> ExecutionPlan:
        """Emit the batch phases, and return the plan without its empty phases."""
        phases = [tasks for tasks in map(self._build_phase, self._phases) if tasks]
        return ExecutionPlan(
            self._prelude,
            phases,
            self.block_count,
            self.block.sample_count,
            self._slot_size,
            self._slot_buffers,
        )

    def _build_phase(self, phase: Task | _BatchPhase) -> list[Task]:
        if not isinstance(phase, _BatchPhase):
            return [phase] * self.block_count if phase else []
        self._batch_tasks = []
        self.layer_name = phase.layer_name
        phase.emit_tasks()
        return self._batch_tasks


def _make_row_table(tensor: Tensor, pitch: int) -> np.ndarray:
    """Return (offset in rows that are `pitch` bytes apart, offset in `tensor`) for every value."""
    row_offsets = outer_sum(
        np.arange(tensor.block.sample_count) * pitch, np.arange(tensor.unit_count) * FLOAT32_BYTES
    )
    return make_offset_table(row_offsets, outer_sum(tensor.sample_offsets, tensor.unit_offsets))
