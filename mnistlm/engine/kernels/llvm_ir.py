"""Emitters of LLVM IR, shared by the numba intrinsics and the kernel generators."""

from llvmlite import ir
from numba.core import cgutils

from mnistlm.engine.abi import ParameterKind
from mnistlm.engine.ops import Parameter
from mnistlm.engine.target import LANES

INT8 = ir.IntType(8)
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
FLOAT32 = ir.FloatType()
FLOAT64 = ir.DoubleType()
FLOAT_VECTOR = ir.VectorType(FLOAT32, LANES)
INT_VECTOR = ir.VectorType(INT32, LANES)
BYTE_POINTER = INT8.as_pointer()
ZERO_VECTOR = FLOAT_VECTOR(None)


def define_kernel(
    module: ir.Module, name: str, parameters: tuple[Parameter, ...]
) -> tuple[ir.IRBuilder, dict[str, ir.Value]]:
    """Add an empty kernel to `module`. Return a builder at its entry, and its arguments by name."""
    types = [INT64 if kind == ParameterKind.INTEGER else BYTE_POINTER for _, kind in parameters]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), types), name)
    names = (parameter.name for parameter in parameters)
    arguments = dict(zip(names, function.args, strict=True))
    return ir.IRBuilder(function.append_basic_block()), arguments


def emit_call(
    builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: ir.Value
) -> ir.Value:
    """Call an external function or an LLVM intrinsic, declaring it on first use."""
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def emit_pointer_cast(builder: ir.IRBuilder, address: ir.Value, element_type: ir.Type) -> ir.Value:
    """Convert an int64 or a pointer to a pointer to `element_type`."""
    cast = builder.inttoptr if address.type == INT64 else builder.bitcast
    return cast(address, element_type.as_pointer())


def emit_element_address(
    builder: ir.IRBuilder, base: ir.Value, index: ir.Value, stride: ir.Value | int
) -> ir.Value:
    """Return the byte pointer `base + index * stride`."""
    stride = INT64(stride) if isinstance(stride, int) else stride
    return builder.gep(base, [builder.mul(index, stride)])


def emit_load(builder: ir.IRBuilder, address: ir.Value, value_type: ir.Type) -> ir.Value:
    return builder.load(emit_pointer_cast(builder, address, value_type), align=1)


def emit_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, emit_pointer_cast(builder, address, value.type), align=1)


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Prefetch a cache line for reading. An invalid address is harmless."""
    for_reading = INT32(0)
    into_all_levels = INT32(3)
    data_cache = INT32(1)
    pointer = emit_pointer_cast(builder, address, INT8)
    emit_call(
        builder,
        "llvm.prefetch.p0",
        ir.VoidType(),
        pointer,
        for_reading,
        into_all_levels,
        data_cache,
    )


def emit_shuffle(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, indices: list[int]) -> ir.Value:
    """Return the lanes at `indices` of the concatenation of x and y."""
    return builder.shuffle_vector(x, y, ir.Constant(ir.VectorType(INT32, len(indices)), indices))


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    vector = builder.insert_element(undefined, scalar, INT32(0))
    return emit_shuffle(builder, vector, vector, [0] * LANES)


def emit_fma(builder: ir.IRBuilder, x: ir.Value, y: ir.Value, z: ir.Value) -> ir.Value:
    """Return x · y + z, fused if the CPU has the instruction."""
    return emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOAT_VECTOR, x, y, z)


def emit_maximum(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Return the lane-wise maximum, or y where either operand is NaN."""
    return builder.select(builder.fcmp_ordered(">", x, y), x, y)


def emit_lane_swap(
    builder: ir.IRBuilder, x: ir.Value, y: ir.Value, bit: int
) -> tuple[ir.Value, ir.Value]:
    """Swap x's lanes whose index has `bit` set with y's whose index does not: a transpose stage."""
    x_indices = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
    y_indices = [index + bit for index in x_indices]
    return emit_shuffle(builder, x, y, x_indices), emit_shuffle(builder, x, y, y_indices)


def list_lane_bits() -> list[int]:
    """Return the value of each bit of a lane index: 1, 2, 4, ..., LANES / 2."""
    return [1 << level for level in range(LANES.bit_length() - 1)]


def emit_horizontal_sums(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Return the sum of each vector's lanes. Up to LANES vectors share one tree of shuffles."""
    sums = []
    for start in range(0, len(vectors), LANES):
        group = vectors[start : start + LANES]
        level = group
        for bit in list_lane_bits():
            if len(level) % 2:
                level = [*level, level[-1]]
            pairs = zip(level[::2], level[1::2], strict=True)
            level = [builder.fadd(*emit_lane_swap(builder, x, y, bit)) for x, y in pairs]
        sums += [builder.extract_element(level[0], INT32(lane)) for lane in range(len(group))]
    return sums
