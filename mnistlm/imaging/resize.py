"""Resizing. Pillow filters as it shrinks, so nothing aliases."""

import numpy as np
from PIL import Image

from mnistlm.imaging.config import MID_GRAY, Size


def downsample_by_factor(image: np.ndarray, factor: int) -> np.ndarray:
    """Average blocks of `factor`×`factor` pixels. A `factor` below 2 returns `image` itself."""
    if factor <= 1:
        return image
    if image.dtype in (np.uint8, np.float32):
        return np.asarray(Image.fromarray(image).reduce(factor))
    return downsample_by_factor(image.astype(np.float32), factor).round().astype(image.dtype)


def downsample(image: np.ndarray, max_side: int) -> np.ndarray:
    """Downsample by an integer factor, so that the longer side is at most 1.5 × `max_side`."""
    return downsample_by_factor(image, round(max(image.shape[:2]) / max_side))


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize uint8 [H, W] or [H, W, 3], or float32 [H, W], to (height, width), bicubically."""
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BICUBIC))


def resize_and_pad(batch: np.ndarray, content_size: Size, size: Size) -> np.ndarray:
    """Resize a uint8 batch to `content_size`, and center it on zeros of `size`."""
    height, width = content_size
    top = (size[0] - height + 1) // 2
    left = (size[1] - width + 1) // 2
    padded = np.zeros((len(batch), *size, *batch.shape[3:]), np.uint8)
    for index, image in enumerate(batch):
        padded[index, top : top + height, left : left + width] = resize_image(image, content_size)
    return padded


def resize_mask(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Resize bool [H, W] to (height, width), bilinearly so that its outline stays smooth."""
    levels = Image.fromarray(mask.astype(np.uint8) * 255)
    return np.asarray(levels.resize((size[1], size[0]), Image.Resampling.BILINEAR)) > MID_GRAY
