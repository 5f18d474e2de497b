"""Choosing, once, the PreprocessConfig for a new training set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from mnistlm.errors import InputError
from mnistlm.imaging import measurements
from mnistlm.imaging.cleaning_trial import CleaningChoice, run_cleaning_trial
from mnistlm.imaging.config import (
    MAX_SIDE,
    MID_GRAY,
    MNIST_CONFIG,
    ContentKind,
    NormalizationSpec,
    PreprocessConfig,
    PreprocessOverrides,
    Size,
    fit_size,
    make_standard_normalization,
)
from mnistlm.imaging.content_kind import infer_content_kind
from mnistlm.imaging.dataset_statistics import (
    DatasetStatistics,
    find_background_level,
    select_sample_indices,
)
from mnistlm.imaging.image_file import ImageBatch
from mnistlm.imaging.preprocess import PreprocessResult
from mnistlm.utils.formatting import format_shape

MAX_SIZE_RATIO = 1.5  # a preset's input follows images up to this many times larger or smaller
MIN_CONTENT_SIDE = 20  # pixels; smaller images are enlarged to this, to suit a network's kernels
MAX_PREPROCESSED_SIDE = 32  # files of one size up to this side have been preprocessed already
MNIST_SIDES = range(28, 33)  # the input sides of the networks that were designed for MNIST
MAX_BLANK_CONTRAST = 32  # gray levels between the extremes of a nearly blank image
MIN_BLANK_CLASS_FRACTION = 0.05  # of a class's images; fewer are taken for damaged samples

# Detecting writing that is centered and size-normalized.
STROKE_EDGE_THRESHOLD = 0.1  # of an image's peak
MAX_CENTER_DEVIATION = 0.04  # the standard deviation of the centers, over the side
MIN_FILL = 0.5  # the median extent of the writing, over the side
MAX_FILL_DEVIATION = 0.13  # the standard deviation of that extent, over its median
DIM_PERCENTILE = 5  # the images' peak at this percentile must reach:
MIN_FULL_PEAK = 180
MIN_RELATIVE_MARGIN = 0.05  # by which the bounds of the statistics are widened, over their span
ABSOLUTE_MARGIN = 0.01
MAX_WIDE_FRACTION = 0.02  # of the characters that may look like several, before that is normal


@dataclass(frozen=True)
class InputConstraints:
    """What a spec fixes about the network's input, and what it leaves to the data.

    Attributes:
        size: The input's (height, width) as the spec has it.
        channels: None if the network can follow the data.
        accepts_size: Whether the network's input can be changed to a given size.
    """

    size: Size
    channels: int | None = None
    accepts_size: Callable[[Size], bool] = lambda size: False


class ConfigSelection(Struct, frozen=True):
    """A config that `finalize_config` has yet to complete, and the trial behind it, if any."""

    config: PreprocessConfig
    cleaning_choice: CleaningChoice | None = None


def select_config(
    statistics: DatasetStatistics,
    constraints: InputConstraints,
    overrides: PreprocessOverrides,
    images: ImageBatch,
    class_indices: np.ndarray,
) -> ConfigSelection:
    """Choose the preprocessing for the training `images`, which have `class_indices` [N].

    In the mode "auto", files are cleaned if `run_cleaning_trial` shows that it helps. Arrays, and
    small files of one size, count as preprocessed already.
    """
    kind = infer_content_kind(statistics.gray_samples)
    cleaning_config = _make_cleaning_config(statistics, constraints, overrides, kind)
    if overrides.mode == "clean":
        return ConfigSelection(cleaning_config)
    resizing_config = _make_resizing_config(statistics, constraints, overrides, kind)
    is_small = statistics.size is not None and max(statistics.size) <= MAX_PREPROCESSED_SIDE
    if overrides.mode != "auto" or isinstance(images, np.ndarray) or is_small:
        return ConfigSelection(resizing_config)
    choice = run_cleaning_trial(images, class_indices, resizing_config, cleaning_config, overrides)
    return ConfigSelection(cleaning_config if choice.cleans else resizing_config, choice)


def _make_base_config(
    statistics: DatasetStatistics, overrides: PreprocessOverrides, size: Size
) -> PreprocessConfig:
    return PreprocessConfig(
        size=size,
        source_size=size,
        content_size=size,
        mode=overrides.mode,
        pixel_range=statistics.pixel_range,
        pixel_type=statistics.pixel_type,
        is_range_explicit=overrides.pixel_range is not None,
    )


def _make_cleaning_config(
    statistics: DatasetStatistics,
    constraints: InputConstraints,
    overrides: PreprocessOverrides,
    kind: ContentKind,
) -> PreprocessConfig:
    is_mnist_network = all(side in MNIST_SIDES for side in constraints.size)
    size = MNIST_CONFIG.size if is_mnist_network else constraints.size
    kind = "objects" if kind == "objects" else "writing"
    return replace(
        _make_base_config(statistics, overrides, size),
        kind=kind,
        channels=3 if constraints.channels == 3 else 1,
        normalization=make_standard_normalization(kind, size),
    )


def _make_resizing_config(
    statistics: DatasetStatistics,
    constraints: InputConstraints,
    overrides: PreprocessOverrides,
    kind: ContentKind,
) -> PreprocessConfig:
    background_level = find_background_level(statistics.gray_samples)
    may_resize = overrides.mode != "none"
    source_size, content_size, size = _select_sizes(
        statistics.size, constraints, may_resize, plain_background=background_level is not None
    )
    channels = constraints.channels or (3 if statistics.has_color else 1)
    keeps_color = statistics.has_color and channels == 3
    has_light_background = background_level is not None and background_level > MID_GRAY
    return replace(
        _make_base_config(statistics, overrides, size),
        source_size=source_size,
        content_size=content_size,
        kind=kind,
        channels=3 if channels == 3 else 1,
        inverted=has_light_background and may_resize and not keeps_color,
    )


def _select_sizes(
    image_size: Size | None, constraints: InputConstraints, may_resize: bool, plain_background: bool
) -> tuple[Size, Size, Size]:
    """Return a config's (source_size, content_size, size). `image_size` is None if it varies."""
    input_size = constraints.size
    if image_size is None or max(image_size) > MAX_SIDE:
        if not may_resize:
            raise InputError("The pictures differ in size, so --prepare none cannot take them.")
        return input_size, input_size, input_size

    size_ratio = max(image_size[0] / input_size[0], image_size[1] / input_size[1])
    if size_ratio > 1:
        may_grow = size_ratio <= MAX_SIZE_RATIO or not may_resize
        grown_size = compute_input_size(image_size, constraints, plain_background)
        if not (may_grow and constraints.accepts_size(grown_size)):
            if not may_resize:
                raise InputError(
                    f"The images are {format_shape(image_size)}, and with --prepare none they do "
                    f"not fit the net's input of {format_shape(input_size)}. Set input.size."
                )
            content_size = fit_size(image_size, input_size)
            return image_size, content_size, content_size

    is_tiny = max(image_size) < MIN_CONTENT_SIDE and min(input_size) >= min(MNIST_CONFIG.size)
    if is_tiny and may_resize:
        content_size = fit_size(image_size, (MIN_CONTENT_SIDE, MIN_CONTENT_SIDE))
        return image_size, content_size, MNIST_CONFIG.size
    return image_size, image_size, image_size


def compute_input_size(
    image_size: Size, constraints: InputConstraints, plain_background: bool
) -> Size:
    """Return the network's input size for preprocessed images of `image_size`.

    The input shrinks to slightly smaller images, unless a plain background can be padded instead.
    """
    height, width = image_size
    input_height, input_width = constraints.size
    is_similar = MAX_SIZE_RATIO * height >= input_height and MAX_SIZE_RATIO * width >= input_width
    if not plain_background and is_similar and constraints.accepts_size(image_size):
        return image_size
    return max(height, input_height), max(width, input_width)


def finalize_config(
    config: PreprocessConfig,
    statistics: DatasetStatistics,
    results: Sequence[PreprocessResult],
    class_indices: np.ndarray,
) -> PreprocessConfig:
    """Complete `config` with what its `results` show: peaks, borders, blanks and normalization.

    The first of `results` is the training split, and `class_indices` [N] are its labels.
    """
    train_images = results[0].images
    peaks = train_images.reshape(len(train_images), -1).max(axis=1)
    was_cleaned = config.normalization is not None
    background_level = find_background_level(statistics.gray_samples)
    has_dark_background = was_cleaned or (
        background_level is not None and (background_level <= MID_GRAY or config.inverted)
    )

    # With a normalization, later images of any size but `source_size` are cleaned.
    may_be_normalized = config.kind == "writing" and statistics.size == config.source_size
    may_be_normalized &= config.mode == "auto" and has_dark_background and not statistics.has_color
    normalization = config.normalization
    if normalization:
        normalization = _flag_wide_characters(normalization, results[0].has_multiple_characters)
    elif may_be_normalized:
        normalization = _infer_normalization(results, peaks)

    max_border_mean = None
    if has_dark_background and config.mode != "none":
        max_border_mean = round(
            min(255.0, max(result.max_border_mean for result in results) + 1), 2
        )
    return replace(
        config,
        # Cleaning gives every image a full peak, which says nothing of how dim it was.
        min_peak=0 if was_cleaned else int(peaks[peaks > 0].min(initial=255)),
        max_border_mean=max_border_mean,
        accepts_blank=not has_dark_background or has_blank_class(train_images, class_indices),
        normalization=normalization,
    )


def has_blank_class(images: np.ndarray, class_indices: np.ndarray) -> bool:
    """Return whether some class has nearly blank images, so that blank ones must get a label."""
    pixels = images.reshape(len(images), -1)
    is_blank = pixels.max(axis=1) - pixels.min(axis=1) <= MAX_BLANK_CONTRAST
    blank_counts = np.bincount(class_indices, is_blank)
    return bool((blank_counts > MIN_BLANK_CLASS_FRACTION * np.bincount(class_indices)).any())


def _flag_wide_characters(
    normalization: NormalizationSpec, looks_like_several: np.ndarray
) -> NormalizationSpec:
    has_wide_characters = bool(looks_like_several.mean() > MAX_WIDE_FRACTION)
    return replace(normalization, has_wide_characters=has_wide_characters)


def _infer_normalization(
    results: Sequence[PreprocessResult], peaks: np.ndarray
) -> NormalizationSpec | None:
    """Return the normalization that gray splits already have, if any. `peaks` are the first's."""
    splits = [result.images for result in results if len(result.images)]
    splits = [images if images.ndim == 3 else images[..., 0] for images in splits]
    samples = splits[0][select_sample_indices(len(splits[0]))]
    nonblank_samples = samples[samples.any(axis=(1, 2))]
    if not len(nonblank_samples) or np.percentile(peaks[peaks > 0], DIM_PERCENTILE) < MIN_FULL_PEAK:
        return None
    normalization = _measure_normalization(nonblank_samples)
    if normalization is None:
        return None
    has_column_gap = measurements.count_runs(samples.max(axis=1) > MID_GRAY) > 1
    return _flag_wide_characters(_add_statistic_bounds(normalization, splits), has_column_gap)


def _measure_normalization(images: np.ndarray) -> NormalizationSpec | None:
    """Return the box, center and stroke width of uint8 [N, H, W], unless they vary too much."""
    size = np.array(images.shape[1:])
    foregrounds = [image / np.float32(image.max()) for image in images]
    boxes = [
        measurements.find_bounding_box(foreground > STROKE_EDGE_THRESHOLD)
        for foreground in foregrounds
    ]
    starts = np.array([(rows.start, columns.start) for rows, columns in boxes])
    stops = np.array([(rows.stop, columns.stop) for rows, columns in boxes])
    fills = ((stops - starts) / size).max(axis=1)
    median_fill = np.median(fills)
    if median_fill < MIN_FILL or fills.std() > MAX_FILL_DEVIATION * median_fill:
        return None

    box_centers = (starts + stops - 1) / 2
    image_statistics = measurements.compute_image_statistics(images)
    mass_centers = image_statistics[:, [measurements.CENTER_ROW, measurements.CENTER_COLUMN]]
    uses_center_of_mass = bool(mass_centers.std(axis=0).sum() < box_centers.std(axis=0).sum())
    centers = mass_centers if uses_center_of_mass else box_centers
    if (centers.std(axis=0) / size).max() > MAX_CENTER_DEVIATION:
        return None

    row, column = np.median(centers, axis=0).round(2).tolist()
    height, width = np.maximum(1, median_fill * size).round(2).tolist()
    stroke_widths = [measurements.estimate_stroke_width(foreground) for foreground in foregrounds]
    stroke_width = min(round(float(np.median(stroke_widths)), 2), int(size.max()))
    return NormalizationSpec((height, width), (row, column), uses_center_of_mass, stroke_width)


def _add_statistic_bounds(
    normalization: NormalizationSpec, splits: Sequence[np.ndarray]
) -> NormalizationSpec:
    """Set bounds that admit every image of `splits` that is not blank, with a small margin."""
    statistics = np.concatenate([measurements.compute_image_statistics(split) for split in splits])
    statistics = statistics[statistics[:, measurements.PEAK] > 0]
    minima = statistics.min(axis=0)
    maxima = statistics.max(axis=0)
    margin = ABSOLUTE_MARGIN + (maxima - minima) * max(MIN_RELATIVE_MARGIN, len(statistics) ** -0.5)
    return replace(
        normalization,
        min_statistics=tuple((minima - margin).round(3).tolist()),
        max_statistics=tuple((maxima + margin).round(3).tolist()),
    )
