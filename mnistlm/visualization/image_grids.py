"""Grids of small images: a dataset's samples, their augmentations, and preprocessing stages."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps, PngImagePlugin

from mnistlm.datasets import ClassificationSplit, TextLineSplit
from mnistlm.engine import InferenceSession, Samples
from mnistlm.errors import InputError
from mnistlm.imaging import ImageFile, PreprocessConfig
from mnistlm.spec import INPUT, Net
from mnistlm.visualization.console import escape_non_ascii

GRID_LINE_LEVEL = 200  # gray, of 255
MAX_CAPTION_LENGTH = 24  # characters
# In pixels:
FONT_SIZE = 14
MARGIN = 6
ENLARGED_TILE_SIDE = 56
STAGE_TILE_SIDE = 160

MAX_AUGMENTED_CLASS_COUNT = 10
AUGMENTATIONS_PER_IMAGE = 15
MAX_AUGMENTED_LINE_COUNT = 20
AUGMENTATIONS_PER_LINE = 4

MAX_CLASS_COUNT = 64
SAMPLES_PER_CLASS = 16
MAX_LINE_COUNT = 32

MAX_STAGE_ROW_COUNT = 100
STAGE_NAMES = ("image", "foreground", "character", "network input")
MIN_PEAK = 1e-6  # avoids dividing an empty foreground by zero


def encode_png(image: Image.Image) -> bytes:
    """Encode a PNG, tagged as mnistlm's so that a later command may overwrite it."""
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("Software", "mnistlm")
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=metadata)
    return buffer.getvalue()


def has_light_foreground(config: PreprocessConfig) -> bool:
    """Return whether preprocessed images are light on black, and so look natural inverted."""
    return config.channels == 1 and config.max_border_mean is not None


def to_display_image(pixels: np.ndarray, config: PreprocessConfig) -> Image.Image:
    """Convert a preprocessed uint8 image for display, with any writing dark on light."""
    return Image.fromarray(~pixels if has_light_foreground(config) else pixels)


def make_grid(tiles: np.ndarray, column_count: int, invert: bool = True) -> Image.Image:
    """Arrange tiles in rows, separated by gray lines of one pixel.

    Args:
        tiles: [tile, height, width] or [tile, height, width, channel], with values from 0 to 1.
        invert: Draw 0 as white and 1 as black.
    """
    pixels = np.rint(255 * tiles.clip(0, 1)).astype(np.uint8)
    if invert:
        pixels = ~pixels
    pixels = pixels.reshape(*pixels.shape[:3], -1)
    filler_count = -len(tiles) % column_count
    padding = ((0, filler_count), (1, 0), (1, 0), (0, 0))
    cells = np.pad(pixels, padding, constant_values=GRID_LINE_LEVEL)
    _, cell_height, cell_width, channel_count = cells.shape
    rows = cells.reshape(-1, column_count, cell_height, cell_width, channel_count).swapaxes(1, 2)
    grid = rows.reshape(-1, column_count * cell_width, channel_count)
    grid = np.pad(grid, ((0, 1), (0, 1), (0, 0)), constant_values=GRID_LINE_LEVEL)
    return Image.fromarray(grid if channel_count == 3 else grid[..., 0])


def enlarge_grid(grid: Image.Image, tile_side: int) -> Image.Image:
    """Scale by the integer factor that brings `tile_side` closest to `ENLARGED_TILE_SIDE`."""
    scale = max(round(ENLARGED_TILE_SIDE / tile_side), 1)
    return grid.resize((grid.width * scale, grid.height * scale), Image.Resampling.NEAREST)


def sample_augmentations(net: Net, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Augment a few images: the first of each class, or for a CTC network the first lines.

    Returns:
        [image, variant, height, width, channel], from 0 to 1. Variant 0 is not augmented.
    """
    if net.is_ctc:
        indices = np.arange(min(len(labels), MAX_AUGMENTED_LINE_COUNT))
        augmentation_count = AUGMENTATIONS_PER_LINE
    else:
        indices = np.unique(labels, return_index=True)[1][:MAX_AUGMENTED_CLASS_COUNT]
        augmentation_count = AUGMENTATIONS_PER_IMAGE
    session = InferenceSession(net, {}, images.shape[1:3])
    severities = [0.0] + [net.spec.distort.severity] * augmentation_count
    variants = [
        session.compute_activations(Samples(images, indices, seed=seed), severity, (INPUT,))[INPUT]
        for seed, severity in enumerate(severities)
    ]
    inputs = np.moveaxis(np.stack(variants, axis=1), 2, -1)
    low, high = net.spec.input.range
    return (inputs - low) / (high - low)


def make_augmentation_grid(augmentations: np.ndarray, invert: bool) -> Image.Image:
    """Draw the result of `sample_augmentations`, with a row for each image."""
    _, variant_count, *tile_shape = augmentations.shape
    return make_grid(augmentations.reshape(-1, *tile_shape), variant_count, invert)


def draw_augmentation_grid(
    net: Net, images: np.ndarray, labels: np.ndarray, invert: bool
) -> Image.Image:
    """Draw a row for each of a few images: the image, and then augmentations of it."""
    return make_augmentation_grid(sample_augmentations(net, images, labels), invert)


def draw_class_grid(split: ClassificationSplit, classes: Sequence[str]) -> Image.Image:
    """Draw preprocessed samples: a captioned row for each class, or for each line of text."""
    if isinstance(split, TextLineSplit):
        return _draw_line_grid(split, classes)
    labels = np.unique(split.labels)[:MAX_CLASS_COUNT]
    image_shape = split.images.shape[1:]
    tiles = np.full((len(labels), SAMPLES_PER_CLASS, *image_shape), GRID_LINE_LEVEL, np.uint8)
    for row, label in zip(tiles, labels, strict=True):
        class_indices = np.flatnonzero(split.labels == label)
        count = min(len(class_indices), SAMPLES_PER_CLASS)
        evenly_spaced = np.linspace(0, len(class_indices) - 1, count).astype(int)
        row[:count] = split.images[class_indices[evenly_spaced]]
    grid = make_grid(tiles.reshape(-1, *image_shape) / 255, SAMPLES_PER_CLASS, invert=False)
    captions = [classes[label] for label in labels]
    return _add_row_captions(enlarge_grid(grid, image_shape[0]), captions)


def _draw_line_grid(split: TextLineSplit, classes: Sequence[str]) -> Image.Image:
    lines = split.take(np.arange(min(len(split.labels), MAX_LINE_COUNT)))
    grid = make_grid(lines.images / 255, column_count=1)
    captions = ["".join(classes[index] for index in text) for text in lines.texts]
    return _add_row_captions(enlarge_grid(grid, lines.images.shape[1]), captions)


def draw_preprocessing_stages(
    image_files: Sequence[ImageFile], config: PreprocessConfig
) -> Image.Image:
    """Draw a row for each file, with a column for each of `STAGE_NAMES`."""
    if not image_files:
        raise InputError("--stages draws image files, and none could be read")
    image_files = image_files[:MAX_STAGE_ROW_COUNT]
    pitch = STAGE_TILE_SIDE + MARGIN
    grid = Image.new("L", (len(STAGE_NAMES) * pitch, len(image_files) * pitch), GRID_LINE_LEVEL)
    for row, image_file in enumerate(image_files):
        for column, pixels in enumerate(_get_stage_images(image_file, config)):
            grid.paste(_resize_to_stage_tile(pixels), (column * pitch, row * pitch))
    captioned = _add_row_captions(grid, [image_file.file.name for image_file in image_files])
    canvas = ImageOps.expand(captioned, (0, FONT_SIZE + 2 * MARGIN, 0, 0), "white")
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(FONT_SIZE)
    caption_width = captioned.width - grid.width
    for column, name in enumerate(STAGE_NAMES):
        draw.text((caption_width + column * pitch, MARGIN), name, "black", font)
    return canvas


def _get_stage_images(image_file: ImageFile, config: PreprocessConfig) -> list[np.ndarray]:
    """Return the output of each stage that the file reaches, with values from 0 to 255."""
    from mnistlm.imaging.decode import decode_grayscale
    from mnistlm.imaging.preprocess import MAX_DECODED_SIDE, clean_image

    grayscale = decode_grayscale(image_file, MAX_DECODED_SIDE)
    cleanup = clean_image(grayscale, config)
    stages = [grayscale]
    for intensities in (cleanup.foreground, cleanup.character):
        if intensities is None:
            return stages
        stages.append(255 * intensities / max(intensities.max(), MIN_PEAK))
    return [*stages, cleanup.image]


def _resize_to_stage_tile(pixels: np.ndarray) -> Image.Image:
    tile = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    is_reduced = max(tile.size) > STAGE_TILE_SIDE
    resampling = Image.Resampling.BOX if is_reduced else Image.Resampling.NEAREST
    return ImageOps.contain(tile, (STAGE_TILE_SIDE, STAGE_TILE_SIDE), resampling)


def _add_row_captions(grid: Image.Image, captions: list[str]) -> Image.Image:
    """Return the grid with a caption to the left of each of its equally tall rows."""
    font = ImageFont.load_default(FONT_SIZE)  # has little more than ASCII
    texts = [escape_non_ascii(caption[:MAX_CAPTION_LENGTH]) for caption in captions]
    caption_width = int(max(map(font.getlength, texts))) + 2 * MARGIN
    canvas = ImageOps.expand(grid, (caption_width, 0, 0, 0), "white")
    draw = ImageDraw.Draw(canvas)
    for row, text in enumerate(texts):
        center_y = (row + 0.5) * grid.height / len(texts)
        draw.text((MARGIN, center_y), text, "black", font, anchor="lm")
    return canvas
