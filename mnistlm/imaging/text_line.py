"""Preprocessing an image of one text line for a CTC network.

The background's level is divided out, blank margins are trimmed, and the text is scaled to a fixed
fraction of the network's height. Nothing is thresholded: the network ignores ruling and texture.
"""

from dataclasses import dataclass

import numpy as np

from mnistlm.errors import InputError
from mnistlm.imaging.resize import downsample_by_factor, resize_image
from mnistlm.imaging.ruling import find_ruled_rows

LINE_FILL_FRACTION = 0.7  # of the network's height, that the text fills
LINE_END_MARGIN = 0.2  # at each end of the text, over the network's height
MAX_LINE_WIDTH = 1 << 16  # of a preprocessed line, in pixels
MAX_WORKING_SCALE = 3  # an image over this many times the network's height is first downsampled

BACKGROUND_QUANTILE = 0.6  # of a section of the line; bold text can cover half of it
BACKGROUND_SECTION_WIDTH = 1.5  # over which the background is taken to be even, in image heights
PEAK_PIXEL_COUNT = 0.75  # the darkest so many pixels, times sqrt(H × W), are at full intensity
MIN_PEAK_CONTRAST = 0.1  # with the background; fainter text is not raised to full intensity

ROW_THRESHOLD = 0.5  # of the peak: the foreground that locates the text's rows
COLUMN_THRESHOLD = 0.25  # of the peak: the foreground that locates its columns
MIN_RULED_ASPECT_RATIO = 2  # in a narrower image, a character's own stroke may span the width
MIN_RULING_COVERAGE = 0.6  # of a row
STRAY_FRACTION = 0.015  # of the foreground that may lie above the text, and as much below
MIN_TEXT_HEIGHT = 0.2  # of the image's height


@dataclass(frozen=True)
class PreprocessedLine:
    """A network's input for one line. Its column x is column `left + x × scale` of the source."""

    image: np.ndarray  # uint8 [the network's height, any width]; the background is 0
    left: float
    scale: float


def preprocess_line(gray: np.ndarray, height: int) -> PreprocessedLine:
    """Scale dark text on a light background, uint8 [H, W] of any size, to `height` rows."""
    if gray.ndim != 2 or not gray.size or gray.dtype != np.uint8:
        raise InputError(f"expected a line as uint8 [row, column], found {gray.dtype} {gray.shape}")
    factor = max(len(gray) // (MAX_WORKING_SCALE * height), 1)
    gray = downsample_by_factor(gray, factor)
    foreground = 1 - gray / _estimate_column_background(gray)
    peak = _estimate_peak(foreground)

    text_top, text_bottom = _find_text_rows(foreground > ROW_THRESHOLD * peak)
    scale = (text_bottom - text_top) / LINE_FILL_FRACTION / height
    scale = max(scale, gray.shape[1] / MAX_LINE_WIDTH)
    top = round((text_top + text_bottom - scale * height) / 2)
    crop_height = max(round(scale * height), 1)

    column_peaks = foreground[max(top, 0) : top + crop_height].max(axis=0)
    text_columns = np.flatnonzero(column_peaks > COLUMN_THRESHOLD * peak)
    if len(text_columns):
        margin = round(LINE_END_MARGIN * crop_height)
        left = text_columns[0] - margin
        crop_width = text_columns[-1] + 1 + margin - left
    else:
        left = 0
        crop_width = crop_height

    width = max(round(crop_width * height / crop_height), 1)
    crop = _crop_with_padding(foreground, top, left, crop_height, crop_width)
    resized = resize_image(crop, (height, width))
    image = (resized * (255 / _estimate_peak(resized))).clip(0, 255).astype(np.uint8)
    return PreprocessedLine(image, float(left * factor), float(crop_width * factor / width))


def _crop_with_padding(
    foreground: np.ndarray, top: int, left: int, height: int, width: int
) -> np.ndarray:
    """Return float32 [height, width], with zeros where the box extends past the image."""
    crop = np.zeros((height, width), np.float32)
    inside = foreground[max(top, 0) : top + height, max(left, 0) : left + width]
    crop[max(-top, 0) :, max(-left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
    return crop


def _estimate_column_background(gray: np.ndarray) -> np.ndarray:
    """Return float32 [W]: the background's level, which a shadow may change along the line."""
    height, width = gray.shape
    section_count = min(max(round(width / height / BACKGROUND_SECTION_WIDTH), 1), width)
    section_width = width // section_count
    sections = gray[::2, : section_count * section_width].T.reshape(section_count, -1)
    levels = np.sort(sections, kind="stable")[:, int(BACKGROUND_QUANTILE * sections.shape[1])]
    section_centers = (np.arange(section_count) + 0.5) * section_width
    return np.interp(np.arange(width), section_centers, levels.clip(1)).astype(np.float32)


def _estimate_peak(foreground: np.ndarray) -> float:
    """Return the level of float [H, W] that counts as full intensity."""
    height, width = foreground.shape
    pixel_count = max(int(PEAK_PIXEL_COUNT * height * max(width / height, 1) ** 0.5), 1)
    rank = max(foreground.size - pixel_count, 0)
    return max(float(np.partition(foreground, rank, axis=None)[rank]), MIN_PEAK_CONTRAST)


def _find_text_rows(mask: np.ndarray) -> tuple[float, float]:
    """Return the (top, bottom) of the text in bool [H, W], or all the rows if it is empty."""
    height, width = mask.shape
    row_counts = np.count_nonzero(mask, axis=1)
    if width > MIN_RULED_ASPECT_RATIO * height:
        row_counts[find_ruled_rows(mask, MIN_RULING_COVERAGE)] = 0
    cumulative_counts = row_counts.cumsum()
    total = cumulative_counts[-1]
    if not total:
        return 0, height
    limits = (STRAY_FRACTION * total, (1 - STRAY_FRACTION) * total)
    first_row, last_row = np.searchsorted(cumulative_counts, limits).tolist()
    padding = max(MIN_TEXT_HEIGHT * height - (last_row + 1 - first_row), 0) / 2
    return first_row - padding, last_row + 1 + padding
