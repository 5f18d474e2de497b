"""The width and polarity of a single character's strokes, from closings at several scales.

Cleaning is part of a saved model's preprocessing, so this cannot be exchanged for `polarity.py`,
which is faster and serves lines and pages, but is less reliable on one large character.
"""

import numpy as np
from scipy import ndimage

from mnistlm.imaging.background import is_paper_sheet, remove_dark_strokes
from mnistlm.imaging.measurements import get_border_pixels
from mnistlm.imaging.resize import downsample

WORKING_SIDE = 160  # pixels
WINDOW_FRACTIONS = (1 / 24, 1 / 12, 1 / 6, 1 / 3)  # stroke widths to try, over the longer side
WINDOW_WEIGHTS = (1, 1, 1, 0.5)  # the widest also fills a character's loops, so it counts less
WINDOW_MARGIN = 1.6  # for strokes that cross, or run diagonally

# Light strokes need this much range above the median level, over the range below it.
MIN_LIGHT_HEADROOM = 0.6
LIGHT_STROKE_MARGIN = 1.03  # dark strokes are the more common, so they win a tie
MIN_FINE_STROKE_VARIATION = 0.12  # that writing adds to a broad light patch, over the patch's own

# Fractions of the sharp edges that the best window removes.
SUFFICIENT_EDGE_FRACTION = 0.8
MIN_EDGE_FRACTION = 0.2
SHADOW_THRESHOLD = 0.4  # of the deepest part of what a wider window would remove
MIN_SHADOW_BORDER_FRACTION = 0.7  # of that, which is connected to the border, in a shadow


def estimate_polarity_and_window(gray: np.ndarray) -> tuple[bool, float]:
    """Return whether the strokes of uint8 [H, W] are light, and a window that covers their width.

    The window is a fraction of the image's longer side.
    """
    image = downsample(gray.astype(np.float32), WORKING_SIDE)
    dark_closings = _compute_closings(image)
    low, median, high = np.percentile(image, (0, 50, 100))
    if high - median > MIN_LIGHT_HEADROOM * (median - low):
        light_closings = _compute_closings(-image)
        if _has_light_strokes(image, dark_closings, light_closings):
            return True, _select_window(-image, light_closings)
    return False, _select_window(image, dark_closings)


def _compute_closings(image: np.ndarray) -> list[np.ndarray]:
    side = max(image.shape)
    return [remove_dark_strokes(image, fraction * side) for fraction in WINDOW_FRACTIONS]


def _has_light_strokes(
    image: np.ndarray, dark_closings: list[np.ndarray], light_closings: list[np.ndarray]
) -> bool:
    """Removing the strokes reduces the total variation more than filling the gaps between them."""
    variation = _compute_variation(image, order=1)
    dark_gains = [variation - _compute_variation(closed, order=1) for closed in dark_closings]
    light_gains = [variation - _compute_variation(closed, order=1) for closed in light_closings]
    dark_score = np.dot(dark_gains, WINDOW_WEIGHTS)
    if np.dot(light_gains, WINDOW_WEIGHTS) <= LIGHT_STROKE_MARGIN * dark_score:
        return False
    # Fine dark lines on a broad light patch are writing on a small sheet of paper.
    patch_gain = light_gains[-1] - light_gains[0]
    has_fine_dark_lines = dark_gains[0] - light_gains[0] > MIN_FINE_STROKE_VARIATION * patch_gain
    return not (has_fine_dark_lines and is_paper_sheet(image))


def _select_window(image: np.ndarray, closings: list[np.ndarray]) -> float:
    """Return the smallest window that removes most of the sharp edges, but no shadow."""
    remaining_edges = np.array([_compute_variation(closed, order=2) for closed in closings])
    removed_edges = _compute_variation(image, order=2) - remaining_edges
    for index, fraction in enumerate(WINDOW_FRACTIONS[:-1]):
        if removed_edges[index] >= SUFFICIENT_EDGE_FRACTION * removed_edges.max():
            return WINDOW_MARGIN * fraction
        has_some_edges = removed_edges[index] > MIN_EDGE_FRACTION * removed_edges.max()
        if index > 0 and has_some_edges and _is_shadow(closings[-1] - closings[index]):
            return WINDOW_MARGIN * fraction
    return WINDOW_MARGIN * WINDOW_FRACTIONS[-1]


def _is_shadow(darkness: np.ndarray) -> bool:
    """Return whether most of `darkness` [H, W] is connected to the border."""
    mask = darkness > SHADOW_THRESHOLD * darkness.max()
    if not mask.any():
        return True
    label_image, _ = ndimage.label(mask)
    reaches_border = np.isin(label_image[mask], get_border_pixels(label_image))
    return bool(reaches_border.mean() > MIN_SHADOW_BORDER_FRACTION)


def _compute_variation(image: np.ndarray, order: int) -> float:
    """At `order` 1, the total variation. At 2, a measure of sharp edges, which shadows lack."""
    return sum(float((abs(np.diff(image, order, axis)) ** order).sum()) for axis in (0, 1))
