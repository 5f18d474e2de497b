"""The inputs of `read`, which are decoded on demand at the resolution that a step needs."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mnistlm.datasets.file_tree import list_files
from mnistlm.errors import InputError
from mnistlm.imaging import ImageFile
from mnistlm.imaging.arrays import CHANNEL_COUNTS, to_array
from mnistlm.imaging.color import has_low_contrast, remove_alpha, to_grayscale
from mnistlm.imaging.config import Size
from mnistlm.imaging.decode import decode_draft
from mnistlm.imaging.image_file import has_image_suffix, list_pages
from mnistlm.imaging.pillow_io import MAX_PIXELS, check_pixel_count
from mnistlm.imaging.pixel_range import to_uint8
from mnistlm.imaging.resize import downsample_by_factor
from mnistlm.utils.file_io import InputFile


@dataclass(frozen=True, eq=False)
class ImageSource:
    """A page of an image file, or uint8 pixels in memory."""

    name: str
    content: ImageFile | np.ndarray

    def load_pixels(
        self, target_area: float = MAX_PIXELS, mode: str | None = None
    ) -> tuple[np.ndarray, Size]:
        """Return uint8 [H, W] or [H, W, 3], and the full (height, width).

        A JPEG file may be decoded in the Pillow `mode`, and reduced towards `target_area` pixels.
        """
        if isinstance(self.content, np.ndarray):
            return self.content, (len(self.content), self.content.shape[1])
        pixels, full_size = decode_draft(
            self.content, lambda size: _compute_reduction_factor(size, target_area), mode
        )
        return to_uint8(pixels, self.name), full_size

    def load_grayscale(self, target_area: float) -> "GrayscaleImage":
        """Return the image in grayscale, reduced to about `target_area` pixels if it has more."""
        pixels, full_size = self.load_pixels(target_area, "L")
        if pixels.ndim == 2 and has_low_contrast(pixels):  # the text may differ only in hue
            pixels, full_size = self.load_pixels(target_area)
        gray = to_grayscale(pixels)
        gray = downsample_by_factor(gray, _compute_reduction_factor(gray.shape, target_area))
        return GrayscaleImage(self, gray, full_size)


class GrayscaleImage(NamedTuple):
    """A decoded source, possibly at a reduced resolution."""

    source: ImageSource
    pixels: np.ndarray  # uint8 [H, W]
    full_size: Size  # (height, width) of the source


def _compute_reduction_factor(size: tuple[int, ...], target_area: float) -> int:
    return round(math.sqrt(math.prod(size) / target_area))


def collect_sources(inputs: Any) -> list[ImageSource]:
    """Return a source for each file, TIFF page, image in a directory, array or Pillow image."""
    if not isinstance(inputs, list | tuple | Iterator):
        inputs = [inputs]
    sources: list[ImageSource] = []
    for item in inputs:
        if isinstance(item, ImageSource):
            sources.append(item)
        elif isinstance(item, str | os.PathLike):
            for file in _list_image_files(item):
                sources += [ImageSource(str(page), page) for page in list_pages(file)]
        else:
            for image in _add_batch_axis(to_array(item)):
                name = f"picture {len(sources) + 1}"
                sources.append(ImageSource(name, _to_gray_or_rgb(to_uint8(image, name))))
    return sources


def _list_image_files(path: str | os.PathLike[str]) -> list[InputFile]:
    if not os.path.isdir(path):
        return [InputFile.from_path(path)]
    files = [file for file in list_files(os.fspath(path)) if has_image_suffix(file.name)]
    if not files:
        raise InputError(f"The directory {os.fspath(path)} contains no image files.")
    return files


def _add_batch_axis(array: np.ndarray) -> np.ndarray:
    """Validate one image or a batch, and return it as [N, H, W] or [N, H, W, channels]."""
    if array.dtype.kind not in "buif":
        raise InputError(
            "pictures must be paths, Pillow images or numeric arrays, "
            f"got dtype {array.dtype.name} with shape {array.shape}"
        )
    batch = array[None] if _is_image_shape(array.shape) else array
    if batch.ndim < 3 or 0 in batch.shape[1:] or not _is_image_shape(batch.shape[1:]):
        raise InputError(
            "pictures must have the shape H×W or H×W×channels, or be a batch of those, "
            f"got shape {array.shape}"
        )
    check_pixel_count(math.prod(batch.shape[1:3]), "The picture")
    return batch


def _is_image_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in CHANNEL_COUNTS)


def _to_gray_or_rgb(image: np.ndarray) -> np.ndarray:
    if image.ndim == 2 or image.shape[2] == 3:
        return image
    return image[..., 0] if image.shape[2] == 1 else remove_alpha(image)
