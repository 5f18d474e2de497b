"""The pipeline from images to pages: as a single line if an image is one, or else by detection."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from mnistlm.errors import InputError
from mnistlm.models import AnyModel
from mnistlm.ocr.ctc_recognizer import CtcRecognizer, fit_boxes_to_mask, is_ctc_model
from mnistlm.ocr.recognizer import (
    MIN_FULL_SIZE_HEIGHT,
    LineCrop,
    Recognizer,
    build_line,
    compute_mean_nll,
    has_text,
)
from mnistlm.ocr.regex_decode import compile_pattern
from mnistlm.ocr.results import Character, LineRecognition, Page
from mnistlm.ocr.single_line import (
    MAX_SMALL_IMAGE_HEIGHT,
    MIN_LINE_ASPECT_RATIO,
    SingleLineImage,
    detect_single_line,
)
from mnistlm.ocr.sources import GrayscaleImage, ImageSource

if TYPE_CHECKING:
    from mnistlm.ocr.detector import TextDetection

INITIAL_AREA = 1.2e6  # pixels to which an image is reduced at first
BATCH_AREA = 1e6  # pixels that are decoded before any are read

# An image of one line. NLLs are means over the characters, in nats.
MIN_FINAL_CONFIDENCE = 0.7  # with less, a large image is read as a page too
DESKEW_CONFIDENCE = 0.4  # with less, a skewed line is read deskewed too
MIN_MULTILINE_GAIN = 1.5  # several lines must have this many times the characters of the one
MAX_UPRIGHT_NLL = 0.4  # with more, the line is read upside down too
MAX_FLIPPED_NLL = 0.1  # with less, that reading is taken
FLIPPED_CONFIDENCE_FACTOR = 0.6  # since an illegible line may look good upside down
MAX_SIDEWAYS_NLL = 0.25  # for a tall image to be taken as a line on its side
MIN_SIDEWAYS_CHARACTER_COUNT = 3

# A page.
MAX_UNCERTAIN_SEGMENT_NLL = 0.5  # with more, a small or faint segment is left unread
CONFIDENT_SCORE = 0.8
MIN_CONFIDENT_CHARACTER_COUNT = 3  # for a detection to be accepted


@dataclass(frozen=True)
class OcrPredictor:
    """A recognizer, with the options of one call of `read`."""

    recognizer: Recognizer
    pattern: str | None
    turn: float | None  # degrees clockwise; None detects the orientation

    @classmethod
    def from_model(
        cls, model: AnyModel, threads: int, pattern: str | None, turn: float | None
    ) -> "OcrPredictor":
        """Raises InputError if the model cannot read text, or if an option is invalid."""
        if pattern is not None:
            compile_pattern(pattern, model.classes)
        if turn is not None and not math.isfinite(turn):
            raise InputError(f"turn must be a finite number of degrees, got {turn}")
        if is_ctc_model(model):
            return cls(CtcRecognizer(model, threads), pattern, turn)
        from mnistlm.ocr.character_recognizer import CharacterRecognizer

        return cls(CharacterRecognizer(model, threads), pattern, turn)

    def __call__(self, sources: Iterable[ImageSource]) -> Iterator[Page]:
        """Yield a Page for each source, with an `error` if it cannot be read.

        Small images go through each step together, which keeps its code and data in cache.
        """
        batch: list[GrayscaleImage] = []
        batch_area = 0
        for source in sources:
            error_pages = []
            try:
                batch.append(source.load_grayscale(INITIAL_AREA))
                batch_area += batch[-1].pixels.size
            except InputError as error:
                error_pages.append(Page(source, error=str(error)))
            if error_pages or batch_area >= BATCH_AREA:
                yield from self._read_batch(batch)
                yield from error_pages
                batch = []
                batch_area = 0
        yield from self._read_batch(batch)

    def _read_batch(self, images: list[GrayscaleImage]) -> Iterator[Page]:
        if not isinstance(self.recognizer, CtcRecognizer):
            yield from map(self._read_without_line_reader, images)
            return
        line_reader = _SingleLineReader(self.recognizer, self.pattern, self.turn is None)
        lines = [detect_single_line(image.pixels, self.turn) for image in images]
        line_pixels = [line.gray for line in lines if line]
        recognitions = iter(self.recognizer.recognize_images(line_pixels, self.pattern))
        for image, line in zip(images, lines, strict=True):
            if line is None:
                yield self._read_without_line_reader(image)
                continue
            line_page = line_reader.build_page(image, line, next(recognitions))
            is_small = len(line.gray) <= MAX_SMALL_IMAGE_HEIGHT
            if line_page is None:
                yield self._read_page(image, self.turn)
            elif is_small or line_page.lines[0].confidence >= MIN_FINAL_CONFIDENCE:
                yield line_page
            else:
                yield _select_better_page(line_page, self._read_page(image, self.turn))

    def _read_without_line_reader(self, image: GrayscaleImage) -> Page:
        """Read as a page. A small, wide image has too few characters to find its orientation."""
        height, width = image.pixels.shape
        is_small_and_wide = height <= min(MAX_SMALL_IMAGE_HEIGHT, width / MIN_LINE_ASPECT_RATIO)
        return self._read_page(image, 0 if is_small_and_wide and self.turn is None else self.turn)

    def _read_page(self, image: GrayscaleImage, turn: float | None) -> Page:
        """Return the first convincing reading of the detector's candidates, or else the first."""
        from mnistlm.ocr.detector import TooManyComponentsError, detect_text

        pages: list[Page] = []
        try:
            for detection in detect_text(image, self.recognizer, turn):
                page = self._recognize_detection(image.source, detection)
                if _is_convincing(page, is_fallback=bool(pages)):
                    return page
                pages.append(page)
        except TooManyComponentsError as error:
            message = f"{image.source.name} is over the limit of {error.limit:,} marks."
            return Page(image.source, error=message)
        return pages[0]

    def _recognize_detection(self, source: ImageSource, detection: "TextDetection") -> Page:
        """Recognize each segment, and join those that hold text into lines.

        A pattern applies to a whole line, so with one each line is recognized again in one crop.
        """
        unread = list(detection.unassigned_boxes)
        crops = [detection.crop([index]) for index in range(detection.segment_count)]
        recognitions = self._recognize_crops(crops, None)
        text_indices = []
        for index, recognition in enumerate(recognitions):
            if _is_text_segment(recognition, detection.is_uncertain(index)):
                text_indices.append(index)
            else:
                unread.append(detection.get_box(index))
        line_indices = detection.group_into_lines(text_indices)
        if self.pattern is None:
            segments_by_line = [[recognitions[i] for i in indices] for indices in line_indices]
        else:
            line_crops = [detection.crop(indices) for indices in line_indices]
            segments_by_line = [[line] for line in self._recognize_crops(line_crops, self.pattern)]
        lines = []
        for segments in segments_by_line:
            unread += [box for segment in segments for box in segment.unread]
            if segments[0].characters:
                lines.append(build_line(segments, detection.to_image_boxes, self.pattern is None))
        return Page(
            source,
            tuple(lines),
            tuple(detection.to_image_boxes(unread)),
            detection.turn,
            detection.paper_box,
            detection.light_ink,
        )

    def _recognize_crops(
        self, crops: Sequence[LineCrop], pattern: str | None
    ) -> list[LineRecognition]:
        """Return each crop's recognition, with boxes in the deskewed page."""
        recognitions = []
        for crop, recognition in zip(crops, self.recognizer.recognize(crops, pattern), strict=True):
            characters = [
                Character(character.label, character.score, crop.to_page_box(character.box))
                for character in recognition.characters
            ]
            unread = [crop.to_page_box(box) for box in recognition.unread]
            recognitions.append(LineRecognition(characters, recognition.confidence, unread))
        return recognitions


@dataclass(frozen=True)
class _SingleLineReader:
    """Reads an image of one line as it is, with its box edges, ruling and texture."""

    recognizer: CtcRecognizer
    pattern: str | None
    detects_orientation: bool

    def build_page(
        self, image: GrayscaleImage, line: SingleLineImage, initial: LineRecognition
    ) -> Page | None:
        """Refine `initial`, the recognition of `line.gray`. Return None if it has no text."""
        recognition = self._refine(line, initial)
        if self.detects_orientation:
            line, recognition = self._correct_orientation(line, recognition)
        if not has_text(recognition):
            return None
        to_image_boxes = partial(line.to_image_boxes, full_size=image.full_size)
        min_height = MIN_FULL_SIZE_HEIGHT * line.text_height  # the rest is mostly texture
        unread = [box for box in recognition.unread if box.height >= min_height]
        return Page(
            image.source,
            (build_line([recognition], to_image_boxes, with_spaces=self.pattern is None),),
            tuple(to_image_boxes(unread)),
            line.turn,
            light_ink=line.light_ink,
        )

    def _refine(self, line: SingleLineImage, recognition: LineRecognition) -> LineRecognition:
        """Try deskewing if the confidence is low, and fit the boxes to the line's mask."""
        deskewed = line.deskew() if recognition.confidence < DESKEW_CONFIDENCE else None
        if deskewed is not None:
            (alternative,) = self.recognizer.recognize_images([deskewed], self.pattern)
            if alternative.confidence > recognition.confidence:
                recognition = alternative
        scale = line.mask.shape[1] / line.gray.shape[1]
        return fit_boxes_to_mask(recognition, line.mask, line.text_height, scale)

    def _correct_orientation(
        self, line: SingleLineImage, recognition: LineRecognition
    ) -> tuple[SingleLineImage, LineRecognition]:
        """Select the line or its rotation by 180°. An illegible sideways line gets no text."""
        is_sideways = bool(line.turn)
        if not is_sideways and compute_mean_nll(recognition) <= MAX_UPRIGHT_NLL:
            return line, recognition
        flipped_line = line.rotate_180()
        (flipped,) = self.recognizer.recognize_images([flipped_line.gray], self.pattern)
        flipped = self._refine(flipped_line, flipped)
        if not is_sideways:
            if compute_mean_nll(flipped) >= MAX_FLIPPED_NLL:
                return line, recognition
            confidence = FLIPPED_CONFIDENCE_FACTOR * flipped.confidence
            return flipped_line, replace(flipped, confidence=confidence)
        if compute_mean_nll(flipped) < compute_mean_nll(recognition):
            line, recognition = flipped_line, flipped
        is_legible = (
            compute_mean_nll(recognition) < MAX_SIDEWAYS_NLL
            and len(recognition.characters) >= MIN_SIDEWAYS_CHARACTER_COUNT
        )
        return line, recognition if is_legible else LineRecognition()


def _is_text_segment(recognition: LineRecognition, is_uncertain: bool) -> bool:
    if is_uncertain and compute_mean_nll(recognition) > MAX_UNCERTAIN_SEGMENT_NLL:
        return False
    return has_text(recognition)


def _is_convincing(page: Page, is_fallback: bool) -> bool:
    """A fallback must read most of what it detects, since some noise always resembles text."""
    characters = [character for line in page.lines for character in line.characters]
    confident_count = sum(
        character.label.isalnum() and character.score > CONFIDENT_SCORE for character in characters
    )
    glyph_count = len(characters) + len(page.unread)
    if is_fallback:
        return confident_count >= max(MIN_CONFIDENT_CHARACTER_COUNT, glyph_count / 2)
    return confident_count >= MIN_CONFIDENT_CHARACTER_COUNT or 0 < confident_count == glyph_count


def _select_better_page(line_page: Page, detected_page: Page) -> Page:
    """Select between an image's readings as a single line and by detection."""
    (line,) = line_page.lines
    detected_lines = detected_page.lines
    if not detected_lines:
        return line_page
    if len(detected_lines) > 1:
        character_count = sum(len(detected.characters) for detected in detected_lines)
        is_better = character_count > MIN_MULTILINE_GAIN * len(line.characters)
    else:
        has_more_unread = len(detected_page.unread) > len(line_page.unread)
        is_better = detected_lines[0].confidence > line.confidence and not has_more_unread
    return detected_page if is_better else line_page
