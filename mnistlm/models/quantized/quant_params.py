"""Affine quantization of activations: a code q represents scale × (q − zero_point)."""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct, field

from mnistlm.spec import Net
from mnistlm.spec.values import LEAKY_RELU_SLOPE, RELU6_MAX, TANH_GAIN, TANH_SLOPE

QMAX = 255  # the highest code of a pixel or of a hidden activation
LOGIT_LEVELS = 1 << 15  # codes from zero to the largest logit seen in calibration
MAX_LOGIT_CODE = 1 << 24  # in magnitude; larger logits are clipped
MAX_INPUT_GAIN = 16  # codes per pixel level
MAX_SHIFT_BITS = 40
MIN_SCALE = 1e-30
TANH_SATURATION = 3.2  # beyond this, tanh is within half a code of ±1


class QuantParams(Struct, frozen=True, forbid_unknown_fields=True):
    """The scale and zero point of a tensor. Zero is exactly representable, as padding needs."""

    scale: Annotated[float, Meta(ge=MIN_SCALE, le=1 / MIN_SCALE)] = field(name="step")
    zero_point: Annotated[int, Meta(ge=0, le=QMAX)] = field(default=0, name="zero")

    @classmethod
    def from_range(cls, low: float, high: float, max_code: int = QMAX) -> "QuantParams":
        """Return the parameters whose codes 0 to `max_code` span [low, high] and zero."""
        low = min(low, 0.0)
        high = max(high, 0.0)
        scale = (high - low) / max_code
        return cls(scale, round(-low / scale)) if scale > MIN_SCALE else cls(1.0)


class InputQuantParams(NamedTuple):
    """A pixel value p represents the network input scale × (gain × p + offset)."""

    scale: float
    gain: int
    offset: int


class ActivationSpec(NamedTuple):
    """An activation, and the input range outside which it changes by less than one code."""

    function: Callable[[np.ndarray], np.ndarray] | None  # None if clipping implements it
    low: float = -math.inf
    high: float = math.inf


def _compute_gelu(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def _compute_logistic(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


ACTIVATIONS = {
    "gelu": ActivationSpec(_compute_gelu, low=-TANH_SATURATION),
    "leaky-relu": ActivationSpec(lambda x: np.maximum(x, LEAKY_RELU_SLOPE * x)),
    "linear": ActivationSpec(None),
    "logistic": ActivationSpec(
        _compute_logistic, low=-2 * TANH_SATURATION, high=2 * TANH_SATURATION
    ),
    "relu": ActivationSpec(None, low=0.0),
    "relu6": ActivationSpec(None, low=0.0, high=RELU6_MAX),
    "scaled-tanh": ActivationSpec(
        lambda x: TANH_GAIN * np.tanh(TANH_SLOPE * x),
        low=-TANH_SATURATION / TANH_SLOPE,
        high=TANH_SATURATION / TANH_SLOPE,
    ),
    "silu": ActivationSpec(lambda x: x * _compute_logistic(x), low=-2 * TANH_SATURATION),
    "tanh": ActivationSpec(np.tanh, low=-TANH_SATURATION, high=TANH_SATURATION),
}


def get_input_quant_params(net: Net) -> InputQuantParams:
    """Quantize `input.range` with the smallest gain that makes the offset an integer.

    If no gain up to MAX_INPUT_GAIN does, the offset is rounded.
    """
    low, high = net.spec.input.range
    pixel_scale = abs(high - low) / QMAX
    exact_gains = (
        gain
        for gain in range(1, MAX_INPUT_GAIN)
        if abs(math.remainder(gain * low / pixel_scale, 1)) < 1e-6
    )
    gain = next(exact_gains, MAX_INPUT_GAIN)
    return InputQuantParams(
        scale=pixel_scale / gain,
        gain=gain if high > low else -gain,
        offset=round(gain * low / pixel_scale),
    )


def quantize_activation(
    activation: str, input_params: QuantParams
) -> tuple[QuantParams, np.ndarray | None]:
    """Return (output parameters, lookup table from input code to output code).

    The table is None for an activation that clipping implements.
    """
    function = ACTIVATIONS[activation].function
    if function is None:
        return input_params, None
    outputs = function(input_params.scale * (np.arange(QMAX + 1) - input_params.zero_point))
    output_params = QuantParams.from_range(float(outputs.min()), float(outputs.max()))
    codes = np.rint(outputs / output_params.scale) + output_params.zero_point
    return output_params, codes.clip(0, QMAX).astype(np.int64)


def choose_shift(factors: np.ndarray, max_multiplier: int) -> int:
    """Return the largest shift for which every round(factor × 2^shift) <= `max_multiplier`."""
    shift = math.floor(math.log2((max_multiplier + 0.5) / factors.max()))
    return int(np.clip(shift, 0, MAX_SHIFT_BITS))
