"""Whether the text of a line or a page is lighter than its background."""

import numpy as np

from mnistlm.imaging.morphology import blur_binomial, compute_window_sums
from mnistlm.imaging.resize import resize_mask

SAMPLE_SIDE = 400  # a larger image is subsampled to about this many pixels squared
WINDOW_FRACTION = 1 / 6  # of the shorter side: the neighborhood that a pixel is compared with
MIN_LIGHT_SKEW = 0.15  # dark text is the more common, so it wins a near tie


def has_light_foreground(gray: np.ndarray, mask: np.ndarray | None = None) -> bool:
    """Return whether the text in uint8 [H, W] is light on dark, under any illumination.

    Strokes deviate far to one side of their neighborhood's mean, and a shadow's edge to both sides,
    so the sign of the deviations' third moment decides.

    Args:
        gray: The image.
        mask: bool, at any resolution: the part of the image to examine. None for all of it.
    """
    step = 1 + int(gray.size**0.5 / SAMPLE_SIDE)
    sample = blur_binomial(gray)[::step, ::step]
    radius = 1 + int(WINDOW_FRACTION * min(sample.shape) / 2)
    if mask is None:
        deviations = sample - compute_window_sums(sample, radius) / (2 * radius + 1) ** 2
    else:
        inside = resize_mask(mask, sample.shape)
        sums = compute_window_sums(sample * inside, radius)[inside]
        deviations = sample[inside] - sums / compute_window_sums(inside, radius)[inside]
    cubes = deviations * deviations * deviations
    return bool(cubes.sum() > MIN_LIGHT_SKEW * abs(cubes).sum())
