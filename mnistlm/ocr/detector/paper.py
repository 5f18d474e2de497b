"""Detection of a sheet of paper in a photo, and extraction of the foreground on it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mnistlm.imaging.background import estimate_background
from mnistlm.imaging.foreground import (
    BLACK_LEVEL,
    MAX_TEXTURE_LEVEL,
    NOISE_PERCENTILES,
    compute_noise_level,
)
from mnistlm.imaging.measurements import fill_concavities, get_border_pixels
from mnistlm.imaging.morphology import (
    BLUR_GAIN,
    apply_closing,
    blur_binomial,
    compute_cell_percentiles,
    dilate,
    erode,
)
from mnistlm.imaging.resize import downsample_by_factor, resize_image, resize_mask

# A sheet is a smooth, bright region with a sharp outline. It is detected on a grid of cells.
GRID_SIDE = 160  # cells, for a square image
MIN_GRID_SIDE = 24  # cells: a smaller image is taken to be all paper
MIN_CELL_SIDE = 4  # pixels
TEXT_CLOSING_RADIUS = 4  # cells, by which strokes are filled in
MIN_OUTLINE_RATIO = 1.13  # of brightness across two cells; a shadow's edge is softer
OUTLINE_MARGIN = 1  # cells along the outline, which may still show some desk
PAPER_BRIGHTNESS_PERCENTILE = 95  # of the sheet's cells
SIMILAR_BRIGHTNESS = 0.85  # of the paper's brightness: a region this bright is paper too
MIN_SHADOW_BRIGHTNESS = 0.3  # of the paper's brightness: a darker region is desk
ROUGHNESS_WINDOW_SIDE = 3  # cells
ROUGHNESS_PERCENTILES = (70, 95)
DESK_ROUGHNESS_FACTOR = 2  # a desk is this many times as rough as the paper,
DESK_ROUGHNESS_MARGIN = 0.012  # plus this
MAX_ENCLOSED_BORDER_FRACTION = 0.15  # a sheet on less of the image's border has desk all around it
MIN_REGION_AREA = 0.01  # of the image
MIN_SHEET_AREA = 0.02  # of the image
MIN_DESK_AREA = 0.03  # of the image

# The window in which the background is estimated.
MIN_WINDOW_WIDTH = 32  # pixels
MAX_WINDOW_FRACTION = 0.5  # of the image's shorter side
WINDOW_SAMPLE_SIDE = 400  # pixels: windows are compared on an image of about this size
MIN_EDGE_LAPLACIAN = 5  # times the median magnitude, above which a pixel is on a sharp edge
MIN_EDGE_COVERAGE = 0.6  # of the sharp foreground that the widest window finds
WINDOW_MARGIN_FACTOR = 1.6  # for strokes that cross, or are slanted

MIN_BACKGROUND_FRACTION = 0.3  # of the brightest background: a floor that limits the gain on noise
TEXTURE_CELL_SIDE = 32  # pixels
NOISE_CELL_PERCENTILE = 70  # of the cells, at which the noise is measured


@dataclass(frozen=True)
class PageForeground:
    """How much darker than its background each pixel is."""

    values: np.ndarray  # float32 [H, W], from 0 to 1
    noise_level: float  # the value that bare paper reaches
    paper_mask: np.ndarray  # bool [H, W]; the values are 0 outside it
    ruling: np.ndarray | None = None  # [H, W]: what was subtracted from the values, if anything

    def transform(self, function: Callable[[np.ndarray], np.ndarray]) -> "PageForeground":
        """Apply a geometric transform to each array."""
        ruling = None if self.ruling is None else function(self.ruling)
        paper_mask = function(self.paper_mask)
        return PageForeground(function(self.values), self.noise_level, paper_mask, ruling)


def find_paper(gray: np.ndarray) -> np.ndarray | None:
    """Return a coarse bool mask of the sheet in uint8 [H, W], or None to use the whole image."""
    cell_side = max(MIN_CELL_SIDE, round(gray.size**0.5 / GRID_SIDE))
    if min(gray.shape) < MIN_GRID_SIDE * cell_side:
        return None
    is_desk = _find_desk_cells(gray, cell_side)
    if is_desk is None:
        return None
    is_paper = dilate(erode(~is_desk, 1), 1)
    paper_mask = erode(_fill_large_regions(is_paper), OUTLINE_MARGIN)
    return paper_mask if MIN_SHEET_AREA < paper_mask.mean() < 1 - MIN_DESK_AREA else None


def _find_desk_cells(gray: np.ndarray, cell_side: int) -> np.ndarray | None:
    """Return a bool mask of the cells that are not paper, or None if no region may be a sheet."""
    cell_means = downsample_by_factor(gray, cell_side)
    background = apply_closing(cell_means, TEXT_CLOSING_RADIUS) + np.float32(BLACK_LEVEL)
    is_uniform = dilate(background, 1) < MIN_OUTLINE_RATIO * erode(background, 1)
    region_image, region_count = ndimage.label(is_uniform)
    areas = np.bincount(region_image.ravel(), minlength=region_count + 1) / region_image.size
    region_ids = np.flatnonzero(areas[1:] > MIN_REGION_AREA) + 1
    if not len(region_ids):
        return None
    brightnesses = np.array(ndimage.median(background, region_image, region_ids))
    sheet_index = np.argmax(areas[region_ids] ** 0.5 * brightnesses**2)

    # That region may have leaked over a faint edge, but its brightest part is certainly paper.
    is_sheet = region_image == region_ids[sheet_index]
    paper_brightness = np.percentile(cell_means[is_sheet], PAPER_BRIGHTNESS_PERCENTILE)
    roughness = _measure_roughness(gray, ROUGHNESS_WINDOW_SIDE * cell_side)
    roughness = resize_image(roughness, cell_means.shape)
    paper_roughness = np.median(roughness[is_sheet & (cell_means >= paper_brightness)])
    is_rough = roughness > DESK_ROUGHNESS_FACTOR * paper_roughness + DESK_ROUGHNESS_MARGIN
    is_desk = is_rough & (cell_means < SIMILAR_BRIGHTNESS * paper_brightness)
    is_desk |= background < MIN_SHADOW_BRIGHTNESS * paper_brightness

    # A smooth, darker region may be paper in shadow, unless the sheet's whole outline is visible.
    border = get_border_pixels(region_image)
    border_fractions = np.bincount(border, minlength=region_count + 1)[region_ids] / len(border)
    if border_fractions[sheet_index] < MAX_ENCLOSED_BORDER_FRACTION:
        is_bright = brightnesses > SIMILAR_BRIGHTNESS * brightnesses[sheet_index]
        is_desk |= ~np.isin(region_image, region_ids[is_bright | (border_fractions == 0)])
    return is_desk


def _measure_roughness(gray: np.ndarray, window_side: int) -> np.ndarray:
    """Return the relative spread of each window's lighter pixels, which text does not affect."""
    low, high = compute_cell_percentiles(blur_binomial(gray), window_side, ROUGHNESS_PERCENTILES)
    return ndimage.median_filter((high - low) / (high + BLUR_GAIN * BLACK_LEVEL), 3)


def _fill_large_regions(mask: np.ndarray) -> np.ndarray:
    """Return the large regions of `mask`, with the text and shadow edges between them filled."""
    region_image, _ = ndimage.label(mask)
    is_large = np.bincount(region_image.ravel()) > MIN_REGION_AREA * region_image.size
    return fill_concavities(fill_concavities(mask & is_large[region_image]))


def extract_page_foreground(gray: np.ndarray, paper_mask: np.ndarray | None) -> PageForeground:
    """Return the dark strokes of uint8 [H, W]. `paper_mask` may have any resolution."""
    if paper_mask is None:
        is_paper = np.ones(gray.shape, bool)
    else:
        is_paper = resize_mask(paper_mask, gray.shape)
    blurred = blur_binomial(gray)
    background = estimate_background(blurred, _select_window_width(blurred, is_paper))
    # Illumination is multiplicative, so the contrast is relative to the local background.
    floor = np.float32(max(MIN_BACKGROUND_FRACTION * background.max(), BLUR_GAIN * BLACK_LEVEL))
    contrast = (background - blurred) / np.maximum(background, floor)
    values, noise_level = _subtract_paper_texture(contrast, is_paper)
    return PageForeground(values * is_paper, noise_level, is_paper)


def _subtract_paper_texture(contrast: np.ndarray, is_paper: np.ndarray) -> tuple[np.ndarray, float]:
    """Subtract the offset that texture adds to a region. Also return the paper's noise level."""
    cell_side = min(TEXTURE_CELL_SIDE, *contrast.shape)
    low, typical = compute_cell_percentiles(contrast, cell_side, NOISE_PERCENTILES)
    is_paper_cell = resize_image(is_paper.astype(np.float32), low.shape) > 0.5
    spreads = (typical - low)[is_paper_cell]
    spread = float(np.percentile(spreads, NOISE_CELL_PERCENTILE)) if len(spreads) else 0.0
    texture = np.minimum(ndimage.median_filter(typical, 3), MAX_TEXTURE_LEVEL)
    return (contrast - resize_image(texture, contrast.shape)).clip(0), compute_noise_level(spread)


def _select_window_width(image: np.ndarray, is_paper: np.ndarray) -> float:
    """Return the least width in pixels that covers the strokes. More would include shadows."""
    stride = 1 + int(image.size**0.5 / WINDOW_SAMPLE_SIDE)
    sample = image[::stride, ::stride]
    laplacian = abs(ndimage.laplace(sample.astype(np.float32)))
    sharpness = dilate((laplacian - MIN_EDGE_LAPLACIAN * np.median(laplacian)).clip(0), 1) ** 2
    sharpness *= is_paper[::stride, ::stride]
    widths = [MIN_WINDOW_WIDTH]
    while 2 * widths[-1] < MAX_WINDOW_FRACTION * min(image.shape):
        widths.append(2 * widths[-1])
    contrasts = (estimate_background(sample, width / stride) - sample for width in widths)
    coverages = np.array([(contrast * sharpness).sum() for contrast in contrasts])
    return WINDOW_MARGIN_FACTOR * widths[np.argmax(coverages >= MIN_EDGE_COVERAGE * coverages[-1])]
