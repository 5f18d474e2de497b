"""The loop that every worker thread runs, without the GIL.

A step is a sequence of phases, and a phase is a list of tasks: usually the blocks of a batch, then
the updates of parts of the weights. A task's result does not depend on the thread that runs it. A
phase ends when its tasks are complete, not when every thread arrives, so a preempted thread delays
the others only while it holds a task.

job:   int64 [abi.JOB_FIELD_COUNT]
bases: the thread's base addresses, int64 [abi.SPACE_COUNT]
"""

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from mnistlm.engine import abi
from mnistlm.engine.abi import INT64_BYTES, Address
from mnistlm.engine.kernels.llvm_ir import INT32, INT64, emit_call, emit_load, emit_pointer_cast
from mnistlm.engine.kernels.simd import address_type, as_int64, define_intrinsic, inline, kernel

IS_X86 = binding.get_process_triple().startswith("x86")
IS_WINDOWS = "windows" in binding.get_process_triple()

# A waiting thread spins, then yields, then sleeps. These count all of its attempts.
MAX_SPIN_ATTEMPTS = 200
MAX_YIELD_ATTEMPTS = 2000
SLEEP_MICROSECONDS = 50
# MXCSR's flush-to-zero and denormals-are-zero bits. Without them, decaying velocities are slow.
FLUSH_DENORMALS = 0x8040


@define_intrinsic(types.int64, address_type)
def atomic_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(emit_pointer_cast(builder, address, INT64), "acquire", INT64_BYTES)


@define_intrinsic(types.int64, address_type, types.int64)
def atomic_add(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    """Add to an int64, and return its previous value."""
    return builder.atomic_rmw("add", emit_pointer_cast(builder, address, INT64), amount, "acq_rel")


@define_intrinsic(types.boolean, address_type, types.int64, types.int64)
def compare_and_swap(
    builder: ir.IRBuilder, address: ir.Value, expected: ir.Value, new: ir.Value
) -> ir.Value:
    """Replace an int64 if it equals `expected`, and return whether it did."""
    pointer = emit_pointer_cast(builder, address, INT64)
    return builder.extract_value(builder.cmpxchg(pointer, expected, new, "acq_rel", "acquire"), 1)


@define_intrinsic(types.none)
def pause_cpu(builder: ir.IRBuilder) -> None:
    if IS_X86:
        emit_call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@define_intrinsic(types.none)
def yield_thread(builder: ir.IRBuilder) -> None:
    emit_call(builder, "SwitchToThread" if IS_WINDOWS else "sched_yield", INT32)


@define_intrinsic(types.none)
def sleep_briefly(builder: ir.IRBuilder) -> None:
    """On Windows this only yields, because the shortest real sleep there is a tick of 16 ms."""
    if IS_WINDOWS:
        emit_call(builder, "Sleep", ir.VoidType(), INT32(0))
    else:
        emit_call(builder, "usleep", INT32, INT32(SLEEP_MICROSECONDS))


@define_intrinsic(types.int32, types.int32, types.int32)
def update_mxcsr(builder: ir.IRBuilder, keep_mask: ir.Value, set_mask: ir.Value) -> ir.Value:
    """Set x86's floating-point control register to `old & keep_mask | set_mask`; return `old`."""
    if not IS_X86:
        return INT32(0)
    variable = cgutils.alloca_once(builder, INT32)
    emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), variable)
    old = builder.load(variable)
    builder.store(builder.or_(builder.and_(old, keep_mask), set_mask), variable)
    emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), variable)
    return old


@define_intrinsic(types.none, address_type, address_type)
def call_op(builder: ir.IRBuilder, op: ir.Value, bases: ir.Value) -> None:
    """Decode an op and call its kernel. A kernel with fewer parameters ignores the extra ones."""

    def load_element(array: ir.Value, index: ir.Value) -> ir.Value:
        return emit_load(builder, builder.add(array, builder.mul(index, INT64(INT64_BYTES))), INT64)

    fields = [load_element(op, INT64(index)) for index in range(abi.OP_FIELD_COUNT)]
    arguments = []
    for encoded in fields[1:]:
        base = load_element(bases, builder.and_(encoded, INT64(abi.SPACE_COUNT - 1)))
        arguments.append(builder.add(base, builder.ashr(encoded, INT64(abi.SPACE_BITS))))
    signature = ir.FunctionType(ir.VoidType(), [INT64] * abi.MAX_ARGUMENT_COUNT)
    builder.call(builder.inttoptr(fields[0], signature.as_pointer()), arguments)


@inline
def back_off(attempt: int) -> None:
    if attempt < MAX_SPIN_ATTEMPTS:
        pause_cpu()
    elif attempt < MAX_YIELD_ATTEMPTS:
        yield_thread()
    else:
        sleep_briefly()


@inline
def get_task_count(job: int) -> int:
    fields = as_int64(job)
    return as_int64(fields[abi.JOB_PHASE_STARTS])[fields[abi.JOB_PHASE_COUNT]]


@inline
def get_task_counter(counters: int, task_index: int) -> int:
    """Return the address of a task's counter. The job's own counter is at `counters`."""
    return counters + (1 + task_index) * abi.COUNTER_STRIDE


@inline
def run_task(job: int, bases: int, step: int, task_index: int) -> None:
    fields = as_int64(job)
    base = as_int64(bases)
    task = as_int64(fields[abi.JOB_TASKS] + task_index * abi.TASK_FIELD_COUNT * INT64_BYTES)
    base[abi.SPACE_SLOT] = base[abi.SPACE_BATCH] + task[abi.TASK_SLOT_OFFSET]
    base[abi.SPACE_STEP] = fields[abi.JOB_COEFFICIENTS] + step * fields[abi.JOB_COEFFICIENTS_STRIDE]
    step_records = fields[abi.JOB_RECORDS] + step * fields[abi.JOB_RECORDS_STRIDE]
    base[abi.SPACE_RECORDS] = step_records + task[abi.TASK_RECORDS_OFFSET]
    step_cache = fields[abi.JOB_CACHE] + step * fields[abi.JOB_CACHE_STRIDE]
    base[abi.SPACE_CACHE] = step_cache + task[abi.TASK_CACHE_OFFSET]
    for op_index in range(task[abi.TASK_OP_COUNT]):
        call_op(task[abi.TASK_OPS] + op_index * abi.OP_FIELD_COUNT * INT64_BYTES, bases)


@inline
def run_serially(job: int, bases: int) -> None:
    for step in range(as_int64(job)[abi.JOB_STEP_COUNT]):
        for task_index in range(get_task_count(job)):
            run_task(job, bases, step, task_index)


@inline
def run_synchronized_steps(job: int, bases: int, thread: int, thread_count: int) -> None:
    """Share the tasks of each phase between the threads.

    The job's counter counts completed tasks. A task's counter counts the steps that claimed it.
    """
    fields = as_int64(job)
    phase_starts = as_int64(fields[abi.JOB_PHASE_STARTS])
    counters = fields[abi.JOB_COUNTERS]
    expected_total = 0  # of completed tasks, at the end of the current phase
    step = 0
    phase = 0
    while step < fields[abi.JOB_STEP_COUNT]:
        first_task = phase_starts[phase]
        task_count = phase_starts[phase + 1] - first_task
        expected_total += task_count
        completed_count = 0
        # A thread starts with the same tasks in every step, for locality, and then steals others.
        for position in range(task_count):
            task_index = first_task + (thread * task_count // thread_count + position) % task_count
            claim = get_task_counter(counters, task_index)
            if atomic_load(claim) == step and compare_and_swap(claim, step, step + 1):
                run_task(job, bases, step, task_index)
                completed_count += 1
        if completed_count:
            atomic_add(counters, completed_count)
        attempt = 0
        while atomic_load(counters) < expected_total:
            back_off(attempt)
            attempt += 1
        phase += 1
        if phase == fields[abi.JOB_PHASE_COUNT]:
            phase = 0
            step += 1


@inline
def run_independent_steps(job: int, bases: int) -> None:
    """Run whole steps, which each thread takes from the job's counter.

    Tasks after the first phase update shared weights, so each uses its counter as a lock.
    """
    fields = as_int64(job)
    phase_starts = as_int64(fields[abi.JOB_PHASE_STARTS])
    while True:
        step = atomic_add(fields[abi.JOB_COUNTERS], 1)
        if step >= fields[abi.JOB_STEP_COUNT]:
            return
        for task_index in range(get_task_count(job)):
            needs_lock = task_index >= phase_starts[1]
            lock = get_task_counter(fields[abi.JOB_COUNTERS], task_index)
            attempt = 0
            while needs_lock and not compare_and_swap(lock, 0, 1):
                back_off(attempt)
                attempt += 1
            run_task(job, bases, step, task_index)
            if needs_lock:
                atomic_add(lock, -1)


@kernel
def run_job(job: Address, bases: Address, thread: int, thread_count: int) -> None:
    """The entry point from Python. Each of the `thread_count` threads calls it once."""
    saved_flags = update_mxcsr(-1, FLUSH_DENORMALS)
    if thread_count == 1:
        run_serially(job, bases)
    elif as_int64(job)[abi.JOB_INDEPENDENT_STEPS]:
        run_independent_steps(job, bases)
    else:
        run_synchronized_steps(job, bases, thread, thread_count)
    update_mxcsr(0, saved_flags)
