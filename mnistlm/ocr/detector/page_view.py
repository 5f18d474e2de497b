"""A page's foreground in rotated and cropped coordinates, and the estimation of its skew."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image
from scipy import ndimage

from mnistlm.imaging.config import Size
from mnistlm.imaging.measurements import find_bounding_box
from mnistlm.ocr.detector.paper import PageForeground
from mnistlm.ocr.results import Box, normalize_angle

BOX_CORNERS = [(0, 1), (2, 1), (0, 3), (2, 3)]  # the indices in a Box of each corner's (x, y)

# Skew estimation. Lengths are in line thicknesses.
CANDIDATE_ANGLES = np.arange(-90, 90, 0.5)  # degrees
MAX_POINT_COUNT = 4000  # foreground pixels that are sampled
BINS_PER_THICKNESS = 4  # of a projection profile
BACKGROUND_SIGMA = 1.5  # of the smoothed profile from which a line must stand out
MIN_SHARPNESS_GAIN = 1.05  # over no rotation,
SHORT_TEXT_GAIN = 1.5  # plus this divided by the text's length
MIN_TEXT_LENGTH = 2.5  # shorter text shows no direction
MIN_RISE = 1  # over the text's length


@dataclass(frozen=True)
class PageView:
    """A foreground, with the transform from its coordinates back to the full-size image."""

    foreground: PageForeground
    to_image: np.ndarray  # [3, 3]: maps (x, y, 1)
    image_size: Size  # (height, width)
    turn: float = 0.0  # degrees clockwise from the image to the view

    @classmethod
    def from_foreground(cls, foreground: PageForeground, image_size: Size) -> "PageView":
        """`foreground` covers the whole image, at any resolution."""
        scale_y, scale_x = np.divide(image_size, foreground.values.shape)
        return cls(foreground, np.diag([scale_x, scale_y, 1]), image_size)._crop_to_paper()

    def rotate(self, degrees: float) -> "PageView":
        """Return the view rotated clockwise, on a canvas that holds all of the paper."""
        if not degrees:
            return self
        foreground = self.foreground.transform(lambda image: _rotate_image(image, degrees))
        cos = np.cos(np.radians(degrees))
        sin = np.sin(np.radians(degrees))
        inverse = np.array([(cos, sin, 0), (-sin, cos, 0), (0, 0, 1)])
        old_center = np.divide(self.foreground.values.shape[::-1], 2)
        new_center = np.divide(foreground.values.shape[::-1], 2)
        inverse[:2, 2] = old_center - inverse[:2, :2] @ new_center
        turn = normalize_angle(self.turn + degrees)
        return PageView(foreground, self.to_image @ inverse, self.image_size, turn)._crop_to_paper()

    def with_values(self, values: np.ndarray) -> "PageView":
        """Return the view with other foreground values, float32 [H, W]."""
        return replace(self, foreground=replace(self.foreground, values=values))

    def to_image_boxes(self, boxes: Sequence[Box]) -> list[Box]:
        """Return the boxes in the image that enclose these boxes of the view."""
        corners = np.reshape(boxes, (-1, 4))[:, BOX_CORNERS]  # [N, 4, 2]
        corners = corners @ self.to_image[:2, :2].T + self.to_image[:2, 2]
        bounds = np.hstack([corners.min(axis=1), corners.max(axis=1)]).round()
        height, width = self.image_size
        bounds = bounds.clip(0, (width, height, width, height)).astype(int)
        return list(map(Box._make, bounds.tolist()))

    def _crop_to_paper(self) -> "PageView":
        if not self.foreground.paper_mask.any():
            return self
        rows, columns = find_bounding_box(self.foreground.paper_mask)
        translation = np.array([(1, 0, columns.start), (0, 1, rows.start), (0, 0, 1)])
        foreground = self.foreground.transform(lambda image: image[rows, columns])
        return replace(self, foreground=foreground, to_image=self.to_image @ translation)


def _rotate_image(image: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate clockwise. Pillow samples a bool image by the nearest pixel, whatever the filter."""
    rotated = Image.fromarray(image).rotate(-degrees, Image.Resampling.BILINEAR, expand=True)
    return np.asarray(rotated)


def estimate_skew(mask: np.ndarray, line_thickness: float) -> float:
    """Return the clockwise rotation, within ±45°, that makes the lines horizontal or vertical.

    It is the angle of the sharpest projection profile, or 0 if no angle is clearly sharper.

    Args:
        mask: bool [H, W], the foreground.
        line_thickness: In pixels, of a line of text or of ruling.
    """
    pixels = np.flatnonzero(mask)
    if not len(pixels):
        return 0.0
    rng = np.random.default_rng(0)
    pixels = rng.choice(pixels, min(len(pixels), MAX_POINT_COUNT), replace=False)
    bins_per_pixel = np.float32(BINS_PER_THICKNESS / line_thickness)
    points = np.stack(np.divmod(pixels, mask.shape[1])) * bins_per_pixel
    text_length = np.hypot(*np.ptp(points, axis=1)) / BINS_PER_THICKNESS
    if text_length < MIN_TEXT_LENGTH:
        return 0.0
    sharpness = _compute_profile_sharpness(*points)
    unrotated_sharpness = sharpness[CANDIDATE_ANGLES % 90 == 0].max()
    if sharpness.max() < (MIN_SHARPNESS_GAIN + SHORT_TEXT_GAIN / text_length) * unrotated_sharpness:
        return 0.0
    skew = float((CANDIDATE_ANGLES[sharpness.argmax()] + 45) % 90 - 45)
    return skew if text_length * abs(np.sin(np.radians(skew))) > MIN_RISE else 0.0


def _compute_profile_sharpness(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Return float [angle]: the band-pass energy of the projection of points, given in bins."""
    angle_count = len(CANDIDATE_ANGLES)
    angles = np.radians(CANDIDATE_ANGLES)[:, None]
    projections = np.cos(angles) * y + np.sin(angles) * x  # [angle, point]
    bins = (projections - projections.mean(axis=1, keepdims=True)).round().astype(int)
    bins -= bins.min()
    bin_count = bins.max() + 1
    bins += bin_count * np.arange(angle_count)[:, None]
    counts = np.bincount(bins.ravel(), minlength=bin_count * angle_count)
    profiles = counts.reshape(angle_count, bin_count).astype(float)
    detail = ndimage.gaussian_filter1d(profiles, 1, mode="constant")
    sigma = BACKGROUND_SIGMA * BINS_PER_THICKNESS
    background = ndimage.gaussian_filter1d(profiles, sigma, mode="constant")
    return ((detail - background) ** 2).sum(axis=1)
