"""Generates the input and output transforms of each `integer_winograd_matrices` tile size.

points: [point, tile, `tile_size` bytes of channels]; int16 for inputs, and int32 for outputs
image:  the int16 input or the int32 accumulators, with the channels last
tiles:  offset table [tile_count] of each tile's corner in `image`
"""

from functools import reduce

from llvmlite import ir
from numba.core import cgutils

from mnistlm.engine.abi import ParameterKind
from mnistlm.engine.integer_winograd_matrices import INTEGER_TRANSFORMS, Matrix
from mnistlm.engine.kernel_catalog import get_integer_winograd_name
from mnistlm.engine.kernels.integer_gemm import INT16_VECTOR, load_offset
from mnistlm.engine.kernels.llvm_ir import (
    INT64,
    INT_VECTOR,
    define_kernel,
    emit_element_address,
    emit_load,
    emit_store,
)
from mnistlm.engine.ops import Parameter
from mnistlm.engine.target import VECTOR_BYTES

INTEGER_NAMES = ("tile_count", "tile_size", "point_stride", "row_stride", "pixel_stride")
PARAMETERS = (
    *(Parameter(name, ParameterKind.ADDRESS) for name in ("points", "image", "tiles")),
    *(Parameter(name, ParameterKind.INTEGER) for name in INTEGER_NAMES),
)


def emit_kernels(module: ir.Module) -> dict[str, tuple[Parameter, ...]]:
    """Add the kernels to `module`, and return their parameters by name."""
    names = [
        _emit_kernel(module, operand, tile_side)
        for operand in ("input", "output")
        for tile_side in INTEGER_TRANSFORMS
    ]
    return dict.fromkeys(names, PARAMETERS)


def _emit_kernel(module: ir.Module, operand: str, tile_side: int) -> str:
    name = get_integer_winograd_name(operand, tile_side)
    builder, arguments = define_kernel(module, name, PARAMETERS)
    transforms = INTEGER_TRANSFORMS[tile_side]
    point_row_stride = builder.mul(arguments["point_stride"], INT64(len(transforms.input)))
    channel_range = INT64(0), arguments["tile_size"], INT64(VECTOR_BYTES)
    with (
        cgutils.for_range(builder, arguments["tile_count"]) as tile,
        cgutils.for_range_slice(builder, *channel_range) as (channel_offset, _),
    ):
        tile_offset = load_offset(builder, arguments["tiles"], tile.index)
        corner = builder.gep(arguments["image"], [builder.add(tile_offset, channel_offset)])
        first_point = builder.gep(arguments["points"], [channel_offset])
        first_point = emit_element_address(builder, first_point, tile.index, arguments["tile_size"])
        pixels = _Grid(builder, corner, arguments["row_stride"], arguments["pixel_stride"])
        points = _Grid(builder, first_point, point_row_stride, arguments["point_stride"])
        if operand == "input":
            _emit_transform(points, pixels, transforms.input, INT16_VECTOR)
        else:
            scaling = transforms.odd_factor_inverse, transforms.shift
            _emit_transform(pixels, points, transforms.output, INT_VECTOR, *scaling)
    builder.ret_void()
    return name


class _Grid:
    """Addresses [row, column] of vectors."""

    def __init__(
        self, builder: ir.IRBuilder, start: ir.Value, row_stride: ir.Value, column_stride: ir.Value
    ) -> None:
        self.builder = builder
        self._start = start
        self._strides = row_stride, column_stride

    def emit_address(self, row: int, column: int) -> ir.Value:
        row_start = emit_element_address(self.builder, self._start, INT64(row), self._strides[0])
        return emit_element_address(self.builder, row_start, INT64(column), self._strides[1])


def _emit_transform(
    target: _Grid, source: _Grid, matrix: Matrix, vector: ir.Type, factor: int = 1, shift: int = 0
) -> None:
    """Emit target = (matrix · source · matrixᵀ × factor) >> shift."""
    builder = target.builder
    indices = range(len(matrix[0]))
    rows = []
    for row in indices:
        values = [emit_load(builder, source.emit_address(row, index), vector) for index in indices]
        rows.append([_emit_dot(builder, coefficients, values) for coefficients in matrix])
    for column, column_values in enumerate(zip(*rows, strict=True)):
        for row, coefficients in enumerate(matrix):
            total = _emit_dot(builder, coefficients, list(column_values))
            total = builder.ashr(builder.mul(total, vector(factor)), vector(shift))
            emit_store(builder, target.emit_address(row, column), total)


def _emit_dot(
    builder: ir.IRBuilder, coefficients: tuple[int, ...], values: list[ir.Value]
) -> ir.Value:
    """The optimizer turns the multiplications by small constants into shifts and subtractions."""
    pairs = zip(coefficients, values, strict=True)
    terms = [builder.mul(value, value.type(factor)) for factor, value in pairs if factor]
    return reduce(builder.add, terms)
