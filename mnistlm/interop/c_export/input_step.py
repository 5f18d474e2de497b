"""The C function that fills the input buffer: it pads, deslants and scales the pixels."""

from mnistlm.interop.c_export.arithmetic import Arithmetic
from mnistlm.interop.c_export.memory_planner import Buffer
from mnistlm.interop.c_export.syntax import (
    Expression,
    Statements,
    format_block,
    format_function,
    format_index,
    format_loop,
    format_sum,
)

FUNCTION_NAME = "load_input"
INSTRUCTIONS_PER_ELEMENT = 6  # an estimate for a Cortex-M4


def generate_input_functions(
    image_size: tuple[int, int], buffer: Buffer, arithmetic: Arithmetic
) -> list[str]:
    """Return FUNCTION_NAME's definition, after that of any function which it calls."""
    net = arithmetic.net
    c_type = buffer.encoding.c_type
    functions = []
    body = buffer.generate_padding_fill("output")
    if net.spec.input.deslant:
        functions.append(_generate_pixel_accessor(image_size, arithmetic))
        store = f"output[{buffer.format_offset(0, 'row', 'column')}]"
        store += f" = ({c_type})({arithmetic.format_input_element('pixel')});"
        body += _generate_moments(arithmetic) + arithmetic.generate_slant()
        body += _format_pixel_loop(net.input_size, [*arithmetic.generate_shear(), store])
    else:
        if net.input_size != image_size:
            body += _generate_row_copies(net.input_size, (0, 0), buffer, arithmetic, False)
        offset = net.get_image_offset(image_size)
        body += _generate_row_copies(image_size, offset, buffer, arithmetic, True)
    signature = f"static void {FUNCTION_NAME}(const uint8_t *pixels, {c_type} *output)"
    return [*functions, format_function(signature, body)]


def _generate_row_copies(
    size: tuple[int, int],
    offset: tuple[int, int],
    buffer: Buffer,
    arithmetic: Arithmetic,
    reads_pixels: bool,
) -> Statements:
    """Fill a rectangle of the buffer at `offset` with the image, or else with background."""
    row_length = size[1] * buffer.shape[0]

    def generate_row(row: Expression) -> Statements:
        def generate_element(index: Expression) -> Statements:
            pixel = f"pixels[{format_sum((row, row_length), (index, 1))}]" if reads_pixels else "0"
            value = arithmetic.format_input_element(pixel)
            target = buffer.format_offset(index, format_index((row, 1), (offset[0], 1)), offset[1])
            return [f"output[{target}] = ({buffer.encoding.c_type})({value});"]

        return format_loop("i", range(row_length), generate_element)

    return format_loop("row", range(size[0]), generate_row)


def _generate_pixel_accessor(image_size: tuple[int, int], arithmetic: Arithmetic) -> str:
    """Return `get_pixel`, which takes coordinates of the network's input and pads with 0."""
    height, width = image_size
    top, left = arithmetic.net.get_image_offset(image_size)
    body = [
        f"row -= {top};",
        f"column -= {left};",
        f"if (row < 0 || row >= {height} || column < 0 || column >= {width}) return 0;",
        f"return pixels[row * {width} + column];",
    ]
    signature = "static int32_t get_pixel(const uint8_t *pixels, int32_t row, int32_t column)"
    return format_function(signature, body)


def _generate_moments(arithmetic: Arithmetic) -> Statements:
    """Return statements that define the image's centroid, `variance` in y, and `covariance`."""
    size, moment_type = arithmetic.net.input_size, arithmetic.moment_type
    y = arithmetic.format_coordinate("row")
    x = arithmetic.format_coordinate("column")
    load = f"{moment_type} pixel = ({moment_type})get_pixel(pixels, row, column);"
    first_moments = ["mass += pixel;", f"center_y += pixel * {y};", f"center_x += pixel * {x};"]
    second_moments = [
        f"variance += pixel * ({y} - center_y) * ({y} - center_y);",
        f"covariance += pixel * ({y} - center_y) * ({x} - center_x);",
    ]
    return [
        f"{moment_type} mass = 0, center_y = 0, center_x = 0, variance = 0, covariance = 0;",
        *_format_pixel_loop(size, [load, *first_moments]),
        "mass = mass > 0 ? mass : 1;",
        "center_y /= mass;",
        "center_x /= mass;",
        *_format_pixel_loop(size, [load, *second_moments]),
        "variance /= mass;",
        "covariance /= mass;",
    ]


def _format_pixel_loop(size: tuple[int, int], body: Statements) -> Statements:
    columns = format_block(f"for (int32_t column = 0; column < {size[1]}; column++)", body)
    return format_block(f"for (int32_t row = 0; row < {size[0]}; row++)", columns)
