"""Recognition of whole lines with a CTC model.

Each layer refines the character boxes of the one below: `decode_lines` takes preprocessed images
and gives each character one column, `recognize_lines` takes any images and gives it a range of
columns, and `fit_boxes_to_mask` gives it the rows of its foreground.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np

from mnistlm.errors import InputError
from mnistlm.imaging.text_line import PreprocessedLine, preprocess_line
from mnistlm.models import AnyModel, Model
from mnistlm.ocr.ctc_decode import collapse_path, compute_mean_probability
from mnistlm.ocr.recognizer import MIN_FULL_SIZE_HEIGHT, LineCrop, insert_unknowns
from mnistlm.ocr.regex_decode import Automaton, compile_pattern
from mnistlm.ocr.results import Box, Character, LineRecognition

CHUNK_LINE_COUNT = 1024  # lines that are preprocessed at once

# Test-time augmentation. The network's strides make its scores depend a little on where a line
# starts, so a line with a low confidence is scored again after a shift.
RESCORING_CONFIDENCE = 0.6
SHIFT_X = 2  # pixels of the preprocessed image
SHIFT_Y = 1

MAX_CHARACTER_HALF_WIDTH = 0.4  # of the preprocessed image's height
MIN_CHARACTER_COLUMN_PEAK = 100  # of 255, for a preprocessed column to be part of a character
FULL_INTENSITY_QUANTILE = 0.98  # of a crop's strokes: the intensity that is rendered as black
MAX_CHARACTER_TAIL_WIDTH = 0.6  # text heights: narrower foreground is part of what it touches
MIN_UNREAD_EXTENT = 0.08  # text heights: smaller foreground is not reported


@dataclass(frozen=True)
class CtcRecognizer:
    """A `Recognizer` for a model that takes whole lines."""

    model: AnyModel
    threads: int
    orientation_sample_size: ClassVar[int] = 150

    def recognize(
        self, crops: Sequence[LineCrop], pattern: str | None = None
    ) -> list[LineRecognition]:
        images = [_render_dark_on_white(crop) for crop in crops]
        recognitions = []
        for crop, recognition in zip(crops, self.recognize_images(images, pattern), strict=True):
            fitted = fit_boxes_to_mask(recognition, crop.mask, crop.text_height)
            recognitions.append(fitted if pattern else _flag_skipped(fitted, crop.text_height))
        return recognitions

    def recognize_fast(self, crops: Sequence[LineCrop]) -> list[LineRecognition]:
        return self.recognize(crops)

    def recognize_images(
        self, images: Sequence[np.ndarray], pattern: str | None
    ) -> list[LineRecognition]:
        """Apply `recognize_lines` with this model."""
        return recognize_lines(self.model, images, self.threads, pattern)


def is_ctc_model(model: AnyModel) -> bool:
    return model.members[0].net.is_ctc


def recognize_lines(
    model: AnyModel, images: Sequence[np.ndarray], threads: int, pattern: str | None = None
) -> list[LineRecognition]:
    """Recognize images of one line each: uint8 [H, W] of any size, dark on light.

    Each character's box spans its columns and all rows. With a `pattern`, each text is the most
    probable full match. Its confidence is still its probability among all texts, so a line of
    another format gets a low one. A line too short for any match gets no text and the confidence 0.
    """
    if not isinstance(model, Model) or not is_ctc_model(model):
        loss = model.members[0].net.spec.loss
        raise InputError(f"recognizing whole lines needs a model with loss 'ctc', got '{loss}'")
    automaton = None if pattern is None else compile_pattern(pattern, model.classes)
    recognitions = []
    for start in range(0, len(images), CHUNK_LINE_COUNT):
        chunk = images[start : start + CHUNK_LINE_COUNT]
        lines = [preprocess_line(image, model.net.input_size[0]) for image in chunk]
        decoded_lines = decode_lines(model, [line.image for line in lines], threads, automaton)
        for image, line, decoded in zip(chunk, lines, decoded_lines, strict=True):
            characters = _expand_to_column_ranges(decoded.characters, line, image.shape)
            recognitions.append(LineRecognition(characters, decoded.confidence))
    return recognitions


def decode_lines(
    model: Model, images: Sequence[np.ndarray], threads: int, automaton: Automaton | None = None
) -> list[LineRecognition]:
    """Decode preprocessed lines, uint8 [H, W], with test-time augmentation for the uncertain ones.

    Each character's box is the one column at the center of its frames. Unless there is an
    `automaton`, the confidence ignores the classes in the model's `strings.unlabelled`.
    """
    session = model.sliding_window_session
    unlabelled = set() if automaton else set(model.net.strings.unlabelled or "")
    ignored_classes = [index for index, name in enumerate(model.classes) if name in unlabelled]

    def decode_last_variant(
        image: np.ndarray, variant_scores: list[np.ndarray], shift_x: int
    ) -> LineRecognition:
        """Take the text from the last variant, and its confidence from all of them."""
        scores = variant_scores[-1]
        path = automaton.find_best_path(scores) if automaton else scores.argmax(axis=1)
        if path is None:
            return LineRecognition(variant_scores=variant_scores)
        height, width = image.shape
        class_indices = []
        characters = []
        for class_index, start_frame, stop_frame, score in collapse_path(path, scores):
            center = session.get_frame_center((start_frame + stop_frame - 1) / 2)
            x = min(max(round(center) - shift_x, 0), width - 1)
            class_indices.append(class_index)
            box = Box(x, 0, x + 1, height)
            characters.append(Character(model.classes[class_index], score, box))
        confidence = compute_mean_probability(class_indices, variant_scores, ignored_classes)
        return LineRecognition(characters, confidence, variant_scores=variant_scores)

    lines = [
        decode_last_variant(image, [scores], 0)
        for image, scores in zip(images, session.predict_frames(images, threads), strict=True)
    ]
    uncertain = [i for i, line in enumerate(lines) if line.confidence < RESCORING_CONFIDENCE]
    shifted_scores = session.predict_frames([_shift_image(images[i]) for i in uncertain], threads)
    for index, scores in zip(uncertain, shifted_scores, strict=True):
        original = lines[index]
        shifted = decode_last_variant(images[index], [*original.variant_scores, scores], SHIFT_X)
        lines[index] = shifted
        class_indices = original.get_class_indices(model.classes)
        if original.confidence and class_indices != shifted.get_class_indices(model.classes):
            probability = compute_mean_probability(class_indices, [scores], ignored_classes)
            confidence = (original.confidence + probability) / 2
            if confidence >= shifted.confidence:
                lines[index] = replace(
                    shifted, characters=original.characters, confidence=confidence
                )
    return lines


def _shift_image(image: np.ndarray) -> np.ndarray:
    height, width = image.shape
    shifted = np.zeros((height, width + SHIFT_X), np.uint8)
    shifted[SHIFT_Y:, SHIFT_X:] = image[:-SHIFT_Y]
    return shifted


def _expand_to_column_ranges(
    characters: Sequence[Character], line: PreprocessedLine, image_shape: tuple[int, ...]
) -> list[Character]:
    """Widen one-column boxes in `line` to the characters' columns in the original image.

    Neighbors are split at the column with the least foreground between their centers.
    """
    if not characters:
        return []
    line_height, line_width = line.image.shape
    image_height, image_width = image_shape
    centers = [character.box.left for character in characters]
    column_sums = line.image.sum(axis=0).tolist()
    column_peaks = line.image.max(axis=0).tolist()
    splits = [min(range(a, b + 1), key=column_sums.__getitem__) for a, b in pairwise(centers)]
    bounds = pairwise([0, *splits, line_width])
    half_width = round(MAX_CHARACTER_HALF_WIDTH * line_height)
    expanded = []
    for character, center, (start, stop) in zip(characters, centers, bounds, strict=True):
        window = range(max(start, center - half_width), min(stop, center + half_width))
        columns = [x for x in window if column_peaks[x] >= MIN_CHARACTER_COLUMN_PEAK] or [center]
        left = min(max(round(line.left + columns[0] * line.scale), 0), image_width - 1)
        right = min(max(round(line.left + (columns[-1] + 1) * line.scale), left + 1), image_width)
        box = Box(left, 0, right, image_height)
        expanded.append(Character(character.label, character.score, box))
    return expanded


def fit_boxes_to_mask(
    recognition: LineRecognition, mask: np.ndarray, text_height: float, scale: float = 1
) -> LineRecognition:
    """Fit each character's box to the foreground, and list the foreground that none covers.

    Args:
        recognition: A result of `recognize_lines`.
        mask: bool [H, W], the foreground. The result's boxes are in its pixels.
        text_height: In pixels of `mask`.
        scale: Columns of `mask` per column of the recognized image.
    """
    height, width = mask.shape
    has_foreground = np.asarray(mask.any(axis=0))
    column_tops = np.where(has_foreground, mask.argmax(axis=0), height).tolist()
    column_bottoms = np.where(has_foreground, height - mask[::-1].argmax(axis=0), 0).tolist()

    def fit_box(left: int, right: int) -> Box:
        bottom = max(column_bottoms[left:right])
        if not bottom:  # no foreground in these columns
            return Box(left, 0, right, height)
        return Box(left, min(column_tops[left:right]), right, bottom)

    is_uncovered = has_foreground.copy()
    characters = []
    for character in recognition.characters:
        left = int(scale * character.box.left)
        right = min(math.ceil(scale * character.box.right), width)
        is_uncovered[left:right] = False
        characters.append(Character(character.label, character.score, fit_box(left, right)))
    run_bounds = np.flatnonzero(np.diff(is_uncovered, prepend=False, append=False)).tolist()
    unread = []
    for left, right in zip(run_bounds[::2], run_bounds[1::2], strict=True):
        box = fit_box(left, right)
        if max(box.width, box.height) <= MIN_UNREAD_EXTENT * text_height:
            continue
        is_isolated = has_foreground[max(left - 1, 0) : right + 1].sum() == box.width
        if is_isolated or box.width > MAX_CHARACTER_TAIL_WIDTH * text_height:
            unread.append(box)
    return LineRecognition(characters, recognition.confidence, unread)


def _render_dark_on_white(crop: LineCrop) -> np.ndarray:
    """Return uint8 [H, W], with the contrast stretched so that the strokes are black."""
    intensities = np.sort(crop.ruled_foreground[crop.mask])
    full_intensity = intensities[int(FULL_INTENSITY_QUANTILE * len(intensities))]
    return (255 - 255 * (crop.ruled_foreground / full_intensity).clip(0, 1)).astype(np.uint8)


def _flag_skipped(recognition: LineRecognition, text_height: float) -> LineRecognition:
    """Insert `?` for each full-size glyph that the model skipped, and set the confidence to 0."""
    skipped = [
        box for box in recognition.unread if box.height >= MIN_FULL_SIZE_HEIGHT * text_height
    ]
    if not skipped:
        return recognition
    unread = [box for box in recognition.unread if box not in skipped]
    return LineRecognition(insert_unknowns(recognition.characters, skipped), 0.0, unread)
