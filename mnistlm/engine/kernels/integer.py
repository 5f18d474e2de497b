"""The kernels of a quantized network, other than its matrix products and their transforms.

Activations are int16 and accumulators are int32, both with the channels last. Kernels work on whole
vectors of LANES channels; what they compute for lanes past the last channel is never used.

positions: offset table [position_count, (offset in the output, offset in each input)]
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT64_BYTES, INT16_BYTES, Address
from mnistlm.engine.kernels.llvm_ir import (
    FLOAT64,
    INT64,
    INT_VECTOR,
    emit_broadcast,
    emit_call,
    emit_load,
    emit_maximum,
    emit_store,
)
from mnistlm.engine.kernels.simd import (
    IntVector,
    Pointer,
    address_type,
    as_float32,
    as_float64,
    as_int16,
    as_int32,
    as_uint8,
    copy_bytes,
    define_intrinsic,
    get_record,
    inline,
    int_vector,
    kernel,
    load_bytes,
    load_ints,
    load_pair,
    store_ints,
)
from mnistlm.engine.target import LANES, VECTOR_BYTES

HALF_VECTOR = ir.VectorType(ir.IntType(16), LANES)
HALF_VECTOR_BYTES = LANES * INT16_BYTES
FLOAT64_VECTOR = ir.VectorType(FLOAT64, LANES)
# Adding this rounds a float64 to the nearest integer, and leaves that in its low 32 bits.
ROUNDING_CONSTANT = 1.5 * 2**52
MIN_NORMAL_FLOAT32 = 2.0**-126
to_int64: Any = np.int64  # a cast in compiled code, whose result type checkers should treat as int


@define_intrinsic(int_vector, address_type)
def load_int16(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.sext(emit_load(builder, address, HALF_VECTOR), INT_VECTOR)


@define_intrinsic(types.none, address_type, int_vector)
def store_int16(builder: ir.IRBuilder, address: ir.Value, x: ir.Value) -> None:
    emit_store(builder, address, builder.trunc(x, HALF_VECTOR))


@define_intrinsic(int_vector, int_vector)
def splat_int(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    return scalar


@define_intrinsic(int_vector, int_vector, int_vector)
def maximum_int(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed(">", x, y), x, y)


@define_intrinsic(int_vector, int_vector, address_type, int_vector, int_vector, int_vector)
def rescale_in_int32(
    builder: ir.IRBuilder,
    x: ir.Value,
    parameters: ir.Value,
    low: ir.Value,
    high: ir.Value,
    shift: ir.Value,
) -> ir.Value:
    """Return clip((x · multiplier + addend) >> shift, low, high).

    parameters: int32 [(multiplier, addend), lane]
    """
    multipliers = emit_load(builder, parameters, INT_VECTOR)
    addends = emit_load(builder, builder.add(parameters, INT64(VECTOR_BYTES)), INT_VECTOR)
    values = builder.ashr(builder.add(builder.mul(x, multipliers), addends), shift)
    values = builder.select(builder.icmp_signed(">", values, low), values, low)
    return builder.select(builder.icmp_signed("<", values, high), values, high)


@define_intrinsic(int_vector, int_vector, address_type, types.float64, types.float64)
def rescale_in_float64(
    builder: ir.IRBuilder, x: ir.Value, parameters: ir.Value, low: ir.Value, high: ir.Value
) -> ir.Value:
    """Return round(clip(x · factor + addend, low, high)).

    parameters: float64 [(factor, addend), lane]
    """
    factors = emit_load(builder, parameters, FLOAT64_VECTOR)
    addend_address = builder.add(parameters, INT64(LANES * FLOAT64_BYTES))
    addends = emit_load(builder, addend_address, FLOAT64_VECTOR)
    operands = builder.sitofp(x, FLOAT64_VECTOR), factors, addends
    values = emit_call(builder, f"llvm.fmuladd.v{LANES}f64", FLOAT64_VECTOR, *operands)
    values = emit_maximum(builder, values, emit_broadcast(builder, low))
    high = emit_broadcast(builder, high)
    values = builder.select(builder.fcmp_ordered("<", values, high), values, high)
    rounded = builder.fadd(values, FLOAT64_VECTOR(ROUNDING_CONSTANT))
    return builder.trunc(builder.bitcast(rounded, ir.VectorType(INT64, LANES)), INT_VECTOR)


@inline
def load_triple(table: int, index: int) -> tuple[int, int, int]:
    """Return row `index` of an int32 table with three columns."""
    entries = as_int32(table)
    return entries[3 * index], entries[3 * index + 1], entries[3 * index + 2]


@kernel
def integer_copy_image(
    canvas: Address, record: Address, row_count: int, row_size: int, canvas_stride: int
) -> None:
    """Copy the rows of a sample's uint8 image."""
    image = get_record(record, 0)[abi.RECORD_IMAGE]
    for row in range(row_count):
        copy_bytes(canvas + row * canvas_stride, image + row * row_size, row_size)


@inline
def divide_toward_zero(numerator: int, denominator: int) -> int:
    """Divide as C does. The denominator is positive."""
    return numerator // denominator if numerator >= 0 else -(-numerator // denominator)


@kernel
def integer_deslant(
    out: Address,
    canvas: Address,
    height: int,
    width: int,
    coordinate_bits: int,
    slant_bits: int,
    damping: int,
    max_slant: int,
) -> None:
    """Shear a uint8 image about its center of mass, in fixed point with zeros outside it."""
    pixels = as_uint8(canvas)
    one = 1 << coordinate_bits
    mass = 0
    center_y = 0
    center_x = 0
    for row in range(height):
        for column in range(width):
            pixel = to_int64(pixels[row * width + column])
            mass += pixel
            center_y += pixel * row * one
            center_x += pixel * column * one
    mass = max(mass, 1)
    center_y //= mass
    center_x //= mass
    variance = 0
    covariance = 0
    for row in range(height):
        dy = row * one - center_y
        for column in range(width):
            pixel = to_int64(pixels[row * width + column])
            variance += pixel * dy * dy
            covariance += pixel * dy * (column * one - center_x)
    covariance = divide_toward_zero(covariance, mass)
    slant = divide_toward_zero(covariance << slant_bits, variance // mass + damping)
    slant = min(max(slant, -max_slant), max_slant)
    for row in range(height):
        shift = (slant * (row * one - center_y)) >> slant_bits
        right_weight = shift & (one - 1)
        for column in range(width):
            left = column + (shift >> coordinate_bits)
            total = one // 2
            if 0 <= left < width:
                total += to_int64(pixels[row * width + left]) * (one - right_weight)
            if -1 <= left < width - 1:
                total += to_int64(pixels[row * width + left + 1]) * right_weight
            as_uint8(out)[row * width + column] = total >> coordinate_bits


@kernel
def integer_convert_pixels(
    out: Address,
    canvas: Address,
    row_count: int,
    row_size: int,
    out_stride: int,
    gain: int,
    offset: int,
) -> None:
    """out = gain · canvas + offset, from uint8 to int16. It writes nothing between the rows."""
    for row in range(row_count):
        source = canvas + row * row_size
        target = out + row * out_stride
        if row_size < LANES:
            for index in range(row_size):
                as_int16(target)[index] = as_uint8(source)[index] * gain + offset
            continue
        for start in range(0, row_size, LANES):
            index = min(start, row_size - LANES)
            store_int16(target + index * INT16_BYTES, load_bytes(source + index) * gain + offset)


@kernel
def integer_weighted_sum(
    out: Address,
    x: Address,
    positions: Address,
    position_count: int,
    vector_count: int,
    taps: Address,
    tap_count: int,
    weights: Address,
    accumulate: int,
) -> None:
    """out = Σ over taps of weights · x, in each channel; or if `accumulate`, out += that.

    taps:    offset table [tap_count] in x
    weights: int32 vector [vector_count, tap_count]
    """
    last = position_count - 1
    for index in range(0, position_count, 4):  # four positions share each load of the weights
        out0, x0 = load_pair(positions, index)
        out1, x1 = load_pair(positions, min(index + 1, last))
        out2, x2 = load_pair(positions, min(index + 2, last))
        out3, x3 = load_pair(positions, min(index + 3, last))
        for vector in range(vector_count):
            target = out + vector * VECTOR_BYTES
            sum0 = sum1 = sum2 = sum3 = splat_int(0)
            if accumulate:
                sum0 = load_ints(target + out0)
                sum1 = load_ints(target + out1)
                sum2 = load_ints(target + out2)
                sum3 = load_ints(target + out3)
            for tap in range(tap_count):
                weight = load_ints(weights + (vector * tap_count + tap) * VECTOR_BYTES)
                source = x + vector * HALF_VECTOR_BYTES + as_int32(taps)[tap]
                sum0 = sum0 + weight * load_int16(source + x0)
                sum1 = sum1 + weight * load_int16(source + x1)
                sum2 = sum2 + weight * load_int16(source + x2)
                sum3 = sum3 + weight * load_int16(source + x3)
            store_ints(target + out0, sum0)
            store_ints(target + out1, sum1)
            store_ints(target + out2, sum2)
            store_ints(target + out3, sum3)


@kernel
def integer_multiply(
    out: Address,
    x: Address,
    y: Address,
    positions: Address,
    position_count: int,
    vector_count: int,
    x_addend: int,
    y_addend: int,
) -> None:
    """out = (x + x_addend) · (y + y_addend)."""
    for index in range(position_count):
        out_offset, x_offset, y_offset = load_triple(positions, index)
        for vector in range(vector_count):
            first = load_int16(x + x_offset + vector * HALF_VECTOR_BYTES) + x_addend
            second = load_int16(y + y_offset + vector * HALF_VECTOR_BYTES) + y_addend
            store_ints(out + out_offset + vector * VECTOR_BYTES, first * second)


@kernel
def integer_sparse_matmul(
    out: Address, x: Address, units: Address, unit_count: int, links: Address
) -> None:
    """Sum each unit's links.

    units: int32 [unit_count, (offset in out, index after its last link)]
    links: int32 [link, (offset in x, weight)]
    """
    start = 0
    for unit in range(unit_count):
        out_offset, stop = load_pair(units, unit)
        total = 0
        for link in range(start, stop):
            x_offset, weight = load_pair(links, link)
            total += weight * as_int16(x + x_offset)[0]
        as_int32(out + out_offset)[0] = total
        start = stop


@inline
def load_window_maximum(window: int, taps: int, tap_count: int) -> IntVector:
    largest = load_ints(window)
    offsets = as_int32(taps)
    if tap_count == 4:  # the usual 2×2 pool, unrolled
        largest = maximum_int(largest, load_ints(window + offsets[1]))
        largest = maximum_int(largest, load_ints(window + offsets[2]))
        return maximum_int(largest, load_ints(window + offsets[3]))
    for tap in range(1, tap_count):
        largest = maximum_int(largest, load_ints(window + offsets[tap]))
    return largest


@kernel
def integer_requantize(
    out: Address,
    accumulators: Address,
    positions: Address,
    position_count: int,
    vector_count: int,
    taps: Address,
    tap_count: int,
    parameters: Address,
    low: int,
    high: int,
    shift: int,
) -> None:
    """Rescale and clip the maximum accumulator of each window to int16, in 32-bit arithmetic.

    positions:  offset table [position_count, (out, accumulators, parameters)]
    taps:       offset table [tap_count] of a window's accumulators; taps[0] is 0
    parameters: int32 [vector, (multiplier, addend), lane]
    """
    for index in range(position_count):
        out_offset, window_offset, parameter_offset = load_triple(positions, index)
        for offset in range(0, vector_count * HALF_VECTOR_BYTES, HALF_VECTOR_BYTES):
            window = accumulators + window_offset + 2 * offset
            largest = load_window_maximum(window, taps, tap_count)
            vector_parameters = parameters + parameter_offset + 4 * offset
            values = rescale_in_int32(largest, vector_parameters, low, high, shift)
            store_int16(out + out_offset + offset, values)


@kernel
def integer_requantize_wide(
    out: Address,
    accumulators: Address,
    positions: Address,
    position_count: int,
    vector_count: int,
    taps: Address,
    tap_count: int,
    parameters: Address,
    low: int,
    high: int,
    is_int32_output: int,
) -> None:
    """As `integer_requantize`, for products of up to 52 bits or for int32 outputs.

    parameters: float64 [vector, (factor, addend), lane]
    """
    for index in range(position_count):
        out_offset, window_offset, parameter_offset = load_triple(positions, index)
        for offset in range(0, vector_count * HALF_VECTOR_BYTES, HALF_VECTOR_BYTES):
            window = accumulators + window_offset + 2 * offset
            largest = load_window_maximum(window, taps, tap_count)
            vector_parameters = parameters + parameter_offset + 8 * offset
            values = rescale_in_float64(largest, vector_parameters, low, high)
            if is_int32_output:
                store_ints(out + out_offset + 2 * offset, values)
            else:
                store_int16(out + out_offset + offset, values)


@kernel
def integer_lookup(
    x: Address, table: Address, offsets: Address, count: int, low: int, is_int32_input: int
) -> None:
    """x = table[x − low], at each of `offsets`. The table is int32."""
    entries = as_int32(table - low * abi.INT32_BYTES)
    for index in range(count):
        address = x + as_int32(offsets)[index]
        if is_int32_input:
            as_int32(address)[0] = entries[as_int32(address)[0]]
        else:
            as_int16(address)[0] = entries[as_int16(address)[0]]


@kernel
def integer_store_results(
    record: Address, start: int, x: Address, offsets: Address, count: int, is_int32_input: int
) -> None:
    """Copy the values at `offsets` in x to a sample's result row, as int32 from index `start`."""
    row = as_int32(get_record(record, 0)[abi.RECORD_RESULT])
    for index in range(count):
        address = x + as_int32(offsets)[index]
        row[start + index] = as_int32(address)[0] if is_int32_input else as_int16(address)[0]


@inline
def compute_softmax(scores: Pointer, codes: Pointer, count: int, top: int, scale: float) -> None:
    total = 0.0
    for index in range(count):
        scores[index] = math.exp(np.float32((codes[index] - codes[top]) * scale))
        total += scores[index]
    for index in range(count):
        scores[index] /= total


@kernel
def integer_scores(
    record: Address, count: int, scale: Address, is_softmax: int, is_logistic: int
) -> None:
    """Write `count` float32 scores to a result row, from the int32 codes that follow them.

    The first highest score is at the first highest code, even where float32 ties unequal codes.

    scale: float64 [1], the real value of a code of 1
    """
    row = get_record(record, 0)[abi.RECORD_RESULT]
    scores = as_float32(row)
    codes = as_int32(row + count * abi.FLOAT32_BYTES)
    top = 0
    for index in range(count):
        if codes[index] > codes[top]:
            top = index
    if is_softmax:
        compute_softmax(scores, codes, count, top, as_float64(scale)[0])
    else:
        for index in range(count):
            output = codes[index] * as_float64(scale)[0]
            scores[index] = 1 / (1 + math.exp(-output)) if is_logistic else output
    bits = as_int32(row)
    if scores[top] == 0 and is_logistic:  # every score underflowed
        scores[top] = MIN_NORMAL_FLOAT32
    for index in range(top):
        if scores[index] >= scores[top]:
            bits[index] = bits[top] + (-1 if scores[top] > 0 else 1)  # the next lower float32
