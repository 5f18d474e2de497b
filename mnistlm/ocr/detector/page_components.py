"""The connected components of a page's foreground, and the height of its text."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mnistlm.imaging.components import EIGHT_CONNECTIVITY, Components, find_components
from mnistlm.imaging.morphology import dilate, erode
from mnistlm.ocr.detector.page_view import PageView

TOP, LEFT, BOTTOM, RIGHT = range(4)  # the columns of an array of boxes
MAX_COMPONENT_COUNT = 30_000
SOFT_EDGE_RADIUS = 2  # pixels around a component that are too faint for its mask, but belong to it

# Thresholding. The text intensity is the weighted median of the components' intensities.
MIN_TEXT_INTENSITY = 1.4  # times the noise level; with less, the page is blank
MIN_THRESHOLD = 0.8  # times the noise level
LOCAL_THRESHOLD = 0.4  # of the highest value within LOCAL_THRESHOLD_RADIUS
LOCAL_THRESHOLD_RADIUS = 6  # pixels
MIN_RELATIVE_INTENSITY = 0.25  # of the text intensity; anything fainter is bleed-through
# Clutter is what remains of ruling and texture. It is below both of these limits.
MAX_CLUTTER_TO_TEXT = 0.6  # of the text intensity
MAX_CLUTTER_TO_NOISE = 3  # times the noise level
CLUTTER_THRESHOLD = 0.7  # of the lower limit

# Components that are unlikely to be characters.
OUTLIER_WEIGHT = 0.05  # of a blob, a frame, a long component or one at the edge, in a median
MAX_ASPECT_RATIO = 10  # width over height
FRAME_CANDIDATE_COUNT = 20  # only this many of the largest components may be frames
MAX_FRAME_FILL = 0.12  # of its box
MIN_SOLID_FILL = 0.52  # of the square on its longer side for a blob, and of its box for a shadow
EDGE_ZONE_WIDTH = 0.025  # of the paper's shorter side
MIN_TIGHT_CROP_SIDE = 0.15  # of the page's shorter side: this large, it may be text at the edge
MIN_STROKE_EXTENT = 7  # pixels
MIN_TINY_TEXT_COUNT = 15  # so many small components may be tiny text

# The text height.
MIN_TEXT_HEIGHT = 5  # pixels
STROKE_GAP_RADIUS = 0.06  # of the typical extent: half the gap that a failing pen may leave
MAX_CLUSTER_HEIGHT = 2.2  # typical component heights; a taller cluster spans several lines
SMALL_TEXT_QUANTILE = 0.2  # of the heights


class TooManyComponentsError(Exception):
    """A page has more than `limit` connected components."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self.limit = limit


@dataclass(frozen=True)
class PageComponents:
    """The M components of a page that stand out from the noise."""

    components: Components
    text_height: float  # of the typical character, in pixels
    text_intensity: float  # of the typical character, from 0 to 1
    is_at_edge: np.ndarray  # bool [M]: whether each reaches the edge of the paper

    def estimate_small_text_height(self) -> float:
        """Return the height of the page's smaller text, or `text_height` if there is little."""
        heights = get_heights(self.components.boxes)[~find_solid_blobs(self.components)]
        heights = np.sort(heights[heights >= MIN_TEXT_HEIGHT])
        rank = max(MIN_TINY_TEXT_COUNT, int(SMALL_TEXT_QUANTILE * len(heights)))
        if rank >= len(heights):
            return self.text_height
        return min(self.text_height, float(heights[rank]))


def get_heights(boxes: np.ndarray) -> np.ndarray:
    """Return [N] for boxes [N, 4]."""
    return boxes[:, BOTTOM] - boxes[:, TOP]


def get_widths(boxes: np.ndarray) -> np.ndarray:
    """Return [N] for boxes [N, 4]."""
    return boxes[:, RIGHT] - boxes[:, LEFT]


def crop_component_mask(components: Components, index: int) -> tuple[np.ndarray, tuple[slice, ...]]:
    """Return one component's mask within its box, and the (rows, columns) of that box."""
    top, left, bottom, right = components.boxes[index]
    region = np.s_[top:bottom, left:right]
    return components.label_image[region] == components.ids[index], region


def find_solid_blobs(components: Components) -> np.ndarray:
    """Return bool [M]: whether each is round and solid, like a speck, a point or a punched hole."""
    return _estimate_areas(components) > MIN_SOLID_FILL * components.extent**2


def find_page_components(view: PageView) -> PageComponents | None:
    """Threshold the view twice: first to measure the text's intensity, and then relative to it.

    Return None if nothing stands out from the noise.
    """
    values = view.foreground.values
    noise_level = view.foreground.noise_level
    paper_mask = view.foreground.paper_mask
    if values.max() < MIN_TEXT_INTENSITY * noise_level:
        return None
    local_maxima = dilate((values * 255).astype(np.uint8), LOCAL_THRESHOLD_RADIUS)
    local_thresholds = local_maxima * np.float32(LOCAL_THRESHOLD / 255)

    components = find_components(values, np.maximum(local_thresholds, noise_level), max_count=None)
    if not len(components.ids):
        return None
    weights = _compute_text_weights(components, _find_at_edge(components, paper_mask))
    text_intensity = _compute_weighted_median(components.intensity, weights)
    if text_intensity < MIN_TEXT_INTENSITY * noise_level:
        return None

    clutter_level = min(MAX_CLUTTER_TO_TEXT * text_intensity, MAX_CLUTTER_TO_NOISE * noise_level)
    threshold = max(MIN_THRESHOLD * noise_level, CLUTTER_THRESHOLD * clutter_level)
    components = find_components(values, np.maximum(local_thresholds, threshold), max_count=None)
    min_intensity = max(clutter_level, MIN_RELATIVE_INTENSITY * text_intensity)
    components = components.select(components.intensity > min_intensity)
    if len(components.ids) > MAX_COMPONENT_COUNT:
        raise TooManyComponentsError(MAX_COMPONENT_COUNT)
    is_at_edge = _find_at_edge(components, paper_mask)
    if not _may_contain_text(components, is_at_edge):
        return None
    text_height = _estimate_text_height(components, _compute_text_weights(components, is_at_edge))
    return PageComponents(components, text_height, text_intensity, is_at_edge)


def _estimate_areas(components: Components) -> np.ndarray:
    """Return float [M]: the pixel counts, with a faint pixel counting as a fraction."""
    return components.mass / components.intensity


def _may_contain_text(components: Components, is_at_edge: np.ndarray) -> bool:
    """Return whether there is more than a few specks, shadows and edges."""
    heights = get_heights(components.boxes)
    widths = get_widths(components.boxes)
    is_shadow = _estimate_areas(components) > MIN_SOLID_FILL * (heights * widths)
    is_large = np.minimum(heights, widths) > MIN_TIGHT_CROP_SIDE * min(components.foreground.shape)
    is_candidate = ~is_at_edge | (is_large & ~is_shadow)
    is_stroke = ~find_solid_blobs(components) & (components.extent >= MIN_STROKE_EXTENT)
    return bool((is_candidate & is_stroke).any() or is_candidate.sum() >= MIN_TINY_TEXT_COUNT)


def _find_at_edge(components: Components, paper_mask: np.ndarray) -> np.ndarray:
    """Return bool [M]: whether each reaches into the zone along the edge of the paper."""
    radius = max(1, round(EDGE_ZONE_WIDTH * min(paper_mask.shape)))
    is_interior = erode(np.pad(paper_mask, 1), radius)[1:-1, 1:-1]
    edge_labels = components.label_image[~is_interior]
    return np.isin(components.ids, edge_labels[edge_labels > 0])


def _compute_text_weights(components: Components, is_at_edge: np.ndarray) -> np.ndarray:
    """Return float [M]: each one's weight as a sample of the text. Faint or small is lower."""
    boxes = components.boxes
    heights = get_heights(boxes)
    widths = get_widths(boxes)
    extents = components.extent
    is_outlier = is_at_edge | (widths > MAX_ASPECT_RATIO * heights) | find_solid_blobs(components)
    is_hollow = _estimate_areas(components) < MAX_FRAME_FILL * (heights * widths)
    for index in np.argsort(-extents)[:FRAME_CANDIDATE_COUNT]:
        if is_hollow[index]:
            insets = (boxes - boxes[index]) * (1, 1, -1, -1)
            is_content = (insets > 0).all(axis=1) & ~is_outlier & (extents >= MIN_STROKE_EXTENT)
            is_outlier[index] |= is_content.any()
    return extents * components.intensity**2 * np.where(is_outlier, OUTLIER_WEIGHT, 1)


def _compute_weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(values)
    return float(values[order][np.searchsorted(weights[order].cumsum(), weights.sum() / 2)])


def _estimate_text_height(components: Components, weights: np.ndarray) -> float:
    """Measure with small gaps closed, or broken strokes would make the text seem smaller."""
    component_height = _compute_weighted_median(get_heights(components.boxes), weights)
    extent = _compute_weighted_median(components.extent, weights)
    max_height = MAX_CLUSTER_HEIGHT * component_height
    radius = int(STROKE_GAP_RADIUS * min(extent, max_height))
    if not radius:
        return max(component_height, MIN_TEXT_HEIGHT)
    cluster_height = _compute_weighted_median(_measure_cluster_heights(components, radius), weights)
    return cluster_height if cluster_height < max_height else component_height


def _measure_cluster_heights(components: Components, radius: int) -> np.ndarray:
    """Return int [M]: the height of the cluster that each joins when dilated by `radius` pixels."""
    label_image = components.label_image
    cluster_image, count = ndimage.label(dilate(components.to_mask(), radius), EIGHT_CONNECTIVITY)
    pixels = np.flatnonzero(label_image)
    cluster_by_id = np.zeros(label_image.max() + 1, int)
    cluster_by_id[label_image.flat[pixels]] = cluster_image.flat[pixels]
    clusters = cluster_by_id[components.ids]
    tops = np.full(count + 1, len(cluster_image))
    bottoms = np.zeros(count + 1, int)
    np.minimum.at(tops, clusters, components.boxes[:, TOP])
    np.maximum.at(bottoms, clusters, components.boxes[:, BOTTOM])
    return (bottoms - tops)[clusters]
