"""Recognition of a line with a classifier of single characters, by segmenting the line first.

Connected components are grouped into segments. The classifier's scores then decide which segments
to merge (broken characters) and which to split (touching ones). Lengths are in text heights.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from mnistlm.errors import InputError
from mnistlm.imaging import PreprocessConfig
from mnistlm.imaging.components import Components, compute_box_distances, find_components
from mnistlm.imaging.config import make_standard_normalization
from mnistlm.imaging.measurements import estimate_stroke_width, find_bounding_box
from mnistlm.imaging.normalization import equalize_strokes, normalize_character
from mnistlm.models import AnyModel
from mnistlm.ocr.recognizer import LineCrop, insert_unknowns
from mnistlm.ocr.regex_decode import compile_pattern
from mnistlm.ocr.results import Box, Character, LineRecognition, compute_union_box

MIN_PATTERN_SCORE = 1e-9  # a floor on the scores, so that a pattern can force any class
CROP_THRESHOLD = 0.1  # of a segment's peak intensity: its box bounds what reaches this

# Grouping components into segments.
MIN_CHARACTER_HEIGHT = 0.42  # a shorter segment is not classified
MAX_FRAGMENT_HEIGHT = 0.7  # a shorter component may be part of a broken character
MAX_STACKED_GAP = 0.35  # from a fragment to the rest of its character, above or below
MAX_SIDE_GAP = 0.12  # the same, to the left or right
MIN_STACKED_OVERLAP = 0.4  # of the narrower one's width, for one to count as above the other
MAX_GROUP_HEIGHT = 1.5
BASELINE_ZONE_HEIGHT = 0.3  # a short component this near its neighbor's bottom is punctuation
MIN_POINT_EXTENT = 0.6  # stroke widths: a smaller segment is noise
MIN_RAISED_EXTENT = 0.15  # a smaller segment in the upper half of the crop is noise
SOFT_EDGE_PIXELS = 2  # that antialiasing adds to a segment's extent

# The cost of taking a segment for one character.
BASE_COST = 0.45
EXCESS_WIDTH_COST = 4  # per text height by which it is wider than a square
MAX_SQUARE_SIDE = 1.3  # that square grows with a tall segment up to this
MISSING_HEIGHT_COST = 8  # per text height by which it is shorter than MIN_FREE_HEIGHT
MIN_FREE_HEIGHT = 0.75
NLL_COST = 2  # per nat of the best class
MIN_COSTED_SCORE = 0.01

# Merging two adjacent segments.
MAX_MERGE_GAP = 0.15
MAX_MERGED_WIDTH = 1.2
MIN_FRAGMENT_MERGE_SAVING = 0.7  # of cost
MIN_TALL_MERGE_SAVING = 3  # higher, since a 1 beside a digit often looks like part of it

# Splitting touching characters.
MIN_SPLITTABLE_WIDTH = 0.65
MAX_SPLITTABLE_WIDTH = 30
MAX_PAIR_WIDTH = 2  # a wider segment may hold more than two characters
MIN_PART_WIDTH = 0.2
MAX_LEFT_PART_WIDTH = 1.3
MIN_PART_PEAK = 0.4  # of the segment's peak intensity, which both parts must exceed
CUT_SLANTS = (-0.15, 0.0, 0.2, 0.4)  # columns per row
TYPICAL_SLANT = 0.1
MAX_CUT_COUNT = 6  # that are scored by the classifier
MIN_CUT_SPACING = 0.07
CROSSED_STROKE_COST = 0.15


@dataclass
class CharacterSegment:
    """A candidate character."""

    foreground: np.ndarray  # float32, of the size of `box`
    box: Box  # in the line crop
    _normalized_image: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def from_foreground(cls, foreground: np.ndarray, top: int, left: int) -> "CharacterSegment":
        """Crop `foreground`, whose first pixel is at (`left`, `top`), to its content."""
        rows, columns = find_bounding_box(foreground >= CROP_THRESHOLD * foreground.max())
        box = Box(left + columns.start, top + rows.start, left + columns.stop, top + rows.stop)
        return cls(foreground[rows, columns], box)

    def get_normalized_image(self, config: PreprocessConfig) -> np.ndarray:
        """Return the classifier's input. It is cached, so `config` must always be the same."""
        if self._normalized_image is None:
            spec = config.normalization or make_standard_normalization(config.kind, config.size)
            strokes = equalize_strokes(self.foreground)
            self._normalized_image = normalize_character(strokes, config.size, spec)
        return self._normalized_image

    def merge(self, other: "CharacterSegment") -> "CharacterSegment":
        union = compute_union_box([self.box, other.box])
        foreground = np.zeros((union.height, union.width), np.float32)
        for segment in (self, other):
            left, top, right, bottom = segment.box
            rows = slice(top - union.top, bottom - union.top)
            region = foreground[rows, left - union.left : right - union.left]
            np.maximum(region, segment.foreground, out=region)
        return CharacterSegment(foreground, union)


class Cut(NamedTuple):
    """A way to split a segment in two."""

    cost: float  # for the strokes that it crosses, and its slant
    left_part: CharacterSegment
    right_part: CharacterSegment


@dataclass(frozen=True)
class CharacterRecognizer:
    """A `Recognizer` for a classifier. A segment too short to classify is output as `?`."""

    model: AnyModel
    threads: int
    orientation_sample_size: ClassVar[int] = 40

    def __post_init__(self) -> None:
        config = self.model.preparation
        if config.kind != "writing" or config.max_border_mean is None or config.channels > 1:
            raise InputError(
                "Only a model that was trained on writing can read a page. "
                "For photos of writing, train with --prepare clean."
            )

    def recognize(
        self, crops: Sequence[LineCrop], pattern: str | None = None
    ) -> list[LineRecognition]:
        return [self._recognize_crop(crop, pattern, resegment=True) for crop in crops]

    def recognize_fast(self, crops: Sequence[LineCrop]) -> list[LineRecognition]:
        return [self._recognize_crop(crop, None, resegment=False) for crop in crops]

    def _recognize_crop(
        self, crop: LineCrop, pattern: str | None, resegment: bool
    ) -> LineRecognition:
        all_segments = _find_segments(crop)
        min_height = MIN_CHARACTER_HEIGHT * crop.text_height
        short_boxes = [segment.box for segment in all_segments if segment.box.height < min_height]
        segments = [segment for segment in all_segments if segment.box.height >= min_height]
        if not segments:
            return LineRecognition(unread=short_boxes)
        if resegment:
            text_height = float(np.median([segment.box.height for segment in segments]))
            segments = _Resegmenter(self._predict_scores, text_height).resegment(segments)
        scores = self._predict_scores(segments)
        class_indices = self._select_classes(scores, pattern)
        if class_indices is None:
            return LineRecognition(unread=[segment.box for segment in all_segments])
        characters = [
            Character(self.model.classes[index], float(row[index]), segment.box)
            for segment, row, index in zip(segments, scores, class_indices, strict=True)
        ]
        confidence = math.prod(character.score for character in characters)
        if pattern is None:
            return LineRecognition(insert_unknowns(characters, short_boxes), confidence)
        return LineRecognition(characters, confidence, short_boxes)

    def _select_classes(self, scores: np.ndarray, pattern: str | None) -> np.ndarray | None:
        """Return each segment's class, or None if no text of this length matches `pattern`."""
        if pattern is None:
            return scores.argmax(axis=1)
        # As CTC frames: each segment, followed by a certain blank.
        frames = np.zeros((2 * len(scores), scores.shape[1] + 1), np.float32)
        frames[::2, :-1] = scores.clip(MIN_PATTERN_SCORE)
        frames[1::2, -1] = 1
        path = compile_pattern(pattern, self.model.classes).find_best_path(frames)
        if path is None or not frames[np.arange(len(path)), path].all():
            return None
        return path[::2]

    def _predict_scores(self, segments: list[CharacterSegment]) -> np.ndarray:
        """Return scores [segment, class] from 0 to 1."""
        images = [segment.get_normalized_image(self.model.preparation) for segment in segments]
        return self.model.predict_scores(np.stack(images), self.threads).clip(0, 1)


def _find_segments(crop: LineCrop) -> list[CharacterSegment]:
    """Return the crop's groups of components from left to right, without noise."""
    components = find_components(crop.foreground, np.where(crop.mask, 0, np.inf), max_count=None)
    groups = _group_fragments(components, crop.text_height)
    segments = [CharacterSegment.from_foreground(*components.crop(group)) for group in groups]
    stroke_width = estimate_stroke_width(crop.mask)
    segments = [segment for segment in segments if not _is_noise(segment.box, stroke_width, crop)]
    return sorted(segments, key=lambda segment: segment.box.center_x)


def _group_fragments(components: Components, text_height: float) -> list[list[int]]:
    """Return groups of component indices, with each fragment joined to its nearest fit."""
    boxes = components.boxes
    tops, _, bottoms, _ = boxes.T
    links = []
    for index in np.flatnonzero(bottoms - tops < MAX_FRAGMENT_HEIGHT * text_height).tolist():
        is_near = compute_box_distances(boxes, boxes[index]) < MAX_STACKED_GAP * text_height
        for neighbor in np.flatnonzero(is_near).tolist():
            if neighbor != index:
                links.append((components.measure_distance(index, neighbor), index, neighbor))
    groups = {index: [index] for index in range(len(boxes))}  # the members share one list
    for gap, index, neighbor in sorted(links):
        group = groups[index]
        other_group = groups[neighbor]
        if group is other_group:
            continue
        if _are_one_character(components, group, other_group, gap, text_height):
            group += other_group
            groups |= dict.fromkeys(other_group, group)
    return [group for index, group in groups.items() if group[0] == index]


def _are_one_character(
    components: Components, group: list[int], other_group: list[int], gap: float, text_height: float
) -> bool:
    """Return whether two groups of components, `gap` pixels apart, are parts of one character."""
    boxes = np.array([components.get_union_box(group), components.get_union_box(other_group)])
    tops, lefts, bottoms, rights = (boxes / text_height).T
    heights = bottoms - tops
    widths = rights - lefts
    shorter, taller = np.argsort(heights)
    union_height = bottoms.max() - tops.min()
    union_width = rights.max() - lefts.min()
    if heights[shorter] >= MAX_FRAGMENT_HEIGHT:
        return False
    if union_height > max(MAX_GROUP_HEIGHT, heights[taller]):
        return False
    if widths.sum() - union_width > MIN_STACKED_OVERLAP * widths.min():
        return gap < MAX_STACKED_GAP * text_height
    is_short = heights[shorter] < MIN_CHARACTER_HEIGHT
    if is_short and tops[shorter] > bottoms[taller] - BASELINE_ZONE_HEIGHT:
        return False
    return bool(gap < MAX_SIDE_GAP * text_height and (is_short or union_width < 1))


def _is_noise(box: Box, stroke_width: float, crop: LineCrop) -> bool:
    """Return whether a segment is finer than the pen, or is a dot too high to be a point."""
    extent = max(box.width, box.height) - SOFT_EDGE_PIXELS
    if extent < MIN_POINT_EXTENT * stroke_width:
        return True
    return box.bottom < len(crop.foreground) / 2 and extent < MIN_RAISED_EXTENT * crop.text_height


@dataclass(frozen=True)
class _Resegmenter:
    """Greedily merges and splits the segments of a line where that lowers their total cost."""

    predict_scores: Callable[[list[CharacterSegment]], np.ndarray]
    text_height: float  # pixels

    def resegment(self, segments: list[CharacterSegment]) -> list[CharacterSegment]:
        merged = [segments[0]]
        for segment in segments[1:]:
            if self._should_merge(merged[-1], segment):
                merged[-1] = merged[-1].merge(segment)
            else:
                merged.append(segment)
        return [part for segment in merged for part in self._split(segment)]

    def _compute_costs(self, segments: list[CharacterSegment]) -> np.ndarray:
        """Return float [segment]: higher if it is too wide, too short or uncertain."""
        heights, widths = np.array([segment.foreground.shape for segment in segments]).T
        square_sides = heights.clip(self.text_height, MAX_SQUARE_SIDE * self.text_height)
        costs = BASE_COST + EXCESS_WIDTH_COST * (widths / square_sides - 1).clip(0)
        costs += MISSING_HEIGHT_COST * (MIN_FREE_HEIGHT - heights / self.text_height).clip(0)
        best_scores = self.predict_scores(segments).max(axis=1)
        return costs - NLL_COST * np.log(best_scores.clip(MIN_COSTED_SCORE))

    def _should_merge(self, left: CharacterSegment, right: CharacterSegment) -> bool:
        if right.box.left - left.box.right >= MAX_MERGE_GAP * self.text_height:
            return False
        merged = left.merge(right)
        if merged.box.width > MAX_MERGED_WIDTH * self.text_height:
            return False
        has_fragment = (
            min(left.box.height, right.box.height) < MAX_FRAGMENT_HEIGHT * self.text_height
        )
        min_saving = MIN_FRAGMENT_MERGE_SAVING if has_fragment else MIN_TALL_MERGE_SAVING
        merged_cost, left_cost, right_cost = self._compute_costs([merged, left, right])
        return bool(merged_cost + min_saving < left_cost + right_cost)

    def _split(self, segment: CharacterSegment) -> list[CharacterSegment]:
        """Cut characters off the left, one at a time, while that lowers the cost."""
        height = self.text_height
        parts = []
        while MIN_SPLITTABLE_WIDTH * height < segment.box.width < MAX_SPLITTABLE_WIDTH * height:
            (unsplit_cost,) = self._compute_costs([segment])
            cuts = self._propose_cuts(segment) if unsplit_cost > 2 * BASE_COST else []
            if not cuts:
                break
            candidates = [part for cut in cuts for part in (cut.left_part, cut.right_part)]
            left_costs, right_costs = self._compute_costs(candidates).reshape(-1, 2).T
            if segment.box.width > MAX_PAIR_WIDTH * height:
                # The right part may hold several characters, so only its width is costed.
                right_costs = np.array([cut.right_part.box.width / height for cut in cuts])
            total_costs = left_costs + right_costs + [cut.cost for cut in cuts]
            if total_costs.min() >= unsplit_cost:
                break
            best_cut = cuts[int(total_costs.argmin())]
            parts.append(best_cut.left_part)
            segment = best_cut.right_part
        return [*parts, segment]

    def _propose_cuts(self, segment: CharacterSegment) -> list[Cut]:
        """Return the straight cuts that cross the least foreground, no two close together."""
        peak = segment.foreground.max()
        cuts = []
        used_columns: list[int] = []
        min_spacing = MIN_CUT_SPACING * self.text_height
        for crossed_strokes, column, sheared_columns in self._rank_cut_lines(segment):
            if len(used_columns) == MAX_CUT_COUNT:
                break
            if any(abs(column - used) <= min_spacing for used in used_columns):
                continue
            used_columns.append(column)
            is_left = sheared_columns < column
            sides = [segment.foreground * is_left, segment.foreground * ~is_left]
            if all(side.max() > MIN_PART_PEAK * peak for side in sides):
                left_part, right_part = (
                    CharacterSegment.from_foreground(side, segment.box.top, segment.box.left)
                    for side in sides
                )
                cuts.append(Cut(CROSSED_STROKE_COST * crossed_strokes, left_part, right_part))
        return cuts

    def _rank_cut_lines(self, segment: CharacterSegment) -> list[tuple[float, int, np.ndarray]]:
        """Return (strokes crossed, column, each pixel's sheared column) of each line, best first.

        The count of strokes includes a penalty for an unusual slant.
        """
        width = segment.box.width
        foreground = segment.foreground / segment.foreground.max()
        rows, columns = np.indices(foreground.shape)
        stroke_width = max(1.0, estimate_stroke_width(foreground))
        first_column = MIN_PART_WIDTH * self.text_height
        last_column = min(width - first_column, MAX_LEFT_PART_WIDTH * self.text_height)
        cut_columns = np.arange(first_column, last_column).astype(int)
        lines = []
        for slant in CUT_SLANTS:
            sheared = np.rint(columns + slant * (rows - len(foreground) / 2)).astype(int).clip(0)
            crossed = np.bincount(sheared.ravel(), foreground.ravel(), width) / stroke_width
            slant_penalty = abs(slant - TYPICAL_SLANT)
            lines += [(crossed[column] + slant_penalty, column, sheared) for column in cut_columns]
        return sorted(lines, key=lambda line: line[0])
