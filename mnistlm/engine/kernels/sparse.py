"""Sparse products. For layers that list their connections, the format resembles CSR:

rows:  int32 [row_count, (byte offset of the row's output in c, index at which its terms end)]
terms: offset table [term, (offset in a, offset in b)]
"""

from mnistlm.engine import abi
from mnistlm.engine.abi import INT32_BYTES, Address
from mnistlm.engine.kernels.simd import (
    FloatVector,
    Pointer,
    as_float32,
    as_int32,
    fma,
    inline,
    kernel,
    load,
    load_pair,
    splat,
    store,
    sum_lanes,
)

COLUMN_TILE = 8  # the accumulators of `multiply_column_tile`


@inline
def accumulate_term(
    total: FloatVector, a: int, b: int, offsets: Pointer, entry: int
) -> FloatVector:
    """Add the scalar at a + offsets[entry] times the vector at b + offsets[entry + 1]."""
    return fma(as_float32(a + offsets[entry])[0], load(b + offsets[entry + 1]), total)


@kernel
def sparse_matmul(
    c: Address, a: Address, b: Address, rows: Address, row_count: int, terms: Address, mode: int
) -> None:
    """c (vectors) = Σ a (scalar weights) · b (vectors), with MODE_STORE or MODE_ADD.

    Each row's terms are padded to a multiple of 4: four accumulators hide the FMA's latency.
    """
    offsets = as_int32(terms)
    start = 0
    for row in range(row_count):
        c_offset, end = load_pair(rows, row)
        sum0 = sum1 = sum2 = sum3 = splat(0.0)
        for entry in range(2 * start, 2 * end, 8):
            sum0 = accumulate_term(sum0, a, b, offsets, entry)
            sum1 = accumulate_term(sum1, a, b, offsets, entry + 2)
            sum2 = accumulate_term(sum2, a, b, offsets, entry + 4)
            sum3 = accumulate_term(sum3, a, b, offsets, entry + 6)
        total = (sum0 + sum1) + (sum2 + sum3)
        store_sum(c + c_offset, total, mode)
        start = end


@kernel
def sparse_weight_gradient(
    c: Address, a: Address, b: Address, rows: Address, row_count: int, terms: Address, mode: int
) -> None:
    """c (scalars) = Σ a (vectors) · b (vectors), summed over the lanes too.

    `mode` is MODE_STORE, MODE_ADD or MODE_ADD_SQUARES. The rows are mostly short, and not padded.
    """
    offsets = as_int32(terms)
    start = 0
    for row in range(row_count):
        c_offset, end = load_pair(rows, row)
        lane_totals = splat(0.0)
        for entry in range(2 * start, 2 * end, 2):
            lane_totals = fma(load(a + offsets[entry]), load(b + offsets[entry + 1]), lane_totals)
        if mode == abi.MODE_ADD_SQUARES:
            lane_totals = lane_totals * lane_totals
        total = sum_lanes(lane_totals)
        output = as_float32(c + c_offset)
        output[0] = total if mode == abi.MODE_STORE else output[0] + total
        start = end


@inline
def store_sum(address: int, total: FloatVector, mode: int) -> None:
    store(address, total if mode == abi.MODE_STORE else load(address) + total)


@inline
def multiply_column(c: int, b: int, entries: int, start: int, end: int, mode: int) -> None:
    """Multiply one row's `entries`, which are (float32 value, int32 offset in b), by one column."""
    total = splat(0.0)
    for entry in range(start, end):
        vector = load(b + as_int32(entries)[2 * entry + 1])
        total = fma(as_float32(entries)[2 * entry], vector, total)
    store_sum(c, total, mode)


@inline
def multiply_column_tile(
    c: int, c_stride: int, b: int, b_stride: int, entries: int, start: int, end: int, mode: int
) -> None:
    """Like `multiply_column`, for COLUMN_TILE columns."""
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = sum6 = sum7 = splat(0.0)
    for entry in range(start, end):
        value = splat(as_float32(entries)[2 * entry])
        source = b + as_int32(entries)[2 * entry + 1]
        sum0 = fma(value, load(source), sum0)
        sum1 = fma(value, load(source + b_stride), sum1)
        sum2 = fma(value, load(source + 2 * b_stride), sum2)
        sum3 = fma(value, load(source + 3 * b_stride), sum3)
        sum4 = fma(value, load(source + 4 * b_stride), sum4)
        sum5 = fma(value, load(source + 5 * b_stride), sum5)
        sum6 = fma(value, load(source + 6 * b_stride), sum6)
        sum7 = fma(value, load(source + 7 * b_stride), sum7)
    store_sum(c, sum0, mode)
    store_sum(c + c_stride, sum1, mode)
    store_sum(c + 2 * c_stride, sum2, mode)
    store_sum(c + 3 * c_stride, sum3, mode)
    store_sum(c + 4 * c_stride, sum4, mode)
    store_sum(c + 5 * c_stride, sum5, mode)
    store_sum(c + 6 * c_stride, sum6, mode)
    store_sum(c + 7 * c_stride, sum7, mode)


@kernel
def gemm_skip_zeros(
    c: Address,
    a: Address,
    b: Address,
    rows: Address,
    row_count: int,
    terms: Address,
    term_count: int,
    column_count: int,
    b_stride: int,
    c_stride: int,
    workspace: Address,
    mode: int,
) -> None:
    """c (vectors) = Σ a (scalars) · b (vectors), for a dense `a` that is mostly zeros.

    rows:      offset table [row, (offset in a, offset in c)]; every row has all the `terms`
    strides:   bytes between columns
    workspace: int32 [row_count · (1 + 2 · term_count)], for `a` in CSR format
    mode:      MODE_STORE or MODE_ADD
    """
    row_ends = as_int32(workspace)
    entries = workspace + row_count * INT32_BYTES
    entry_count = 0
    for row in range(row_count):
        row_offset, _ = load_pair(rows, row)
        for term in range(term_count):  # without a branch, which would be unpredictable
            a_offset, b_offset = load_pair(terms, term)
            bits = as_int32(a + row_offset + a_offset)[0]
            as_int32(entries)[2 * entry_count] = bits
            as_int32(entries)[2 * entry_count + 1] = b_offset
            entry_count += bits != 0
        row_ends[row] = entry_count

    column = 0
    while column < column_count:
        is_tile = column + COLUMN_TILE <= column_count
        source = b + column * b_stride
        start = 0
        for row in range(row_count):
            target = c + column * c_stride + load_pair(rows, row)[1]
            end = row_ends[row]
            if is_tile:
                multiply_column_tile(target, c_stride, source, b_stride, entries, start, end, mode)
            else:
                multiply_column(target, source, entries, start, end, mode)
            start = end
        column += COLUMN_TILE if is_tile else 1
