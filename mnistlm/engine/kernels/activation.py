"""Activation functions, and their first and second derivatives.

Every operand is `size` bytes of vectors, and `activation` is an index in `abi.ACTIVATIONS`. The
derivatives are computed from `saved`: the activation's output, or its input for GELU and SiLU,
which are not invertible.
"""

import math

from mnistlm.engine import abi
from mnistlm.engine.abi import Address
from mnistlm.engine.kernels.simd import (
    FloatVector,
    bitcast_to_floats,
    fma,
    inline,
    kernel,
    load,
    maximum,
    minimum,
    select_if_greater,
    splat,
    store,
    to_floats,
    to_ints,
)
from mnistlm.engine.target import VECTOR_BYTES
from mnistlm.spec.values import LEAKY_RELU_SLOPE, RELU6_MAX, TANH_GAIN, TANH_SLOPE

TANH_SATURATION = 9.0  # beyond this, tanh rounds to ±1 in float32
MIN_EXP_ARGUMENT = -87.0  # its exponential is about the smallest normal float32
FLOAT32_EXPONENT_BIAS = 127
FLOAT32_MANTISSA_BITS = 23


@inline
def tanh(x: FloatVector) -> FloatVector:
    """Return x·P(x²)/Q(x²), a minimax approximation that is accurate to a few ulps."""
    # A NaN passes through the clamp, so that divergence shows in the loss.
    x = maximum(-TANH_SATURATION, minimum(TANH_SATURATION, x))
    x2 = x * x
    p = fma(fma(fma(x2, 1.34196354e-08, 2.06611292e-05), x2, 3.49898802e-03), x2, 1.33839735e-01)
    q = fma(fma(fma(x2, 7.80465342e-07, 3.29102516e-04), x2, 2.58901758e-02), x2, 4.67172950e-01)
    return x * fma(p, x2, 1.0) / fma(q, x2, 1.0)


@inline
def exp_nonpositive(x: FloatVector) -> FloatVector:
    """Return eˣ for x ≤ 0, as 2ⁿ·eʳ with a Taylor series for |r| ≤ ½ log 2."""
    x = maximum(x, MIN_EXP_ARGUMENT)
    n = to_ints(fma(x, 1 / math.log(2), -0.5))
    r = fma(to_floats(n), -math.log(2), x)
    series = fma(fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6), r, 0.5)
    exp_r = fma(fma(series, r, 1.0), r, 1.0)
    return exp_r * bitcast_to_floats((n + FLOAT32_EXPONENT_BIAS) << FLOAT32_MANTISSA_BITS)


@inline
def compute_normal_cdf_and_pdf(x: FloatVector) -> tuple[FloatVector, FloatVector]:
    """Return Φ(x) and φ(x) of the standard normal distribution (Abramowitz and Stegun, 26.2.17)."""
    pdf = exp_nonpositive(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    magnitude = maximum(x, 0.0 - x)
    t = 1.0 / fma(magnitude, 0.2316419, 1.0)
    series = fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782)
    tail = pdf * t * fma(series, t, 0.319381530)
    return select_if_greater(x, 0.0, 1.0 - tail, tail), pdf


@inline
def compute_logistic_pair(x: FloatVector) -> tuple[FloatVector, FloatVector]:
    """Return σ(x) and 1 − σ(x), each with a small relative error in its tail."""
    exponential = exp_nonpositive(minimum(x, 0.0 - x))
    larger = 1.0 / (exponential + 1.0)
    smaller = exponential * larger
    return select_if_greater(x, 0.0, larger, smaller), select_if_greater(x, 0.0, smaller, larger)


@inline
def get_sigmoid_parameters(activation: int) -> tuple[float, float, float]:
    """Return (gain, slope, center), for which the activation is gain · tanh(slope · x) + center."""
    if activation == abi.ACTIVATION_SCALED_TANH:
        return TANH_GAIN, TANH_SLOPE, 0.0
    if activation == abi.ACTIVATION_LOGISTIC:
        return 0.5, 0.5, 0.5
    return 1.0, 1.0, 0.0


@inline
def compute_sigmoid_derivative(centered: FloatVector, gain: float, slope: float) -> FloatVector:
    """Return the derivative at the point where the output minus its center is `centered`."""
    return fma(centered * centered, -slope / gain, slope * gain)


@kernel
def activation_forward(y: Address, x: Address, size: int, activation: int) -> None:
    """y = f(x)."""
    if activation == abi.ACTIVATION_RELU:
        for offset in range(0, size, VECTOR_BYTES):
            store(y + offset, maximum(0.0, load(x + offset)))
    elif activation == abi.ACTIVATION_LEAKY_RELU:
        for offset in range(0, size, VECTOR_BYTES):
            value = load(x + offset)
            store(y + offset, maximum(value * LEAKY_RELU_SLOPE, value))
    elif activation == abi.ACTIVATION_GELU:
        for offset in range(0, size, VECTOR_BYTES):
            value = load(x + offset)
            cdf, _ = compute_normal_cdf_and_pdf(value)
            store(y + offset, value * cdf)
    elif activation == abi.ACTIVATION_RELU6:
        for offset in range(0, size, VECTOR_BYTES):
            store(y + offset, maximum(0.0, minimum(RELU6_MAX, load(x + offset))))
    elif activation == abi.ACTIVATION_SILU:
        for offset in range(0, size, VECTOR_BYTES):
            value = load(x + offset)
            logistic, _ = compute_logistic_pair(value)
            store(y + offset, value * logistic)
    else:
        gain, slope, center = get_sigmoid_parameters(activation)
        for offset in range(0, size, VECTOR_BYTES):
            store(y + offset, fma(tanh(load(x + offset) * slope), gain, center))


@kernel
def activation_backward(
    dx: Address, dy: Address, saved: Address, size: int, activation: int, squared: int
) -> None:
    """dx = dy · f′(x); or if `squared`, dy · f′(x)², for LeCun's diagonal Hessian estimate."""
    if activation == abi.ACTIVATION_RELU:
        for offset in range(0, size, VECTOR_BYTES):
            store(dx + offset, select_if_greater(load(saved + offset), 0.0, load(dy + offset), 0.0))
    elif activation == abi.ACTIVATION_LEAKY_RELU:
        negative_slope = splat(LEAKY_RELU_SLOPE**2 if squared else LEAKY_RELU_SLOPE)
        for offset in range(0, size, VECTOR_BYTES):
            derivative = select_if_greater(load(saved + offset), 0.0, 1.0, negative_slope)
            store(dx + offset, load(dy + offset) * derivative)
    elif activation == abi.ACTIVATION_GELU:
        for offset in range(0, size, VECTOR_BYTES):
            x = load(saved + offset)
            cdf, pdf = compute_normal_cdf_and_pdf(x)
            derivative = fma(x, pdf, cdf)
            factor = derivative * derivative if squared else derivative
            store(dx + offset, load(dy + offset) * factor)
    elif activation == abi.ACTIVATION_RELU6:
        for offset in range(0, size, VECTOR_BYTES):
            y = load(saved + offset)
            gradient = select_if_greater(y, 0.0, load(dy + offset), 0.0)
            store(dx + offset, select_if_greater(RELU6_MAX, y, gradient, 0.0))
    elif activation == abi.ACTIVATION_SILU:
        for offset in range(0, size, VECTOR_BYTES):
            x = load(saved + offset)
            logistic, complement = compute_logistic_pair(x)
            derivative = logistic * fma(x, complement, 1.0)
            factor = derivative * derivative if squared else derivative
            store(dx + offset, load(dy + offset) * factor)
    else:
        gain, slope, center = get_sigmoid_parameters(activation)
        for offset in range(0, size, VECTOR_BYTES):
            derivative = compute_sigmoid_derivative(load(saved + offset) - center, gain, slope)
            factor = derivative * derivative if squared else derivative
            store(dx + offset, load(dy + offset) * factor)


@kernel
def activation_hvp(
    out: Address, dy: Address, tangent: Address, saved: Address, size: int, activation: int
) -> None:
    """out = dy · tangent · f″(x), a term of the Hessian-vector product. For a smooth f."""
    gain, slope, center = get_sigmoid_parameters(activation)
    for offset in range(0, size, VECTOR_BYTES):
        value = load(saved + offset)
        if activation == abi.ACTIVATION_GELU:
            _, pdf = compute_normal_cdf_and_pdf(value)
            second_derivative = pdf * (2.0 - value * value)
        elif activation == abi.ACTIVATION_SILU:
            logistic, complement = compute_logistic_pair(value)
            second_derivative = logistic * complement * fma(value, complement - logistic, 2.0)
        else:
            centered = value - center
            derivative = compute_sigmoid_derivative(centered, gain, slope)
            second_derivative = derivative * centered * (-2 * slope / gain)
        store(out + offset, load(dy + offset) * load(tangent + offset) * second_derivative)
