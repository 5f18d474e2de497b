"""The C function of one step: loops over a kernel's tiles, activation, and any pooling."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from mnistlm.interop.c_export.arithmetic import Arithmetic
from mnistlm.interop.c_export.constants import ConstantPool, ElementReader
from mnistlm.interop.c_export.convolution import Convolution, generate_convolution_kernels
from mnistlm.interop.c_export.elementwise import KERNEL_GENERATORS, generate_copy_kernel
from mnistlm.interop.c_export.memory_planner import Buffer
from mnistlm.interop.c_export.steps import Kernel, Step
from mnistlm.interop.c_export.syntax import (
    Expression,
    Statements,
    format_block,
    format_comment,
    format_function,
    format_grid_loop,
    format_index,
    format_loop,
    format_sum,
)
from mnistlm.models.operations import Operation
from mnistlm.spec import Node
from mnistlm.utils.formatting import format_shape

# Estimated Cortex-M4 instructions for one element.
ACTIVATION_INSTRUCTIONS = 10
POOLING_INSTRUCTIONS = 7
FILL_INSTRUCTIONS = 3
TILE_LOOP_INSTRUCTIONS = 5  # for one tile


class StepGenerator:
    """Generates the constants and functions of a step, and knows their cost."""

    def __init__(
        self, step: Step, buffers: dict[str, Buffer], arithmetic: Arithmetic, max_scratch_bytes: int
    ) -> None:
        self.step = step
        self.arithmetic = arithmetic
        self.output = buffers[step.output_name]
        self.inputs = {
            "input" if len(step.input_names) == 1 else f"input{number}": buffers[name]
            for number, name in enumerate(step.input_names, 1)
        }
        nodes = arithmetic.net.nodes
        self.constants = {node.name: ConstantPool(nodes.index(node) + 1) for node in step.nodes}
        self.function_name = f"run_layer{self.constants[step.nodes[0].name].layer_number}"
        self.kernels = self._generate_kernels(max_scratch_bytes)
        self._read_untied_bias = self._add_untied_biases()
        self._read_position_gain = self._add_position_gains()
        self.scratch_bytes = max(kernel.scratch_bytes for kernel in self.kernels)
        self.functions = [self._generate_activation_function(node) for node in step.nodes]
        self.functions.append(self._generate_step_function())

    @property
    def title(self) -> str:
        """A comment that names the step's layers."""
        descriptions = []
        for node in self.step.nodes:
            number = self.constants[node.name].layer_number
            descriptions.append(
                f"Layer {number}, {node.name}: {node.layer_type}, {format_shape(node.shape)}, "
                f"{node.activation}"
            )
        return format_comment(*descriptions)

    def estimate_instructions(self) -> float:
        """Estimate the step on a Cortex-M4 at -O2."""
        pooling = self.step.pooling
        window_size = prod(pooling.node.kernel) if pooling else 1
        element_instructions = ACTIVATION_INSTRUCTIONS
        if pooling:
            element_instructions += POOLING_INSTRUCTIONS * window_size
        if pooling and self.step.operation:
            activation_count = 1 if self._pools_before_activation else window_size
            element_instructions += ACTIVATION_INSTRUCTIONS * activation_count
        total: float = element_instructions * prod(self.output.shape)
        if any(self.output.padding):
            total += FILL_INSTRUCTIONS * self.output.element_count
        for kernel in self.kernels:
            tile_count = window_size * prod(self.output.shape[1:]) / kernel.column_count
            tiles = tile_count * (kernel.tile_instructions + TILE_LOOP_INSTRUCTIONS)
            total += len(kernel.channels) * (kernel.setup_instructions + tiles)
        return total

    @property
    def _pools_before_activation(self) -> bool:
        """The maximum of the sums gives the maximum of the outputs, and needs one activation."""
        operation, pooling = self.step.operation, self.step.pooling
        if not operation or not pooling:
            return False
        return pooling.kind == "window-max" and self.arithmetic.is_monotonic(operation.node)

    def _generate_kernels(self, max_scratch_bytes: int) -> list[Kernel]:
        operation, value_type = self.step.operation, self.arithmetic.value_type
        if operation is None:
            return [generate_copy_kernel(self.inputs["input"], value_type)]
        constants = self.constants[operation.node.name]
        if operation.kind == "matrix":
            conv = Convolution(self.step, operation, self.inputs["input"], value_type)
            return generate_convolution_kernels(conv, constants, max_scratch_bytes)
        return KERNEL_GENERATORS[operation.kind](operation, self.inputs, value_type, constants)

    def _add_untied_biases(self) -> ElementReader | None:
        """Store a convolution's biases if each position has its own."""
        operation = self.step.operation
        if (
            operation
            and operation.kind == "matrix"
            and len(operation.bias) > len(operation.weights)
        ):
            return self.constants[operation.node.name].add("untied_biases", operation.bias)
        return None

    def _add_position_gains(self) -> ElementReader | None:
        """Store an average pool's gains if they depend on how much of a window is padding."""
        pooling = self.step.pooling
        if pooling and pooling.weights.ndim == 2:
            return self.constants[pooling.node.name].add("gains", pooling.weights)
        return None

    def _generate_sums(
        self, kernel: Kernel, channel: Expression, row: Expression, column: Expression
    ) -> Statements:
        """Return statements that store a tile's complete sums in `sums`."""
        statements = kernel.generate_tile(channel, row, column)
        read_bias = self._read_untied_bias
        if read_bias is None:
            return statements
        _, height, width = self.step.nodes[0].shape
        lane_stride = height * width
        if kernel.column_count > 1:
            lane_stride = self.step.pooling.node.stride[1] if self.step.pooling else 1

        def generate_addition(lane: Expression) -> Statements:
            terms = (channel, height * width), (row, width), (column, 1), (lane, lane_stride)
            return [f"sums[{lane}] += {read_bias(format_index(*terms))};"]

        return statements + format_loop("lane", range(kernel.tile_size), generate_addition)

    def _format_activation(self, node: Node, argument: str, channel: Expression) -> str:
        return f"activate{self.constants[node.name].layer_number}({argument}, {channel})"

    def _generate_activation_function(self, node: Node) -> str:
        """Return the function that maps a sum, or a pooled window, to an encoded output."""
        value_type, constants = self.arithmetic.value_type, self.constants[node.name]
        body = []
        if self.step.pooling and node is self.step.pooling.node:
            body += self._generate_pooling_affine(self.step.pooling, constants)
        body += self.arithmetic.generate_activation(node, constants)
        declarator = self._format_activation(node, f"{value_type} sum", "int32_t channel")
        return format_function(f"static INLINE {value_type} {declarator}", body)

    def _generate_pooling_affine(self, pooling: Operation, constants: ConstantPool) -> Statements:
        """Return statements that subtract the zero point from `sum`, and apply gain and bias."""
        zero_point = 0  # the copy kernel has subtracted it
        if self.step.operation:
            zero_point = self.arithmetic.get_encoding(self.step.operation.node).zero_point
        term_count = prod(pooling.node.kernel) if pooling.kind == "window-sum" else 1
        statements = []
        if zero_point:
            statements.append(f"sum -= {zero_point * term_count};")
        if pooling.weights.ndim == 1 and np.any(pooling.weights != 1):
            statements.append(f"sum *= {constants.add('gains', pooling.weights)('channel')};")
        if pooling.bias.any():
            statements.append(f"sum += {constants.add('biases', pooling.bias)('channel')};")
        return statements

    def _generate_step_function(self) -> str:
        parameters = [f"const {each.encoding.c_type} *{name}" for name, each in self.inputs.items()]
        parameters.append(f"{self.output.encoding.c_type} *output")
        if self.scratch_bytes:
            parameters.append("int16_t *scratch")
        body = self.output.generate_padding_fill("output")
        for kernel in self.kernels:
            loop = format_loop("channel", kernel.channels, partial(self._generate_channel, kernel))
            needs_scope = len(kernel.channels) == 1 and len(self.kernels) > 1
            body += format_block("/* one tile of filters */", loop) if needs_scope else loop
        signature = f"static NO_INLINE void {self.function_name}({', '.join(parameters)})"
        return format_function(signature, body)

    def _generate_channel(self, kernel: Kernel, channel: Expression) -> Statements:
        """Return the loops over the output positions of one tile of channels."""
        _, height, width = self.output.shape

        def generate_row(row: Expression) -> Statements:
            columns = range(0, width, kernel.column_count)
            generate_tile = partial(self._generate_output_tile, kernel, channel, row)
            return format_loop("column", columns, generate_tile)

        return kernel.generate_setup(channel) + format_loop("row", range(height), generate_row)

    def _generate_output_tile(
        self, kernel: Kernel, channel: Expression, row: Expression, column: Expression
    ) -> Statements:
        """Return statements that compute and store one tile of the step's output."""
        operation, pooling = self.step.operation, self.step.pooling
        last_node = self.step.nodes[-1]
        is_tiled_by_columns = kernel.column_count > 1

        def for_each_lane(generate: Callable[[Expression, Expression], str]) -> Statements:
            """Loop over the tile. `generate` takes an index into it, and that element's channel."""

            def generate_body(lane: Expression) -> Statements:
                lane_channel = format_index((channel, 1), (lane, int(not is_tiled_by_columns)))
                return [generate(lane, lane_channel)]

            return format_loop("lane", range(kernel.tile_size), generate_body)

        def format_store(lane: Expression, lane_channel: Expression) -> str:
            value = f"pooled[{lane}]" if pooling else f"sums[{lane}]"
            if self._read_position_gain:
                position = format_index((row, last_node.shape[2]), (column, 1))
                value += f" * {self._read_position_gain(position)}"
            if operation and self._pools_before_activation:
                value = self._format_activation(operation.node, value, lane_channel)
            value = self._format_activation(last_node, value, lane_channel)
            encoding = self.output.encoding
            # Scores are stored without a zero point.
            offset = encoding.zero_point - self.arithmetic.get_encoding(last_node).zero_point
            if encoding.c_type != self.arithmetic.value_type:
                value = f"({encoding.c_type}){value}"
            lane_column = format_index((column, 1), (lane, int(is_tiled_by_columns)))
            index = self.output.format_offset(lane_channel, row, lane_column)
            return f"output[{index}] = {format_sum((value, 1), constant=offset)};"

        statements = [f"{self.arithmetic.value_type} sums[{kernel.tile_size}];"]
        if pooling:
            statements += self._generate_pooling(
                pooling, kernel, (channel, row, column), for_each_lane
            )
        else:
            statements += self._generate_sums(kernel, channel, row, column)
        return statements + for_each_lane(format_store)

    def _generate_pooling(
        self,
        pooling: Operation,
        kernel: Kernel,
        position: tuple[Expression, Expression, Expression],
        for_each_lane: Callable[[Callable[[Expression, Expression], str]], Statements],
    ) -> Statements:
        """Return statements that reduce the tiles of one pooling window into `pooled`."""
        channel, row, column = position
        value_type, operation = self.arithmetic.value_type, self.step.operation
        is_max = pooling.kind == "window-max"
        initial = self.arithmetic.lowest_value if is_max else "0"

        def format_activation(lane: Expression, lane_channel: Expression) -> str:
            value = self._format_activation(self.step.nodes[0], f"sums[{lane}]", lane_channel)
            return f"sums[{lane}] = {value};"

        def format_reduction(lane: Expression, lane_channel: Expression) -> str:
            if is_max:
                return f"if (sums[{lane}] > pooled[{lane}]) pooled[{lane}] = sums[{lane}];"
            return f"pooled[{lane}] += sums[{lane}];"

        def generate_tap(dy: Expression, dx: Expression) -> Statements:
            node = pooling.node
            y = format_index((row, node.stride[0]), (dy, 1), constant=-node.padding.top)
            x = format_index((column, node.stride[1]), (dx, 1), constant=-node.padding.left)
            statements = self._generate_sums(kernel, channel, y, x)
            if operation and not self._pools_before_activation:
                statements += for_each_lane(format_activation)
            statements += for_each_lane(format_reduction)
            if not any(node.padding):
                return statements
            _, height, width = node.input_shape
            is_inside = f"{y} >= 0 && {y} < {height} && {x} >= 0 && {x} < {width}"
            return format_block(f"if ({is_inside})", statements)

        return [
            f"{value_type} pooled[{kernel.tile_size}];",
            *for_each_lane(lambda lane, lane_channel: f"pooled[{lane}] = {initial};"),
            *format_grid_loop(("dy", "dx"), pooling.node.kernel, generate_tap),
        ]
