"""The interface of a recognizer, and the scoring and spacing of what it recognizes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Protocol

import numpy as np

from mnistlm.ocr.results import UNKNOWN_LABEL, Box, Character, Line, LineRecognition
from mnistlm.spec.values import PUNCTUATION

PUNCTUATION_LABELS = frozenset(PUNCTUATION)
MAX_CHARACTER_NLL = 2.5  # nats: the negative log-likelihood of a glyph that is no character
MIN_FULL_SIZE_HEIGHT = 0.5  # text heights: a shorter glyph is punctuation or noise

# A space is a gap that is much wider than the line's typical gap. Gaps are in text heights.
MIN_ADVANCE_WIDTH = 0.55  # a narrower character, such as a 1 or a point, counts as this wide
TYPICAL_GAP_QUANTILE = 0.35
MAX_TYPICAL_GAP = 1.2
TYPICAL_GAP_FACTOR = 1.3  # a space exceeds this many typical gaps, plus a margin
SPACE_MARGIN = 0.4
PRINTED_SPACE_MARGIN = 0.25
MIN_SPACE_WIDTH = 0.55  # except in print
MIN_PRINTED_CHARACTER_COUNT = 4  # so many characters of nearly one height are taken to be print
MAX_PRINTED_HEIGHT_RANGE = 0.1  # text heights

BoxTransform = Callable[[Sequence[Box]], list[Box]]


@dataclass(frozen=True)
class LineCrop:
    """A stretch of one line of text, cropped from its page and straightened.

    Attributes:
        foreground: float32 [H, W] from 0 to 1, without the components of other crops.
        ruled_foreground: The same with part of the ruling restored, since removing the ruling
            damages the strokes that it crosses.
        mask: bool [H, W], the pixels of the crop's own components.
        text_height: In pixels.
        left: The page's x coordinate of the first column.
        column_tops: int [W], the page's y coordinate of the top of each column.
    """

    foreground: np.ndarray
    ruled_foreground: np.ndarray
    mask: np.ndarray
    text_height: float
    left: int
    column_tops: np.ndarray

    def slice_images(self, rows: slice, columns: slice) -> "LineCrop":
        """Return a cropped or flipped view, on which `to_page_box` is no longer valid."""
        return replace(
            self,
            foreground=self.foreground[rows, columns],
            ruled_foreground=self.ruled_foreground[rows, columns],
            mask=self.mask[rows, columns],
        )

    def to_page_box(self, box: Box) -> Box:
        """Convert a box from the crop's coordinates to those of the deskewed page."""
        top = int(self.column_tops[(box.left + box.right - 1) // 2])
        return Box(self.left + box.left, top + box.top, self.left + box.right, top + box.bottom)


class Recognizer(Protocol):
    """Turns line crops into text."""

    orientation_sample_size: ClassVar[int]  # characters worth reading to find a page's orientation

    def recognize(
        self, crops: Sequence[LineCrop], pattern: str | None = None
    ) -> list[LineRecognition]:
        """Return each crop's most probable text, among those that match `pattern` if given."""

    def recognize_fast(self, crops: Sequence[LineCrop]) -> list[LineRecognition]:
        """Like `recognize`, but only accurate enough to compare orientations."""


def has_text(recognition: LineRecognition) -> bool:
    """Return whether there is more than unknown glyphs and punctuation, which noise resembles."""
    return any(
        character.label != UNKNOWN_LABEL and character.label not in PUNCTUATION_LABELS
        for character in recognition.characters
    )


def compute_character_nlls(recognition: LineRecognition) -> list[float]:
    """Return the capped negative log-likelihood of each character that is not punctuation."""
    if not has_text(recognition):
        return [MAX_CHARACTER_NLL]
    scores = [
        0.0 if character.label == UNKNOWN_LABEL else character.score
        for character in recognition.characters
        if character.label not in PUNCTUATION_LABELS
    ]
    return [-math.log(max(score, math.exp(-MAX_CHARACTER_NLL))) for score in scores]


def compute_mean_nll(recognition: LineRecognition) -> float:
    """Return the mean of `compute_character_nlls`, in nats."""
    nlls = compute_character_nlls(recognition)
    return sum(nlls) / len(nlls)


def insert_unknowns(characters: Iterable[Character], boxes: Iterable[Box]) -> list[Character]:
    """Return `characters` and an unknown character for each of `boxes`, from left to right."""
    unknowns = [Character(UNKNOWN_LABEL, 0.0, box) for box in boxes]
    return sorted([*characters, *unknowns], key=lambda character: character.box.center_x)


def build_line(
    recognitions: Sequence[LineRecognition], to_image_boxes: BoxTransform, with_spaces: bool
) -> Line:
    """Join the recognitions of one line's segments, given from left to right."""
    characters = [character for segment in recognitions for character in segment.characters]
    boxes = to_image_boxes([character.box for character in characters])
    if with_spaces:
        text = " ".join(_format_with_spaces(segment.characters) for segment in recognitions)
    else:
        text = "".join(segment.text for segment in recognitions)
    return Line(
        text,
        math.prod(segment.confidence for segment in recognitions),
        tuple(
            Character(character.label, character.score, box)
            for character, box in zip(characters, boxes, strict=True)
        ),
    )


def _format_with_spaces(characters: Sequence[Character]) -> str:
    """Return the labels, with a space at each wide gap."""
    if len(characters) < 2:
        return "".join(character.label for character in characters)
    heights = sorted(character.box.height for character in characters)
    heights = [height for height in heights if height >= MIN_FULL_SIZE_HEIGHT * heights[-1]]
    text_height = heights[len(heights) // 2]
    is_printed = (
        len(heights) >= MIN_PRINTED_CHARACTER_COUNT
        and heights[-1] - heights[0] <= MAX_PRINTED_HEIGHT_RANGE * text_height
    )
    gaps = _measure_gaps([character.box for character in characters], text_height)
    typical_gap = min(sorted(gaps)[int(TYPICAL_GAP_QUANTILE * len(gaps))], MAX_TYPICAL_GAP)
    space_width = max(MIN_SPACE_WIDTH, SPACE_MARGIN + TYPICAL_GAP_FACTOR * typical_gap)
    printed_space_width = PRINTED_SPACE_MARGIN + TYPICAL_GAP_FACTOR * max(typical_gap, 0)
    text = characters[0].label
    for (previous, character), gap in zip(pairwise(characters), gaps, strict=True):
        is_printed_pair = is_printed and (previous.label + character.label).isalnum()
        if gap > (printed_space_width if is_printed_pair else space_width):
            text += " "
        text += character.label
    return text


def _measure_gaps(boxes: Sequence[Box], text_height: int) -> list[float]:
    """Return the horizontal gap between each box and the next, in text heights."""
    min_width = MIN_ADVANCE_WIDTH * text_height
    spans = [(box.center_x, max(box.width, min_width) / 2) for box in boxes]
    return [
        (next_center - next_half_width - center - half_width) / text_height
        for (center, half_width), (next_center, next_half_width) in pairwise(spans)
    ]
