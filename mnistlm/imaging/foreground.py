"""The foreground of a photo of one character, without uneven light, texture and ruling."""

import numpy as np
from scipy import ndimage

from mnistlm.imaging.background import estimate_background, is_paper_sheet
from mnistlm.imaging.measurements import get_border_pixels
from mnistlm.imaging.resize import downsample, resize_image
from mnistlm.imaging.ruling import remove_ruling
from mnistlm.imaging.stroke_scale import estimate_polarity_and_window

MAX_SMALL_SIDE = 48  # pixels; so small an image has no space for ruling or a desk
MAX_COARSE_SIDE = 20  # pixels; in so small an image, lighting cannot be told from strokes
MIN_NOISE_LEVEL = 0.035  # the least contrast with the background that counts as foreground
MAX_NOISE_LEVEL = 0.2

BLUR_SIGMA = 0.8  # against sensor noise, in pixels
BLUR_TRUNCATION = 2.5  # standard deviations
MIN_WINDOW = 9  # pixels
# The floor under the background's level, which keeps the noise of a dark desk from being amplified.
MIN_RELATIVE_BACKGROUND = 0.4  # of the brightest background
BLACK_LEVEL = 16  # gray levels

# A plain background varies by at most this fraction of the image's contrast.
MAX_PLAIN_VARIATION = 0.1
MIN_LARGE_SIDE = 160  # pixels; a large image may be a photo with a faint shadow, so its limit is:
MAX_LARGE_PLAIN_VARIATION = 0.04
MIN_TWO_TONE_FRACTION = 0.85  # of the pixels at the two extreme levels, in a drawing
SHEET_SEARCH_SIDE = 64  # pixels

# A desk is told from the paper by its shade and its texture.
MAX_DESK_WINDOW = 0.2  # of the image; with wider strokes than this, no desk is in view
SHADE_COUNT = 8
SHADE_SAMPLE_COUNT = 150  # along the longer side
MIN_SHADE_AREA = 0.02  # of the image
MIN_SHADE_BORDER_LENGTH = 0.1  # of the image's height
DESK_TEXTURE_RATIO = 2  # a desk's texture exceeds this many times the smoothest shade's, plus:
DESK_TEXTURE_MARGIN = 0.01
TEXTURE_PEAK_RATIO = 5  # the peaks of a texture, over its typical level

# The remaining texture is measured on a coarse grid.
TEXTURE_GRID_SIDE = 24  # cells
TEXTURE_FILTER_SIDE = 7  # cells
TEXTURE_PERCENTILE = 25
MAX_TEXTURE_LEVEL = 0.1  # anything stronger is a very thick stroke
NOISE_SAMPLE_COUNT = 200  # along the longer side
NOISE_PERCENTILES = (4, 20)  # low enough to miss the densest writing
NOISE_SPREAD_FACTOR = 6  # the noise level, over the difference between those percentiles


def extract_foreground(gray: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the strokes of uint8 [H, W], dark or light, and the level up to which they are noise.

    The foreground is float32 [H, W], from 0 on the background to 1.
    """
    plain_result = _extract_from_plain_background(gray)
    if plain_result is not None:
        return plain_result
    is_light, window_fraction = estimate_polarity_and_window(gray)
    image = gray.astype(np.float32)
    if max(gray.shape) > MAX_SMALL_SIDE:
        image = ndimage.gaussian_filter(image, BLUR_SIGMA, truncate=BLUR_TRUNCATION)
    if is_light:
        image = 255 - image
    background = estimate_background(image, max(MIN_WINDOW, window_fraction * max(gray.shape)))
    # Illumination is multiplicative, so contrast is relative to the local background.
    floor = max(MIN_RELATIVE_BACKGROUND * background.max(), BLACK_LEVEL)
    foreground = (background - image) / np.maximum(background, floor)
    if window_fraction < MAX_DESK_WINDOW:
        foreground = _remove_desk_texture(foreground, background)
    return remove_ruling(*_subtract_texture(foreground))


def compute_noise_level(percentile_spread: float) -> float:
    """Return the noise level, given the difference between a foreground's `NOISE_PERCENTILES`."""
    return min(max(MIN_NOISE_LEVEL, NOISE_SPREAD_FACTOR * percentile_spread), MAX_NOISE_LEVEL)


def _extract_from_plain_background(gray: np.ndarray) -> tuple[np.ndarray, float] | None:
    """The fast path, for a tiny image or one with a margin of one level. None for any other."""
    border = np.sort(get_border_pixels(gray)).tolist()
    level = border[len(border) // 2]
    low = int(gray.min())
    high = int(gray.max())
    is_light = high - level > level - low
    foreground = np.maximum((gray - np.float32(level)) / np.float32(255 if is_light else -255), 0)
    side = max(gray.shape)
    if side <= MAX_COARSE_SIDE:
        return foreground, MIN_NOISE_LEVEL
    variation = min(high - level, level - low)
    if side > MAX_SMALL_SIDE:
        is_drawing = is_light and ((gray == low) | (gray == high)).mean() > MIN_TWO_TONE_FRACTION
        if not is_drawing:  # the strokes must stay clear of the border
            variation = max(variation, level - border[0], border[-1] - level)
    max_variation = MAX_PLAIN_VARIATION if side < MIN_LARGE_SIDE else MAX_LARGE_PLAIN_VARIATION
    if variation > (high - low) * max_variation:
        return None
    if side > MAX_SMALL_SIDE and is_paper_sheet(downsample(foreground, SHEET_SEARCH_SIDE)):
        return None
    return foreground, max(MIN_NOISE_LEVEL, variation / 255)


def _remove_desk_texture(foreground: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Suppress each shade of `background` that reaches the border and is rougher than the paper."""
    shades = (background * ((SHADE_COUNT - 0.01) / max(background.max(), 1))).astype(np.uint8)
    step = 1 + max(foreground.shape) // SHADE_SAMPLE_COUNT
    sample = foreground[::step, ::step]
    sample_shades = shades[::step, ::step]
    textures = np.full(SHADE_COUNT, np.nan, np.float32)
    for shade in np.flatnonzero(np.bincount(sample_shades.ravel()) > MIN_SHADE_AREA * sample.size):
        values = np.sort(sample[sample_shades == shade])
        textures[shade] = values[len(values) // 3]  # low enough to miss the writing
    excess = textures - DESK_TEXTURE_RATIO * np.nanmin(textures) - DESK_TEXTURE_MARGIN
    excess = np.nan_to_num(excess).clip(0)
    border_lengths = np.bincount(get_border_pixels(sample_shades), minlength=SHADE_COUNT)
    excess *= border_lengths > MIN_SHADE_BORDER_LENGTH * len(sample)
    if not excess.any():
        return foreground
    return (foreground - TEXTURE_PEAK_RATIO * excess[shades]).clip(0)


def _subtract_texture(foreground: np.ndarray) -> tuple[np.ndarray, float]:
    """Subtract the level that noise or texture adds to a region. Also return the noise level."""
    texture = ndimage.percentile_filter(
        downsample(foreground, TEXTURE_GRID_SIDE),
        TEXTURE_PERCENTILE,
        size=TEXTURE_FILTER_SIDE,
        mode="mirror",
    )
    foreground = foreground - resize_image(np.minimum(texture, MAX_TEXTURE_LEVEL), foreground.shape)
    # Strokes only add, so the spread of the low percentiles is that of the noise.
    step = 1 + max(foreground.shape) // NOISE_SAMPLE_COUNT
    low, high = np.percentile(foreground[::step, ::step], NOISE_PERCENTILES)
    return np.maximum(foreground, 0), compute_noise_level(float(high - low))
