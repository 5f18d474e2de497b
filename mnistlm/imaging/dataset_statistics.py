"""The size, color, pixel range and background of a dataset's images, from a sample of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mnistlm.errors import InputError
from mnistlm.imaging.config import PixelRange, PreprocessOverrides, Size
from mnistlm.imaging.image_file import ImageBatch, ImageFile
from mnistlm.imaging.measurements import get_border_pixels
from mnistlm.imaging.pixel_range import UINT8_RANGE, infer_dataset_range, to_uint8
from mnistlm.imaging.preprocess import MAX_DECODED_SIDE

SAMPLE_COUNT = 100  # images
QUANTILE_COUNT = 400  # that represent each image when the range of 16-bit or float files is found
# A background is plain if more than this fraction of the border pixels are this close to one level.
MIN_PLAIN_FRACTION = 0.5
MAX_PLAIN_DEVIATION = 4  # gray levels


@dataclass(frozen=True)
class DatasetStatistics:
    """Properties of a dataset's images as they are stored.

    Attributes:
        size: (height, width), or None if the images differ in size.
        channels: 1 or 3.
        pixel_range: The stored values of black and white.
        pixel_type: The name of the widest dtype.
        gray_samples: Up to `SAMPLE_COUNT` of the images, each as uint8 [H, W].
        has_color: Whether some image has channels that differ.
    """

    size: Size | None
    channels: int
    pixel_range: PixelRange
    pixel_type: str
    gray_samples: list[np.ndarray]
    has_color: bool


def select_sample_indices(image_count: int) -> list[int]:
    """Return up to `SAMPLE_COUNT` evenly spaced indices below `image_count`."""
    return np.linspace(0, image_count - 1, min(image_count, SAMPLE_COUNT)).astype(int).tolist()


def compute_statistics(
    images: ImageBatch, overrides: PreprocessOverrides, origin: str
) -> DatasetStatistics:
    """Examine all the values of an array, or a sample of files. Errors call them `origin`."""
    indices = select_sample_indices(len(images))
    pixel_range = overrides.pixel_range
    if isinstance(images, np.ndarray):
        samples = list(images[indices])
        sizes = {images.shape[1:3]}
        pixel_range = pixel_range or infer_dataset_range(images, origin)
        has_color = images.ndim == 4 and any(map(_has_color, images))
    else:
        decoded = list(_decode_readable([images[index] for index in indices]))
        samples = [image for image, _ in decoded]
        sizes = {size for _, size in decoded}
        if pixel_range is None and any(sample.dtype != np.uint8 for sample in samples):
            pixel_range = _infer_high_bit_depth_range(images, origin)
        pixel_range = pixel_range or UINT8_RANGE
        has_color = any(map(_has_color, samples))
    gray_samples = [_to_gray_sample(sample, pixel_range, origin) for sample in samples]
    size = sizes.pop() if len(sizes) == 1 else None
    if overrides.transpose:
        gray_samples = [gray.T for gray in gray_samples]
        size = size and size[::-1]
    channels = 3 if any(sample.ndim == 3 for sample in samples) else 1
    widest_dtype = max((sample.dtype for sample in samples), key=lambda dtype: dtype.itemsize)
    return DatasetStatistics(
        size, channels, pixel_range, widest_dtype.name, gray_samples, has_color
    )


def find_background_level(gray_samples: Sequence[np.ndarray]) -> int | None:
    """Return the level of a plain background that the uint8 images share, or None."""
    border_pixels = np.concatenate([get_border_pixels(gray) for gray in gray_samples]).astype(int)
    level = int(np.bincount(border_pixels).argmax())
    plain_fraction = np.mean(abs(border_pixels - level) <= MAX_PLAIN_DEVIATION)
    return level if plain_fraction > MIN_PLAIN_FRACTION else None


def _has_color(image: np.ndarray) -> bool:
    return image.ndim == 3 and bool((image[..., 1:3] != image[..., :1]).any())


def _decode_readable(image_files: Sequence[ImageFile]) -> Iterator[tuple[np.ndarray, Size]]:
    """Skip unreadable files, which preprocessing will report. Raise InputError if all are."""
    from mnistlm.imaging.decode import decode_image

    errors = []
    for image_file in image_files:
        try:
            yield decode_image(image_file, MAX_DECODED_SIDE)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(image_files):
        raise errors[0]


def _infer_high_bit_depth_range(image_files: Sequence[ImageFile], origin: str) -> PixelRange:
    """Return one range for all the files that have more than 8 bits per pixel."""
    quantiles = [
        np.sort(image, axis=None)[np.linspace(0, image.size - 1, QUANTILE_COUNT).astype(int)]
        for image, _ in _decode_readable(image_files)
        if image.dtype != np.uint8
    ]
    return infer_dataset_range(np.stack(quantiles), origin)


def _to_gray_sample(image: np.ndarray, pixel_range: PixelRange, origin: str) -> np.ndarray:
    if image.dtype == np.uint8 and pixel_range[1] > 255:  # an 8-bit file among deeper ones
        pixel_range = UINT8_RANGE
    # Preprocessing will report non-finite values, with the index of their image.
    image = to_uint8(np.nan_to_num(image, posinf=0, neginf=0), origin, pixel_range)
    if image.ndim == 2:
        return image
    from mnistlm.imaging.color import to_grayscale

    return to_grayscale(image)
