"""The suspects of a label audit: in the terminal, as CSV, and as a grid of images."""

import math
from pathlib import PurePath

from PIL import Image, ImageDraw, ImageFont

from mnistlm.datasets.source import ALL
from mnistlm.training.label_audit import Audit, Suspect
from mnistlm.utils.atomic_write import OutputFormat
from mnistlm.utils.csv_output import encode_csv, escape_formula
from mnistlm.utils.formatting import format_count
from mnistlm.visualization.console import escape_non_ascii, print_result, print_table
from mnistlm.visualization.image_grids import FONT_SIZE, MARGIN, to_display_image

CSV_COLUMNS = ("rank", "source", "split", "index", "label", "predicted", "score", "label_score")
SUSPECTS_CSV = OutputFormat("suspects from mnistlm audit", b"^" + ",".join(CSV_COLUMNS).encode())

GRID_COLUMN_COUNT = 6
MAX_DRAWN_COUNT = 600
CAPTION_LINE_COUNT = 3
# In pixels:
TILE_SIDE = 112
LINE_HEIGHT = FONT_SIZE + 4
CELL_WIDTH = 170
CELL_HEIGHT = TILE_SIDE + CAPTION_LINE_COUNT * LINE_HEIGHT + 3 * MARGIN


def _format_location(suspect: Suspect) -> str:
    """Return the suspect's file, or its index within its split."""
    if suspect.source:
        return suspect.source
    if suspect.split == ALL:
        return f"index {suspect.index}"
    return f"{suspect.split} index {suspect.index}"


def print_audit(audit: Audit, top: int) -> None:
    """Print the number of suspects, and a table of the first `top`."""
    print_result(
        f"{format_count(len(audit.suspects), 'suspect')} among {audit.patterns:,} images, "
        f"by {audit.folds}-fold cross-validation.",
        "bold",
    )
    if not audit.suspects:
        return
    heading = "The likeliest wrong labels"
    if len(audit.suspects) > top:
        heading += f": the first {top} (--top, --csv and --json give more)"
    print_result(f"\n{heading}")
    rows = (
        [
            f"{rank}.",
            _format_location(suspect),
            suspect.label,
            suspect.predicted,
            f"{suspect.score:.3f}",
            f"{suspect.label_score:.3f}",
        ]
        for rank, suspect in enumerate(audit.suspects[:top], 1)
    )
    headers = ["", "image", "label", "predicted", "score", "label's score"]
    print_table(headers, rows, text_column_count=4)


def format_audit_csv(audit: Audit) -> bytes:
    """Return a row for each suspect, with the columns `CSV_COLUMNS`."""
    rows = (
        [
            rank,
            escape_formula(suspect.source or ""),
            suspect.split,
            suspect.index,
            escape_formula(suspect.label),
            escape_formula(suspect.predicted),
            f"{suspect.score:.6f}",
            f"{suspect.label_score:.6f}",
        ]
        for rank, suspect in enumerate(audit.suspects, 1)
    )
    return encode_csv([CSV_COLUMNS, *rows])


def draw_audit_grid(audit: Audit, top: int) -> Image.Image:
    """Draw the first `top` suspects as preprocessed, each above its label, prediction and file."""
    suspects = audit.suspects[: min(top, MAX_DRAWN_COUNT)]
    row_count = max(math.ceil(len(suspects) / GRID_COLUMN_COUNT), 1)
    size = (GRID_COLUMN_COUNT * CELL_WIDTH + MARGIN, row_count * CELL_HEIGHT + MARGIN)
    canvas = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(canvas)
    font = ImageFont.load_default(FONT_SIZE)
    if not suspects:
        draw.text((MARGIN, MARGIN), "No suspects", "black", font)
    for index, suspect in enumerate(suspects):
        row, column = divmod(index, GRID_COLUMN_COUNT)
        x = column * CELL_WIDTH + MARGIN
        y = row * CELL_HEIGHT + MARGIN
        tile = _resize_to_tile(to_display_image(audit.images[index], audit.preparation))
        canvas.paste(tile, (x, y))
        draw.rectangle((x, y, x + tile.width, y + tile.height), outline="gray")
        short_location = "/".join(PurePath(_format_location(suspect)).parts[-2:])
        captions = (
            (f"{index + 1}. label ", suspect.label, "black"),
            ("predicted ", suspect.predicted, "firebrick"),
            ("", short_location, "dimgray"),
        )
        for line_index, (prefix, text, color) in enumerate(captions):
            position = (x, y + TILE_SIDE + MARGIN + line_index * LINE_HEIGHT)
            draw.text(position, _fit_caption(prefix, text, font), color, font)
    return canvas


def _resize_to_tile(image: Image.Image) -> Image.Image:
    scale = TILE_SIDE / max(image.size)
    width, height = (max(round(scale * side), 1) for side in image.size)
    return image.resize((width, height), Image.Resampling.NEAREST)


def _fit_caption(prefix: str, text: str, font: ImageFont.ImageFont | ImageFont.FreeTypeFont) -> str:
    """Return `prefix` and as much of the end of `text` as fits in a cell, in the font's ASCII."""
    text = escape_non_ascii(text[-CELL_WIDTH:])  # a character is at least one pixel wide
    ellipsis = ""
    while font.getlength(prefix + ellipsis + text) > CELL_WIDTH - MARGIN:
        text = text[1:]
        ellipsis = "..."
    return prefix + ellipsis + text
