"""Unlabeled ink in synthetic lines: ligatures, ruling, boxes and parts of adjacent lines."""

import numpy as np

from mnistlm.engine import LineRasterizer
from mnistlm.synthesis.glyphs import (
    NO_CLASS,
    GlyphSet,
    GlyphStyle,
    concatenate_glyphs,
    convert_strokes_to_glyphs,
)
from mnistlm.synthesis.line_layout import LineLayout

# Probabilities per line.
CURSIVE_PROBABILITY = 0.25
BOX_PROBABILITY = 0.2  # among ruled lines
COMB_PROBABILITY = 0.25  # among boxed lines: the vertical sides are short ticks
ADJACENT_LINE_PROBABILITY = 0.12
# Probabilities per pair of characters in a cursive line.
LIGATURE_PROBABILITY = 0.4
ZERO_LIGATURE_PROBABILITY = 0.9
MAX_LIGATURE_RISE = 0.6  # ems up or down
RULE_COUNT = 2  # one below the text and one above it
ADJACENT_GLYPH_COUNT = 5
ARC_POINT_COUNT = 64

Point = tuple[np.ndarray | float, np.ndarray | float]  # (x, y) in pixels


def build_clutter_glyphs(line_width: int) -> GlyphSet:
    """Return two glyphs from (0, 0) to (1, 0): an arc of height 1, then a straight rule."""
    glyph_sets = []
    for point_count, height in (ARC_POINT_COUNT, 1), (2 * line_width, 0):
        u = np.linspace(0, 1, point_count)
        points = np.stack([u, 4 * height * u * (1 - u)], axis=1)
        glyphs = convert_strokes_to_glyphs(points[None], NO_CLASS, GlyphStyle.HANDWRITTEN, 0)
        glyph_sets.append(glyphs)
    return concatenate_glyphs(glyph_sets)


def count_clutter_instances(slot_count: int) -> int:
    """Return the number of instances per line that `sample_clutter` generates."""
    ligature_count = slot_count - 1
    box_side_count = slot_count + 1
    return ligature_count + RULE_COUNT + box_side_count + min(ADJACENT_GLYPH_COUNT, slot_count)


def sample_clutter(layout: LineLayout, arc_index: int) -> np.ndarray:
    """Return instances [line, instance]. `arc_index` is the index of the first clutter glyph."""
    ligatures = _sample_ligatures(layout, arc_index)
    rules, box_sides = _sample_ruling(layout, arc_index)
    return np.hstack([ligatures, rules, box_sides, _sample_adjacent_lines(layout)])


def _set_straight_strokes(
    instances: np.ndarray, glyph_index: int, start: Point, end: Point
) -> None:
    """Make the instances straight strokes from `start` to `end`, keeping their pens."""
    instances["glyph"] = glyph_index
    instances["stamped"] = 0
    instances["x"], instances["y"] = start
    instances["x_by_u"] = end[0] - start[0]
    instances["y_by_u"] = end[1] - start[1]
    instances["x_by_v"] = 0
    instances["y_by_v"] = 0


def _sample_ligatures(layout: LineLayout, arc_index: int) -> np.ndarray:
    """Return [line, slot − 1] arcs between neighboring characters; most have no ink."""
    text, rng = layout.text, layout.rng
    exit_x, exit_y = layout.transform_points(text.glyph_metrics["exit"])
    entry_x, entry_y = layout.transform_points(text.glyph_metrics["entry"])
    ligatures = layout.instances[:, 1:].copy()
    start = exit_x[:, :-1], exit_y[:, :-1]
    end = entry_x[:, 1:], entry_y[:, 1:]
    _set_straight_strokes(ligatures, arc_index, start, end)
    is_cursive = layout.is_handwritten & layout.sample_line_mask(CURSIVE_PROBABILITY)
    is_joinable = is_cursive & ~text.is_punctuation & (layout.instances["stamped"] == 0)
    is_zero_pair = text.is_zero[:, :-1] & text.is_zero[:, 1:]
    probability = np.where(is_zero_pair, ZERO_LIGATURE_PROBABILITY, LIGATURE_PROBABILITY)
    is_joined = is_joinable[:, :-1] & is_joinable[:, 1:]
    is_joined &= rng.random(ligatures.shape) < probability
    is_joined &= abs(ligatures["y_by_u"]) < MAX_LIGATURE_RISE * layout.em_pixels
    is_joined &= layout.glyph_left[:, 1:] - layout.glyph_right[:, :-1] < layout.em_pixels / 2
    ligatures["y_by_v"] = rng.uniform(-0.04, 0.16, ligatures.shape) * layout.em_pixels
    ligatures["ink"] *= is_joined * rng.uniform(0.5, 1, ligatures.shape)
    return ligatures


def _sample_ruling(layout: LineLayout, arc_index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return horizontal rules [line, 2] and vertical box sides [line, slot + 1]."""
    uniform, bernoulli = layout.sample_line_values, layout.sample_line_mask
    is_ruled = bernoulli(layout.config.ruling)
    is_boxed = is_ruled & bernoulli(BOX_PROBABILITY)
    distance_below = np.where(is_boxed, uniform(0.62, 0.85), uniform(0.3, 0.85))
    distance_above = np.where(is_boxed, uniform(0.62, 0.85), uniform(0.45, 0.9))
    rule_y = layout.center_y + np.hstack([distance_below, -distance_above]) * layout.em_pixels
    rule_slope = layout.slope + layout.rng.normal(0, 0.015, layout.line_shape) * ~is_boxed
    rise = layout.width / 2 * rule_slope
    rules = np.zeros(rule_y.shape, LineRasterizer.GLYPH_DTYPE)
    _set_straight_strokes(rules, arc_index + 1, (0, rule_y - rise), (layout.width, rule_y + rise))

    gap_centers = (layout.glyph_right[:, :-1] + layout.glyph_left[:, 1:]) / 2
    side_x = np.hstack([layout.text_left - 2, gap_centers, layout.text_right + 2])
    side_rise = rise * (2 * side_x / layout.width - 1)
    side_bottom = rule_y[:, :1] + side_rise
    side_top = rule_y[:, 1:] + side_rise
    side_top = np.where(bernoulli(COMB_PROBABILITY), side_bottom - 0.3 * layout.em_pixels, side_top)
    box_sides = np.zeros(side_x.shape, LineRasterizer.GLYPH_DTYPE)
    _set_straight_strokes(box_sides, arc_index, (side_x, side_top), (side_x, side_bottom))

    stroke_radius = uniform(0.3, 0.95)
    intensity = uniform(0.25, 1)
    for instances in rules, box_sides:
        instances["pen"] = stroke_radius
        instances["nib"] = 1
        instances["blur"] = 1.2
    has_rule = is_boxed | (is_ruled & np.hstack([bernoulli(0.85), bernoulli(0.4)]))
    rules["ink"] = intensity * has_rule
    has_gap = layout.glyph_left[:, 1:] - layout.glyph_right[:, :-1] > 1
    has_divider = has_gap & layout.is_visible[:, 1:] & bernoulli(0.7)
    has_side = np.hstack([bernoulli(0.8), has_divider, bernoulli(0.8)])
    box_sides["ink"] = intensity * is_boxed * has_side
    return rules, box_sides


def _sample_adjacent_lines(layout: LineLayout) -> np.ndarray:
    """Return copies of a line's first characters, shifted so that only their tips are in view."""
    rng, em_pixels = layout.rng, layout.em_pixels
    instances = layout.instances[:, :ADJACENT_GLYPH_COUNT].copy()
    visible_height = rng.uniform(0, 0.22, instances.shape) * em_pixels
    min_shift = 1.1 * em_pixels
    shift_up = np.minimum(visible_height - layout.center_y - em_pixels / 2, -min_shift)
    shift_down = layout.height - visible_height - layout.center_y + em_pixels / 2
    shift_down = np.maximum(shift_down, min_shift)
    is_above = layout.sample_line_mask(0.5) ^ (rng.random(instances.shape) < 0.2)
    instances["y"] += np.where(is_above, shift_up, shift_down)
    instances["x"] += layout.sample_line_values(-1, 2) * em_pixels
    instances["ink"] *= layout.sample_line_mask(ADJACENT_LINE_PROBABILITY)
    return instances
