"""Selecting the connected components that make up a single character.

A foreground is float32 [H, W], from 0 on the background to about 1.
"""

import numpy as np

from mnistlm.imaging.components import (
    Components,
    compute_box_distances,
    find_components,
    remove_frames,
)
from mnistlm.imaging.foreground import MAX_SMALL_SIDE
from mnistlm.imaging.measurements import count_runs, estimate_stroke_width

# The threshold between foreground and background.
MIN_SIGNAL_TO_NOISE = 1.5  # the peak over the noise level; below this the image is blank
INITIAL_THRESHOLD = 0.2  # of the peak
NEGLIGIBLE_NOISE = 0.1  # of the peak
NOISE_THRESHOLD = 0.7  # of the noise level
MAIN_COMPONENT_THRESHOLD = 0.3  # of the main component's intensity
# A component is a grid of faint lines, with the writing as its strongest part, if the ratio of
# these percentiles of its values is below GRID_THRESHOLD.
GRID_PERCENTILES = (70, 98)
GRID_THRESHOLD = 0.55

# The main component. An offset of 1 is the distance from the center to the middle of a side.
OFFSET_PENALTY = 4  # a component at an offset of 1 counts for a fifth
BORDER_WEIGHT = 0.15  # of a component that touches the border
MAX_SHADOW_INTENSITY = 0.25  # a fainter main component is a shadow if its offset is above:
MIN_SHADOW_OFFSET = 1.0
MIN_SHADOW_OFFSET_AT_BORDER = 0.5
MAX_SPECK_FRACTION = 0.25  # of the image's longer side; nothing larger is a speck
MIN_CHARACTER_FRACTION = 0.015  # of the image's longer side
MIN_CHARACTER_EXTENT = 6  # pixels
MIN_ELONGATION = 2.8  # a character's extent over its stroke width
MAX_UNCLUTTERED_COUNT = 10  # components; among more, a character must be clearly above the noise:
MIN_CLUTTERED_SIGNAL_TO_NOISE = 1.9

# Components that join it. Gaps, lengths and areas are fractions of the character's so far.
MIN_RELATIVE_INTENSITY = 0.45  # of the main component's
MIN_STROKE_LENGTH = 0.2
MIN_STROKE_AREA = 0.05
MAX_STROKE_GAP = 0.25
MIN_LARGE_STROKE_AREA = 0.3
MAX_LARGE_STROKE_GAP = 0.5
MIN_FRAGMENT_AREA = 0.02  # of a piece of a broken stroke
MAX_FRAGMENT_GAP = 0.06
MAX_DOT_SPACING = 1.3  # in a dotted stroke, in dot extents
MAX_DOT_SIZE_DIFFERENCE = 0.5  # relative to the main component
MAX_DOT_EXTENT = 20  # pixels
MAX_STROKE_LENGTH = 3
MAX_GROWTH_ITERATIONS = 40

# Multiple characters. Lengths are in heights of the selected character.
SOLID_THRESHOLD = 0.5  # of its peak
MIN_NEIGHBOR_HEIGHT = 0.65
MAX_NEIGHBOR_HEIGHT = 1.5
MIN_NEIGHBOR_MASS = 0.15  # of the heaviest such component's
MIN_PAIR_WIDTH = 1.25  # of two characters that do not overlap
MIN_CHARACTER_GAP = 0.25
MIN_STRING_WIDTH = 1.8  # of characters that touch
MIN_STRING_STROKE_COUNT = 4  # that a typical row of those crosses


def extract_main_character(foreground: np.ndarray, noise_level: float) -> np.ndarray | None:
    """Return the crop of the main component and the strokes that belong to it; None if blank."""
    if float(foreground.max()) < MIN_SIGNAL_TO_NOISE * noise_level:
        return None
    components = _find_character_components(foreground, noise_level)
    main_index = _select_main_component(components)
    if _is_shadow(components, main_index):
        return None
    indices = _grow_character(components, main_index)
    character, _, _ = components.crop(indices)
    if _is_clutter(components, indices, noise_level):
        return None
    return None if _is_speck(character, max(foreground.shape)) else character


def _is_large(foreground: np.ndarray) -> bool:
    return max(foreground.shape) > MAX_SMALL_SIDE


def _find_character_components(foreground: np.ndarray, noise_level: float) -> Components:
    """Return the components at a threshold that suits the main one."""
    peak = float(foreground.max())
    components = find_components(foreground, max(noise_level, INITIAL_THRESHOLD * peak))
    is_quiet = noise_level < NEGLIGIBLE_NOISE * peak
    if len(components.ids) == 1 and is_quiet and not components.touches_border[0]:
        return components
    # The peak may belong to a speck or an edge, and the writing be much fainter.
    main_index = _select_main_component(components)
    threshold = max(
        NOISE_THRESHOLD * noise_level, MAIN_COMPONENT_THRESHOLD * components.intensity[main_index]
    )
    if components.touches_border[main_index] and _is_large(foreground):
        values = foreground[components.label_image == components.ids[main_index]]
        typical, strongest = np.percentile(values, GRID_PERCENTILES)
        if typical < GRID_THRESHOLD * strongest:
            threshold = max(threshold, GRID_THRESHOLD * strongest)
    return remove_frames(find_components(foreground, threshold))


def _select_main_component(components: Components) -> int:
    """Return the index of a long, intense component near the center and clear of the border."""
    if len(components.ids) == 1:
        return 0
    scores = np.sqrt(components.mass * components.intensity) * components.extent
    scores /= 1 + OFFSET_PENALTY * components.center_offset**2
    if _is_large(components.foreground):
        scores[components.touches_border] *= BORDER_WEIGHT
    return int(np.argmax(scores))


def _is_shadow(components: Components, index: int) -> bool:
    if components.intensity[index] >= MAX_SHADOW_INTENSITY:
        return False
    touches_border = components.touches_border[index]
    min_offset = MIN_SHADOW_OFFSET_AT_BORDER if touches_border else MIN_SHADOW_OFFSET
    return bool(components.center_offset[index] > min_offset)


def _is_clutter(components: Components, indices: np.ndarray, noise_level: float) -> bool:
    """Return whether the components at `indices` are too faint to stand out from many others."""
    if len(components.ids) <= MAX_UNCLUTTERED_COUNT:
        return False
    intensity = np.average(components.intensity[indices], weights=components.mass[indices])
    return bool(intensity < MIN_CLUTTERED_SIGNAL_TO_NOISE * noise_level)


def _is_speck(character: np.ndarray, image_side: int) -> bool:
    extent = max(character.shape) - 2  # without the crop's margin
    if extent > MAX_SPECK_FRACTION * image_side:
        return False
    stroke_width = estimate_stroke_width(character / character.max())
    return extent < max(
        MIN_CHARACTER_EXTENT, MIN_CHARACTER_FRACTION * image_side, MIN_ELONGATION * stroke_width
    )


def _grow_character(components: Components, main_index: int) -> np.ndarray:
    """Return the indices of the main component and of those that join it, nearest first."""
    is_selected = np.arange(len(components.ids)) == main_index
    if is_selected.all():
        return np.flatnonzero(is_selected)
    areas = components.mass / components.intensity
    extents = components.extent
    is_candidate = components.intensity > MIN_RELATIVE_INTENSITY * components.intensity[main_index]
    if _is_large(components.foreground) and not components.touches_border[main_index]:
        is_candidate &= ~components.touches_border
    is_dot = abs(extents / extents[main_index] - 1) < MAX_DOT_SIZE_DIFFERENCE
    is_dot &= extents < MAX_DOT_EXTENT
    for _ in range(MAX_GROWTH_ITERATIONS):
        box = components.get_union_box(is_selected)
        side = (box[2:] - box[:2]).max()
        relative_areas = areas / areas[is_selected].sum()
        gaps = compute_box_distances(components.boxes, box) / side
        is_large = relative_areas > MIN_LARGE_STROKE_AREA
        is_near = gaps < np.where(is_large, MAX_LARGE_STROKE_GAP, MAX_STROKE_GAP)
        is_stroke = (extents > MIN_STROKE_LENGTH * side) & (relative_areas > MIN_STROKE_AREA)
        is_next_dot = is_dot & (gaps * side < MAX_DOT_SPACING * extents)
        is_fragment = (relative_areas > MIN_FRAGMENT_AREA) & (
            (gaps < MAX_FRAGMENT_GAP) | is_next_dot
        )
        joins = is_candidate & ~is_selected & ((is_near & is_stroke) | is_fragment)
        joins &= extents < MAX_STROKE_LENGTH * side
        if not joins.any():
            break
        is_selected |= joins
    return np.flatnonzero(is_selected)


def contains_multiple_characters(foreground: np.ndarray, character: np.ndarray) -> bool:
    """Return whether `foreground` is a number or word, of which `character` is a part or all."""
    threshold = SOLID_THRESHOLD * character.max()
    height, width = character.shape
    if width > MIN_STRING_WIDTH * height:
        stroke_count = np.median(count_runs(character > threshold))
        if stroke_count >= MIN_STRING_STROKE_COUNT:
            return True
    components = find_components(foreground, threshold)
    heights = (components.boxes[:, 2] - components.boxes[:, 0]) / height
    is_character = (heights > MIN_NEIGHBOR_HEIGHT) & (heights < MAX_NEIGHBOR_HEIGHT)
    max_mass = components.mass[is_character].max(initial=0)
    is_character &= components.mass > MIN_NEIGHBOR_MASS * max_mass
    if is_character.sum() < 2:
        return False
    boxes = components.boxes[is_character]
    _, lefts, _, rights = boxes[np.argsort(boxes[:, 1])].T
    widest_gap = (lefts[1:] - np.maximum.accumulate(rights[:-1])).max() / height
    total_width = (rights.max() - lefts[0]) / height
    is_wide_pair = widest_gap >= 0 and total_width > MIN_PAIR_WIDTH
    return bool(widest_gap > MIN_CHARACTER_GAP or total_width > MIN_STRING_WIDTH or is_wide_pair)
