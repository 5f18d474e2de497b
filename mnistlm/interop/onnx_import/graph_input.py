"""The input of an ONNX graph, and the ways in which it can hold an image."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import isqrt, prod

import numpy as np
import onnx

from mnistlm.errors import InputError
from mnistlm.interop.onnx_import.tensor_view import make_indices
from mnistlm.spec import Shape
from mnistlm.spec.values import MAX_IMAGE_SIDE, MAX_UNITS, check_limit
from mnistlm.utils.formatting import format_list

IMAGE_CHANNEL_COUNTS = (1, 3)
INPUT_DTYPES = ("float32", "float64", "float16", "uint8")
MAX_BATCH_VALUES = 16 * MAX_UNITS
NORMALIZATION_HINT = (
    ". tf2onnx omitted the constants of a Keras Normalization layer: export the model without that "
    "layer, and give --mean and --std"
)


@dataclass(frozen=True)
class ImageLayout:
    shape: Shape  # (channels, height, width)
    is_channels_last: bool = False


@dataclass(frozen=True)
class GraphInput:
    name: str
    dtype: np.dtype
    batch_size: int  # 1 if it is dynamic
    sample_shape: tuple[int, ...]

    def get_indices(self, layout: ImageLayout) -> np.ndarray:
        """Return each element's index in the flattened image, as [1, *sample_shape]."""
        indices = make_indices(layout.shape)
        if layout.is_channels_last:
            indices = indices.transpose(1, 2, 0)
        return indices.reshape(1, *self.sample_shape)

    def list_layouts(self, prefers_channels_last: bool) -> list[ImageLayout]:
        """Return the images that the input can hold, the most likely first."""
        layouts = [
            layout
            for is_channels_last in (prefers_channels_last, not prefers_channels_last)
            for layout in self._generate_layouts(is_channels_last)
            if layout.shape[0] in IMAGE_CHANNEL_COUNTS and max(layout.shape) <= MAX_IMAGE_SIDE
        ]
        if not layouts:
            raise InputError(
                f"input {self.name!r} must be images of 1 or 3 channels and at most "
                f"{MAX_IMAGE_SIDE:,} pixels a side, got samples of shape {list(self.sample_shape)}"
            )
        return list(dict.fromkeys(layouts))

    def _generate_layouts(self, is_channels_last: bool) -> Iterator[ImageLayout]:
        match self.sample_shape:
            case (height, width, channels) if is_channels_last:
                yield ImageLayout((channels, height, width), channels > 1)
            case (channels, height, width):
                yield ImageLayout((channels, height, width))
            case (height, width):
                yield ImageLayout((1, height, width))
                if is_channels_last:
                    yield ImageLayout((width, 1, height), width > 1)
                else:
                    yield ImageLayout((height, 1, width))
            case (size,):
                for shape in _list_unflattened_shapes(size):
                    yield ImageLayout(shape, is_channels_last and shape[0] > 1)


def read_graph_input(graph: onnx.GraphProto) -> GraphInput:
    """Return the graph's one input, whose first axis is the batch."""
    constant_names = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constant_names]
    if len(inputs) != 1:
        names = format_list([repr(value.name) for value in inputs])
        hint = NORMALIZATION_HINT if "/normalization" in names else ""
        raise InputError(f"expected one input, got {len(inputs)}: {names}{hint}")
    name = inputs[0].name
    tensor_type = inputs[0].type.tensor_type
    dtypes = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(item)): item for item in INPUT_DTYPES}
    if tensor_type.elem_type not in dtypes:
        raise InputError(
            f"input {name!r} must be one of {format_list(INPUT_DTYPES)}, "
            f"got ONNX element type {tensor_type.elem_type}"
        )
    sizes = [dimension.dim_value for dimension in tensor_type.shape.dim]
    if len(sizes) < 2 or min(sizes[1:]) < 1:
        shape = [axis.dim_param or axis.dim_value for axis in tensor_type.shape.dim]
        raise InputError(
            f"input {name!r} must have a batch axis and a fixed size on the others, got {shape}"
        )
    batch_size = max(sizes[0], 1)
    check_limit(prod(sizes[1:]), MAX_UNITS, "values in a sample")
    check_limit(batch_size * prod(sizes[1:]), MAX_BATCH_VALUES, "values in an input batch")
    return GraphInput(name, np.dtype(dtypes[tensor_type.elem_type]), batch_size, tuple(sizes[1:]))


def _list_unflattened_shapes(size: int) -> list[Shape]:
    """Return the shapes of `size` values: square images, then one row, then the squarest."""
    shapes = []
    for channels in IMAGE_CHANNEL_COUNTS:
        pixel_count, remainder = divmod(size, channels)
        for height in range(isqrt(pixel_count) if remainder == 0 else 0, 0, -1):
            if pixel_count % height == 0:
                width = pixel_count // height
                shapes += [(channels, height, width), (channels, width, height)]
    return sorted(shapes, key=lambda shape: (shape[1] != shape[2], shape != (1, 1, size)))
