"""Symbolic kernel calls and the buffers that they refer to: the compiler's output.

The linker (`runtime/linker.py`) replaces the symbols with addresses.
"""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mnistlm.engine import abi
from mnistlm.engine.abi import ParameterKind

CACHE_LINE_BYTES = 64  # also the size of the widest vector


@dataclass(eq=False, slots=True)
class Buffer:
    """A named range of bytes in one memory space."""

    name: str
    space: int  # one of `abi.SPACE_*`
    size: int  # in bytes
    array: np.ndarray | None = None  # in SPACE_FIXED: the memory itself, which this keeps alive
    slot_offset: int = 0  # in SPACE_SLOT or SPACE_CACHE: its byte offset in the block's part
    # A buffer is zeroed when it is allocated. If no op relies on that, it may share memory.
    needs_zeros: bool = True
    ones_range: tuple[int, int] | None = None  # (byte offset, byte count) of a part that holds 1.0


class BufferRef(NamedTuple):
    """A symbolic address: a byte offset in a buffer."""

    buffer: Buffer
    offset: int = 0
    whole_batch: bool = False  # relative to the batch's first slot instead of the block's own

    def offset_by(self, byte_count: int | np.integer) -> "BufferRef":
        return BufferRef(self.buffer, self.offset + int(byte_count), self.whole_batch)

    @property
    def in_first_slot(self) -> "BufferRef":
        """The same offset in the batch's first slot, for a task that reads every block's slot."""
        assert self.buffer.space == abi.SPACE_SLOT
        return BufferRef(self.buffer, self.offset, whole_batch=True)

    def __str__(self) -> str:
        return f"{self.buffer.name}+{self.offset}" if self.offset else self.buffer.name


Argument = int | BufferRef | None  # None is an absent optional address

STEP_COEFFICIENTS = BufferRef(
    Buffer("step", abi.SPACE_STEP, abi.COEF_FIELD_COUNT * abi.FLOAT32_BYTES)
)
# One record per sample of the block, and one more, whose image is only prefetched.
SAMPLE_RECORDS = BufferRef(Buffer("records", abi.SPACE_RECORDS, 0))


class Parameter(NamedTuple):
    name: str
    kind: ParameterKind


class Kernel(NamedTuple):
    """A compiled function, and the signature that its source declares."""

    name: str
    address: int
    parameters: tuple[Parameter, ...]


_ARGUMENT_TYPES = {
    ParameterKind.ADDRESS: (BufferRef,),
    ParameterKind.OPTIONAL_ADDRESS: (BufferRef, type(None)),
    ParameterKind.INTEGER: (int, bool),
}


@dataclass(eq=False, slots=True)
class Op:
    """One call of a kernel. Raises TypeError if the arguments do not match its signature."""

    kernel: Kernel
    arguments: tuple[Argument, ...]
    layer: str = ""  # name of the layer that emitted it

    def __post_init__(self) -> None:
        kernel = self.kernel
        if len(self.arguments) != len(kernel.parameters):
            names = ", ".join(parameter.name for parameter in kernel.parameters)
            raise TypeError(
                f"{kernel.name}({names}) takes {len(kernel.parameters)} arguments, "
                f"got {len(self.arguments)}"
            )
        for (name, kind), value in zip(kernel.parameters, self.arguments, strict=True):
            if type(value) not in _ARGUMENT_TYPES[kind]:
                raise TypeError(f"{kernel.name}: {name} must be an {kind}, got {value!r}")

    @property
    def named_arguments(self) -> dict[str, Argument]:
        names = (parameter.name for parameter in self.kernel.parameters)
        return dict(zip(names, self.arguments, strict=True))

    def __str__(self) -> str:
        arguments = self.named_arguments.items()
        formatted = ", ".join(f"{name}={value}" for name, value in arguments if value is not None)
        return f"{self.kernel.name}({formatted})"


Task = list[Op]  # ops that one thread runs in order


@dataclass(frozen=True)
class ExecutionPlan:
    """The ops of one step. Phases run in order; the tasks of a phase may run in parallel."""

    prelude: list[Task]  # tasks that depend on the weights alone, and rerun when those change
    phases: list[list[Task]]  # a phase that runs per block repeats one Task object
    block_count: int  # blocks per batch
    block_size: int  # samples per block
    slot_size: int  # bytes per block
    slot_buffers: list[Buffer]
    cache_size: int = 0  # bytes per block; see `compiler/loop_hoisting.py`
    cache_buffers: tuple[Buffer, ...] = ()

    @property
    def tasks(self) -> list[Task]:
        """Every distinct task, once."""
        phases = [self.prelude, *self.phases]
        tasks_by_id = {id(task): task for phase in phases for task in phase}
        return list(tasks_by_id.values())


def wrap_array(array: np.ndarray, name: str) -> BufferRef:
    """Return a reference to the start of `array`, which keeps the array alive."""
    assert array.flags.c_contiguous
    return BufferRef(Buffer(name, abi.SPACE_FIXED, array.nbytes, array))


def ceil_divide(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_divide(number, multiple) * multiple


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Like `np.zeros`, but the array starts on a cache line boundary."""
    element_count = prod(shape) if isinstance(shape, tuple) else shape
    byte_count = element_count * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE_BYTES
    return memory[start : start + byte_count].view(dtype).reshape(shape)
