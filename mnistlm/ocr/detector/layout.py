"""From an image to its text segments: horizontal, upright and at a resolution that suits them."""

import math
from dataclasses import dataclass

import numpy as np

from mnistlm.imaging.morphology import dilate
from mnistlm.imaging.resize import resize_image
from mnistlm.ocr.detector.page_components import (
    SOFT_EDGE_RADIUS,
    PageComponents,
    find_page_components,
    get_heights,
    get_widths,
)
from mnistlm.ocr.detector.page_view import PageView, estimate_skew
from mnistlm.ocr.detector.paper import extract_page_foreground
from mnistlm.ocr.detector.table import remove_paper_ruling, remove_table_lines
from mnistlm.ocr.detector.text_segments import (
    MIN_CHARACTER_HEIGHT,
    TextSegment,
    find_segments,
    split_touching_lines,
)
from mnistlm.ocr.recognizer import LineCrop, Recognizer, compute_character_nlls
from mnistlm.ocr.results import LineRecognition
from mnistlm.ocr.sources import GrayscaleImage

# Resolution, in pixels.
MIN_TEXT_HEIGHT = 14  # a page with smaller text is decoded again at a higher resolution
TARGET_TEXT_HEIGHT = 22
UPSAMPLING_TEXT_HEIGHT = 11  # if the text is still smaller, the image is doubled in size
BLANK_PAGE_ZOOM = 2  # a page that seems blank is examined once more, enlarged by this factor
MAX_PAGE_AREA = 24e6
MIN_CORRECTED_SKEW = 1.5  # degrees: crops follow each line anyway, so a smaller skew is left

# Crops.
VERTICAL_MARGIN = 0.15  # text heights
HORIZONTAL_MARGIN = 0.3  # text heights
RESTORED_RULING_FRACTION = 0.5

# Orientation. Its score is an estimate of how many characters are legible.
MAX_SAMPLED_LENGTH = 12  # text heights of a segment that are read
LEGIBILITY_RADIUS = 3  # characters: one counts as the geometric mean of the scores this near it,
LEGIBILITY_EXPONENT = 10  # to this power
MIN_ROTATION_GAIN = 1.2  # a rotation must multiply the score by this,
MIN_ROTATION_MARGIN = 1.0  # and add this many characters,
FALSE_POSITIVE_RATE = 0.12  # and this fraction of all, since rotated letters may look like digits
# Digits are taller than wide. A character's elongation is log(height / width).
MAX_INFORMATIVE_ELONGATION = 0.75  # beyond this, it may be a 1 or a whole number on its side
MAX_PAGE_ELONGATION = 0.2  # the limit on the magnitude of the page's median
ELONGATION_WEIGHT = 2  # of that median, in the log odds against a rotation by 90°
UPRIGHT_ELONGATION = 0.1  # with this median, 90° is not tried
UPRIGHT_LEGIBLE_FRACTION = 0.5  # if this fraction of the characters is legible


@dataclass(frozen=True)
class PageLayout:
    """The text segments of a view."""

    view: PageView
    page_components: PageComponents | None  # None if the page is blank
    segments: list[TextSegment]
    unassigned_boxes: np.ndarray  # [N, 4], of the components that are in no segment

    def get_box(self, segment: TextSegment) -> np.ndarray:
        """Return int [4]: the box around all the segment's components."""
        assert self.page_components
        return self.page_components.components.get_union_box(segment.component_indices)

    def crop(self, segment: TextSegment) -> LineCrop:
        """Crop a segment, and shift each column vertically so that its center line is straight."""
        assert self.page_components
        components = self.page_components.components
        indices = segment.component_indices
        rows, columns = _compute_sampling_grid(segment, components.boxes[indices])
        page_height, page_width = components.foreground.shape
        pixels = rows.clip(0, page_height - 1), columns.clip(0, page_width - 1)
        is_on_page = (rows == pixels[0]) & (columns == pixels[1])
        labels = components.label_image[pixels] * is_on_page
        mask = np.isin(labels, components.ids[indices])
        is_other = dilate(np.isin(labels, components.ids) & ~mask, SOFT_EDGE_RADIUS) & ~mask
        foreground = components.foreground[pixels] * (is_on_page & ~is_other)
        ruled_foreground = foreground
        ruling = self.view.foreground.ruling
        if ruling is not None:
            capped_ruling = np.minimum(ruling[pixels], components.intensity[indices].max())
            ruled_foreground = foreground + RESTORED_RULING_FRACTION * capped_ruling * is_on_page
        left = int(columns[0])
        return LineCrop(foreground, ruled_foreground, mask, segment.text_height, left, rows[0])


def _compute_sampling_grid(
    segment: TextSegment, boxes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the view's rows [H, W] and columns [W] for a crop around the components' `boxes`."""
    tops, lefts, bottoms, rights = boxes.T
    left = int(lefts.min() - HORIZONTAL_MARGIN * segment.text_height)
    right = int(rights.max() + HORIZONTAL_MARGIN * segment.text_height)
    columns = np.arange(left, right + 1)
    center_rows = segment.compute_center_curve(columns).round().astype(int)
    rows_at_boxes = center_rows[(lefts + rights) // 2 - left]
    margin = int(VERTICAL_MARGIN * segment.text_height) + 1
    first_offset = (tops - rows_at_boxes).min() - margin
    last_offset = (bottoms - rows_at_boxes).max() + margin
    return center_rows + np.arange(first_offset, last_offset)[:, None], columns


def create_view(
    image: GrayscaleImage, paper_mask: np.ndarray | None, light_ink: bool
) -> tuple[PageView, PageComponents | None]:
    """Return the foreground without ruling, at a higher resolution if the text is small."""

    def analyze_pixels(gray: np.ndarray) -> tuple[PageView, PageComponents | None]:
        foreground = extract_page_foreground(~gray if light_ink else gray, paper_mask)
        view = remove_paper_ruling(PageView.from_foreground(foreground, image.full_size))
        return view, find_page_components(view)

    gray = image.pixels
    view, components = analyze_pixels(gray)
    zoom: float = BLANK_PAGE_ZOOM
    if components:
        small_text_height = components.estimate_small_text_height()
        if small_text_height >= MIN_TEXT_HEIGHT:
            return view, components
        zoom = TARGET_TEXT_HEIGHT / small_text_height
    finer = gray
    if gray.shape != image.full_size:
        finer = image.source.load_grayscale(min(zoom**2 * gray.size, MAX_PAGE_AREA)).pixels
    if components and 4 * finer.size <= MAX_PAGE_AREA:
        text_height = components.text_height * len(finer) / len(gray)
        if text_height < UPSAMPLING_TEXT_HEIGHT:
            finer = resize_image(finer, (2 * len(finer), 2 * finer.shape[1]))
    return analyze_pixels(finer) if finer.size > gray.size else (view, components)


def deskew_view(view: PageView, page: PageComponents) -> tuple[PageView, PageComponents | None]:
    """Rotate the view so that its lines of text are horizontal or vertical."""
    is_text = ~page.is_at_edge & (page.components.extent > MIN_CHARACTER_HEIGHT * page.text_height)
    skew = estimate_skew(page.components.select(is_text).to_mask(), page.text_height)
    if abs(skew) <= MIN_CORRECTED_SKEW:
        return view, page
    view = view.rotate(skew)
    return view, find_page_components(view)


def analyze_layout(view: PageView, components: PageComponents | None = None) -> PageLayout:
    """Segment a view with horizontal lines. Pass its `components` if they are already known."""
    components = components or find_page_components(view)
    if components:
        view, components = remove_table_lines(view, components)
    split_values = split_touching_lines(components) if components else None
    if split_values is not None:
        view = view.with_values(split_values)
        components = find_page_components(view)
    if not components:
        return PageLayout(view, None, [], np.empty((0, 4), int))
    return PageLayout(view, components, *find_segments(components))


def correct_orientation(
    view: PageView, components: PageComponents | None, recognizer: Recognizer
) -> PageLayout:
    """Return the layout of a deskewed view at the multiple of 90° at which it is most legible.

    Only runs of confident characters count. Text that the model cannot read, such as words, is
    illegible in every orientation, and so does not affect the choice.
    """
    layout = analyze_layout(view, components)
    if not layout.segments:
        return layout
    boxes = np.vstack([segment.character_boxes for segment in layout.segments])
    elongation = _compute_median_elongation(boxes)
    layouts = {0: layout}
    scores = {}
    scores[0], scores[180] = _score_both_directions(layout, recognizer)
    is_legible = max(scores.values()) >= UPRIGHT_LEGIBLE_FRACTION * len(boxes)
    if elongation < UPRIGHT_ELONGATION or not is_legible:
        layouts[90] = analyze_layout(view.rotate(90))
        prior_odds = math.exp(-ELONGATION_WEIGHT * elongation)
        sideways_scores = _score_both_directions(layouts[90], recognizer)
        scores[90], scores[270] = (prior_odds * score for score in sideways_scores)
    scores[0] = MIN_ROTATION_GAIN * scores[0] + MIN_ROTATION_MARGIN
    scores[0] += FALSE_POSITIVE_RATE * len(boxes)
    degrees = max(scores, key=scores.__getitem__)
    return layouts.get(degrees) or analyze_layout(view.rotate(degrees))


def _compute_median_elongation(boxes: np.ndarray) -> float:
    elongations = np.log(get_heights(boxes) / get_widths(boxes))
    informative = np.where(abs(elongations) < MAX_INFORMATIVE_ELONGATION, elongations, 0)
    return float(np.median(informative).clip(-MAX_PAGE_ELONGATION, MAX_PAGE_ELONGATION))


def _score_both_directions(layout: PageLayout, recognizer: Recognizer) -> tuple[float, float]:
    """Estimate from a sample how many characters are legible as they are, and upside down."""
    segments = [segment for segment in layout.segments if not segment.is_uncertain]
    if not segments:
        return 0, 0
    counts = [min(len(segment.character_boxes), MAX_SAMPLED_LENGTH) for segment in segments]
    stride = sum(counts) // recognizer.orientation_sample_size + 1
    crops = [_truncate_crop(layout.crop(segment)) for segment in segments[::stride]]
    flipped_crops = [crop.slice_images(np.s_[::-1], np.s_[::-1]) for crop in crops]
    total_width = sum(segment.width for segment in segments)
    extrapolation = max(1, total_width / sum(crop.mask.shape[1] for crop in crops))
    return (
        extrapolation * _count_legible_characters(recognizer.recognize_fast(crops)),
        extrapolation * _count_legible_characters(recognizer.recognize_fast(flipped_crops)),
    )


def _count_legible_characters(recognitions: list[LineRecognition]) -> float:
    count = 0.0
    for nlls in map(compute_character_nlls, recognitions):
        for index in range(len(nlls)):
            window = nlls[max(index - LEGIBILITY_RADIUS, 0) : index + LEGIBILITY_RADIUS + 1]
            count += math.exp(-LEGIBILITY_EXPONENT * sum(window) / len(window))
    return count


def _truncate_crop(crop: LineCrop) -> LineCrop:
    """Cut the crop at its first empty column after `MAX_SAMPLED_LENGTH`, if it has one."""
    start = int(MAX_SAMPLED_LENGTH * crop.text_height)
    empty_columns = np.flatnonzero(~crop.mask[:, start:].any(axis=0))
    if not len(empty_columns) or not crop.mask[:, :start].any():
        return crop
    return crop.slice_images(np.s_[:], np.s_[: start + empty_columns[0] + 1])
