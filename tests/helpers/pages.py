"""Rendered pages of digits."""

import io

import numpy as np
from helpers.datasets import import_photo_generator
from PIL import Image, ImageDraw, ImageFont

FONT = ImageFont.load_default(60)
DIGIT_HEIGHT = 44  # pixels, in FONT
LINE_PITCH = 90  # pixels
LINES = ["3141 5926", "27 18 28", "900 417"]


def render_page(lines=LINES, character_pitch=42, size=(560, 400), origin=(90, 70)):
    """Return a grayscale Pillow image, black on white. `size` and `origin` are (x, y)."""
    image = Image.new("L", size, 255)
    for row, line in enumerate(lines):
        for column, character in enumerate(line):
            position = np.add(origin, (character_pitch * column, LINE_PITCH * row))
            ImageDraw.Draw(image).text(position, character, 0, FONT)
    return image


def render_single_line(text):
    """Return an image that five characters fill."""
    return render_page([text], character_pitch=38, size=(230, 70), origin=(18, -2))


def simulate_photo(image, kind="plain"):
    ink = 1 - np.asarray(image, np.float32) / 255
    rng = np.random.default_rng(0)
    content = import_photo_generator().simulate_photo(ink, kind, DIGIT_HEIGHT, rng)
    return Image.open(io.BytesIO(content))


def rotate_anticlockwise(image, degrees):
    return image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=255)


def get_texts(page):
    return [line.text for line in page.lines]
