"""Generates Winograd's transforms for each tile size. `winograd_matrices.py` has the matrices.

A kernel computes L·X·Lᵀ for `channel_count` × `tile_count` square tiles X of vectors. A "to_points"
kernel goes from the spatial domain to the n × n interpolation points, and a "to_spatial" kernel is
its transpose. The byte offsets of element (row, column) of a tile are:

    in `spatial`:  channel · spatial_channel_stride + table[tile, row, column]
    in `points`:   (row · n + column) · point_stride + channel · points_channel_stride
                   + tile · VECTOR_BYTES

A negative entry of the offset table is outside the feature map: it reads as zero and is not
written, which implements padding and partial tiles at no cost.

The input transform's "to_spatial" kernel adds to `spatial`, since input tiles overlap. The other
"to_spatial" kernels overwrite it, and apply a ReLU if `fuse_relu`.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from mnistlm.engine.abi import INT32_BYTES, ParameterKind
from mnistlm.engine.kernel_catalog import WinogradKernel, list_winograd_kernels
from mnistlm.engine.kernels.llvm_ir import (
    BYTE_POINTER,
    FLOAT_VECTOR,
    INT32,
    INT64,
    ZERO_VECTOR,
    define_kernel,
    emit_element_address,
    emit_fma,
    emit_load,
    emit_maximum,
    emit_prefetch,
    emit_store,
)
from mnistlm.engine.ops import Parameter
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.engine.winograd_matrices import (
    make_filter_matrix,
    make_input_matrix,
    make_output_matrix,
)

PARAMETERS = (
    Parameter("points", ParameterKind.ADDRESS),
    Parameter("spatial", ParameterKind.ADDRESS),
    Parameter("table", ParameterKind.ADDRESS),
    Parameter("tile_count", ParameterKind.INTEGER),
    Parameter("channel_count", ParameterKind.INTEGER),
    Parameter("spatial_channel_stride", ParameterKind.INTEGER),
    Parameter("points_channel_stride", ParameterKind.INTEGER),
    Parameter("point_stride", ParameterKind.INTEGER),
    Parameter("fuse_relu", ParameterKind.INTEGER),
)
ZERO_TOLERANCE = 1e-12  # a smaller matrix entry is a rounding error

LoadElement = Callable[[ir.Value, ir.Value], ir.Value]  # (row, column) -> vector
StoreElement = Callable[[ir.Value, ir.Value, ir.Value], None]  # (row, column, vector)


def emit_kernels(module: ir.Module) -> dict[str, tuple[Parameter, ...]]:
    """Add every transform to `module`, and return their parameters by name."""
    kernels = list_winograd_kernels()
    for kernel in kernels.values():
        TransformEmitter(module, kernel).emit_body()
    return dict.fromkeys(kernels, PARAMETERS)


def make_transform_matrix(kernel: WinogradKernel) -> np.ndarray:
    """Return the kernel's L, of shape [output side, input side]."""
    if kernel.operand == "input":
        matrix = make_input_matrix(kernel.transformed_size)
    elif kernel.operand == "output":
        matrix = make_output_matrix(kernel.spatial_size, kernel.transformed_size)
    else:
        matrix = make_filter_matrix(kernel.spatial_size, kernel.transformed_size)
    return matrix if kernel.direction == "to_points" else matrix.T


class TransformEmitter:
    """Emits the LLVM IR of one kernel."""

    # Pointers to the current tile, which `emit_body` sets inside its loops.
    _spatial: ir.Value
    _points: ir.Value
    _table: ir.Value

    def __init__(self, module: ir.Module, kernel: WinogradKernel) -> None:
        self.kernel = kernel
        self.matrix = make_transform_matrix(kernel)
        self.builder, self.arguments = define_kernel(module, kernel.name, PARAMETERS)
        self._intermediate = self._allocate_vectors(self.matrix.size)  # X·Lᵀ
        self._outside = self._allocate_vectors(1)  # stands in for every element outside the map
        emit_store(self.builder, self._outside, ZERO_VECTOR)
        fuse_relu = self.builder.icmp_signed("!=", self.arguments["fuse_relu"], INT64(0))
        self._lower_bound = self.builder.select(
            fuse_relu, make_constant_vector(0), make_constant_vector(-np.inf)
        )

    def emit_body(self) -> None:
        builder = self.builder
        arguments = self.arguments
        table_stride = self.kernel.spatial_size**2 * INT32_BYTES
        with (
            cgutils.for_range(builder, arguments["channel_count"]) as channel,
            cgutils.for_range(builder, arguments["tile_count"]) as tile,
        ):
            self._spatial = emit_element_address(
                builder, arguments["spatial"], channel.index, arguments["spatial_channel_stride"]
            )
            channel_points = emit_element_address(
                builder, arguments["points"], channel.index, arguments["points_channel_stride"]
            )
            self._points = emit_element_address(builder, channel_points, tile.index, VECTOR_BYTES)
            self._table = emit_element_address(
                builder, arguments["table"], tile.index, table_stride
            )
            if self.kernel.direction == "to_points":
                self._transform_tile(self._load_spatial, self._store_point)
            else:
                self._transform_tile(self._load_point, self._store_spatial)
        builder.ret_void()

    def _allocate_vectors(self, count: int) -> ir.Value:
        memory = self.builder.alloca(FLOAT_VECTOR, count)
        memory.align = VECTOR_BYTES
        return self.builder.bitcast(memory, BYTE_POINTER)

    def _transform_tile(self, load_input: LoadElement, store_output: StoreElement) -> None:
        """Transform each row of the tile, and then each column of the result."""
        builder = self.builder
        output_side, input_side = self.matrix.shape

        def get_intermediate_address(row: ir.Value, column: ir.Value) -> ir.Value:
            index = self._flatten_index(row, column, output_side)
            return emit_element_address(builder, self._intermediate, index, VECTOR_BYTES)

        with cgutils.for_range(builder, INT64(input_side)) as loop:
            inputs = [load_input(loop.index, INT64(column)) for column in range(input_side)]
            for column, value in enumerate(emit_matrix_product(builder, self.matrix, inputs)):
                emit_store(builder, get_intermediate_address(loop.index, INT64(column)), value)
        with cgutils.for_range(builder, INT64(output_side)) as loop:
            inputs = [
                emit_load(builder, get_intermediate_address(INT64(row), loop.index), FLOAT_VECTOR)
                for row in range(input_side)
            ]
            for row, value in enumerate(emit_matrix_product(builder, self.matrix, inputs)):
                store_output(INT64(row), loop.index, value)

    def _flatten_index(self, row: ir.Value, column: ir.Value, width: int) -> ir.Value:
        return self.builder.add(self.builder.mul(row, INT64(width)), column)

    def _get_point_address(self, row: ir.Value, column: ir.Value) -> ir.Value:
        index = self._flatten_index(row, column, self.kernel.transformed_size)
        return emit_element_address(
            self.builder, self._points, index, self.arguments["point_stride"]
        )

    def _get_spatial_address(self, row: ir.Value, column: ir.Value) -> ir.Value:
        """Return an element's address, and prefetch the same element of the next channel."""
        builder = self.builder
        index = self._flatten_index(row, column, self.kernel.spatial_size)
        entry = emit_element_address(builder, self._table, index, INT32_BYTES)
        offset = builder.sext(emit_load(builder, entry, INT32), INT64)
        is_outside = builder.icmp_signed("<", offset, INT64(0))
        address = builder.select(is_outside, self._outside, builder.gep(self._spatial, [offset]))
        emit_prefetch(builder, builder.gep(address, [self.arguments["spatial_channel_stride"]]))
        return address

    def _load_point(self, row: ir.Value, column: ir.Value) -> ir.Value:
        return emit_load(self.builder, self._get_point_address(row, column), FLOAT_VECTOR)

    def _store_point(self, row: ir.Value, column: ir.Value, value: ir.Value) -> None:
        emit_store(self.builder, self._get_point_address(row, column), value)

    def _load_spatial(self, row: ir.Value, column: ir.Value) -> ir.Value:
        return emit_load(self.builder, self._get_spatial_address(row, column), FLOAT_VECTOR)

    def _store_spatial(self, row: ir.Value, column: ir.Value, value: ir.Value) -> None:
        builder = self.builder
        address = self._get_spatial_address(row, column)
        if self.kernel.operand == "input":
            value = builder.fadd(emit_load(builder, address, FLOAT_VECTOR), value)
        else:
            value = emit_maximum(builder, self._lower_bound, value)  # keeps a NaN
        emit_store(builder, address, value)


def make_constant_vector(value: float) -> ir.Constant:
    return ir.Constant(FLOAT_VECTOR, [float(np.float32(value))] * LANES)


def emit_matrix_product(
    builder: ir.IRBuilder, matrix: np.ndarray, inputs: list[ir.Value]
) -> list[ir.Value]:
    """Return `matrix @ inputs` for a constant matrix, sharing work between the points p and −p."""
    matrix = matrix.copy()
    inputs = list(inputs)
    # Two mirrored columns become one that takes the inputs' sum and one that takes the difference.
    for first, second in _find_mirrored_rows(matrix.T):
        total = builder.fadd(inputs[first], inputs[second])
        difference = builder.fsub(inputs[first], inputs[second])
        inputs[first] = total
        inputs[second] = difference
        matrix[:, [first, second]] = matrix[:, [first, second]] @ [[0.5, 0.5], [0.5, -0.5]]
    # Two mirrored rows are the sum and the difference of the same even and odd parts.
    outputs: dict[int, ir.Value] = {}
    for first, second in _find_mirrored_rows(matrix):
        even = _emit_weighted_sum(builder, (matrix[first] + matrix[second]) / 2, inputs)
        odd = _emit_weighted_sum(builder, (matrix[first] - matrix[second]) / 2, inputs)
        outputs[first] = builder.fadd(even, odd)
        outputs[second] = builder.fsub(even, odd)
    for index, row in enumerate(matrix):
        if index not in outputs:
            outputs[index] = _emit_weighted_sum(builder, row, inputs)
    return [outputs[index] for index in range(len(matrix))]


def _find_mirrored_rows(matrix: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs (1, 2), (3, 4), ... of rows that differ only in signs, with over 2 terms."""
    mirrors_next = np.isclose(abs(matrix[:-1]), abs(matrix[1:])).all(axis=1)
    return [
        (index, index + 1)
        for index in range(1, len(mirrors_next), 2)
        if mirrors_next[index] and np.count_nonzero(matrix[index]) > 2
    ]


def _emit_weighted_sum(
    builder: ir.IRBuilder, weights: np.ndarray, inputs: list[ir.Value]
) -> ir.Value:
    """Return Σ weight · input for constant weights, with no multiplication by 0 or ±1."""
    terms = [
        (weight, value)
        for weight, value in zip(weights, inputs, strict=True)
        if abs(weight) > ZERO_TOLERANCE
    ]
    terms.sort(key=lambda term: term[0] != 1)  # a first weight of 1 saves a multiplication
    first_weight, total = terms[0]
    if first_weight != 1:
        total = builder.fmul(total, make_constant_vector(first_weight))
    for weight, value in terms[1:]:
        if weight == 1:
            total = builder.fadd(total, value)
        elif weight == -1:
            total = builder.fsub(total, value)
        else:
            total = emit_fma(builder, value, make_constant_vector(weight), total)
    return total
