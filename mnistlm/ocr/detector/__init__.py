"""Page segmentation by image processing. Code outside uses only what this module defines.

The steps, by module:

    paper             the sheet within the image, and the foreground on the sheet
    page_view         the skew, and the foreground in rotated coordinates
    page_components   its connected components, and the text height
    table             removal of ruling, underlines, tables and boxes
    text_segments     components into segments, and segments into lines
    layout            those steps in order, and the page's orientation

Arrays of boxes, [N, 4], are those of `imaging.components`: (top, left, bottom, right), as NumPy
indexes. They stay within this package, and what leaves it is a `Box`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mnistlm.imaging.config import Size
from mnistlm.imaging.measurements import find_bounding_box
from mnistlm.imaging.polarity import has_light_foreground
from mnistlm.ocr.detector.layout import (
    PageLayout,
    analyze_layout,
    correct_orientation,
    create_view,
    deskew_view,
)
from mnistlm.ocr.detector.page_components import TooManyComponentsError
from mnistlm.ocr.detector.paper import find_paper
from mnistlm.ocr.detector.text_segments import group_into_lines, merge_segments
from mnistlm.ocr.recognizer import LineCrop, Recognizer
from mnistlm.ocr.results import Box
from mnistlm.ocr.sources import GrayscaleImage

__all__ = ["TextDetection", "TooManyComponentsError", "detect_text"]


@dataclass(frozen=True)
class TextDetection:
    """The segments of text on a page, each a number or a few with small gaps, by index.

    Except for `paper_box`, boxes are in the pixels of the deskewed, upright page.
    """

    _layout: PageLayout
    turn: float  # degrees clockwise from the image to the upright page
    paper_box: Box | None  # in the full-size image; None if the whole image was used
    light_ink: bool

    @property
    def segment_count(self) -> int:
        return len(self._layout.segments)

    @property
    def unassigned_boxes(self) -> list[Box]:
        """The foreground that is in no segment, without noise."""
        return [_to_box(box) for box in self._layout.unassigned_boxes]

    def get_box(self, index: int) -> Box:
        return _to_box(self._layout.get_box(self._layout.segments[index]))

    def is_uncertain(self, index: int) -> bool:
        """Return whether a segment is so small or faint that it may be noise."""
        return self._layout.segments[index].is_uncertain

    def crop(self, indices: Sequence[int]) -> LineCrop:
        """Return one straightened crop of these segments, which must lie on one line."""
        segments = [self._layout.segments[index] for index in indices]
        return self._layout.crop(segments[0] if len(segments) == 1 else merge_segments(segments))

    def group_into_lines(self, indices: Sequence[int]) -> list[list[int]]:
        """Return `indices` by line from the top, and from left to right within each line."""
        lines = group_into_lines([self._layout.segments[index] for index in indices])
        return [[indices[position] for position in line] for line in lines]

    def to_image_boxes(self, boxes: Sequence[Box]) -> list[Box]:
        """Return the boxes in the full-size image that enclose these boxes of the page."""
        return self._layout.view.to_image_boxes(boxes)


def detect_text(
    image: GrayscaleImage, recognizer: Recognizer, turn: float | None
) -> Iterator[TextDetection]:
    """Yield one or more candidate detections, the most likely first, each computed on demand.

    Args:
        image: The page. Its source is decoded again at a higher resolution if the text is small.
        recognizer: Used only to find the orientation.
        turn: Degrees to rotate the page clockwise. None corrects its skew and orientation.

    Raises:
        TooManyComponentsError: If the page has too many connected components.
    """
    for paper_mask, light_ink in _propose_paper_and_polarity(image.pixels):
        view, components = create_view(image, paper_mask, light_ink)
        if turn is not None:
            layout = analyze_layout(view.rotate(turn - view.turn))
        elif components:
            layout = correct_orientation(*deskew_view(view, components), recognizer)
        else:
            layout = analyze_layout(view)
        paper_box = None if paper_mask is None else _find_paper_box(paper_mask, image.full_size)
        yield TextDetection(layout, layout.view.turn if components else 0.0, paper_box, light_ink)


def _propose_paper_and_polarity(gray: np.ndarray) -> Iterator[tuple[np.ndarray | None, bool]]:
    """Yield (paper mask, whether the text is light), the most likely first."""
    bright_paper = find_paper(gray)
    light_ink = has_light_foreground(gray, bright_paper)
    if bright_paper is not None:
        yield find_paper(~gray) if light_ink else bright_paper, light_ink
    yield None, light_ink
    yield bright_paper if light_ink else find_paper(~gray), not light_ink


def _find_paper_box(paper_mask: np.ndarray, full_size: Size) -> Box:
    rows, columns = find_bounding_box(paper_mask)
    scale_y, scale_x = np.divide(full_size, paper_mask.shape)
    return Box(
        round(columns.start * scale_x),
        round(rows.start * scale_y),
        round(columns.stop * scale_x),
        round(rows.stop * scale_y),
    )


def _to_box(component_box: np.ndarray) -> Box:
    top, left, bottom, right = component_box.tolist()
    return Box(left, top, right, bottom)
