"""Measuring whether cleaning suits a training set better than resizing.

A sample of the images is preprocessed both ways, and each version is scored by the leave-one-out
error of a kernel ridge classifier on pooled gradients. That ranks the two versions as a short
training of a convolutional network does, but it takes milliseconds and tests on every sample, so
the time goes into cleaning more images.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mnistlm.errors import InputError
from mnistlm.imaging.config import PreprocessConfig, PreprocessOverrides
from mnistlm.imaging.image_file import ImageFile
from mnistlm.imaging.preprocess import preprocess_images
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.sampling import interleave_classes

# The sample. Its cost is estimated from pixel counts, so that no clock affects the choice.
MAX_SAMPLE_COUNT = 400
MIN_SAMPLE_COUNT = 20  # whatever they cost
MAX_TRIAL_SIDE = 160  # pixels; a larger image is downsampled to about this
BUDGET_SECONDS = 0.9
SECONDS_PER_IMAGE = 1.3e-3
SECONDS_PER_DECODED_PIXEL = 1.5e-8
SECONDS_PER_CLEANED_PIXEL = 2e-7

# The classifier.
DIRECTION_COUNT = 8
DIRECTION_CUTOFF = 0.7  # a gradient counts toward a direction if their cosine is above this
GRID_SIDE = 6  # pooling cells along each axis
POOLING_SIGMA = 0.6  # in cells
INTENSITY_WEIGHT = 0.5  # of the pooled pixels, relative to the pooled gradients
RIDGE = 0.01
SCORE_DECIMALS = 6  # so that the order of BLAS's sums cannot break a tie

# More data teaches a network the invariances that cleaning provides, but cannot restore what
# cleaning destroys. So the error ratio must be below (sample count / image count) to this power.
EXTRAPOLATION_EXPONENT = 0.2
MIN_Z_SCORE = 2.0  # of the difference in errors; chance exceeds it about one time in 40


class CleaningChoice(Diagnostic, frozen=True):
    """Whether the images are cleaned, and the errors in `sample_count` images that decided it."""

    cleans: bool
    sample_count: int
    cleaned_error_count: int
    resized_error_count: int

    def format_message(self) -> str:
        evidence = (
            f"a trial on {self.sample_count:,} of them made {self.cleaned_error_count:,} errors "
            f"with cleaning and {self.resized_error_count:,} without"
        )
        if self.cleans:
            return f"Cleaning suits these images: {evidence}. --prepare fit overrides."
        return (
            f"Cleaning does not clearly help these images: {evidence}. --prepare clean overrides."
        )


def run_cleaning_trial(
    image_files: Sequence[ImageFile],
    class_indices: np.ndarray,
    resizing_config: PreprocessConfig,
    cleaning_config: PreprocessConfig,
    overrides: PreprocessOverrides,
) -> CleaningChoice:
    """Compare two configs on a sample of the training files, which have `class_indices` [N].

    The same files in the same order always give the same result.
    """
    from mnistlm.imaging.decode import decode_image
    from mnistlm.imaging.resize import downsample

    cleaning_overrides = replace(overrides, mode="clean")
    resized_images = []
    cleaned_images = []
    labels: list[int] = []
    estimated_seconds = 0.0
    for index in interleave_classes(class_indices)[:MAX_SAMPLE_COUNT]:
        if estimated_seconds > BUDGET_SECONDS and len(labels) >= MIN_SAMPLE_COUNT:
            break
        try:
            image, (height, width) = decode_image(image_files[index], MAX_TRIAL_SIDE)
            batch = downsample(image, MAX_TRIAL_SIDE)[None]
            resized = preprocess_images(batch, resizing_config, overrides)
            cleaned = preprocess_images(batch, cleaning_config, cleaning_overrides)
        except InputError:
            continue  # the file is reported when the whole split is preprocessed
        resized_images.append(resized.images[0])
        cleaned_images.append(cleaned.images[0])
        labels.append(class_indices[index])
        estimated_seconds += SECONDS_PER_IMAGE + SECONDS_PER_DECODED_PIXEL * height * width
        estimated_seconds += SECONDS_PER_CLEANED_PIXEL * batch.shape[1] * batch.shape[2]
    if len(set(labels)) < 2:
        return CleaningChoice(False, len(labels), 0, 0)

    resized_errors, cleaned_errors = (
        find_leave_one_out_errors(_extract_features(np.stack(images)), np.array(labels))
        for images in (resized_images, cleaned_images)
    )
    max_ratio = (len(labels) / len(image_files)) ** EXTRAPOLATION_EXPONENT
    cleans = cleaned_errors.sum() < max_ratio * resized_errors.sum()
    cleans &= _is_significantly_better(cleaned_errors, resized_errors)
    return CleaningChoice(
        bool(cleans), len(labels), int(cleaned_errors.sum()), int(resized_errors.sum())
    )


def _is_significantly_better(errors: np.ndarray, baseline_errors: np.ndarray) -> bool:
    """Return whether `errors` beats `baseline_errors`, both bool [N], by McNemar's test."""
    difference = int(baseline_errors.sum()) - int(errors.sum())
    return difference >= MIN_Z_SCORE * int((errors != baseline_errors).sum()) ** 0.5


def _extract_features(images: np.ndarray) -> np.ndarray:
    """Return float64 [N, F] for uint8 [N, H, W] or [N, H, W, 3]: pooled gradients and pixels."""
    channels = np.moveaxis(images.reshape(*images.shape[:3], -1), 3, 0) / np.float32(255)
    padded = np.pad(channels.mean(axis=0), ((0, 0), (1, 1), (1, 1)), mode="edge")
    row_gradient = padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    column_gradient = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2]
    cutoff = DIRECTION_CUTOFF * np.hypot(row_gradient, column_gradient)
    row_pooling = _make_pooling_matrix(images.shape[1])
    column_pooling = _make_pooling_matrix(images.shape[2])

    def pool(feature_map: np.ndarray) -> np.ndarray:
        return (row_pooling @ feature_map @ column_pooling.T).reshape(len(images), -1)

    features = [INTENSITY_WEIGHT / len(channels) ** 0.5 * pool(channel) for channel in channels]
    for angle in np.linspace(0, 2 * np.pi, DIRECTION_COUNT, endpoint=False, dtype=np.float32):
        projection = np.cos(angle) * column_gradient + np.sin(angle) * row_gradient
        features.append(pool(np.maximum(projection - cutoff, 0)))
    return np.hstack(features)


def _make_pooling_matrix(side: int) -> np.ndarray:
    """Return float64 [GRID_SIDE, side]: a Gaussian window for each cell."""
    cell_side = side / GRID_SIDE
    centers = (np.arange(GRID_SIDE) + 0.5) * cell_side - 0.5
    return np.exp(-0.5 * ((np.arange(side) - centers[:, None]) / (POOLING_SIGMA * cell_side)) ** 2)


def find_leave_one_out_errors(features: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
    """Return bool [N]: whether each of `features` [N, F] is misclassified when it is left out.

    The classifier is ridge regression onto one-hot targets Y, with a Gaussian kernel K. With
    A = inv(K + RIDGE × I), the prediction for sample i without it is Y[i] - (A @ Y)[i] / A[i, i].
    """
    squared_norms = (features * features).sum(axis=1)
    squared_distances = squared_norms[:, None] + squared_norms - 2 * features @ features.T
    kernel = np.exp(-squared_distances / max(squared_distances.mean(), 1e-6))
    inverse = np.linalg.inv(kernel + RIDGE * np.eye(len(features)))
    classes = np.unique(class_indices)
    targets = (class_indices[:, None] == classes).astype(float)
    scores = targets - inverse @ targets / np.diag(inverse)[:, None]
    return classes[scores.round(SCORE_DECIMALS).argmax(axis=1)] != class_indices
