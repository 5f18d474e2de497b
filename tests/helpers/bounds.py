"""Checks that no op of a plan can access memory outside the buffers that it refers to."""

from functools import partial

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES, INT16_BYTES, INT32_BYTES
from mnistlm.engine.integer_winograd_matrices import INTEGER_TRANSFORMS
from mnistlm.engine.kernel_catalog import (
    get_integer_winograd_name,
    list_gemm_kernels,
    list_integer_gemm_kernels,
    list_winograd_kernels,
)
from mnistlm.engine.ops import CACHE_LINE_BYTES
from mnistlm.engine.target import LANES, VECTOR_BYTES

# These use no offset table, or clamp the offsets that they compute.
UNCHECKED_KERNELS = {
    "apply_loss_hessian",
    "compute_loss",
    "copy_canvas_to_raster",
    "copy_image_to_canvas",
    "ctc_loss",
    "deslant_positions",
    "erase_square",
    "integer_copy_image",
    "integer_deslant",
    "integer_scores",
    "mask_valid_samples",
    "rasterize_line",
    "rbf_backward",
    "rbf_forward",
    "reflect_positions",
    "resample_canvas",
    "sample_color_jitter",
    "sample_warp",
    "translate_canvas",
}


def read_table(ref, *shape):
    """Return the int32 table at `ref`, as int64."""
    count = int(np.prod(shape))
    assert ref.offset + count * INT32_BYTES <= ref.buffer.size
    start = ref.offset // INT32_BYTES
    entries = ref.buffer.array.ravel().view(np.int32)[start : start + count]
    return entries.reshape(shape).astype(np.int64)


# Each function below takes an op's arguments by name, and yields its accesses as
# (reference, bytes per access, *offset arrays). Its offset is a sum of one from each array.


def list_gemm_accesses(kernel, arguments):
    rows = read_table(arguments["rows"], arguments["row_count"], 2)
    columns = read_table(arguments["columns"], arguments["col_count"], 2)
    terms = read_table(arguments["terms"], arguments["depth"], 2)
    batches = read_table(arguments["batches"], arguments["batch_count"], 3)
    assert len(terms) > 0
    assert len(rows) % kernel.tile_rows == 0
    assert len(columns) % kernel.tile_columns == 0
    a_size = VECTOR_BYTES if kernel.kind == "dot" else FLOAT32_BYTES
    c_size = FLOAT32_BYTES if kernel.kind == "dot" else VECTOR_BYTES
    state_rows = [0, abi.STATE_VELOCITY * arguments["state_stride"]]
    yield arguments["a"], a_size, rows[:, 0], terms[:, 0], batches[:, 1]
    yield arguments["b"], VECTOR_BYTES, columns[:, 0], terms[:, 1], batches[:, 2]
    yield arguments["c"], c_size, rows[:, 1], columns[:, 1], batches[:, 0], state_rows


def list_winograd_accesses(kernel, arguments):
    tile_count = arguments["tile_count"]
    offsets = read_table(arguments["table"], tile_count, kernel.spatial_size, kernel.spatial_size)
    channels = np.arange(arguments["channel_count"])
    spatial_channels = channels * arguments["spatial_channel_stride"]
    yield arguments["spatial"], VECTOR_BYTES, offsets[offsets >= 0], spatial_channels
    points = np.arange(kernel.transformed_size**2) * arguments["point_stride"]
    point_channels = channels * arguments["points_channel_stride"]
    yield arguments["points"], tile_count * VECTOR_BYTES, points, point_channels


def list_copy_accesses(size, arguments):
    pairs = read_table(arguments["pairs"], arguments["count"], 2)
    yield arguments["out"], size, pairs[:, 0], np.arange(LANES) * arguments.get("out_stride", 0)
    yield arguments["x"], size, pairs[:, 1], np.arange(LANES) * arguments.get("x_stride", 0)


def list_subtract_accesses(arguments):
    pairs = read_table(arguments["pairs"], arguments["count"], 2)
    value_size = FLOAT32_BYTES if arguments["broadcast"] else VECTOR_BYTES
    yield arguments["out"], VECTOR_BYTES, pairs[:, 0]
    yield arguments["x"], VECTOR_BYTES, pairs[:, 0]
    yield arguments["values"], value_size, pairs[:, 1]


def list_pooling_accesses(x_name, y_name, arguments):
    windows = read_table(arguments["windows"], arguments["window_count"], 2)
    taps = read_table(arguments["taps"], arguments["tap_count"])
    yield arguments[x_name], VECTOR_BYTES, windows[:, 1], taps
    yield arguments[y_name], VECTOR_BYTES, windows[:, 0]
    if arguments["argmax"]:
        yield arguments["argmax"], VECTOR_BYTES, windows[:, 0]


def list_sparse_accesses(arguments, a_size, c_size):
    rows = read_table(arguments["rows"], arguments["row_count"], 2)
    terms = read_table(arguments["terms"], rows[-1, 1], 2)
    yield arguments["c"], c_size, rows[:, 0]
    if len(terms):
        yield arguments["a"], a_size, terms[:, 0]
        yield arguments["b"], VECTOR_BYTES, terms[:, 1]


def list_depthwise_accesses(y_name, arguments):
    segments = read_table(
        arguments["segments"], arguments["segment_count"], abi.SEGMENT_FIELD_COUNT
    )
    positions = read_table(arguments["positions"], segments[:, abi.SEGMENT_STOP].max(), 2)
    planes = np.arange(arguments["plane_count"])
    panels = planes // LANES if arguments["broadcast"] else planes
    yield arguments["weights"], arguments["panel_size"], panels * arguments["panel_size"]
    yield arguments[y_name], VECTOR_BYTES, positions[:, 0], planes * arguments["y_stride"]
    for segment in segments:
        windows = positions[segment[abi.SEGMENT_START] : segment[abi.SEGMENT_STOP], 1]
        taps = segment[abi.SEGMENT_X_OFFSETS : abi.SEGMENT_WEIGHT_OFFSETS]
        yield arguments["x"], VECTOR_BYTES, windows, taps, planes * arguments["x_stride"]
        assert segment[abi.SEGMENT_WEIGHT_OFFSETS :].max() < arguments["panel_size"]


def list_skip_zeros_accesses(arguments):
    rows = read_table(arguments["rows"], arguments["row_count"], 2)
    terms = read_table(arguments["terms"], arguments["term_count"], 2)
    columns = np.arange(arguments["column_count"])
    yield arguments["a"], FLOAT32_BYTES, rows[:, 0], terms[:, 0]
    yield arguments["b"], VECTOR_BYTES, terms[:, 1], columns * arguments["b_stride"]
    yield arguments["c"], VECTOR_BYTES, rows[:, 1], columns * arguments["c_stride"]
    yield arguments["workspace"], INT32_BYTES * len(rows) * (1 + 2 * len(terms)), [0]


def list_dropout_accesses(arguments):
    yield arguments["mask"], VECTOR_BYTES, read_table(arguments["table"], arguments["count"])


def list_optimizer_accesses(last_state_row, arguments):
    offsets = read_table(arguments["offsets"], arguments["count"])
    state_rows = [0, last_state_row * arguments["state_stride"]]
    yield arguments["weights"], VECTOR_BYTES, offsets, state_rows


def list_direction_accesses(direction_name, arguments):
    yield from list_optimizer_accesses(abi.STATE_VELOCITY, arguments)
    offsets = read_table(arguments["offsets"], arguments["count"])
    yield arguments[direction_name], VECTOR_BYTES, offsets
    if "square_sums" in arguments:
        sum_offsets = np.arange(arguments["square_sum_count"]) * CACHE_LINE_BYTES
        yield arguments["square_sums"], FLOAT32_BYTES, sum_offsets


def list_batch_norm_accesses(arguments):
    channels = np.arange(arguments["channel_count"]) * arguments["channel_stride"]
    for name in arguments.keys() & {"x", "y", "dx", "dy"}:
        yield arguments[name], arguments["group_count"] * arguments["group_size"], channels


def list_elementwise_accesses(arguments):
    for name in arguments.keys() & {"out", "x", "y", "dx", "dy", "saved", "tangent"}:
        yield arguments[name], arguments["size"], [0]
    if "pair_stride" in arguments:
        yield arguments["x"], arguments["size"], [arguments["pair_stride"]]


def list_result_row_accesses(arguments):
    rows = np.arange(arguments["sample_count"]) * arguments["row_stride"]
    yield arguments["rows"], arguments["size"], rows


def list_softmax_hvp_accesses(arguments):
    rows = np.arange(arguments["sample_count"]) * arguments["row_stride"]
    size = arguments["class_count"] * arguments["frame_count"] * FLOAT32_BYTES
    yield arguments["out"], size, rows
    yield arguments["x"], size, rows


def list_integer_gemm_accesses(kernel, arguments):
    rows = read_table(arguments["rows"], arguments["row_count"])
    terms = read_table(arguments["terms"], arguments["depth"])
    batches = np.arange(arguments["batch_count"])
    assert len(terms) > 0
    assert len(rows) % kernel.tile_rows == 0
    row_size = kernel.tile_columns * VECTOR_BYTES
    c_rows = np.arange(len(rows)) * arguments["c_stride"]
    yield arguments["x"], INT32_BYTES, rows, terms, batches * arguments["x_batch_stride"]
    yield arguments["weights"], len(batches) * len(terms) * row_size
    yield arguments["c"], row_size, c_rows, batches * arguments["c_batch_stride"]


def list_integer_winograd_accesses(matrix, arguments):
    tiles = read_table(arguments["tiles"], arguments["tile_count"])
    size = arguments["tile_size"]
    diagonal = np.arange(len(matrix)) * (arguments["row_stride"] + arguments["pixel_stride"])
    points = np.arange(len(matrix[0]) ** 2) * arguments["point_stride"]
    assert len(tiles) * size <= arguments["point_stride"]
    yield arguments["image"], size, tiles, diagonal
    yield arguments["points"], len(tiles) * size, points


def list_pixel_conversion_accesses(arguments):
    rows = np.arange(arguments["row_count"])
    yield arguments["canvas"], len(rows) * arguments["row_size"]
    yield arguments["out"], arguments["row_size"] * INT16_BYTES, rows * arguments["out_stride"]


def list_weighted_sum_accesses(arguments):
    positions = read_table(arguments["positions"], arguments["position_count"], 2)
    taps = read_table(arguments["taps"], arguments["tap_count"])
    size = arguments["vector_count"] * VECTOR_BYTES
    yield arguments["out"], size, positions[:, 0]
    yield arguments["x"], size // 2, positions[:, 1], taps
    yield arguments["weights"], size * len(taps)


def list_integer_multiply_accesses(arguments):
    positions = read_table(arguments["positions"], arguments["position_count"], 3)
    size = arguments["vector_count"] * VECTOR_BYTES
    yield arguments["out"], size, positions[:, 0]
    yield arguments["x"], size // 2, positions[:, 1]
    yield arguments["y"], size // 2, positions[:, 2]


def list_integer_sparse_accesses(arguments):
    units = read_table(arguments["units"], arguments["unit_count"], 2)
    links = read_table(arguments["links"], units[:, 1].max(), 2)
    yield arguments["out"], INT32_BYTES, units[:, 0]
    if len(links):
        yield arguments["x"], INT16_BYTES, links[:, 0]


def list_requantize_accesses(parameter_vector_count, arguments):
    positions = read_table(arguments["positions"], arguments["position_count"], 3)
    taps = read_table(arguments["taps"], arguments["tap_count"])
    size = arguments["vector_count"] * VECTOR_BYTES
    out_size = size if arguments.get("is_int32_output") else size // 2
    yield arguments["out"], out_size, positions[:, 0]
    yield arguments["accumulators"], size, positions[:, 1], taps
    yield arguments["parameters"], parameter_vector_count * size, positions[:, 2]


def list_integer_element_accesses(arguments):
    size = INT32_BYTES if arguments["is_int32_input"] else INT16_BYTES
    yield arguments["x"], size, read_table(arguments["offsets"], arguments["count"])


GEMM_KERNELS = list_gemm_kernels(bfloat16=False) | list_gemm_kernels(bfloat16=True)
ACCESSES_BY_KERNEL = {
    **{name: partial(list_gemm_accesses, kernel) for name, kernel in GEMM_KERNELS.items()},
    **{
        name: partial(list_winograd_accesses, kernel)
        for name, kernel in list_winograd_kernels().items()
    },
    **{
        name: partial(list_integer_gemm_accesses, kernel)
        for name, kernel in list_integer_gemm_kernels().items()
    },
    **{
        get_integer_winograd_name(operand, side): partial(list_integer_winograd_accesses, matrix)
        for side, transforms in INTEGER_TRANSFORMS.items()
        for operand, matrix in (("input", transforms.input), ("output", transforms.output))
    },
    "activation_backward": list_elementwise_accesses,
    "activation_forward": list_elementwise_accesses,
    "activation_hvp": list_elementwise_accesses,
    "adam_step": partial(list_optimizer_accesses, abi.STATE_SECOND_MOMENT),
    "add": list_elementwise_accesses,
    "apply_weight_penalty": partial(list_optimizer_accesses, abi.STATE_STEP_SIZES),
    "batch_norm_backward": list_batch_norm_accesses,
    "batch_norm_forward": list_batch_norm_accesses,
    "copy": list_elementwise_accesses,
    "copy_indexed_scalars": partial(list_copy_accesses, FLOAT32_BYTES),
    "copy_indexed_vectors": partial(list_copy_accesses, VECTOR_BYTES),
    "copy_result_rows": list_result_row_accesses,
    "depthwise_conv": partial(list_depthwise_accesses, "y"),
    "depthwise_weight_gradient": partial(list_depthwise_accesses, "dy"),
    "fill": list_elementwise_accesses,
    "gemm_skip_zeros": list_skip_zeros_accesses,
    "integer_convert_pixels": list_pixel_conversion_accesses,
    "integer_lookup": list_integer_element_accesses,
    "integer_multiply": list_integer_multiply_accesses,
    "integer_requantize": partial(list_requantize_accesses, 2),
    "integer_requantize_wide": partial(list_requantize_accesses, 4),
    "integer_sparse_matmul": list_integer_sparse_accesses,
    "integer_store_results": list_integer_element_accesses,
    "integer_weighted_sum": list_weighted_sum_accesses,
    "max_pool_forward": partial(list_pooling_accesses, "x", "y"),
    "multiply": list_elementwise_accesses,
    "nesterov_direction": partial(list_direction_accesses, "gradients"),
    "normalized_step": partial(list_direction_accesses, "directions"),
    "pack_bfloat16": list_elementwise_accesses,
    "pool_backward": partial(list_pooling_accesses, "dx", "dy"),
    "sample_dropout_mask": list_dropout_accesses,
    "softmax_hvp": list_softmax_hvp_accesses,
    "sparse_matmul": partial(list_sparse_accesses, a_size=FLOAT32_BYTES, c_size=VECTOR_BYTES),
    "sparse_weight_gradient": partial(
        list_sparse_accesses, a_size=VECTOR_BYTES, c_size=FLOAT32_BYTES
    ),
    "subtract_indexed": list_subtract_accesses,
    "sum_masked_squares": partial(list_direction_accesses, "directions"),
    "sum_pool_forward": partial(list_pooling_accesses, "x", "y"),
    "transpose": partial(list_copy_accesses, VECTOR_BYTES),
    "zero_padding_samples": list_batch_norm_accesses,
}


def assert_in_bounds(plan):
    """Check every access of every op of an ExecutionPlan. A kernel without an entry is an error."""
    for op in dict.fromkeys(op for task in plan.tasks for op in task):
        if op.kernel.name in UNCHECKED_KERNELS:
            continue
        for ref, size, *offsets in ACCESSES_BY_KERNEL[op.kernel.name](op.named_arguments):
            limit = ref.buffer.size
            if ref.whole_batch:
                limit += (plan.block_count - 1) * plan.slot_size
            assert ref.offset + sum(map(np.min, offsets)) >= 0, f"{ref} in {op}"
            assert ref.offset + sum(map(np.max, offsets)) + size <= limit, f"{ref} in {op}"
