"""Explicit SIMD vectors and raw memory access for numba, and the decorators that define kernels.

`FloatVector` and `IntVector` hold LANES float32 or int32 values. They support Python's operators,
with `>>` as a logical shift, and a scalar operand is broadcast.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from mnistlm.engine import abi
from mnistlm.engine.kernels.llvm_ir import (
    FLOAT32,
    FLOAT64,
    FLOAT_VECTOR,
    INT8,
    INT32,
    INT64,
    INT_VECTOR,
    ZERO_VECTOR,
    emit_broadcast,
    emit_call,
    emit_fma,
    emit_horizontal_sums,
    emit_lane_swap,
    emit_load,
    emit_maximum,
    emit_pointer_cast,
    emit_prefetch,
    emit_store,
    list_lane_bits,
)
from mnistlm.engine.target import LANES

# These types exist only inside compiled code.
FloatVector: TypeAlias = Any
IntVector: TypeAlias = Any
Pointer: TypeAlias = Any  # to scalars, and indexed like a C array

KERNELS_BY_MODULE: dict[str, list[Callable[..., None]]] = defaultdict(list)
# Without allocation or exceptions, the object code does not depend on numba's runtime.
NUMBA_OPTIONS: dict[str, Any] = {"forceinline": True, "error_model": "numpy", "_nrt": False}
_INLINE_OPTIONS: dict[str, Any] = {**NUMBA_OPTIONS, "no_cpython_wrapper": True}

inline: Any = njit(**_INLINE_OPTIONS)  # decorates a helper function that kernels call


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Register a function of int64 arguments as a kernel. Its annotations are its signature."""
    KERNELS_BY_MODULE[function.__module__].append(function)
    return function


class VectorType(types.Type):
    """The numba type of a SIMD vector."""

    def __init__(self, element_type: types.Type, llvm_type: ir.Type) -> None:
        self.element_type = element_type
        self.llvm_type = llvm_type
        super().__init__(f"vector_of_{element_type}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


float_vector = VectorType(types.float32, FLOAT_VECTOR)
int_vector = VectorType(types.int32, INT_VECTOR)
address_type = types.int64


def define_intrinsic(
    return_type: types.Type, *parameter_types: types.Type
) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes `emit(builder, *values)` callable from kernels.

    Each argument is cast, or broadcast, to its parameter's type.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def infer_signature(typing_context: Any, *argument_types: Any) -> Any:
            def lower(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
                values = cgutils.unpack_tuple(builder, packed[0], len(argument_types))
                triples = zip(values, argument_types, parameter_types, strict=True)
                arguments = [_convert_value(context, builder, *triple) for triple in triples]
                result = emit(builder, *arguments)
                return context.get_dummy_value() if return_type is types.none else result

            return return_type(types.StarArgTuple(argument_types)), lower

        infer_signature.__name__ = emit.__name__
        return intrinsic(infer_signature)

    return decorate


def _convert_value(
    context: Any, builder: ir.IRBuilder, value: ir.Value, source_type: Any, target_type: Any
) -> ir.Value:
    if isinstance(target_type, VectorType) and not isinstance(source_type, VectorType):
        scalar = context.cast(builder, value, source_type, target_type.element_type)
        return emit_broadcast(builder, scalar)
    return context.cast(builder, value, source_type, target_type)


def _define_vector_operator(function: Any, instructions: dict[VectorType, str]) -> None:
    """Overload a binary operator, given the name of its LLVM instruction for each vector type."""

    def infer_result_type(x: Any, y: Any) -> VectorType | None:
        return next((operand for operand in (x, y) if isinstance(operand, VectorType)), None)

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        result_type = signature.return_type
        x, y = (
            _convert_value(context, builder, operand, operand_type, result_type)
            for operand, operand_type in zip(operands, signature.args, strict=True)
        )
        return getattr(builder, instructions[result_type])(x, y)

    type_callable(function)(lambda context: infer_result_type)
    lower_builtin(function, VectorType, VectorType)(lower)
    lower_builtin(function, VectorType, types.Number)(lower)
    lower_builtin(function, types.Number, VectorType)(lower)


_define_vector_operator(operator.add, {float_vector: "fadd", int_vector: "add"})
_define_vector_operator(operator.sub, {float_vector: "fsub", int_vector: "sub"})
_define_vector_operator(operator.mul, {float_vector: "fmul", int_vector: "mul"})
_define_vector_operator(operator.truediv, {float_vector: "fdiv"})
_define_vector_operator(operator.and_, {int_vector: "and_"})
_define_vector_operator(operator.xor, {int_vector: "xor"})
_define_vector_operator(operator.lshift, {int_vector: "shl"})
_define_vector_operator(operator.rshift, {int_vector: "lshr"})


# Memory access.


def _define_pointer_cast(element_type: types.Type, llvm_type: ir.Type) -> Any:
    @define_intrinsic(types.CPointer(element_type), address_type)
    def cast(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return emit_pointer_cast(builder, address, llvm_type)

    return cast


# Each converts an address to a Pointer.
as_uint8 = _define_pointer_cast(types.uint8, INT8)
as_int16 = _define_pointer_cast(types.int16, ir.IntType(16))
as_int32 = _define_pointer_cast(types.int32, INT32)
as_int64 = _define_pointer_cast(types.int64, INT64)
as_float32 = _define_pointer_cast(types.float32, FLOAT32)
as_float64 = _define_pointer_cast(types.float64, FLOAT64)

store = define_intrinsic(types.none, address_type, float_vector)(emit_store)
store_ints = define_intrinsic(types.none, address_type, int_vector)(emit_store)
prefetch = define_intrinsic(types.none, address_type)(emit_prefetch)


@define_intrinsic(float_vector, address_type)
def load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return emit_load(builder, address, FLOAT_VECTOR)


@define_intrinsic(int_vector, address_type)
def load_ints(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return emit_load(builder, address, INT_VECTOR)


@define_intrinsic(int_vector, address_type)
def load_bytes(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Load LANES uint8 values, and widen them to int32."""
    return builder.zext(emit_load(builder, address, ir.VectorType(INT8, LANES)), INT_VECTOR)


@define_intrinsic(int_vector, address_type, int_vector)
def gather_ints(builder: ir.IRBuilder, address: ir.Value, indices: ir.Value) -> ir.Value:
    """Load the elements at `indices` of an int32 array.

    It uses scalar loads: gather instructions are no faster on AMD, or on Intel since Downfall.
    """
    base = emit_pointer_cast(builder, address, INT32)
    result = INT_VECTOR(ir.Undefined)
    for lane in range(LANES):
        index = builder.zext(builder.extract_element(indices, INT32(lane)), INT64)
        element = builder.load(builder.gep(base, [index]))
        result = builder.insert_element(result, element, INT32(lane))
    return result


@define_intrinsic(types.none, address_type, address_type, types.int64)
def copy_bytes(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    target_pointer = emit_pointer_cast(builder, target, INT8)
    source_pointer = emit_pointer_cast(builder, source, INT8)
    cgutils.raw_memcpy(builder, target_pointer, source_pointer, size, 1)


@define_intrinsic(types.none, address_type, types.int64, address_type, types.int64)
def transpose_square(
    builder: ir.IRBuilder,
    target: ir.Value,
    target_stride: ir.Value,
    source: ir.Value,
    source_stride: ir.Value,
) -> None:
    """Transpose a LANES × LANES matrix whose rows are vectors."""

    def get_row_address(base: ir.Value, stride: ir.Value, row: int) -> ir.Value:
        return builder.add(base, builder.mul(stride, INT64(row)))

    rows = [
        emit_load(builder, get_row_address(source, source_stride, row), FLOAT_VECTOR)
        for row in range(LANES)
    ]
    for bit in list_lane_bits():
        for row in range(LANES):
            if not row & bit:
                rows[row], rows[row + bit] = emit_lane_swap(
                    builder, rows[row], rows[row + bit], bit
                )
    for row, vector in enumerate(rows):
        emit_store(builder, get_row_address(target, target_stride, row), vector)


@inline
def load_pair(table: int, index: int) -> tuple[int, int]:
    """Return row `index` of an int32 table with two columns."""
    return as_int32(table)[2 * index], as_int32(table)[2 * index + 1]


@inline
def get_record(records: int, sample: int) -> Pointer:
    """Return one sample's record, whose fields are `abi.RECORD_*`."""
    return as_int64(records + sample * abi.RECORD_BYTES)


# Arithmetic.

fma = define_intrinsic(float_vector, float_vector, float_vector, float_vector)(emit_fma)
maximum = define_intrinsic(float_vector, float_vector, float_vector)(emit_maximum)


@define_intrinsic(float_vector, float_vector)
def splat(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    """Return a vector with `scalar` in every lane. The argument's conversion does the work."""
    return scalar


@define_intrinsic(float_vector, int_vector)
def to_floats(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.sitofp(x, FLOAT_VECTOR)


@define_intrinsic(int_vector, float_vector)
def to_ints(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Convert, rounding toward zero."""
    return builder.fptosi(x, INT_VECTOR)


@define_intrinsic(float_vector, int_vector)
def bitcast_to_floats(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.bitcast(bits, FLOAT_VECTOR)


@define_intrinsic(types.float32, float_vector)
def sum_lanes(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return emit_horizontal_sums(builder, [x])[0]


@define_intrinsic(float_vector, float_vector)
def sqrt(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return emit_call(builder, f"llvm.sqrt.v{LANES}f32", FLOAT_VECTOR, x)


@define_intrinsic(float_vector, float_vector, float_vector, float_vector, float_vector)
def select_if_greater(
    builder: ir.IRBuilder, x: ir.Value, y: ir.Value, if_true: ir.Value, if_false: ir.Value
) -> ir.Value:
    """Return `if_true if x > y else if_false` in each lane."""
    return builder.select(builder.fcmp_ordered(">", x, y), if_true, if_false)


@define_intrinsic(float_vector, float_vector, float_vector, float_vector)
def select_if_equal(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, if_true: ir.Value) -> ir.Value:
    """Return `if_true if x == y else 0` in each lane."""
    return builder.select(builder.fcmp_ordered("==", x, y), if_true, ZERO_VECTOR)


@inline
def minimum(x: FloatVector, y: FloatVector) -> FloatVector:
    """Return the lane-wise minimum; like `maximum`, y where either operand is NaN."""
    return select_if_greater(y, x, x, y)


@inline
def get_relu_bound(fuse_relu: int) -> FloatVector:
    """Return the bound for which `maximum(bound, x)` is a ReLU if `fuse_relu`, and otherwise x."""
    return splat(0.0 if fuse_relu else -math.inf)


@inline
def round_up_to_lanes(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES
