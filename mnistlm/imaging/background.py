"""Estimating the background behind dark strokes, whose brightness may vary across an image."""

import numpy as np
from scipy import ndimage

from mnistlm.imaging.morphology import apply_closing

MAX_BORDER_STROKE_LENGTH = 0.6  # of a side: the longest stroke that may lie along it

# Detecting a sheet of paper.
PATCH_THRESHOLD = 0.3  # of the way from the darkest level to the lightest
MIN_SHEET_FRACTION = 0.05  # of the image
MIN_SHEET_AREA = 20  # pixels
MIN_SHEET_SOLIDITY = 0.75  # of its outline, that a sheet with writing on it fills
# Area over sqrt(det(covariance)) is 12 for any parallelogram, 4π for an ellipse, and less for
# irregular shapes.
PARALLELOGRAM_RATIO_RANGE = (11.6, 12.25)
PIXEL_VARIANCE = 1 / 12  # of a uniform distribution over one pixel


def estimate_background(image: np.ndarray, window: float) -> np.ndarray:
    """Return [H, W] without dark strokes narrower than `window` pixels, even along its border."""
    padded = np.pad(image, 1, mode="edge")
    for side in (padded[0], padded[-1], padded[:, 0], padded[:, -1]):
        side[:] = remove_dark_strokes(side, max(window, MAX_BORDER_STROKE_LENGTH * len(side)))
    return remove_dark_strokes(padded, window)[1:-1, 1:-1]


def remove_dark_strokes(image: np.ndarray, window: float) -> np.ndarray:
    """Return the morphological closing by `window` pixels, which keeps shadows and edges."""
    radius = max(1, round(window / 2))
    # Without the padding, light that falls off toward an edge would count as a stroke.
    closed = apply_closing(np.pad(image, radius, mode="edge"), radius)
    return closed[(slice(radius, -radius),) * image.ndim]


def is_paper_sheet(image: np.ndarray) -> bool:
    """Return whether the light part of [H, W] is one broad, four-sided patch."""
    patch = image > (1 - PATCH_THRESHOLD) * image.min() + PATCH_THRESHOLD * image.max()
    if patch.mean() < MIN_SHEET_FRACTION or patch.sum() < MIN_SHEET_AREA:
        return False
    points = np.argwhere(ndimage.binary_fill_holes(patch))
    spread = np.sqrt(np.linalg.det(np.cov(points.T) + PIXEL_VARIANCE * np.eye(2)))
    min_ratio, max_ratio = PARALLELOGRAM_RATIO_RANGE
    is_four_sided = min_ratio < len(points) / spread < max_ratio
    return bool(is_four_sided and patch.sum() > MIN_SHEET_SOLIDITY * len(points))
