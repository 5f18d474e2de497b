"""The first ops of a block: from the samples' uint8 images to the input tensor.

Each channel of an image is copied to the middle of a blank canvas with a one-pixel border. From
there it is copied or resampled to a float32 raster, and the rasters are transposed to the tensor.
"""

from functools import cache

import numpy as np

from mnistlm.engine import abi
from mnistlm.engine.abi import FLOAT32_BYTES
from mnistlm.engine.compiler.gemm_tiling import Gemm
from mnistlm.engine.compiler.ir import (
    SampleRows,
    Tensor,
    get_sample_record,
    make_offset_table,
    outer_sum,
)
from mnistlm.engine.compiler.plan_builder import PlanBuilder
from mnistlm.engine.ops import STEP_COEFFICIENTS, BufferRef, round_up
from mnistlm.engine.target import LANES, VECTOR_BYTES
from mnistlm.spec import Net, Shape
from mnistlm.spec.schema import Distort

RETAINED_FIELD_VARIANCE = 0.99  # the fraction of the elastic field's variance that its basis spans
NO_DISTORTION = Distort(rotation=0.0, scale=0.0, shift=0.0, elastic_alpha=0.0)
AXIS_COUNT = 2  # a warp has a horizontal and a vertical displacement
AFFINE_BASIS_SIZE = 2  # a basis starts with a constant and the centered coordinate


def emit_input_pipeline(
    builder: PlanBuilder, net: Net, image_size: tuple[int, int], augment: bool
) -> Tensor:
    """Return the input tensor for images of `image_size` (height, width)."""
    distortion = net.spec.distort if augment else NO_DISTORTION
    loader: ImageLoader
    if net.spec.input.deslant or (augment and not _is_pixel_copy(distortion)):
        loader = WarpingImageLoader(builder, net, image_size, distortion)
    elif augment:
        loader = TranslatingImageLoader(builder, net, image_size, distortion)
    else:
        loader = ImageLoader(builder, net, image_size)
    height, width = net.input_size
    # The last vector of a raster may be written past its end.
    rasters = builder.allocate_rows("rasters", net.channels * height * width + LANES)
    for sample in range(builder.block.sample_count):
        for channel in range(net.channels):
            offset = sample * rasters.pitch + channel * height * width * FLOAT32_BYTES
            loader.emit_channel(rasters.ref.offset_by(offset), get_sample_record(sample), channel)
    return _emit_rasters_to_tensor(builder, rasters, (net.channels, height, width))


def _is_pixel_copy(distortion: Distort) -> bool:
    """Return whether every pixel of a distorted image comes from exactly one source pixel."""
    interpolated_magnitudes = (
        distortion.rotation,
        distortion.scale,
        distortion.shear,
        distortion.elastic_alpha,
        distortion.thickness,
        0 if distortion.integer_shift else distortion.shift,
    )
    return not any(interpolated_magnitudes)


def _emit_rasters_to_tensor(builder: PlanBuilder, rasters: SampleRows, shape: Shape) -> Tensor:
    channel_count, height, width = shape
    pixel_count = height * width
    if not builder.block.samples_in_lanes or pixel_count < LANES:
        return builder.emit_rows_to_tensor("x", rasters, shape)
    # Transpose squares of LANES samples by LANES pixels. The last may overlap the one before.
    x = builder.allocate_tensor("x", shape)
    first_pixels = np.minimum(np.arange(0, pixel_count, LANES), pixel_count - LANES)
    raster_offsets = outer_sum(
        np.arange(channel_count) * pixel_count * FLOAT32_BYTES,
        np.arange(builder.block.group_count) * LANES * rasters.pitch,
        first_pixels * FLOAT32_BYTES,
    )
    x_offsets = outer_sum(x.channel_offsets, x.group_offsets, first_pixels * VECTOR_BYTES)
    table = make_offset_table(x_offsets, raster_offsets)
    builder.emit_indexed("transpose", x.ref, rasters.ref, table, VECTOR_BYTES, rasters.pitch)
    return x


class ImageLoader:
    """Centers an image in the network's input size, and maps its pixels to `input.range`."""

    def __init__(self, builder: PlanBuilder, net: Net, image_size: tuple[int, int]) -> None:
        self.builder = builder
        height, width = net.input_size
        top, left = net.get_image_offset(image_size)
        pitch = width + 2
        image_start = (top + 1) * pitch + left + 1
        self.canvas_layout = builder.add_constant(
            np.array([*image_size, image_start, height, width, pitch, net.channels])
        )
        # A spare row and two vectors follow the canvas, since kernels load whole vectors.
        self.canvas_bytes = (height + 3) * pitch + 2 * LANES
        self.canvas = builder.allocate("canvas", self.canvas_bytes, abi.SPACE_SCRATCH)
        low, high = net.spec.input.range
        self.pixel_mapping = builder.add_constant(np.array([low, (high - low) / 255]))

    def emit_channel(self, raster: BufferRef, record: BufferRef, channel: int) -> None:
        """Write one channel of the image of `record` to `raster`. Channels must come in order."""
        self.builder.emit("copy_image_to_canvas", self.canvas, record, self.canvas_layout, channel)
        self._emit_canvas_to_raster(raster, record, channel)

    def _emit_canvas_to_raster(self, raster: BufferRef, record: BufferRef, channel: int) -> None:
        self.builder.emit(
            "copy_canvas_to_raster", raster, self.canvas, self.canvas_layout, self.pixel_mapping
        )


class AugmentingImageLoader(ImageLoader):
    """Draws the random distortion that an image's channels share, and applies all but its warp."""

    def __init__(
        self, builder: PlanBuilder, net: Net, image_size: tuple[int, int], distortion: Distort
    ) -> None:
        super().__init__(builder, net, image_size)
        self.reflects = distortion.border == "reflect"
        self.warp = RandomWarp(builder, net.input_size, distortion)
        self._base_mapping = self.pixel_mapping
        self._has_jitter = bool(distortion.brightness or distortion.contrast)
        if self._has_jitter:
            self.pixel_mapping = builder.allocate("jitter", 2 * FLOAT32_BYTES, abi.SPACE_SCRATCH)
        self._erased_side = None
        if distortion.erase:
            self._erased_side = builder.add_constant(np.array([distortion.erase], float))

    def emit_sampling(self, record: BufferRef) -> None:
        """Draw the distortion of the image of `record`, and update `pixel_mapping`."""
        self.warp.emit_sampling(record)
        if self._has_jitter:
            arguments = self._base_mapping, self.warp.parameters, record, self.canvas_layout
            self.builder.emit("sample_color_jitter", self.pixel_mapping, *arguments)

    def emit_erasing(self, record: BufferRef) -> None:
        if self._erased_side:
            arguments = record, self.canvas_layout, STEP_COEFFICIENTS, self._erased_side
            self.builder.emit("erase_square", self.canvas, *arguments)


class TranslatingImageLoader(AugmentingImageLoader):
    """Copies pixels without interpolation, for a distortion that satisfies `_is_pixel_copy`."""

    def __init__(
        self, builder: PlanBuilder, net: Net, image_size: tuple[int, int], distortion: Distort
    ) -> None:
        super().__init__(builder, net, image_size, distortion)
        self._translated = builder.allocate("translated", self.canvas_bytes, abi.SPACE_SCRATCH)
        column_bytes = abi.INT32_BYTES * net.input_size[1]
        self._source_columns = builder.allocate("columns", column_bytes, abi.SPACE_SCRATCH)

    def _emit_canvas_to_raster(self, raster: BufferRef, record: BufferRef, channel: int) -> None:
        emit = self.builder.emit
        layout = self.canvas_layout
        if channel == 0:
            self.emit_sampling(record)
        self.emit_erasing(record)
        arguments = layout, self.warp.coefficients, self._source_columns, int(self.reflects)
        emit("translate_canvas", self._translated, self.canvas, *arguments)
        emit("copy_canvas_to_raster", raster, self._translated, layout, self.pixel_mapping)


class WarpingImageLoader(AugmentingImageLoader):
    """Deslants and warps the image, by one bilinear resampling."""

    def __init__(
        self, builder: PlanBuilder, net: Net, image_size: tuple[int, int], distortion: Distort
    ) -> None:
        super().__init__(builder, net, image_size, distortion)
        height, width = net.input_size
        self._deslant = net.spec.input.deslant
        with builder.redirect_ops([]) as self._position_ops:
            self._positions = self.warp.emit_positions()
        # For each canvas pixel, the four bytes that bilinear sampling reads there.
        neighborhood_bytes = 4 * (height + 2) * (width + 2) + VECTOR_BYTES
        self._neighborhoods = builder.allocate("neighbors", neighborhood_bytes, abi.SPACE_SCRATCH)

    def _emit_canvas_to_raster(self, raster: BufferRef, record: BufferRef, channel: int) -> None:
        emit = self.builder.emit
        layout = self.canvas_layout
        if channel == 0:
            self.emit_sampling(record)
            self.builder.ops.extend(self._position_ops)
        if self._deslant:
            emit("deslant_positions", self._positions, self.canvas, layout)
        if channel == 0 and self.reflects:
            emit("reflect_positions", self._positions, layout)
        self.emit_erasing(record)
        emit(
            "resample_canvas",
            raster,
            self.canvas,
            layout,
            self.pixel_mapping,
            self._neighborhoods,
            self._positions,
            self.warp.parameters.offset_by(FLOAT32_BYTES * abi.AUGMENT_THICKNESS),
        )


class RandomWarp:
    """Computes each pixel's source position on each axis as row_basisᵀ · Z · column_basis.

    Z is a small random matrix. Smoothed white noise has a covariance of low rank, so a few of its
    eigenvectors give the elastic field for far less work than smoothing the noise would take.

    Attributes:
        coefficients: Z, float32 [axis, rank, rank]
        parameters: the sample's other random values; see `abi.AUGMENT_*`
    """

    def __init__(self, builder: PlanBuilder, size: tuple[int, int], distortion: Distort) -> None:
        self._builder = builder
        height, width = size
        row_basis = compute_warp_basis(height, distortion)
        column_basis = compute_warp_basis(width, distortion)
        rank = max(len(row_basis), len(column_basis))
        self._row_basis = np.pad(row_basis, ((0, rank - len(row_basis)), (0, 0)))
        self._column_basis = np.pad(
            column_basis, ((0, rank - len(column_basis)), (0, round_up(width, LANES) - width))
        )

        amplitudes = _get_random_amplitudes(distortion, rank)
        warp_bytes = FLOAT32_BYTES * amplitudes.size
        self.coefficients = builder.allocate("warp", warp_bytes, abi.SPACE_SCRATCH)
        self.parameters = self.coefficients.offset_by(FLOAT32_BYTES * AXIS_COUNT * rank**2)
        canvas_center = np.array([width + 1, height + 1]) / 2
        self._sampling_arguments = (
            builder.add_constant(np.arange(amplitudes.size)),
            builder.add_constant(amplitudes),
            warp_bytes,
            rank,
            builder.add_constant(canvas_center),
            int(bool(distortion.integer_shift)),
        )

    def emit_sampling(self, record: BufferRef) -> None:
        """Sample `coefficients` and `parameters` with the key of `record`."""
        arguments = self._sampling_arguments
        self._builder.emit("sample_warp", self.coefficients, record, STEP_COEFFICIENTS, *arguments)

    def emit_positions(self) -> BufferRef:
        """Return the source positions, float32 [row, axis, column].

        It emits partial[function, axis, column] = Z · column_basis, then row_basisᵀ · partial.
        """
        builder = self._builder
        row_basis = self._row_basis
        column_basis = self._column_basis
        rank, height = row_basis.shape
        functions = np.arange(rank)
        axis_bytes = FLOAT32_BYTES * column_basis.shape[1]
        row_bytes = AXIS_COUNT * axis_bytes
        positions = builder.allocate("positions", height * row_bytes, abi.SPACE_SCRATCH)
        partial = builder.allocate("partial", rank * row_bytes, abi.SPACE_SCRATCH)

        z_rows = (
            FLOAT32_BYTES * outer_sum(functions * rank, np.arange(AXIS_COUNT) * rank**2).ravel()
        )
        vectors = np.arange(0, axis_bytes, VECTOR_BYTES)
        Gemm(
            "outer",
            self.coefficients,
            builder.add_constant(column_basis),
            rows=make_offset_table(z_rows, np.arange(AXIS_COUNT * rank) * axis_bytes),
            columns=make_offset_table(vectors, vectors),
            terms=make_offset_table(functions * FLOAT32_BYTES, functions * axis_bytes),
        ).emit(builder, partial, abi.MODE_STORE)

        pixel_rows = np.arange(height)
        vectors = np.arange(0, row_bytes, VECTOR_BYTES)
        Gemm(
            "outer",
            builder.add_constant(row_basis),
            partial,
            rows=make_offset_table(pixel_rows * FLOAT32_BYTES, pixel_rows * row_bytes),
            columns=make_offset_table(vectors, vectors),
            terms=make_offset_table(functions * height * FLOAT32_BYTES, functions * row_bytes),
        ).emit(builder, positions, abi.MODE_STORE)
        return positions


def _get_random_amplitudes(distortion: Distort, rank: int) -> np.ndarray:
    """Return the half-range of each uniform value of `sample_warp`, padded to whole vectors."""
    z = np.zeros((AXIS_COUNT, rank, rank))
    z[:, 0, 0] = distortion.shift
    z[:, AFFINE_BASIS_SIZE:, AFFINE_BASIS_SIZE:] = distortion.elastic_alpha
    parameters = [  # in the order of `abi.AUGMENT_*`
        np.radians(distortion.rotation),
        distortion.scale,
        distortion.scale,
        distortion.shear,
        distortion.thickness,
        distortion.flip,
        distortion.brightness,
        distortion.contrast,
    ]
    padding = -(z.size + abi.AUGMENT_FIELD_COUNT) % LANES
    return np.pad(np.append(z, parameters), (0, padding))


def _compute_field_covariance(distances: np.ndarray, distortion: Distort) -> np.ndarray:
    """Return the covariance, at `distances` in pixels, of 1-D white noise after a Gaussian blur.

    The Gaussian sums to 1. It is truncated to `elastic_kernel` pixels, if that is set.
    """
    sigma = distortion.elastic_sigma
    width = distortion.elastic_kernel
    if not width:
        return np.exp(-((distances / (2 * sigma)) ** 2)) / (2 * sigma * np.sqrt(np.pi))
    kernel = np.exp(-(((np.arange(width) - (width - 1) / 2) / sigma) ** 2) / 2)
    autocorrelation = np.correlate(kernel, kernel, "full")[width - 1 :] / kernel.sum() ** 2
    return np.append(autocorrelation, 0)[np.minimum(abs(distances), width)]


@cache
def compute_warp_basis(length: int, distortion: Distort) -> np.ndarray:
    """Return [function, pixel]: a constant, the centered coordinate, and the elastic eigenvectors.

    The cache also keeps the Hessian thread out of LAPACK: on Windows, NumPy's threaded build can
    crash or hang when two threads call it at once.
    """
    pixels = np.arange(length)
    affine_basis = np.array([np.ones(length), pixels - (length - 1) / 2])
    if not distortion.elastic_alpha:
        return affine_basis
    covariance = _compute_field_covariance(np.subtract.outer(pixels, pixels), distortion)
    eigenvalues, eigenvectors = (part[..., ::-1] for part in np.linalg.eigh(covariance))
    retained_variance = RETAINED_FIELD_VARIANCE * eigenvalues.sum()
    count = int(np.searchsorted(eigenvalues.cumsum(), retained_variance)) + 1
    signs = np.sign(eigenvectors[0, :count] + 1e-9)  # LAPACK builds differ in the signs they return
    elastic_basis = eigenvectors[:, :count] * np.sqrt(eigenvalues[:count]) * signs
    return np.vstack([affine_basis, elastic_basis.T])
