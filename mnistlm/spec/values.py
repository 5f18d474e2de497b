"""The types and limits of a spec's values, and the constants that define their meaning."""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct

from mnistlm.errors import InputError

MAX_IMAGE_SIDE = 1024  # pixels; also bounds a kernel, a stride and a padding
MAX_LAYERS = 200
MAX_CHANNELS = 4096  # output channels of one convolution
MAX_UNITS = 1 << 22  # output values of one layer
MAX_PARAMETERS = 100_000_000  # stored entries, including those that a connection table masks

# "scaled-tanh" is TANH_GAIN * tanh(TANH_SLOPE * x).
TANH_GAIN = 1.7159
TANH_SLOPE = 2 / 3
LEAKY_RELU_SLOPE = 0.01
RELU6_MAX = 6.0

# `input.deslant` estimates the slant as cov(row, column) / (var(row) + SLANT_DAMPING).
SLANT_DAMPING = 1.0  # pixels squared
MAX_SLANT = 1.0  # columns per row

# The classes for which `strings.numbers` synthesizes glyphs.
PUNCTUATION = ".,-/"
UNKNOWN_CHARACTER = "?"
NUMBER_CLASSES = "0123456789" + PUNCTUATION + UNKNOWN_CHARACTER

Shape = tuple[int, int, int]  # (channels, height, width)
Activation = Literal[
    "scaled-tanh", "tanh", "logistic", "relu", "relu6", "leaky-relu", "gelu", "silu", "linear"
]
NON_MONOTONIC_ACTIVATIONS = ("gelu", "silu")
LayerName = Annotated[str, Meta(min_length=1, max_length=64, pattern=r"^[^\x00-\x1f\x7f-\x9f]*\Z")]

PositiveInt = Annotated[int, Meta(ge=1, le=MAX_UNITS)]
NonNegativeInt = Annotated[int, Meta(ge=0, le=1 << 62)]
FiniteFloat = Annotated[float, Meta(ge=-1e6, le=1e6)]
NonNegativeFloat = Annotated[float, Meta(ge=0, le=1e6)]
PositiveFloat = Annotated[float, Meta(gt=0, le=1e12)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
FractionBelowOne = Annotated[float, Meta(ge=0, lt=1)]

Length = Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIDE)]
PaddingLength = Annotated[int, Meta(ge=0, le=MAX_IMAGE_SIDE)]
# One number, or (height, width). msgspec 0.23 crashes on `Length | tuple[Length, Length]`.
Size2d = Length | Annotated[tuple[Length, ...], Meta(min_length=2, max_length=2)]
# One number, (rows, columns), (top, left, bottom, right), or "same".
PaddingKey = (
    PaddingLength
    | Annotated[tuple[PaddingLength, ...], Meta(min_length=2, max_length=4)]
    | Literal["same"]
)


class Padding(NamedTuple):
    """Pixels added on each side of a layer's input, in the order of ONNX's `pads`."""

    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0

    @property
    def is_symmetric(self) -> bool:
        return (self.top, self.left) == (self.bottom, self.right)


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A TOML table of a spec. Its field names are the keys in spec files and model files."""


def to_pair(value: int | tuple[int, ...]) -> tuple[int, int]:
    """Return (height, width) for a key that may give one number for both."""
    return (value, value) if isinstance(value, int) else (value[0], value[1])


def check_limit(count: int, limit: int, description: str) -> None:
    """Raise InputError if `count` exceeds `limit`. `description` names what is counted."""
    if count > limit:
        raise InputError(f"the limit is {limit:,} {description}, got {count:,}")
