"""The foreground of a character that fills its image, as one cut from a form or a line does.

Such an image has no space for a shadow, ruling or a desk, and the steps that remove those would
remove strokes that touch its border. A single threshold does better.
"""

import numpy as np
from scipy import ndimage

from mnistlm.imaging.components import EIGHT_CONNECTIVITY, find_components, remove_frames
from mnistlm.imaging.measurements import (
    compute_otsu_threshold,
    compute_span_fractions,
    estimate_stroke_width,
    get_border_pixels,
)
from mnistlm.imaging.resize import downsample

WORKING_SIDE = 96  # pixels
MAX_BLURRED_SIDE = 16  # pixels; in so small an image, blur leaves no background to measure
MIN_CONTRAST = 20  # gray levels
MAX_FOREGROUND_FRACTION = 0.56  # the mean of its fractions of the image and of the border
MIN_SPAN_FRACTION = 0.7  # of the image's height or width, that the character spans
MAX_STROKE_WIDTH = 0.22  # of the longer side; anything thicker is a shadow or a blot
MIN_STROKE_AREA = 0.1  # of the largest component's
MAX_STROKE_COUNT = 5  # more strokes or gaps than these are ruling or texture
MAX_GAP_COUNT = 8
MIN_GAP_AREA = 0.01  # of the image

# An image larger than this may be a whole photo, so it must also pass the tests below.
MAX_CERTAIN_CROP_SIDE = 100  # pixels
MAX_PATCH_INTENSITY = 0.7  # of a region that is wider than any stroke
MAX_BACKGROUND_DEVIATION = 0.22  # the background's standard deviation
MIN_SHORTER_SPAN_FRACTION = 0.75  # of both the height and the width
MAX_BORDER_FRACTION = 0.38  # of the border, that may be foreground

FULL_INTENSITY_PERCENTILE = 20  # of the foreground's gray levels, which maps to an intensity of 1
TEXTURE_INTENSITY = 0.15  # below which is the background's texture
STROKE_INTENSITY = 0.42  # above which pixels join a component
MIN_COMPONENT_WEIGHT = 0.08  # of the main component's; a lighter one is a speck
MIN_SIDE_COMPONENT_WEIGHT = 0.4  # a lighter one at the left or right edge belongs to a neighbor


def extract_tight_crop(gray: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the foreground of uint8 [H, W] and the character's crop, or None if no tight crop.

    Both are float32 from 0 to 1.
    """
    small = downsample(gray, WORKING_SIDE)
    if max(gray.shape) <= MAX_BLURRED_SIDE or np.ptp(small) < MIN_CONTRAST:
        return None
    mask = small <= compute_otsu_threshold(small)
    if (mask.mean() + get_border_pixels(mask).mean()) / 2 > MAX_FOREGROUND_FRACTION:
        small = ~small
        mask = ~mask
    if not _is_spanning_strokes(mask):
        return None
    background_level = np.median(small[~mask])
    full_level = np.percentile(small[mask], FULL_INTENSITY_PERCENTILE)
    foreground = ((background_level - small) / (background_level - full_level)).astype(np.float32)
    may_be_photo = max(gray.shape) > MAX_CERTAIN_CROP_SIDE
    if may_be_photo and not _has_even_background(foreground, mask):
        return None
    foreground = ((foreground - TEXTURE_INTENSITY) / (1 - TEXTURE_INTENSITY)).clip(0, 1)
    return foreground, _crop_without_fragments(foreground)


def _is_spanning_strokes(mask: np.ndarray) -> bool:
    """Return whether bool [H, W] consists of a few thin strokes that span the image."""
    label_image, _ = ndimage.label(mask, EIGHT_CONNECTIVITY)
    areas = np.bincount(label_image.ravel())
    areas[0] = 0
    is_stroke = areas > MIN_STROKE_AREA * areas.max()
    strokes = is_stroke[label_image]
    gap_areas = np.bincount(ndimage.label(~strokes)[0].ravel())[1:]
    return bool(
        compute_span_fractions(strokes).max() >= MIN_SPAN_FRACTION
        and estimate_stroke_width(strokes) <= MAX_STROKE_WIDTH * max(mask.shape)
        and is_stroke.sum() <= MAX_STROKE_COUNT
        and (gap_areas > MIN_GAP_AREA * mask.size).sum() <= MAX_GAP_COUNT
    )


def _has_even_background(foreground: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether the background is free of shadows and of other surfaces."""
    window = int(MAX_STROKE_WIDTH * max(foreground.shape)) | 1  # odd
    return bool(
        ndimage.grey_opening(foreground, window).max() < MAX_PATCH_INTENSITY
        and foreground[~mask].std() < MAX_BACKGROUND_DEVIATION
        and get_border_pixels(mask).mean() < MAX_BORDER_FRACTION
        and compute_span_fractions(mask).min() >= MIN_SHORTER_SPAN_FRACTION
    )


def _crop_without_fragments(foreground: np.ndarray) -> np.ndarray:
    """Drop specks, and the ends of neighboring characters that reach in from either side."""
    threshold = (STROKE_INTENSITY - TEXTURE_INTENSITY) / (1 - TEXTURE_INTENSITY)
    components = remove_frames(find_components(foreground, threshold))
    weights = components.mass * components.intensity
    _, lefts, _, rights = components.boxes.T
    touches_side = (lefts == 0) | (rights == foreground.shape[1])
    min_weights = np.where(touches_side, MIN_SIDE_COMPONENT_WEIGHT, MIN_COMPONENT_WEIGHT)
    character, _, _ = components.crop(np.flatnonzero(weights >= min_weights * weights.max()))
    return character
