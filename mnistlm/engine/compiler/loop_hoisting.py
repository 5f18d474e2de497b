"""Splits off the ops of a plan that give the same values each time that it is run."""

from dataclasses import replace

from msgspec import Struct

from mnistlm.engine import abi
from mnistlm.engine.ops import Argument, Buffer, BufferRef, ExecutionPlan, Op, Task


class HoistedPlans(Struct, frozen=True):
    """`setup` fills each block's cache. `body` then does the rest, any number of times."""

    setup: ExecutionPlan
    body: ExecutionPlan


def hoist_invariant_ops(plan: ExecutionPlan, op_count: int) -> HoistedPlans:
    """Move the first `op_count` ops of each block to a plan of their own.

    The scratch buffers that both plans refer to move to `abi.SPACE_CACHE`. The remaining ops must
    not write to those.
    """
    block_phase, *batch_phases = plan.phases
    setup_ops = block_phase[0][:op_count]
    body_ops = block_phase[0][op_count:]
    body_buffers = _list_buffers(body_ops)
    cached: dict[Buffer, Buffer] = {}
    cache_size = 0
    for buffer in _list_buffers(setup_ops):
        assert buffer.space != abi.SPACE_SLOT, f"{buffer.name} would not outlive its step"
        if buffer.space == abi.SPACE_SCRATCH and buffer in body_buffers:
            cached[buffer] = replace(buffer, space=abi.SPACE_CACHE, slot_offset=cache_size)
            cache_size += buffer.size

    def relocate(argument: Argument) -> Argument:
        if isinstance(argument, BufferRef) and argument.buffer in cached:
            return argument._replace(buffer=cached[argument.buffer])
        return argument

    def make_block_phase(ops: Task) -> list[Task]:
        relocated = [Op(op.kernel, tuple(map(relocate, op.arguments)), op.layer) for op in ops]
        return [relocated] * plan.block_count

    with_cache = replace(plan, cache_size=cache_size, cache_buffers=tuple(cached.values()))
    return HoistedPlans(
        replace(with_cache, phases=[make_block_phase(setup_ops)], slot_size=0, slot_buffers=[]),
        replace(with_cache, phases=[make_block_phase(body_ops), *batch_phases]),
    )


def _list_buffers(ops: Task) -> dict[Buffer, None]:
    """Return the buffers that `ops` refer to, as an ordered set."""
    arguments = (argument for op in ops for argument in op.arguments)
    return dict.fromkeys(ref.buffer for ref in arguments if isinstance(ref, BufferRef))
