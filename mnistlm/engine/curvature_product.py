"""Repeated products with one curvature matrix, which reuse the forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.derivative_programs import ProductPlan
from mnistlm.engine.compiler.loop_hoisting import hoist_invariant_ops
from mnistlm.engine.ops import ceil_divide
from mnistlm.engine.runtime.executor import Program
from mnistlm.engine.runtime.samples import Samples

DEFAULT_CACHE_BYTES = 512 << 20  # of what is kept between products


@dataclass
class _Chunk:
    """Consecutive batches of samples, and what is kept for them after the first product."""

    samples: Samples
    keeps_operands: bool
    keeps_activations: bool
    operand_rows: np.ndarray | None = None
    activations: np.ndarray | None = None


class CurvatureProduct:
    """Multiplies vectors by the mean curvature matrix of some samples. It is not thread-safe.

    Within `cache_bytes` it keeps each sample's loss Hessian, and then as many samples' activations
    and loss gradients as fit. The rest is computed again in each product, with identical results.

    Args:
        indices: For each entry of a vector, its index in a buffer that is laid out as weights are.
        coefficients: The step's coefficients.
        max_chunk_size: The samples in one run of a program: whole batches.
        compute_operand_rows: Returns the result rows that hold the loss Hessians of some samples.
    """

    def __init__(
        self,
        plan: ProductPlan,
        indices: np.ndarray,
        samples: Samples,
        coefficients: np.ndarray,
        threads: int,
        cache_bytes: int,
        max_chunk_size: int,
        compute_operand_rows: Callable[[Samples], np.ndarray],
    ) -> None:
        self._plan = plan
        self._hoisted = hoist_invariant_ops(plan.plan, plan.invariant_op_count)
        self._indices = indices
        self._sample_count = len(samples)
        self._coefficients = coefficients
        self._threads = threads
        self._compute_operand_rows = compute_operand_rows
        self._chunks = self._plan_chunks(samples, cache_bytes, max_chunk_size)

    @property
    def cached_bytes(self) -> int:
        """The memory that is now kept between products."""
        arrays = (
            array for chunk in self._chunks for array in (chunk.operand_rows, chunk.activations)
        )
        return sum(array.nbytes for array in arrays if array is not None)

    def multiply(self, vector: np.ndarray) -> np.ndarray:
        """Return the matrix times `vector`, as float32."""
        self._plan.direction[self._indices] = vector
        self._plan.total[:] = 0
        with np.errstate(over="ignore", invalid="ignore"):  # diverged weights give NaN
            for chunk in self._chunks:
                self._accumulate(chunk)
        product = self._plan.total.take(self._indices)
        product /= np.float32(self._sample_count)
        return product

    def _plan_chunks(self, samples: Samples, cache_bytes: int, max_size: int) -> list[_Chunk]:
        """Divide the budget. Chunks are whole batches, so the budget changes no sum's order."""
        launch = self._plan.launch
        body = self._hoisted.body
        operand_bytes = launch.batch_size * launch.result_size * FLOAT32_BYTES  # of a batch
        activation_bytes = body.block_count * body.cache_size
        batch_count = ceil_divide(len(samples), launch.batch_size)
        operand_batch_count = min(cache_bytes // operand_bytes, batch_count)
        remaining_bytes = cache_bytes - operand_batch_count * operand_bytes
        activation_batch_count = min(remaining_bytes // activation_bytes, operand_batch_count)
        operands_end = operand_batch_count * launch.batch_size
        activations_end = activation_batch_count * launch.batch_size
        starts = {*range(0, len(samples), max_size), operands_end, activations_end}
        bounds = [*sorted(start for start in starts if start < len(samples)), len(samples)]
        return [
            _Chunk(samples[start:stop], start < operands_end, start < activations_end)
            for start, stop in pairwise(bounds)
        ]

    def _accumulate(self, chunk: _Chunk) -> None:
        """Add the chunk's products to the plan's `total`."""
        rows = chunk.operand_rows
        if rows is None:
            rows = self._compute_operand_rows(chunk.samples)
        if chunk.keeps_operands:
            chunk.operand_rows = rows
        arguments = chunk.samples, self._coefficients, self._threads, rows
        if not chunk.keeps_activations:
            self._whole_program.run(*arguments)
            return
        if chunk.activations is None:
            setup_program = Program(self._hoisted.setup, self._plan.launch)
            activations = setup_program.allocate_cache(len(chunk.samples))
            setup_program.run(*arguments, cache=activations)
            chunk.activations = activations  # only now, since Ctrl-C may interrupt the run
        self._body_program.run(*arguments, cache=chunk.activations)

    @cached_property
    def _whole_program(self) -> Program:
        return Program(self._plan.plan, self._plan.launch)

    @cached_property
    def _body_program(self) -> Program:
        return Program(self._hoisted.body, self._plan.launch)
