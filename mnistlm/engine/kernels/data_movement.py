"""Kernels that copy and rearrange data.

Unless stated otherwise, `pairs` is an offset table [count, (offset in out, offset in x)].
"""

from mnistlm.engine import abi
from mnistlm.engine.abi import Address
from mnistlm.engine.kernels.simd import (
    as_float32,
    copy_bytes,
    get_record,
    kernel,
    load,
    load_pair,
    splat,
    store,
    transpose_square,
)


@kernel
def copy_indexed_scalars(out: Address, x: Address, pairs: Address, count: int) -> None:
    """Copy one float32 for each pair of offsets."""
    for index in range(count):
        out_offset, x_offset = load_pair(pairs, index)
        as_float32(out + out_offset)[0] = as_float32(x + x_offset)[0]


@kernel
def copy_indexed_vectors(out: Address, x: Address, pairs: Address, count: int) -> None:
    """Copy one vector for each pair of offsets."""
    for index in range(count):
        out_offset, x_offset = load_pair(pairs, index)
        store(out + out_offset, load(x + x_offset))


@kernel
def subtract_indexed(
    out: Address, x: Address, pairs: Address, count: int, values: Address, broadcast: int
) -> None:
    """out = x − values, one vector for each pair of offsets.

    pairs:  offset table [count, (offset in both out and x, offset in values)]
    values: float32 scalars if `broadcast`, and otherwise vectors
    """
    for index in range(count):
        offset, value_offset = load_pair(pairs, index)
        address = values + value_offset
        value = splat(as_float32(address)[0]) if broadcast else load(address)
        store(out + offset, load(x + offset) - value)


@kernel
def transpose(
    out: Address, x: Address, pairs: Address, count: int, out_stride: int, x_stride: int
) -> None:
    """Transpose a LANES × LANES matrix for each pair of offsets. The strides separate its rows."""
    for index in range(count):
        out_offset, x_offset = load_pair(pairs, index)
        transpose_square(out + out_offset, out_stride, x + x_offset, x_stride)


@kernel
def copy_result_rows(
    rows: Address,
    row_stride: int,
    records: Address,
    sample_count: int,
    result_offset: int,
    size: int,
    to_results: int,
) -> None:
    """Copy `size` bytes between each sample's row and its result row, from byte `result_offset`.

    The copy goes from `rows` to the results if `to_results`, and otherwise the opposite way.
    """
    for sample in range(sample_count):
        row = rows + sample * row_stride
        result = get_record(records, sample)[abi.RECORD_RESULT] + result_offset
        if to_results:
            copy_bytes(result, row, size)
        else:
            copy_bytes(row, result, size)
