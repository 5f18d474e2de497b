"""The inputs of `read`, and its choice between a single line and a page."""

import sys

import numpy as np
import pytest
from helpers.pages import LINES, get_texts, render_page, render_single_line
from PIL import Image, ImageDraw

from mnistlm import InputError
from mnistlm.ocr.single_line import MAX_SMALL_IMAGE_HEIGHT

TRANSFORMS = {
    "identity": lambda image: image,
    "90": lambda image: np.rot90(image, 1),
    "180": lambda image: np.rot90(image, 2),
    "270": lambda image: np.rot90(image, 3),
    "border": lambda image: np.pad(image, ((9, 0), (20, 5))),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("light_ink", [False, True])
def test_single_line_is_read_without_detector(reader, monkeypatch, transform, light_ink):
    image = render_single_line("34752")
    ImageDraw.Draw(image).rectangle((2, 2, 227, 67), outline=90)
    pixels = transform(np.asarray(image))
    monkeypatch.setitem(sys.modules, "mnistlm.ocr.detector", None)
    (page,) = reader.read(~pixels if light_ink else pixels)
    assert get_texts(page) == ["34752"]
    assert page.light_ink == light_ink
    expected_box = Image.fromarray(transform(np.asarray(render_single_line("3")) < 128)).getbbox()
    np.testing.assert_allclose(page.lines[0].characters[0].box, expected_box, atol=4)


def test_short_line_below_long_line_is_read(reader):
    lines = ["314159265358979323846264", "7"]
    image = render_page(lines, size=(1040, 170), origin=(10, 0)).reduce(2)
    assert get_texts(reader.read(image)[0]) == lines


def test_two_lines_in_small_image_are_separated(reader):
    image = render_page(LINES[:2], size=(420, 170), origin=(10, 0)).reduce(3)
    assert image.height < MAX_SMALL_IMAGE_HEIGHT
    assert get_texts(reader.read(image)[0]) == LINES[:2]


def test_batch_matches_individual_reads(reader, tmp_path):
    lines = [render_single_line(str(number)) for number in range(3700, 3770)]
    inputs = [*lines[:5], tmp_path / "missing.png", render_page(), *lines[5:]]
    batched = [(page.lines, page.error) for page in reader.read_each(inputs)]
    individual = [(page.lines, page.error) for item in inputs for page in reader.read_each(item)]
    assert batched == individual
    assert "missing.png" in batched[5][1]


def test_random_images_give_boxes_within_bounds(recogniser):
    rng = np.random.default_rng(0)
    for _ in range(30):
        height, width = rng.choice([1, 2, 3, 7, 21, 28, 50, 130], 2)
        is_set = rng.random((height, width)) < rng.choice([0, 0.002, 0.05, 0.5, 1])
        levels = rng.integers(rng.choice([0, 255]), 256, (height, width))
        gray = (is_set * levels).astype(np.uint8)
        (page,) = recogniser.read(~gray if rng.random() < 0.5 else gray)
        for box in [*page.unread, *(line.box for line in page.lines)]:
            assert 0 <= box.left <= box.right <= width
            assert 0 <= box.top <= box.bottom <= height


def test_paths_arrays_and_pillow_images_give_equal_pages(reader, tmp_path):
    image = render_page()
    image.save(tmp_path / "page.png")
    array = np.asarray(image)
    inputs = [
        tmp_path / "page.png",
        tmp_path,
        image.convert("P"),
        array / 255,
        np.stack([array] * 2),
    ]
    pages = reader.read(inputs)
    assert [page.lines for page in pages] == [pages[0].lines] * 6
    assert repr(pages[0]) == r"Page('3141 5926\n27 18 28\n900 417', 3 lines)"


@pytest.mark.parametrize("shape", [(5,), (0, 5), (2, 9, 9, 7)])
def test_array_of_invalid_shape_is_rejected(reader, shape):
    with pytest.raises(InputError, match="got shape"):
        reader.read(np.zeros(shape))


def test_invalid_options_are_rejected_without_images(recogniser):
    with pytest.raises(InputError, match="regular expression"):
        recogniser.read([], "(")
    with pytest.raises(InputError, match="turn must be a finite number of degrees, got nan"):
        recogniser.read([], turn=float("nan"))


def test_text_differing_only_in_hue_is_read(reader, tmp_path):
    image = Image.new("RGB", (560, 400), (34, 177, 76))
    image.paste((255, 66, 60), mask=render_page().point(lambda level: 255 - level))
    image.save(tmp_path / "page.jpg", quality=95)
    assert get_texts(reader.read(tmp_path / "page.jpg")[0]) == LINES
