"""Rasterizes a synthetic line of text: first its glyphs, then the background and noise.

`line` and `glyph` point to float32 fields, which `abi.LINE_FIELD_NAMES` and
`abi.GLYPH_FIELD_NAMES` describe. The canvas is float32 [height, width rounded up to LANES], and
holds intensities from 0 (background) to 1. Where glyphs overlap, the maximum is kept.
"""

import math

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES, GLYPH_CELL_SIZE, Address
from mnistlm.engine.kernels.simd import (
    Pointer,
    as_float32,
    as_int32,
    as_int64,
    as_uint8,
    fma,
    inline,
    kernel,
    load,
    maximum,
    minimum,
    round_up_to_lanes,
    sqrt,
    store,
)
from mnistlm.engine.target import LANES, VECTOR_BYTES

LINE_FIELD_COUNT = len(abi.LINE_FIELD_NAMES)
PAPER_TEXTURE = abi.LINE_FIELD_NAMES.index("paper")
PAPER_GAIN = abi.LINE_FIELD_NAMES.index("paper_gain")
GRAIN_TEXTURE = abi.LINE_FIELD_NAMES.index("grain")
GRAIN_GAIN = abi.LINE_FIELD_NAMES.index("grain_gain")
PRESSURE_TEXTURE = abi.LINE_FIELD_NAMES.index("pressure")
PRESSURE_GAIN = abi.LINE_FIELD_NAMES.index("pressure_gain")
TEXTURE_ROW = abi.LINE_FIELD_NAMES.index("sheet_row")
TEXTURE_COLUMN = abi.LINE_FIELD_NAMES.index("sheet_column")
PAPER_LEFT = abi.LINE_FIELD_NAMES.index("paper_left")
PAPER_RIGHT = abi.LINE_FIELD_NAMES.index("paper_right")
CONTRAST_GAIN = abi.LINE_FIELD_NAMES.index("contrast_gain")

GLYPH_FIELD_COUNT = len(abi.GLYPH_FIELD_NAMES)
GLYPH_INDEX = abi.GLYPH_FIELD_NAMES.index("glyph")
IS_BITMAP = abi.GLYPH_FIELD_NAMES.index("stamped")
INTENSITY = abi.GLYPH_FIELD_NAMES.index("ink")
X_BY_U = abi.GLYPH_FIELD_NAMES.index("x_by_u")
X_BY_V = abi.GLYPH_FIELD_NAMES.index("x_by_v")
X_OFFSET = abi.GLYPH_FIELD_NAMES.index("x")
Y_BY_U = abi.GLYPH_FIELD_NAMES.index("y_by_u")
Y_BY_V = abi.GLYPH_FIELD_NAMES.index("y_by_v")
Y_OFFSET = abi.GLYPH_FIELD_NAMES.index("y")
PEN_RADIUS = abi.GLYPH_FIELD_NAMES.index("pen")
PEN_ASPECT_RATIO = abi.GLYPH_FIELD_NAMES.index("nib")
BITMAP_THRESHOLD = abi.GLYPH_FIELD_NAMES.index("floor")
EDGE_WIDTH = abi.GLYPH_FIELD_NAMES.index("blur")


@inline
def clip_pixel_range(low: float, high: float, size: int) -> tuple[int, int]:
    """Return (start, stop) of the pixels from `low` to `high` inclusive, within [0, size)."""
    return max(math.ceil(low), 0), min(math.floor(high) + 1, size)


@inline
def draw_stroke_points(
    canvas: int,
    height: int,
    width: int,
    glyph: Pointer,
    points: Pointer,
    point_count: int,
    column_coordinates: int,
) -> None:
    """Draw an ellipse with a soft edge at each of `points`, float32 [point, (u, v)]."""
    aspect_ratio = glyph[PEN_ASPECT_RATIO]
    edge_width = glyph[EDGE_WIDTH]
    radius = glyph[PEN_RADIUS] + edge_width / 2  # including the edge
    row_length = round_up_to_lanes(width)
    for index in range(point_count):
        u = points[2 * index]
        v = points[2 * index + 1]
        x = glyph[X_BY_U] * u + glyph[X_BY_V] * v + glyph[X_OFFSET]
        y = glyph[Y_BY_U] * u + glyph[Y_BY_V] * v + glyph[Y_OFFSET]
        left, right = clip_pixel_range(x - radius, x + radius, width)
        top, bottom = clip_pixel_range(y - radius / aspect_ratio, y + radius / aspect_ratio, height)
        for column in range(left // LANES * LANES, right, LANES):
            dx = load(column_coordinates + column * FLOAT32_BYTES) - x
            for row in range(top, bottom):
                distance = sqrt(fma(dx, dx, ((row - y) * aspect_ratio) ** 2))
                coverage = minimum(fma(distance, -1 / edge_width, radius / edge_width), 1.0)
                address = canvas + (row * row_length + column) * FLOAT32_BYTES
                store(address, maximum(coverage * glyph[INTENSITY], load(address)))


@inline
def interpolate_bitmap(pixels: Pointer, u: float, v: float) -> float:
    """Return a glyph's bitmap at (u, v) by bilinear interpolation, scaled to [0, 1]."""
    u_fraction = u - int(u)
    v_fraction = v - int(v)
    top = int(v) * GLYPH_CELL_SIZE + int(u)
    bottom = top + GLYPH_CELL_SIZE
    upper = pixels[top] * (1 - u_fraction) + pixels[top + 1] * u_fraction
    lower = pixels[bottom] * (1 - u_fraction) + pixels[bottom + 1] * u_fraction
    return (upper * (1 - v_fraction) + lower * v_fraction) / 255


@inline
def draw_bitmap(canvas: Pointer, height: int, width: int, glyph: Pointer, bitmap: Pointer) -> None:
    """Draw a glyph's bitmap under its affine transform. A higher threshold thins the strokes."""
    x_by_u = glyph[X_BY_U]
    x_by_v = glyph[X_BY_V]
    y_by_u = glyph[Y_BY_U]
    y_by_v = glyph[Y_BY_V]
    determinant = x_by_u * y_by_v - x_by_v * y_by_u
    extent = GLYPH_CELL_SIZE - 1  # the largest u or v
    center_x = glyph[X_OFFSET] + (x_by_u + x_by_v) * extent / 2
    center_y = glyph[Y_OFFSET] + (y_by_u + y_by_v) * extent / 2
    half_width = (abs(x_by_u) + abs(x_by_v)) * extent / 2
    half_height = (abs(y_by_u) + abs(y_by_v)) * extent / 2
    left, right = clip_pixel_range(center_x - half_width, center_x + half_width, width)
    top, bottom = clip_pixel_range(center_y - half_height, center_y + half_height, height)
    for row in range(top, bottom):
        for column in range(left, right):
            # The inverse transform, about the bitmap's center.
            x = (column - center_x) / determinant
            y = (row - center_y) / determinant
            u = y_by_v * x - x_by_v * y + extent / 2
            v = x_by_u * y - y_by_u * x + extent / 2
            if 0 <= u < extent and 0 <= v < extent:
                level = interpolate_bitmap(bitmap, u, v)
                coverage = min((level - glyph[BITMAP_THRESHOLD]) / glyph[EDGE_WIDTH], 1.0)
                index = row * round_up_to_lanes(width) + column
                canvas[index] = max(coverage * glyph[INTENSITY], canvas[index])


@inline
def get_texture_row(textures: int, line: Pointer, field: int, row: int) -> Pointer:
    """Return a row of the texture whose index is `line[field]`. Textures wrap around."""
    texture_row = (row + int(line[TEXTURE_ROW])) % abi.TEXTURE_HEIGHT
    row_index = int(line[field]) * abi.TEXTURE_HEIGHT + texture_row
    return as_float32(textures + row_index * abi.TEXTURE_WIDTH * FLOAT32_BYTES)


@inline
def composite_background(
    out: Pointer, canvas: Pointer, height: int, width: int, line: Pointer, textures: int
) -> None:
    """Blend the canvas with the textures into `out`, uint8 [height, width].

    Columns outside the paper are 0, like the padding beside a narrow image.
    """
    left, right = clip_pixel_range(line[PAPER_LEFT], line[PAPER_RIGHT], width)
    for row in range(height):
        paper = get_texture_row(textures, line, PAPER_TEXTURE, row)
        grain = get_texture_row(textures, line, GRAIN_TEXTURE, row)
        pressure = get_texture_row(textures, line, PRESSURE_TEXTURE, row)
        for column in range(width):
            out[row * width + column] = 0
        for column in range(left, right):
            texel = (column + int(line[TEXTURE_COLUMN])) % abi.TEXTURE_WIDTH
            foreground = canvas[row * round_up_to_lanes(width) + column]
            foreground *= 1 - line[PRESSURE_GAIN] * pressure[texel]
            value = foreground + (1 - foreground) * line[PAPER_GAIN] * paper[texel]
            value = (value + line[GRAIN_GAIN] * grain[texel]) * line[CONTRAST_GAIN]
            out[row * width + column] = int(255 * min(max(value, 0.0), 1.0) + 0.5)


@kernel
def rasterize_line(
    record: Address,
    glyph_count: int,
    canvas: Address,
    height: int,
    width: int,
    column_coordinates: Address,
    point_starts: Address,
    points: Address,
    bitmaps: Address,
    textures: Address,
) -> None:
    """Rasterize one line into its result row, as uint8 [height, width].

    record:             its "image" is the line's fields, followed by those of `glyph_count` glyphs
    column_coordinates: float32 0, 1, 2, ..., one for each column of the canvas
    point_starts:       int32 [glyph index + 1]: where each glyph's stroke points start
    points:             float32 [point, (u, v)]
    bitmaps:            uint8 [glyph index, GLYPH_CELL_SIZE, GLYPH_CELL_SIZE]
    textures:           float32 [texture, TEXTURE_HEIGHT, TEXTURE_WIDTH]
    """
    line = as_int64(record)[abi.RECORD_IMAGE]
    canvas_size = height * round_up_to_lanes(width) * FLOAT32_BYTES
    for address in range(canvas, canvas + canvas_size, VECTOR_BYTES):
        store(address, 0.0)
    for position in range(glyph_count):
        glyph = as_float32(line + (LINE_FIELD_COUNT + position * GLYPH_FIELD_COUNT) * FLOAT32_BYTES)
        glyph_index = int(glyph[GLYPH_INDEX])
        is_visible = glyph[INTENSITY] > 0
        if is_visible and glyph[IS_BITMAP]:
            bitmap = as_uint8(bitmaps + glyph_index * GLYPH_CELL_SIZE * GLYPH_CELL_SIZE)
            draw_bitmap(as_float32(canvas), height, width, glyph, bitmap)
        elif is_visible:
            first_point = as_int32(point_starts)[glyph_index]
            point_count = as_int32(point_starts)[glyph_index + 1] - first_point
            glyph_points = as_float32(points + 2 * first_point * FLOAT32_BYTES)
            draw_stroke_points(
                canvas, height, width, glyph, glyph_points, point_count, column_coordinates
            )
    out = as_uint8(as_int64(record)[abi.RECORD_RESULT])
    composite_background(out, as_float32(canvas), height, width, as_float32(line), textures)
