"""The results of `read`: in the terminal, as JSON, and as an annotated image."""

import sys
from statistics import median
from typing import Any

from PIL import Image, ImageDraw, ImageFont
from rich.text import Text

from mnistlm.ocr.results import Page
from mnistlm.utils.formatting import format_list
from mnistlm.visualization.console import (
    clear_status_line,
    escape_control_characters,
    print_message,
    stdout_console,
)

LOW_CONFIDENCE = 0.5  # a line below this is more likely wrong than right
CHARACTER_COLOR = (220, 30, 30)
UNREAD_COLOR = (30, 90, 230)
PAPER_COLOR = (30, 160, 70)
FONT_SCALE = 0.4  # of the median character's longer side
MIN_FONT_SIZE = 10  # pixels
FONT_SIZE_PER_LINE_WIDTH = 12
LABEL_GAP = 2  # pixels between a box and the baseline of its label


def print_page(page: Page, show_source: bool) -> None:
    """Print the lines to standard output, with their confidences only if it is a terminal."""
    clear_status_line()
    if show_source and page.lines:
        print(escape_control_characters(f"{page.source}:"))
    for line in page.lines:
        text = escape_control_characters(line.text)
        if stdout_console.is_terminal:
            style = "yellow" if line.confidence < LOW_CONFIDENCE else "dim"
            styled = Text.assemble(text, (f"  ({line.confidence:.0%})", style))
            stdout_console.print(styled, soft_wrap=True)
        else:
            print(text)
    sys.stdout.flush()  # keeps the lines in order with the messages on standard error
    if not stdout_console.is_terminal:
        _print_low_confidence_lines(page)


def _print_low_confidence_lines(page: Page) -> None:
    numbers = [
        number for number, line in enumerate(page.lines, 1) if line.confidence < LOW_CONFIDENCE
    ]
    if numbers:
        noun = "line" if len(numbers) == 1 else "lines"
        print_message(f"{page.source}: low confidence in {noun} {format_list(numbers)}.")


def page_to_json(page: Page) -> dict[str, Any]:
    """Return the page's entry in `read --json`."""
    characters = [
        {"label": character.label, "score": character.score, "box": character.box, "line": index}
        for index, line in enumerate(page.lines)
        for character in line.characters
    ]
    entry = {
        "source": page.source,
        "lines": [line.text for line in page.lines],
        "confidences": [line.confidence for line in page.lines],
        "characters": characters,
        "unread": page.unread,
        "blank": page.blank,
        "turn": page.turn,
        "paper": page.paper,
        "light_ink": page.light_ink,
    }
    if page.error:
        entry["error"] = page.error
    return entry


def draw_annotations(page: Page) -> Image.Image:
    """Draw labeled character boxes, unread regions and the paper's outline on the input image."""
    image = Image.fromarray(page.picture.load_pixels()[0]).convert("RGB")
    characters = [character for line in page.lines for character in line.characters]
    boxes = (character.box for character in characters)
    sides = [max(right - left, bottom - top) for left, top, right, bottom in boxes]
    font_size = max(MIN_FONT_SIZE, int(FONT_SCALE * median(sides or [0])))
    line_width = max(1, font_size // FONT_SIZE_PER_LINE_WIDTH)
    font = ImageFont.load_default(font_size)
    draw = ImageDraw.Draw(image)
    if page.paper:
        draw.rectangle(page.paper, outline=PAPER_COLOR, width=line_width)
    for box in page.unread:
        draw.rectangle(box, outline=UNREAD_COLOR, width=line_width)
    for character in characters:
        left, top = character.box[:2]
        baseline = max(top - LABEL_GAP, font_size)
        draw.rectangle(character.box, outline=CHARACTER_COLOR, width=line_width)
        draw.text((left, baseline), character.label, CHARACTER_COLOR, font, anchor="ls")
    return image
