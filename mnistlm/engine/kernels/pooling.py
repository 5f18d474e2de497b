"""Pooling over windows of vectors.

windows: offset table [window_count, (offset of the output in y, offset of the window in x)]
taps:    offset table [tap_count] of a window's elements, relative to the window; taps[0] is 0
argmax:  laid out like y: the index in `taps` of each window's maximum, as a float32
scale:   float32 [1]
"""

from mnistlm.engine.abi import Address, OptionalAddress
from mnistlm.engine.kernels.simd import (
    as_float32,
    as_int32,
    get_relu_bound,
    kernel,
    load,
    load_pair,
    maximum,
    select_if_equal,
    select_if_greater,
    splat,
    store,
)

NO_ARGMAX = -1.0  # the fused ReLU is inactive, so no input receives a gradient


@kernel
def max_pool_forward(
    y: Address,
    x: Address,
    windows: Address,
    window_count: int,
    taps: Address,
    tap_count: int,
    argmax: OptionalAddress,
    fuse_relu: int,
) -> None:
    """y = the maximum of each window, followed by a ReLU if `fuse_relu`. Ties go to the first."""
    lower_bound = get_relu_bound(fuse_relu)
    for index in range(window_count):
        y_offset, x_offset = load_pair(windows, index)
        window = x + x_offset
        best_value = load(window)
        best_tap = splat(0.0)
        tap_in_lanes = splat(0.0)
        for tap in range(1, tap_count):
            value = load(window + as_int32(taps)[tap])
            tap_in_lanes = tap_in_lanes + 1.0
            best_tap = select_if_greater(value, best_value, tap_in_lanes, best_tap)
            best_value = maximum(value, best_value)
        store(y + y_offset, maximum(lower_bound, best_value))
        if argmax:
            store(
                argmax + y_offset, select_if_greater(best_value, lower_bound, best_tap, NO_ARGMAX)
            )


@kernel
def sum_pool_forward(
    y: Address,
    x: Address,
    windows: Address,
    window_count: int,
    taps: Address,
    tap_count: int,
    argmax: OptionalAddress,
    scale: Address,
) -> None:
    """y = scale · the sum of each window. With `argmax` only that tap counts: max pooling's JVP."""
    factor = splat(as_float32(scale)[0])
    for index in range(window_count):
        y_offset, x_offset = load_pair(windows, index)
        window = x + x_offset
        total = splat(0.0)
        tap_in_lanes = splat(0.0)
        for tap in range(tap_count):
            value = load(window + as_int32(taps)[tap])
            if argmax:
                value = select_if_equal(load(argmax + y_offset), tap_in_lanes, value)
            total = total + value
            tap_in_lanes = tap_in_lanes + 1.0
        store(y + y_offset, total * factor)


@kernel
def pool_backward(
    dy: Address,
    dx: Address,
    windows: Address,
    window_count: int,
    taps: Address,
    tap_count: int,
    argmax: OptionalAddress,
    scale: Address,
    accumulate: int,
) -> None:
    """Write scale · dy to every tap of each window in dx, or with `argmax` to that tap only.

    If `accumulate`, it adds to dx, which overlapping windows require.
    """
    factor = splat(as_float32(scale)[0])
    for index in range(window_count):
        y_offset, x_offset = load_pair(windows, index)
        window = dx + x_offset
        gradient = load(dy + y_offset) * factor
        tap_in_lanes = splat(0.0)
        best_tap = load(argmax + y_offset) if argmax else tap_in_lanes
        for tap in range(tap_count):
            address = window + as_int32(taps)[tap]
            value = select_if_equal(best_tap, tap_in_lanes, gradient) if argmax else gradient
            store(address, load(address) + value if accumulate else value)
            tap_in_lanes = tap_in_lanes + 1.0
