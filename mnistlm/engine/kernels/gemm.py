"""Generates the two matrix multiplication kernels, once for each shape of register tile.

    c[row.c + column.c] = Σ a[row.a + term.a] · b[column.b + term.b]

    outer:  a holds scalars, and b and c hold vectors
    dot:    a and b hold vectors, and c holds scalars

The sums run over the terms, and for `dot` also over the lanes. All indices are byte offsets from
tables, so the same machine code serves every convolution, dense layer and gradient.

    rows:         offset table [row_count, (a, c)]; `row_count` is a multiple of the tile's rows
    columns:      offset table [col_count, (b, c)]; `col_count` is a multiple of the tile's columns
    terms:        offset table [depth, (a, b)], the reduction axis; `depth` is at least 1
    batches:      offset table [batch_count, (c, a, b)]; the product is repeated at each
    mode:         one of `abi.MODE_*`
    coefficients: for an optimizer step, float32 (decay factor, momentum, max step)
    state_stride: for an optimizer step, the bytes between rows of the optimizer state; otherwise 0

In a bfloat16 kernel, each 32 bits of a and b hold two values, and both products are added.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES, INT32_BYTES, ParameterKind
from mnistlm.engine.kernel_catalog import GemmKernel, list_gemm_kernels
from mnistlm.engine.kernels.llvm_ir import (
    BYTE_POINTER,
    FLOAT32,
    FLOAT_VECTOR,
    INT32,
    INT64,
    INT_VECTOR,
    ZERO_VECTOR,
    define_kernel,
    emit_broadcast,
    emit_call,
    emit_element_address,
    emit_fma,
    emit_horizontal_sums,
    emit_load,
    emit_maximum,
    emit_prefetch,
    emit_store,
)
from mnistlm.engine.ops import CACHE_LINE_BYTES, Parameter
from mnistlm.engine.target import LANES, VECTOR_BYTES, get_target

PARAMETERS = (
    Parameter("c", ParameterKind.ADDRESS),
    Parameter("a", ParameterKind.ADDRESS),
    Parameter("b", ParameterKind.ADDRESS),
    Parameter("rows", ParameterKind.ADDRESS),
    Parameter("columns", ParameterKind.ADDRESS),
    Parameter("terms", ParameterKind.ADDRESS),
    Parameter("batches", ParameterKind.ADDRESS),
    Parameter("coefficients", ParameterKind.OPTIONAL_ADDRESS),
    Parameter("row_count", ParameterKind.INTEGER),
    Parameter("col_count", ParameterKind.INTEGER),
    Parameter("depth", ParameterKind.INTEGER),
    Parameter("batch_count", ParameterKind.INTEGER),
    Parameter("mode", ParameterKind.INTEGER),
    Parameter("state_stride", ParameterKind.INTEGER),
)
MODES = {
    "outer": (
        abi.MODE_STORE,
        abi.MODE_ADD,
        abi.MODE_SGD_STEP,
        abi.MODE_MOMENTUM_STEP,
        abi.MODE_STORE_RELU,
    ),
    "dot": (abi.MODE_STORE, abi.MODE_ADD, abi.MODE_ADD_SQUARES),
}
# The two entries of a row of `rows` or `columns`.
INPUT_ENTRY = 0
OUTPUT_ENTRY = 1
PAIR_BYTES = 2 * INT32_BYTES
BATCH_ROW_BYTES = 3 * INT32_BYTES
PREFETCH_DISTANCE = 160 * VECTOR_BYTES  # one block of a long reduction


class BFloat16Type(ir.Type):
    """LLVM's `bfloat`, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"


BFLOAT16_VECTOR = ir.VectorType(BFloat16Type(), 2 * LANES)


def emit_kernels(module: ir.Module, *, bfloat16: bool) -> dict[str, tuple[Parameter, ...]]:
    """Add the GEMM kernels of one precision to `module`, and return their parameters by name."""
    kernels = list_gemm_kernels(bfloat16=bfloat16)
    for kernel in kernels.values():
        GemmEmitter(module, kernel).emit_body()
    return dict.fromkeys(kernels, PARAMETERS)


def emit_bfloat16_fma(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    """Add the products of both bfloat16 halves of x and y to `total`.

    This is AVX-512's VDPBF16PS. A CPU without it does the same arithmetic in float32.
    """
    if get_target().has_bfloat16:
        name = f"llvm.x86.avx512bf16.dpbf16ps.{8 * VECTOR_BYTES}"
        x_pairs = builder.bitcast(x, BFLOAT16_VECTOR)
        y_pairs = builder.bitcast(y, BFLOAT16_VECTOR)
        return emit_call(builder, name, FLOAT_VECTOR, total, x_pairs, y_pairs)
    operands = [builder.bitcast(operand, INT_VECTOR) for operand in (x, y)]
    high_halves = [builder.and_(bits, INT_VECTOR(-1 << 16)) for bits in operands]
    low_halves = [builder.shl(bits, INT_VECTOR(16)) for bits in operands]
    for halves in (high_halves, low_halves):
        x_half, y_half = (builder.bitcast(bits, FLOAT_VECTOR) for bits in halves)
        total = emit_fma(builder, x_half, y_half, total)
    return total


class GemmEmitter:
    """Emits the LLVM IR of one kernel. Lists that cover a tile are in row-major order."""

    def __init__(self, module: ir.Module, kernel: GemmKernel) -> None:
        self.kernel = kernel
        self.is_dot = kernel.kind == "dot"
        self.builder, self.arguments = define_kernel(module, kernel.name, PARAMETERS)

    def emit_body(self) -> None:
        arguments = self.arguments
        with self._loop_over_table("batches", "batch_count", 1, BATCH_ROW_BYTES) as batch:
            c, a, b = (
                self.builder.gep(arguments[name], [self._load_offset(batch, entry)])
                for entry, name in enumerate(("c", "a", "b"))
            )
            with (
                self._loop_over_table("columns", "col_count", self.kernel.tile_columns) as columns,
                self._loop_over_table("rows", "row_count", self.kernel.tile_rows) as rows,
            ):
                self._emit_tile(c, a, b, rows, columns)
        self.builder.ret_void()

    def _emit_tile(
        self, c: ir.Value, a: ir.Value, b: ir.Value, rows: ir.Value, columns: ir.Value
    ) -> None:
        """`rows` and `columns` point to the tile's first entries in those tables."""
        if not self.is_dot:
            is_step = self.builder.icmp_signed("!=", self.arguments["state_stride"], INT64(0))
            with self.builder.if_else(is_step) as (step_branch, store_branch):
                with step_branch:
                    self._prefetch_optimizer_state(c, rows, columns)
                with store_branch:
                    self._prefetch_outputs(c, rows, columns)
        a_rows = self._add_offsets(a, rows, self.kernel.tile_rows, INPUT_ENTRY)
        b_columns = self._add_offsets(b, columns, self.kernel.tile_columns, INPUT_ENTRY)
        sums = self._emit_reduction(a_rows, b_columns)
        outputs = []
        for c_row in self._add_offsets(c, rows, self.kernel.tile_rows, OUTPUT_ENTRY):
            outputs += self._add_offsets(c_row, columns, self.kernel.tile_columns, OUTPUT_ENTRY)
        self._emit_epilogues(sums, outputs)

    @contextmanager
    def _loop_over_table(
        self, table_name: str, count_name: str, step: int, row_bytes: int = PAIR_BYTES
    ) -> Iterator[ir.Value]:
        """Emit a loop over every `step`-th row of a table, and yield a pointer to that row."""
        count = self.arguments[count_name]
        with cgutils.for_range_slice(self.builder, INT64(0), count, INT64(step)) as (index, _):
            yield emit_element_address(self.builder, self.arguments[table_name], index, row_bytes)

    def _load_offset(self, table: ir.Value, index: int) -> ir.Value:
        """Return element `index` of a flat int32 table, as an int64."""
        address = self.builder.gep(table, [INT64(index * INT32_BYTES)])
        return self.builder.sext(emit_load(self.builder, address, INT32), INT64)

    def _add_offsets(
        self, base: ir.Value, table: ir.Value, count: int, entry: int
    ) -> list[ir.Value]:
        """Return `base + table[row, entry]` for the first `count` rows of a table of pairs."""
        return [
            self.builder.gep(base, [self._load_offset(table, 2 * row + entry)])
            for row in range(count)
        ]

    def _get_state_address(self, weight: ir.Value, state_row: int) -> ir.Value:
        stride = self.arguments["state_stride"]
        return self.builder.gep(weight, [self.builder.mul(stride, INT64(state_row))])

    def _prefetch_optimizer_state(self, c: ir.Value, rows: ir.Value, columns: ir.Value) -> None:
        """In an optimizer step, fetch the tile's state from an outer cache during the reduction."""
        vectors_per_line = CACHE_LINE_BYTES // VECTOR_BYTES
        c_rows = self._add_offsets(c, rows, self.kernel.tile_rows, OUTPUT_ENTRY)
        for c_row in c_rows[::vectors_per_line]:
            for weight in self._add_offsets(c_row, columns, self.kernel.tile_columns, OUTPUT_ENTRY):
                for state_row in (abi.STATE_WEIGHTS, abi.STATE_STEP_SIZES, abi.STATE_VELOCITY):
                    emit_prefetch(self.builder, self._get_state_address(weight, state_row))

    def _prefetch_outputs(self, c: ir.Value, rows: ir.Value, columns: ir.Value) -> None:
        """Fetch the outputs that follow each row of the tile, which later tiles usually write.

        A tile's rows are too many streams for the hardware prefetcher.
        """
        row_bytes = self.kernel.tile_columns * VECTOR_BYTES
        (first_column,) = self._add_offsets(c, columns, 1, OUTPUT_ENTRY)
        for c_row in self._add_offsets(first_column, rows, self.kernel.tile_rows, OUTPUT_ENTRY):
            for offset in range(row_bytes, 2 * row_bytes, CACHE_LINE_BYTES):
                emit_prefetch(self.builder, self.builder.gep(c_row, [INT64(offset)]))

    def _prefetch_weights(self, a_row: ir.Value, a_offset: ir.Value) -> None:
        """Prefetch a for a tile of one column, which uses each weight once and is memory-bound.

        In the forward pass, consecutive terms are one vector apart. In the backward pass they are
        the lanes of a vector and the rows are one vector apart, so each lane fetches another line.
        """
        builder = self.builder
        lane_offset = builder.mul(builder.and_(a_offset, INT64(VECTOR_BYTES - 1)), INT64(LANES))
        offset = builder.add(builder.add(a_offset, lane_offset), INT64(PREFETCH_DISTANCE))
        emit_prefetch(builder, builder.gep(a_row, [offset]))

    def _emit_reduction(self, a_rows: list[ir.Value], b_columns: list[ir.Value]) -> list[ir.Value]:
        """Emit the loop over the terms, which runs at least once. Return the tile's sums."""
        builder = self.builder
        terms = self.arguments["terms"]
        terms_end = emit_element_address(builder, terms, self.arguments["depth"], PAIR_BYTES)
        entry_block = builder.block
        loop_block = builder.append_basic_block()
        exit_block = builder.append_basic_block()
        builder.branch(loop_block)

        builder.position_at_end(loop_block)
        term = builder.phi(BYTE_POINTER)
        accumulators = [builder.phi(FLOAT_VECTOR) for _ in range(len(a_rows) * len(b_columns))]
        sums = self._accumulate_term(term, a_rows, b_columns, accumulators)
        next_term = builder.gep(term, [INT64(PAIR_BYTES)])
        term.add_incoming(terms, entry_block)
        term.add_incoming(next_term, loop_block)
        for accumulator, total in zip(accumulators, sums, strict=True):
            accumulator.add_incoming(ZERO_VECTOR, entry_block)
            accumulator.add_incoming(total, loop_block)
        builder.cbranch(builder.icmp_unsigned("==", next_term, terms_end), exit_block, loop_block)

        builder.position_at_end(exit_block)
        return sums

    def _accumulate_term(
        self,
        term: ir.Value,
        a_rows: list[ir.Value],
        b_columns: list[ir.Value],
        accumulators: list[ir.Value],
    ) -> list[ir.Value]:
        """Return the accumulators plus the products of one term."""
        builder = self.builder
        row_count = len(a_rows)
        column_count = len(b_columns)
        a_offset = self._load_offset(term, 0)
        b_offset = self._load_offset(term, 1)
        if column_count == 1 and row_count > 1 and not self.is_dot:
            self._prefetch_weights(a_rows[0], a_offset)

        # The shorter side's operands stay in registers, and the longer side's are used once each.
        cells = list(product(range(row_count), range(column_count)))
        if row_count < column_count:
            cells.sort(key=lambda cell: cell[1])
        multiply_add = emit_bfloat16_fma if self.kernel.bfloat16 else emit_fma
        a_values: dict[int, ir.Value] = {}
        b_values: dict[int, ir.Value] = {}
        sums = list(accumulators)
        for row, column in cells:
            if row not in a_values:
                a_values[row] = self._load_a_operand(builder.gep(a_rows[row], [a_offset]))
            if column not in b_values:
                b_address = builder.gep(b_columns[column], [b_offset])
                b_values[column] = emit_load(builder, b_address, FLOAT_VECTOR)
            index = row * column_count + column
            sums[index] = multiply_add(builder, a_values[row], b_values[column], sums[index])
        return sums

    def _load_a_operand(self, address: ir.Value) -> ir.Value:
        if self.is_dot:
            return emit_load(self.builder, address, FLOAT_VECTOR)
        return emit_broadcast(self.builder, emit_load(self.builder, address, FLOAT32))

    def _emit_epilogues(self, sums: list[ir.Value], outputs: list[ir.Value]) -> None:
        """Emit a switch on `mode`, with the code that writes the sums to `outputs` in each."""
        builder = self.builder
        exit_block = builder.append_basic_block()
        switch = builder.switch(self.arguments["mode"], exit_block)
        for mode in MODES[self.kernel.kind]:
            builder.position_at_end(builder.append_basic_block())
            switch.add_case(INT64(mode), builder.block)
            if mode in (abi.MODE_SGD_STEP, abi.MODE_MOMENTUM_STEP):
                self._emit_optimizer_step(sums, outputs, mode)
            else:
                self._emit_stores(sums, outputs, mode)
            builder.branch(exit_block)
        builder.position_at_end(exit_block)

    def _emit_stores(self, sums: list[ir.Value], outputs: list[ir.Value], mode: int) -> None:
        builder = self.builder
        if mode == abi.MODE_ADD_SQUARES:
            sums = [builder.fmul(total, total) for total in sums]
        elif mode == abi.MODE_STORE_RELU:
            sums = [emit_maximum(builder, ZERO_VECTOR, total) for total in sums]  # keeps a NaN
        if self.is_dot:
            sums = emit_horizontal_sums(builder, sums)
        # Each output is updated before the next is loaded: overlapping windows share outputs.
        for total, output in zip(sums, outputs, strict=True):
            if mode in (abi.MODE_ADD, abi.MODE_ADD_SQUARES):
                total = builder.fadd(emit_load(builder, output, total.type), total)
            emit_store(builder, output, total)

    def _emit_optimizer_step(
        self, sums: list[ir.Value], weights: list[ir.Value], mode: int
    ) -> None:
        """Update the weights from the sums (learning rate · gradient), which are never stored."""
        builder = self.builder
        decay_factor = self._load_coefficient(abi.COEF_DECAY_FACTOR)
        momentum = self._load_coefficient(abi.COEF_MOMENTUM)
        max_step = self._load_coefficient(abi.COEF_MAX_STEP)
        for update, weight in zip(sums, weights, strict=True):
            step_size = self._get_state_address(weight, abi.STATE_STEP_SIZES)
            velocity = self._get_state_address(weight, abi.STATE_VELOCITY)
            if mode == abi.MODE_MOMENTUM_STEP:
                old_velocity = emit_load(builder, velocity, FLOAT_VECTOR)
                update = emit_fma(builder, momentum, old_velocity, update)
                emit_store(builder, velocity, update)
            update = builder.fmul(update, emit_load(builder, step_size, FLOAT_VECTOR))
            update = self._clip_magnitude(update, max_step)
            old_weight = emit_load(builder, weight, FLOAT_VECTOR)
            new_weight = emit_fma(builder, decay_factor, old_weight, builder.fneg(update))
            emit_store(builder, weight, new_weight)

    def _load_coefficient(self, field: int) -> ir.Value:
        """Broadcast one coefficient. The `coefficients` argument points to the decay factor."""
        offset = (field - abi.COEF_DECAY_FACTOR) * FLOAT32_BYTES
        address = self.builder.gep(self.arguments["coefficients"], [INT64(offset)])
        return emit_broadcast(self.builder, emit_load(self.builder, address, FLOAT32))

    def _clip_magnitude(self, value: ir.Value, limit: ir.Value) -> ir.Value:
        """Clip to [−limit, limit], keeping a NaN."""
        builder = self.builder
        negative_limit = builder.fneg(limit)
        value = builder.select(builder.fcmp_ordered(">", value, limit), limit, value)
        return builder.select(
            builder.fcmp_ordered("<", value, negative_limit), negative_limit, value
        )
