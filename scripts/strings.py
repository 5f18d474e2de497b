"""Evaluates a CTC model.

    python scripts/strings.py amounts reader           generated amounts, with their punctuation
    python scripts/strings.py lines reader labels.csv  real lines, by their digits alone
    python scripts/strings.py race reader labels.csv   the same and the latency, against RapidOCR

The amounts are rendered here with Pillow, and share no code with training's line synthesizer.
"""

import csv
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFilter, ImageFont

import mnistlm
from mnistlm.datasets import ClassificationSplit, split_holdout
from mnistlm.ocr.ctc_recognizer import recognize_lines

# The geometry of a generated line, in pixels.
DIGIT_HEIGHT = 48
MARGIN = DIGIT_HEIGHT // 2
BASELINE = MARGIN + DIGIT_HEIGHT
PEN_WIDTH = DIGIT_HEIGHT // 9
POINT_DIAMETER = PEN_WIDTH + 2
MNIST_FRAME_SIDE = DIGIT_HEIGHT * 28 // 20  # an MNIST digit fills 20 of its 28 pixels
PUNCTUATION_STROKES = {  # x0, y0, x1, y1
    ",": (7, BASELINE - 5, 0, BASELINE + 10),
    "-": (0, DIGIT_HEIGHT, 22, DIGIT_HEIGHT),
    "/": (28, MARGIN - 8, 0, BASELINE + 8),
}

NEGATIVE_PROBABILITY = 0.3
ACCEPTED_FRACTION = 0.6  # of the lines, taken in order of confidence
TIMING_ROUND_COUNT = 3
app = typer.Typer(add_completion=False)


def sample_amount(rng: Generator) -> str:
    """Return a random text such as -1,204.50 or 3/4."""
    integer = int(10 ** rng.uniform(0, 5))
    texts = (
        f"{integer:,}.{rng.integers(100):02}",
        f"{integer},{rng.integers(100):02}",
        f"{integer}.{rng.integers(10)}",
        f"{integer:,}",
        f"{integer % 100}/{rng.integers(2, 100)}",
    )
    sign = "-" if rng.random() < NEGATIVE_PROBABILITY else ""
    return sign + rng.choice(texts, p=[0.35, 0.2, 0.2, 0.15, 0.1])


def render_handwritten(text: str, digits: ClassificationSplit, rng: Generator) -> Image.Image:
    """Render `text` light on black, from random MNIST `digits` and drawn punctuation."""
    canvas = Image.new("L", (DIGIT_HEIGHT * (2 * len(text) + 1), 2 * DIGIT_HEIGHT))
    draw = ImageDraw.Draw(canvas)
    x = MARGIN
    for character in text:
        y_offset = int(rng.integers(-2, 3))
        if character.isdigit():
            index = rng.choice(np.flatnonzero(digits.labels == int(character)))
            frame = Image.fromarray(digits.images[index]).resize(
                (MNIST_FRAME_SIDE, MNIST_FRAME_SIDE), Image.Resampling.BICUBIC
            )
            glyph = frame.crop(frame.getbbox())
            canvas.paste(255, (x, DIGIT_HEIGHT - glyph.height // 2 + y_offset), glyph)
            x += glyph.width
        elif character == ".":
            bottom = BASELINE + y_offset
            draw.ellipse((x, bottom - POINT_DIAMETER, x + POINT_DIAMETER, bottom), 255)
            x += POINT_DIAMETER
        else:
            x0, y0, x1, y1 = PUNCTUATION_STROKES[character]
            draw.line((x + x0, y0 + y_offset, x + x1, y1 + y_offset), 255, PEN_WIDTH)
            x += max(x0, x1) + 2
        x += int(rng.integers(2, 12))
    return canvas.crop((0, 0, x + MARGIN, canvas.height))


def render_printed(text: str, font_path: Path) -> Image.Image:
    """Render `text` light on black, in a TrueType font."""
    font = ImageFont.truetype(font_path, 4 * DIGIT_HEIGHT // 3)
    canvas = Image.new("L", (int(font.getlength(text)) + 2 * MARGIN, 2 * DIGIT_HEIGHT))
    ImageDraw.Draw(canvas).text((MARGIN, BASELINE), text, 255, font, anchor="ls")
    return canvas


def simulate_scan(foreground: Image.Image, rng: Generator) -> np.ndarray:
    """Return uint8 [H, W]: the text dark on light, with random blur, contrast and noise."""
    blurred = foreground.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 1.2)))
    coverage = np.asarray(blurred) / 255
    background_level = rng.uniform(180, 250)
    contrast = rng.uniform(0.5, 0.9)
    levels = background_level * (1 - contrast * coverage)
    return rng.normal(levels, 4).clip(0, 255).astype(np.uint8)


def compare_after_substitution(
    predictions: Iterable[str], labels: Iterable[str], pattern: str, replacement: str
) -> np.ndarray:
    """Return bool [line]: whether the texts are equal once `pattern` is replaced in both."""
    return np.equal(
        [re.sub(pattern, replacement, text) for text in predictions],
        [re.sub(pattern, replacement, text) for text in labels],
    )


def compare_digits(predictions: Iterable[str], labels: Iterable[str]) -> np.ndarray:
    """Return bool [line]: whether the texts have the same digits."""
    return compare_after_substitution(predictions, labels, r"\D", "")


@app.command("amounts")
def evaluate_amounts(
    model: str,
    count: int = 2000,
    font: Annotated[list[Path] | None, typer.Option(help="Print in these fonts.")] = None,
    validation: Annotated[int, typer.Option(help="Use this many held-out training digits.")] = 0,
) -> None:
    """Print the accuracy on amounts that are made of MNIST's test digits, or printed."""
    rng = np.random.default_rng(0)
    mnist = mnistlm.inspect()
    digits = split_holdout(mnist.train, validation)[1] if validation else mnist.test
    labels = [sample_amount(rng) for _ in range(count)]
    images = []
    for index, label in enumerate(labels):
        if font:
            foreground = render_printed(label, font[index % len(font)])
        else:
            foreground = render_handwritten(label, digits, rng)
        images.append(simulate_scan(foreground, rng))
    predictions = [line.text for line in recognize_lines(mnistlm.load(model).model, images, 1)]
    has_correct_punctuation = compare_after_substitution(predictions, labels, r"\d", "0")
    print(f"exact match: {np.mean(np.equal(predictions, labels)):.2%} of {count:,}")
    print(f"correct punctuation at the correct positions: {has_correct_punctuation.mean():.2%}")


def read_manifest(path: Path) -> tuple[list[Path], list[str]]:
    """Return the image paths and labels of a CSV file with a header."""
    rows = list(csv.reader(path.read_text("utf-8").splitlines()))[1:]
    return [path.parent / row[0] for row in rows], [row[1] for row in rows]


def load_grayscale(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("L"))


@app.command("lines")
def evaluate_lines(model: str, manifest: Path) -> None:
    """Print the fraction of lines with correct digits: of all, and of the most confident."""
    paths, labels = read_manifest(manifest)
    lines = recognize_lines(mnistlm.load(model).model, list(map(load_grayscale, paths)), 1)
    is_correct = compare_digits([line.text for line in lines], labels)
    by_confidence = np.argsort([-line.confidence for line in lines])
    accepted = by_confidence[: round(ACCEPTED_FRACTION * len(labels))]
    subsets = {"all": is_correct, f"most confident {ACCEPTED_FRACTION:.0%}": is_correct[accepted]}
    for name, subset in subsets.items():
        print(f"{name}: {subset.sum()} of {len(subset)} ({subset.mean():.1%})")


def create_rapidocr_reader() -> Callable[[Path], str]:
    """Return RapidOCR's recognizer, without detection or rotation, on its default threads."""
    from rapidocr import RapidOCR

    engine = RapidOCR(params={"Global.log_level": "error"})
    return lambda path: "".join(engine(path, use_det=False, use_cls=False).txts or ())


@app.command("race")
def compare_with_rapidocr(model: str, manifest: Path) -> None:
    """Print the accuracy, and the time from a path to its text in the best of three rounds."""
    paths, labels = read_manifest(manifest)
    recogniser = mnistlm.load(model)
    readers = {
        "mnistlm": lambda path: recogniser.read(path)[0].text,
        "RapidOCR": create_rapidocr_reader(),
    }
    best_seconds = dict.fromkeys(readers, np.inf)
    accuracies = {}
    for _ in range(TIMING_ROUND_COUNT):
        for name, read_text in readers.items():
            start_time = time.perf_counter()
            predictions = list(map(read_text, paths))
            best_seconds[name] = min(best_seconds[name], time.perf_counter() - start_time)
            accuracies[name] = compare_digits(predictions, labels).mean()
    for name in readers:
        milliseconds = 1000 * best_seconds[name] / len(paths)
        print(f"{name}: {milliseconds:.2f} ms per line, {accuracies[name]:.1%} correct")


if __name__ == "__main__":
    app()
