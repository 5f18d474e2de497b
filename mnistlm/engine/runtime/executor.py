"""Runs a linked plan over samples, on one thread or several."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from mnistlm.engine import abi
from mnistlm.engine.ops import ExecutionPlan, aligned_zeros, ceil_divide
from mnistlm.engine.runtime.kernel_cache import get_scheduler
from mnistlm.engine.runtime.linker import LinkedPlan, TaskTable
from mnistlm.engine.runtime.samples import Samples
from mnistlm.utils.cpu import MAX_THREADS


class LaunchConfig(Struct, frozen=True):
    """How a program consumes samples, and how its steps are distributed over threads."""

    batch_size: int  # samples per step
    image_shape: tuple[int, ...]  # of one sample
    result_size: int  # float32 values in a sample's result row
    independent_steps: bool = False  # each thread runs whole steps, without barriers
    updates_weights: bool = False  # the prelude then runs at the start of every step
    balance_blocks: bool = False  # a batch that does not fill its blocks is spread over them evenly
    pad_with_random_samples: bool = False  # padding records read random images, not the first one


class Job(NamedTuple):
    """The scheduler's input."""

    fields: np.ndarray  # int64 [abi.JOB_FIELD_COUNT]
    referenced_arrays: tuple[np.ndarray, ...]  # kept alive while `fields` points to them


class _WorkerMemory(NamedTuple):
    base_addresses: np.ndarray  # int64, indexed by memory space
    scratch: np.ndarray  # uint8 [byte]
    slots: np.ndarray  # uint8 [block, byte]


def make_step_coefficients(severity: float = 0.0, step_count: int = 1) -> np.ndarray:
    """Return float32 [step, abi.COEF_FIELD_COUNT] for steps that do not update the weights."""
    coefficients = np.zeros((step_count, abi.COEF_FIELD_COUNT), np.float32)
    coefficients[:, abi.COEF_SEVERITY] = severity
    coefficients[:, abi.COEF_GRADIENT_SCALE] = 1
    return coefficients


class Program:
    """A linked plan and its working memory. It is not thread-safe: use one caller at a time."""

    def __init__(self, plan: ExecutionPlan, config: LaunchConfig) -> None:
        self.plan = plan
        self.config = config
        self.result_size = config.result_size
        self._linked_plan = LinkedPlan(plan)
        self._prelude_table: TaskTable | None = None
        step_phases = plan.phases
        if plan.prelude and config.updates_weights:
            step_phases = [plan.prelude, *plan.phases]
        elif plan.prelude:
            self._prelude_table = self._linked_plan.build_task_table([plan.prelude])
        self._step_table = self._linked_plan.build_task_table(step_phases)
        self._records_per_step = plan.block_count * plan.block_size
        self._batch_positions = _assign_batch_positions(plan, config)
        self._workers: list[_WorkerMemory] = []
        # A step of one block is too short to gain from moving its weights between cores.
        self._max_thread_count = max(map(len, step_phases)) if plan.block_count > 1 else 1

    def run(
        self,
        samples: Samples,
        coefficients: np.ndarray,
        threads: int,
        results: np.ndarray | None = None,
        skip_prelude: bool = False,
        cache: np.ndarray | None = None,
    ) -> np.ndarray:
        """Run one step per batch, and return the result rows, float32 [sample, result_size].

        Args:
            coefficients: float32 [step, abi.COEF_FIELD_COUNT], or a single row for all steps.
            results: the array to use for the result rows. Some programs also read from it.
            skip_prelude: the weights have not changed since the prelude last ran.
            cache: from `allocate_cache`, if the plan has a `cache_size`.
        """
        if results is None:
            results = np.zeros((len(samples), self.result_size), np.float32)
        if not len(samples):
            return results
        if not skip_prelude:
            self.run_prelude()
        job = self.create_job(samples, coefficients, results)
        if self.plan.cache_size:
            assert cache is not None
            assert cache.shape == self._get_cache_shape(len(samples))
            job.fields[abi.JOB_CACHE] = cache.ctypes.data
            job.fields[abi.JOB_CACHE_STRIDE] = cache[0].nbytes
        if self.config.independent_steps:
            thread_count = min(threads, int(job.fields[abi.JOB_STEP_COUNT]))
        else:
            thread_count = min(threads, self._max_thread_count)
        base_tables = [self.get_base_table(thread) for thread in range(thread_count)]
        futures = [
            _get_thread_pool(os.getpid()).submit(self.run_worker, job, base_tables, thread)
            for thread in range(1, thread_count)
        ]
        self.run_worker(job, base_tables, 0)
        for future in futures:
            future.result()
        return results

    def allocate_cache(self, sample_count: int) -> np.ndarray:
        """Return the memory of `abi.SPACE_CACHE` for some samples, as uint8 [step, block, byte]."""
        cache = aligned_zeros(self._get_cache_shape(sample_count), np.uint8)
        self._linked_plan.fill_cache_ones(cache)
        return cache

    def _get_cache_shape(self, sample_count: int) -> tuple[int, int, int]:
        step_count = ceil_divide(sample_count, self.config.batch_size)
        return step_count, self.plan.block_count, self.plan.cache_size

    def run_prelude(self) -> None:
        """Recompute what the plan derives from the weights, such as Winograd's filters."""
        if self._prelude_table:
            job = _create_job(self._prelude_table, step_count=1)
            self.run_worker(job, [self.get_base_table(0)], 0)

    def run_worker(self, job: Job, base_tables: list[int], thread: int) -> None:
        """Run the compiled scheduler as thread number `thread`, until the job is complete."""
        get_scheduler()(job.fields.ctypes.data, base_tables[thread], thread, len(base_tables))

    def get_base_table(self, thread: int) -> int:
        """Return the address of a thread's table of base addresses, allocating on first use."""
        while thread >= len(self._workers):
            self._workers.append(self._allocate_worker_memory())
        return self._workers[thread].base_addresses.ctypes.data

    def create_job(self, samples: Samples, coefficients: np.ndarray, results: np.ndarray) -> Job:
        """Return the scheduler's input for the arguments of `run`."""
        step_count = ceil_divide(len(samples), self.config.batch_size)
        assert coefficients.dtype == np.float32
        assert len(coefficients) in (1, step_count)
        padding_result = np.zeros(self.result_size, np.float32)
        records = self._build_records(samples, step_count, results, padding_result)
        arrays = (records, padding_result, coefficients, results, samples.images)
        job = _create_job(self._step_table, step_count, arrays)
        job.fields[abi.JOB_RECORDS] = records.ctypes.data
        job.fields[abi.JOB_RECORDS_STRIDE] = self._records_per_step * abi.RECORD_BYTES
        job.fields[abi.JOB_COEFFICIENTS] = coefficients.ctypes.data
        if len(coefficients) > 1:
            job.fields[abi.JOB_COEFFICIENTS_STRIDE] = coefficients.strides[0]
        job.fields[abi.JOB_INDEPENDENT_STEPS] = self.config.independent_steps
        return job

    def _allocate_worker_memory(self) -> _WorkerMemory:
        scratch = aligned_zeros(self._linked_plan.scratch_size, np.uint8)
        if self._workers and not self.config.independent_steps:
            slots = self._workers[0].slots  # the threads work on one batch together
        else:
            slots = aligned_zeros((self.plan.block_count, self.plan.slot_size), np.uint8)
        self._linked_plan.fill_ones(scratch, slots)
        # Twice the size that is needed, so that no two threads write to adjacent cache lines.
        base_addresses = aligned_zeros(2 * abi.SPACE_COUNT, np.int64)
        base_addresses[abi.SPACE_SCRATCH] = scratch.ctypes.data
        base_addresses[abi.SPACE_BATCH] = slots.ctypes.data
        return _WorkerMemory(base_addresses, scratch, slots)

    def _build_records(
        self, samples: Samples, step_count: int, results: np.ndarray, padding_result: np.ndarray
    ) -> np.ndarray:
        """Return int64 [record, abi.RECORD_FIELD_COUNT].

        Unlabeled padding records fill each batch to whole blocks, and one more ends the array.
        They write to `padding_result`.
        """
        self._check_arrays(samples, results)
        images = samples.images
        image_size = images[0].nbytes
        record_count = step_count * self._records_per_step + 1
        records = np.zeros((record_count, abi.RECORD_FIELD_COUNT), np.int64)
        records[:, abi.RECORD_IMAGE] = images.ctypes.data
        records[:, abi.RECORD_LABEL] = abi.NO_LABEL
        records[:, abi.RECORD_RESULT] = padding_result.ctypes.data
        rng_keys = samples.compute_rng_keys()
        if self.config.pad_with_random_samples:
            rng = np.random.default_rng(rng_keys[:1].view(np.uint64))
            records[:, abi.RECORD_IMAGE] += (
                rng.integers(len(images), size=record_count) * image_size
            )
            records[:, abi.RECORD_RNG_KEY] = rng.integers(1 << 63, size=record_count)

        positions = self._get_record_positions(len(samples), step_count)
        image_offsets = samples.indices.astype(np.int64) * image_size
        records[positions, abi.RECORD_IMAGE] = images.ctypes.data + image_offsets
        records[positions, abi.RECORD_RNG_KEY] = rng_keys
        result_offsets = np.arange(len(samples)) * self.result_size * abi.FLOAT32_BYTES
        records[positions, abi.RECORD_RESULT] = results.ctypes.data + result_offsets
        if samples.labels is not None:
            records[positions, abi.RECORD_LABEL] = _encode_labels(samples.labels, samples.indices)
        return records

    def _get_record_positions(self, sample_count: int, step_count: int) -> slice | np.ndarray:
        """Return the index of each sample's record."""
        if self._records_per_step == self.config.batch_size:
            return slice(sample_count)
        step_starts = np.arange(step_count) * self._records_per_step
        return np.add.outer(step_starts, self._batch_positions).ravel()[:sample_count]

    def _check_arrays(self, samples: Samples, results: np.ndarray) -> None:
        """Assert what the kernels assume, since they check no bounds."""
        assert samples.images.dtype == np.uint8
        assert samples.images.flags.c_contiguous
        assert samples.images.shape[1:] == self.config.image_shape
        assert samples.indices.min() >= 0
        assert samples.indices.max() < len(samples.images)
        assert results.dtype == np.float32
        assert results.flags.c_contiguous
        assert results.shape == (len(samples), self.result_size)


class SingleImageProgram:
    """Runs a program with fixed weights on one image at a time, with minimal latency.

    The job is created once, because that takes longer than running a small net.
    """

    def __init__(self, program: Program) -> None:
        self._program = program
        self._image = np.zeros((1, *program.config.image_shape), np.uint8)
        self._result = np.zeros((1, program.result_size), np.float32)
        samples = Samples.from_arrays(self._image)
        self._job = program.create_job(samples, make_step_coefficients(), self._result)
        job_address = self._job.fields.ctypes.data
        self._run_job = partial(get_scheduler(), job_address, program.get_base_table(0), 0, 1)
        program.run_prelude()

    def run(self, image: np.ndarray) -> np.ndarray:
        """Return the image's result row, float32 [1, result_size]."""
        self._image[:] = image
        self._run_job()
        return self._result.copy()


def _assign_batch_positions(plan: ExecutionPlan, config: LaunchConfig) -> np.ndarray:
    """Return [batch_size]: the index of each sample of a batch among the batch's records."""
    sample_indices = np.arange(config.batch_size)
    if not config.balance_blocks:
        return sample_indices
    block_indices = sample_indices * plan.block_count // config.batch_size
    indices_in_block = sample_indices - np.searchsorted(block_indices, block_indices)
    return block_indices * plan.block_size + indices_in_block


def _encode_labels(labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the selected images' `abi.RECORD_LABEL`: class indices, or addresses of CTC labels."""
    if labels.ndim == 1:
        return labels[indices]
    assert labels.dtype == np.int32
    assert labels.flags.c_contiguous
    return labels.ctypes.data + indices * labels[0].nbytes


def _create_job(
    table: TaskTable, step_count: int, referenced_arrays: tuple[np.ndarray, ...] = ()
) -> Job:
    counters = aligned_zeros((1 + len(table.tasks)) * abi.COUNTER_STRIDE, np.uint8)
    fields = np.zeros(abi.JOB_FIELD_COUNT, np.int64)
    fields[abi.JOB_STEP_COUNT] = step_count
    fields[abi.JOB_TASKS] = table.tasks.ctypes.data
    fields[abi.JOB_PHASE_COUNT] = len(table.phase_starts) - 1
    fields[abi.JOB_PHASE_STARTS] = table.phase_starts.ctypes.data
    fields[abi.JOB_COUNTERS] = counters.ctypes.data
    return Job(fields, (counters, *referenced_arrays))


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the pool of one process. A forked child needs its own, as it inherits no threads."""
    return ThreadPoolExecutor(MAX_THREADS, "mnistlm-worker")
