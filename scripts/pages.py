"""Generates photos and scans of pages of numbers, and evaluates `read` on them.

python scripts/pages.py make DIRECTORY
python scripts/pages.py score DIRECTORY MODEL
"""

import io
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pictures
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import mnistlm
from mnistlm.evaluation.metrics import compute_edit_distance

DigitRenderer = Callable[[str, int], np.ndarray]  # (digit, height in pixels) -> ink from 0 to 1

# Redrawing is slow, so a few digits are redrawn at one size and then resized.
PEN_DIGIT_COUNT = 150
PEN_DIGIT_HEIGHT = 64  # pixels
PEN_WIDTH = 3.5  # pixels
MIXED_HEIGHT_FACTORS = (0.45, 0.7, 1, 1.6)
CELL_BORDER_WIDTH = 2  # pixels
CELL_BORDER_INK = 0.9
DESK_GRAIN_SIGMAS = ((0.8, 14), (1.2, 1.2), (0.6, 0.6))  # pixels: wood, leather and cloth


@dataclass(frozen=True)
class PageStyle:
    """The distribution of one kind of page. Lengths without a unit are in text heights."""

    paper: str = "plain"  # one of pictures.PHOTO_KINDS, or "scan" for pure white
    size: tuple[int, int] = (750, 1000)  # height and width in pixels
    text_height_range: tuple[int, int] = (28, 56)  # pixels
    line_pitch_range: tuple[float, float] = (1.7, 2.5)
    digit_gap_range: tuple[float, float] = (0.08, 0.35)
    digit_count_range: tuple[int, int] = (3, 8)  # per number, inclusive
    max_numbers_per_line: int = 9
    max_line_count: int = 100
    is_printed: bool = False
    has_table: bool = False  # a dark border around each number
    has_mixed_heights: bool = False  # each line has its own text height
    is_on_desk: bool = False
    max_skew: float = 4  # degrees
    is_rotated: bool = False  # by 90, 180 or 270 degrees


STYLES = {
    **{paper: PageStyle(paper) for paper in pictures.PHOTO_KINDS if paper != "table"},
    "desk": PageStyle(is_on_desk=True, max_skew=20),
    "squared-desk": PageStyle("squared", is_on_desk=True, max_skew=40),
    "sideways": PageStyle(is_rotated=True, max_line_count=3),
    "turned-desk": PageStyle("ruled", is_on_desk=True, is_rotated=True, max_skew=30),
    "tilted": PageStyle(max_skew=44, max_line_count=4),
    "spaced": PageStyle(digit_gap_range=(0.5, 1.2), max_numbers_per_line=1, max_line_count=4),
    "touching": PageStyle(digit_gap_range=(-0.06, 0.15)),
    "tight": PageStyle(line_pitch_range=(1.1, 1.3)),
    "mixed": PageStyle(has_mixed_heights=True),
    "list": PageStyle(
        digit_count_range=(1, 1), max_numbers_per_line=1, line_pitch_range=(1.3, 1.8)
    ),
    "lone": PageStyle(
        size=(400, 600),
        text_height_range=(20, 110),
        digit_count_range=(1, 4),
        max_numbers_per_line=1,
        max_line_count=1,
    ),
    "table": PageStyle(
        has_table=True, line_pitch_range=(1.4, 1.9), text_height_range=(26, 40), max_skew=2
    ),
    "print": PageStyle(
        is_printed=True, text_height_range=(14, 30), line_pitch_range=(1.5, 2), is_rotated=True
    ),
    "screen": PageStyle(
        "scan",
        size=(160, 400),
        text_height_range=(8, 12),
        line_pitch_range=(1.5, 2),
        is_printed=True,
        max_skew=0,
    ),
    "long": PageStyle(
        "scan",
        size=(5000, 600),
        text_height_range=(22, 26),
        line_pitch_range=(1.7, 1.8),
        max_numbers_per_line=1,
        digit_count_range=(8, 8),
        max_skew=0,
    ),
    "small": PageStyle(
        size=(3000, 2200),
        text_height_range=(16, 20),
        line_pitch_range=(3, 6),
        max_numbers_per_line=3,
        max_skew=2,
    ),
}


def create_handwriting_renderers(rng: Generator) -> list[DigitRenderer]:
    """Return two renderers of random MNIST digits: with their own strokes, and with a fine pen."""
    digits = pictures.load_holdout_digits()
    labels = digits.labels.astype(str)
    redrawn_digits = [
        pictures.redraw_digit(image, PEN_DIGIT_HEIGHT, PEN_WIDTH)
        for image in digits.images[:PEN_DIGIT_COUNT]
    ]

    def render_with_marker(digit: str, height: int) -> np.ndarray:
        index = rng.choice(np.flatnonzero(labels == digit))
        return pictures.enlarge_digit(digits.images[index], height)

    def render_with_pen(digit: str, height: int) -> np.ndarray:
        ink = redrawn_digits[rng.choice(np.flatnonzero(labels[:PEN_DIGIT_COUNT] == digit))]
        row_count, column_count = (side * height // PEN_DIGIT_HEIGHT for side in ink.shape)
        size = (max(1, column_count), row_count)
        return np.asarray(Image.fromarray(ink).resize(size, Image.Resampling.BILINEAR))

    return [render_with_marker, render_with_pen]


def render_printed_digit(digit: str, height: int) -> np.ndarray:
    font = ImageFont.load_default(1.4 * height)
    canvas = Image.new("L", (round(font.getlength(digit)), 2 * height))
    ImageDraw.Draw(canvas).text((0, height), digit, 255, font, anchor="lm")
    return np.asarray(canvas) / np.float32(255)


def render_number(
    text: str, style: PageStyle, render_digit: DigitRenderer, height: int, rng: Generator
) -> np.ndarray:
    """Return the ink of `text`, with digits about `height` pixels tall along its middle row."""
    if style.is_printed:
        return np.hstack([render_printed_digit(digit, height) for digit in text])
    ink = np.zeros((3 * height, 3 * height * len(text)), np.float32)
    left = 0
    for digit in text:
        glyph = render_digit(digit, int(height * rng.uniform(0.88, 1.12)))
        top = int((len(ink) - len(glyph)) / 2 + rng.normal(0, height / 20))
        paste_ink(ink, glyph, top, left)
        right = left + glyph.shape[1]
        left = right + int(height * rng.uniform(*style.digit_gap_range))
    return ink[:, :right]


def paste_ink(canvas: np.ndarray, ink: np.ndarray, top: int, left: int) -> None:
    """Combine `ink` into `canvas` by the maximum. Rows outside the canvas are dropped."""
    region = canvas[max(top, 0) : top + len(ink), left : left + ink.shape[1]]
    np.maximum(region, ink[max(-top, 0) :][: len(region)], out=region)


def _render_cell_border(height: int, width: int) -> np.ndarray:
    """Return the ink of a table cell's border, which overlaps that of the next cell."""
    interior = np.zeros((height - CELL_BORDER_WIDTH, width - CELL_BORDER_WIDTH), np.float32)
    return np.pad(interior, CELL_BORDER_WIDTH, constant_values=CELL_BORDER_INK)


def render_page_ink(
    style: PageStyle, render_digit: DigitRenderer, text_height: int, rng: Generator
) -> tuple[np.ndarray, list[str]]:
    """Return the ink of a page of random numbers, and the text of each line."""
    ink = np.zeros(style.size, np.float32)
    margin = min(style.size) // 8
    max_right = ink.shape[1] - margin // 2
    pitch = rng.uniform(*style.line_pitch_range)
    cell_width = int((1.05 * style.digit_count_range[1] + 1) * text_height)
    lines: list[str] = []
    top = float(margin)
    while len(lines) < style.max_line_count and top + text_height < len(ink) - margin:
        height_factor = rng.choice(MIXED_HEIGHT_FACTORS) if style.has_mixed_heights else 1
        height = int(text_height * height_factor)
        bottom = top + pitch * height
        left = margin
        numbers: list[str] = []
        while len(numbers) < style.max_numbers_per_line:
            digit_count = rng.integers(*style.digit_count_range, endpoint=True)
            text = "".join(map(str, rng.integers(10, size=digit_count)))
            number_ink = render_number(text, style, render_digit, height, rng)
            width = cell_width if style.has_table else number_ink.shape[1]
            if left + width > max_right:
                break
            paste_ink(ink, number_ink, int(top + (pitch * height - len(number_ink)) / 2), left)
            numbers.append(text)
            if style.has_table:
                border = _render_cell_border(int(bottom) - int(top), cell_width)
                paste_ink(ink, border, int(top), left - height // 4)
                left += width
            else:
                left += width + int(height * rng.uniform(1.1, 4))
        if numbers:
            lines.append(" ".join(numbers))
        top = bottom
    return ink, lines


def render_desk(size: tuple[int, int], rng: Generator) -> Image.Image:
    """Return a texture of wood, leather or cloth, from dark to nearly as light as paper."""
    sigmas = DESK_GRAIN_SIGMAS[rng.integers(len(DESK_GRAIN_SIGMAS))]
    grain = ndimage.gaussian_filter(rng.standard_normal(size, np.float32), sigmas)
    brightness = np.exp(rng.uniform(0.03, 0.35) * grain / grain.std())
    brightness *= rng.uniform(0.15, 1) * (0.5 + 0.7 * pictures.sample_smooth_noise(size, 3, rng))
    pixels = brightness[..., None] * rng.uniform((140, 110, 70), (190, 160, 150))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def composite_on_desk(sheet: Image.Image, skew: float, rng: Generator) -> Image.Image:
    """Return the sheet on a desk, rotated by `skew` degrees and in random perspective."""
    side = int(1.25 * max(sheet.size))
    sheet_corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * sheet.size
    cos = np.cos(np.radians(skew))
    sin = np.sin(np.radians(skew))
    offsets = (sheet_corners - sheet_corners.mean(axis=0)) * rng.uniform(0.74, 0.94, (4, 1))
    scene_corners = offsets @ [(cos, -sin), (sin, cos)] + side / 2
    equations = []
    for (x, y), (u, v) in zip(scene_corners, sheet_corners, strict=True):
        equations += [(x, y, 1, 0, 0, 0, -u * x, -u * y), (0, 0, 0, x, y, 1, -v * x, -v * y)]
    homography = np.linalg.solve(equations, sheet_corners.ravel()).tolist()
    warped = sheet.convert("RGBA").transform(
        (side, side), Image.Transform.PERSPECTIVE, homography, Image.Resampling.BILINEAR
    )
    scene = render_desk((side, side), rng)
    scene.paste(warped, mask=warped)
    return scene


def generate_page(
    style: PageStyle, renderers: list[DigitRenderer], rng: Generator
) -> tuple[Image.Image, list[str]]:
    """Return a random page in this style, and the text of each line."""
    text_height = int(rng.integers(*style.text_height_range))
    skew = rng.uniform(-style.max_skew, style.max_skew)
    render_digit = renderers[rng.integers(len(renderers))]
    ink, lines = render_page_ink(style, render_digit, text_height, rng)
    if not style.is_on_desk:
        ink = np.array(Image.fromarray(ink).rotate(skew, Image.Resampling.BILINEAR, expand=True))
    if style.paper == "scan":
        image = Image.fromarray((255 - 255 * ink).astype(np.uint8))
    else:
        image = Image.open(io.BytesIO(pictures.simulate_photo(ink, style.paper, text_height, rng)))
    if style.is_on_desk:
        image = composite_on_desk(image, skew, rng)
    rotation = 90 * rng.integers(1, 4)  # drawn for every style, as part of the seed's stream
    return image.rotate(rotation if style.is_rotated else 0, expand=True), lines


def generate_dataset(directory: Path, count: int, seed: int) -> None:
    """Write `count` pages of each style as STYLE.INDEX.jpg, with their lines in a .json file."""
    rng = np.random.default_rng(seed)
    renderers = create_handwriting_renderers(rng)
    directory.mkdir(parents=True, exist_ok=True)
    for name, style in STYLES.items():
        for index in range(count):
            image, lines = generate_page(style, renderers, rng)
            image.save(directory / f"{name}.{index}.jpg", quality=92)
            (directory / f"{name}.{index}.json").write_text(json.dumps(lines))


def evaluate_model(directory: Path, model_name: str) -> None:
    """Print each style's character error rate. A line break is a character; a space is not."""
    logging.disable(logging.WARNING)
    recogniser = mnistlm.load(model_name)
    for name in STYLES:
        error_count = 0
        character_count = 0
        for path in directory.glob(f"{name}.*.jpg"):
            lines = json.loads(path.with_suffix(".json").read_text())
            expected = "\n".join(lines).replace(" ", "")
            predicted = recogniser.read(path)[0].text.replace(" ", "")
            error_count += compute_edit_distance(expected, predicted)
            character_count += len(expected)
        error_rate = error_count / character_count
        print(
            f"{name:15} {error_count:5} errors in {character_count:5} characters ({error_rate:.1%})"
        )


if __name__ == "__main__":
    pictures.run_command_line(__doc__, generate_dataset, evaluate_model, default_count=4)
