"""Generates labeled text lines from a dataset of single characters."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from mnistlm.datasets import ClassificationSplit
from mnistlm.datasets.text_lines import END_OF_LABEL
from mnistlm.engine import LineRasterizer
from mnistlm.errors import InputError
from mnistlm.spec import Net
from mnistlm.spec.values import PUNCTUATION, UNKNOWN_CHARACTER
from mnistlm.synthesis.backgrounds import generate_textures, sample_backgrounds
from mnistlm.synthesis.builtin_glyphs import build_number_glyphs
from mnistlm.synthesis.clutter import build_clutter_glyphs, count_clutter_instances, sample_clutter
from mnistlm.synthesis.glyphs import (
    NO_CLASS,
    GlyphStyle,
    concatenate_glyphs,
    convert_images_to_glyphs,
)
from mnistlm.synthesis.line_layout import LineLayout, LineText

SLOTS_PER_LINE_HEIGHT = 3  # characters in a stretch of line that is as wide as it is high
# Relative to 1 for any other class.
CLASS_FREQUENCIES = {
    "0": 1.3,
    "1": 1.2,
    ".": 0.8,
    ",": 0.5,
    "-": 0.45,
    "/": 0.35,
    UNKNOWN_CHARACTER: 0.3,
}
REPEAT_PROBABILITY = 0.07  # that a character equals the one before it
ZERO_REPEAT_PROBABILITY = 0.35
PRINTED_STYLE_PROBABILITIES = {  # per line
    GlyphStyle.FONT: 0.04,
    GlyphStyle.TYPEFACE: 0.1,
    GlyphStyle.SEVEN_SEGMENT: 0.01,
    GlyphStyle.WORD: 0.02,
}
UNMODIFIED_LINE_PROBABILITY = 0.3  # among handwritten lines: glyphs keep their bitmaps and slants
# If a style has no glyph of a class, the first of these styles that has one is used.
FALLBACK_STYLES = {
    GlyphStyle.DATASET: (GlyphStyle.HANDWRITTEN,),
    GlyphStyle.HANDWRITTEN: (GlyphStyle.DATASET,),
    GlyphStyle.FONT: (GlyphStyle.DATASET,),
    GlyphStyle.TYPEFACE: (GlyphStyle.FONT, GlyphStyle.DATASET),
    GlyphStyle.SEVEN_SEGMENT: (GlyphStyle.TYPEFACE, GlyphStyle.FONT, GlyphStyle.DATASET),
    GlyphStyle.WORD: (GlyphStyle.FONT,),
}


class GlyphSampler:
    """Draws a random glyph for a given style and class."""

    def __init__(self, metrics: np.ndarray, class_count: int) -> None:
        character_indices = np.flatnonzero(metrics["label"] != NO_CLASS)
        characters = metrics[character_indices]
        group_keys = characters["style"] * class_count + characters["label"]
        self._sorted_indices = character_indices[np.argsort(group_keys, kind="stable")]
        sizes = np.bincount(group_keys, minlength=len(GlyphStyle) * class_count)
        offsets = (sizes.cumsum() - sizes).reshape(-1, class_count)
        sizes = sizes.reshape(-1, class_count)
        # [style, class]: the range of `_sorted_indices` to draw from.
        self._group_offsets = offsets.copy()
        self._group_sizes = sizes.copy()
        for style, fallback_styles in FALLBACK_STYLES.items():
            for fallback in fallback_styles:
                is_empty = self._group_sizes[style] == 0
                self._group_offsets[style, is_empty] = offsets[fallback, is_empty]
                self._group_sizes[style, is_empty] = sizes[fallback, is_empty]
        self.class_has_glyphs = self._group_sizes.any(axis=0)

    def sample_indices(
        self, styles: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a glyph index for each pair of style and label."""
        positions = rng.integers(self._group_sizes[styles, labels])
        return self._sorted_indices[self._group_offsets[styles, labels] + positions]


class LineSynthesizer:
    """Generates lines of a network's input size, as the spec's `strings` section configures."""

    def __init__(self, characters: ClassificationSplit, classes: Sequence[str], net: Net) -> None:
        """The images of `characters` are light on dark, and their labels index `classes`."""
        if not characters.images.any():
            raise InputError(
                f"cannot synthesize text lines: the {characters.name} images are all blank"
            )
        self.size = net.input_size
        self.classes = classes
        self.config = net.strings
        height, width = self.size
        max_ctc_length = (net.output_width + 1) // 2  # CTC needs a blank between repeated labels
        self.slot_count = min(ceil(SLOTS_PER_LINE_HEIGHT * width / height), max_ctc_length)

        images, labels = characters.images, characters.labels
        glyph_sets = [convert_images_to_glyphs(images, labels, GlyphStyle.DATASET)]
        if self.config.numbers:
            glyph_sets += build_number_glyphs(classes, images, labels)
        clutter_glyphs = build_clutter_glyphs(width)
        self.glyphs = concatenate_glyphs([*glyph_sets, clutter_glyphs])
        self._arc_index = len(self.glyphs.metrics) - len(clutter_glyphs.metrics)
        self._glyph_sampler = GlyphSampler(self.glyphs.metrics, len(classes))

        # Class names affect the text only when the lines are numbers.
        names = classes if self.config.numbers else [""] * len(classes)
        self._is_zero = np.isin(names, ["0"])
        self._is_punctuation = np.isin(names, list(PUNCTUATION))
        self._is_separator = np.isin(names, [".", ","])
        frequencies = np.array([CLASS_FREQUENCIES.get(name, 1) for name in names], float)
        frequencies *= self._glyph_sampler.class_has_glyphs
        self._class_cdf = frequencies.cumsum() / frequencies.sum()

        self._rasterizer = LineRasterizer(
            self.size,
            self.slot_count + count_clutter_instances(self.slot_count),
            self.glyphs.point_offsets,
            self.glyphs.points,
            self.glyphs.bitmaps,
            generate_textures(),
        )

    def generate_lines(self, count: int, seed: Sequence[int], threads: int) -> ClassificationSplit:
        """Return `count` lines that depend only on `count` and `seed`.

        The images are uint8 [line, row, column], and the labels int32 [line, position], padded
        with END_OF_LABEL.
        """
        rng = np.random.default_rng(seed)
        text = self._sample_text(count, rng)
        layout = LineLayout(text, self.size, self.config, len(self.glyphs.bitmaps), rng)
        instances = np.hstack([layout.instances, sample_clutter(layout, self._arc_index)])
        lines = sample_backgrounds(count, self.config.texture, rng)
        margins = rng.exponential(layout.em_pixels, (count, 2)) + 2
        lines["paper_left"] = layout.text_left[:, 0] - margins[:, 0]
        lines["paper_right"] = layout.text_right[:, 0] + margins[:, 1]
        labels = np.full((count, self.slot_count + 2), END_OF_LABEL, np.int32)
        labels[:, : self.slot_count] = np.where(layout.is_visible, text.labels, END_OF_LABEL)
        if self.config.numbers:
            self._relabel_ambiguous_slashes(labels, layout.is_handwritten)
        return ClassificationSplit(self._rasterizer.rasterize(lines, instances, threads), labels)

    def _sample_text(self, count: int, rng: np.random.Generator) -> LineText:
        """Draw a style for each line, and a label and a glyph for each slot."""
        labels = self._sample_labels(count, rng)
        printed_cdf = np.cumsum(list(PRINTED_STYLE_PROBABILITIES.values())) * self.config.numbers
        style_indices = np.searchsorted(printed_cdf, rng.random((count, 1)), side="right")
        is_printed = style_indices < len(printed_cdf)
        is_unmodified = ~is_printed & (rng.random((count, 1)) < UNMODIFIED_LINE_PROBABILITY)
        # Each line has its own fraction of dataset glyphs; the rest are built-in outlines.
        is_from_dataset = rng.random(labels.shape) < rng.uniform(-0.2, 1.1, (count, 1))
        is_from_dataset |= is_unmodified
        handwritten_styles = np.where(is_from_dataset, GlyphStyle.DATASET, GlyphStyle.HANDWRITTEN)
        printed_styles = np.take(list(PRINTED_STYLE_PROBABILITIES), style_indices, mode="clip")
        styles = np.where(is_printed, printed_styles, handwritten_styles)
        if self.config.numbers:
            labels[styles == GlyphStyle.WORD] = self.classes.index(UNKNOWN_CHARACTER)
        glyph_indices = self._glyph_sampler.sample_indices(styles, labels, rng)
        return LineText(
            labels=labels,
            glyph_indices=glyph_indices,
            glyph_metrics=self.glyphs.metrics[glyph_indices],
            is_printed=is_printed,
            is_unmodified=is_unmodified,
            is_zero=self._is_zero[labels],
            is_punctuation=self._is_punctuation[labels],
        )

    def _sample_labels(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return random labels [line, slot], with some repeats and no two adjacent separators."""
        shape = count, self.slot_count
        labels = np.searchsorted(self._class_cdf, rng.random(shape), side="right")
        repeat_draws = rng.random(shape)
        for slot in range(1, self.slot_count):
            previous, current = labels[:, slot - 1], labels[:, slot]
            follows_zero = self._is_zero[previous]
            probability = np.where(follows_zero, ZERO_REPEAT_PROBABILITY, REPEAT_PROBABILITY)
            is_repeat = (repeat_draws[:, slot] < probability) & ~self._is_punctuation[previous]
            np.copyto(current, previous, where=is_repeat)
            is_second_separator = self._is_separator[previous] & self._is_separator[current]
            current[is_second_separator] = self._is_zero.argmax()
        return labels

    def _relabel_ambiguous_slashes(self, labels: np.ndarray, is_handwritten: np.ndarray) -> None:
        """Label a handwritten slash as 1, in place, where it starts or ends a group of digits."""
        previous = np.roll(labels, 1, axis=1)
        following = np.roll(labels, -1, axis=1)
        starts_group = (previous == END_OF_LABEL) | self._is_punctuation[previous]
        ends_group = (following == END_OF_LABEL) | self._is_separator[following]
        is_slash = labels == self.classes.index("/")
        labels[is_handwritten & is_slash & (starts_group | ends_group)] = self.classes.index("1")
