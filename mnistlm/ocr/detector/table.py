"""Removal of straight lines (rules) from a page's foreground. Lengths are in text heights."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from mnistlm.imaging.components import (
    EIGHT_CONNECTIVITY,
    Components,
    find_components,
    remove_frames,
)
from mnistlm.imaging.morphology import apply_closing, dilate, erode
from mnistlm.imaging.ruling import remove_ruling
from mnistlm.ocr.detector.page_components import (
    SOFT_EDGE_RADIUS,
    PageComponents,
    crop_component_mask,
    find_page_components,
    get_heights,
    get_widths,
)
from mnistlm.ocr.detector.page_view import PageView, estimate_skew
from mnistlm.ocr.detector.paper import PageForeground

# Ruled and squared paper.
MIN_RULING_LENGTH = 0.3  # of the paper's shorter side
RULING_THICKNESS = 4  # pixels
RULING_THRESHOLD = 0.7  # times the noise level
MAX_RULING_SKEW = 4  # degrees: steeper ruling is deskewed before it is removed

# Underlines, tables, boxes and combs.
MIN_HORIZONTAL_RULE_LENGTH = 2.4
MIN_VERTICAL_RULE_LENGTH = 3.5  # longer, since it might otherwise be a large 1
MIN_BOX_SIDE_LENGTH = 1.3  # of a vertical rule that joins horizontal ones
RULE_GAP_RADIUS = 0.08  # half the gap that the removal of ruling may leave in a vertical rule
MAX_RULE_DEVIATION = 0.12  # the standard deviation about its axis; that of text is 0.3
CLEARANCE = 0.1  # the distance from a rule at which its surroundings are sampled,
CLEARANCE_PIXELS = 3  # plus this
MAX_CROWDED_FRACTION = 0.45  # of a rule's pixels that have foreground at that distance
MAX_TOOTH_WIDTH = 0.2  # of the ticks that separate the characters of a comb field
MAX_TOOTH_HEIGHT = 0.8
MIN_TOOTH_COUNT = 3


def remove_paper_ruling(view: PageView) -> PageView:
    """Remove the lines of ruled or squared paper. The view is rotated if they are steep."""
    values = view.foreground.values
    noise_level = view.foreground.noise_level
    if not _has_long_component(values > RULING_THRESHOLD * noise_level):
        return view
    skew = estimate_skew(values > noise_level, RULING_THICKNESS)
    if abs(skew) > MAX_RULING_SKEW:
        view = view.rotate(skew)
    ruled = view.foreground
    values, noise_level = remove_ruling(ruled.values, ruled.noise_level)
    ruling = ruled.values - values
    foreground = PageForeground(values.astype(np.float32), noise_level, ruled.paper_mask, ruling)
    return replace(view, foreground=foreground)


def _has_long_component(mask: np.ndarray) -> bool:
    coarse = dilate(mask, 1)[::2, ::2]
    regions = ndimage.find_objects(ndimage.label(coarse, EIGHT_CONNECTIVITY)[0])
    min_length = MIN_RULING_LENGTH * min(coarse.shape)
    return any(max(coarse[region].shape) > min_length for region in regions)


def remove_table_lines(
    view: PageView, page: PageComponents
) -> tuple[PageView, PageComponents | None]:
    """Remove underlines, tables, boxes and combs from a deskewed view."""
    components = page.components
    text_height = page.text_height
    transposed_mask = np.greater(components.foreground.T, view.foreground.noise_level)
    bridged = apply_closing(transposed_mask, (0, int(RULE_GAP_RADIUS * text_height)))
    vertical_rules = _find_horizontal_rules(bridged, MIN_VERTICAL_RULE_LENGTH, text_height)
    is_rule = _exclude_crossing_strokes(vertical_rules, transposed_mask).T
    is_long = components.extent > MIN_HORIZONTAL_RULE_LENGTH * text_height
    for index in np.flatnonzero(is_long).tolist():
        mask, region = crop_component_mask(components, index)
        is_rule[region] |= _find_rules_in_component(mask, text_height)
    is_rule |= dilate(_select_character_frames(components, text_height).to_mask(), 1)
    if not is_rule.any():
        return view, page
    is_rule |= dilate(is_rule, SOFT_EDGE_RADIUS) & ~components.to_mask()
    view = view.with_values(view.foreground.values * ~is_rule)
    return view, find_page_components(view)


def _select_character_frames(components: Components, text_height: float) -> Components:
    """Return the small boxes that are each drawn around one character."""
    extents = components.extent / text_height
    is_frame = ~np.isin(components.ids, remove_frames(components).ids)
    is_small = (extents > MIN_BOX_SIDE_LENGTH) & (extents <= MIN_HORIZONTAL_RULE_LENGTH)
    return components.select(is_frame & is_small)


def _find_rules_in_component(mask: np.ndarray, text_height: float) -> np.ndarray:
    """Return the pixels of one component's `mask`, bool [H, W], that are not text."""
    is_long = max(mask.shape) > MIN_VERTICAL_RULE_LENGTH * text_height
    if is_long and _is_straight_line(mask, text_height):
        return mask
    horizontal = _find_horizontal_rules(mask, MIN_HORIZONTAL_RULE_LENGTH, text_height)
    if not horizontal.any():
        return horizontal
    is_rule = _exclude_crossing_strokes(horizontal, mask)
    is_rule |= _find_comb_teeth(mask & ~dilate(horizontal, (1, 0)), text_height)
    # With only one horizontal rule, a vertical stroke on it may be a 1.
    is_box = np.ptp(np.flatnonzero(horizontal.any(axis=1))) > text_height
    if is_box:
        vertical = _find_horizontal_rules(mask.T, MIN_BOX_SIDE_LENGTH, text_height)
        is_rule |= _exclude_crossing_strokes(vertical, mask.T).T
    return is_rule


def _is_straight_line(mask: np.ndarray, text_height: float) -> bool:
    """Return whether a whole component is straight and thin, at any angle."""
    minor_variance = np.linalg.eigvalsh(np.cov(np.nonzero(mask)))[0]
    return bool(minor_variance < (MAX_RULE_DEVIATION * text_height) ** 2)


def _find_comb_teeth(mask: np.ndarray, text_height: float) -> np.ndarray:
    """Return the teeth of a comb field, given the `mask` of a component without its rule."""
    parts = find_components(mask.astype(np.float32), 0)
    heights = get_heights(parts.boxes)
    widths = get_widths(parts.boxes)
    is_narrow = (widths < MAX_TOOTH_WIDTH * text_height) & (widths < heights)
    teeth = parts.select(is_narrow & (heights < MAX_TOOTH_HEIGHT * text_height))
    if len(teeth.ids) < MIN_TOOTH_COUNT:
        return np.zeros_like(mask)
    return dilate(teeth.to_mask(), SOFT_EDGE_RADIUS)


def _find_horizontal_rules(mask: np.ndarray, min_length: float, text_height: float) -> np.ndarray:
    """Return bool [H, W]: the thin runs of `min_length` text heights, which may drift by a row."""
    radius = int(min_length * text_height / 2)
    thickened = np.pad(dilate(mask, (1, 0)), ((0, 0), (1, 1)))
    is_long = dilate(erode(thickened, (0, radius)), (0, radius))[:, 1:-1]
    if not is_long.any():
        return is_long
    # Touching characters also form a long run, but have foreground above and below it.
    clearance = int(CLEARANCE * text_height) + CLEARANCE_PIXELS
    padded = np.pad(mask, ((clearance, clearance), (0, 0)))
    is_crowded = padded[: -2 * clearance] | padded[2 * clearance :]
    run_image, _ = ndimage.label(is_long)
    run_ids = run_image[is_long]
    crowded_counts = np.bincount(run_ids, is_crowded[is_long])
    is_thin = crowded_counts < MAX_CROWDED_FRACTION * np.bincount(run_ids)
    return is_thin[run_image]


def _exclude_crossing_strokes(rules: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return horizontal `rules` with their soft edges, except where strokes of `mask` cross."""
    rules = dilate(rules, (1, 0))
    if not rules.any():
        return rules
    top_edge_length = (rules[1:] > rules[:-1]).sum() + rules[0].sum()
    thickness = rules.sum() / top_edge_length
    radius = int(thickness / 2) + 1
    strokes = np.pad(dilate(mask & ~rules, (0, 1)), ((radius, radius), (0, 0)))
    return rules & ~apply_closing(strokes, (radius, 0))[radius:-radius]
