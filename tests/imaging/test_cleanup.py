"""However a digit is drawn, photographed or saved, cleaning gives much the same image."""

import numpy as np
import pytest
from helpers.datasets import (
    compute_similarity,
    get_mnist_samples,
    import_photo_generator,
    preprocess_array,
)
from helpers.images import draw_four, preprocess_file
from msgspec.structs import replace
from PIL import Image, ImageDraw, ImageOps

from mnistlm.datasets import load_prediction_inputs
from mnistlm.imaging import MNIST_CONFIG
from mnistlm.imaging.measurements import estimate_stroke_width, find_bounding_box, is_normalized

MIN_SIMILARITY = 0.88


def clean(image):
    return preprocess_array(np.asarray(image), MNIST_CONFIG)[0]


def draw_transparent_four(level):
    return Image.merge(
        "LA", [Image.new("L", draw_four().size, level), ImageOps.invert(draw_four())]
    )


VARIANTS = {
    "light.png": lambda: ImageOps.invert(draw_four()),
    "black-on-transparent.png": lambda: draw_transparent_four(0).convert("RGBA"),
    "white-on-transparent.png": lambda: draw_transparent_four(255),
    "palette.gif": lambda: draw_four().convert("P"),
    "one-bit.bmp": lambda: draw_four().convert("1"),
    "16-bit.png": lambda: Image.fromarray(np.asarray(draw_four(), np.uint16) * 200 + 3000),
    "float.tif": lambda: Image.fromarray(np.asarray(draw_four(), np.float32) / 255),
    "cmyk.jpg": lambda: draw_four().convert("CMYK"),
    "red-on-green.webp": lambda: ImageOps.colorize(draw_four(), (255, 0, 0), (0, 130, 0)),
    "hairline.png": lambda: draw_four(pen_width=1),
    "thick.png": lambda: draw_four(pen_width=28),
    "tiny-in-a-corner.png": lambda: draw_four(2, (900, 500), 0.2, (820, 20)),
    "tight-crop.png": lambda: draw_four(6, (98, 140), offset=(2, 0)),
    "on-a-dark-desk.png": lambda: ImageOps.expand(draw_four(4), 60, 30),
    "on-a-small-sheet.png": lambda: ImageOps.expand(draw_four(4), 220, 30),
    "12-megapixels.jpg": lambda: draw_four(20, (4000, 3000), 8, (1500, 900)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_cleaning_normalizes_each_variant_of_a_digit(tmp_path, name):
    VARIANTS[name]().save(tmp_path / name)
    image = preprocess_file(tmp_path / name)
    assert compute_similarity(image, clean(draw_four())) > MIN_SIMILARITY
    assert max(image[find_bounding_box(image > 0)].shape) == 20
    assert 2.1 < estimate_stroke_width(image / 255) < 3.8
    assert is_normalized(image[None], MNIST_CONFIG.normalization).all()


def test_normalized_file_is_not_cleaned(tmp_path):
    images, _ = get_mnist_samples(10)
    for index, image in enumerate(images):
        stored = ~image if index % 2 else image
        Image.fromarray(stored).convert("RGB").save(tmp_path / f"{index}.png")
    np.testing.assert_array_equal(load_prediction_inputs([tmp_path], MNIST_CONFIG).images, images)


@pytest.mark.parametrize("paper", import_photo_generator().PHOTO_KINDS)
def test_cleaning_removes_paper_from_photo(tmp_path, paper):
    rng = np.random.default_rng(1)
    path = tmp_path / "photo.jpg"
    strokes = 1 - np.asarray(draw_four(6, (260, 280), offset=(80, 70)), np.float32) / 255
    path.write_bytes(import_photo_generator().simulate_photo(strokes, paper, 70, rng))
    assert compute_similarity(preprocess_file(path), clean(strokes)) > MIN_SIMILARITY
    path.write_bytes(import_photo_generator().simulate_photo(0 * strokes, paper, 70, rng))
    assert not preprocess_file(path).any()


def test_tall_straight_one_is_not_removed_as_ruling():
    paper = np.full((300, 300), 230, np.uint8)
    paper[::30] = 150
    paper[:, ::30] = 150
    paper[40:260, 134:139] = 30
    image = clean(paper)
    assert image[find_bounding_box(image > 100)].shape in ((20, 2), (20, 3))


def test_frame_around_digit_is_removed():
    image = draw_four(6, (240, 260), offset=(70, 60))
    expected = clean(image)
    ImageDraw.Draw(image).rectangle((35, 30, 205, 230), outline=0, width=3)
    assert compute_similarity(clean(image), expected) > 0.97


def test_very_thick_stroke_is_not_hollowed():
    image = Image.new("L", (280, 280), 255)
    ImageDraw.Draw(image).line((140, 20, 140, 260), 0, 75)
    assert clean(image)[6:22, 14].min() > 200


def test_detached_stroke_is_kept_without_speck():
    image = draw_four()
    ImageDraw.Draw(image).rectangle((90, 122, 110, 130), 255)
    ImageDraw.Draw(image).ellipse((145, 8, 153, 16), 0)
    assert compute_similarity(clean(image), clean(draw_four())) > MIN_SIMILARITY


def crop_on_textured_paper(digit, rng):
    image = Image.fromarray(digit)
    image = image.crop(image.getbbox())
    strokes = np.asarray(image.resize((2 * image.width, 2 * image.height))) / 255
    paper = 190 + 12 * np.sin(np.arange(len(strokes)) * 1.9)[:, None]
    return ((paper + rng.normal(0, 4, strokes.shape)) * (1 - 0.7 * strokes**2)).astype(np.uint8)


def test_tight_crop_keeps_strokes_at_border():
    rng = np.random.default_rng(0)
    similarities = [
        compute_similarity(clean(crop_on_textured_paper(digit, rng)), digit)
        for digit in get_mnist_samples(60)[0]
    ]
    assert np.percentile(similarities, 5) > 0.9


@pytest.mark.parametrize("kind", ["writing", "objects", "scenes"])
def test_cleaning_accepts_any_image(tmp_path, kind):
    rng = np.random.default_rng(0)
    config = replace(MNIST_CONFIG, kind=kind)
    for _ in range(40):
        size = rng.choice([1, 2, 3, 7, 21, 28, 50, 130], 2)
        mask = rng.random(size) < rng.choice([0, 0.002, 0.05, 0.5, 1])
        gray = (mask * rng.integers(rng.choice([0, 255]), 256, size)).astype(np.uint8)
        Image.fromarray(~gray if rng.random() < 0.5 else gray).save(tmp_path / "random.png")
        assert preprocess_file(tmp_path / "random.png", config).shape == (28, 28)
