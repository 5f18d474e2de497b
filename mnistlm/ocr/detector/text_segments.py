"""Grouping of components into segments, and of segments into lines. Lengths are in text heights.

Components of about the text's height are chained from left to right into segments. The others,
such as punctuation and parts of broken characters, are then attached to the nearest segment.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mnistlm.imaging.components import compute_box_distances
from mnistlm.ocr.detector.page_components import (
    BOTTOM,
    LEFT,
    RIGHT,
    TOP,
    PageComponents,
    crop_component_mask,
    find_solid_blobs,
    get_heights,
    get_widths,
)

# Which components are characters.
MIN_CHARACTER_HEIGHT = 0.55
MAX_CHARACTER_HEIGHT = 3.5  # a taller component is a drawing or an outline, unless it has peers
MIN_SMALL_TEXT_HEIGHT = 0.2  # of smaller text on the same page
MIN_SMALL_TEXT_PIXELS = 6
MAX_BLURRED_PRINT_PIXELS = 16  # print up to this height may blur into solid blobs
MIN_POINT_EXTENT = 0.05  # a smaller component is noise
MIN_POINT_PIXELS = 2
MIN_REPORTED_EXTENT = 0.3  # of a component in no segment; at the edge, MIN_CHARACTER_HEIGHT
MIN_CERTAIN_INTENSITY = 0.5  # of the text intensity: a fainter segment is uncertain
# Peers are components of similar height in a row, which shows text of an unusual size.
MIN_PEER_COUNT = 3  # including the component itself
MAX_PEER_DISTANCE = 2.5  # heights of the component
MAX_PEER_HEIGHT_RATIO = 1.7

# Parts of a broken character.
MAX_FRAGMENT_HEIGHT = 0.8
MAX_FRAGMENT_GAP = 0.1
MAX_REPAIRED_HEIGHT = 1.3

# Components at the edge of the paper.
TYPICAL_HEIGHT_TOLERANCE = 0.3
MAX_SLIVER_THICKNESS = 0.25  # of its length, for a component to be the paper's outline
MIN_TIGHT_CROP_TEXT_HEIGHT = 0.3  # of the page's height: such text is expected to touch the edge

# Chaining a character to a segment, in the larger of their two heights.
MAX_CHAIN_GAP = 2.5
MAX_CHAIN_OFFSET = 0.6  # vertically
MAX_CHAIN_HEIGHT_RATIO = 2.4
GAP_COST = 0.1  # relative to a vertical offset of the same length
CHAIN_UPDATE_RATE = 0.4  # of the moving averages of a chain's center and height

# A segment's center line.
SLOPE_REGULARIZATION = 3  # a segment much shorter than this is taken to be horizontal
CURVE_SMOOTHING_SIGMA = 3

# Attaching another component to a segment.
MAX_VERTICAL_OFFSET = 0.85  # from the segment's center curve
MAX_LINEAR_OFFSET = 2  # from its straight center line, a cheaper first test
MAX_HORIZONTAL_GAP = 1.2  # from the segment's end
MAX_OUTLIER_GAP = 0.6  # the same for a blob or a component at the edge, which may be a hole
MAX_ATTACHED_HEIGHT = 2

# Joining a segment to a line.
MAX_LINE_OFFSET = 0.7  # between their extrapolated center lines
MAX_LINE_DRIFT = 4  # vertically from the line's last segment, whatever the slope

# Components that join two lines.
MIN_TWO_LINE_HEIGHT = 1.7
NEIGHBOR_DISTANCE = 4  # horizontally, within which other characters show where the lines are
MIN_LINE_PITCH = 0.85


class CenterLine(NamedTuple):
    """The straight line through the point (x, y), in pixels."""

    x: float
    y: float
    slope: float

    def compute_y(self, x: Any) -> Any:
        """Return the line's y at `x`, a number or an array."""
        return self.y + self.slope * (x - self.x)


@dataclass
class TextSegment:
    """Components that follow each other closely: a number, or several with small gaps."""

    character_boxes: np.ndarray  # [N, 4], of the components that are as tall as characters
    component_indices: list[int]  # of all its components
    is_uncertain: bool = False  # small or faint, so it is text only if the model is confident

    @cached_property
    def text_height(self) -> float:
        return float(np.median(get_heights(self.character_boxes)))

    @cached_property
    def left(self) -> int:
        return int(self.character_boxes[:, LEFT].min())

    @cached_property
    def right(self) -> int:
        return int(self.character_boxes[:, RIGHT].max())

    @property
    def width(self) -> int:
        return self.right - self.left

    @cached_property
    def center_line(self) -> CenterLine:
        """The ridge regression through the centers of its characters."""
        y, x = _compute_centers(self.character_boxes)
        mean_x = x.mean()
        mean_y = y.mean()
        regularization = (SLOPE_REGULARIZATION * self.text_height) ** 2
        slope = ((y - mean_y) * (x - mean_x)).sum() / (((x - mean_x) ** 2).sum() + regularization)
        return CenterLine(mean_x, mean_y, slope)

    def compute_center_curve(self, columns: np.ndarray) -> np.ndarray:
        """Return y at each of `columns`: the center line plus its smoothed residuals."""
        boxes = self.character_boxes
        y, x = _compute_centers(boxes[np.argsort(boxes[:, LEFT] + boxes[:, RIGHT])])
        sigma = CURVE_SMOOTHING_SIGMA * self.text_height
        weights = np.exp(-0.5 * ((x[:, None] - x) / sigma) ** 2)
        residuals = weights @ (y - self.center_line.compute_y(x)) / weights.sum(axis=1)
        return self.center_line.compute_y(columns) + np.interp(columns, x, residuals)


def _compute_centers(boxes: np.ndarray) -> np.ndarray:
    """Return float [2, N]: the y and the x of the centers of boxes [N, 4]."""
    return ((boxes[:, :2] + boxes[:, 2:]) / 2).T


def merge_segments(segments: list[TextSegment]) -> TextSegment:
    return TextSegment(
        np.vstack([segment.character_boxes for segment in segments]),
        [index for segment in segments for index in segment.component_indices],
        all(segment.is_uncertain for segment in segments),
    )


def find_segments(page: PageComponents) -> tuple[list[TextSegment], np.ndarray]:
    """Return the segments, and the boxes [N, 4] of the sizable components that are in none."""
    components = page.components
    text_height = page.text_height
    boxes = _repair_broken_boxes(components.boxes, text_height)
    heights = get_heights(boxes)
    is_blob = find_solid_blobs(components)
    is_cut_off, is_paper_outline = _classify_edge_components(page, boxes)
    is_outlier = is_blob | is_cut_off
    min_extent = max(MIN_POINT_PIXELS, MIN_POINT_EXTENT * text_height)
    is_content = ~is_paper_outline & (components.extent >= min_extent)
    min_height = max(MIN_SMALL_TEXT_PIXELS, MIN_SMALL_TEXT_HEIGHT * text_height)
    is_candidate = is_content & (heights >= min_height)

    is_character = is_candidate & ~is_outlier
    is_character &= heights >= MIN_CHARACTER_HEIGHT * text_height
    is_character &= heights < MAX_CHARACTER_HEIGHT * text_height
    is_ambiguous = is_candidate & ~is_character & ~(is_blob & (heights > MAX_BLURRED_PRINT_PIXELS))
    content_boxes = boxes[is_content]
    is_character[is_ambiguous] = [_has_peers(box, content_boxes) for box in boxes[is_ambiguous]]
    segments = _chain_characters(boxes, np.flatnonzero(is_character))
    is_unassigned = _attach_components(segments, boxes, is_content, is_outlier)

    # What remains may be a short number in small text.
    is_small_text = is_unassigned & is_ambiguous & ~is_outlier
    is_small_text &= (heights > MIN_REPORTED_EXTENT * text_height) & (heights < text_height)
    segments += _chain_characters(boxes, np.flatnonzero(is_small_text))
    is_unassigned = _attach_components(segments, boxes, is_unassigned, is_outlier)

    for segment in segments:
        segment.is_uncertain = _is_small_or_faint(segment, page)
    min_extents = np.where(is_cut_off, MIN_CHARACTER_HEIGHT, MIN_REPORTED_EXTENT) * text_height
    return segments, components.boxes[is_unassigned & (components.extent > min_extents)]


def _is_small_or_faint(segment: TextSegment, page: PageComponents) -> bool:
    is_small = segment.text_height < MIN_CHARACTER_HEIGHT * page.text_height
    if is_small and len(segment.character_boxes) < MIN_PEER_COUNT:
        return True
    intensity = page.components.intensity[segment.component_indices].max()
    return bool(intensity < MIN_CERTAIN_INTENSITY * page.text_intensity)


def _classify_edge_components(
    page: PageComponents, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return two bool [M]: which may be cut off by the paper's edge, and which are its outline."""
    if page.text_height > MIN_TIGHT_CROP_TEXT_HEIGHT * len(page.components.foreground):
        return np.zeros(len(boxes), bool), np.zeros(len(boxes), bool)
    heights = get_heights(boxes) / page.text_height
    widths = get_widths(boxes) / page.text_height
    lengths = np.maximum(heights, widths)
    is_typical = abs(heights - 1) < TYPICAL_HEIGHT_TOLERANCE
    is_thin = np.minimum(heights, widths) < MAX_SLIVER_THICKNESS * lengths
    is_sliver = is_thin & (lengths > 1)  # a minus sign is shorter
    is_outline = page.is_at_edge & ~is_typical & (is_sliver | (heights > MIN_TWO_LINE_HEIGHT))
    typical_count = is_typical.sum()
    is_mostly_at_edge = (page.is_at_edge & is_typical).sum() > typical_count / 2
    if is_mostly_at_edge and typical_count > MIN_PEER_COUNT:  # the page is cropped tightly
        return page.is_at_edge & ~is_typical, is_outline
    return page.is_at_edge, is_outline


def _repair_broken_boxes(boxes: np.ndarray, text_height: float) -> np.ndarray:
    """Return `boxes`, with each part of a broken character given the top and bottom of all."""
    heights = get_heights(boxes)
    is_fragment = heights > MIN_SMALL_TEXT_HEIGHT * text_height
    is_fragment &= heights < MAX_FRAGMENT_HEIGHT * text_height
    tops, lefts, bottoms, rights = boxes[is_fragment].T
    max_gap = MAX_FRAGMENT_GAP * text_height + 1
    repaired = boxes.copy()
    for index in np.flatnonzero(is_fragment):
        top, left, bottom, right = boxes[index].tolist()
        is_near = (lefts < right) & (rights > left)
        is_near &= (tops < bottom + max_gap) & (bottoms > top - max_gap)
        union_top = tops[is_near].min()
        union_bottom = bottoms[is_near].max()
        if union_bottom - union_top < MAX_REPAIRED_HEIGHT * text_height:
            repaired[index, [TOP, BOTTOM]] = union_top, union_bottom
    return repaired


def _has_peers(box: np.ndarray, boxes: np.ndarray) -> bool:
    """Return whether `box`, one of `boxes`, is in a row with others of about its height."""
    height = box[BOTTOM] - box[TOP]
    center_y = (box[TOP] + box[BOTTOM]) / 2
    row = boxes[(boxes[:, TOP] <= center_y) & (center_y <= boxes[:, BOTTOM])]
    heights = get_heights(row)[compute_box_distances(row, box) < MAX_PEER_DISTANCE * height]
    if heights.max() >= MAX_PEER_HEIGHT_RATIO * height:
        return False
    return bool((MAX_PEER_HEIGHT_RATIO * heights > height).sum() >= MIN_PEER_COUNT)


def _chain_characters(boxes: np.ndarray, indices: np.ndarray) -> list[TextSegment]:
    """From left to right, append each of `indices` to the nearest chain, or start a new one."""
    chains: list[list[int]] = []
    chain_states = np.zeros((3, len(indices)))  # each chain's center y, height and right edge
    for index in indices[np.argsort(boxes[indices, LEFT], kind="stable")].tolist():
        top, left, bottom, right = boxes[index].tolist()
        center_y = (top + bottom) / 2
        height = bottom - top
        centers, heights, rights = chain_states[:, : len(chains)]
        scales = np.maximum(heights, height)
        offsets = abs(centers - center_y) / scales
        gaps = (left - rights) / scales
        can_extend = (offsets < MAX_CHAIN_OFFSET) & (gaps < MAX_CHAIN_GAP)
        can_extend &= scales < MAX_CHAIN_HEIGHT_RATIO * np.minimum(heights, height)
        if can_extend.any():
            best = int(np.argmin(np.where(can_extend, offsets + GAP_COST * gaps.clip(0), np.inf)))
            centers[best] += CHAIN_UPDATE_RATE * (center_y - centers[best])
            heights[best] += CHAIN_UPDATE_RATE * (height - heights[best])
            rights[best] = max(right, rights[best])
            chains[best].append(index)
        else:
            chain_states[:, len(chains)] = center_y, height, right
            chains.append([index])
    return [TextSegment(boxes[chain], chain) for chain in chains]


def _attach_components(
    segments: list[TextSegment], boxes: np.ndarray, is_eligible: np.ndarray, is_outlier: np.ndarray
) -> np.ndarray:
    """Add each eligible component that is in no segment to the nearest one within range.

    Return bool [M]: the eligible components that are still in no segment.
    """
    is_unassigned = is_eligible.copy()
    is_unassigned[[index for segment in segments for index in segment.component_indices]] = False
    indices = np.flatnonzero(is_unassigned)
    if not len(indices):
        return is_unassigned
    tops, lefts, bottoms, rights = boxes[indices].T
    y, x = _compute_centers(boxes[indices])
    max_gaps = np.where(is_outlier[indices], MAX_OUTLIER_GAP, MAX_HORIZONTAL_GAP)
    nearest_segments = np.zeros(len(indices), int)
    best_distances = np.full(len(indices), np.inf)
    for segment_index, segment in enumerate(segments):
        text_height = segment.text_height
        gaps = np.maximum(segment.left - rights, lefts - segment.right) / text_height
        is_near_line = abs(y - segment.center_line.compute_y(x)) < MAX_LINEAR_OFFSET * text_height
        nearby = np.flatnonzero((gaps <= max_gaps) & is_near_line)
        if not len(nearby):
            continue
        offsets = abs(y[nearby] - segment.compute_center_curve(x[nearby])) / text_height
        distances = offsets + gaps[nearby].clip(0)
        is_nearest = (offsets < MAX_VERTICAL_OFFSET) & (distances < best_distances[nearby])
        is_nearest &= bottoms[nearby] - tops[nearby] < MAX_ATTACHED_HEIGHT * text_height
        nearest_segments[nearby[is_nearest]] = segment_index
        best_distances[nearby[is_nearest]] = distances[is_nearest]
    is_attached = np.isfinite(best_distances)
    for index, segment_index in np.column_stack([indices, nearest_segments])[is_attached].tolist():
        segments[segment_index].component_indices.append(index)
        is_unassigned[index] = False
    return is_unassigned


def group_into_lines(segments: list[TextSegment]) -> list[list[int]]:
    """Return the segments' indices by line from the top, and from left to right in each line."""
    if not segments:
        return []
    lines: list[list[int]] = []
    merged_lines: list[TextSegment] = []
    line_ends = np.zeros((2, len(segments)))  # the center y and height of each line's last segment
    for index in sorted(range(len(segments)), key=lambda i: (segments[i].left, segments[i].right)):
        segment = segments[index]
        end_centers, end_heights = line_ends[:, : len(lines)]
        max_drifts = MAX_LINE_DRIFT * np.maximum(end_heights, segment.text_height)
        nearby = np.flatnonzero(abs(end_centers - segment.center_line.y) < max_drifts)
        offset, line_index = min(
            ((_measure_line_offset(merged_lines[i], segment), i) for i in nearby),
            default=(np.inf, 0),
        )
        if offset < MAX_LINE_OFFSET:
            lines[line_index].append(index)
            merged_lines[line_index] = merge_segments([merged_lines[line_index], segment])
        else:
            line_index = len(lines)
            lines.append([index])
            merged_lines.append(segment)
        line_ends[:, line_index] = segment.center_line.y, segment.text_height
    median_x = float(np.median([line.center_line.x for line in merged_lines]))
    line_positions = [line.center_line.compute_y(median_x) for line in merged_lines]
    return [lines[index] for index in np.argsort(line_positions, kind="stable")]


def _measure_line_offset(line: TextSegment, segment: TextSegment) -> float:
    """Return the vertical distance between the center lines, or infinity if the two overlap.

    It is measured nearer to the shorter one, whose slope is less reliable.
    """
    text_height = max(line.text_height, segment.text_height)
    if segment.left < line.right - text_height:
        return np.inf
    x = (line.width * segment.left + segment.width * line.right) / (line.width + segment.width)
    return abs(line.center_line.compute_y(x) - segment.center_line.compute_y(x)) / text_height


def split_touching_lines(page: PageComponents) -> np.ndarray | None:
    """Return the foreground with a cut through each component that joins two lines.

    Return None if there is no such component.
    """
    components = page.components
    text_height = page.text_height
    heights = get_heights(components.boxes)
    is_tall = heights >= MIN_TWO_LINE_HEIGHT * text_height
    is_character = ~is_tall & (heights > MIN_CHARACTER_HEIGHT * text_height)
    y, x = _compute_centers(components.boxes[is_character])
    margin = NEIGHBOR_DISTANCE * text_height
    foreground = None
    for index in np.flatnonzero(is_tall).tolist():
        top, left, bottom, right = components.boxes[index]
        is_neighbor = (top < y) & (y < bottom) & (left - margin < x) & (x < right + margin)
        mask, _ = crop_component_mask(components, index)
        for upper, lower in pairwise(np.sort(y[is_neighbor]) - top):
            if lower - upper <= MIN_LINE_PITCH * text_height:
                continue
            # The cut is at the thinnest row in the middle third between the two lines.
            start = int((2 * upper + lower) / 3)
            stop = int((upper + 2 * lower) / 3) + 1
            row = start + int(mask[start:stop].sum(axis=1).argmin())
            if foreground is None:
                foreground = components.foreground.copy()
            foreground[top + row, left:right] = 0
    return foreground
