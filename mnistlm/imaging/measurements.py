"""Inexpensive measurements of images and masks, in NumPy alone."""

from functools import lru_cache

import numpy as np

from mnistlm.imaging.config import NormalizationSpec

CHUNK_PIXEL_COUNT = 1 << 16  # converted to float at a time, so that the copy stays in cache

# The columns of `compute_image_statistics`.
PEAK, MEAN, BORDER_MEAN, CENTER_ROW, CENTER_COLUMN, SPREAD = range(6)


@lru_cache(maxsize=8)
def get_border_indices(shape: tuple[int, ...]) -> np.ndarray:
    """Return the flat indices of the outermost pixels of an image of `shape`."""
    is_border = np.ones(shape, bool)
    is_border[1:-1, 1:-1] = False
    return np.flatnonzero(is_border)


def get_border_pixels(image: np.ndarray) -> np.ndarray:
    """Return the outermost pixels of [H, W] as a vector."""
    return np.concatenate([image[0], image[-1], image[1:-1, 0], image[1:-1, -1]])


def compute_border_means(batch: np.ndarray) -> np.ndarray:
    """Return float [N]: the mean of each image's outermost pixels."""
    indices = get_border_indices(batch.shape[1:])
    return batch.reshape(len(batch), -1).take(indices, axis=1).sum(axis=1) / len(indices)


def compute_image_statistics(batch: np.ndarray) -> np.ndarray:
    """Return float [N, 6] for uint8 [N, H, W].

    The columns are the maximum, the mean, the border's mean, the row and the column of the center
    of mass, and the mean squared distance of the mass from that center.
    """
    flat = batch.reshape(len(batch), -1)
    rows, columns = np.indices(batch.shape[1:], float).reshape(2, -1)
    # Integers in float64, so that the sums are exact in any order.
    weights = np.stack([np.ones_like(rows), rows, columns, rows**2 + columns**2], axis=1)
    step = max(1, CHUNK_PIXEL_COUNT // flat.shape[1])
    moments = np.concatenate(
        [flat[start : start + step] @ weights for start in range(0, len(flat), step)]
    )
    mass = moments[:, 0]
    center_row, center_column, second_moment = moments[:, 1:].T / np.maximum(mass, 1)
    spread = second_moment - center_row**2 - center_column**2
    mean = mass / flat.shape[1]
    border_mean = compute_border_means(batch)
    return np.stack(
        [flat.max(axis=1), mean, border_mean, center_row, center_column, spread], axis=1
    )


def is_normalized(batch: np.ndarray, normalization: NormalizationSpec) -> np.ndarray:
    """Return bool [N]: whether each of uint8 [N, H, W] is within the training images' bounds."""
    statistics = compute_image_statistics(batch)
    above_minimum = statistics >= normalization.min_statistics
    below_maximum = statistics <= normalization.max_statistics
    return np.all(above_minimum & below_maximum, axis=1)


def estimate_stroke_width(foreground: np.ndarray) -> float:
    """Return twice the area over the perimeter, in pixels, of [H, W] with values from 0 to 1."""
    padded = pad_with_zeros(foreground, 1)
    row_sums = padded[1:] + padded[:-1]
    row_differences = padded[1:] - padded[:-1]
    horizontal_gradient = row_sums[:, 1:] - row_sums[:, :-1]
    vertical_gradient = row_differences[:, 1:] + row_differences[:, :-1]
    perimeter = float((np.hypot(horizontal_gradient, vertical_gradient) / 2).sum())
    return 2 * float(foreground.sum()) / max(perimeter, 1e-6)


def pad_with_zeros(image: np.ndarray, margin: int) -> np.ndarray:
    """Return [H, W] as float32 with `margin` zeros on each side, faster than `np.pad` does."""
    height, width = image.shape
    padded = np.zeros((height + 2 * margin, width + 2 * margin), np.float32)
    padded[margin : margin + height, margin : margin + width] = image
    return padded


def find_bounding_box(mask: np.ndarray) -> tuple[slice, slice]:
    """Return the (rows, columns) that bound a mask [H, W], which must not be empty."""
    rows = np.flatnonzero(mask.any(axis=1))
    columns = np.flatnonzero(mask.any(axis=0))
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)


def compute_span_fractions(mask: np.ndarray) -> np.ndarray:
    """Return the (height, width) of a non-empty mask's bounding box, as fractions of the mask's."""
    return np.divide(mask[find_bounding_box(mask)].shape, mask.shape)


def count_runs(mask: np.ndarray) -> np.ndarray:
    """Return int [H]: the number of runs of True in each row of bool [H, W]."""
    return (np.diff(mask, axis=1, prepend=False) & mask).sum(axis=1)


def fill_concavities(mask: np.ndarray) -> np.ndarray:
    """Return [H, W] with each pixel set that lies between two set pixels of its row or column."""

    def fill_rows(rows: np.ndarray) -> np.ndarray:
        return (rows.cumsum(axis=1) > 0) & (rows[:, ::-1].cumsum(axis=1)[:, ::-1] > 0)

    return fill_rows(mask) | fill_rows(mask.T).T


def compute_otsu_threshold(gray: np.ndarray) -> int:
    """Return the level of a uint8 image that maximizes the between-class variance (Otsu, 1979).

    The darker class includes the returned level.
    """
    histogram = np.bincount(gray.ravel(), minlength=256).astype(float)
    counts_below = histogram.cumsum()
    sums_below = (histogram * np.arange(256)).cumsum()
    pixel_count = counts_below[-1]
    separation = (sums_below[-1] * counts_below - sums_below * pixel_count) ** 2
    return int((separation / np.maximum(counts_below * (pixel_count - counts_below), 1)).argmax())
