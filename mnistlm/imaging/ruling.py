"""Detecting and removing the lines of ruled and squared paper.

A line is a long path of foreground that rises or falls by at most one row in each step of a few
columns, so it may be tilted, bent or in perspective. Its strength is that of its faintest point.
SciPy is imported where it is used, since reading a single text line needs only `find_ruled_rows`.
"""

import numpy as np

from mnistlm.imaging.measurements import compute_span_fractions

STEP_WIDTH = 4  # columns in a step, which allows a tilt of 14 degrees
MIN_STEP_COUNT = 6  # a narrower or lower image has no ruling
MIN_HEIGHT = 8  # pixels
MIN_STROKE_STRENGTH = 0.55  # of the peak; a stronger line could be a stroke of a character
MAX_EXIT_STRENGTH = 0.8 * MIN_STROKE_STRENGTH  # of a line that leaves by the top or the bottom
TIGHT_CROP_SPAN = 0.7  # of the image, that a character spans in a tight crop

# Parallel lines are ruling even if they stop short of the image's edges.
MIN_RULING_LINE_COUNT = 4
MIN_PARTIAL_LINE_RADIUS = 12  # such a line runs this many steps each way from its middle
PARTIAL_LINE_RADIUS_DIVISOR = 6  # or the image's width over this, if that is more
MAX_PARTIAL_LINE_STRENGTH = 1.2  # times the median line's
PROFILE_COUNT = 12  # columns in which parallel lines are counted
MAX_RIDGE_WIDTH = 9  # pixels
RIDGE_WIDTH_DIVISOR = 25  # or the image's height over this, if that is more

# Subtracting them.
MEASUREMENT_STEP = 16  # columns between those in which lines are measured
MAX_STRENGTH_RATIO = 3  # a line is measured if the strongest is at most this many times as strong
RESIDUE_FRACTION = 0.35  # of a line's strength, that its removal may leave behind
MIN_CROSSING_RATIO = 1.05  # foreground survives where it is this many times the line's strength
SUBTRACTED_FRACTION = 0.8  # of the line's strength, which it then loses
MAX_BRIDGE_RADIUS = 15  # pixels on each side of a line's middle, across which a stroke is restored


def find_ruled_rows(mask: np.ndarray, min_coverage: float) -> np.ndarray:
    """Return bool [H]: the rows of bool [H, W] of which more than `min_coverage` is set."""
    return np.count_nonzero(mask, axis=1) > min_coverage * mask.shape[1]


def remove_ruling(foreground: np.ndarray, noise_level: float) -> tuple[np.ndarray, float]:
    """Return float [H, W] without ruling, and the noise level including the lines' residue."""
    horizontal, has_many_horizontal = _find_horizontal_lines(foreground, noise_level)
    transposed = np.ascontiguousarray(foreground.T)
    vertical, has_many_vertical = _find_horizontal_lines(transposed, noise_level)  # [W, H]
    if max(horizontal.max(), vertical.max()) < noise_level / 2:
        return foreground, noise_level

    remainder = _subtract_lines(foreground, horizontal + vertical.T, noise_level)
    stroke_strength = MIN_STROKE_STRENGTH * foreground.max()
    is_ruled = has_many_horizontal or has_many_vertical
    is_vertical = vertical.max() > horizontal.max()
    if not is_ruled and _is_tight_crop(remainder > stroke_strength / 2, is_vertical):
        # A stroke of the character may run from edge to edge, so only faint lines are removed.
        horizontal = horizontal * (horizontal < stroke_strength)
        vertical = vertical * (vertical < stroke_strength)
        remainder = _subtract_lines(foreground, horizontal + vertical.T, noise_level)
    else:
        strengths = np.concatenate(
            [lines[:, ::MEASUREMENT_STEP].ravel() for lines in (horizontal, vertical)]
        )
        median_strength = np.median(strengths[strengths >= strengths.max() / MAX_STRENGTH_RATIO])
        noise_level = max(noise_level, RESIDUE_FRACTION * float(median_strength))
    remainder = _restore_crossing_strokes(remainder, foreground, horizontal)
    return _restore_crossing_strokes(remainder.T, foreground.T, vertical).T, noise_level


def _is_tight_crop(remainder_mask: np.ndarray, is_line_vertical: bool) -> bool:
    """Return whether a character fills the image, given what is left of it without the lines."""
    if remainder_mask.sum() < min(remainder_mask.shape):
        return is_line_vertical  # the line was the digit 1
    return bool(compute_span_fractions(remainder_mask).max() > TIGHT_CROP_SPAN)


def _subtract_lines(foreground: np.ndarray, lines: np.ndarray, noise_level: float) -> np.ndarray:
    survives = foreground > MIN_CROSSING_RATIO * lines + noise_level / 2
    return np.where(survives, foreground - SUBTRACTED_FRACTION * lines, 0)


def _restore_crossing_strokes(
    remainder: np.ndarray, foreground: np.ndarray, lines: np.ndarray
) -> np.ndarray:
    """Restore `foreground` where removing the horizontal `lines` has cut through a stroke."""
    from scipy import ndimage

    is_line = lines[:, ::MEASUREMENT_STEP] > lines.max() / MAX_STRENGTH_RATIO
    if not is_line.any():
        return remainder
    thickness = is_line.sum() / max(1, (is_line[1:] > is_line[:-1]).sum())
    widened = ndimage.maximum_filter1d(remainder, 3, axis=1)  # a stroke may cross diagonally
    window = 2 * min(int(thickness / 2), MAX_BRIDGE_RADIUS) + 3
    closed = ndimage.grey_closing(widened, (window, 1))
    bridges = closed * (closed > widened)
    return np.maximum(remainder, np.minimum(bridges, foreground))


def _find_horizontal_lines(foreground: np.ndarray, noise_level: float) -> tuple[np.ndarray, bool]:
    """Return the lines' strength at each pixel [H, W], and whether many are parallel."""
    height, width = foreground.shape
    step_count = width // STEP_WIDTH
    if step_count < MIN_STEP_COUNT or height < MIN_HEIGHT:
        return np.zeros_like(foreground), False
    end = step_count * STEP_WIDTH
    step_sums = sum(foreground[:, offset:end:STEP_WIDTH].T for offset in range(STEP_WIDTH))
    step_means = np.ascontiguousarray(np.minimum(step_sums * (255 / STEP_WIDTH), 255), np.uint8)
    steps = _dilate_rows(step_means)  # uint8 [step, H]; the extra rows tolerate noise and blur

    # A line enters at the left or right, or if it is faint, at the top or bottom.
    left_seeds = np.zeros_like(steps)
    left_seeds[:, [0, -1]] = np.minimum(steps[:, [0, -1]], int(MAX_EXIT_STRENGTH * steps.max()))
    right_seeds = left_seeds.copy()
    left_seeds[0] = steps[0]
    right_seeds[-1] = steps[-1]
    lines = np.minimum(*_propagate_paths(steps, left_seeds, right_seeds))

    midpoints = _find_path_midpoints(steps)
    median_strength = _measure_parallel_lines(
        midpoints, 255 * noise_level / 2, MIN_STROKE_STRENGTH * steps.max()
    )
    if median_strength:
        # No stronger than the typical line, or a tall, straight 1 would be removed with them.
        seeds = np.minimum(midpoints, min(255, int(MAX_PARTIAL_LINE_STRENGTH * median_strength)))
        lines = np.maximum(lines, np.maximum(*_propagate_paths(steps, seeds, seeds)))
    step_indices = np.minimum(np.arange(width) // STEP_WIDTH, step_count - 1)
    return lines[step_indices].T / np.float32(255), bool(median_strength)


def _dilate_rows(steps: np.ndarray) -> np.ndarray:
    """Dilate [..., H] by one row. It runs for every step, where `dilate` would be too slow."""
    dilated = steps.copy()
    np.maximum(dilated[..., 1:], steps[..., :-1], out=dilated[..., 1:])
    np.maximum(dilated[..., :-1], steps[..., 1:], out=dilated[..., :-1])
    return dilated


def _propagate_paths(
    steps: np.ndarray, left_seeds: np.ndarray, right_seeds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the strongest path to each point from a seed on its left, and from one on its right.

    All arrays are uint8 [step, H].
    """
    both_directions = np.stack([steps, steps[::-1]], axis=1)
    paths = np.stack([left_seeds, right_seeds[::-1]], axis=1)
    for index in range(1, len(steps)):
        extended = np.minimum(both_directions[index], _dilate_rows(paths[index - 1]))
        np.maximum(paths[index], extended, out=paths[index])
    return paths[:, 0], paths[::-1, 1]


def _find_path_midpoints(steps: np.ndarray) -> np.ndarray:
    """Return uint8 [step, H]: the strongest long path that has its middle at each point."""
    midpoints = np.zeros_like(steps)
    radius = max(MIN_PARTIAL_LINE_RADIUS, len(steps) // PARTIAL_LINE_RADIUS_DIVISOR)
    if len(steps) <= 2 * radius:
        return midpoints
    leftward = steps
    rightward = steps
    for length in range(1, radius + 1):
        leftward = np.minimum(steps[length:], _dilate_rows(leftward[:-1]))
        rightward = np.minimum(steps[:-length], _dilate_rows(rightward[1:]))
    midpoints[radius:-radius] = np.minimum(leftward[:-radius], rightward[radius:])
    return midpoints


def _measure_parallel_lines(
    midpoints: np.ndarray, min_strength: float, stroke_strength: float
) -> float:
    """Return the median strength of the thin parallel lines in `midpoints` [step, H].

    Return 0 if there are fewer than `MIN_RULING_LINE_COUNT`, or than one more if they are stronger
    than `stroke_strength`.
    """
    from scipy import ndimage

    ridge_width = max(MAX_RIDGE_WIDTH, midpoints.shape[1] // RIDGE_WIDTH_DIVISOR)
    strengths = np.empty(0)
    for profile in midpoints[:: max(1, len(midpoints) // PROFILE_COUNT)]:
        if profile.max() <= min_strength:
            continue
        is_ridge = ndimage.white_tophat(profile, ridge_width) > min_strength
        ridge_starts = np.flatnonzero(is_ridge & ~np.append(False, is_ridge[:-1]))
        if len(ridge_starts) > len(strengths):
            strengths = np.maximum.reduceat(profile * is_ridge, ridge_starts)
    if not len(strengths):
        return 0
    median = float(np.median(strengths))
    min_count = MIN_RULING_LINE_COUNT + 1 if median > stroke_strength else MIN_RULING_LINE_COUNT
    return median if (strengths > median / 2).sum() >= min_count else 0
