"""Printed text lines and a small CTC spec."""

from PIL import Image, ImageDraw, ImageFont

SMALL_CTC_SPEC = {
    "input": {"size": [16, 48]},
    "loss": "ctc",
    "layers": [
        {"type": "conv", "maps": 12, "kernel": 4, "stride": 2, "padding": 1},
        {"type": "conv", "maps": 24, "kernel": [8, 5], "padding": [0, 2]},
        {"type": "conv", "maps": 4, "kernel": [1, 3], "padding": [0, 1]},
    ],
    "strings": {"per_epoch": 640, "texture": 0, "ruling": 0, "touching": 0, "slant": 5},
    "train": {"epochs": 2, "batch_size": 32},
    "hessian": {"patterns": 32},
    "distort": {"rotation": 0, "scale": 0, "elastic_alpha": 5},
}


def render_line(text, font_size=30):
    """Return a Pillow image of `text`, dark on light, with a margin of half the font size."""
    font = ImageFont.load_default(font_size)
    image = Image.new("L", (int(font.getlength(text)) + font_size, 3 * font_size // 2), 235)
    ImageDraw.Draw(image).text((font_size // 2, font_size // 8), text, 30, font)
    return image


def write_line_dataset(directory, texts, labels=None):
    """Write an image of each text and a manifest, and return the manifest's path."""
    for index, text in enumerate(texts):
        render_line(text).save(directory / f"{index}.png")
    rows = [f'{index}.png,"{label}"' for index, label in enumerate(labels or texts)]
    manifest_path = directory / "labels.csv"
    manifest_path.write_text("\n".join(["file,text", *rows]), "utf-8")
    return manifest_path
