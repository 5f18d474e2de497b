"""Lays out all of a network's weights in one float32 buffer, in the order that kernels read."""

from dataclasses import dataclass
from math import prod

import numpy as np

from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.ops import BufferRef, aligned_zeros, ceil_divide, round_up
from mnistlm.engine.target import LANES
from mnistlm.spec import Net, Node, Shape
from mnistlm.spec.wiring import BIAS_SOURCE

Tensors = dict[str, np.ndarray]  # by name, shaped as in a model file

# A row of the optimizer state is a multiple of the first plus the second, in floats, so that the
# same weight in different rows maps to different cache sets.
ROW_ALIGNMENT = 1024
ROW_SKEW = 272


@dataclass(frozen=True)
class Region:
    """One layer's part of the buffer. All values count floats."""

    start: int
    size: int
    indices: Tensors  # by tensor name: the index of each entry, from `start`
    is_bias_vector: np.ndarray  # for each SIMD vector; biases get no penalty and no weight decay

    def locate_in(self, buffer: BufferRef) -> BufferRef:
        """Return the start of this region in `buffer`, which is laid out as the weights are."""
        return buffer.offset_by(FLOAT32_BYTES * self.start)


def get_training_masks(net: Net) -> Tensors:
    """Return `net.masks`, with masks for the shifts and gains of batch normalization added."""
    masks = dict(net.masks)
    for suffix, layers in (("shift", net.batch_norm_layers), ("gain", net.batch_norm_gain_layers)):
        for layer in layers:
            masks[f"{layer}.{suffix}"] = np.ones(net.nodes_by_name[layer].shape[0], bool)
    return masks


def get_center_shapes(net: Net) -> dict[str, Shape]:
    """Return the shape of each centered layer's centers.

    A convolution has one center for each input channel, and a dense layer one for each input. A
    layer without a bias is not centered, since the bias absorbs the change.
    """
    if not net.spec.uses_centering:
        return {}
    return {
        node.name: node.input_shape
        if node.connection_table is None
        else (node.input_shape[0], 1, 1)
        for node in net.nodes
        if node.is_matrix and node.has_bias and not node.frozen
    }


def get_output_channel_indices(channel_count: int, tap_count: int) -> np.ndarray:
    """Return the index of each output channel's first weight in a weight matrix.

    The matrix is stored as [panel of LANES output channels, tap and then bias, lane].
    """
    panels, lanes = np.divmod(np.arange(channel_count), LANES)
    return panels * (tap_count + 1) * LANES + lanes


class WeightLayout:
    """Converts between named tensors and the flat buffer.

    With `training`, the buffer also holds centers and batch normalization parameters.
    """

    def __init__(self, net: Net, training: bool = False) -> None:
        masks = get_training_masks(net) if training else net.masks
        center_shapes = get_center_shapes(net) if training else {}
        # These four are keyed by layer name.
        self.regions: dict[str, Region] = {}
        self.untied_bias_regions: dict[str, Region] = {}
        self.batch_norm_regions: dict[str, Region] = {}
        self.center_indices: Tensors = {}  # in the whole buffer
        end = 0
        for node in net.nodes:
            if not node.tensor_shapes:
                continue
            region = (
                _make_sparse_region(node, end) if node.wiring else _make_matrix_region(node, end)
            )
            self.regions[node.name] = region
            end += region.size
            if node.has_untied_bias:
                region = _make_bias_region([f"{node.name}.bias"], node.shape, end)
                self.untied_bias_regions[node.name] = region
                end += region.size
            names = [name for name in (f"{node.name}.shift", f"{node.name}.gain") if name in masks]
            if names:
                region = _make_bias_region(names, node.shape[:1], end)
                self.batch_norm_regions[node.name] = region
                end += region.size
            if node.name in center_shapes:
                channel_count, height, width = center_shapes[node.name]
                size = height * width * round_up(channel_count, LANES)
                channels_last = np.arange(end, end + size).reshape(height, width, -1)
                self.center_indices[node.name] = channels_last.transpose(2, 0, 1)[:channel_count]
                end += size
        self.size = round_up(end, ROW_ALIGNMENT) + ROW_SKEW
        self._sparse_masks = {name: mask for name, mask in masks.items() if not mask.all()}
        regions = [
            *self.regions.values(),
            *self.untied_bias_regions.values(),
            *self.batch_norm_regions.values(),
        ]
        region_by_tensor = {name: region for region in regions for name in region.indices}
        self._region_by_tensor = {name: region_by_tensor[name] for name in masks}

    def allocate_rows(self, row_count: int) -> np.ndarray:
        """Return float32 zeros [`row_count`, `size`]: a flat buffer in each row."""
        return aligned_zeros((row_count, self.size))

    def pack(self, tensors: Tensors, out: np.ndarray | None = None) -> np.ndarray:
        """Write `tensors` to `out`, or to a new buffer, with zeros for absent connections."""
        if out is None:
            out = aligned_zeros(self.size)
        for name, tensor in tensors.items():
            region = self._region_by_tensor[name]
            out[region.start :][region.indices[name]] = self._apply_mask(name, tensor)
        return out

    def unpack(self, buffer: np.ndarray) -> Tensors:
        """Return a copy of every tensor in `buffer`, with zeros for absent connections."""
        return {
            name: self._apply_mask(name, buffer[region.start :][region.indices[name]])
            for name, region in self._region_by_tensor.items()
        }

    def pack_centers(self, centers: Tensors, out: np.ndarray) -> None:
        """Write `centers`, keyed by layer name, to `out`. A missing layer gets zeros."""
        for layer, indices in self.center_indices.items():
            out[indices] = centers.get(layer, 0)

    def unpack_centers(self, buffer: np.ndarray) -> Tensors:
        return {layer: buffer[indices] for layer, indices in self.center_indices.items()}

    def _apply_mask(self, name: str, tensor: np.ndarray) -> np.ndarray:
        mask = self._sparse_masks.get(name)
        return tensor if mask is None else np.where(mask, tensor, 0)


def _make_matrix_region(node: Node, start: int) -> Region:
    """A layer with one weight for each channel is stored as the diagonal of a matrix.

    Without a tied bias, the bias entries belong to no tensor, and stay zero.
    """
    weight_name = f"{node.name}.weight"
    weight_shape = node.tensor_shapes[weight_name]
    channel_count = weight_shape[0]
    tap_count = prod(weight_shape[1:]) if node.is_matrix else channel_count
    channel_indices = get_output_channel_indices(channel_count, tap_count)
    tap_indices = np.arange(tap_count) * LANES
    if node.is_matrix:  # int32 saves memory, since there is an index for every weight
        weight_indices = np.add.outer(channel_indices, tap_indices, dtype=np.int32)
        weight_indices = weight_indices.reshape(weight_shape)
    else:
        weight_indices = channel_indices + tap_indices
    indices = {weight_name: weight_indices}
    if node.has_bias and not node.has_untied_bias:
        indices[f"{node.name}.bias"] = channel_indices + tap_count * LANES
    panel_count = ceil_divide(channel_count, LANES)
    is_bias_vector = np.tile(np.arange(tap_count + 1) == tap_count, panel_count)
    return Region(start, len(is_bias_vector) * LANES, indices, is_bias_vector)


def _make_bias_region(names: list[str], shape: tuple[int, ...], start: int) -> Region:
    """Tensors of one `shape`, all of which are treated as biases."""
    stride = round_up(prod(shape), LANES)
    entries = np.arange(prod(shape)).reshape(shape)
    indices = {name: index * stride + entries for index, name in enumerate(names)}
    size = len(names) * stride
    return Region(start, size, indices, np.ones(size // LANES, bool))


def _make_sparse_region(node: Node, start: int) -> Region:
    """The weights, then those that are used only as biases, then a zero for padding terms."""
    assert node.wiring
    _, link_sources, link_weights = node.wiring.links.T
    input_weights = link_weights[link_sources != BIAS_SOURCE]
    is_bias = np.bincount(input_weights, minlength=node.wiring.weight_count) == 0
    bias_start = round_up(int((~is_bias).sum()), LANES)
    indices = np.where(is_bias, bias_start + is_bias.cumsum(), (~is_bias).cumsum()) - 1
    size = round_up(bias_start + int(is_bias.sum()) + 1, LANES)
    is_bias_vector = np.arange(0, size, LANES) >= bias_start
    return Region(start, size, dict.fromkeys(node.tensor_shapes, indices), is_bias_vector)
