"""Builds a TFLite flatbuffer, with the schema that LiteRT ships. Images are NHWC, with N = 1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from mnistlm.spec import Node, Padding

SCHEMA_VERSION = 3
FILE_IDENTIFIER = b"TFL3"
METADATA_NAME = "mnistlm"
BUFFER_ALIGNMENT = 16  # bytes, as the schema requires
MAX_CONCATENATION_INPUTS = 10  # the limit of TFLite Micro's kernel
NO_PADDING = Padding(0, 0, 0, 0)
# The operator version that introduced int8. The others are at version 1.
INT8_VERSIONS = {
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D"], 3),
    **dict.fromkeys(["ADD", "CONCATENATION", "GATHER", "MAX_POOL_2D", "MUL", "PAD"], 2),
    **dict.fromkeys(["PADV2", "SUB"], 2),
}
FLOAT_VERSIONS = {"DEPTHWISE_CONV_2D": 2}  # the version that introduced dilation


class Quantization(NamedTuple):
    """An int8 value q represents scale × (q − zero_point)."""

    scale: float
    zero_point: int


class Tensor(NamedTuple):
    """A tensor of the graph."""

    id: int  # its index in the subgraph
    shape: tuple[int, ...]
    dtype: str  # "float32", "int8" or "int32"
    quantization: Quantization | None = None


class Window(NamedTuple):
    """The geometry of a convolution or a pool. Each pair is (rows, columns)."""

    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    padding: Padding = NO_PADDING

    @classmethod
    def from_node(cls, node: Node) -> "Window":
        return cls(node.kernel, node.stride, node.dilation, node.padding)

    def compute_output_size(self, x: Tensor) -> list[int]:
        """Return [height, width] of the output for the input `x`."""
        padded_size = np.add(x.shape[1:3], self.padding[:2]) + self.padding[2:]
        return ((padded_size - self._get_extent()) // self.stride + 1).tolist()

    def has_builtin_padding(self, x: Tensor) -> bool:
        """Return whether the padding of `x` is what TFLite calls VALID or SAME."""
        size = np.array(x.shape[1:3])
        same_size = -(-size // self.stride)
        total = np.maximum((same_size - 1) * self.stride + self._get_extent() - size, 0)
        is_same = (
            self.padding[:2] == tuple(total // 2)
            and self.compute_output_size(x) == same_size.tolist()
        )
        return is_same or not any(self.padding)

    def _get_extent(self) -> np.ndarray:
        return (np.array(self.kernel) - 1) * self.dilation + 1


POINTWISE = Window()


class _AlignedBuffer(schema.BufferT):
    data: Any  # a uint8 array

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(BUFFER_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class GraphBuilder:
    """Collects the tensors and operators of one subgraph. Equal constants share a buffer."""

    def __init__(self) -> None:
        self.scope = "input"  # the prefix of new tensors' names
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._opcode_indices: dict[tuple[str, int], int] = {}  # by (name, version)
        self._buffer_indices: dict[bytes, int] = {}  # from 1: buffer 0 means no data

    @property
    def operator_names(self) -> list[str]:
        return sorted({name for name, _ in self._opcode_indices})

    def add_tensor(
        self, shape: Sequence[int], dtype: str, quantization: Quantization | None = None
    ) -> Tensor:
        """Declare a tensor without data."""
        tensor = Tensor(len(self._tensors), tuple(map(int, shape)), dtype, quantization)
        entry = schema.TensorT(
            shape=list(tensor.shape),
            type=getattr(schema.TensorType, dtype.upper()),
            name=f"{self.scope}/{tensor.id}",
        )
        if quantization:
            entry.quantization = schema.QuantizationParametersT(
                scale=[quantization.scale], zeroPoint=[quantization.zero_point]
            )
        self._tensors.append(entry)
        return tensor

    def add_constant(
        self, values: Any, dtype: str, quantization: Quantization | None = None
    ) -> Tensor:
        array = np.asarray(values).astype(np.dtype(dtype).newbyteorder("<"))
        tensor = self.add_tensor(array.shape, dtype, quantization)
        self._tensors[-1].buffer = self._add_buffer(array.tobytes())
        return tensor

    def add_per_channel_constant(
        self, values: np.ndarray, dtype: str, scales: np.ndarray, axis: int
    ) -> Tensor:
        """Add integer weights or biases, with one scale for each index of `axis`."""
        tensor = self.add_constant(values, dtype)
        self._tensors[-1].quantization = schema.QuantizationParametersT(
            scale=scales.tolist(), zeroPoint=[0] * len(scales), quantizedDimension=axis
        )
        return tensor

    def add_operator(
        self,
        name: str,
        inputs: Sequence[Tensor],
        shape: Sequence[int] | None = None,
        options: Any = None,
        quantization: Quantization | None = None,
        dtype: str | None = None,
    ) -> Tensor:
        """Append a builtin operator. By default its output is declared like its first input."""
        first = inputs[0]
        inherited_quantization = None if dtype else first.quantization
        output = self.add_tensor(
            shape or first.shape, dtype or first.dtype, quantization or inherited_quantization
        )
        versions = FLOAT_VERSIONS if first.dtype == "float32" else INT8_VERSIONS
        opcode = name, versions.get(name, 1)
        operator = schema.OperatorT(
            opcodeIndex=self._opcode_indices.setdefault(opcode, len(self._opcode_indices)),
            inputs=[tensor.id for tensor in inputs],
            outputs=[output.id],
        )
        if options is not None:
            options_name = type(options).__name__.removesuffix("T")
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, options_name)
            operator.builtinOptions = options
        self._operators.append(operator)
        return output

    def add_binary(
        self, name: str, first: Tensor, second: Tensor, quantization: Quantization | None = None
    ) -> Tensor:
        """Append ADD, SUB or MUL, with broadcasting."""
        options = getattr(schema, f"{name.capitalize()}OptionsT")()
        shape = np.broadcast_shapes(first.shape, second.shape)
        return self.add_operator(name, [first, second], shape, options, quantization)

    def add_reshape(self, x: Tensor, *shape: int) -> Tensor:
        if shape == x.shape:
            return x
        options = schema.ReshapeOptionsT(newShape=list(shape))
        return self.add_operator("RESHAPE", [x, self.add_constant(shape, "int32")], shape, options)

    def add_concatenation(self, inputs: Sequence[Tensor], axis: int = 3) -> Tensor:
        """Concatenate tensors of equal quantization."""
        if len(inputs) == 1:
            return inputs[0]
        max_count = MAX_CONCATENATION_INPUTS
        if len(inputs) > max_count:
            head = self.add_concatenation(inputs[:max_count], axis)
            return self.add_concatenation([head, *inputs[max_count:]], axis)
        shape = list(inputs[0].shape)
        shape[axis] = sum(x.shape[axis] for x in inputs)
        options = schema.ConcatenationOptionsT(axis=axis)
        return self.add_operator("CONCATENATION", inputs, shape, options)

    def add_padding(self, x: Tensor, padding: Padding, value: float, channels: int = 0) -> Tensor:
        """Pad the rows and columns, and append `channels` channels, with the stored `value`."""
        top, left, bottom, right = padding
        widths = np.array([(0, 0), (top, bottom), (left, right), (0, channels)])
        if not widths.any():
            return x
        inputs = [x, self.add_constant(widths, "int32")]
        shape = (x.shape + widths.sum(axis=1)).tolist()
        if value == _get_stored_zero(x):
            return self.add_operator("PAD", inputs, shape, schema.PadOptionsT())
        inputs.append(self.add_constant([value], x.dtype, x.quantization))
        return self.add_operator("PADV2", inputs, shape, schema.PadV2OptionsT())

    def add_max_pool(self, x: Tensor, window: Window) -> Tensor:
        if window == POINTWISE:
            return x
        if not window.has_builtin_padding(x):
            lowest = np.iinfo(np.int8).min if x.quantization else np.finfo(np.float32).min
            x = self.add_padding(x, window.padding, float(lowest))
            window = window._replace(padding=NO_PADDING)
        options = schema.Pool2DOptionsT(**_get_window_options(window))
        options.filterHeight, options.filterWidth = window.kernel
        shape = 1, *window.compute_output_size(x), x.shape[3]
        return self.add_operator("MAX_POOL_2D", [x], shape, options)

    def add_convolution(
        self,
        x: Tensor,
        weights: np.ndarray,
        bias: np.ndarray,
        window: Window = POINTWISE,
        *,
        padding_value: float | None = None,
        activation: str = "NONE",
        multipliers: np.ndarray | None = None,
        quantization: Quantization | None = None,
    ) -> Tensor:
        """Append CONV_2D, or DEPTHWISE_CONV_2D if each output channel reads one input channel.

        Args:
            weights: [output channel, input channel of its group, row, column].
            padding_value: The stored value in the padding; by default the one that represents 0.
            activation: The name of a fused activation.
            multipliers: For int8: each channel's output step per unit of its accumulator.
            quantization: For int8: that of the output.
        """
        if padding_value is None:
            padding_value = _get_stored_zero(x)
        if padding_value != _get_stored_zero(x) or not window.has_builtin_padding(x):
            x = self.add_padding(x, window.padding, padding_value)
            window = window._replace(padding=NO_PADDING)
        input_channels = x.shape[3]
        options: Any
        if weights.shape[1] == 1 and input_channels > 1:
            name = "DEPTHWISE_CONV_2D"
            options = schema.DepthwiseConv2DOptionsT(**_get_window_options(window))
            options.depthMultiplier = len(weights) // input_channels
            filters = weights.transpose(1, 2, 3, 0)
            channel_axis = 3
        else:
            name = "CONV_2D"
            options = schema.Conv2DOptionsT(**_get_window_options(window))
            filters = _expand_groups(weights, input_channels).transpose(0, 2, 3, 1)
            channel_axis = 0
        options.dilationHFactor, options.dilationWFactor = window.dilation
        options.fusedActivationFunction = getattr(schema.ActivationFunctionType, activation)
        if x.quantization and quantization and multipliers is not None:
            bias_scales = multipliers * quantization.scale
            weight_scales = bias_scales / x.quantization.scale
            constants = [
                self.add_per_channel_constant(filters, "int8", weight_scales, channel_axis),
                self.add_per_channel_constant(bias, "int32", bias_scales, 0),
            ]
        else:
            constants = [self.add_constant(values, "float32") for values in (filters, bias)]
        shape = 1, *window.compute_output_size(x), len(weights)
        return self.add_operator(name, [x, *constants], shape, options, quantization)

    def serialize(self, pixels: Tensor, logits: Tensor, metadata: bytes) -> bytes:
        """Return the file of the graph from `pixels` to `logits`."""
        self._tensors[pixels.id].name = "pixels"
        self._tensors[logits.id].name = "logits"
        metadata_entry = schema.MetadataT(METADATA_NAME, self._add_buffer(metadata))
        buffers = [_AlignedBuffer(np.frombuffer(data, np.uint8)) for data in self._buffer_indices]
        opcodes = []
        for name, version in self._opcode_indices:
            code = getattr(schema.BuiltinOperator, name)  # all below 127, so they fit the old field
            opcodes.append(
                schema.OperatorCodeT(deprecatedBuiltinCode=code, version=version, builtinCode=code)
            )
        subgraph = schema.SubGraphT(
            self._tensors, [pixels.id], [logits.id], self._operators, name="main"
        )
        model = schema.ModelT(
            version=SCHEMA_VERSION,
            operatorCodes=opcodes,
            subgraphs=[subgraph],
            buffers=[schema.BufferT(), *buffers],
            metadata=[metadata_entry],
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), FILE_IDENTIFIER)
        return bytes(builder.Output())

    def _add_buffer(self, data: bytes) -> int:
        return self._buffer_indices.setdefault(data, len(self._buffer_indices) + 1)


def _get_stored_zero(x: Tensor) -> int:
    return x.quantization.zero_point if x.quantization else 0


def _get_window_options(window: Window) -> dict[str, int]:
    padding = schema.Padding.SAME if any(window.padding) else schema.Padding.VALID
    return {"padding": padding, "strideH": window.stride[0], "strideW": window.stride[1]}


def _expand_groups(weights: np.ndarray, input_channels: int) -> np.ndarray:
    """Return block-diagonal weights over all input channels, which need no kernel for groups."""
    group_count = input_channels // weights.shape[1]
    groups = np.arange(len(weights)) // (len(weights) // group_count)
    expanded = np.zeros((len(weights), group_count, *weights.shape[1:]), weights.dtype)
    expanded[np.arange(len(weights)), groups] = weights
    return expanded.reshape(len(weights), input_channels, *weights.shape[2:])
