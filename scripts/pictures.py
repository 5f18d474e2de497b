"""Generates hard images and a table from MNIST training digits, and evaluates a model on them.

python scripts/pictures.py make DIRECTORY
python scripts/pictures.py score DIRECTORY MODEL
"""

# An `ink` array is float32 [H, W], from 0 for bare paper to 1 for full coverage. A seed's output
# depends on the order of the random draws.

import argparse
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw
from scipy import ndimage

import mnistlm
from mnistlm.datasets import ClassificationSplit, split_holdout
from mnistlm.imaging.measurements import find_bounding_box

PHOTO_KINDS = ("plain", "dim", "shadow", "squared", "ruled", "pencil", "table", "chalk")
KINDS = (*PHOTO_KINDS, "paint", "hairline", "thick", "european", "close-up")

BLACK = (25, 25, 30)
BLUE = (35, 55, 160)
PENCIL_GRAY = (135, 135, 140)
CHALKBOARD_GREEN = (40, 60, 50)
WOOD_BROWN = (150, 105, 65)
RULING_ABSORPTION = (1.15, 1, 0.7)  # by channel, which makes the lines blue
PAINT_COLORS = (  # RGB of the pen, RGBA of the background
    (BLACK, (255, 255, 255, 255)),
    (BLUE, (255, 255, 255, 255)),
    (BLACK, (0, 0, 0, 0)),
    ((255, 255, 255), (0, 0, 0, 255)),
    ((237, 28, 36), (34, 177, 76, 255)),
)

# The (row, column) offsets of a pixel's neighbors, clockwise from north.
NEIGHBOR_OFFSETS = ((-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1))
SKELETON_SIDE = 112  # pixels, to which a digit is enlarged for thinning
SKELETON_THRESHOLD = 140  # of 255
TABLE_SIDE = 16  # pixels, of an image in the table
TABLE_ROW_COUNT = 2000


def load_holdout_digits() -> ClassificationSplit:
    """Return the training digits that `train --validation 10000` holds out."""
    return split_holdout(mnistlm.inspect().train, 10_000)[1]


def skeletonize(mask: np.ndarray) -> np.ndarray:
    """Thin bool [H, W] by the method of Zhang and Suen."""
    mask = np.pad(mask, 1)
    while True:
        previous_area = mask.sum()
        for rotation in (0, 4):  # the south-east boundary, then the north-west
            neighbors = np.array([np.roll(mask, (-dy, -dx), (0, 1)) for dy, dx in NEIGHBOR_OFFSETS])
            transitions = (neighbors & ~np.roll(neighbors, 1, 0)).sum(0)
            counts = neighbors.sum(0)
            north, east, south, west = np.roll(neighbors, rotation, 0)[::2]
            is_interior = east & south & (north | west)
            mask = mask & ~((transitions == 1) & (counts >= 2) & (counts <= 6) & ~is_interior)
        if mask.sum() == previous_area:
            return mask[1:-1, 1:-1]


def _compute_frame_side(digit_height: int) -> int:
    """An MNIST digit fills 20 of its frame's 28 pixels."""
    return round(digit_height * 28 / 20)


def _resize_square(digit: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(digit).resize((side, side), Image.Resampling.BICUBIC))


def enlarge_digit(digit: np.ndarray, height: int) -> np.ndarray:
    """Return the ink of an MNIST digit `height` pixels tall, with slightly thinner strokes."""
    enlarged = _resize_square(digit, _compute_frame_side(height))
    ink = ((enlarged - np.float32(90)) / 70).clip(0, 1)
    return ink[find_bounding_box(ink > 0)]


def redraw_digit(digit: np.ndarray, height: int, pen_width: float) -> np.ndarray:
    """Return the ink of an MNIST digit's skeleton, `height` pixels tall, drawn with a new pen."""
    skeleton = skeletonize(_resize_square(digit, SKELETON_SIDE) > SKELETON_THRESHOLD)
    side = _compute_frame_side(height)
    points = (np.argwhere(skeleton) + 0.5) * side / SKELETON_SIDE
    canvas = Image.new("L", (2 * side, 2 * side))
    draw = ImageDraw.Draw(canvas)
    is_adjacent = np.hypot(*(points[:, None] - points).T) < 1.5 * side / SKELETON_SIDE
    for start, end in np.argwhere(np.triu(is_adjacent)):
        draw.line([*2 * points[start, ::-1], *2 * points[end, ::-1]], 255)
    return thicken_strokes(canvas, pen_width)


def thicken_strokes(center_lines: Image.Image, pen_width: float) -> np.ndarray:
    """Return cropped ink with strokes `pen_width` pixels wide, from lines drawn at double size."""
    is_background = np.pad(np.asarray(center_lines), int(pen_width) + 2) == 0
    coverage = (pen_width + 0.5 - ndimage.distance_transform_edt(is_background)).clip(0, 1)
    ink = np.asarray(Image.fromarray(coverage.astype(np.float32)).reduce(2))
    return ink[find_bounding_box(ink > 0)]


def draw_european_digit(label: int, height: int, pen_width: float, rng: Generator) -> np.ndarray:
    """Return the ink of a 1 with a long upstroke and sometimes a base, or of a 7 with a bar."""
    uniform = rng.uniform
    if label == 1:  # points are (x, y) in digit heights
        top_x = uniform(0.5, 0.65)
        bottom_x = uniform(0.4, 0.55)
        start = (top_x - uniform(0.2, 0.5), uniform(0.25, 0.65))
        strokes = [[start, (top_x, 0), (bottom_x, 1)]]
        if rng.random() < 0.25:
            strokes.append([(bottom_x - 0.22, 1), (bottom_x + 0.22, 1)])
    else:
        top_x = uniform(0.7, 0.85)
        bottom_x = uniform(0.3, 0.55)
        bar_y = uniform(0.45, 0.58)
        bar_x = top_x + bar_y * (bottom_x - top_x)
        strokes = [
            [(uniform(0.15, 0.3), uniform(0, 0.08)), (top_x, 0), (bottom_x, 1)],
            [(bar_x - uniform(0.15, 0.28), bar_y + 0.02), (bar_x + uniform(0.15, 0.25), bar_y)],
        ]
    canvas = Image.new("L", (2 * height + 8, 2 * height + 8))
    for stroke in strokes:
        ImageDraw.Draw(canvas).line((2 * height * np.array(stroke) + 4).ravel().tolist(), 255)
    return thicken_strokes(canvas, pen_width)


def sample_smooth_noise(size: tuple[int, ...], cell_count: int, rng: Generator) -> np.ndarray:
    """Return float32 of (height, width) `size`: noise of about 0 to 1, from a coarse grid."""
    coarse = Image.fromarray(rng.random((cell_count, cell_count), np.float32))
    return np.asarray(coarse.resize(size[::-1], Image.Resampling.BICUBIC))


def _encode_image(image: Image.Image, file_format: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def _sample_paper_coordinates(size: tuple[int, ...], rng: Generator) -> list[np.ndarray]:
    """Return each pixel's y and x on a sheet that is seen with slight rotation and perspective."""
    rows, columns = np.indices(size, np.float32)
    slope = rng.uniform(-0.12, 0.12)
    perspective = 1 + rng.uniform(-0.06, 0.06) * columns / size[1]
    return [(rows + slope * columns) * perspective, columns - slope * rows]


def _draw_ruling(
    paper: np.ndarray, coordinates: list[np.ndarray], kind: str, text_height: int, rng: Generator
) -> None:
    """Draw horizontal lines on RGB `paper` if `kind` is "ruled", and otherwise a grid."""
    pitch = text_height * (rng.uniform(1.1, 1.6) if kind == "ruled" else rng.uniform(0.3, 0.8))
    half_width = rng.uniform(0.5, 1.3)
    contrast = rng.uniform(0.1, 0.2) if kind == "pencil" else rng.uniform(0.2, 0.5)
    for coordinate in coordinates[:1] if kind == "ruled" else coordinates:
        distance = abs((coordinate + rng.uniform(0, pitch)) % pitch - pitch / 2)
        coverage = (half_width + 0.5 - distance).clip(0, 1)
        coverage *= 0.75 + 0.25 * sample_smooth_noise(coverage.shape, 20, rng)
        paper *= 1 - coverage[..., None] * contrast * np.float32(RULING_ABSORPTION)


def _add_pressure_and_specks(ink: np.ndarray, rng: Generator) -> np.ndarray:
    ink = ink * (0.7 + 0.3 * sample_smooth_noise(ink.shape, 12, rng))
    for _ in range(rng.integers(12)):
        top, left = rng.integers(ink.shape)
        bottom = top + rng.integers(1, 4)
        right = left + rng.integers(1, 4)
        ink[top:bottom, left:right] = 0.8
    return ink


def _add_wood_border(
    scene: np.ndarray, coordinates: list[np.ndarray], rng: Generator
) -> np.ndarray:
    """Return the RGB scene with a wooden table visible around the sheet."""
    y, x = coordinates
    height, width = y.shape
    center_distance = np.maximum(abs(y - y.mean()) / height, abs(x - x.mean()) / width)
    grain = ndimage.gaussian_filter(rng.standard_normal(y.shape), (1, 12))
    wood = rng.uniform(0.3, 1.1) * np.float32(WOOD_BROWN) * (1 + grain[..., None])
    is_table = center_distance > rng.uniform(0.42, 0.48)
    return np.where(is_table[..., None], wood, scene)


def _sample_illumination(size: tuple[int, ...], kind: str, rng: Generator) -> np.ndarray:
    """Return float32 [H, W]: the factor by which uneven light multiplies the scene."""
    illumination = 1 - rng.uniform(0.1, 0.5) * sample_smooth_noise(size, 3, rng)
    if kind == "shadow":
        rows, columns = np.indices(size, np.float32)
        slope = rng.uniform(-1, 1)
        distance = abs(columns + slope * rows - rng.uniform(0.2, 0.8) * size[1]) / size[1]
        half_width = rng.uniform(0.08, 0.3)
        penumbra_width = rng.uniform(0.02, 0.1)
        illumination *= 0.5 + 0.5 * ((distance - half_width) / penumbra_width).clip(0, 1)
    illumination *= rng.uniform(0.22, 0.4) if kind == "dim" else rng.uniform(0.75, 1)
    return illumination


def simulate_photo(ink: np.ndarray, kind: str, text_height: int, rng: Generator) -> bytes:
    """Return a JPEG file of `ink` on paper, with uneven light, blur and sensor noise.

    `kind` is one of `PHOTO_KINDS`; any other gives plain paper. `text_height` is in pixels.
    """
    size = ink.shape
    coordinates = _sample_paper_coordinates(size, rng)
    paper_color = rng.uniform((225, 220, 195), 255).astype(np.float32)
    paper = np.ones((*size, 3), np.float32) * paper_color
    ink_color = (BLACK, BLUE)[rng.integers(2)]
    if kind in ("squared", "ruled", "pencil"):
        _draw_ruling(paper, coordinates, kind, text_height, rng)
    if kind == "pencil":
        ink_color = PENCIL_GRAY
        ink = ink * rng.uniform(0.45, 1, size)
    ink = _add_pressure_and_specks(ink, rng)
    if kind == "chalk":
        chalk = 170 * ink + 20 * sample_smooth_noise(size, 8, rng)
        scene = np.float32(CHALKBOARD_GREEN) + chalk[..., None]
    else:
        scene = paper * (1 - ink[..., None] * (1 - np.float32(ink_color) / 255))
    if kind == "table":
        scene = _add_wood_border(scene, coordinates, rng)
    scene = scene * _sample_illumination(size, kind, rng)[..., None]
    blur_sigma = rng.uniform(0.4, 1.1)
    scene = ndimage.gaussian_filter(scene, (blur_sigma, blur_sigma, 0))
    noise_sigma = rng.uniform(1.5, 5)
    scene += rng.normal(0, noise_sigma, size)[..., None]
    photo = Image.fromarray(scene.clip(0, 255).astype(np.uint8))
    return _encode_image(photo, "JPEG", quality=int(rng.integers(45, 92)))


def simulate_paint_program(ink: np.ndarray, rng: Generator) -> bytes:
    """Return a PNG file of `ink` in two flat colors."""
    pen_color, background_color = PAINT_COLORS[rng.integers(len(PAINT_COLORS))]
    image = Image.new("RGBA", ink.shape[::-1], background_color)
    image.paste((*pen_color, 255), mask=Image.fromarray(ink > 0.3))
    return _encode_image(image, "PNG")


def crop_close_up(photo: bytes, box: np.ndarray, rng: Generator) -> bytes:
    """Return a small PNG file of `box` (left, top, right, bottom) with little or no margin."""
    image = Image.open(io.BytesIO(photo))
    margins = rng.uniform(0, 0.25, 4) * (box[3] - box[1]) * (-1, -1, 1, 1)
    crop = image.crop(tuple((box + margins).clip(0, image.size * 2).astype(int).tolist()))
    max_side = int(rng.integers(28, 160))
    crop.thumbnail((max_side, max_side))
    return _encode_image(crop, "PNG")


def generate_digit_file(
    digit: np.ndarray, label: int, kind: str, rng: Generator
) -> tuple[bytes, str]:
    """Return the content and suffix of an image file with the digit at a random position."""
    size = rng.integers(200, 480, 2)
    height = int(min(size) * rng.uniform(0.2, 0.55 if kind == "table" else 0.7))
    special_pen_widths = {"hairline": 1, "thick": height * rng.uniform(0.17, 0.23)}
    usual_pen_width = max(2, height * rng.uniform(0.02, 0.09))
    pen_width = special_pen_widths.get(kind, usual_pen_width)
    if kind == "european":
        glyph = draw_european_digit(label, height, pen_width, rng)
    else:
        glyph = redraw_digit(digit, height, pen_width)
    top, left = ((size - glyph.shape) * rng.uniform(0.3, 0.7, 2)).astype(int)
    bottom, right = np.add((top, left), glyph.shape)
    ink = np.zeros(size, np.float32)
    ink[top:bottom, left:right] = glyph
    if kind == "close-up":
        photo_kind = rng.choice(("plain", "dim", "squared", "ruled"))
        photo = simulate_photo(ink, photo_kind, 2 * height, rng)
        return crop_close_up(photo, np.array([left, top, right, bottom]), rng), "png"
    if kind in PHOTO_KINDS or (kind != "paint" and rng.random() < 0.5):
        return simulate_photo(ink, kind, height, rng), "jpg"
    return simulate_paint_program(ink, rng), "png"


def build_pixel_table(digits: ClassificationSplit) -> np.ndarray:
    """Return rows of a label and 16×16 pixels from -1 to 1, with the digit filling the frame."""
    rows = []
    for image, label in zip(digits.images, digits.labels, strict=True):
        bold = ndimage.grey_dilation(image, (2, 2))
        crop = bold[find_bounding_box(bold > 60)]
        width = min(TABLE_SIDE, max(3, round(18 * crop.shape[1] / len(crop))))
        resized = Image.fromarray(crop).resize((width, TABLE_SIDE), Image.Resampling.BILINEAR)
        left_margin = (TABLE_SIDE - width) // 2
        frame = np.pad(resized, ((0, 0), (left_margin, TABLE_SIDE - width - left_margin)))
        rows.append([label, *frame.ravel() / 127.5 - 1])
    return np.array(rows)


def generate_dataset(directory: Path, count: int, seed: int) -> None:
    """Write `count` images of each kind to KIND/LABEL/ in `directory`, and small.csv."""
    digits = load_holdout_digits()
    rng = np.random.default_rng(seed)
    for kind in KINDS:
        for index in rng.choice(len(digits.labels), count, replace=False):
            label = rng.choice((1, 7)) if kind == "european" else digits.labels[index]
            content, suffix = generate_digit_file(digits.images[index], label, kind, rng)
            class_directory = directory / kind / str(label)
            class_directory.mkdir(parents=True, exist_ok=True)
            (class_directory / f"{index}.{suffix}").write_bytes(content)
    table = build_pixel_table(digits.take(np.arange(TABLE_ROW_COUNT)))
    np.savetxt(directory / "small.csv", table, "%.3f", ",")


def _print_accuracy(name: str, is_correct: np.ndarray) -> None:
    counts = f"{is_correct.sum():5} of {len(is_correct):5}"
    print(f"{name:15} {counts} correct ({is_correct.mean():.1%})")


def evaluate_model(directory: Path, model_name: str) -> None:
    """Print the model's accuracy on each kind of image in `directory`, and on the table."""
    recogniser = mnistlm.load(model_name)
    for kind in KINDS:
        inputs = recogniser.inputs(directory / kind)
        labels = [Path(source).parent.name for source in inputs.sources]
        _print_accuracy(kind, np.array(recogniser.classify(inputs).labels) == labels)
    table = recogniser.load_split(directory / "small.csv")
    _print_accuracy("16×16 table", recogniser.predict(table.images).indices == table.labels)


def run_command_line(
    description: str,
    generate: Callable[[Path, int, int], None],
    evaluate: Callable[[Path, str], None],
    default_count: int,
) -> None:
    """Run the subcommand `make` or `score`, of this script or of pages.py."""
    parser = argparse.ArgumentParser(description=description)
    commands = parser.add_subparsers(dest="command", required=True)
    make_parser = commands.add_parser("make")
    make_parser.add_argument("directory", type=Path)
    make_parser.add_argument("--count", type=int, default=default_count, help="images of each kind")
    make_parser.add_argument("--seed", type=int, default=0)
    score_parser = commands.add_parser("score")
    score_parser.add_argument("directory", type=Path)
    score_parser.add_argument("model")
    arguments = parser.parse_args()
    if arguments.command == "make":
        generate(arguments.directory, arguments.count, arguments.seed)
    else:
        evaluate(arguments.directory, arguments.model)


if __name__ == "__main__":
    run_command_line(__doc__, generate_dataset, evaluate_model, default_count=100)
