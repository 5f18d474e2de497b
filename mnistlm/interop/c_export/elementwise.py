"""Kernels that compute one unit at a time: copies, merge layers, and explicit connections."""

from collections.abc import Callable
from itertools import accumulate
from math import prod

import numpy as np

from mnistlm.interop.c_export.constants import ConstantPool
from mnistlm.interop.c_export.memory_planner import Buffer
from mnistlm.interop.c_export.steps import Kernel
from mnistlm.interop.c_export.syntax import (
    Expression,
    Statements,
    format_block,
    format_index,
    format_sum,
)
from mnistlm.models.operations import Operation, OperationKind

Inputs = dict[str, Buffer]  # by the name of the C parameter
# Estimated Cortex-M4 instructions.
LOAD_INSTRUCTIONS = 3  # to load and scale one element
LINK_INSTRUCTIONS = 8


def generate_copy_kernel(buffer: Buffer, value_type: str) -> Kernel:
    """Return the kernel that feeds pooling which is not fused with another layer."""

    def generate_tile(channel: Expression, row: Expression, column: Expression) -> Statements:
        return [f"sums[0] = {_format_value('input', buffer, value_type, (channel, row, column))};"]

    return Kernel(range(buffer.shape[0]), generate_tile, 1)


def _format_value(
    name: str, buffer: Buffer, value_type: str, position: tuple[Expression, Expression, Expression]
) -> str:
    """Return an element at (channel, row, column), less its zero point. 1×1 maps broadcast."""
    channel, row, column = position
    if buffer.shape[1:] == (1, 1):
        row = column = 0
    element = f"({value_type}){name}[{buffer.format_offset(channel, row, column)}]"
    zero_point = buffer.encoding.zero_point
    return f"({element} - {zero_point})" if zero_point else element


def _generate_sum_kernels(
    operation: Operation, inputs: Inputs, value_type: str, constants: ConstantPool
) -> list[Kernel]:
    def generate_tile(channel: Expression, row: Expression, column: Expression) -> Statements:
        statements = ["sums[0] = 0;"]
        for (name, buffer), gain in zip(inputs.items(), operation.weights.tolist(), strict=True):
            value = _format_value(name, buffer, value_type, (channel, row, column))
            statements.append(f"sums[0] += {format_sum((value, gain))};")
        return statements

    return [Kernel(range(operation.node.shape[0]), generate_tile, LOAD_INSTRUCTIONS * len(inputs))]


def _generate_product_kernels(
    operation: Operation, inputs: Inputs, value_type: str, constants: ConstantPool
) -> list[Kernel]:
    def generate_tile(channel: Expression, row: Expression, column: Expression) -> Statements:
        first, second = (
            _format_value(name, buffer, value_type, (channel, row, column))
            for name, buffer in inputs.items()
        )
        return [f"sums[0] = {first} * {second};"]

    return [Kernel(range(operation.node.shape[0]), generate_tile, 2 * LOAD_INSTRUCTIONS)]


def _generate_concat_kernels(
    operation: Operation, inputs: Inputs, value_type: str, constants: ConstantPool
) -> list[Kernel]:
    """Return a kernel for each input's range of channels."""

    def generate_kernel(name: str, first_channel: int, gain: float) -> Kernel:
        def generate_tile(channel: Expression, row: Expression, column: Expression) -> Statements:
            input_channel = format_index((channel, 1), constant=-first_channel)
            value = _format_value(name, inputs[name], value_type, (input_channel, row, column))
            return [f"sums[0] = {format_sum((value, gain))};"]

        channels = range(first_channel, first_channel + inputs[name].shape[0])
        return Kernel(channels, generate_tile, LOAD_INSTRUCTIONS)

    first_channels = accumulate((buffer.shape[0] for buffer in inputs.values()), initial=0)
    return list(map(generate_kernel, inputs, first_channels, operation.weights.tolist()))


def _generate_links_kernels(
    operation: Operation, inputs: Inputs, value_type: str, constants: ConstantPool
) -> list[Kernel]:
    node, buffer = operation.node, inputs["input"]
    unit_count = prod(node.shape)
    units, sources, weight_indices = np.asarray(operation.links).T
    coordinates = np.stack(np.unravel_index(sources, node.input_shape), axis=1)
    offsets = coordinates @ buffer.strides + int(buffer.format_offset(0, 0, 0))
    weight_sums = np.bincount(units, operation.weights[weight_indices], unit_count)
    biases = operation.bias - buffer.encoding.zero_point * weight_sums
    read_bias = constants.add("biases", biases.astype(operation.weights.dtype))
    read_start = constants.add("starts", np.searchsorted(units, np.arange(unit_count + 1)))
    read_offset = constants.add("offsets", offsets)
    used_indices, shared_indices = np.unique(weight_indices, return_inverse=True)
    if len(used_indices) < len(weight_indices):  # some links share a weight
        weight_index = constants.add("weight_indices", shared_indices, allow_packing=True)("i")
        stored_weights = operation.weights[used_indices]
    else:
        weight_index = "i"
        stored_weights = operation.weights[weight_indices]
    weight = constants.add("weights", stored_weights, allow_packing=True)(weight_index)
    _, height, width = node.shape

    def generate_tile(channel: Expression, row: Expression, column: Expression) -> Statements:
        unit = format_index((channel, height * width), (row, width), (column, 1))
        stop = read_start(format_index((unit, 1), constant=1))
        head = f"for (int32_t i = {read_start(unit)}; i < {stop}; i++)"
        product = f"sums[0] += {weight} * ({value_type})input[{read_offset('i')}];"
        return [f"sums[0] = {read_bias(unit)};", *format_block(head, [product])]

    return [
        Kernel(range(node.shape[0]), generate_tile, LINK_INSTRUCTIONS * len(units) / unit_count)
    ]


KernelGenerator = Callable[[Operation, Inputs, str, ConstantPool], list[Kernel]]
KERNEL_GENERATORS: dict[OperationKind, KernelGenerator] = {
    "concat": _generate_concat_kernels,
    "links": _generate_links_kernels,
    "product": _generate_product_kernels,
    "sum": _generate_sum_kernels,
}
