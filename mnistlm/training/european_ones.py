"""Augmentation that gives some 1s the upstroke that is usual in Europe and rare in MNIST.

Points are (row, column), in pixels. Angles are in radians.
"""

from dataclasses import replace

import numpy as np

from mnistlm.datasets import ClassificationSplit
from mnistlm.imaging import MNIST_CONFIG
from mnistlm.models import Model

MAX_UPSTROKE_ANGLE = np.radians(62)  # from the vertical
MIN_UPSTROKE_ANGLE = np.radians(22)  # from the stem
MAX_STEM_SLANT = MAX_UPSTROKE_ANGLE - 1.5 * MIN_UPSTROKE_ANGLE
UPSTROKE_LENGTH_RANGE = (0.3, 0.8)  # in stem heights
FOOT_HALF_WIDTH_RANGE = (0.18, 0.3)  # in stem heights
FOOT_PROBABILITY = 0.25
STROKE_WIDTH_RANGE = (1.5, 3.5)  # in pixels
FOREGROUND_THRESHOLD = 127


def uses_european_ones(model: Model) -> bool:
    """Return whether the augmentation applies. Outside MNIST's format, "1" may mean trousers."""
    distort = model.net.spec.distort
    has_mnist_digits = model.preparation == MNIST_CONFIG and set("017") <= set(model.classes)
    return has_mnist_digits and distort.european_ones * distort.severity > 0


def add_european_ones(
    split: ClassificationSplit, class_index: int, fraction: float
) -> ClassificationSplit:
    """Return a copy in which a fixed `fraction` of the class has an upstroke, and some a foot."""
    rng = np.random.default_rng(0)
    indices = np.flatnonzero(split.labels == class_index)
    tops, bottoms = _find_stem_ends(split.images[indices])
    stems = tops - bottoms
    slants = np.arctan2(stems[:, 1], -stems[:, 0])
    upright = np.flatnonzero(np.abs(slants) < MAX_STEM_SLANT)
    selected = rng.permutation(upright)[: int(fraction * len(indices))]
    indices = indices[selected]
    redrawn = _draw_upstrokes(
        split.images[indices], tops[selected], bottoms[selected], slants[selected], rng
    )
    images = split.images.copy()
    for index, image in zip(indices, redrawn, strict=True):
        shift = _compute_center_of_mass(images[index]) - _compute_center_of_mass(image)
        images[index] = np.roll(image, np.rint(shift).astype(int), (0, 1))
    return replace(split, images=images)


def _draw_upstrokes(
    images: np.ndarray,
    tops: np.ndarray,
    bottoms: np.ndarray,
    slants: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return uint8 [image, row, column] with an upstroke at each top, and sometimes a foot."""
    count = len(images)
    intensity = images / np.float32(255)
    heights = (bottoms - tops)[:, :1] + 1
    widths = (intensity.sum(axis=(1, 2)) / heights[:, 0]).clip(*STROKE_WIDTH_RANGE)
    angles = rng.uniform(slants.clip(0) + MIN_UPSTROKE_ANGLE, MAX_UPSTROKE_ANGLE)
    lengths = rng.uniform(*UPSTROKE_LENGTH_RANGE, (count, 1)) * heights
    tips = tops + lengths * np.stack([np.cos(angles), -np.sin(angles)], axis=1)
    half_feet = rng.uniform(*FOOT_HALF_WIDTH_RANGE, (count, 1)) * heights * [0, 1]
    half_feet *= rng.random((count, 1)) < FOOT_PROBABILITY
    for starts, ends in (tops, tips), (bottoms - half_feet, bottoms + half_feet):
        strokes = _rasterize_segments(starts, ends, widths, images.shape[1:])
        intensity = np.maximum(intensity, strokes)
    return np.rint(255 * intensity).astype(np.uint8)


def _find_stem_ends(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two [image, 2] arrays: the points just inside the top and the bottom of each stem."""
    has_foreground = images.max(axis=2) > FOREGROUND_THRESHOLD
    last_row = has_foreground.shape[1] - 1
    top_rows = has_foreground.argmax(axis=1) + 1
    bottom_rows = last_row - has_foreground[:, ::-1].argmax(axis=1) - 1

    def locate_stem(rows: np.ndarray) -> np.ndarray:
        profiles = images[np.arange(len(images)), rows.clip(0, last_row)] + 1e-6
        columns = profiles @ np.arange(profiles.shape[1]) / profiles.sum(axis=1)
        return np.stack([rows, columns], axis=1)

    return locate_stem(top_rows), locate_stem(bottom_rows)


def _rasterize_segments(
    starts: np.ndarray, ends: np.ndarray, widths: np.ndarray, size: tuple[int, ...]
) -> np.ndarray:
    """Return float [image, row, column] in [0, 1]: one antialiased line segment in each image."""
    offsets = np.indices(size).reshape(2, -1).T - starts[:, None]  # [image, pixel, axis]
    directions = (ends - starts)[:, None]
    squared_lengths = (directions**2).sum(axis=2) + 1e-9
    projections = ((offsets * directions).sum(axis=2) / squared_lengths).clip(0, 1)
    distances = np.linalg.norm(offsets - projections[..., None] * directions, axis=2)
    return (widths[:, None] / 2 + 0.5 - distances).clip(0, 1).reshape(-1, *size)


def _compute_center_of_mass(image: np.ndarray) -> np.ndarray:
    return (np.indices(image.shape) * image).sum(axis=(1, 2)) / max(image.sum(), 1)
