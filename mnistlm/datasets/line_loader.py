"""Preprocessing images of whole text lines and their transcriptions, for a CTC model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mnistlm.datasets.diagnostics import IgnoredCharacters, InvertedLines, SqueezedLines
from mnistlm.datasets.labels import format_label_text
from mnistlm.datasets.preprocessing import PreprocessedSplits, drop_failures, list_sources
from mnistlm.datasets.raw_dataset import RawDataset
from mnistlm.datasets.text_lines import TextLineSplit, count_ctc_steps, encode_texts
from mnistlm.errors import InputError
from mnistlm.imaging import ImageBatch
from mnistlm.imaging.config import PreprocessConfig, Size
from mnistlm.imaging.config_selection import InputConstraints
from mnistlm.spec import Net
from mnistlm.spec.values import MAX_IMAGE_SIDE
from mnistlm.utils.diagnostics import Diagnostic
from mnistlm.utils.formatting import format_count, format_list, natural_sort_key
from mnistlm.utils.progress import track_progress

MAX_DECODED_SIDE = 8192  # pixels
MAX_CHARACTER_ASPECT_RATIO = 1.3  # width over height; wider images are lines
MIN_MEAN_CLASS_SIZE = 3  # labels that repeat less often are transcriptions
ASPECT_RATIO_SAMPLE_COUNT = 20
WIDTH_PERCENTILE = 90  # of the lines, that fit the training width without being squeezed
MAX_SQUEEZE_RATIO = 1.6  # of the widest line, when the width is chosen
MAX_FIXED_SQUEEZE_RATIO = 2 * MAX_SQUEEZE_RATIO  # when the spec fixes the width
WIDTH_MULTIPLE = 16


@dataclass(frozen=True, kw_only=True)
class LineConstraints(InputConstraints):
    """What the spec of a CTC model fixes, and what it leaves to the data.

    Attributes:
        free_width: The input's width follows the lines.
        free_numbers: `strings.numbers` applies only if the data is the bundled MNIST.
    """

    net: Net
    free_width: bool = False
    free_numbers: bool = False

    @classmethod
    def from_network(
        cls, net: Net, *, free_width: bool = False, free_numbers: bool = False
    ) -> "LineConstraints":
        """Return the constraints of `net`, which by default leave nothing to the data."""
        return cls(net.input_size, 1, net=net, free_width=free_width, free_numbers=free_numbers)


@dataclass(frozen=True)
class _DecodedLines:
    """The readable lines of one split, each as uint8 [height, its own width]."""

    images: list[np.ndarray]
    texts: list[str]
    failures: dict[int, str]
    inverted_count: int


def make_line_config(size: Size) -> PreprocessConfig:
    """Return the config that a CTC model records. Its width applies only to training."""
    return PreprocessConfig(size, size, size, kind="writing", max_border_mean=0)


def has_single_character_labels(raw: RawDataset, name: str) -> bool:
    """Return whether every label of the split `name` is one character."""
    labels = np.unique(raw.get_labels(name)).tolist()
    return all(len(format_label_text(label).removesuffix(".0")) == 1 for label in labels)


def holds_lines(raw: RawDataset, name: str, data_kind: str) -> bool:
    """Return whether a split holds lines rather than characters. `data_kind` is `strings.data`."""
    if data_kind != "auto":
        return data_kind == "lines"
    if has_single_character_labels(raw, name):
        return False
    images = raw.read(name).images
    if MIN_MEAN_CLASS_SIZE * len(np.unique(raw.get_labels(name))) > len(images):
        return True
    sample = images[:: len(images) // ASPECT_RATIO_SAMPLE_COUNT + 1]
    decoded = (x for x in _decode_grayscale(raw, name, sample) if isinstance(x, np.ndarray))
    aspect_ratios = [image.shape[1] / image.shape[0] for image in decoded]
    return bool(np.median(aspect_ratios or 0) > MAX_CHARACTER_ASPECT_RATIO)


def preprocess_lines(
    raw: RawDataset, names: list[str], constraints: LineConstraints, known_classes: Sequence[str]
) -> PreprocessedSplits:
    """Preprocess the splits `names`. Their classes are `known_classes`, then any new characters."""
    if raw.options.prepare != "auto":
        raise InputError("--prepare is for single characters. Lines are all prepared in one way.")
    height, width = constraints.size
    decoded = [_decode_lines(raw, name, height) for name in names]
    texts = [text for lines in decoded for text in lines.texts]
    characters = set("".join(texts))
    classes = (*known_classes, *sorted(characters - set(known_classes), key=natural_sort_key))
    ignored = tuple(
        name
        for name in known_classes
        if name not in characters and len(name) == 1 and not name.isalnum()
    )
    if constraints.free_width:
        width = _select_width(decoded[0], constraints.net)
    splits = [
        TextLineSplit(
            np.stack([_fit_line(image, (height, width)) for image in lines.images]),
            encode_texts(lines.texts, classes, ignored, max(map(len, texts))),
            list_sources(raw.read(name), lines.failures),
            name,
            lines.images,
        )
        for name, lines in zip(names, decoded, strict=True)
    ]
    diagnostics: list[Diagnostic] = []
    inverted_count = sum(lines.inverted_count for lines in decoded)
    if inverted_count:
        diagnostics.append(InvertedLines(inverted_count))
    if ignored:
        diagnostics.append(IgnoredCharacters(ignored))
    failures = [lines.failures for lines in decoded]
    return PreprocessedSplits(
        splits, classes, make_line_config((height, width)), failures, diagnostics
    )


def validate_line_lengths(lines: TextLineSplit, net: Net) -> list[Diagnostic]:
    """Raise InputError for a line too long to train on. Return a diagnostic for squeezed ones."""
    width = lines.images.shape[2]
    step_count = net.with_width(width).output_width
    for row, (text, image) in enumerate(zip(lines.texts, lines.full_width_images, strict=True)):
        if count_ctc_steps(text) > step_count or image.shape[1] > MAX_FIXED_SQUEEZE_RATIO * width:
            source = lines.sources[row] if lines.sources else f"Line {row + 1}"
            advice = "Cut it up" if width == MAX_IMAGE_SIDE else "Cut it up, or widen input.size"
            raise InputError(
                f"{source} is too long to train on: it has {format_count(len(text), 'character')} "
                f"in {image.shape[1]:,} pixels, and the net scores {step_count} columns in "
                f"{width}. {advice}."
            )
    squeezed_count = sum(image.shape[1] > width for image in lines.full_width_images)
    return [SqueezedLines(squeezed_count, width)] if squeezed_count else []


def _decode_lines(raw: RawDataset, name: str, height: int) -> _DecodedLines:
    from mnistlm.imaging.polarity import has_light_foreground
    from mnistlm.imaging.text_line import preprocess_line

    texts = np.array(_get_texts(raw, name), object)
    stored_images = raw.read(name).images
    decoded = _decode_grayscale(raw, name, stored_images)
    images = []
    failures = {}
    inverted_count = 0
    for row, image in enumerate(track_progress(decoded, "Reading images", len(stored_images))):
        if isinstance(image, InputError):
            if isinstance(stored_images, np.ndarray):
                raise image
            failures[row] = str(image)
            continue
        is_inverted = has_light_foreground(image)
        inverted_count += is_inverted
        images.append(preprocess_line(~image if is_inverted else image, height).image)
    if not images:
        raise InputError(failures[0])
    return _DecodedLines(images, drop_failures(texts, failures).tolist(), failures, inverted_count)


def _get_texts(raw: RawDataset, name: str) -> list[str]:
    """Return a split's transcriptions, in which --relabel replaces single characters."""
    relabel = raw.options.relabel
    invalid_keys = [old for old in relabel if len(old) != 1]
    if invalid_keys:
        raise InputError(
            f"For lines, --relabel changes one character, found {format_list(invalid_keys)}."
        )
    translation = str.maketrans(relabel)
    labels = raw.get_stored_labels(name).tolist()
    return [format_label_text(label).translate(translation) for label in labels]


def _decode_grayscale(
    raw: RawDataset, name: str, images: ImageBatch
) -> Iterator[np.ndarray | InputError]:
    """Yield each of `images`, from the split `name`, as uint8 [H, W] or as its error."""
    from mnistlm.imaging.decode import load_grayscale

    origin = raw.read(name).origin
    overrides = raw.get_overrides(name)
    for image in images:
        try:
            gray = load_grayscale(image, MAX_DECODED_SIDE, overrides.pixel_range, origin)
        except InputError as error:
            yield error
        else:
            yield gray.T if overrides.transpose else gray


def _select_width(lines: _DecodedLines, net: Net) -> int:
    """Return the training width. Time grows with it, so the few widest lines are squeezed."""
    widths = [image.shape[1] for image in lines.images]
    receptive_field = net.receptive_fields[net.nodes[-1].name]
    step_count = max(map(count_ctc_steps, lines.texts))
    min_width = step_count * receptive_field.stride + receptive_field.last - receptive_field.first
    width = max(np.percentile(widths, WIDTH_PERCENTILE), max(widths) / MAX_SQUEEZE_RATIO, min_width)
    return min(int(np.ceil(width / WIDTH_MULTIPLE)) * WIDTH_MULTIPLE, MAX_IMAGE_SIDE)


def _fit_line(image: np.ndarray, size: Size) -> np.ndarray:
    """Return the line centered in `size`, or squeezed to it."""
    from mnistlm.imaging.resize import resize_and_pad

    return resize_and_pad(image[None], (size[0], min(image.shape[1], size[1])), size)[0]
