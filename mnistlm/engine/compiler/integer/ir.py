"""The constants of a quantized network, and the memory layout of its tensors."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.compiler.ir import outer_sum
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import BufferRef, aligned_zeros, ceil_divide, wrap_array
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.spec import Net, Node, Padding, Shape

MAX_OVERHANG = 3  # rows or columns by which a tile of outputs may extend past a tensor


@dataclass(frozen=True, eq=False)
class IntegerLayerSpec:
    """output = lookup_table[clip(((accumulator + bias) × multiplier + half) >> shift) − low].

    `kind`, `weights` and `links` define the accumulator, as in `models.operations.Operation`, but a
    "window-sum" has one gain for each channel. It must fit in int32 even with the bias, and its
    product with the multiplier must be below 2^52. Inputs and hidden outputs must fit in int16.
    """

    node: Node
    kind: str
    weights: np.ndarray
    links: np.ndarray | None
    bias: np.ndarray  # [channel or 1, row or 1, column or 1]
    multipliers: np.ndarray  # likewise, and not negative
    shift: int
    max_product: int  # bounds |(accumulator + bias) × multiplier|
    clip_range: tuple[int, int]  # (low, high), inclusive
    lookup_table: np.ndarray | None
    input_addends: tuple[int, ...]  # for a "product": added to each stored input


class DeslantSpec(NamedTuple):
    """The fixed-point constants of deslanting: the last arguments of `integer_deslant`."""

    coordinate_bits: int
    slant_bits: int
    damping: int
    max_slant: int


@dataclass(frozen=True)
class IntegerNetworkSpec:
    """A quantized network. Its input is `input_gain` × pixel + `input_offset`."""

    net: Net
    layers: list[IntegerLayerSpec]  # one for each node
    input_gain: int
    input_offset: int
    deslant: DeslantSpec | None
    output_scale: float  # the real value of an output of 1


@dataclass(frozen=True)
class IntegerTensor:
    """Values stored as [sample, row, column, channel]. All strides and offsets are in bytes."""

    ref: BufferRef  # of the first value, which follows any margin
    shape: Shape
    element_bytes: int
    pixel_stride: int
    row_stride: int
    sample_stride: int

    @property
    def vector_count(self) -> int:
        """The number of vectors of LANES channels in a pixel."""
        return ceil_divide(self.shape[0], LANES)

    @property
    def unit_offsets(self) -> np.ndarray:
        """The offsets of the first sample's values, flattened from [channel, row, column]."""
        channel_offsets = np.arange(self.shape[0]) * self.element_bytes
        return outer_sum(channel_offsets, self.get_grid_offsets(self.shape[1:])).ravel()

    def get_grid_offsets(
        self, size: tuple[int, ...], stride: tuple[int, int] = (1, 1)
    ) -> np.ndarray:
        """Return offsets [row, column] of a grid of `size` points, `stride` pixels apart."""
        row_offsets = np.arange(size[0]) * stride[0] * self.row_stride
        return outer_sum(row_offsets, np.arange(size[1]) * stride[1] * self.pixel_stride)

    def get_position_offsets(
        self, sample_count: int, size: tuple[int, ...], stride: tuple[int, int] = (1, 1)
    ) -> np.ndarray:
        """Return the offsets of that grid in each sample, flattened from [sample, row, column]."""
        sample_offsets = np.arange(sample_count) * self.sample_stride
        return outer_sum(sample_offsets, self.get_grid_offsets(size, stride)).ravel()

    def get_window_offsets(self, sample_count: int, node: Node) -> np.ndarray:
        """Return the offset of each of the node's windows, which may start in the margin."""
        corner = node.padding.top * self.row_stride + node.padding.left * self.pixel_stride
        return self.get_position_offsets(sample_count, node.shape[1:], node.stride) - corner

    def select_sample(self, index: int) -> "IntegerTensor":
        """Return the tensor that starts at sample `index`."""
        return replace(self, ref=self.ref.offset_by(index * self.sample_stride))


def allocate_tensor(
    builder: PlanBuilder,
    shape: Shape,
    sample_count: int,
    element_bytes: int,
    channel_pitch: int,
    margin: Padding | None = None,
) -> IntegerTensor:
    """Allocate a tensor with `channel_pitch` elements per pixel.

    With a `margin`, even an empty one, all memory around the values holds zeros.
    """
    top, left, bottom, right = margin or Padding()
    pixel_stride = channel_pitch * element_bytes
    row_stride = (left + shape[2] + right) * pixel_stride
    sample_stride = (top + shape[1] + bottom) * row_stride
    overhang = MAX_OVERHANG * (row_stride + pixel_stride) + VECTOR_BYTES
    size = sample_count * sample_stride + overhang
    start = builder.allocate("y", size, abi.SPACE_SCRATCH, zeroed=margin is not None)
    ref = start.offset_by(top * row_stride + left * pixel_stride)
    return IntegerTensor(ref, shape, element_bytes, pixel_stride, row_stride, sample_stride)


def add_typed_constant(values: np.ndarray, dtype: type[np.generic]) -> BufferRef:
    """Copy `values` to a constant of `dtype`."""
    constant = aligned_zeros(values.shape, dtype)
    constant[...] = values
    return wrap_array(constant, "constant")


def split_into_vectors(values: np.ndarray) -> np.ndarray:
    """Reshape [channel, ...] to [vector, lane, ...], with zeros after the last channel."""
    widths = [(0, -len(values) % LANES)] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, widths).reshape(-1, LANES, *values.shape[1:])
