"""The preprocessing that a model records, so that later images are treated as in training."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from mnistlm.utils.formatting import format_shape

MAX_SIDE = 4096  # of a network's input, in pixels
MID_GRAY = 127  # the highest uint8 level that counts as dark
MNIST_BOX_FRACTION = 20 / 28  # the longer side of an MNIST digit, over the image's side
MNIST_STROKE_FRACTION = 2.6 / 28  # the stroke width of an MNIST digit, over the image's side

Size = tuple[int, int]  # (height, width) in pixels
PixelRange = tuple[float, float]  # the stored values that stand for (black, white)
PreprocessMode = Literal["auto", "none", "fit", "clean"]
# Pen strokes; solid objects on a plain background; or anything else.
ContentKind = Literal["writing", "objects", "scenes"]

Side = Annotated[int, Meta(ge=1, le=MAX_SIDE)]
Length = Annotated[float, Meta(gt=0, le=MAX_SIDE)]
Coordinate = Annotated[float, Meta(ge=0, le=MAX_SIDE)]
GrayLevel = Annotated[float, Meta(ge=0, le=255)]
Statistic = Annotated[float, Meta(ge=-MAX_SIDE, le=MAX_SIDE**2)]
Statistics = tuple[Statistic, Statistic, Statistic, Statistic, Statistic, Statistic]


class NormalizationSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """The size, position and stroke width that cleaning gives to an image's subject.

    Attributes:
        box: (height, width) in pixels that the subject is scaled to fit.
        center: (row, column) at which the subject is centered.
        uses_center_of_mass: Whether to center its center of mass, or else its bounding box.
        stroke_width: In pixels.
        min_statistics: With `max_statistics`, the bounds of `compute_image_statistics` within which
            an image counts as normalized already. The defaults admit no image.
        detects_tight_crops: Whether a character that fills its image is only thresholded.
        has_wide_characters: Whether one character may look like several, side by side.
    """

    box: tuple[Length, Length]
    center: tuple[Coordinate, Coordinate] = field(name="centre")
    uses_center_of_mass: bool = field(name="by_mass")
    stroke_width: Length = field(name="stroke")
    min_statistics: Statistics = field(default=(256, 0, 0, 0, 0, 0), name="low")
    max_statistics: Statistics = field(default=(0, 0, 0, 0, 0, 0), name="high")
    detects_tight_crops: bool = field(default=True, name="close_crops")
    has_wide_characters: bool = field(default=False, name="wide_characters")


class PreprocessConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """How images are converted to a network's input. Stored under the key `preparation`.

    Attributes:
        size: (height, width) of a preprocessed image.
        source_size: (height, width) of the training images as they were stored.
        content_size: (height, width) to which they were resized, before padding to `size`.
        kind: What the training images show.
        mode: The value of `--prepare`.
        channels: 1 for grayscale, 3 for RGB.
        pixel_range: None in a model of format 1, which recorded no range.
        pixel_type: The NumPy dtype of the training images.
        is_range_explicit: The user gave `pixel_range`, so it holds even for values far outside it.
        inverted: Whether the training images were inverted to be light on dark.
        min_peak: The lowest maximum of a training image that is not blank; 0 if they were cleaned.
        max_border_mean: The highest mean of a training image's border, by which a negative is
            detected. None unless the background is plain.
        accepts_blank: Whether a blank image is, or could be, one of the classes.
        normalization: None unless the training images are centered and size-normalized.
    """

    size: tuple[Side, Side]
    source_size: tuple[Side, Side] = field(name="native")
    content_size: tuple[Side, Side] = field(name="inner")
    kind: ContentKind = "scenes"
    mode: PreprocessMode = "auto"
    channels: Literal[1, 3] = 1
    pixel_range: PixelRange | None = (0.0, 255.0)
    pixel_type: str = "uint8"
    is_range_explicit: bool = field(default=False, name="range_given")
    inverted: bool = False
    min_peak: GrayLevel = field(default=0, name="faintest")
    max_border_mean: GrayLevel | None = field(default=None, name="lightest_rim")
    accepts_blank: bool = field(default=True, name="knows_blank")
    normalization: NormalizationSpec | None = field(default=None, name="framing")

    def __post_init__(self) -> None:
        # The messages name the stored keys, since they are about a model file.
        self._check_within_size("inner", self.content_size)
        if self.normalization:
            self._check_within_size("framing.box", self.normalization.box)
            self._check_within_size("framing.centre", self.normalization.center)
            if self.normalization.stroke_width > max(self.size):
                raise ValueError(
                    f"preparation.framing.stroke must be at most {max(self.size)}, "
                    f"got {self.normalization.stroke_width}"
                )
        if self.pixel_range and not self.pixel_range[0] < self.pixel_range[1]:
            raise ValueError(
                f"preparation.pixel_range must run from low to high, got {self.pixel_range}"
            )

    def _check_within_size(self, key: str, pair: tuple[float, float]) -> None:
        if pair[0] > self.size[0] or pair[1] > self.size[1]:
            raise ValueError(f"preparation.{key} must lie within size={self.size}, got {pair}")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one preprocessed image: [H, W] or [H, W, 3]."""
        return self.size if self.channels == 1 else (*self.size, self.channels)

    @property
    def was_cleaned(self) -> bool:
        """Whether cleaning normalized the training images, as against their source."""
        return self.normalization is not None and self.min_peak == 0

    @property
    def expected_sizes(self) -> tuple[Size, ...]:
        """The sizes that a flattened input image is likely to have."""
        return self.size, self.source_size


@dataclass(frozen=True)
class PreprocessOverrides:
    """The user's options for some images, which take precedence over the config and inference."""

    mode: PreprocessMode = "auto"
    pixel_range: PixelRange | None = None
    transpose: bool = False


MNIST_CONFIG = PreprocessConfig(
    size=(28, 28),
    source_size=(28, 28),
    content_size=(28, 28),
    kind="writing",
    min_peak=250,
    max_border_mean=9,
    accepts_blank=False,
    normalization=NormalizationSpec(
        box=(20.0, 20.0),
        center=(14.0, 14.0),
        uses_center_of_mass=True,
        stroke_width=2.6,
        min_statistics=(250.0, 6.0, 0.0, 13.4, 13.4, 21.0),
        max_statistics=(255.0, 102.0, 9.0, 14.6, 14.6, 87.0),
    ),
)


def make_standard_normalization(kind: ContentKind, size: Size) -> NormalizationSpec:
    """Return MNIST's normalization scaled to `size`. An object fills the whole image instead."""
    height, width = size
    is_writing = kind != "objects"
    box_fraction = MNIST_BOX_FRACTION if is_writing else 1
    center = ((height - 1) / 2, (width - 1) / 2)
    if is_writing and size == MNIST_CONFIG.size:
        center = (height / 2, width / 2)  # MNIST is centered at 14, not at 13.5
    return NormalizationSpec(
        box=(max(1.0, height * box_fraction), max(1.0, width * box_fraction)),
        center=center,
        uses_center_of_mass=is_writing,
        stroke_width=MNIST_STROKE_FRACTION * min(size),
    )


def fit_size(size: tuple[int, ...], box: tuple[float, float]) -> Size:
    """Return the largest (height, width) with the aspect ratio of `size` that fits in `box`."""
    scale = min(box[0] / size[0], box[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def describe_polarity(config: PreprocessConfig) -> str:
    """Return the expected polarity in words, for the documentation of an exported model."""
    if config.max_border_mean is None and not config.inverted:
        return "as the image is: 0 is black and 255 is white"
    return "light on dark: 0 is background and 255 is full ink, so invert a dark-on-light image"


def describe_resizing(config: PreprocessConfig) -> str:
    """Return the expected resizing in words, for the documentation of an exported model."""
    size = format_shape(config.size)
    normalization = config.normalization
    if normalization and config.mode in ("auto", "clean"):
        box = format_shape([round(side) for side in normalization.box])
        anchor = "centre of mass" if normalization.uses_center_of_mass else "centre"
        row, column = normalization.center
        return (
            f"crop to the subject, scale it to fit {box} with its proportions kept, "
            f"and put its {anchor} at row {row:g}, column {column:g} of {size}"
        )
    description = f"resize the whole image to {format_shape(config.content_size)} (bicubic)"
    if config.content_size != config.size:
        description += f", and centre it on background in {size}"
    return description
