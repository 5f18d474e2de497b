"""The weight updates that are not fused into a GEMM (see `abi.MODE_SGD_STEP` for those).

weights:      the first row of the optimizer state, whose rows are `state_stride` bytes apart
offsets:      offset table [count] of the vectors to update
coefficients: float32 [abi.COEF_FIELD_COUNT]
"""

from mnistlm.engine import abi
from mnistlm.engine.abi import Address
from mnistlm.engine.kernels.simd import (
    FloatVector,
    as_float32,
    as_int32,
    fma,
    inline,
    kernel,
    load,
    maximum,
    minimum,
    select_if_greater,
    splat,
    sqrt,
    store,
    sum_lanes,
)
from mnistlm.engine.ops import CACHE_LINE_BYTES

ADAM_EPSILON = 1e-8
NORM_EPSILON = 1e-15  # added to a norm, whose square underflows not far below this


@inline
def compute_penalty_gradient(weight: FloatVector, l1: FloatVector, l2: FloatVector) -> FloatVector:
    """Return l1 · sign(weight) + l2 · weight."""
    l1_if_negative = select_if_greater(0.0, weight, 0.0 - l1, 0.0)
    return fma(weight, l2, select_if_greater(weight, 0.0, l1, l1_if_negative))


@inline
def clip_magnitude(x: FloatVector, limit: float) -> FloatVector:
    """Clip to [−limit, limit], keeping a NaN."""
    return maximum(splat(-limit), minimum(splat(limit), x))


@kernel
def apply_weight_penalty(
    weights: Address,
    offsets: Address,
    count: int,
    state_stride: int,
    coefficients: Address,
    penalties: Address,
) -> None:
    """w −= learning rate · step size · (l1 · sign(w) + l2 · w); `penalties` is (l1, l2)."""
    learning_rate = as_float32(coefficients)[abi.COEF_LEARNING_RATE]
    l1 = splat(learning_rate * as_float32(penalties)[0])
    l2 = splat(learning_rate * as_float32(penalties)[1])
    for index in range(count):
        address = weights + as_int32(offsets)[index]
        weight = load(address)
        step_size = load(address + abi.STATE_STEP_SIZES * state_stride)
        store(address, weight - compute_penalty_gradient(weight, l1, l2) * step_size)


@kernel
def adam_step(
    weights: Address,
    gradients: Address,
    offsets: Address,
    count: int,
    state_stride: int,
    coefficients: Address,
    decay_factor: Address,
) -> None:
    """Update both moments and the weights, with decoupled weight decay.

    `gradients` is laid out like `weights`, and `decay_factor` is float32 [1]. The step size of a
    weight that is masked out is 0.
    """
    rate = splat(as_float32(coefficients)[abi.COEF_ADAM_RATE])
    beta1 = splat(as_float32(coefficients)[abi.COEF_MOMENTUM])
    decay = splat(as_float32(decay_factor)[0])
    max_step = as_float32(coefficients)[abi.COEF_MAX_STEP]
    for index in range(count):
        offset = as_int32(offsets)[index]
        address = weights + offset
        first_address = address + abi.STATE_VELOCITY * state_stride
        second_address = address + abi.STATE_SECOND_MOMENT * state_stride
        gradient = load(gradients + offset)
        square = gradient * gradient
        first_moment = fma(load(first_address) - gradient, beta1, gradient)
        second_moment = fma(load(second_address) - square, abi.ADAM_BETA2, square)
        store(first_address, first_moment)
        store(second_address, second_moment)
        step_size = load(address + abi.STATE_STEP_SIZES * state_stride)
        scale = rate * step_size / (sqrt(second_moment) + ADAM_EPSILON)
        update = clip_magnitude(scale * first_moment, max_step)
        store(address, load(address) * decay - update)


@kernel
def nesterov_direction(
    weights: Address,
    gradients: Address,
    offsets: Address,
    count: int,
    state_stride: int,
    coefficients: Address,
    penalties: Address,
) -> None:
    """Update the velocity, and replace each gradient by step size · (gradient + β · velocity).

    `gradients` is laid out like `weights`. The gradient of `penalties`, (l1, l2), is added first.
    """
    momentum = splat(as_float32(coefficients)[abi.COEF_MOMENTUM])
    l1 = splat(as_float32(penalties)[0])
    l2 = splat(as_float32(penalties)[1])
    for index in range(count):
        offset = as_int32(offsets)[index]
        address = weights + offset
        velocity_address = address + abi.STATE_VELOCITY * state_stride
        gradient = load(gradients + offset) + compute_penalty_gradient(load(address), l1, l2)
        velocity = fma(load(velocity_address), momentum, gradient)
        store(velocity_address, velocity)
        step_size = load(address + abi.STATE_STEP_SIZES * state_stride)
        store(gradients + offset, fma(velocity, momentum, gradient) * step_size)


@kernel
def sum_masked_squares(
    weights: Address,
    directions: Address,
    offsets: Address,
    count: int,
    state_stride: int,
    total: Address,
) -> None:
    """Write Σ direction², over the weights whose step size is positive, to float32 `total` [1]."""
    sums = splat(0.0)
    for index in range(count):
        offset = as_int32(offsets)[index]
        step_size = load(weights + offset + abi.STATE_STEP_SIZES * state_stride)
        direction = select_if_greater(step_size, 0.0, load(directions + offset), 0.0)
        sums = fma(direction, direction, sums)
    as_float32(total)[0] = sum_lanes(sums)


@kernel
def normalized_step(
    weights: Address,
    directions: Address,
    offsets: Address,
    count: int,
    state_stride: int,
    coefficients: Address,
    square_sums: Address,
    square_sum_count: int,
) -> None:
    """w = decay factor · w − learning rate · step size · direction / ‖direction‖.

    The squared norm is the sum of `square_sums`, whose float32 values are a cache line apart.
    """
    squared_norm = 0.0
    for index in range(square_sum_count):
        squared_norm += as_float32(square_sums + index * CACHE_LINE_BYTES)[0]
    learning_rate = as_float32(coefficients)[abi.COEF_LEARNING_RATE]
    scale = splat(learning_rate) / (sqrt(splat(squared_norm)) + NORM_EPSILON)
    decay = splat(as_float32(coefficients)[abi.COEF_DECAY_FACTOR])
    max_step = as_float32(coefficients)[abi.COEF_MAX_STEP]
    for index in range(count):
        offset = as_int32(offsets)[index]
        address = weights + offset
        step_size = load(address + abi.STATE_STEP_SIZES * state_stride)
        update = clip_magnitude(load(directions + offset) * scale * step_size, max_step)
        store(address, load(address) * decay - update)
