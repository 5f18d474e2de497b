"""Giving a character the stroke width, size and position of the training images.

A character is float32 [H, W] of any size, from 0 on the background to 1, cropped to its strokes.
"""

from math import ceil

import numpy as np
from scipy import ndimage

from mnistlm.imaging.config import NormalizationSpec, Size, fit_size
from mnistlm.imaging.measurements import estimate_stroke_width, find_bounding_box, pad_with_zeros
from mnistlm.imaging.resize import downsample, resize_image

# Equalizing the intensity along strokes.
WORKING_SIDE = 256  # pixels
MAX_THIN_SIDE = 8  # pixels; so narrow a character is not downsampled, or it might vanish
LOCAL_PEAK_RADIUS = 0.75  # stroke widths
MIN_LOCAL_PEAK = 0.45  # of the global peak; fainter strokes are not raised to full intensity
BACKGROUND_CUTOFF = 0.2  # of the local peak, which maps to 0
INTENSITY_SPAN = 0.65  # of the local peak, above the cutoff, which maps to 1

# Changing the stroke width.
OVERSAMPLING = 3  # strokes are reshaped at this multiple of the final size
SOURCE_EDGE_THRESHOLD = 0.3  # the intensity that bounds a character before reshaping
RESHAPED_EDGE_THRESHOLD = 0.4  # and afterwards, relative to its peak
# A stroke width between these multiples of the target is left unchanged.
MIN_RELATIVE_WIDTH = 0.85
MAX_RELATIVE_WIDTH = 1.1
MIN_RELATIVE_WIDTH_IN_CROP = 0.4  # a tight crop has few pixels, and thickening would fill its loops
MIN_SHAPE_FRACTION = 0.5  # of the box, that thickening leaves to the character's shape
CORE_THRESHOLD = 0.45  # the intensity that bounds a stroke's core
CORE_THRESHOLD_PER_PIXEL = 0.35  # the same for a hairline, for each pixel of its width
MIN_CORE_WIDTH = 1.3  # pixels
MIN_REMAINING_DEPTH = 0.4  # of the target width, that thinning leaves on each side of a stroke


def equalize_strokes(character: np.ndarray) -> np.ndarray:
    """Divide by the local peak, so that a light pen stroke counts as much as a firm one."""
    if min(character.shape) > MAX_THIN_SIDE:
        character = downsample(character, WORKING_SIDE)
    peak = character.max()
    radius = int(max(1, LOCAL_PEAK_RADIUS * estimate_stroke_width(character / peak)))
    local_peak = ndimage.maximum_filter(character, 2 * radius + 1)
    relative_intensity = character / np.maximum(local_peak, MIN_LOCAL_PEAK * peak)
    return ((relative_intensity - BACKGROUND_CUTOFF) / INTENSITY_SPAN).clip(0, 1)


def normalize_character(
    character: np.ndarray,
    size: Size,
    normalization: NormalizationSpec,
    min_relative_width: float = MIN_RELATIVE_WIDTH,
) -> np.ndarray:
    """Return `character` as uint8 of `size`, with the stroke width and box of `normalization`.

    Strokes are thickened only if they are thinner than `min_relative_width` times the target.
    """
    extent = character[find_bounding_box(character > SOURCE_EDGE_THRESHOLD)].shape
    scale = OVERSAMPLING * min(normalization.box[0] / extent[0], normalization.box[1] / extent[1])
    padded = pad_with_zeros(character, 1)
    oversampled_size = (ceil(scale * padded.shape[0]), ceil(scale * padded.shape[1]))
    oversampled = resize_image(padded, oversampled_size)

    stroke_width = estimate_stroke_width(character) * scale
    target_width = OVERSAMPLING * normalization.stroke_width
    relative_width = stroke_width / target_width
    if not min_relative_width <= relative_width <= MAX_RELATIVE_WIDTH:
        if relative_width >= 1:
            target_width *= MAX_RELATIVE_WIDTH
        # Thicker strokes enlarge the character, which is then scaled down a little to fit its box.
        shape_fraction = max(MIN_SHAPE_FRACTION, 1 - target_width / (scale * max(extent)))
        growth = (target_width - stroke_width) / shape_fraction / 2
        if growth > 0:
            oversampled = _thicken_strokes(oversampled, growth, stroke_width)
        else:
            oversampled = _thin_strokes(oversampled, -growth, target_width)
    box = find_bounding_box(oversampled >= RESHAPED_EDGE_THRESHOLD * oversampled.max())
    return scale_and_center(oversampled[box], size, normalization)


def _thicken_strokes(character: np.ndarray, growth: float, stroke_width: float) -> np.ndarray:
    """Add `growth` pixels to each side of strokes that are `stroke_width` pixels wide."""
    # A stroke narrower than a pixel has been resampled to a fainter one, not a thinner one.
    threshold = min(CORE_THRESHOLD, CORE_THRESHOLD_PER_PIXEL * stroke_width, character.max())
    core = pad_with_zeros(character, int(growth) + 2) >= threshold
    radius = growth - max(0, MIN_CORE_WIDTH - stroke_width) / 2
    return (radius + 1 - ndimage.distance_transform_edt(~core)).clip(0, 1).astype(np.float32)


def _thin_strokes(character: np.ndarray, max_erosion: float, target_width: float) -> np.ndarray:
    """Erode each side by up to `max_erosion` pixels, but keep the center line of thinner parts."""
    depth = ndimage.distance_transform_edt(pad_with_zeros(character, 1) > 0.5)
    local_depth = ndimage.maximum_filter(depth, 2 * int(max_erosion) + 3)
    erosion = np.minimum(max_erosion, (local_depth - MIN_REMAINING_DEPTH * target_width).clip(0))
    return (depth - erosion).clip(0, 1).astype(np.float32)


def scale_and_center(
    subject: np.ndarray, size: Size, normalization: NormalizationSpec
) -> np.ndarray:
    """Fit a cropped float32 `subject` in the normalization's box. Return uint8 of `size`."""
    scaled = resize_image(subject, fit_size(subject.shape, normalization.box)).clip(0, 1)
    scaled *= 255 / max(scaled.max(), 1e-6)
    slices = []
    for axis in (0, 1):
        profile = scaled.sum(axis=1 - axis)
        length = len(profile)
        center = (length - 1) / 2
        if normalization.uses_center_of_mass and profile.any():
            center = float(profile @ np.arange(length) / profile.sum())
        start = min(max(round(normalization.center[axis] - center), 0), size[axis] - length)
        slices.append(slice(start, start + length))
    image = np.zeros(size, np.uint8)
    image[tuple(slices)] = scaled + 0.5  # the assignment truncates, so this rounds
    return image
