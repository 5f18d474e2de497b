"""Covers a matrix product with register tiles, in blocks that fit the L1 cache."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Literal, NamedTuple

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES, INT32_BYTES
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.kernel_catalog import GemmKernel
from mnistlm.engine.ops import BufferRef, ceil_divide
from mnistlm.engine.target import VECTOR_BYTES, get_target

GemmKind = Literal["outer", "dot"]

L1_RESIDENT_BYTES = 24_576  # of operand `a`, reused from L1 while the columns of `b` stream past
MAX_DEPTH = {"outer": 160, "dot": 256}  # terms in one block of the reduction axis
TABLE_ROW_BYTES = 2 * INT32_BYTES
SEARCHED_TILE_COUNT = 3  # tiles at the end of an axis whose sizes are optimized one by one
_SINGLE_BATCH = np.zeros((1, 3), np.int32)


class _Tiling(NamedTuple):
    """A cover of one axis of a product with tiles."""

    cycles: float
    runs: tuple[tuple[int, int], ...]  # (tile size, rows or columns covered by tiles of that size)


class _TileRun(NamedTuple):
    """The rectangle of the result that one kernel call covers with tiles of one shape."""

    tile_height: int
    tile_width: int
    first_row: int
    row_count: int
    first_column: int
    column_count: int


@dataclass(frozen=True)
class Gemm:
    """The product c[row + column] = Σ over terms of a[row + term] × b[column + term].

    The tables hold byte offsets. In an "outer" product `a` is read as scalars, and `b` and `c` as
    vectors. In a "dot" product `a` and `b` are vectors, and their lanes are summed into a scalar.
    """

    kind: GemmKind
    a: BufferRef
    b: BufferRef
    rows: np.ndarray  # [row, (offset in a, offset in c)]
    columns: np.ndarray  # [column, (offset in b, offset in c)]
    terms: np.ndarray  # [term, (offset in a, offset in b)]: the reduction axis
    # [batch, (offset in c, offset in a, offset in b)]: the product is repeated at each
    batches: np.ndarray = field(default_factory=lambda: _SINGLE_BATCH)
    is_bfloat16: bool = False

    def swap_operands(self) -> "Gemm":
        """Return the same product with the other operand in the lanes."""
        terms = self.terms[:, ::-1]
        batches = self.batches[:, [0, 2, 1]]
        return Gemm(self.kind, self.b, self.a, self.columns, self.rows, terms, batches)

    def emit(
        self,
        builder: PlanBuilder,
        c: BufferRef,
        mode: int,
        coefficients: BufferRef | None = None,
        state_stride: int = 0,
    ) -> None:
        """Emit the kernel calls. `mode`, an `abi.MODE_*`, says how the sums are written to `c`.

        The modes that take an optimizer step also need the step's `coefficients`, and
        `state_stride`, the bytes between the rows of the optimizer state.
        """
        rows = builder.add_constant(self.rows)
        columns = builder.add_constant(self.columns)
        batches = builder.add_constant(self.batches)
        for index, term_block in enumerate(self._split_terms(mode)):
            terms = builder.add_constant(term_block)
            for run in self._iter_tile_runs(len(term_block)):
                builder.emit(
                    GemmKernel(self.kind, run.tile_height, run.tile_width, self.is_bfloat16).name,
                    c,
                    self.a,
                    self.b,
                    rows.offset_by(TABLE_ROW_BYTES * run.first_row),
                    columns.offset_by(TABLE_ROW_BYTES * run.first_column),
                    terms,
                    batches,
                    coefficients,
                    run.row_count,
                    run.column_count,
                    len(term_block),
                    len(self.batches),
                    abi.MODE_ADD if index else mode,
                    state_stride,
                )

    def _split_terms(self, mode: int) -> list[np.ndarray]:
        """Split the reduction axis so that operands stay in L1, if `mode` allows partial sums."""
        block_count = ceil_divide(len(self.terms), MAX_DEPTH[self.kind])
        if block_count > 1 and mode in (abi.MODE_STORE, abi.MODE_ADD):
            return np.array_split(self.terms, block_count)
        return [self.terms]

    def _iter_tile_runs(self, depth: int) -> Iterator[_TileRun]:
        """Cover the result with the cheapest tiles for a reduction of `depth` terms."""
        element_bytes = VECTOR_BYTES if self.kind == "dot" else FLOAT32_BYTES
        resident_row_count = L1_RESIDENT_BYTES // (depth * element_bytes)
        first_column = 0
        for width, column_count in _tile_columns(len(self.rows), len(self.columns), depth).runs:
            start = 0
            for height, row_count in _tile_rows(len(self.rows), width, depth).runs:
                end = start + row_count
                rows_per_call = max(resident_row_count // height, 1) * height
                for first_row in range(start, end, rows_per_call):
                    count = min(rows_per_call, end - first_row)
                    yield _TileRun(height, width, first_row, count, first_column, column_count)
                start = end
            first_column += column_count


def emit_gemm_sum(builder: PlanBuilder, gemms: list[Gemm], c: BufferRef, mode: int) -> None:
    """Emit the sum of products that have the same rows and columns."""
    for index, gemm in enumerate(gemms):
        gemm.emit(builder, c, abi.MODE_ADD if index else mode)


def _estimate_tile_cycles(height: int, width: int, depth: int) -> float:
    """Model a core that issues two FMAs and two loads a cycle, with an FMA latency of four."""
    cycles_per_term = max(height * width / 2, (height + width + 1) / 2, 4) + 0.1 * (height + width)
    # The rest is the call, the pointer setup and the stores.
    return depth * cycles_per_term + 10 + height + width + height * width


@cache
def _get_tile_heights() -> dict[int, list[int]]:
    """Return the heights of the compiled tiles, by tile width."""
    heights: dict[int, list[int]] = {}
    for height, width in get_target().tile_shapes:
        heights.setdefault(width, []).append(height)
    return heights


@cache
def _tile_rows(row_count: int, tile_width: int, depth: int) -> _Tiling:
    heights = _get_tile_heights()[tile_width]
    costs = {height: _estimate_tile_cycles(height, tile_width, depth) for height in heights}
    return _find_cheapest_tiling(row_count, costs)


@cache
def _tile_columns(row_count: int, column_count: int, depth: int) -> _Tiling:
    costs = {width: _tile_rows(row_count, width, depth).cycles for width in _get_tile_heights()}
    return _find_cheapest_tiling(column_count, costs)


def _find_cheapest_tiling(length: int, cost_by_size: dict[int, float]) -> _Tiling:
    """Find the cheapest tile sizes that add up to `length`.

    Most of the axis takes the most efficient size. Dynamic programming covers the remainder.
    """
    sizes = sorted(cost_by_size)
    main_size = min(sizes, key=lambda size: cost_by_size[size] / size)
    main_count = max(length // main_size - SEARCHED_TILE_COUNT, 0)
    # By the length of the remainder that is covered: the lowest cost, and its tile sizes.
    best_costs = [main_count * cost_by_size[main_size]]
    best_sizes: list[tuple[int, ...]] = [()]
    for covered in range(1, length - main_count * main_size + 1):
        cost, last_size = min(
            (best_costs[covered - size] + cost_by_size[size], size)
            for size in sizes
            if size <= covered
        )
        best_costs.append(cost)
        best_sizes.append((*best_sizes[covered - last_size], last_size))
    tile_sizes = sorted([main_size] * main_count + list(best_sizes[-1]), reverse=True)
    return _Tiling(best_costs[-1], tuple((size, sum(run)) for size, run in groupby(tile_sizes)))
