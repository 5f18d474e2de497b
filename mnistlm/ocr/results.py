"""The values that recognition produces: boxes, characters, lines, pages and their diagnostics."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from mnistlm.utils.diagnostics import Diagnostic, format_diagnostics
from mnistlm.utils.formatting import format_count

if TYPE_CHECKING:
    import numpy as np

    from mnistlm.ocr.sources import ImageSource

UNKNOWN_LABEL = "?"  # of a glyph that is none of the model's classes
MAX_REPR_TEXT_LENGTH = 40  # characters


class Box(NamedTuple):
    """A rectangle in pixels, in Pillow's order. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def center_x(self) -> float:
        return (self.left + self.right) / 2

    def __repr__(self) -> str:
        return repr(tuple(self))


def compute_union_box(boxes: Iterable[Box]) -> Box:
    """Return the smallest box that contains all `boxes`."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Box(min(lefts), min(tops), max(rights), max(bottoms))


def normalize_angle(degrees: float) -> float:
    """Return the equivalent angle in the interval (-180, 180]."""
    return 180 - (180 - degrees) % 360


@dataclass(frozen=True, slots=True)
class Character:
    """One recognized character, with a score from 0 to 1."""

    label: str
    score: float
    box: Box


@dataclass(frozen=True, slots=True)
class LineRecognition:
    """A recognizer's output for one image of text. Boxes are in that image's pixels.

    Attributes:
        characters: From left to right.
        confidence: The model's probability for the whole text.
        unread: The boxes of foreground that belongs to no character.
        variant_scores: From `decode_lines` only: the probabilities [frame, class] of each
            test-time variant of the image.
    """

    characters: Sequence[Character] = ()
    confidence: float = 0.0
    unread: Sequence[Box] = ()
    variant_scores: "Sequence[np.ndarray]" = field(default=(), repr=False, compare=False)

    @property
    def text(self) -> str:
        """The labels, without spaces."""
        return "".join(character.label for character in self.characters)

    def get_class_indices(self, classes: Sequence[str]) -> list[int]:
        """Return the index in `classes` of each character's label."""
        return [classes.index(character.label) for character in self.characters]


@dataclass(frozen=True, slots=True)
class Line:
    """One line of a page. `text` has a space at each wide gap, and `characters` has no spaces."""

    text: str
    confidence: float  # probability that the whole line is correct
    characters: tuple[Character, ...]

    @property
    def box(self) -> Box:
        """The box around all its characters."""
        return compute_union_box(character.box for character in self.characters)

    def __repr__(self) -> str:
        return f"Line({_truncate_text(self.text)!r}, confidence={self.confidence:.3f})"


class CroppedToPaper(Diagnostic, frozen=True):
    """The image shows a sheet of paper and its surroundings, which were ignored."""

    box: Box

    def format_message(self) -> str:
        left, top, right, bottom = self.box
        return f"read only the paper, from {left},{top} to {right},{bottom}"


class PolarityInverted(Diagnostic, frozen=True):
    """The text is lighter than its background."""

    def format_message(self) -> str:
        return "read as light ink on a dark ground"


class PageRotated(Diagnostic, frozen=True):
    """The image was rotated before it was read."""

    degrees: float  # clockwise

    def format_message(self) -> str:
        direction = "clockwise" if self.degrees > 0 else "anticlockwise"
        return f"turned {abs(self.degrees):.0f}° {direction} to be upright"


class RegionsUnread(Diagnostic, frozen=True):
    """Some of the foreground belongs to no line."""

    region_count: int

    def format_message(self) -> str:
        return f"{format_count(self.region_count, 'mark')} could not be read"


@dataclass(frozen=True, slots=True)
class Page:
    """The lines of one image in reading order, and the corrections made to find them.

    Boxes are in the pixels of the full-size image, after its EXIF orientation and before `turn`.
    """

    picture: "ImageSource" = field(compare=False)
    lines: tuple[Line, ...] = ()
    unread: tuple[Box, ...] = ()  # foreground that is in no line
    turn: float = 0.0  # degrees clockwise by which the image was rotated to be read
    paper: Box | None = None  # the sheet, if only that part of the image was read
    light_ink: bool = False  # whether the text is lighter than its background
    error: str | None = None  # why the image could not be read at all

    @property
    def source(self) -> str:
        """The file's name, with the page number if the file has several pages."""
        return self.picture.name

    @property
    def text(self) -> str:
        """The lines, joined by newlines."""
        return "\n".join(line.text for line in self.lines)

    @property
    def blank(self) -> bool:
        """Whether no foreground was found at all."""
        return not (self.lines or self.unread or self.error)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """What was inferred, and what was left unread. Each message is a clause, not a sentence."""
        diagnostics: list[Diagnostic] = []
        if self.paper:
            diagnostics.append(CroppedToPaper(self.paper))
        if self.light_ink:
            diagnostics.append(PolarityInverted())
        if round(self.turn):
            diagnostics.append(PageRotated(self.turn))
        if self.unread:
            diagnostics.append(RegionsUnread(len(self.unread)))
        return diagnostics

    @property
    def notes(self) -> list[str]:
        """The messages of `diagnostics`."""
        return format_diagnostics(self.diagnostics)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        parts = [repr(_truncate_text(self.text)), format_count(len(self.lines), "line")]
        if self.unread:
            parts.append(f"{len(self.unread):,} unread")
        return f"Page({', '.join(parts)})"


def _truncate_text(text: str) -> str:
    if len(text) <= MAX_REPR_TEXT_LENGTH:
        return text
    return text[: MAX_REPR_TEXT_LENGTH - 1] + "…"
