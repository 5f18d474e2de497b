"""Compares an exported file's scores with those of `predict`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mnistlm.errors import RunError
from mnistlm.models import AnyModel
from mnistlm.utils.diagnostics import Diagnostic

MIN_IMAGE_COUNT = 1_000  # if the dataset has as many
MAX_IMAGE_COUNT = 10_000
MULTIPLY_ADD_BUDGET = 25_000_000_000  # over all images; reference kernels are slow
INK_FRACTION = 0.25  # of the pixels of a random image
SCORE_TOLERANCE = 1e-3  # for float32: relative to the largest score, or to 1 if that is larger

# Takes the number of images that are needed. Returns preprocessed images, or None without data.
ImageLoader = Callable[[int], np.ndarray | None]


class VerifiedOnRandomImages(Diagnostic, frozen=True):
    """The model's dataset could not be loaded to verify an export."""

    reason: str

    def format_message(self) -> str:
        return f"The export is verified on random images, not on real ones. {self.reason}"


class Agreement(NamedTuple):
    """How a file's scores compare with those of `predict`. The fields are keys of the JSON."""

    patterns: int  # images compared
    differing_labels: int
    gap: float  # the largest difference of a score


def load_verification_images(model: AnyModel, load_images: ImageLoader) -> np.ndarray:
    """Return images spread evenly over the dataset, or random ones if there is no dataset."""
    connection_count = sum(member.net.connection_count for member in model.members)
    count = min(max(MULTIPLY_ADD_BUDGET // connection_count, MIN_IMAGE_COUNT), MAX_IMAGE_COUNT)
    images = load_images(count)
    if images is None:
        return generate_random_images((MIN_IMAGE_COUNT, *model.preparation.shape))
    count = min(count, len(images))
    return images[np.arange(count) * len(images) // count]


def generate_random_images(shape: tuple[int, ...]) -> np.ndarray:
    """Return sparse uint8 noise, the same in every call."""
    rng = np.random.default_rng(0)
    intensities = rng.integers(0, 256, shape, np.uint8)
    return intensities * (rng.random(shape, np.float32) < INK_FRACTION)


def compare_scores(scores: np.ndarray, expected: np.ndarray) -> Agreement:
    """Compare two arrays [sample, ..., class]."""
    is_different = scores.argmax(axis=-1) != expected.argmax(axis=-1)
    differing_count = is_different.reshape(len(scores), -1).any(axis=1).sum()
    return Agreement(len(scores), int(differing_count), float(np.abs(scores - expected).max()))


def require_close_scores(agreement: Agreement, expected: np.ndarray, runtime: str) -> None:
    """Raise RunError if a float32 file's scores differ by more than rounding explains."""
    if not agreement.gap <= SCORE_TOLERANCE * max(np.abs(expected).max(), 1):
        raise RunError(
            f"{runtime}'s scores differ by {agreement.gap:.3g}, so the file was not written"
        )


def require_same_labels(
    agreement: Agreement, images_per_difference: int, runtime: str, advice: str = ""
) -> None:
    """Raise RunError if more than one label in `images_per_difference` differs."""
    if agreement.differing_labels * images_per_difference > agreement.patterns:
        raise RunError(
            f"{runtime}'s label differs from that of 'predict' for {agreement.differing_labels:,} "
            f"of {agreement.patterns:,} images; the limit is 1 in {images_per_difference:,}, so "
            f"the file was not written. {advice}".rstrip()
        )
