"""Generates the int16 matrix multiplication kernel, once for each shape of register tile.

    c[batch, row, vector] = Σ over terms of x[batch, row + term] · weights[batch, term, vector]

A term is a pair of adjacent int16 in x. Each int32 lane of `weights` holds the two int16 weights of
one output channel, and both products are added. Sums are int32, and wrap on overflow.

    rows:     offset table [row_count] in x; `row_count` is a multiple of the tile's rows
    terms:    offset table [depth] in x; `depth` is at least 1
    weights:  vector [batch_count, depth, the tile's columns]
    c_stride: bytes between the rows of c
"""

from itertools import product

from llvmlite import ir
from numba.core import cgutils

from mnistlm.engine.abi import INT32_BYTES, ParameterKind
from mnistlm.engine.kernel_catalog import GemmKernel, list_integer_gemm_kernels
from mnistlm.engine.kernels.llvm_ir import (
    BYTE_POINTER,
    INT32,
    INT64,
    INT_VECTOR,
    define_kernel,
    emit_broadcast,
    emit_call,
    emit_element_address,
    emit_load,
    emit_store,
)
from mnistlm.engine.ops import Parameter
from mnistlm.engine.target import LANES, VECTOR_BYTES, get_target

ADDRESS_NAMES = ("c", "x", "weights", "rows", "terms")
INTEGER_NAMES = (
    *("row_count", "depth", "c_stride"),
    *("batch_count", "c_batch_stride", "x_batch_stride"),
)
PARAMETERS = (
    *(Parameter(name, ParameterKind.ADDRESS) for name in ADDRESS_NAMES),
    *(Parameter(name, ParameterKind.INTEGER) for name in INTEGER_NAMES),
)
INT16_VECTOR = ir.VectorType(ir.IntType(16), 2 * LANES)
# By lanes: the CPU feature that has PMADDWD at that width, and its LLVM intrinsic.
PMADDWD_INTRINSICS = {
    4: ("+sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("+avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("+avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


def emit_kernels(module: ir.Module) -> dict[str, tuple[Parameter, ...]]:
    """Add the kernels to `module`, and return their parameters by name."""
    kernels = list_integer_gemm_kernels()
    for kernel in kernels.values():
        _emit_kernel(module, kernel)
    return dict.fromkeys(kernels, PARAMETERS)


def emit_pair_products(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Multiply the int16 halves of each int32 lane of x and y, and add the two products."""
    feature, intrinsic = PMADDWD_INTRINSICS[LANES]
    if feature in get_target().features.split(","):
        operands = (builder.bitcast(operand, INT16_VECTOR) for operand in (x, y))
        return emit_call(builder, intrinsic, INT_VECTOR, *operands)
    half = INT_VECTOR(16)
    high_halves = [builder.ashr(operand, half) for operand in (x, y)]
    low_halves = [builder.ashr(builder.shl(operand, half), half) for operand in (x, y)]
    return builder.add(builder.mul(*low_halves), builder.mul(*high_halves))


def _emit_kernel(module: ir.Module, kernel: GemmKernel) -> None:
    builder, arguments = define_kernel(module, kernel.name, PARAMETERS)
    weight_batch_stride = builder.mul(arguments["depth"], INT64(kernel.tile_columns * VECTOR_BYTES))
    row_range = INT64(0), arguments["row_count"], INT64(kernel.tile_rows)
    with cgutils.for_range(builder, arguments["batch_count"]) as batch:
        c = emit_element_address(builder, arguments["c"], batch.index, arguments["c_batch_stride"])
        x = emit_element_address(builder, arguments["x"], batch.index, arguments["x_batch_stride"])
        weights = emit_element_address(
            builder, arguments["weights"], batch.index, weight_batch_stride
        )
        with cgutils.for_range_slice(builder, *row_range) as (first_row, _):
            rows = [builder.add(first_row, INT64(row)) for row in range(kernel.tile_rows)]
            x_rows = [
                builder.gep(x, [load_offset(builder, arguments["rows"], row)]) for row in rows
            ]
            sums = _emit_reduction(builder, arguments, x_rows, weights, kernel.tile_columns)
            cells = product(rows, range(kernel.tile_columns))
            for (row, column), total in zip(cells, sums, strict=True):
                c_row = emit_element_address(builder, c, row, arguments["c_stride"])
                emit_store(builder, builder.gep(c_row, [INT64(column * VECTOR_BYTES)]), total)
    builder.ret_void()


def load_offset(builder: ir.IRBuilder, table: ir.Value, index: ir.Value) -> ir.Value:
    """Return element `index` of an int32 table, as an int64."""
    address = emit_element_address(builder, table, index, INT32_BYTES)
    return builder.sext(emit_load(builder, address, INT32), INT64)


def _emit_reduction(
    builder: ir.IRBuilder,
    arguments: dict[str, ir.Value],
    x_rows: list[ir.Value],
    weights: ir.Value,
    column_count: int,
) -> list[ir.Value]:
    """Emit the loop over the terms. Return the tile's sums, in row-major order."""
    entry_block = builder.block
    loop_block = builder.append_basic_block()
    exit_block = builder.append_basic_block()
    builder.branch(loop_block)

    builder.position_at_end(loop_block)
    term = builder.phi(INT64)
    term_weights = builder.phi(BYTE_POINTER)
    accumulators = [builder.phi(INT_VECTOR) for _ in range(len(x_rows) * column_count)]
    x_offset = load_offset(builder, arguments["terms"], term)
    weight_vectors = [
        emit_load(builder, builder.gep(term_weights, [INT64(column * VECTOR_BYTES)]), INT_VECTOR)
        for column in range(column_count)
    ]
    sums: list[ir.Value] = []
    for x_row in x_rows:
        pair = emit_broadcast(builder, emit_load(builder, builder.gep(x_row, [x_offset]), INT32))
        for weight_vector in weight_vectors:
            products = emit_pair_products(builder, pair, weight_vector)
            sums.append(builder.add(accumulators[len(sums)], products))
    next_term = builder.add(term, INT64(1))
    next_weights = builder.gep(term_weights, [INT64(column_count * VECTOR_BYTES)])
    variables = [term, term_weights, *accumulators]
    initial_values = [INT64(0), weights, *[INT_VECTOR(None)] * len(sums)]
    next_values = [next_term, next_weights, *sums]
    for variable, initial, updated in zip(variables, initial_values, next_values, strict=True):
        variable.add_incoming(initial, entry_block)
        variable.add_incoming(updated, loop_block)
    is_done = builder.icmp_unsigned("==", next_term, arguments["depth"])
    builder.cbranch(is_done, exit_block, loop_block)

    builder.position_at_end(exit_block)
    return sums
