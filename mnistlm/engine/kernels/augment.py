"""Converts a sample's uint8 image to the net's float32 input, with or without augmentation.

One channel at a time is copied to the center of a blank canvas, and from there to a raster.

canvas:       uint8 [input height + 2, canvas stride]. Its border is one pixel wide and always 0, so
              that resampling needs no bounds checks.
raster:       float32 [input height, input width]
layout:       int32, with the fields below
levels:       float32 (offset, gain): a raster value is offset + gain · pixel
positions:    float32 [input height, (x, y), input width rounded up to LANES]: the canvas
              coordinates from which each pixel is resampled
record:       the sample's record
coefficients: the step's coefficients, whose severity scales every augmentation
"""

import math

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES, INT32_BYTES, Address
from mnistlm.engine.kernels.dropout import sample_uniform
from mnistlm.engine.kernels.simd import (
    FloatVector,
    as_float32,
    as_int32,
    as_int64,
    as_uint8,
    copy_bytes,
    fma,
    gather_ints,
    get_record,
    inline,
    kernel,
    load,
    load_bytes,
    load_ints,
    maximum,
    minimum,
    prefetch,
    round_up_to_lanes,
    splat,
    store,
    store_ints,
    to_floats,
    to_ints,
)
from mnistlm.engine.ops import CACHE_LINE_BYTES
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.spec.values import MAX_SLANT, SLANT_DAMPING

# Fields of `layout`.
IMAGE_HEIGHT = 0
IMAGE_WIDTH = 1
IMAGE_OFFSET = 2  # of the image's top left pixel in the canvas
INPUT_HEIGHT = 3
INPUT_WIDTH = 4
CANVAS_STRIDE = 5
CHANNEL_COUNT = 6

MAX_EROSION = 0.7  # full erosion would remove a stroke that is one pixel wide
ERASE_CENTER_RANGE = 0.7  # the central fraction of each side in which an erased square is centered
MAX_REFLECTED_DISTANCE = 2.0**22  # pixels; keeps the count of reflections exact in float32


@kernel
def copy_image_to_canvas(canvas: Address, record: Address, layout: Address, channel: int) -> None:
    """Copy one channel of the sample's image, which is uint8 [row, column, channel]."""
    sizes = as_int32(layout)
    image = as_int64(record)[abi.RECORD_IMAGE]
    width = sizes[IMAGE_WIDTH]
    channel_count = sizes[CHANNEL_COUNT]

    # Samples are shuffled, so the next image is not in the cache. Each channel prefetches a part.
    next_image = get_record(record, 1)[abi.RECORD_IMAGE]
    pixel_count = sizes[IMAGE_HEIGHT] * width
    part_start = next_image + channel * pixel_count
    for address in range(part_start, part_start + pixel_count, CACHE_LINE_BYTES):
        prefetch(address)

    for row in range(sizes[IMAGE_HEIGHT]):
        target = canvas + sizes[IMAGE_OFFSET] + row * sizes[CANVAS_STRIDE]
        source = image + row * width * channel_count
        if channel_count == 1:
            copy_bytes(target, source, width)
        else:
            for column in range(width):
                as_uint8(target)[column] = as_uint8(source)[column * channel_count + channel]


@inline
def sample_erased_range(length: int, side: int, random_bits: int) -> tuple[int, int]:
    """Return the square's (start, stop) along one axis, from the low 16 of `random_bits`."""
    uniform = (random_bits & 0xFFFF) / 0xFFFF
    center = length * (0.5 + ERASE_CENTER_RANGE * (uniform - 0.5))
    start = math.floor(center - side / 2 + 0.5)
    return max(start, 0), min(start + side, length)


@kernel
def erase_square(
    canvas: Address, record: Address, layout: Address, coefficients: Address, max_side: Address
) -> None:
    """Zero a random square of the image (Cutout). `max_side` is float32 [1], in pixels."""
    sizes = as_int32(layout)
    key = as_int64(record)[abi.RECORD_RNG_KEY]
    side = int(as_float32(max_side)[0] * as_float32(coefficients)[abi.COEF_SEVERITY] + 0.5)
    top, bottom = sample_erased_range(sizes[IMAGE_HEIGHT], side, key)
    left, right = sample_erased_range(sizes[IMAGE_WIDTH], side, key >> 16)
    for row in range(top, bottom):
        target = canvas + sizes[IMAGE_OFFSET] + row * sizes[CANVAS_STRIDE] + left
        copy_bytes(target, canvas, right - left)  # the canvas's first row is always 0


@kernel
def copy_canvas_to_raster(
    raster: Address, canvas: Address, layout: Address, levels: Address
) -> None:
    """Convert the canvas without resampling. It writes up to LANES floats past the raster's end."""
    sizes = as_int32(layout)
    level_offset = splat(as_float32(levels)[0])
    level_gain = splat(as_float32(levels)[1])
    width = sizes[INPUT_WIDTH]
    stride = sizes[CANVAS_STRIDE]
    for row in range(sizes[INPUT_HEIGHT]):
        # A row's last vector overruns into the next row, which is written afterward.
        for column in range(0, width, LANES):
            pixels = to_floats(load_bytes(canvas + (row + 1) * stride + column + 1))
            target = raster + (row * width + column) * FLOAT32_BYTES
            store(target, fma(pixels, level_gain, level_offset))


@kernel
def sample_warp(
    warp: Address,
    record: Address,
    coefficients: Address,
    counters: Address,
    amplitudes: Address,
    size: int,
    rank: int,
    canvas_center: Address,
    integer_shift: int,
) -> None:
    """Draw a sample's random warp, and its other augmentation parameters.

    The warp expresses `positions` in a basis of `rank` functions of the row and `rank` of the
    column. Both bases start with a constant and the centered coordinate, so three coefficients per
    axis are the affine transform, and the rest are the elastic field.

    warp:          float32 [(x, y), rank, rank], then the `abi.AUGMENT_*` fields; `size` bytes
    counters:      int32, the RNG counter of each element of `warp`
    amplitudes:    float32; each element of `warp` is uniform in ± amplitude · severity
    canvas_center: float32 (x, y)
    integer_shift: nonzero to round the translation to whole pixels
    """
    key = as_int64(record)[abi.RECORD_RNG_KEY]
    severity = splat(as_float32(coefficients)[abi.COEF_SEVERITY])
    for offset in range(0, size, VECTOR_BYTES):
        noise = fma(sample_uniform(load_ints(counters + offset), key, key >> 32), 2.0, -1.0)
        store(warp + offset, noise * load(amplitudes + offset) * severity)

    axis_size = rank * rank * FLOAT32_BYTES
    x = as_float32(warp)
    y = as_float32(warp + axis_size)
    parameters = as_float32(warp + 2 * axis_size)
    cos = math.cos(parameters[abi.AUGMENT_ANGLE])
    sin = math.sin(parameters[abi.AUGMENT_ANGLE])
    shear = parameters[abi.AUGMENT_SHEAR]
    scale_x = 1 + parameters[abi.AUGMENT_SCALE_X]
    scale_y = 1 + parameters[abi.AUGMENT_SCALE_Y]
    # Element 0 is the constant term, 1 multiplies the column, and `rank` multiplies the row.
    x[1] = scale_x * cos
    x[rank] = scale_x * (shear * cos - sin)
    y[1] = scale_y * sin
    y[rank] = scale_y * (shear * sin + cos)
    if parameters[abi.AUGMENT_FLIP] < 0:
        x[1] = -x[1]
        y[1] = -y[1]
    if integer_shift:
        x[0] = math.floor(x[0] + 0.5)
        y[0] = math.floor(y[0] + 0.5)
    x[0] += as_float32(canvas_center)[0]
    y[0] += as_float32(canvas_center)[1]


@kernel
def sample_color_jitter(
    levels: Address, base_levels: Address, parameters: Address, record: Address, layout: Address
) -> None:
    """Write `base_levels` with a change of brightness, and of contrast about the image's mean.

    `parameters` is the `abi.AUGMENT_*` fields from `sample_warp`.
    """
    sizes = as_int32(layout)
    pixels = as_uint8(as_int64(record)[abi.RECORD_IMAGE])
    pixel_count = sizes[IMAGE_HEIGHT] * sizes[IMAGE_WIDTH] * sizes[CHANNEL_COUNT]
    pixel_sum = 0
    for index in range(pixel_count):
        pixel_sum += pixels[index]
    contrast = as_float32(parameters)[abi.AUGMENT_CONTRAST]
    brightness = as_float32(parameters)[abi.AUGMENT_BRIGHTNESS]
    base_offset = as_float32(base_levels)[0]
    base_gain = as_float32(base_levels)[1]
    pixel_shift = 255 * brightness - contrast * pixel_sum / pixel_count
    as_float32(levels)[0] = base_offset + base_gain * pixel_shift
    as_float32(levels)[1] = base_gain * (1 + contrast)


@inline
def get_source_index(index: int, length: int, reflect: int) -> int:
    """Map a canvas row or column into the input, 1 to `length`, or else to the blank border."""
    if 1 <= index <= length:
        return index
    if not reflect:
        return 0
    period = max(2 * (length - 1), 1)
    phase = abs(index - 1) % period
    return 1 + min(phase, period - phase)


@kernel
def translate_canvas(
    translated: Address,
    canvas: Address,
    layout: Address,
    warp: Address,
    source_columns: Address,
    reflect: int,
) -> None:
    """Copy the canvas's pixels under a `warp` of rank 2 that is only a flip and an integer shift.

    translated:     another canvas, whose border is not written
    source_columns: workspace, int32 [input width]
    reflect:        nonzero to reflect at the input's edges, as `reflect_positions` does
    """
    sizes = as_int32(layout)
    height = sizes[INPUT_HEIGHT]
    width = sizes[INPUT_WIDTH]
    stride = sizes[CANVAS_STRIDE]
    x = as_float32(warp)
    y = as_float32(warp + 2 * 2 * FLOAT32_BYTES)
    column_step = int(x[1])
    first_column = int(x[0] - column_step * (width - 1) / 2)
    first_row = int(y[0] - (height - 1) / 2)
    columns = as_int32(source_columns)
    for column in range(width):
        columns[column] = get_source_index(first_column + column_step * column, width, reflect)
    for row in range(height):
        source = as_uint8(canvas + get_source_index(first_row + row, height, reflect) * stride)
        target = as_uint8(translated + (row + 1) * stride + 1)
        for column in range(width):
            target[column] = source[columns[column]]


@inline
def get_axis_stride(width: int) -> int:
    """Return the bytes from the x to the y coordinates in a row of `positions`."""
    return round_up_to_lanes(width) * FLOAT32_BYTES


@inline
def estimate_slant(canvas: int, layout: int) -> tuple[float, float]:
    """Return the slope of x on y by least squares, and the mean y, weighted by intensity."""
    sizes = as_int32(layout)
    mass = sum_x = sum_y = sum_xy = sum_yy = 0
    for y in range(1, sizes[INPUT_HEIGHT] + 1):
        pixels = as_uint8(canvas + y * sizes[CANVAS_STRIDE])
        row_mass = row_sum_x = 0
        for x in range(1, sizes[INPUT_WIDTH] + 1):
            row_mass += pixels[x]
            row_sum_x += x * pixels[x]
        mass += row_mass
        sum_x += row_sum_x
        sum_y += row_mass * y
        sum_xy += row_sum_x * y
        sum_yy += row_mass * y * y
    inverse_mass = 1 / max(mass, 1)
    mean_y = sum_y * inverse_mass
    covariance = (sum_xy - sum_x * mean_y) * inverse_mass
    variance_y = sum_yy * inverse_mass - mean_y * mean_y
    slant = covariance / (variance_y + SLANT_DAMPING)
    return min(max(slant, -MAX_SLANT), MAX_SLANT), mean_y


@kernel
def deslant_positions(positions: Address, canvas: Address, layout: Address) -> None:
    """Shear `positions` by the image's slant, so that one resampling also makes it upright."""
    sizes = as_int32(layout)
    slant, mean_y = estimate_slant(canvas, layout)
    axis_stride = get_axis_stride(sizes[INPUT_WIDTH])
    for row in range(sizes[INPUT_HEIGHT]):
        start = positions + 2 * row * axis_stride
        for x_address in range(start, start + axis_stride, VECTOR_BYTES):
            y = load(x_address + axis_stride)
            store(x_address, fma(y - mean_y, slant, load(x_address)))


@inline
def clamp_coordinate(coordinate: FloatVector, limit: FloatVector) -> FloatVector:
    """Clamp to [0, limit]. NaN becomes 0, since the result is used as an index."""
    return minimum(maximum(coordinate, 0.0), limit)


@inline
def reflect_coordinate(coordinate: FloatVector, length: int) -> FloatVector:
    """Fold a canvas coordinate into [1, length], by reflections about both of those pixels."""
    period = max(2 * (length - 1), 1)
    distance = maximum(coordinate - 1.0, 1.0 - coordinate)
    distance = clamp_coordinate(distance, splat(MAX_REFLECTED_DISTANCE))
    phase = distance - to_floats(to_ints(distance * (1 / period))) * period
    return clamp_coordinate(minimum(phase, period - phase), splat(length - 1)) + 1.0


@kernel
def reflect_positions(positions: Address, layout: Address) -> None:
    """Reflect `positions` into the input. Edge pixels are not repeated, as in `numpy.pad`."""
    sizes = as_int32(layout)
    height = sizes[INPUT_HEIGHT]
    width = sizes[INPUT_WIDTH]
    axis_stride = get_axis_stride(width)
    for row in range(height):
        start = positions + 2 * row * axis_stride
        for x_address in range(start, start + axis_stride, VECTOR_BYTES):
            y_address = x_address + axis_stride
            store(x_address, reflect_coordinate(load(x_address), width))
            store(y_address, reflect_coordinate(load(y_address), height))


@inline
def pack_neighborhoods(neighborhoods: int, canvas: int, pixel_count: int, stride: int) -> None:
    """Pack each pixel's 2×2 neighborhood into an int32, so that one load fetches all four."""
    for index in range(0, pixel_count, LANES):
        pixel = canvas + index
        top = load_bytes(pixel) + (load_bytes(pixel + 1) << 8)
        packed = top + (load_bytes(pixel + stride) << 16) + (load_bytes(pixel + stride + 1) << 24)
        store_ints(neighborhoods + index * INT32_BYTES, packed)


@kernel
def resample_canvas(
    raster: Address,
    canvas: Address,
    layout: Address,
    levels: Address,
    neighborhoods: Address,
    positions: Address,
    thickness: Address,
) -> None:
    """Fill the raster by bilinear interpolation of the canvas at `positions`.

    neighborhoods: workspace, one int32 per canvas pixel
    thickness:     float32 [1]. A positive value dilates strokes, by moving each result toward the
                   maximum of its four pixels; a negative one erodes them, toward the minimum.
    """
    sizes = as_int32(layout)
    level_offset = splat(as_float32(levels)[0])
    level_gain = splat(as_float32(levels)[1])
    height = sizes[INPUT_HEIGHT]
    width = sizes[INPUT_WIDTH]
    stride = sizes[CANVAS_STRIDE]
    pack_neighborhoods(neighborhoods, canvas, (height + 2) * stride, stride)
    dilation = min(max(as_float32(thickness)[0], -1), 1)
    axis_stride = get_axis_stride(width)
    max_x = splat(width + 1)
    max_y = splat(height + 1)
    stride_in_lanes = to_ints(splat(stride))
    for row in range(height):
        for offset in range(0, width * FLOAT32_BYTES, VECTOR_BYTES):
            x_address = positions + 2 * row * axis_stride + offset
            x = clamp_coordinate(load(x_address), max_x)
            y = clamp_coordinate(load(x_address + axis_stride), max_y)
            left = to_ints(x)
            top = to_ints(y)
            packed = gather_ints(neighborhoods, top * stride_in_lanes + left)
            top_left = to_floats(packed & 255)
            top_right = to_floats((packed >> 8) & 255)
            bottom_left = to_floats((packed >> 16) & 255)
            bottom_right = to_floats(packed >> 24)
            x_fraction = x - to_floats(left)
            y_fraction = y - to_floats(top)
            upper = fma(top_right - top_left, x_fraction, top_left)
            lower = fma(bottom_right - bottom_left, x_fraction, bottom_left)
            value = fma(lower - upper, y_fraction, upper)
            if dilation > 0:
                dilated = maximum(maximum(top_left, top_right), maximum(bottom_left, bottom_right))
                value = fma(dilated - value, dilation, value)
            elif dilation < 0:
                eroded = minimum(minimum(top_left, top_right), minimum(bottom_left, bottom_right))
                value = fma(value - eroded, MAX_EROSION * dilation, value)
            target = raster + row * width * FLOAT32_BYTES + offset
            store(target, fma(value, level_gain, level_offset))
