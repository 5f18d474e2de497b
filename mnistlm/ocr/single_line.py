"""A test, in a fraction of a millisecond, of whether an image is itself one line of text.

It is if its foreground lies in one horizontal band that fills much of its height, with a stroke
that runs down much of that band.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from mnistlm.imaging.config import Size
from mnistlm.imaging.morphology import BLUR_GAIN, apply_closing, blur_binomial
from mnistlm.imaging.polarity import has_light_foreground
from mnistlm.imaging.resize import downsample_by_factor
from mnistlm.imaging.ruling import find_ruled_rows
from mnistlm.ocr.results import Box, normalize_angle

# The image's shape. An aspect ratio is width over height.
MIN_IMAGE_HEIGHT = 8  # pixels
MAX_SMALL_IMAGE_HEIGHT = 128  # pixels
MIN_SMALL_IMAGE_ASPECT_RATIO = 0.6
MIN_LINE_ASPECT_RATIO = 1.5  # of any taller image

# A uniform border, in levels of 255.
MAX_BORDER_RANGE = 40  # within one of its rows
MIN_BORDER_CONTRAST = 25  # against the background

# The foreground mask.
MASK_HEIGHT = 64  # pixels: a taller image is reduced to about this
MIN_STROKE_CONTRAST = 8  # levels of 255
FULL_CONTRAST_QUANTILE = 0.99
STROKE_THRESHOLD = 0.5  # of the full contrast
MAX_STROKE_WIDTH = 0.25  # of the image's height
MIN_RULE_COVERAGE = 0.75  # of a row

# The band of text.
MAX_FOREGROUND_FRACTION = 0.4  # of the image
OUTLIER_FRACTION = 0.06  # of the strokes, which may lie above the band, and as many below
MIN_BAND_HEIGHT = 0.3  # of the image's height
BAND_MARGIN = 0.25  # band heights at the top and bottom, in which a sparse row is normal
MIN_ROW_DENSITY = 0.15  # of the band's mean stroke count: a sparser row separates two lines
MIN_TALL_STROKE_LENGTH = 0.5  # band heights
OTHER_LINE_DISTANCE = 0.15  # band heights from the band, beyond which strokes are another line's
OTHER_LINE_STROKE_LENGTH = 0.45  # band heights
MIN_SKEW_RISE = 0.4  # band heights by which a line must rise or fall to be deskewed


@dataclass(frozen=True)
class SingleLineImage:
    """An image of one line, without its border, horizontal and dark on light.

    Attributes:
        gray: uint8 [H, W].
        mask: bool, the foreground at a reduced resolution and without rules.
        text_height: In pixels of `mask`.
        light_ink: Whether the text of the original image is lighter than its background.
        relative_box: Where `gray` lies in the original: (left, top, right, bottom) from 0 to 1.
        turn: Degrees clockwise by which the original was rotated, a multiple of 90.
    """

    gray: np.ndarray
    mask: np.ndarray
    text_height: int
    light_ink: bool
    relative_box: tuple[float, float, float, float]
    turn: float

    def deskew(self) -> np.ndarray | None:
        """Return `gray`, sheared vertically to make the line horizontal; None if it already is."""
        rows, columns = np.divmod(np.flatnonzero(self.mask), self.mask.shape[1])
        offsets = columns - columns.mean()
        slope = float(rows @ offsets / (offsets @ offsets + 1))
        if abs(slope) * np.ptp(columns) < MIN_SKEW_RISE * self.text_height:
            return None
        height, width = self.gray.shape
        sheared = Image.fromarray(self.gray).transform(
            (width, height),
            Image.Transform.AFFINE,
            (1, 0, 0, slope, 1, -slope * width / 2),
            Image.Resampling.BICUBIC,
            fillcolor=_estimate_quantile(self.gray, 0.5),
        )
        return np.asarray(sheared)

    def rotate_180(self) -> "SingleLineImage":
        turn = normalize_angle(self.turn + 180)
        return replace(self, gray=self.gray[::-1, ::-1], mask=self.mask[::-1, ::-1], turn=turn)

    def to_image_boxes(self, boxes: Sequence[Box], full_size: Size) -> list[Box]:
        """Convert boxes from `mask` to the original image, of (height, width) `full_size`."""
        mask_height, mask_width = self.mask.shape
        left, right = (x * full_size[1] for x in self.relative_box[::2])
        top, bottom = (y * full_size[0] for y in self.relative_box[1::2])
        image_boxes = []
        for box in boxes:
            x0, x1 = box.left / mask_width, box.right / mask_width
            y0, y1 = box.top / mask_height, box.bottom / mask_height
            for _ in range(round(self.turn % 360 / 90)):
                x0, y0, x1, y1 = y0, 1 - x1, y1, 1 - x0  # 90° anticlockwise
            image_boxes.append(
                Box(
                    round(left + x0 * (right - left)),
                    round(top + y0 * (bottom - top)),
                    round(left + x1 * (right - left)),
                    round(top + y1 * (bottom - top)),
                )
            )
        return image_boxes


def detect_single_line(image: np.ndarray, turn: float | None) -> SingleLineImage | None:
    """Return uint8 [H, W] as a line after rotating it `turn` degrees clockwise, or else None.

    If `turn` is None, a tall image is rotated by 90°.
    """
    left, top, right, bottom = _find_box_inside_border(image)
    gray = image[top:bottom, left:right]
    if turn is None:
        turn = 90.0 if len(gray) >= MIN_LINE_ASPECT_RATIO * gray.shape[1] else 0.0
    if turn % 90:
        return None
    if turn:
        gray = np.rot90(gray, -int(turn // 90))
    height, width = gray.shape
    is_small = height <= MAX_SMALL_IMAGE_HEIGHT
    min_aspect_ratio = MIN_SMALL_IMAGE_ASPECT_RATIO if is_small else MIN_LINE_ASPECT_RATIO
    if height < MIN_IMAGE_HEIGHT or width < min_aspect_ratio * height:
        return None
    reduced = downsample_by_factor(gray, round(height / MASK_HEIGHT))
    light_ink = has_light_foreground(reduced)
    mask = _compute_stroke_mask(reduced, light_ink)
    text_height = _measure_band_height(mask)
    if text_height is None:
        return None
    row_count, column_count = image.shape
    return SingleLineImage(
        ~gray if light_ink else gray,
        mask,
        text_height,
        light_ink,
        (left / column_count, top / row_count, right / column_count, bottom / row_count),
        normalize_angle(turn),
    )


def _find_box_inside_border(gray: np.ndarray) -> Box:
    """Exclude the uniform rows and columns at the edges that differ from the background."""
    height, width = gray.shape
    center = gray[height // 4 : height - height // 4, width // 4 : width - width // 4]
    background = _estimate_quantile(center, 0.5)

    def count_border_rows(rows: np.ndarray) -> int:
        max_count = len(rows) // 3
        for count, row in enumerate(rows[:max_count]):
            contrast = abs(int(row[len(row) // 2]) - background)
            if contrast < MIN_BORDER_CONTRAST or np.ptp(row) > MAX_BORDER_RANGE:
                return (
                    count if count > 1 else 0
                )  # one row is a rule, which the model was trained on
        return max_count

    top = count_border_rows(gray)
    bottom = height - count_border_rows(gray[::-1])
    columns = gray[top:bottom].T
    return Box(count_border_rows(columns), top, width - count_border_rows(columns[::-1]), bottom)


def _compute_stroke_mask(gray: np.ndarray, light_ink: bool) -> np.ndarray:
    """Return bool [H, W], by a black top-hat filter, which ignores shadows and a desk."""
    blurred = blur_binomial(gray).view(np.int16)
    if light_ink:
        blurred = -blurred
    radius = max(2, int(MAX_STROKE_WIDTH * len(blurred) / 2))
    contrast = apply_closing(blurred, radius) - blurred
    full_contrast = _estimate_quantile(contrast, FULL_CONTRAST_QUANTILE)
    mask = contrast > int(max(STROKE_THRESHOLD * full_contrast, BLUR_GAIN * MIN_STROKE_CONTRAST))
    mask[find_ruled_rows(mask, MIN_RULE_COVERAGE)] = False
    mask[:, mask[1:-1].all(axis=0)] = False  # the sides of a box
    return mask


def _measure_band_height(mask: np.ndarray) -> int | None:
    """Return the height in pixels of the band of text, or None if the mask is not one line."""
    # Only strokes that span three rows are counted, which excludes the remains of rules.
    strokes = mask[:-2] & mask[1:-1] & mask[2:]
    is_stroke_start = strokes[:, 1:] > strokes[:, :-1]
    stroke_rows = np.flatnonzero(is_stroke_start) // is_stroke_start.shape[1]  # ascending
    if not len(stroke_rows) or np.count_nonzero(mask) > MAX_FOREGROUND_FRACTION * mask.size:
        return None
    outlier_count = int(OUTLIER_FRACTION * len(stroke_rows))
    top = int(stroke_rows[outlier_count])
    bottom = int(stroke_rows[-1 - outlier_count]) + 1
    height = bottom - top
    if height < MIN_BAND_HEIGHT * len(mask):
        return None
    stroke_counts = np.bincount(stroke_rows)[top:bottom]
    margin = int(BAND_MARGIN * height)
    if (
        stroke_counts[margin : height - margin].min()
        < MIN_ROW_DENSITY * stroke_counts.sum() / height
    ):
        return None
    if not _has_vertical_stroke(mask, int(MIN_TALL_STROKE_LENGTH * height)):
        return None
    distance = int(OTHER_LINE_DISTANCE * height) + 1
    stroke_length = int(OTHER_LINE_STROKE_LENGTH * height)
    for outside in (mask[: max(top - distance, 0)], mask[bottom + distance + 1 :]):
        if len(outside) > stroke_length and _has_vertical_stroke(outside, stroke_length):
            return None
    return height


def _estimate_quantile(image: np.ndarray, quantile: float) -> int:
    """Estimate from every third pixel, ten times faster than `np.quantile`."""
    sample = np.sort(image.ravel()[::3])
    return int(sample[int(quantile * (len(sample) - 1))])


def _has_vertical_stroke(mask: np.ndarray, length: int) -> bool:
    """Return whether a path in `mask` descends `length` rows, moving up to two columns in each.

    The mask is held as the bits of one integer, so that a step of all paths is a few shifts.
    """
    mask_bits = int.from_bytes(np.packbits(mask).tobytes())
    path_ends = mask_bits
    for _ in range(length):
        path_ends |= path_ends << 1 | path_ends >> 1
        path_ends |= path_ends << 1 | path_ends >> 1
        path_ends = (path_ends >> mask.shape[1]) & mask_bits
    return bool(path_ends)
