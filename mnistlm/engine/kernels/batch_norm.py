"""Batch normalization over one block of samples, with the samples in the lanes.

x, y, dx, dy: vector [channel, group, position]. A group is LANES samples and takes `group_size`
              bytes; channels are `channel_stride` bytes apart.
valid:        vector [group]: 1 in a lane that holds a sample, and 0 in a lane that is padding
moments:      vector [channel, (mean, variance)], with the same value in every lane
shifts:       float32 [channel], usually called β
gains:        float32 [channel], usually called γ; 1 if absent

A sum is limited by the latency of its additions, so two channels are summed at a time. Saved
activations are usually out of cache, so each pass prefetches those of the pass after it.
"""

from mnistlm.engine import abi
from mnistlm.engine.abi import Address, OptionalAddress
from mnistlm.engine.kernels.simd import (
    FloatVector,
    as_float32,
    fma,
    get_record,
    get_relu_bound,
    inline,
    kernel,
    load,
    maximum,
    prefetch,
    select_if_greater,
    splat,
    sqrt,
    store,
    sum_lanes,
)
from mnistlm.engine.target import VECTOR_BYTES

VectorPair = tuple[FloatVector, FloatVector]
# mean, 1 / std, gain / std, shift
ChannelParameters = tuple[FloatVector, FloatVector, FloatVector, FloatVector]


@kernel
def mask_valid_samples(valid: Address, records: Address, sample_count: int) -> None:
    """Fill `valid`. A sample without a label is padding."""
    for sample in range(sample_count):
        as_float32(valid)[sample] = get_record(records, sample)[abi.RECORD_LABEL] != abi.NO_LABEL


@inline
def compute_inverse_count(valid: int, group_count: int, group_size: int) -> float:
    """Return 1 / the number of valid values in a channel."""
    sample_count = 0.0
    for group in range(group_count):
        sample_count += sum_lanes(load(valid + group * VECTOR_BYTES))
    return 1 / (max(sample_count, 1.0) * (group_size // VECTOR_BYTES))


@inline
def load_channel(moments: int, shifts: int, gains: int, channel: int) -> ChannelParameters:
    channel_moments = moments + 2 * channel * VECTOR_BYTES
    inverse_std = 1.0 / sqrt(load(channel_moments + VECTOR_BYTES) + abi.BATCH_NORM_EPSILON)
    scale = inverse_std * (as_float32(gains)[channel] if gains else 1.0)
    return load(channel_moments), inverse_std, scale, splat(as_float32(shifts)[channel])


@inline
def accumulate_sums(sums: VectorPair, value: FloatVector, factor: FloatVector) -> VectorPair:
    """Add to (Σ value, Σ value · factor)."""
    return sums[0] + value, fma(value, factor, sums[1])


@inline
def load_gradient(
    dy: int, x: int, offset: int, parameters: ChannelParameters, lower_bound: FloatVector
) -> VectorPair:
    """Return the gradient before the ReLU, and x − mean."""
    mean, _, scale, shift = parameters
    centered = load(x + offset) - mean
    normalized = fma(centered, scale, shift)
    return select_if_greater(normalized, lower_bound, load(dy + offset), 0.0), centered


@kernel
def batch_norm_forward(
    y: Address,
    x: Address,
    moments: Address,
    valid: Address,
    channel_count: int,
    channel_stride: int,
    group_count: int,
    group_size: int,
    shifts: Address,
    gains: OptionalAddress,
    fuse_relu: int,
) -> None:
    """y = gain · (x − mean) / std + shift, followed by a ReLU if `fuse_relu`. Writes `moments`."""
    inverse_count = compute_inverse_count(valid, group_count, group_size)
    lower_bound = get_relu_bound(fuse_relu)
    for first in range(0, channel_count, 2):
        last = min(first + 1, channel_count - 1)
        first_x = x + first * channel_stride
        last_x = x + last * channel_stride

        # Summing differences from one of the values avoids cancellation in the variance.
        first_pivot = splat(as_float32(first_x)[0])
        last_pivot = splat(as_float32(last_x)[0])
        first_sums = last_sums = (splat(0.0), splat(0.0))
        for group in range(group_count):
            lane_mask = load(valid + group * VECTOR_BYTES)
            for offset in range(group * group_size, (group + 1) * group_size, VECTOR_BYTES):
                prefetch(first_x + offset + (y - x))
                prefetch(last_x + offset + (y - x))
                difference = (load(first_x + offset) - first_pivot) * lane_mask
                first_sums = accumulate_sums(first_sums, difference, difference)
                difference = (load(last_x + offset) - last_pivot) * lane_mask
                last_sums = accumulate_sums(last_sums, difference, difference)

        for channel in range(first, last + 1):
            pivot = first_pivot if channel == first else last_pivot
            sums, square_sums = first_sums if channel == first else last_sums
            mean_difference = splat(sum_lanes(sums) * inverse_count)
            mean_square = splat(sum_lanes(square_sums) * inverse_count)
            channel_moments = moments + 2 * channel * VECTOR_BYTES
            store(channel_moments, pivot + mean_difference)
            store(channel_moments + VECTOR_BYTES, mean_square - mean_difference * mean_difference)
            mean, _, scale, shift = load_channel(moments, shifts, gains, channel)
            start = channel * channel_stride
            for offset in range(start, start + group_count * group_size, VECTOR_BYTES):
                normalized = fma(load(x + offset) - mean, scale, shift)
                store(y + offset, maximum(lower_bound, normalized))


@kernel
def batch_norm_backward(
    dx: Address,
    dy: Address,
    x: Address,
    moments: Address,
    valid: Address,
    channel_count: int,
    channel_stride: int,
    group_count: int,
    group_size: int,
    shifts: Address,
    gains: OptionalAddress,
    fuse_relu: int,
    parameter_gradients: Address,
) -> None:
    """Write dx, and the gradients of the shifts and gains.

    `parameter_gradients` starts with the shifts' gradient. The gains' gradient follows at the same
    distance as `gains` follows `shifts`.
    """
    inverse_count = compute_inverse_count(valid, group_count, group_size)
    lower_bound = get_relu_bound(fuse_relu)
    for first in range(0, channel_count, 2):
        last = min(first + 1, channel_count - 1)
        first_channel = load_channel(moments, shifts, gains, first)
        last_channel = load_channel(moments, shifts, gains, last)
        distance = (last - first) * channel_stride

        # First pass: the sums of the gradient before the ReLU, and of its product with x − mean.
        first_sums = last_sums = (splat(0.0), splat(0.0))
        start = first * channel_stride
        for offset in range(start, start + group_count * group_size, VECTOR_BYTES):
            gradient, centered = load_gradient(dy, x, offset, first_channel, lower_bound)
            first_sums = accumulate_sums(first_sums, gradient, centered)
            gradient, centered = load_gradient(dy, x, offset + distance, last_channel, lower_bound)
            last_sums = accumulate_sums(last_sums, gradient, centered)

        # Second pass: add the terms that flow through the mean and the variance.
        for channel in range(first, last + 1):
            parameters = first_channel if channel == first else last_channel
            _, inverse_std, scale, _ = parameters
            gradient_sums, weighted_sums = first_sums if channel == first else last_sums
            as_float32(parameter_gradients)[channel] = sum_lanes(gradient_sums)
            if gains:
                gain_gradients = as_float32(parameter_gradients + gains - shifts)
                gain_gradients[channel] = sum_lanes(weighted_sums * inverse_std)
            mean_gradient = splat(sum_lanes(gradient_sums) * inverse_count)
            variance_term = inverse_std * inverse_std * (-sum_lanes(weighted_sums) * inverse_count)
            for group in range(group_count):
                masked_scale = scale * load(valid + group * VECTOR_BYTES)
                start = channel * channel_stride + group * group_size
                for offset in range(start, start + group_size, VECTOR_BYTES):
                    prefetch(x + offset + 2 * channel_stride)
                    gradient, centered = load_gradient(dy, x, offset, parameters, lower_bound)
                    total = fma(centered, variance_term, gradient - mean_gradient)
                    store(dx + offset, total * masked_scale)


@kernel
def zero_padding_samples(
    x: Address,
    valid: Address,
    channel_count: int,
    channel_stride: int,
    group_count: int,
    group_size: int,
) -> None:
    """Multiply x by `valid` in place, so that padding adds nothing to a sum over the samples."""
    for channel in range(channel_count):
        channel_x = x + channel * channel_stride
        for group in range(group_count):
            lane_mask = load(valid + group * VECTOR_BYTES)
            for offset in range(group * group_size, (group + 1) * group_size, VECTOR_BYTES):
                store(channel_x + offset, load(channel_x + offset) * lane_mask)
