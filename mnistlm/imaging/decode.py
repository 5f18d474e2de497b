"""Decoding image files of any mode and size to upright, opaque arrays."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from PIL import Image

from mnistlm.errors import InputError
from mnistlm.imaging import pillow_io
from mnistlm.imaging.color import to_grayscale
from mnistlm.imaging.config import PixelRange, Size
from mnistlm.imaging.image_file import ImageFile
from mnistlm.imaging.pixel_range import to_uint8
from mnistlm.imaging.resize import downsample
from mnistlm.utils.file_io import InputFile, translate_parser_errors


def decode_image(image_file: ImageFile, max_side: int) -> tuple[np.ndarray, Size]:
    """Return the pixels, and the (height, width) of the upright image at full resolution.

    The pixels are as `pillow_io.convert_to_array` gives them. Grayscale images and JPEGs are
    downsampled toward `max_side` pixels on the longer side.
    """
    pixels, full_size = decode_draft(image_file, lambda size: max(size) // max_side)
    if pixels.ndim == 2:
        pixels = downsample(pixels, max_side)
    return pixels, full_size


def decode_draft(
    image_file: ImageFile, get_max_reduction: Callable[[Size], int], mode: str | None = None
) -> tuple[np.ndarray, Size]:
    """Return the pixels, and the (height, width) of the upright image at full resolution.

    Args:
        image_file: The image to decode.
        get_max_reduction: Maps the stored (height, width) to the largest factor by which a JPEG may
            be reduced as it is decoded, which is faster. Other formats are not reduced.
        mode: With "L", a JPEG's color is not decoded.
    """
    with _open(image_file) as image:
        is_caller_image = image is image_file.opened_image  # which must not be altered
        if image_file.page is not None:
            image.seek(image_file.page)
        elif not is_caller_image:
            pillow_io.seek_main_page(image)
        width, height = image.size
        pillow_io.check_pixel_count(width * height, image_file.file.path)
        factor = 1 if image_file.box else max(get_max_reduction((height, width)), 1)
        if (mode or factor > 1) and not is_caller_image:
            image.draft(mode, (math.ceil(width / factor), math.ceil(height / factor)))
        pixels, is_sideways = pillow_io.convert_to_array(image)
    if image_file.box:
        pixels = _crop_to_box(pixels, image_file.box, str(image_file))
        return pixels, (pixels.shape[0], pixels.shape[1])
    if not pixels.size:
        raise InputError(f"{image_file} has no pixels: its size is {width}×{height}.")
    return pixels, (width, height) if is_sideways else (height, width)


def _open(image_file: ImageFile) -> AbstractContextManager[Image.Image]:
    if image_file.opened_image is None:
        return pillow_io.open_image(image_file.file)
    return _guard_opened_image(image_file.opened_image, image_file.file)


@contextmanager
def _guard_opened_image(image: Image.Image, file: InputFile) -> Iterator[Image.Image]:
    """Pillow loads lazily, so the caller's image may yet turn out to be damaged."""
    with translate_parser_errors(file, "a picture"):
        yield image


def _crop_to_box(pixels: np.ndarray, box: tuple[int, int, int, int], origin: str) -> np.ndarray:
    left, top, right, bottom = np.maximum(box, 0)
    crop = pixels[top:bottom, left:right]
    if not crop.size:
        raise InputError(f"{origin}: the box lies outside the picture.")
    return crop


def load_grayscale(
    image: np.ndarray | ImageFile, max_side: int, pixel_range: PixelRange | None, origin: str
) -> np.ndarray:
    """Return one array or file as uint8 [H, W].

    Args:
        image: An array [H, W] or [H, W, C], or a file.
        max_side: As for `decode_image`. An array keeps its size.
        pixel_range: As for `to_uint8`.
        origin: The image's name in error messages.
    """
    pixels = decode_image(image, max_side)[0] if isinstance(image, ImageFile) else image
    return to_grayscale(to_uint8(pixels, origin, pixel_range))


def decode_grayscale(image_file: ImageFile, max_side: int) -> np.ndarray:
    """Return a file as uint8 [H, W], downsampled to about `max_side` pixels on the longer side."""
    return downsample(load_grayscale(image_file, max_side, None, str(image_file)), max_side)
