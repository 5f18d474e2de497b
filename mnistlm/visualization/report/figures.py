"""The report's images, as PNG data URLs."""

import base64
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from mnistlm.imaging import PreprocessConfig
from mnistlm.models import Model
from mnistlm.spec import Net
from mnistlm.utils.formatting import format_count
from mnistlm.visualization.image_grids import (
    encode_png,
    has_light_foreground,
    make_augmentation_grid,
    make_grid,
    to_display_image,
)
from mnistlm.visualization.report.data import SampleActivations

# Limits that keep the page small enough to use.
MAX_FILTER_COUNT = 256
MAX_FEATURE_MAP_COUNT = 256
MAX_UNIT_COUNT = 4096
MAX_SAMPLE_SIDE = 128  # pixels
MAX_TABLE_SIDE = 512  # pixels
MAX_GRID_LINE_CHANNEL_COUNT = 64  # a larger connection table has no lines between its cells

# Sizes on the page, in CSS pixels.
PAGE_WIDTH = 960
COLUMN_WIDTH = 440
MISTAKE_WIDTH = 64
INPUT_WIDTH = 80
TEXT_LINE_HEIGHT = 40
FEATURE_MAP_SIDE = 40
UNIT_SIDE = 8
FILTER_SIDE = 40
FILTER_PADDING = 2
TABLE_CELL_SIDE = 6
DEVICE_PIXEL_RATIO = 2  # image pixels per CSS pixel that a high-density display can show

CONNECTION_DARKNESS = 0.8  # of a connected cell, from 0 (white) to 1
MIN_FILTER_PEAK = 1e-30  # avoids dividing an all-zero filter by zero


class Figure(NamedTuple):
    url: str
    width: int  # CSS pixels
    caption: str = ""

    @classmethod
    def from_image(cls, image: Image.Image, width: float, caption: str = "") -> "Figure":
        url = f"data:image/png;base64,{base64.b64encode(encode_png(image)).decode()}"
        return cls(url, round(width), caption)


def draw_sample(
    pixels: np.ndarray, config: PreprocessConfig, width: int = MISTAKE_WIDTH, caption: str = ""
) -> Figure:
    """Draw a preprocessed uint8 image."""
    image = to_display_image(pixels, config)
    image.thumbnail((MAX_SAMPLE_SIDE, MAX_SAMPLE_SIDE))
    return Figure.from_image(image, width, caption)


def draw_text_line(pixels: np.ndarray) -> Figure:
    """Draw a preprocessed uint8 line of light text as dark on light."""
    image = Image.fromarray(~pixels)
    image.thumbnail((PAGE_WIDTH, MAX_SAMPLE_SIDE))
    return Figure.from_image(image, image.width * TEXT_LINE_HEIGHT / image.height)


def draw_connection_tables(net: Net) -> list[Figure]:
    """Draw the table of each convolution that is not fully connected."""
    return [
        _draw_connection_table(node.name, node.connection_table.T)
        for node in net.nodes
        if node.connection_table is not None and not node.connection_table.all()
    ]


def _draw_connection_table(layer_name: str, is_connected: np.ndarray) -> Figure:
    """Draw a bool matrix [input channel, output channel]."""
    input_count, output_count = is_connected.shape
    darkness = CONNECTION_DARKNESS * is_connected
    if max(is_connected.shape) <= MAX_GRID_LINE_CHANNEL_COUNT:
        cell = np.ones((TABLE_CELL_SIDE - 1, TABLE_CELL_SIDE - 1))
        image = make_grid(darkness.reshape(-1, 1, 1) * cell, output_count)
    else:
        image = Image.fromarray(np.rint(255 * (1 - darkness)).astype(np.uint8))
        image.thumbnail((MAX_TABLE_SIDE, MAX_TABLE_SIDE))
    caption = (
        f"{layer_name}: {format_count(input_count, 'channel')} to {output_count:,}, "
        f"{is_connected.mean():.0%} connected"
    )
    return Figure.from_image(image, min(TABLE_CELL_SIDE * output_count + 1, COLUMN_WIDTH), caption)


def draw_first_filters(model: Model) -> Figure | None:
    """Draw the first weighted layer's filters, or return None if it is not conv or dense."""
    node = next(node for node in model.net.nodes if node.tensor_shapes)
    if not node.is_matrix:
        return None
    weights = model.tensors[f"{node.name}.weight"][:MAX_FILTER_COUNT]
    is_color = node.input_shape[0] == model.net.channels == 3
    if is_color:
        # Negated because the grid is drawn inverted, and a positive weight should be bright.
        filters = -np.moveaxis(weights.reshape(-1, 3, *node.kernel), 1, 3)
        legend = "each colour is its channel's weights"
    else:
        filters = weights.reshape(-1, *node.kernel)[:MAX_FILTER_COUNT]
        legend = "dark is positive"
    peaks = np.abs(filters).max(axis=tuple(range(1, filters.ndim)), keepdims=True)
    tiles = 0.5 + filters / (2 * peaks + MIN_FILTER_PEAK)
    caption = f"{node.name}: {legend}, and grey is zero. Each has its own scale."
    return _draw_tiles(tiles, FILTER_SIDE, COLUMN_WIDTH, caption, FILTER_PADDING)


def draw_activations(sample: SampleActivations, config: PreprocessConfig) -> list[Figure]:
    """Draw the input, and each layer's outputs from their minimum (white) to maximum (black)."""
    figures = [draw_sample(sample.image, config, INPUT_WIDTH, "input")]
    for layer_name, outputs in sample.layer_outputs.items():
        has_feature_maps = outputs[0].size > 1
        tile_side = FEATURE_MAP_SIDE if has_feature_maps else UNIT_SIDE
        max_count = MAX_FEATURE_MAP_COUNT if has_feature_maps else MAX_UNIT_COUNT
        caption = layer_name
        if len(outputs) > max_count:
            caption += f": the first {max_count:,} of {len(outputs):,}"
        tiles = (outputs[:max_count] - outputs.min()) / (np.ptp(outputs) or 1)
        figures.append(_draw_tiles(tiles, tile_side, PAGE_WIDTH, caption))
    return figures


def draw_augmentations(augmentations: np.ndarray, config: PreprocessConfig) -> Figure:
    """Draw the result of `sample_augmentations` at the page's width."""
    image = make_augmentation_grid(augmentations, has_light_foreground(config))
    max_side = DEVICE_PIXEL_RATIO * PAGE_WIDTH
    image.thumbnail((max_side, max_side))
    return Figure.from_image(image, PAGE_WIDTH)


def _draw_tiles(
    tiles: np.ndarray, tile_side: int, max_width: int, caption: str, padding: int = 0
) -> Figure:
    """Draw tiles [tile, height, width(, channel)] with values from 0 (white) to 1 (black).

    Each is enlarged to about `tile_side` and surrounded by `padding` white pixels.
    """
    scale = max(round(tile_side / max(tiles.shape[1:3])), 1)
    tiles = tiles.repeat(scale, axis=1).repeat(scale, axis=2)
    pad_widths = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    tiles = np.pad(tiles, pad_widths[: tiles.ndim])
    max_column_count = max(max_width // (tiles.shape[2] + 1), 1)
    row_count = math.ceil(len(tiles) / max_column_count)
    image = make_grid(tiles, column_count=math.ceil(len(tiles) / row_count))
    image.thumbnail((max_width, max_width))
    return Figure.from_image(image, image.width, caption)
