"""Applying a PreprocessConfig. Each image is treated alone, so its batch cannot affect it."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from mnistlm.errors import InputError
from mnistlm.imaging.arrays import is_pillow_batch, to_array, to_image_batch
from mnistlm.imaging.config import (
    MID_GRAY,
    PixelRange,
    PreprocessConfig,
    PreprocessOverrides,
    Size,
)
from mnistlm.imaging.image_file import ImageBatch, ImageFile
from mnistlm.imaging.measurements import compute_border_means, get_border_indices, is_normalized
from mnistlm.imaging.pixel_range import (
    MIN_UINT8_PEAK,
    SIGNED_RANGE,
    STANDARD_RANGES,
    UINT8_RANGE,
    UNIT_RANGE,
    compute_extremes,
    format_pixel_range,
    infer_image_ranges,
    scale_to_uint8,
)
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_shape
from mnistlm.utils.progress import track_progress

if TYPE_CHECKING:
    from mnistlm.imaging.cleanup import CleanupResult

MAX_DECODED_SIDE = 900  # pixels; a larger file is downsampled to about this as it is decoded
MAX_DECODED_BYTES = 4 << 20  # of decoded images that are held at once
MAX_DARK_BORDER = 100  # an image is inverted only if that brings its border's mean down to this


class Operation(Enum):
    """A preprocessing step that the user is told about. The value completes "The image was"."""

    SCALE_FROM_RANGE = "scaled from the range {pixel_range} (--pixel-range overrides)"
    SCALE_FROM_EXTREMES = "scaled from their own extremes (--pixel-range overrides)"
    CLIP = "clipped to the pixel range"
    REMOVE_ALPHA = "read as RGBA, and put on a plain background"
    CONVERT_TO_GRAY = "turned from colour to grey"
    INVERT = "inverted, to be light on dark"
    RESIZE = "resized to {size}"
    CLEAN = "cleaned, cropped and centred at {size}"


@dataclass(frozen=True)
class ImageChange:
    """An operation, with its target size or source range if it has one."""

    operation: Operation
    size: Size | None = None
    pixel_range: PixelRange | None = None


class ImagesChanged(Diagnostic, frozen=True):
    """`change` was applied to `changed_count` of `total_count` images."""

    change: ImageChange
    changed_count: int
    total_count: int

    def format_message(self) -> str:
        if self.total_count == 1:
            subject = "The image"
        elif self.changed_count < self.total_count:
            subject = f"{self.changed_count:,} of the {self.total_count:,} images"
        else:
            subject = "The images"
        verb = "was" if self.changed_count == 1 else "were"
        change = self.change
        description = change.operation.value.format(
            size=change.size and format_shape(change.size),
            pixel_range=change.pixel_range and format_pixel_range(change.pixel_range),
        )
        return f"{subject} {verb} {description}."

    @property
    def deduplication_key(self) -> Hashable:
        return self.change


@dataclass
class PreprocessResult:
    """Preprocessed images, with what was done to them.

    Attributes:
        images: uint8 [N, *config.shape], one for each input that could be read.
        has_multiple_characters: bool [N], whether each seems to hold more than one character.
        change_counts: The number of images to which each change was applied.
        max_border_mean: The highest border mean, before resizing, of the images that were not
            cleaned, in the polarity of training.
        failures: The error message for each input that could not be read, by its index.
        layout_diagnostics: What was inferred about the axes of an array.
    """

    images: np.ndarray
    has_multiple_characters: np.ndarray
    change_counts: Counter[ImageChange] = field(default_factory=Counter)
    max_border_mean: float = 0.0
    failures: dict[int, str] = field(default_factory=dict)
    layout_diagnostics: list[Diagnostic] = field(default_factory=list)

    @classmethod
    def from_preprocessed(cls, images: np.ndarray) -> "PreprocessResult":
        """Wrap images that are known to need no preprocessing."""
        return cls(images, np.zeros(len(images), bool))

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """What was inferred, and each kind of change that was made."""
        return self.merge_diagnostics([self])

    @staticmethod
    def merge_diagnostics(results: Sequence["PreprocessResult"]) -> list[Diagnostic]:
        """Return the diagnostics of `results`, with their images counted together."""
        total_count = sum(len(result.images) for result in results)
        change_counts = sum((result.change_counts for result in results), Counter[ImageChange]())
        return [
            *(diagnostic for result in results for diagnostic in result.layout_diagnostics),
            *(ImagesChanged(change, count, total_count) for change, count in change_counts.items()),
        ]


def preprocess_images(
    images: ImageBatch,
    config: PreprocessConfig,
    overrides: PreprocessOverrides | None = None,
    origin: str = "The array",
) -> PreprocessResult:
    """Convert a batch to a model's input, without modifying `images`.

    A file of the model's own size is cleaned if it is not normalized; an array of that size is not.
    An unreadable file is listed in the result's `failures`, whereas an invalid array raises
    InputError, which calls it `origin`.
    """
    preprocessor = _Preprocessor(config, overrides or PreprocessOverrides())
    if isinstance(images, np.ndarray):
        return preprocessor.process_array(images, origin, from_files=False)
    from mnistlm.imaging.pillow_io import warning_filter

    with warning_filter:
        return preprocessor.process_files(images)


def preprocess_in_memory(
    images: Any, config: PreprocessConfig, overrides: PreprocessOverrides | None = None
) -> PreprocessResult:
    """Convert one or many arrays, tensors or Pillow images to a model's input.

    A Pillow image gives the same result as its file. Any unreadable image raises InputError.
    """
    if not is_pillow_batch(images):
        images = to_array(images)
        if images.shape == (0, *config.shape):
            return PreprocessResult.from_preprocessed(images.astype(np.uint8))
    batch, layout_diagnostics = to_image_batch(images, config.expected_sizes, "The array")
    result = preprocess_images(batch, config, overrides)
    if result.failures:
        raise InputError(result.failures[min(result.failures)])
    result.layout_diagnostics = layout_diagnostics
    return result


def is_preprocessed(image: np.ndarray, config: PreprocessConfig) -> bool:
    """Return, in microseconds, whether one uint8 array would come out unchanged and not blank."""
    if config.pixel_range != UINT8_RANGE or config.inverted or config.mode == "clean":
        return False
    flat = image.ravel()
    border_indices = get_border_indices(config.shape)
    border_mean = sum(flat.take(border_indices).tobytes()) / len(border_indices)
    peak = flat.item(flat.argmax())
    return border_mean <= MID_GRAY and peak > max(border_mean, MIN_UINT8_PEAK)


def find_blank_images(images: np.ndarray, config: PreprocessConfig) -> np.ndarray:
    """Return bool [N]: which preprocessed images are uniform, unless the model accepts those."""
    is_blank = np.zeros(len(images), bool)
    if len(images) and not config.accepts_blank:
        flat = images.reshape(len(images), -1)
        candidates = np.flatnonzero(flat.max(axis=1) == flat[:, 0])
        is_blank[candidates] = flat[candidates].min(axis=1) == flat[candidates, 0]
    return is_blank


def clean_image(gray: np.ndarray, config: PreprocessConfig) -> "CleanupResult":
    """Extract the subject of uint8 [H, W], and normalize it for `config`."""
    from mnistlm.imaging.cleanup import extract_and_normalize
    from mnistlm.imaging.resize import downsample

    return extract_and_normalize(downsample(gray, MAX_DECODED_SIDE), config)


def _decode_in_batches(
    image_files: Sequence[ImageFile], max_side: int, failures: dict[int, str]
) -> Iterator[tuple[Sequence[int], np.ndarray]]:
    """Yield (indices, batch) for each run of files of one shape. Add errors to `failures`."""
    from mnistlm.imaging.decode import decode_image

    def decode_each() -> Iterator[tuple[int, np.ndarray]]:
        progress = track_progress(image_files, "Reading pictures", len(image_files))
        for index, image_file in enumerate(progress):
            try:
                yield index, decode_image(image_file, max_side)[0]
            except InputError as error:
                failures[index] = str(error)

    def get_batch_key(decoded: tuple[int, np.ndarray]) -> Hashable:
        index, image = decoded
        if image.dtype != np.uint8:  # its values may be invalid, which must not fail the others
            return index
        return image.shape, index * image.nbytes // MAX_DECODED_BYTES

    for _, run in groupby(decode_each(), get_batch_key):
        indices, images = zip(*run, strict=True)
        yield indices, np.stack(images)


class _Preprocessor:
    """Applies the steps in order: pixel range, channels, polarity, then resizing or cleaning."""

    def __init__(self, config: PreprocessConfig, overrides: PreprocessOverrides) -> None:
        self.config = config
        self.overrides = overrides
        self.mode = config.mode if overrides.mode == "auto" else overrides.mode
        self.change_counts: Counter[ImageChange] = Counter()
        self.max_border_mean = 0.0

    def process_files(self, image_files: Sequence[ImageFile]) -> PreprocessResult:
        """Decode and preprocess `image_files`, leaving out those that fail."""
        images = np.empty((len(image_files), *self.config.shape), np.uint8)
        has_multiple = np.zeros(len(image_files), bool)
        failures: dict[int, str] = {}
        count = 0
        max_side = max(MAX_DECODED_SIDE, *self.config.source_size)
        for indices, batch in _decode_in_batches(image_files, max_side, failures):
            try:
                result = self.process_array(batch, str(image_files[indices[0]]), from_files=True)
            except InputError as error:
                failures |= dict.fromkeys(indices, str(error))
                continue
            images[count : count + len(batch)] = result.images
            has_multiple[count : count + len(batch)] = result.has_multiple_characters
            count += len(batch)
        return PreprocessResult(
            images[:count], has_multiple[:count], self.change_counts, self.max_border_mean, failures
        )

    def process_array(self, batch: np.ndarray, origin: str, from_files: bool) -> PreprocessResult:
        """Preprocess [N, H, W] or [N, H, W, C]. The result's tallies include earlier calls."""
        if self.overrides.transpose:
            batch = batch.swapaxes(1, 2)
        batch = self._convert_channels(self._scale_values(batch, origin))
        images, needs_cleaning = self._invert_and_resize(batch, origin, from_files)
        has_multiple = np.zeros(len(batch), bool)
        if needs_cleaning.any():
            if images is batch:
                images = images.copy()
            indices = np.flatnonzero(needs_cleaning)
            for index in track_progress(indices, "Cleaning images", len(indices)):
                cleaned = clean_image(batch[index], self.config)
                images[index] = cleaned.image
                has_multiple[index] = cleaned.has_multiple_characters
            self.change_counts[ImageChange(Operation.CLEAN, self.config.size)] += len(indices)
        if images.ndim == 3 and self.config.channels > 1:
            images = np.repeat(images[..., None], self.config.channels, axis=3)
        return PreprocessResult(
            np.ascontiguousarray(images), has_multiple, self.change_counts, self.max_border_mean
        )

    def _scale_values(self, batch: np.ndarray, origin: str) -> np.ndarray:
        if self.overrides.pixel_range:
            compute_extremes(batch, origin)  # rejects NaN
            ranges = np.tile(self.overrides.pixel_range, (len(batch), 1))
        else:
            ranges = infer_image_ranges(batch, self.config, origin)
            self._count_inferred_ranges(ranges, batch.dtype, origin)
        batch, clipped_count = scale_to_uint8(batch, ranges)
        self.change_counts[ImageChange(Operation.CLIP)] += clipped_count
        return batch

    def _count_inferred_ranges(self, ranges: np.ndarray, dtype: np.dtype, origin: str) -> None:
        """Count the `ranges` [N, 2] that are not the model's. Raise InputError if ambiguous."""
        model_range = self.config.pixel_range or UINT8_RANGE
        if (ranges == model_range).all():
            return
        range_counts = Counter((low, high) for low, high in ranges.tolist())
        if np.isnan(ranges).any() or range_counts.keys() >= {SIGNED_RANGE, UNIT_RANGE}:
            raise InputError(
                f"{origin} holds {dtype.name} values in no one range that the model knows; it was "
                f"trained on {format_pixel_range(model_range)}. Give --pixel-range LOW:HIGH, the "
                "values of black and of white."
            )
        del range_counts[model_range]
        for pixel_range, count in sorted(range_counts.items()):
            if pixel_range in STANDARD_RANGES or self.config.pixel_range is None:
                change = ImageChange(Operation.SCALE_FROM_RANGE, pixel_range=pixel_range)
            else:
                change = ImageChange(Operation.SCALE_FROM_EXTREMES)
            self.change_counts[change] += count

    def _convert_channels(self, batch: np.ndarray) -> np.ndarray:
        """Return RGB only if the model takes color and cannot clean; otherwise [N, H, W]."""
        if batch.ndim == 3:
            return batch
        if batch.shape[3] == 4:
            from mnistlm.imaging.color import remove_alpha

            batch = np.stack([remove_alpha(image) for image in batch])
            self.change_counts[ImageChange(Operation.REMOVE_ALPHA)] += len(batch)
        if self.config.channels == 3 and self.mode != "clean" and not self.config.normalization:
            return batch
        gray = batch[..., 0].copy()
        color_indices = np.flatnonzero((batch != batch[..., :1]).any(axis=(1, 2, 3)))
        if len(color_indices):
            from mnistlm.imaging.color import to_grayscale

            gray[color_indices] = [to_grayscale(batch[index]) for index in color_indices]
            self.change_counts[ImageChange(Operation.CONVERT_TO_GRAY)] += len(color_indices)
        return gray

    def _invert_and_resize(
        self, batch: np.ndarray, origin: str, from_files: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the images at the model's size, and bool [N]: which need cleaning instead."""
        config = self.config
        size = batch.shape[1:3]
        needs_cleaning = np.zeros(len(batch), bool)
        if self.mode == "none":
            if size != config.size:
                raise InputError(
                    f"{origin} is {format_shape(size)}, but with --prepare none the model takes "
                    f"only {format_shape(config.size)}. Give --prepare fit."
                )
            return batch, needs_cleaning
        normalization = config.normalization if self.mode == "auto" else None
        if self.mode == "clean" or (normalization and size not in config.expected_sizes):
            return np.empty((len(batch), *config.size), np.uint8), ~needs_cleaning

        needs_inverting = self._find_images_to_invert(batch)
        images = batch
        if needs_inverting.any():
            images = batch.copy()
            images[needs_inverting] = ~batch[needs_inverting]
        if size != config.size:
            from mnistlm.imaging.resize import resize_and_pad

            images = resize_and_pad(images, config.content_size, config.size)
        if normalization and from_files:
            needs_cleaning = ~is_normalized(images, normalization)
        inverted_count = int((needs_inverting & ~needs_cleaning).sum())
        self.change_counts[ImageChange(Operation.INVERT)] += inverted_count
        if size != config.size:
            resized_count = int((~needs_cleaning).sum())
            self.change_counts[ImageChange(Operation.RESIZE, config.content_size)] += resized_count
        return images, needs_cleaning

    def _find_images_to_invert(self, batch: np.ndarray) -> np.ndarray:
        """Return bool [N]: invert as in training, unless that would leave a light background."""
        inverted = self.config.inverted
        border_means = compute_border_means(batch)
        if inverted:
            border_means = 255 - border_means
        self.max_border_mean = max(self.max_border_mean, float(border_means.max()))
        limit = self.config.max_border_mean
        if limit is None:
            return np.full(len(batch), inverted)
        is_light = border_means > max(limit, MID_GRAY)
        would_be_dark = 255 - border_means <= max(limit, MAX_DARK_BORDER)
        return inverted ^ (is_light & would_be_dark)
