"""Cleaning: from a photo or scan of one character or object to a normalized image.

    tight_crop.py      a character that fills its image needs only a threshold
    foreground.py      otherwise: polarity, background, texture and ruling are removed
    character.py       the connected components that make up the character are selected
    normalization.py   its stroke width, size and position are made those of the training images

`mnistlm predict --stages` draws the result of each step.
"""

from dataclasses import dataclass

import numpy as np

from mnistlm.imaging.character import contains_multiple_characters, extract_main_character
from mnistlm.imaging.config import (
    NormalizationSpec,
    PreprocessConfig,
    Size,
    make_standard_normalization,
)
from mnistlm.imaging.foreground import extract_foreground
from mnistlm.imaging.measurements import find_bounding_box, get_border_pixels
from mnistlm.imaging.normalization import (
    MIN_RELATIVE_WIDTH_IN_CROP,
    equalize_strokes,
    normalize_character,
    scale_and_center,
)
from mnistlm.imaging.tight_crop import MAX_CERTAIN_CROP_SIDE, MIN_SPAN_FRACTION, extract_tight_crop

# Objects on a plain background.
MIN_OBJECT_NOISE = 4  # gray levels
OBJECT_NOISE_FACTOR = 4  # times the border's median absolute deviation
MIN_OBJECT_SIGNAL_TO_NOISE = 2
OBJECT_EDGE_THRESHOLD = 0.08  # of the object's greatest contrast with the background


@dataclass(frozen=True)
class CleanupResult:
    """The result of each step of cleaning.

    Attributes:
        foreground: float32 [H, W], from 0 on the background to about 1.
        character: The selected foreground, cropped. None for a blank image.
        image: uint8, normalized, of the config's size.
        has_multiple_characters: Whether the image seems to hold more than one character.
    """

    foreground: np.ndarray
    character: np.ndarray | None
    image: np.ndarray
    has_multiple_characters: bool = False


def extract_and_normalize(gray: np.ndarray, config: PreprocessConfig) -> CleanupResult:
    """Clean uint8 [H, W] to `config.normalization`, or to the standard one if that is None."""
    normalization = config.normalization or make_standard_normalization(config.kind, config.size)
    if config.kind == "objects":
        return _clean_object(gray, config.size, normalization)
    return _clean_character(gray, config.size, normalization)


def _clean_character(
    gray: np.ndarray, size: Size, normalization: NormalizationSpec
) -> CleanupResult:
    def make_result(
        foreground: np.ndarray, character: np.ndarray, image: np.ndarray
    ) -> CleanupResult:
        if normalization.has_wide_characters:
            return CleanupResult(foreground, character, image)
        has_multiple = contains_multiple_characters(foreground, character)
        return CleanupResult(foreground, character, image, has_multiple)

    tight_crop = extract_tight_crop(gray) if normalization.detects_tight_crops else None
    if tight_crop is None or max(gray.shape) > MAX_CERTAIN_CROP_SIDE:
        foreground, noise_level = extract_foreground(gray)
        character = extract_main_character(foreground, noise_level)
        # What a threshold takes for a large character may be a small one, with ruling or a shadow.
        if character is not None and (tight_crop is None or not _spans_image(character, gray)):
            image = normalize_character(equalize_strokes(character), size, normalization)
            return make_result(foreground, character, image)
        if tight_crop is None:
            return CleanupResult(foreground, None, np.zeros(size, np.uint8))
    foreground, character = tight_crop
    image = normalize_character(character, size, normalization, MIN_RELATIVE_WIDTH_IN_CROP)
    return make_result(foreground, character, image)


def _spans_image(character: np.ndarray, gray: np.ndarray) -> bool:
    return bool(np.divide(character.shape, gray.shape).max() >= MIN_SPAN_FRACTION)


def _clean_object(gray: np.ndarray, size: Size, normalization: NormalizationSpec) -> CleanupResult:
    """Crop a solid object on a plain background, and keep its shades."""
    border = get_border_pixels(gray)
    background_level = np.median(border)
    contrast = abs(gray - np.float32(background_level)).astype(np.float32)
    border_deviation = np.median(abs(border - background_level))
    noise_level = max(MIN_OBJECT_NOISE, OBJECT_NOISE_FACTOR * border_deviation)
    peak = contrast.max()
    if peak <= MIN_OBJECT_SIGNAL_TO_NOISE * noise_level:
        return CleanupResult(contrast / 255, None, np.zeros(size, np.uint8))
    contrast[contrast <= noise_level] = 0
    box = find_bounding_box(contrast > max(noise_level, OBJECT_EDGE_THRESHOLD * peak))
    subject = contrast[box] / peak
    return CleanupResult(contrast / 255, subject, scale_and_center(subject, size, normalization))
