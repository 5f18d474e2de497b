"""Depthwise convolution, with the weights or their gradients held in registers.

A segment is a set of positions and at most `abi.SEGMENT_MAX_TAPS` taps that are inside the input at
all of those positions, so no padding is stored. Every plane runs the same segments, and prefetches
the next plane of the operand that is usually out of cache.

segments:  int32 [segment_count, abi.SEGMENT_FIELD_COUNT]
positions: offset table [position, (offset in y, offset in x)], relative to a plane
weights:   float32 [panel of LANES channels, tap and then bias, lane]; a panel is `panel_size` bytes
broadcast: nonzero if a plane is one channel, and 0 if it is a panel of channels
"""

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES, INT32_BYTES, Address
from mnistlm.engine.kernels.simd import (
    FloatVector,
    Pointer,
    as_float32,
    as_int32,
    fma,
    get_relu_bound,
    inline,
    kernel,
    load,
    load_pair,
    maximum,
    prefetch,
    splat,
    store,
    sum_lanes,
)
from mnistlm.engine.target import LANES, VECTOR_BYTES

SHORT_SEGMENT_TAPS = 4  # at a corner, and in the input gradient at stride 2


@inline
def get_segment(segments: int, index: int) -> Pointer:
    return as_int32(segments + index * abi.SEGMENT_FIELD_COUNT * INT32_BYTES)


@inline
def get_plane_weights(weights: int, plane: int, panel_size: int, broadcast: int) -> int:
    """Return the address of the plane's first weight."""
    if broadcast:
        return weights + plane // LANES * panel_size + plane % LANES * FLOAT32_BYTES
    return weights + plane * panel_size


@inline
def load_weight(address: int, broadcast: int) -> FloatVector:
    return splat(as_float32(address)[0]) if broadcast else load(address)


@inline
def load_tap(segment: Pointer, tap: int, weights: int, broadcast: int) -> tuple[FloatVector, int]:
    """Return the tap's weight, which is 0 for an unused tap, and its offset in x."""
    offset = segment[abi.SEGMENT_X_OFFSETS + tap]
    if tap >= segment[abi.SEGMENT_TAP_COUNT]:
        return splat(0.0), offset
    return load_weight(weights + segment[abi.SEGMENT_WEIGHT_OFFSETS + tap], broadcast), offset


@inline
def convolve_segment(
    y: int,
    x: int,
    weights: int,
    segment: Pointer,
    positions: int,
    bias: FloatVector,
    accumulate: int,
    lower_bound: FloatVector,
    broadcast: int,
    y_stride: int,
) -> None:
    """Compute one segment of one plane. Independent partial sums hide the FMA's latency."""
    start = segment[abi.SEGMENT_START]
    stop = segment[abi.SEGMENT_STOP]
    w0, tap0 = load_tap(segment, 0, weights, broadcast)
    w1, tap1 = load_tap(segment, 1, weights, broadcast)
    w2, tap2 = load_tap(segment, 2, weights, broadcast)
    w3, tap3 = load_tap(segment, 3, weights, broadcast)
    if segment[abi.SEGMENT_TAP_COUNT] <= SHORT_SEGMENT_TAPS:
        for index in range(start, stop):
            y_offset, x_offset = load_pair(positions, index)
            window = x + x_offset
            total = fma(w1, load(window + tap1), fma(w0, load(window + tap0), bias))
            total = fma(w3, load(window + tap3), fma(w2, load(window + tap2), total))
            if accumulate:
                total = total + load(y + y_offset)
            store(y + y_offset, maximum(lower_bound, total))
        return
    w4, tap4 = load_tap(segment, 4, weights, broadcast)
    w5, tap5 = load_tap(segment, 5, weights, broadcast)
    w6, tap6 = load_tap(segment, 6, weights, broadcast)
    w7, tap7 = load_tap(segment, 7, weights, broadcast)
    w8, tap8 = load_tap(segment, 8, weights, broadcast)
    for index in range(start, stop):
        y_offset, x_offset = load_pair(positions, index)
        window = x + x_offset
        prefetch(y + y_offset + y_stride)
        first = fma(w1, load(window + tap1), fma(w0, load(window + tap0), bias))
        first = fma(w3, load(window + tap3), fma(w2, load(window + tap2), first))
        second = fma(w5, load(window + tap5), w4 * load(window + tap4))
        second = fma(w7, load(window + tap7), fma(w6, load(window + tap6), second))
        total = fma(w8, load(window + tap8), first) + second
        if accumulate:
            total = total + load(y + y_offset)
        store(y + y_offset, maximum(lower_bound, total))


@kernel
def depthwise_conv(
    y: Address,
    x: Address,
    weights: Address,
    segments: Address,
    segment_count: int,
    positions: Address,
    plane_count: int,
    y_stride: int,
    x_stride: int,
    panel_size: int,
    broadcast: int,
    add_bias: int,
    mode: int,
) -> None:
    """y = Σ weight · x over each position's taps. With other tables this is the input gradient.

    The strides separate planes. `mode` is MODE_STORE, MODE_STORE_RELU or MODE_ADD.
    """
    for plane in range(plane_count):
        plane_weights = get_plane_weights(weights, plane, panel_size, broadcast)
        bias_address = plane_weights + panel_size - VECTOR_BYTES
        for index in range(segment_count):
            segment = get_segment(segments, index)
            is_first = segment[abi.SEGMENT_IS_FIRST]
            convolve_segment(
                y + plane * y_stride,
                x + plane * x_stride,
                plane_weights,
                segment,
                positions,
                load_weight(bias_address, broadcast) if add_bias and is_first else splat(0.0),
                mode == abi.MODE_ADD or not is_first,
                get_relu_bound(mode == abi.MODE_STORE_RELU and segment[abi.SEGMENT_IS_LAST] != 0),
                broadcast,
                y_stride,
            )


@inline
def add_to_tap_sum(sums: int, segment: Pointer, tap: int, value: FloatVector) -> None:
    if tap < segment[abi.SEGMENT_TAP_COUNT]:
        address = sums + segment[abi.SEGMENT_WEIGHT_OFFSETS + tap]
        store(address, load(address) + value)


@inline
def correlate_segment(
    sums: int, dy: int, x: int, segment: Pointer, positions: int, x_stride: int
) -> FloatVector:
    """Add Σ dy · x over one segment to each tap's vector in `sums`. Return Σ dy."""
    tap0 = segment[abi.SEGMENT_X_OFFSETS]
    tap1 = segment[abi.SEGMENT_X_OFFSETS + 1]
    tap2 = segment[abi.SEGMENT_X_OFFSETS + 2]
    tap3 = segment[abi.SEGMENT_X_OFFSETS + 3]
    tap4 = segment[abi.SEGMENT_X_OFFSETS + 4]
    tap5 = segment[abi.SEGMENT_X_OFFSETS + 5]
    tap6 = segment[abi.SEGMENT_X_OFFSETS + 6]
    tap7 = segment[abi.SEGMENT_X_OFFSETS + 7]
    tap8 = segment[abi.SEGMENT_X_OFFSETS + 8]
    sum0 = sum1 = sum2 = sum3 = sum4 = sum5 = sum6 = sum7 = sum8 = dy_sum = splat(0.0)
    for index in range(segment[abi.SEGMENT_START], segment[abi.SEGMENT_STOP]):
        y_offset, x_offset = load_pair(positions, index)
        gradient = load(dy + y_offset)
        window = x + x_offset
        prefetch(window + x_stride)
        sum0 = fma(gradient, load(window + tap0), sum0)
        sum1 = fma(gradient, load(window + tap1), sum1)
        sum2 = fma(gradient, load(window + tap2), sum2)
        sum3 = fma(gradient, load(window + tap3), sum3)
        sum4 = fma(gradient, load(window + tap4), sum4)
        sum5 = fma(gradient, load(window + tap5), sum5)
        sum6 = fma(gradient, load(window + tap6), sum6)
        sum7 = fma(gradient, load(window + tap7), sum7)
        sum8 = fma(gradient, load(window + tap8), sum8)
        dy_sum = dy_sum + gradient
    add_to_tap_sum(sums, segment, 0, sum0)
    add_to_tap_sum(sums, segment, 1, sum1)
    add_to_tap_sum(sums, segment, 2, sum2)
    add_to_tap_sum(sums, segment, 3, sum3)
    add_to_tap_sum(sums, segment, 4, sum4)
    add_to_tap_sum(sums, segment, 5, sum5)
    add_to_tap_sum(sums, segment, 6, sum6)
    add_to_tap_sum(sums, segment, 7, sum7)
    add_to_tap_sum(sums, segment, 8, sum8)
    return dy_sum


@kernel
def depthwise_weight_gradient(
    dy: Address,
    x: Address,
    weights: Address,
    segments: Address,
    segment_count: int,
    positions: Address,
    plane_count: int,
    y_stride: int,
    x_stride: int,
    panel_size: int,
    broadcast: int,
    add_bias: int,
    mode: int,
    sums: Address,
) -> None:
    """Write the gradient to `weights`, with MODE_STORE or MODE_ADD_SQUARES.

    The gradient of the bias is 0 unless `add_bias`. `sums` is scratch of `panel_size` bytes.
    """
    bias_sum = sums + panel_size - VECTOR_BYTES
    for plane in range(plane_count):
        for offset in range(0, panel_size, VECTOR_BYTES):
            store(sums + offset, 0.0)
        for index in range(segment_count):
            segment = get_segment(segments, index)
            dy_sum = correlate_segment(
                sums, dy + plane * y_stride, x + plane * x_stride, segment, positions, x_stride
            )
            if add_bias and segment[abi.SEGMENT_IS_FIRST]:
                store(bias_sum, load(bias_sum) + dy_sum)
        gradient = get_plane_weights(weights, plane, panel_size, broadcast)
        for offset in range(0, panel_size, VECTOR_BYTES):
            total = load(sums + offset)
            output = gradient + offset
            if mode == abi.MODE_ADD_SQUARES:
                total = total * total
            if broadcast:
                previous = 0.0 if mode == abi.MODE_STORE else as_float32(output)[0]
                as_float32(output)[0] = previous + sum_lanes(total)
            else:
                store(output, total if mode == abi.MODE_STORE else load(output) + total)
