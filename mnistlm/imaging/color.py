"""Conversion of color to grayscale, and of transparency to a plain background."""

import numpy as np
from PIL import Image

from mnistlm.imaging.config import MID_GRAY

# A single channel replaces the luma if its range of levels is more than this many times as wide.
CHANNEL_CONTRAST_RATIO = 3
# Opaque pixels whose levels span less than this are all foreground, with no background among them.
MAX_UNIFORM_SPAN = 40


def to_grayscale(image: np.ndarray) -> np.ndarray:
    """Convert uint8 [H, W], [H, W, 3] or [H, W, 4] to uint8 [H, W].

    The result is the luma, unless one channel has far more contrast, as for red on green.
    """
    if image.ndim == 2:
        return image
    rgb = Image.fromarray(remove_alpha(image) if image.shape[2] == 4 else image)
    luma = np.asarray(rgb.convert("L"))
    if has_low_contrast(luma):
        channel_spans = np.ptp(rgb.getextrema(), axis=1)
        if max(channel_spans) > CHANNEL_CONTRAST_RATIO * int(np.ptp(luma)):
            return np.asarray(rgb.getchannel(int(np.argmax(channel_spans))))
    return luma


def has_low_contrast(luma: np.ndarray) -> bool:
    """Return whether uint8 `luma` is so flat that `to_grayscale` may prefer a single channel."""
    return CHANNEL_CONTRAST_RATIO * (int(luma.max()) - int(luma.min())) < 255


def remove_alpha(image: np.ndarray) -> np.ndarray:
    """Convert uint8 [H, W, 4] to [H, W, 3] with `flatten_transparency`."""
    return np.asarray(flatten_transparency(Image.fromarray(image)).convert("RGB"))


def flatten_transparency(image: Image.Image) -> Image.Image:
    """Composite an RGBA image over a plain gray level.

    That is the image's own background level if its opaque part has one, and otherwise black or
    white, whichever contrasts with the opaque part.
    """
    alpha = np.asarray(image.getchannel("A"))
    opaque_levels = np.asarray(image.convert("L"))[alpha >= max(1, alpha.max() / 2)]
    if opaque_levels.size in (0, alpha.size):
        return image
    level = int(np.median(opaque_levels))
    if opaque_levels.size < alpha.size / 2 or np.ptp(opaque_levels) < MAX_UNIFORM_SPAN:
        level = 0 if level > MID_GRAY else 255
    return Image.alpha_composite(Image.new("RGBA", image.size, (level,) * 3), image)
