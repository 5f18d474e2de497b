"""Compiles a quantized network, from uint8 images to result rows.

A result row holds the float32 scores, then the int32 outputs of the last layer. If that is an rbf
layer, its int32 inputs follow.
"""

from dataclasses import replace
from math import prod

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import INT16_BYTES, INT32_BYTES
from mnistlm.engine.compiler.integer.ir import (
    IntegerLayerSpec,
    IntegerNetworkSpec,
    IntegerTensor,
    add_typed_constant,
    allocate_tensor,
)
from mnistlm.engine.compiler.integer.layers import emit_layer
from mnistlm.engine.compiler.ir import Block, get_sample_record
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import Argument, BufferRef, round_up
from mnistlm.engine.runtime.executor import LaunchConfig, Program
from mnistlm.engine.target import LANES
from mnistlm.spec import INPUT, Net, Node, Padding, Shape

SAMPLE_COUNTS = (1, 2, 6, 12, 24)  # of a block or a chunk; each divides the next
MAX_BLOCK_UNITS = 1 << 19  # in a layer's output, for all the samples of a block
MAX_CHUNK_UNITS = 1 << 13  # accumulators that are computed at once, so that they stay in L1
MIN_CHUNK_POSITIONS = 96  # which share each load of the weights; it overrides MAX_CHUNK_UNITS


def choose_block_size(net: Net) -> int:
    """Return the number of samples that a task takes through the network, in a large batch."""
    shapes = [shape for node in net.nodes for shape in (node.input_shape, node.shape)]
    return _count_samples_within(MAX_BLOCK_UNITS, max(shapes, key=_count_stored_units))


def compile_integer_network(
    spec: IntegerNetworkSpec, image_size: tuple[int, int], block_size: int
) -> Program:
    """Compile for images of `image_size` (height, width). `block_size` is in SAMPLE_COUNTS."""
    net = spec.net
    net.validate_image_size(image_size)
    builder = PlanBuilder(Block(samples_in_lanes=False, group_count=block_size))
    tensors = {INPUT: _emit_input(builder, spec, image_size)}
    layers = {layer.node.name: layer for layer in spec.layers}
    for name, layer in layers.items():
        if name in tensors:  # a max pool that was fused into its input layer
            continue
        builder.layer_name = name
        consumers = [layers[node.name] for node in net.consumers[name]]
        pool = consumers[0].node if _can_fuse_max_pool(layer, consumers) else None
        output_node = pool or layer.node
        element_bytes = INT32_BYTES if output_node is net.nodes[-1] else INT16_BYTES
        channel_pitch = round_up(output_node.shape[0], LANES)
        margin = _get_margin(net, output_node.name)
        y = allocate_tensor(
            builder, output_node.shape, block_size, element_bytes, channel_pitch, margin
        )
        tensors[output_node.name] = y
        inputs = [tensors[input_name] for input_name in layer.node.inputs]
        chunk_size = min(_choose_chunk_size(layer.node), block_size)
        first_op = len(builder.ops)
        emit_layer(builder, layer, pool, chunk_size, y, inputs)
        _repeat_for_other_chunks(builder, first_op, chunk_size, [y, *inputs])
    result_size = _emit_results(builder, spec, tensors)
    image_shape = image_size if net.channels == 1 else (*image_size, net.channels)
    launch = LaunchConfig(block_size, image_shape, result_size, independent_steps=True)
    return Program(builder.build(), launch)


def _count_stored_units(shape: Shape) -> int:
    return round_up(shape[0], LANES) * prod(shape[1:])


def _count_samples_within(max_units: int, shape: Shape) -> int:
    max_count = max(max_units // _count_stored_units(shape), 1)
    return max(count for count in SAMPLE_COUNTS if count <= max_count)


def _choose_chunk_size(node: Node) -> int:
    """Return the number of samples for which the layer's ops run at once."""
    position_count = prod(node.shape[1:])
    sufficient = (count for count in SAMPLE_COUNTS if count * position_count >= MIN_CHUNK_POSITIONS)
    min_count = next(sufficient, SAMPLE_COUNTS[-1])
    return max(_count_samples_within(MAX_CHUNK_UNITS, node.shape), min_count)


def _get_margin(net: Net, layer_name: str) -> Padding | None:
    """Return the largest padding that a consumer of the layer needs on each side.

    Return None if no consumer depends on the memory around the layer's output. A convolution may,
    even without padding: Winograd tiles that overhang must not read values that overflow int16.
    """
    paddings = [
        node.padding
        for node in net.consumers[layer_name]
        if any(node.padding) or node.layer_type == "conv"
    ]
    return Padding(*np.max(paddings, axis=0).tolist()) if paddings else None


def _can_fuse_max_pool(layer: IntegerLayerSpec, consumers: list[IntegerLayerSpec]) -> bool:
    """Return whether the only consumer is a max pool that may be applied to the accumulators.

    Requantization commutes with the pool if it is monotonic and the same at every position.
    """
    if layer.kind == "window-max" or [consumer.kind for consumer in consumers] != ["window-max"]:
        return False
    (pool,) = consumers
    outputs = np.array(layer.clip_range) if layer.lookup_table is None else layer.lookup_table
    is_monotonic = (np.diff(outputs) >= 0).all()
    is_uniform = layer.bias.shape[1:] == layer.multipliers.shape[1:] == (1, 1)
    pool_rescales = pool.shift or (pool.multipliers != 1).any()
    pool_clips = outputs.min() < pool.clip_range[0] or outputs.max() > pool.clip_range[1]
    is_plain_pool = not (pool_rescales or pool_clips or any(pool.node.padding))
    return bool(is_monotonic and is_uniform and is_plain_pool)


def _repeat_for_other_chunks(
    builder: PlanBuilder, first_op: int, chunk_size: int, tensors: list[IntegerTensor]
) -> None:
    """Repeat the ops from index `first_op` on, with `tensors` advanced by one chunk each time."""
    sample_strides = {tensor.ref.buffer: tensor.sample_stride for tensor in tensors}

    def advance_argument(argument: Argument, sample_count: int) -> Argument:
        if not isinstance(argument, BufferRef):
            return argument
        return argument.offset_by(sample_count * sample_strides.get(argument.buffer, 0))

    ops = builder.ops[first_op:]
    for start in range(chunk_size, builder.block.sample_count, chunk_size):
        for op in ops:
            arguments = tuple(advance_argument(argument, start) for argument in op.arguments)
            builder.ops.append(replace(op, arguments=arguments))


def _emit_input(
    builder: PlanBuilder, spec: IntegerNetworkSpec, image_size: tuple[int, int]
) -> IntegerTensor:
    """The input has no spare channels, so that one pair of taps can span two pixels."""
    net = spec.net
    height, width = net.input_size
    shape = net.channels, height, width
    sample_count = builder.block.sample_count
    margin = _get_margin(net, INPUT)
    x = allocate_tensor(builder, shape, sample_count, INT16_BYTES, net.channels, margin)
    row_size = width * net.channels
    canvas = builder.allocate("canvas", height * row_size, abi.SPACE_SCRATCH)
    pixels = canvas
    if spec.deslant:
        pixels = builder.allocate("deslanted", height * row_size, abi.SPACE_SCRATCH)
    top, left = net.get_image_offset(image_size)
    image_corner = canvas.offset_by(top * row_size + left * net.channels)
    image_layout = image_size[0], image_size[1] * net.channels, row_size
    conversion = height, row_size, x.row_stride, spec.input_gain, spec.input_offset
    for sample in range(sample_count):
        builder.emit("integer_copy_image", image_corner, get_sample_record(sample), *image_layout)
        if spec.deslant:
            builder.emit("integer_deslant", pixels, canvas, height, width, *spec.deslant)
        builder.emit("integer_convert_pixels", x.select_sample(sample).ref, pixels, *conversion)
    return x


def _emit_results(
    builder: PlanBuilder, spec: IntegerNetworkSpec, tensors: dict[str, IntegerTensor]
) -> int:
    """Fill the result rows, and return their size."""
    net = spec.net
    output_node = net.nodes[-1]
    records = [get_sample_record(sample) for sample in range(builder.block.sample_count)]
    rbf_inputs = output_node.inputs if output_node.codes is not None else ()
    end = net.class_count
    for name in (output_node.name, *rbf_inputs):
        tensor = tensors[name]
        unit_count = prod(tensor.shape)
        is_int32 = tensor.element_bytes == INT32_BYTES
        arguments = builder.add_constant(tensor.unit_offsets), unit_count, is_int32
        for sample, record in enumerate(records):
            x = tensor.select_sample(sample).ref
            builder.emit("integer_store_results", record, end, x, *arguments)
        end += unit_count
    scale = add_typed_constant(np.array([spec.output_scale]), np.float64)
    flags = net.loss.score_type == "softmax", net.loss.score_type == "logistic"
    for record in records:
        builder.emit("integer_scores", record, net.class_count, scale, *flags)
    return end
