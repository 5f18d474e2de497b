"""Inference of the stored values that stand for black and white, and scaling to uint8."""

import numpy as np

from mnistlm.errors import InputError
from mnistlm.imaging.config import PixelRange, PreprocessConfig

UNIT_RANGE = (0.0, 1.0)
SIGNED_RANGE = (-1.0, 1.0)
UINT8_RANGE = (0.0, 255.0)
UINT16_RANGE = (0.0, 65535.0)
STANDARD_RANGES = (UNIT_RANGE, SIGNED_RANGE, UINT8_RANGE, UINT16_RANGE)
DEFAULT_RANGE_BY_DTYPE = {
    "uint8": UINT8_RANGE,
    "float32": UNIT_RANGE,
    "float64": UNIT_RANGE,
    "bool": UNIT_RANGE,
}
CHUNK_VALUE_COUNT = 1 << 18  # scaled at a time, so that no float copy of a whole dataset is made
MAX_MAGNITUDE = 1e30  # a larger value counts as infinite

# Inferring a dataset's range.
MAX_OVERSHOOT = 0.2  # by which resampled floats may exceed a standard range, as a fraction of it
# The fraction of a standard range's top that the maximum must exceed. Data below it, such as
# counts from 0 to 16, has a range of its own.
MIN_USED_FRACTION = {UNIT_RANGE: 0.125, SIGNED_RANGE: 0.0, UINT8_RANGE: 0.126, UINT16_RANGE: 0.5}
MIN_UINT8_PEAK = MIN_USED_FRACTION[UINT8_RANGE] * 255
MIN_USED_NEGATIVE_FRACTION = 0.9  # the same for the bottom of a range that is negative
MAX_OUTLIER_FRACTION = 1 / 200  # of an image's pixels, or of a dataset's images
MIN_OUTLIER_RANK = 3  # in a small image, the value of this rank is the first that is trusted
OUTLIER_FACTOR = 2  # a value this many times as far from the background as the rest is an outlier
OUTLIER_CANDIDATE_COUNT = 256  # the images with the most extreme values, which are examined

# Testing whether one image can be in a given range.
MAX_NOISE_OVERSHOOT = 0.6  # by which noise may exceed the range, as a fraction of it
MAX_STRAY_FRACTION = 0.01  # of an image's pixels, that may lie further out still
MIN_PEAK_FRACTION = 0.02  # of the range; an image that stays below it is on a smaller scale
FULL_INTENSITY_PEAK = 200  # if every training image peaks above this, so should a later one


def format_pixel_range(pixel_range: PixelRange) -> str:
    """Return a range as in "0..255"."""
    return f"{pixel_range[0]:.6g}..{pixel_range[1]:.6g}"


def compute_extremes(batch: np.ndarray, origin: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's minimum and maximum as float [N]. Raise InputError if not finite."""
    flat = batch.reshape(len(batch), -1)
    minima = flat.min(axis=1).astype(float)
    maxima = flat.max(axis=1).astype(float)
    is_finite = np.maximum(abs(minima), abs(maxima)) < MAX_MAGNITUDE
    if not is_finite.all():
        raise InputError(f"{origin}: image {is_finite.argmin() + 1} holds NaN or infinity.")
    return minima, maxima


def infer_dataset_range(batch: np.ndarray, origin: str) -> PixelRange:
    """Return the standard range that `batch` fills, or else its extremes without outliers."""
    if batch.dtype == np.uint8 and batch[0].max() > MIN_UINT8_PEAK:
        return UINT8_RANGE
    minima, maxima = compute_extremes(batch, origin)
    high = _find_robust_maximum(batch, maxima, float(np.median(minima)), sign=1)
    low = -_find_robust_maximum(batch, -minima, -float(np.median(maxima)), sign=-1)
    for standard_range in STANDARD_RANGES:
        if _fills_range(low, high, batch.dtype, standard_range):
            return standard_range
    if high <= low:
        return UINT8_RANGE if 0 <= low <= 255 else (low, low + 1)
    return (0.0 if 0 <= low <= high / 2 else low), high


def _fills_range(low: float, high: float, dtype: np.dtype, pixel_range: PixelRange) -> bool:
    """Return whether values from `low` to `high` lie in a standard range, and use enough of it."""
    bottom, top = pixel_range
    tolerance = MAX_OVERSHOOT * (top - bottom) if dtype.kind == "f" and top == 1 else 0
    if low < bottom - tolerance or high > top + tolerance:
        return False
    uses_bottom = bottom == 0 or low < MIN_USED_NEGATIVE_FRACTION * bottom
    return uses_bottom and high > MIN_USED_FRACTION[pixel_range] * top


def _find_robust_maximum(
    batch: np.ndarray, maxima: np.ndarray, background: float, sign: int
) -> float:
    """Return the maximum of `sign` × `batch`, without hot pixels and corrupt images.

    `maxima` [N] and the `background` level are those of `sign` × `batch`.
    """
    pixel_count = batch[0].size
    rank = min(max(MIN_OUTLIER_RANK, int(MAX_OUTLIER_FRACTION * pixel_count)), pixel_count)
    robust_maxima = []
    for index in np.argsort(-maxima, kind="stable")[:OUTLIER_CANDIDATE_COUNT]:
        values = sign * batch[index].ravel().astype(float)
        robust_maxima.append(np.partition(values, -rank)[-rank])
    robust_maxima.sort(reverse=True)
    typical = robust_maxima[min(int(MAX_OUTLIER_FRACTION * len(batch)), len(robust_maxima) - 1)]
    if typical <= background:  # the foreground itself consists of single pixels
        return float(maxima.max())
    limit = background + OUTLIER_FACTOR * (typical - background)
    return float(maxima[maxima <= limit].max(initial=typical))


def infer_image_ranges(batch: np.ndarray, config: PreprocessConfig, origin: str) -> np.ndarray:
    """Return float [N, 2]: the range in which to read each image, judged from that image alone.

    It is `config.pixel_range` unless the values cannot be in it, and NaN if they fit no range.
    """
    recorded_range = config.pixel_range
    if recorded_range is None:
        was_dim = batch.dtype == np.uint8 and config.min_peak <= MIN_UINT8_PEAK
        shared_range = UINT8_RANGE if was_dim else infer_dataset_range(batch, origin)
        return np.tile(shared_range, (len(batch), 1))
    minima, maxima = compute_extremes(batch, origin)
    ranges = np.tile(recorded_range, (len(batch), 1))
    has_training_dtype = batch.dtype.name == config.pixel_type
    is_sensor_data = recorded_range not in STANDARD_RANGES and batch.dtype != np.uint8
    if has_training_dtype and (is_sensor_data or config.is_range_explicit):
        return ranges

    fits_recorded = _lies_in_range(batch, minima, maxima, recorded_range)
    fits_recorded &= _can_store_range(batch.dtype, recorded_range)
    is_unresolved = ~fits_recorded
    trained_on_dim_images = has_training_dtype and config.min_peak < 2 * MIN_PEAK_FRACTION * 255
    if not trained_on_dim_images:
        is_unresolved |= _is_too_dim(minima, maxima, recorded_range)
    for standard_range in STANDARD_RANGES:
        if is_unresolved.any() and _can_store_range(batch.dtype, standard_range):
            matches = is_unresolved & _matches_range(batch, minima, maxima, standard_range)
            ranges[matches] = standard_range
            is_unresolved &= ~matches
    is_unresolved &= ~fits_recorded | (minima < 0)  # a dim image stays in the recorded range
    if config.min_peak < FULL_INTENSITY_PEAK:
        ranges[is_unresolved] = np.nan
        return ranges

    # Counts from 0 to 16, or 12 bits stored in 16, fill only a little of a standard range.
    used_fraction = (maxima - ranges[:, 0]) / np.ptp(ranges, axis=1)
    uses_little = used_fraction > MIN_PEAK_FRACTION
    uses_little &= used_fraction <= MIN_USED_FRACTION[UINT8_RANGE]
    is_unresolved |= uses_little & (ranges[:, 1] > 1)
    extremes = np.stack([minima, np.maximum(maxima, minima + 1e-6)], axis=1)
    ranges[is_unresolved] = extremes[is_unresolved]
    return ranges


def _matches_range(
    batch: np.ndarray, minima: np.ndarray, maxima: np.ndarray, standard_range: PixelRange
) -> np.ndarray:
    """Return bool [N]: whether each image is plausibly stored in `standard_range`."""
    matches = _lies_in_range(batch, minima, maxima, standard_range)
    if standard_range != DEFAULT_RANGE_BY_DTYPE.get(batch.dtype.name):
        matches &= ~_is_too_dim(minima, maxima, standard_range)
    if batch.dtype.kind != "f" and standard_range[1] <= 1:  # binary pixels have no noise
        matches &= maxima <= standard_range[1]
    return matches


def _can_store_range(dtype: np.dtype, pixel_range: PixelRange) -> bool:
    if dtype.kind not in "ub":
        return True
    max_value = 1 if dtype.kind == "b" else np.iinfo(dtype).max
    return pixel_range[0] >= 0 and pixel_range[1] <= max_value


def _is_too_dim(minima: np.ndarray, maxima: np.ndarray, pixel_range: PixelRange) -> np.ndarray:
    magnitudes = np.maximum(abs(minima), abs(maxima))
    return (magnitudes > 0) & (magnitudes < MIN_PEAK_FRACTION * (pixel_range[1] - pixel_range[0]))


def _lies_in_range(
    batch: np.ndarray, minima: np.ndarray, maxima: np.ndarray, pixel_range: PixelRange
) -> np.ndarray:
    """Return bool [N]: whether each image lies in `pixel_range`, but for noise and hot pixels."""
    # With the usual tolerance, standardized values would pass for a noisy -1..1.
    overshoot = MAX_OVERSHOOT / 2 if pixel_range == SIGNED_RANGE else MAX_NOISE_OVERSHOOT
    tolerance = overshoot * (pixel_range[1] - pixel_range[0])
    bottom = pixel_range[0] - tolerance
    top = pixel_range[1] + tolerance
    is_inside = (minima >= bottom) & (maxima <= top)
    outside_indices = np.flatnonzero(~is_inside)
    step = _count_images_per_chunk(batch)
    for start in range(0, len(outside_indices), step):
        indices = outside_indices[start : start + step]
        values = batch[indices].reshape(len(indices), -1)
        is_inside[indices] = ((values < bottom) | (values > top)).mean(axis=1) <= MAX_STRAY_FRACTION
    return is_inside


def _count_images_per_chunk(batch: np.ndarray) -> int:
    return max(1, CHUNK_VALUE_COUNT // batch[0].size)


def scale_to_uint8(batch: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, int]:
    """Map each image's row of `ranges` [N, 2] to 0..255. Also return how many were clipped."""
    if batch.dtype == np.uint8 and (ranges == UINT8_RANGE).all():
        return batch, 0
    scaled = np.empty(batch.shape, np.uint8)
    clipped_count = 0
    step = _count_images_per_chunk(batch)
    for start in range(0, len(batch), step):
        chunk = slice(start, start + step)
        low, high = ranges[chunk].T[:, :, None]
        values = np.rint((batch[chunk].reshape(len(low), -1) - low) * (255 / (high - low)))
        clipped_count += int(((values.min(axis=1) < 0) | (values.max(axis=1) > 255)).sum())
        scaled[chunk] = values.clip(0, 255).reshape(-1, *batch.shape[1:])
    return scaled, clipped_count


def to_uint8(image: np.ndarray, origin: str, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Scale one image from `pixel_range` to uint8.

    Without `pixel_range`, uint8 is returned unchanged, and any other image takes its own range,
    which suits a foreground that is measured against its background.
    """
    if pixel_range:
        compute_extremes(image[None], origin)  # rejects NaN
    elif image.dtype == np.uint8:
        return image
    else:
        pixel_range = infer_dataset_range(image[None], origin)
    scaled, _ = scale_to_uint8(image[None], np.array([pixel_range]))
    return scaled[0]
