"""Built-in glyphs for numbers: other handwriting styles, print, punctuation and non-digits."""

import string
import tomllib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mnistlm.spec.values import NUMBER_CLASSES, UNKNOWN_CHARACTER
from mnistlm.synthesis.glyphs import (
    MAX_BITMAP_SIZE,
    GlyphSet,
    GlyphStyle,
    convert_images_to_glyphs,
    convert_strokes_to_glyphs,
)


class OutlineVariation(NamedTuple):
    """How random variants of an outline are generated."""

    style: GlyphStyle
    variant_count: int
    knot_jitter: float  # standard deviation, in ems
    warp_strength: float  # standard deviation of the warp's coefficients, in ems


OUTLINE_FILE = Path(__file__).with_name("shapes.toml")
OUTLINE_UNITS_PER_EM = 10
OUTLINE_VARIATIONS = {  # by table of OUTLINE_FILE
    "hand": OutlineVariation(GlyphStyle.HANDWRITTEN, 300, 0.036, 0.06),
    "type": OutlineVariation(GlyphStyle.TYPEFACE, 24, 0.006, 0.012),
    "segments": OutlineVariation(GlyphStyle.SEVEN_SEGMENT, 1, 0.0, 0.0),
}
POINT_SPACING = 0.022  # ems between the points of a stroke
STROKE_RADIUS = 0.06  # ems
FONT_SIZE = 30  # pixels
FONT_BASELINE_ROW = 25
FONT_DIGIT_HEIGHT = 21  # pixels
LETTER_REPEAT_COUNT = 16  # so that letters are sampled about as often as rotated digits
# Characters that are labeled '?'. Letters that resemble digits appear only in whole words.
NON_DIGITS_BY_STYLE = {
    GlyphStyle.FONT: "ABCDEFGHJKLMNPRTUVWXYacdefghkmnprtuvwxy#$%&*+=@?()<>",
    GlyphStyle.DATASET: "ACEFHKMNRUVWXYacdekmnrtuvwx#$%&*+@?" * LETTER_REPEAT_COUNT,
    GlyphStyle.WORD: string.ascii_letters + "aeiost",
}
# By number of quarter turns: the digits that resemble no digit after that rotation.
ROTATABLE_DIGITS = {1: "2345679", 2: "347", 3: "2345679"}
IMAGES_PER_ROTATION = 200


def build_number_glyphs(
    classes: Sequence[str], images: np.ndarray, labels: np.ndarray
) -> list[GlyphSet]:
    """Return the built-in glyphs, and rotated digits of the dataset labeled as '?'."""
    glyph_sets = list(_generate_outline_glyphs(classes))
    number_characters = NUMBER_CLASSES.replace(UNKNOWN_CHARACTER, "")
    glyph_sets.append(_render_font_glyphs(number_characters, classes, GlyphStyle.FONT))
    lowercase_classes = {name.lower() for name in classes} - {UNKNOWN_CHARACTER}
    for style, characters in NON_DIGITS_BY_STYLE.items():
        unused = [char for char in characters if char.lower() not in lowercase_classes]
        if unused:
            glyph_sets.append(_render_font_glyphs(unused, classes, style))
    # A dataset's own letters may resemble rotated digits.
    if lowercase_classes.isdisjoint(string.ascii_lowercase):
        glyph_sets += _generate_rotated_digits(classes, images, labels)
    return glyph_sets


def _generate_rotated_digits(
    classes: Sequence[str], images: np.ndarray, labels: np.ndarray
) -> Iterator[GlyphSet]:
    """Yield glyphs of the class '?' for each rotation of ROTATABLE_DIGITS."""
    for quarter_turns, digits in ROTATABLE_DIGITS.items():
        is_rotatable = np.isin(labels, [classes.index(digit) for digit in digits])
        selected = images[is_rotatable][:IMAGES_PER_ROTATION]
        if selected.any():
            rotated = np.rot90(selected, quarter_turns, axes=(1, 2))
            other_labels = np.full(len(rotated), classes.index(UNKNOWN_CHARACTER))
            yield convert_images_to_glyphs(rotated, other_labels, GlyphStyle.DATASET)


def _render_font_glyphs(
    characters: Sequence[str], classes: Sequence[str], style: GlyphStyle
) -> GlyphSet:
    """Render characters in Aileron, the font that Pillow bundles."""
    font = ImageFont.load_default(FONT_SIZE)
    bitmaps = []
    for character in characters:
        bitmap = Image.new("L", (MAX_BITMAP_SIZE, MAX_BITMAP_SIZE))
        origin = bitmap.width / 2, FONT_BASELINE_ROW
        ImageDraw.Draw(bitmap).text(origin, character, 255, font, anchor="ms")
        bitmaps.append(np.asarray(bitmap))
    labels = [
        classes.index(char if char in NUMBER_CLASSES else UNKNOWN_CHARACTER) for char in characters
    ]
    # Measured between the center lines of the top and bottom strokes.
    top_and_height = FONT_BASELINE_ROW + 1.5 - FONT_DIGIT_HEIGHT, FONT_DIGIT_HEIGHT - 2.0
    return convert_images_to_glyphs(np.array(bitmaps), np.array(labels), style, top_and_height)


def _generate_outline_glyphs(classes: Sequence[str]) -> Iterator[GlyphSet]:
    """Yield the random variants of each outline in OUTLINE_FILE, the same on every call."""
    rng = np.random.RandomState(0)  # a stream that NumPy never changes
    for table_name, outlines_by_class in tomllib.loads(OUTLINE_FILE.read_text("utf-8")).items():
        variation = OUTLINE_VARIATIONS[table_name]
        for class_name, outlines in outlines_by_class.items():
            label = classes.index(class_name)
            for outline in outlines:
                knots, spline_matrix = _parse_outline(outline)
                strokes = spline_matrix @ _sample_knot_variants(knots, variation, rng)
                yield convert_strokes_to_glyphs(strokes, label, variation.style, STROKE_RADIUS)


def _sample_knot_variants(
    knots: np.ndarray, variation: OutlineVariation, rng: np.random.RandomState
) -> np.ndarray:
    """Jitter and smoothly warp knots [knot, (x, y)]. Return [variant, knot, (x, y)]."""
    count = variation.variant_count
    extent = float(np.ptp(knots, axis=0).max().clip(0.5, 1))  # small glyphs get less jitter
    sigmas = variation.knot_jitter * extent * rng.uniform(0.4, 1.6, (count, 1, 1))
    jittered = knots + sigmas * rng.randn(count, *knots.shape)
    x, y = np.moveaxis(jittered - (0.3, 0.5), 2, 0)
    warp_basis = np.stack([x, np.cos(np.pi * y), np.sin(2 * np.pi * y) / 2, 5 * x * y], axis=2)
    coefficients = variation.warp_strength * rng.randn(count, warp_basis.shape[2], 2)
    return jittered + warp_basis @ coefficients


def _parse_outline(outline: str) -> tuple[np.ndarray, np.ndarray]:
    """Return knots [knot, (x, y)] in ems, and their Catmull-Rom weights [point, knot]."""
    tokens = outline.replace(";", " ").split()
    is_corner = [token.endswith("!") for token in tokens]
    knots = np.array([token.rstrip("!").split(",") for token in tokens], float)
    knots /= OUTLINE_UNITS_PER_EM
    one_hot = np.eye(len(knots))
    segments = []
    first = 0
    for stroke in outline.split(";"):
        last = first + len(stroke.split()) - 1
        segments.append(one_hot[first : first + 1])
        for start, end in pairwise(range(first, last + 1)):
            previous = start if start == first or is_corner[start] else start - 1
            following = end if end == last or is_corner[end] else end + 1
            start_tangent = (one_hot[end] - one_hot[previous]) / 2
            end_tangent = (one_hot[following] - one_hot[start]) / 2
            point_count = int(np.linalg.norm(knots[end] - knots[start]) / POINT_SPACING) + 2
            t = np.linspace(0, 1, point_count)[1:, None]
            position_terms = one_hot[start] + (one_hot[end] - one_hot[start]) * t * t * (3 - 2 * t)
            tangent_terms = t * (1 - t) * ((1 - t) * start_tangent - t * end_tangent)
            segments.append(position_terms + tangent_terms)
        first = last + 1
    return knots, np.concatenate(segments)
