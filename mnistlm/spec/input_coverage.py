"""Finds the input pixels that no output depends on, and widens windows until there are none."""

from collections.abc import Collection
from itertools import groupby
from math import prod

import numpy as np
from msgspec.structs import replace

from mnistlm.spec.layers.base import INPUT, Layer, Node
from mnistlm.spec.network import Net
from mnistlm.spec.wiring import BIAS_SOURCE
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_list, format_shape

# Two 2×2 pools commonly drop this many trailing rows or columns, so it is not reported.
USUAL_REMAINDER_PIXELS = 2
MAX_REMAINDER_FRACTION = 1 / 8  # of the side; a larger remainder is reported at any stride


class UnusedPixels(Diagnostic, frozen=True):
    """Some pixels of the image cannot affect any output. Indices start at 0."""

    image_size: tuple[int, int]  # (height, width)
    pixel_count: int
    rows: tuple[int, ...]  # entirely unused
    columns: tuple[int, ...]
    layers: tuple[str, ...]  # those that skip part of their own input

    def format_message(self) -> str:
        regions = [
            f"{axis_name} {_format_ranges(indices)}"
            for axis_name, indices in (("rows", self.rows), ("columns", self.columns))
            if indices
        ]
        location = f" ({' and '.join(regions)}, counting from 0)" if regions else ""
        return (
            f"No output depends on {self.pixel_count:,} pixels of the "
            f"{format_shape(self.image_size)} input{location}. These layers skip part of their "
            f"input: {format_list(self.layers)}. Change their windows, or input.size."
        )


def find_unused_pixels(net: Net, image_size: tuple[int, int] | None = None) -> UnusedPixels | None:
    """Report the pixels that no output depends on, unless they are the remainder of a stride.

    `image_size` is the (height, width) of an image that is centered in a larger input. The padding
    around it is not reported. For a CTC network, whose lines have any width, only rows count.
    """
    height, width = image_size if image_size and not net.is_ctc else net.input_size
    top, left = net.get_image_offset((height, width))
    is_used = compute_used_pixel_mask(net)[top : top + height, left : left + width]
    required_height = height - _get_allowed_remainder(net, 0, height)
    required_width = width - _get_allowed_remainder(net, 1, width)
    if is_used[:required_height, :required_width].all():
        return None
    return UnusedPixels(
        image_size=(height, width),
        pixel_count=int((~is_used).sum()),
        rows=tuple(np.flatnonzero(~is_used.any(axis=1)).tolist()),
        columns=tuple(np.flatnonzero(~is_used.any(axis=0)).tolist()),
        layers=tuple(node.name for node in net.nodes if _skips_input(node)),
    )


def compute_used_pixel_mask(net: Net) -> np.ndarray:
    """Return bool [height, width]: the input positions with a path to some output.

    Channels are not distinguished. For a CTC network, a used row counts as used in every column.
    """
    masks = {node.name: np.zeros(node.shape[1:], bool) for node in net.nodes}
    masks[INPUT] = np.zeros(net.input_size, bool)
    masks[net.nodes[-1].name].fill(True)
    for node in reversed(net.nodes):
        input_mask = _backpropagate_mask(node, masks[node.name])
        for name in node.inputs:
            is_broadcast = masks[name].shape != input_mask.shape
            masks[name] |= input_mask.any() if is_broadcast else input_mask
    if net.is_ctc:
        masks[INPUT] |= masks[INPUT].any(axis=1, keepdims=True)
    return masks[INPUT]


def cover_whole_input(net: Net, fixed_layers: Collection[str] = ()) -> Net:
    """Widen the windows that drop trailing rows or columns, so that every pixel is used.

    No output shape changes. A window is widened only if pixels are lost otherwise, and never in
    `fixed_layers`.
    """
    if compute_used_pixel_mask(net).all():
        return net

    def build_with(replacements: dict[str, Layer]) -> Net:
        layers = tuple(replacements.get(node.name, node.layer) for node in net.nodes)
        return net.with_spec(replace(net.spec, layers=layers))

    widened_layers = {
        node.name: _widen_window(node, rows_only=net.is_ctc)
        for node in net.nodes
        if _can_widen_window(node) and node.name not in fixed_layers and _skips_input(node)
    }
    best_pixel_count = compute_used_pixel_mask(build_with(widened_layers)).sum()
    for name in list(widened_layers):
        other_layers = {key: layer for key, layer in widened_layers.items() if key != name}
        if compute_used_pixel_mask(build_with(other_layers)).sum() == best_pixel_count:
            widened_layers = other_layers
    return build_with(widened_layers)


def _can_widen_window(node: Node) -> bool:
    """Return whether a larger kernel leaves the padding and the spacing of the taps unchanged."""
    if not hasattr(node.layer, "kernel"):
        return False
    return node.dilation == (1, 1) and getattr(node.layer, "padding", None) != "same"


def _widen_window(node: Node, rows_only: bool) -> Layer:
    """Return the layer with windows that end exactly at the end of its padded input."""
    kernel = list(node.kernel)
    stride = list(node.stride)
    for axis in (0,) if rows_only else (0, 1):
        padded_length = node.padded_size[axis]
        window_count = node.shape[1 + axis]
        if node.layer.is_channelwise and kernel[axis] == stride[axis]:
            stride[axis] = padded_length // window_count  # keeps a pool's overlap small
        kernel[axis] = padded_length - (window_count - 1) * stride[axis]
    return replace(node.layer, kernel=tuple(kernel), stride=tuple(stride))


def _skips_input(node: Node) -> bool:
    """Return whether some position of the node's input reaches none of its outputs."""
    return not _backpropagate_mask(node, np.ones(node.shape[1:], bool)).all()


def _backpropagate_mask(node: Node, output_mask: np.ndarray) -> np.ndarray:
    """Return the input positions [height, width] that the outputs in `output_mask` depend on."""
    input_size = node.input_shape[1:]
    if node.codes is not None:
        return np.full(input_size, output_mask.any())
    if node.wiring:
        units, sources, _ = node.wiring.links.T
        is_live = output_mask.ravel()[units % output_mask.size] & (sources != BIAS_SOURCE)
        input_mask = np.zeros(prod(input_size), bool)
        input_mask[sources[is_live] % input_mask.size] = True
        return input_mask.reshape(input_size)
    row_mask = _backpropagate_axis(node, 0, output_mask)
    return _backpropagate_axis(node, 1, row_mask.T).T


def _backpropagate_axis(node: Node, axis: int, mask: np.ndarray) -> np.ndarray:
    """Map bool [output index, n] to [input index, n] along the node's spatial `axis`."""
    input_length = node.input_shape[1 + axis]
    padding = node.padding[axis]
    stride = node.stride[axis]
    padded_mask = np.zeros((node.padded_size[axis], mask.shape[1]), bool)
    for offset in range(0, node.window_size[axis], node.dilation[axis]):
        padded_mask[offset : offset + len(mask) * stride : stride] |= mask
    return padded_mask[padding : padding + input_length]


def _get_allowed_remainder(net: Net, axis: int, length: int) -> int:
    """Return how many of the last of `length` rows (axis 0) or columns may go unreported."""
    first_stride = next((node.stride[axis] for node in net.nodes if node.stride[axis] > 1), None)
    if first_stride is None:
        return 0
    remainder = max(first_stride - 1, USUAL_REMAINDER_PIXELS)
    return min(remainder, max(int(MAX_REMAINDER_FRACTION * length), 1))


def _format_ranges(indices: tuple[int, ...]) -> str:
    """Format sorted indices such as (1, 4, 5, 6) as "1, 4-6"."""
    ranges = []
    for _, group in groupby(enumerate(indices), key=lambda pair: pair[1] - pair[0]):
        consecutive = [index for _, index in group]
        first, last = consecutive[0], consecutive[-1]
        ranges.append(str(first) if first == last else f"{first}-{last}")
    return format_list(ranges)
