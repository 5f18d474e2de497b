"""Random placement and pen parameters for the characters of synthetic lines.

Lengths are in ems unless stated. Arrays are [line, slot], or [line, 1] for a value that a whole
line shares. Every slot gets a character, and those that overflow the line get no ink.
"""

from dataclasses import dataclass

import numpy as np

from mnistlm.engine import LineRasterizer
from mnistlm.spec.schema import Strings

# Triangular distributions, as (minimum, mode, maximum).
EM_SIZE_DISTRIBUTION = 0.38, 0.66, 0.86  # fraction of the line's height
STROKE_RADIUS_DISTRIBUTION = 0.012, 0.052, 0.095  # ems, sampled on a log scale
MIN_STROKE_RADIUS = 0.4  # pixels; a thinner stroke would only be fainter
MIN_DOT_RADIUS = 0.85  # pixels
MAX_DOT_WIDTH = 0.1  # ems; narrower punctuation is a dot, and gets a thicker pen
MAX_NARROW_GLYPH_WIDTH = 0.35  # ems; a narrower glyph never touches its neighbors
# Probabilities per line.
WIDE_SPACING_PROBABILITY = 0.1
SMALL_ZEROS_PROBABILITY = 0.35
SHORT_LINE_PROBABILITY = 0.25  # the text ends at a random column instead of the right edge
ITALIC_PROBABILITY = 0.15  # among printed lines
WORD_GAP_PROBABILITY = 0.05  # per slot


@dataclass(frozen=True)
class LineText:
    """The character in each slot, before the lines are truncated to their width."""

    labels: np.ndarray
    glyph_indices: np.ndarray
    glyph_metrics: np.ndarray
    is_printed: np.ndarray  # [line, 1]
    is_unmodified: np.ndarray  # [line, 1]: drawn from bitmaps, each at its original slant
    is_zero: np.ndarray
    is_punctuation: np.ndarray


class LineLayout:
    """Samples `instances`, the rasterizer's record for each character of a batch of lines."""

    def __init__(
        self,
        text: LineText,
        size: tuple[int, int],
        config: Strings,
        bitmap_count: int,
        rng: np.random.Generator,
    ) -> None:
        """`size` is (height, width) in pixels. Glyphs below `bitmap_count` have a bitmap."""
        self.text = text
        self.height, self.width = size
        self.config = config
        self.rng = rng
        self.line_shape = len(text.labels), 1
        self.slot_shape = text.labels.shape
        self.is_handwritten = ~text.is_printed
        self.em_pixels = self.height * rng.triangular(*EM_SIZE_DISTRIBUTION, self.line_shape)
        self.instances = np.zeros(self.slot_shape, LineRasterizer.GLYPH_DTYPE)
        self.instances["glyph"] = text.glyph_indices
        has_bitmap = text.glyph_indices < bitmap_count
        self.instances["stamped"] = (text.is_unmodified | text.is_printed) & has_bitmap
        self._sample_pens()
        self._sample_scales()
        self._sample_slants()
        self._sample_horizontal_positions()
        self._sample_transforms()

    def sample_line_mask(self, probability: float) -> np.ndarray:
        """Return bool [line, 1], true with the given probability."""
        return self.rng.random(self.line_shape) < probability

    def sample_line_values(self, low: float, high: float) -> np.ndarray:
        """Return float [line, 1], uniform between `low` and `high`."""
        return self.rng.uniform(low, high, self.line_shape)

    def transform_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map glyph coordinates [line, slot, (u, v)] to (x, y) in pixels of the line."""
        instances = self.instances
        u, v = np.moveaxis(points, 2, 0)
        x = instances["x_by_u"] * u + instances["x_by_v"] * v + instances["x"]
        y = instances["y_by_u"] * u + instances["y_by_v"] * v + instances["y"]
        return x, y

    def _sample_jitter(self, max_sigma: float) -> np.ndarray:
        """Return clipped normal noise per slot, with a sigma per line that is 0 for print."""
        sigma = self.sample_line_values(max_sigma / 4, max_sigma) * self.is_handwritten
        return sigma * self.rng.standard_normal(self.slot_shape).clip(-2, 2)

    def _sample_pens(self) -> None:
        """Set each instance's pen and ink, and `stroke_radius`."""
        text, instances, uniform = self.text, self.instances, self.sample_line_values
        log_min, log_mode, log_max = np.log(STROKE_RADIUS_DISTRIBUTION)
        log_radius = self.rng.triangular(log_min, log_mode, log_max, self.line_shape)
        is_regular = text.is_printed | text.is_unmodified
        radius = np.where(is_regular, uniform(0.035, 0.105), np.exp(log_radius))
        is_dot = text.is_punctuation & (text.glyph_metrics["width"] < MAX_DOT_WIDTH)
        radius = radius * np.where(is_dot, self.rng.uniform(1, 1.55, self.slot_shape), 1)
        radius *= np.exp(self._sample_jitter(0.12)) * self.em_pixels
        instances["pen"] = np.maximum(radius, np.where(is_dot, MIN_DOT_RADIUS, MIN_STROKE_RADIUS))
        instances["nib"] = np.where(text.is_printed, uniform(0.7, 2.4).clip(1), uniform(0.8, 1.3))
        instances["ink"] = 1 - abs(self._sample_jitter(0.18))
        bitmap_threshold = uniform(-0.3, 0.5).clip(0)
        bitmap_ramp = (1 - bitmap_threshold) * uniform(0.5, 1.5).clip(None, 1)
        uses_bitmap = instances["stamped"]
        instances["floor"] = bitmap_threshold
        instances["blur"] = np.where(uses_bitmap, bitmap_ramp, uniform(0.9, 2.3))
        # Preprocessing scales a real line's darkest ink to full intensity, however thin the pen.
        peak_intensity = np.minimum(instances["pen"] / instances["blur"] + 0.4, 1)
        instances["ink"] /= np.where(uses_bitmap, 1, peak_intensity)
        self.stroke_radius = np.where(
            uses_bitmap, text.glyph_metrics["stroke_radius"], instances["pen"] / self.em_pixels
        )

    def _sample_scales(self) -> None:
        """Set `scale_y`, `scale_x` and `top_offset`, the downward shift of each glyph."""
        text, uniform = self.text, self.sample_line_values
        has_small_zeros = self.sample_line_mask(SMALL_ZEROS_PROBABILITY) & self.is_handwritten
        is_small = text.is_zero & has_small_zeros
        self.scale_y = np.exp(self._sample_jitter(0.15))
        self.scale_y *= np.where(is_small, uniform(0.42, 0.85), 1)
        aspect_sigma = 0.12 + 0.12 * (self.is_handwritten & ~text.is_unmodified)
        aspect_ratio = np.exp(self.rng.normal(0.03, aspect_sigma))
        self.scale_x = np.sqrt(self.scale_y) * aspect_ratio * np.exp(self._sample_jitter(0.15))
        self.scale_x *= np.where(is_small, self.scale_y ** uniform(0, 0.6), 1)
        # 0 aligns a scaled glyph with the top of the text, and 1 with the baseline.
        alignment = np.where(is_small, uniform(-0.2, 1.2).clip(0, 1), 0.7)
        self.top_offset = (1 - self.scale_y) * np.where(text.is_punctuation, 1, alignment)
        self.top_offset += self._sample_jitter(0.09) * np.where(text.is_punctuation, 0.5, 1)

    def _sample_slants(self) -> None:
        """Set `line_slant` and `glyph_slant`, in columns per row."""
        text = self.text
        max_slant = np.tan(np.radians(self.config.slant))
        slant = max_slant * self.rng.triangular(-0.6, 0.1, 1.3, self.line_shape)
        printed_slant = abs(slant) * self.sample_line_mask(ITALIC_PROBABILITY) / 2
        self.line_slant = np.where(text.is_printed, printed_slant, slant)
        self.line_slant *= np.where(text.is_unmodified, 0.3, 1)
        original_slant = text.is_unmodified * text.glyph_metrics["slant"]
        self.glyph_slant = self.line_slant + self._sample_jitter(max_slant / 4) + original_slant

    def _sample_gaps(self) -> np.ndarray:
        """Return the gap before each glyph, which is negative where glyphs overlap."""
        text, uniform = self.text, self.sample_line_values
        is_touching = self.sample_line_mask(self.config.touching) & self.is_handwritten
        gaps = np.where(is_touching, uniform(-0.1, 0.1), uniform(0.06, 0.4))
        gaps = np.where(self.sample_line_mask(WIDE_SPACING_PROBABILITY), uniform(0.4, 2), gaps)
        gaps = gaps + self._sample_jitter(0.09)
        gaps += (self.rng.random(self.slot_shape) < WORD_GAP_PROBABILITY) * 0.5
        # A narrow glyph that overlapped its neighbor would be invisible.
        is_narrow = text.is_punctuation | (text.glyph_metrics["width"] < MAX_NARROW_GLYPH_WIDTH)
        borders_narrow_glyph = is_narrow | np.roll(is_narrow, 1, axis=1)
        gaps = np.where(borders_narrow_glyph, gaps.clip(0.07), gaps.clip(-0.16))
        gaps[:, 0] = 0
        return gaps

    def _sample_horizontal_positions(self) -> None:
        """Set `is_visible`, and the left and right bounds of glyphs and text in pixels."""
        text, em_pixels = self.text, self.em_pixels
        widths = text.glyph_metrics["width"] * self.scale_x + 2 * self.stroke_radius
        relative_slant = abs(self.glyph_slant - self.line_slant)
        widths += relative_slant * self.scale_y * ~text.is_punctuation * 0.6
        right_offsets = (self._sample_gaps() + widths).cumsum(axis=1) * em_pixels
        overhang = (abs(self.line_slant) / 2 + 0.05) * em_pixels
        available_width = self.width - 2 * overhang
        is_short = self.sample_line_mask(SHORT_LINE_PROBABILITY)
        max_text_width = available_width * np.where(is_short, self.rng.random(self.line_shape), 1)
        self.is_visible = np.logical_and.accumulate(right_offsets <= max_text_width, axis=1)
        text_width = (right_offsets * self.is_visible).max(axis=1, keepdims=True)
        origin = overhang + (available_width - text_width) * self.rng.random(self.line_shape)
        self.glyph_right = origin + right_offsets
        self.glyph_left = self.glyph_right - widths * em_pixels
        self.text_left = origin - overhang
        self.text_right = origin + text_width + overhang

    def _sample_transforms(self) -> None:
        """Set each instance's affine map, and the center line: `center_y` and `slope`."""
        instances, metrics, em_pixels = self.instances, self.text.glyph_metrics, self.em_pixels
        max_shift = (self.height - 1.25 * em_pixels).clip(2) / 2
        shift = max_shift * self.rng.triangular(-1, 0, 1, self.line_shape)
        self.slope = self.rng.normal(0, 0.025, self.line_shape)
        self.slope *= np.where(self.is_handwritten, 1, 0.4)
        text_center_x = (self.text_left + self.text_right) / 2
        text_center_y = (self.height - 1) / 2 + shift
        # The row of the center line at the image's middle column.
        self.center_y = text_center_y + self.slope * (self.width / 2 - text_center_x)
        x = (self.glyph_left + self.glyph_right) / 2
        y = self.center_y + self.slope * (x - self.width / 2)
        y += (self.top_offset + (self.scale_y - 1) / 2) * em_pixels
        pixels_per_u = self.scale_x * em_pixels / metrics["em"]
        pixels_per_v = self.scale_y * em_pixels / metrics["em"]
        rotation = self.slope + self._sample_jitter(0.07)
        center_u = metrics["left"] + metrics["em"] * (metrics["width"] - metrics["slant"]) / 2
        center_v = metrics["top"] + metrics["em"] / 2
        instances["x_by_u"] = pixels_per_u
        instances["x_by_v"] = pixels_per_u * metrics["slant"] - pixels_per_v * self.glyph_slant
        instances["y_by_u"] = pixels_per_u * rotation
        instances["y_by_v"] = pixels_per_v
        instances["x"] = x - instances["x_by_u"] * center_u - instances["x_by_v"] * center_v
        instances["y"] = y - instances["y_by_u"] * center_u - instances["y_by_v"] * center_v
        instances["ink"] *= self.is_visible
