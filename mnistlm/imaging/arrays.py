"""Conversion of arrays, tensors, Pillow images and lists of them to an ImageBatch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnistlm.errors import InputError
from mnistlm.imaging.config import MAX_SIDE, MNIST_CONFIG, Size
from mnistlm.imaging.image_file import ImageBatch, ImageFile
from mnistlm.utils.diagnostics import Diagnostic

MAX_ARRAY_SIDE = 4 * MAX_SIDE
CHANNEL_COUNTS = (1, 3, 4)

# Telling flattened images from the rows of one image.
MIN_FLATTENED_SIDE = {1: 3, 3: 8}  # of a square image, by its channel count
MIN_ROW_COUNT = 4  # that are needed to measure a matrix's autocorrelation
MAX_ASPECT_RATIO = 4  # a more elongated matrix is unlikely to be one image
SAMPLED_ROW_COUNT = 200
SIGNIFICANT_DIFFERENCE_RATIO = 0.9  # between the mean differences at two lags


class BatchAxisIsLast(Diagnostic, frozen=True):
    """The array called `origin` was read with its last axis as the batch axis."""

    origin: str

    def format_message(self) -> str:
        return f"In {self.origin}, the last axis counts the images."


class ChannelOrderInferred(Diagnostic, frozen=True):
    """The flattened color images of `origin` were read as planar (CHW) or interleaved (HWC)."""

    origin: str
    is_planar: bool

    def format_message(self) -> str:
        if self.is_planar:
            return f"Each row of {self.origin} holds a red, a green and a blue plane."
        return f"Each row of {self.origin} holds red, green and blue by turns."


def _is_pillow_image(value: Any) -> bool:
    return hasattr(value, "getbands")  # duck typing, so that Pillow need not be imported


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


def is_pillow_batch(images: Any) -> bool:
    """Return whether `images` is a Pillow image, or a non-empty list or tuple of them."""
    if isinstance(images, list | tuple):
        return bool(images) and all(map(_is_pillow_image, images))
    return _is_pillow_image(images)


def to_array(values: Any) -> np.ndarray:
    """Convert an array, a PyTorch tensor, a Pillow image or a list of any of these to an array.

    A tensor may require gradients, be on any device or have a float dtype that NumPy lacks. A
    Pillow image is set upright by its EXIF orientation, and its palette is looked up.
    """
    if _is_pillow_image(values):
        from mnistlm.imaging.decode import decode_draft

        return decode_draft(ImageFile.from_pillow(values, "The image"), lambda size: 1)[0]
    if _is_tensor(values):
        return _convert_tensor(values)
    is_list = isinstance(values, list | tuple)
    if is_list and any(_is_pillow_image(item) or _is_tensor(item) for item in values):
        values = [to_array(item) for item in values]
    try:
        return np.asarray(values)
    except ValueError as error:
        raise InputError("The images differ in size. Pass them one at a time.") from error


def _convert_tensor(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.element_size() < 4:  # NumPy has no bfloat16
        tensor = tensor.float()
    return np.asarray(tensor)


def to_image_batch(
    images: Any, expected_sizes: Sequence[Size], origin: str, label_count: int | None = None
) -> tuple[ImageBatch, list[Diagnostic]]:
    """Convert in-memory images of any common layout to a batch, without changing their values.

    Args:
        images: Anything that `to_array` takes.
        expected_sizes: The (height, width) that flattened images are likely to have.
        origin: The name of `images` in messages.
        label_count: Identifies the batch axis. Without it, `images` may also be a single image.

    Returns:
        The batch, and what had to be inferred about its layout. Pillow images may differ in size,
        and give a list of ImageFile. Anything else gives an array [N, H, W] or [N, H, W, C].
    """
    if not is_pillow_batch(images):
        return to_array_batch(to_array(images), expected_sizes, origin, label_count)
    pillow_images = [images] if _is_pillow_image(images) else images
    image_files = [
        ImageFile.from_pillow(image, f"image {number}")
        for number, image in enumerate(pillow_images, start=1)
    ]
    return image_files, []


def to_array_batch(
    array: np.ndarray, expected_sizes: Sequence[Size], origin: str, label_count: int | None = None
) -> tuple[np.ndarray, list[Diagnostic]]:
    """As `to_image_batch`, for an array. The result is [N, H, W] or [N, H, W, C]."""
    if array.dtype.kind not in "buif":
        raise InputError(f"{origin} holds {array.dtype.name} values where pixels were expected.")
    if not array.size:
        raise InputError(f"{origin} holds no images: its shape is {array.shape}.")
    diagnostics: list[Diagnostic] = []
    if _is_batch_axis_last(array.shape, expected_sizes, label_count):
        diagnostics.append(BatchAxisIsLast(origin))
        array = np.moveaxis(array, -1, 0)
    elif label_count in (None, 1) and _is_single_image(array, expected_sizes):
        array = array[None]

    image_shape = infer_image_shape(array.shape[1], expected_sizes) if array.ndim == 2 else None
    if image_shape is None:
        batch = _move_channels_last(array, origin)
    else:
        batch = array.reshape(-1, *image_shape)
        if len(image_shape) == 3:
            is_planar = _has_planar_channels(array, image_shape[1])
            diagnostics.append(ChannelOrderInferred(origin, is_planar))
            if is_planar:
                batch = np.moveaxis(array.reshape(-1, 3, *image_shape[:2]), 1, 3)
    if max(batch.shape[1:3]) > MAX_ARRAY_SIDE:
        raise InputError(f"{origin} has images over the limit of {MAX_ARRAY_SIDE:,} pixels a side.")
    return batch, diagnostics


def infer_image_shape(value_count: int, expected_sizes: Sequence[Size]) -> tuple[int, ...] | None:
    """Return the (H, W) or (H, W, 3) of a flattened image: an expected size, or else a square."""
    for channel_count, min_side in MIN_FLATTENED_SIDE.items():
        sizes = list(expected_sizes)
        side = math.isqrt(value_count // channel_count)
        if side >= min_side:
            sizes.append((side, side))
        for height, width in sizes:
            if height * width * channel_count == value_count:
                return (height, width) if channel_count == 1 else (height, width, channel_count)
    return None


def _is_batch_axis_last(
    shape: tuple[int, ...], expected_sizes: Sequence[Size], label_count: int | None
) -> bool:
    """Return whether `shape` is [pixels, N], [H, W, N] or [H, W, C, N], as is usual in MATLAB."""
    if len(shape) < 2 or label_count == 1:
        return False
    if label_count is not None and not shape[0] == shape[-1] == label_count:
        return shape[-1] == label_count
    if len(shape) not in (3, 4) or (shape[:2] not in expected_sizes and shape[0] != shape[1]):
        return False
    if len(shape) == 3:
        return shape[2] not in (*CHANNEL_COUNTS, shape[1]) and shape[1:] not in expected_sizes
    return shape[2] in CHANNEL_COUNTS and shape[3] not in CHANNEL_COUNTS


def _is_single_image(array: np.ndarray, expected_sizes: Sequence[Size]) -> bool:
    if array.ndim == 2:
        return array.shape in expected_sizes or not _has_flattened_rows(array, expected_sizes)
    if array.ndim == 3:
        return array.shape[2] in CHANNEL_COUNTS and array.shape[1:] not in expected_sizes
    return array.ndim == 1


def _has_flattened_rows(matrix: np.ndarray, expected_sizes: Sequence[Size]) -> bool:
    """Return whether each row of `matrix` is a whole image, as against a row of one image."""
    row_count, value_count = matrix.shape
    image_shape = infer_image_shape(value_count, expected_sizes)
    if image_shape is None:
        return False
    is_expected = image_shape[:2] in expected_sizes
    if row_count < MIN_ROW_COUNT or (is_expected and row_count < value_count / MAX_ASPECT_RATIO):
        return True
    if len(image_shape) == 3:
        is_tall = row_count > MAX_ASPECT_RATIO * value_count
        return is_expected or is_tall or image_shape[0] >= MNIST_CONFIG.size[0]
    # In a flattened image, the value one width further on is the pixel below, and so is more
    # similar than the value half a width further on. In the row of one image it is less similar.
    width = image_shape[1]
    at_width = _compute_lag_difference(matrix, width)
    at_half_width = _compute_lag_difference(matrix, math.ceil(width / 2))
    if at_width < SIGNIFICANT_DIFFERENCE_RATIO * at_half_width:
        return True
    return is_expected and not at_half_width < SIGNIFICANT_DIFFERENCE_RATIO * at_width


def _has_planar_channels(matrix: np.ndarray, width: int) -> bool:
    """The pixel below is `width` values further on if so, and 3 × `width` if interleaved."""
    return _compute_lag_difference(matrix, width) < _compute_lag_difference(matrix, 3 * width)


def _compute_lag_difference(matrix: np.ndarray, lag: int) -> float:
    """Return the mean absolute difference between values `lag` apart in a row."""
    sample = matrix[:: len(matrix) // SAMPLED_ROW_COUNT + 1].astype(float)
    return float(abs(sample[:, lag:] - sample[:, :-lag]).mean())


def _move_channels_last(array: np.ndarray, origin: str) -> np.ndarray:
    """Return [N, H, W], [N, H, W, C] or [N, C, H, W] as [N, H, W] or [N, H, W, C], with C > 1."""
    if array.ndim == 3:
        return array
    if array.ndim == 4:
        for batch in (array, np.moveaxis(array, 1, 3)):
            if batch.shape[3] in CHANNEL_COUNTS:
                return batch[..., 0] if batch.shape[3] == 1 else batch
    raise InputError(
        f"{origin} has shape {array.shape}. Expected N×H×W, the same with an axis of 1, 3 or 4 "
        "channels, or a row for each image with a square number of pixels. Give signals or "
        "feature vectors the shape N×1×W."
    )
