"""Neighborhood filters in NumPy alone. On uint8 they are many times faster than SciPy's."""

import numpy as np

BLUR_GAIN = 16  # the sum of `blur_binomial`'s weights, by which it multiplies levels


def dilate(image: np.ndarray, radius: int | tuple[int, ...]) -> np.ndarray:
    """Return the maximum within `radius` pixels along each axis. A tuple gives each axis's own."""
    return _apply_extremum_filter(np.maximum, image, radius)


def erode(image: np.ndarray, radius: int | tuple[int, ...]) -> np.ndarray:
    """Return the minimum within `radius` pixels along each axis. A tuple gives each axis's own."""
    return _apply_extremum_filter(np.minimum, image, radius)


def apply_closing(image: np.ndarray, radius: int | tuple[int, ...]) -> np.ndarray:
    """Dilate and then erode, which fills dark details up to 2 × `radius` pixels wide."""
    return erode(dilate(image, radius), radius)


def _apply_extremum_filter(
    extremum: np.ufunc, image: np.ndarray, radius: int | tuple[int, ...]
) -> np.ndarray:
    """Each pass nearly doubles the radius covered. The window ends at the image's edge."""
    radii = (radius,) * image.ndim if isinstance(radius, int) else radius
    for axis, target_radius in enumerate(radii):
        image = image.swapaxes(0, axis)
        covered_radius = 0
        while covered_radius < min(target_radius, len(image) - 1):
            shift = min(covered_radius + 1, target_radius - covered_radius)
            filtered = image.copy(order="K")
            extremum(filtered[shift:], image[:-shift], out=filtered[shift:])
            extremum(filtered[:-shift], image[shift:], out=filtered[:-shift])
            image = filtered
            covered_radius += shift
        image = image.swapaxes(0, axis)
    return image


def blur_binomial(gray: np.ndarray) -> np.ndarray:
    """Convolve uint8 [H, W] with (1, 2, 1) along both axes. Return uint16, times `BLUR_GAIN`."""
    blurred = gray.astype(np.uint16)
    for _ in range(2):  # the transpose makes the second pass horizontal
        sums = blurred + blurred
        sums[1:] += blurred[:-1]
        sums[:-1] += blurred[1:]
        sums[0] += blurred[0]
        sums[-1] += blurred[-1]
        blurred = sums.T
    return blurred


def compute_window_sums(image: np.ndarray, radius: int) -> np.ndarray:
    """Return int32 [H, W]: the sum of integer [H, W] within `radius` pixels along both axes.

    The image is extended by reflection about its edges.
    """
    sums = image
    for _ in range(2):  # the transpose makes the second pass horizontal
        # One more row in front, so that each window is a difference of two running sums.
        rows = np.arange(-radius - 1, len(sums) + radius) % (2 * len(sums))
        reflected = sums[np.minimum(rows, 2 * len(sums) - 1 - rows)]
        running_sums = reflected.cumsum(axis=0, dtype=np.int32)
        sums = (running_sums[2 * radius + 1 :] - running_sums[: len(sums)]).T
    return sums


def compute_cell_percentiles(
    image: np.ndarray, cell_side: int, percentiles: tuple[float, ...]
) -> np.ndarray:
    """Return the percentiles (0 to 100) of each complete square cell of [H, W].

    The result is float32 [len(percentiles), H // cell_side, W // cell_side].
    """
    row_count = image.shape[0] // cell_side
    column_count = image.shape[1] // cell_side
    cropped = image[: row_count * cell_side, : column_count * cell_side]
    cells = cropped.reshape(row_count, cell_side, column_count, cell_side).swapaxes(1, 2)
    sorted_values = np.sort(cells.reshape(row_count, column_count, -1).astype(np.float32))
    ranks = [int(percentile / 100 * (cell_side**2 - 1)) for percentile in percentiles]
    return np.stack([sorted_values[..., rank] for rank in ranks])
