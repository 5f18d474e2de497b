"""The gradient of each image's loss with respect to its pixels."""

import numpy as np

from mnistlm.curvature.gradients import get_cached_session
from mnistlm.engine import Samples
from mnistlm.errors import InputError
from mnistlm.imaging import PreprocessConfig, preprocess_images
from mnistlm.imaging.arrays import to_array_batch
from mnistlm.imaging.config import PreprocessOverrides
from mnistlm.imaging.pixel_range import infer_image_ranges, scale_to_uint8
from mnistlm.models import Model
from mnistlm.spec.values import MAX_SLANT, SLANT_DAMPING

ORIGIN = "The array"  # its name in messages
CHUNK_VALUE_COUNT = 1 << 22  # of the network's input, which bounds the temporary memory


def compute_input_gradient(
    model: Model,
    array: np.ndarray,
    labels: np.ndarray,
    overrides: PreprocessOverrides,
    threads: int,
) -> np.ndarray:
    """Return float32 d(loss)/d(`array`), in its shape and units. `labels` is [image] of indices.

    Rounding and clipping to uint8 count as the identity.
    """
    config = model.preparation
    batch, _ = to_array_batch(array, config.expected_sizes, ORIGIN, len(labels))
    images = preprocess_images(batch, config, overrides).images
    # The same layout is inferred for a copy, whose batch is then a view to write through.
    gradient = np.array(array, np.float32, order="C")
    batch_gradient, _ = to_array_batch(gradient, config.expected_sizes, ORIGIN, len(labels))
    if overrides.transpose:
        batch = batch.swapaxes(1, 2)
        batch_gradient = batch_gradient.swapaxes(1, 2)
    gains = _find_pixel_gains(batch, images, config, overrides)
    if batch.ndim == 3:
        batch_gradient = batch_gradient[..., None]

    height, width = model.net.input_size
    chunk_size = max(CHUNK_VALUE_COUNT // (model.net.channels * height * width), 1)
    for chunk in Samples.from_arrays(images, labels).split_into_chunks(chunk_size):
        level_gradient = _compute_level_gradient(model, chunk, threads)
        if batch.ndim == 3:  # a gray value is copied to every channel
            level_gradient = level_gradient.sum(axis=3, keepdims=True)
        batch_gradient[chunk.indices] = level_gradient * gains[chunk.indices, None, None, None]
    return gradient


def _find_pixel_gains(
    batch: np.ndarray, images: np.ndarray, config: PreprocessConfig, overrides: PreprocessOverrides
) -> np.ndarray:
    """Return [image]: the uint8 levels of `images` per unit of `batch`, negative if inverted.

    Raises InputError if preprocessing did more than scale and invert.
    """
    if overrides.pixel_range:
        ranges = np.tile(overrides.pixel_range, (len(batch), 1))
    else:
        ranges = infer_image_ranges(batch, config, ORIGIN)
    signs = np.zeros(len(batch))
    if batch.shape[1:] in (config.size, config.shape):
        pixel_count = config.size[0] * config.size[1]
        scaled = scale_to_uint8(batch, ranges)[0].reshape(len(batch), pixel_count, -1)
        levels = images.reshape(len(batch), pixel_count, -1)
        signs[(levels == scaled).all(axis=(1, 2))] = 1
        signs[(levels == ~scaled).all(axis=(1, 2))] = -1
    if not signs.all():
        raise InputError(
            f"input_gradient does not differentiate resizing, cleaning or color conversion, which "
            f"these images of shape {batch.shape[1:]} need to become the model's {config.shape}. "
            "Pass model.inputs(images).images, with prepare='none' and pixel_range=(0, 255)."
        )
    return signs * 255 / (ranges[:, 1] - ranges[:, 0])


def _compute_level_gradient(model: Model, samples: Samples, threads: int) -> np.ndarray:
    """Return [sample, row, column, channel], per uint8 level of the preprocessed images."""
    net = model.net
    gradient = get_cached_session(model, threads).compute_input_gradient(samples)
    height, width = model.preparation.size
    top, left = net.get_image_offset((height, width))
    image_area = np.s_[..., top : top + height, left : left + width]
    if net.spec.input.deslant:
        canvas = np.zeros(net.input_size)
        for sample_gradient, index in zip(gradient, samples.indices, strict=True):
            canvas[image_area] = samples.images[index]
            sample_gradient[0] = _backpropagate_deslanting(canvas, sample_gradient[0])
    low, high = net.spec.input.range
    return np.moveaxis(gradient[image_area], 1, 3) * np.float32((high - low) / 255)


def _backpropagate_deslanting(image: np.ndarray, output_gradient: np.ndarray) -> np.ndarray:
    """Return the gradient at `image` [row, column], through the shear and the estimated slant.

    Deslanting interpolates each row at `column + slant · (row − mean row)`.
    """
    mass = image.sum()
    if not mass:
        return output_gradient
    rows, columns = np.indices(image.shape)
    centered_rows = rows - np.average(rows, weights=image)
    centered_columns = columns - np.average(columns, weights=image)
    covariance = np.average(centered_rows * centered_columns, weights=image)
    variance = np.average(centered_rows**2, weights=image)
    raw_slant = covariance / (variance + SLANT_DAMPING)
    slant = np.clip(raw_slant, -MAX_SLANT, MAX_SLANT)

    # Two columns of zeros on each side take every position that lies outside.
    padded = np.pad(image, ((0, 0), (2, 2)))
    positions = columns + 2 + slant * centered_rows
    fractions = positions % 1
    left_columns = np.floor(positions).astype(int).clip(0, padded.shape[1] - 2)
    padded_gradient = np.zeros_like(padded)
    np.add.at(padded_gradient, (rows, left_columns), output_gradient * (1 - fractions))
    np.add.at(padded_gradient, (rows, left_columns + 1), output_gradient * fractions)
    gradient = padded_gradient[:, 2:-2]

    slopes = padded[rows, left_columns + 1] - padded[rows, left_columns]
    position_gradient = output_gradient * slopes
    gradient -= slant * position_gradient.sum() * centered_rows / mass  # through the mean row
    if slant == raw_slant:
        covariance_derivative = (centered_rows * centered_columns - covariance) / mass
        variance_derivative = (centered_rows**2 - variance) / mass
        slant_derivative = covariance_derivative - slant * variance_derivative
        slant_derivative /= variance + SLANT_DAMPING
        gradient += (position_gradient * centered_rows).sum() * slant_derivative
    return gradient
