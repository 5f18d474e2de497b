"""Page segmentation, through `read`."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from helpers.datasets import import_photo_generator
from helpers.pages import (
    LINE_PITCH,
    LINES,
    get_texts,
    render_page,
    rotate_anticlockwise,
    simulate_photo,
)
from PIL import Image, ImageDraw

from mnistlm import InputError
from mnistlm.imaging.measurements import find_bounding_box
from mnistlm.ocr.results import CroppedToPaper, PageRotated, PolarityInverted, RegionsUnread

EXIF_ORIENTATION_TAG = 0x0112


def get_texts_without_specks(page):
    """A photo has specks, and one beside a line may be read as a point."""
    return [text.strip("?.") for text in get_texts(page)]


@pytest.mark.parametrize("kind", import_photo_generator().PHOTO_KINDS)
def test_skewed_lines_in_photo_are_read(recogniser, kind):
    skewed = render_page().rotate(5, Image.Resampling.BICUBIC, fillcolor=255)
    (page,) = recogniser.read(simulate_photo(skewed, kind))
    assert get_texts_without_specks(page) == LINES
    assert page.light_ink == (kind == "chalk")
    assert (PolarityInverted() in page.diagnostics) == page.light_ink


@pytest.mark.parametrize("degrees", [-90, 30, 180])
def test_rotation_is_corrected_and_logged(recogniser, degrees, caplog):
    (page,) = recogniser.read(rotate_anticlockwise(render_page(), degrees))
    assert get_texts(page) == LINES
    assert page.turn == pytest.approx(degrees, abs=2)
    assert PageRotated(page.turn).format_message() in caplog.text


def test_turn_overrides_orientation_detection(reader):
    sideways = rotate_anticlockwise(render_page(), 90)
    assert get_texts(reader.read(sideways, turn=90)[0]) == LINES
    assert reader.read(sideways, turn=0)[0].turn == 0


@pytest.mark.parametrize("seed", range(3))
def test_paper_is_found_on_desk(reader, seed, monkeypatch):
    monkeypatch.syspath_prepend(Path(import_photo_generator().__file__).parent)
    composite_on_desk = importlib.import_module("pages").composite_on_desk
    scene = composite_on_desk(simulate_photo(render_page()), 15, np.random.default_rng(seed))
    (page,) = reader.read(scene)
    assert get_texts_without_specks(page) == LINES
    assert CroppedToPaper(page.paper) in page.diagnostics


def test_long_page_of_small_text_is_read(reader):
    numbers = [f"{number:08}" for number in np.random.default_rng(0).integers(10**8, size=100)]
    image = Image.new("L", (1200, 4700), 255)
    for row, number in enumerate(numbers):
        ImageDraw.Draw(image).text((200, 100 + 45 * row), number, 0, font_size=22)
    texts = get_texts(reader.read(image)[0])
    assert len(texts) == len(numbers)
    assert np.equal(texts, numbers).sum() >= 97


def test_column_of_digits_is_not_rotated(recogniser):
    (page,) = recogniser.read(render_page(list("37425"), size=(240, 600)))
    assert get_texts(page) == list("37425")
    assert page.turn == 0


def test_table_lines_are_removed(recogniser):
    image = render_page(["314   592", "271   828", "904   417"])
    for top in range(60, 300, LINE_PITCH):
        for left in (70, 315):
            cell = (left, top, left + 245, top + LINE_PITCH)
            ImageDraw.Draw(image).rectangle(cell, outline=0, width=2)
    (page,) = recogniser.read(simulate_photo(image))
    assert get_texts(page) == ["314 592", "271 828", "904 417"]


def test_form_frame_boxes_and_combs_are_removed(reader):
    image = render_page(["3 7 4 2", "9 5 2 6"], character_pitch=36)
    draw = ImageDraw.Draw(image)
    draw.rectangle((20, 20, 540, 380), outline=0, width=3)
    draw.line((70, 232, 360, 232), 0, 2)
    for left in range(74, 300, 72):
        draw.rectangle((left, 74, left + 64, 140), outline=0, width=2)
        draw.line((left, 206, left, 232), 0, 2)
    assert reader.read(image)[0].text.replace(" ", "") == "3742\n9526"


def test_words_do_not_affect_orientation(reader):
    image = Image.new("L", (700, 400), 255)
    text = "Pay to the order of somebody\nthe sum of four thousand pounds\nand no more\n4372"
    ImageDraw.Draw(image).multiline_text((40, 40), text, 0, spacing=30, font_size=40)
    (page,) = reader.read(image)
    assert page.turn == 0
    assert get_texts(page)[-1] == "4372"


def test_text_touching_image_edge_is_read(recogniser):
    lines = ["1473", "1528", "1904", "1362"]
    pixels = np.asarray(render_page(lines, size=(400, 500)))
    (page,) = recogniser.read(pixels[find_bounding_box(pixels < 128)])
    assert get_texts(page) == lines


def test_line_of_smaller_text_is_read(recogniser):
    image = render_page(LINES[:2])
    image.paste(render_page(["654321"], size=(560, 180)).resize((210, 68)), (60, 280))
    assert get_texts(recogniser.read(image)[0]) == [*LINES[:2], "654321"]


def test_foreground_outside_lines_is_reported_as_unread(recogniser, caplog):
    image = render_page(LINES[:2])
    ImageDraw.Draw(image).ellipse((400, 310, 440, 350), 0)
    (page,) = recogniser.read(image)
    assert get_texts(page) == LINES[:2]
    assert page.diagnostics == [RegionsUnread(1)]
    assert page.notes == ["1 mark could not be read"]
    assert page.notes[0] in caplog.text
    np.testing.assert_allclose(page.unread, [(400, 310, 441, 351)], atol=3)


@pytest.mark.parametrize(("degrees", "tolerance"), [(0, 20), (200, 60)])
def test_boxes_are_in_full_size_image_after_exif(recogniser, tmp_path, degrees, tolerance):
    def render_large_page(lines):
        page = render_page(lines, size=(480, 480))
        return rotate_anticlockwise(page, degrees).resize((2000, 2000))

    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6  # to be shown rotated by 90° clockwise
    stored_image = render_large_page(["73452", "2437"]).rotate(90, expand=True)
    stored_image.save(tmp_path / "page.jpg", exif=exif)
    character = recogniser.read(tmp_path / "page.jpg")[0].lines[0].characters[0]
    expected_box = render_large_page(["7"]).point(lambda level: level < 128).getbbox()
    assert character.label == "7"
    np.testing.assert_allclose(character.box, expected_box, atol=tolerance)


@pytest.mark.parametrize("kind", ["plain", "squared", "table", "shadow"])
def test_blank_paper_has_no_lines(recogniser, kind):
    (page,) = recogniser.read(simulate_photo(Image.new("L", (500, 400), 255), kind))
    assert page.lines == ()


def test_page_with_too_many_components_is_rejected(reader, monkeypatch):
    monkeypatch.setattr("mnistlm.ocr.detector.page_components.MAX_COMPONENT_COUNT", 10)
    with pytest.raises(InputError, match="picture 1 is over the limit of 10 marks"):
        reader.read(render_page())
