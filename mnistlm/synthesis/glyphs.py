"""Glyphs: characters as points along their strokes, with the metrics that layout needs.

A glyph's points have local coordinates (u, v), with u to the right and v down. They relate to
upright coordinates in ems by u = left + em × (x − slant × y) and v = top + em × y, where x runs
from 0 to `width`, and y from 0 at the top of a typical character to 1 on the baseline.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from mnistlm.engine import LineRasterizer
from mnistlm.imaging.config import fit_size
from mnistlm.imaging.resize import resize_and_pad
from mnistlm.synthesis.skeleton import extract_skeletons

CELL_SIZE = LineRasterizer.GLYPH_SIDE  # pixels per side of a glyph's bitmap
MAX_BITMAP_SIZE = CELL_SIZE - 2  # pixels, which leaves a blank border in the cell
MAX_SLANT = 0.8  # columns per row
NO_CLASS = -1  # the label of a stroke that is not a character
METRICS_DTYPE = np.dtype(
    [
        ("label", np.int32),
        ("style", np.int32),
        ("point_count", np.int32),
        ("em", np.float32),
        ("left", np.float32),
        ("top", np.float32),
        ("slant", np.float32),
        ("width", np.float32),
        ("stroke_radius", np.float32),  # ems
        ("entry", np.float32, 2),  # the (u, v) at which a ligature may arrive
        ("exit", np.float32, 2),  # the (u, v) from which a ligature may leave
    ]
)


class GlyphStyle(IntEnum):
    """The source of a glyph."""

    DATASET = 0
    HANDWRITTEN = 1  # the "hand" outlines of shapes.toml
    FONT = 2  # Pillow's font
    TYPEFACE = 3  # the "type" outlines of shapes.toml
    SEVEN_SEGMENT = 4
    WORD = 5  # letters of Pillow's font, for lines that hold no digits


@dataclass(frozen=True)
class GlyphSet:
    """Glyphs in packed arrays. The first `len(bitmaps)` of them also have a bitmap."""

    metrics: np.ndarray  # METRICS_DTYPE [glyph]
    points: np.ndarray  # float32 [point, (u, v)], glyph after glyph
    bitmaps: np.ndarray  # uint8 [glyph, CELL_SIZE, CELL_SIZE]

    @property
    def point_offsets(self) -> np.ndarray:
        """int [glyph + 1]: glyph g has the points from offset g to offset g + 1."""
        return np.concatenate([[0], self.metrics["point_count"].cumsum()])

    def reduce_per_glyph(self, function: np.ufunc, point_values: np.ndarray) -> np.ndarray:
        """Reduce values [point] to [glyph]."""
        return function.reduceat(point_values, self.point_offsets[:-1])

    def repeat_per_point(self, glyph_values: np.ndarray) -> np.ndarray:
        """Expand values [glyph] to [point]."""
        return np.repeat(glyph_values, self.metrics["point_count"])

    def update_horizontal_metrics(self) -> None:
        """Compute `left` and `width` from the points and the other metrics."""
        metrics = self.metrics
        u, v = self.points.T
        depth = v - self.repeat_per_point(metrics["top"])
        upright_u = u + self.repeat_per_point(metrics["slant"]) * depth
        metrics["left"] = self.reduce_per_glyph(np.minimum, upright_u)
        right = self.reduce_per_glyph(np.maximum, upright_u)
        metrics["width"] = (right - metrics["left"]) / metrics["em"]


def concatenate_glyphs(glyph_sets: Sequence[GlyphSet]) -> GlyphSet:
    """Join glyph sets, with those that have bitmaps first and otherwise in order."""
    ordered = sorted(glyph_sets, key=lambda glyphs: len(glyphs.bitmaps) == 0)
    return GlyphSet(
        np.concatenate([glyphs.metrics for glyphs in ordered]),
        np.concatenate([glyphs.points for glyphs in ordered]),
        np.concatenate([glyphs.bitmaps for glyphs in ordered]),
    )


def convert_strokes_to_glyphs(
    strokes: np.ndarray, label: int, style: GlyphStyle, stroke_radius: float
) -> GlyphSet:
    """Build glyphs without bitmaps from [glyph, point, (x, y)] in ems, in writing order."""
    metrics = np.zeros(len(strokes), METRICS_DTYPE)
    metrics["label"] = label
    metrics["style"] = style
    metrics["point_count"] = strokes.shape[1]
    metrics["em"] = 1
    metrics["stroke_radius"] = stroke_radius
    metrics["entry"] = strokes[:, 0]
    metrics["exit"] = strokes[:, -1]
    no_bitmaps = np.zeros((0, CELL_SIZE, CELL_SIZE), np.uint8)
    glyphs = GlyphSet(metrics, strokes.reshape(-1, 2).astype(np.float32), no_bitmaps)
    glyphs.update_horizontal_metrics()
    return glyphs


def convert_images_to_glyphs(
    images: np.ndarray,
    labels: np.ndarray,
    style: GlyphStyle,
    top_and_height: tuple[float, float] | None = None,
) -> GlyphSet:
    """Build glyphs from light-on-dark uint8 [image, row, column], skipping blank images.

    `top_and_height` gives the top row and the height of a typical character, in pixels of a cell.
    Without it both are estimated, and each glyph gets the mean position and slant of its class.
    """
    has_ink = images.any(axis=(1, 2))
    bitmaps = _center_in_cells(images[has_ink])
    labels = labels[has_ink]
    point_counts, points, stroke_radii = extract_skeletons(bitmaps)
    metrics = np.zeros(len(bitmaps), METRICS_DTYPE)
    metrics["label"] = labels
    metrics["style"] = style
    metrics["point_count"] = point_counts
    glyphs = GlyphSet(metrics, points, bitmaps)
    if top_and_height:
        metrics["top"], metrics["em"] = top_and_height
    else:
        _estimate_vertical_metrics(glyphs)
    metrics["stroke_radius"] = stroke_radii / metrics["em"]
    metrics["entry"] = points[glyphs.point_offsets[:-1]]  # the topmost point
    metrics["exit"] = _find_upper_right_points(glyphs)
    glyphs.update_horizontal_metrics()
    return glyphs


def _center_in_cells(images: np.ndarray) -> np.ndarray:
    """Shrink images that exceed a cell, scale each maximum to 255, and pad to the cell's size."""
    size = images.shape[1:]
    if max(size) > MAX_BITMAP_SIZE:
        size = fit_size(size, (MAX_BITMAP_SIZE, MAX_BITMAP_SIZE))
        images = resize_and_pad(images, size, size)
    maxima = images.max(axis=(1, 2), keepdims=True).clip(1)
    normalized = (images * (np.float32(255) / maxima)).astype(np.uint8)
    padding = [((CELL_SIZE - side) // 2, (CELL_SIZE - side + 1) // 2) for side in size]
    return np.pad(normalized, [(0, 0), *padding])


def _estimate_vertical_metrics(glyphs: GlyphSet) -> None:
    """Set `em`, `top` and `slant` from the skeleton points."""
    metrics = glyphs.metrics
    u, v = glyphs.points.T
    tops = glyphs.reduce_per_glyph(np.minimum, v)
    bottoms = glyphs.reduce_per_glyph(np.maximum, v)
    widths = glyphs.reduce_per_glyph(np.maximum, u) - glyphs.reduce_per_glyph(np.minimum, u)
    metrics["em"] = max(np.median(bottoms - tops), np.median(widths) / 2, 1)
    centers = _subtract_class_offsets((tops + bottoms) / 2, metrics["label"])
    metrics["top"] = centers - metrics["em"] / 2
    slants = _subtract_class_offsets(_estimate_slants(glyphs), metrics["label"])
    metrics["slant"] = slants.clip(-MAX_SLANT, MAX_SLANT)


def _estimate_slants(glyphs: GlyphSet) -> np.ndarray:
    """Return each glyph's lean to the right in columns per row, by ridge regression."""
    point_counts = glyphs.metrics["point_count"].astype(np.float32)

    def subtract_mean(coordinates: np.ndarray) -> np.ndarray:
        means = glyphs.reduce_per_glyph(np.add, coordinates) / point_counts
        return coordinates - glyphs.repeat_per_point(means)

    u, v = map(subtract_mean, glyphs.points.T)
    covariances = glyphs.reduce_per_glyph(np.add, u * v)
    variances = glyphs.reduce_per_glyph(np.add, v * v)
    return -covariances / (variances + point_counts)


def _subtract_class_offsets(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Subtract each class's deviation from the median class, which is part of its shape."""
    _, class_indices = np.unique(labels, return_inverse=True)
    class_means = np.bincount(class_indices, values) / np.bincount(class_indices)
    return values - (class_means - np.median(class_means))[class_indices]


def _find_upper_right_points(glyphs: GlyphSet) -> np.ndarray:
    """Return [glyph, (u, v)], the point of each glyph that maximizes u − v / 2."""
    u, v = glyphs.points.T
    scores = np.rint(4 * (u - v / 2) + 4 * CELL_SIZE).astype(np.int64)
    # A segmented argmax: the score fills the high 32 bits, and the point's index the low 32.
    keys = scores << 32 | np.arange(len(u))
    return glyphs.points[glyphs.reduce_per_glyph(np.maximum, keys) & 0xFFFFFFFF]
