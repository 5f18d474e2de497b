"""Whether a sample of a dataset's images shows writing, solid objects or scenes."""

from collections.abc import Sequence

import numpy as np

from mnistlm.imaging.config import ContentKind
from mnistlm.imaging.dataset_statistics import find_background_level
from mnistlm.imaging.measurements import (
    estimate_stroke_width,
    fill_concavities,
    find_bounding_box,
    get_border_pixels,
)

MIN_SOLID_FRACTION = 0.35  # of a dataset of objects; a few characters are always solid
SHAPE_THRESHOLD = 0.2  # of the peak contrast
MAX_BLURRED_SIDE = 20  # pixels; in so small an image blur fills the holes, so the threshold is:
BLURRED_SHAPE_THRESHOLD = 0.6
MIN_SOLIDITY = 0.85  # a solid shape's area, over that with its concavities filled
MIN_SOLID_THICKNESS = 0.18  # of its longer side


def infer_content_kind(gray_samples: Sequence[np.ndarray]) -> ContentKind:
    """Classify uint8 images. Any that lack a plain background count as scenes."""
    if find_background_level(gray_samples) is None:
        return "scenes"
    contrasts = [
        abs(gray - np.float32(np.median(get_border_pixels(gray)))) for gray in gray_samples
    ]
    are_solid = [_is_solid(contrast) for contrast in contrasts if contrast.any()]
    return "writing" if are_solid and np.mean(are_solid) <= MIN_SOLID_FRACTION else "objects"


def _is_solid(foreground: np.ndarray) -> bool:
    """Return whether the shape in float [H, W] is thick, with few holes or concavities."""
    is_blurred = max(foreground.shape) <= MAX_BLURRED_SIDE
    threshold = BLURRED_SHAPE_THRESHOLD if is_blurred else SHAPE_THRESHOLD
    mask = foreground >= threshold * foreground.max()
    mask = mask[find_bounding_box(mask)]
    if mask.sum() <= MIN_SOLIDITY * fill_concavities(mask).sum():
        return False
    return estimate_stroke_width(mask) > MIN_SOLID_THICKNESS * max(mask.shape)
