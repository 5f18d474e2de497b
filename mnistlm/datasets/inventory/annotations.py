"""Recognizing annotation formats that are not read, so that they are refused by name."""

import re
from collections.abc import Collection, Sequence

from mnistlm.datasets.names import get_suffix
from mnistlm.utils.file_io import InputFile, open_decompressed

SAMPLE_BYTES = 1 << 20
COCO_KEYS = (b'"file_name"', b'"category_id"', b'"categories"', b'"annotations"')
YOLO_LINE = re.compile(rb"\s*[0-9]+([ \t]+[-+0-9.e]+){4,}\s*")  # a class and coordinates
QUOTED_NAME = re.compile(r'[^"<>/\\]+(?=["<])')
CONVERSION_ADVICE = (
    "Write a CSV with the columns file and label, and xmin, ymin, xmax and ymax to crop boxes, "
    "and give --labels FILE."
)


def _read_sample(file: InputFile) -> bytes:
    with open_decompressed(file) as stream:
        return stream.read(SAMPLE_BYTES)


def describe_sidecars(sidecars: Sequence[InputFile]) -> str:
    """Return the error message for label files that each belong to one image."""
    samples = ((file, _read_sample(file)) for file in sidecars)
    file, content = next((sample for sample in samples if sample[1]), (sidecars[0], b""))
    if b"<annotation" in content:
        description = "Pascal VOC annotations"
    elif content and all(map(YOLO_LINE.fullmatch, content.strip().splitlines())):
        description = "YOLO annotations"
    else:
        description = "per-image label files"
    return (
        f"{file} is one of {len(sidecars):,} {description}, which are not supported. "
        f"{CONVERSION_ADVICE}"
    )


def describe_annotation_file(
    file: InputFile, image_names: Collection[str], min_mention_count: int
) -> str | None:
    """Return the error message for a JSON or XML file that annotates images, or else None.

    A file of no known schema must mention at least `min_mention_count` of `image_names`.
    """
    suffix = get_suffix(file.name)
    if suffix not in (".json", ".xml"):
        return None
    content = _read_sample(file)
    names = set(QUOTED_NAME.findall(content.decode(errors="replace")))
    mention_count = sum(name in image_names for name in names)
    if sum(key in content for key in COCO_KEYS) >= 2 and b'"images"' in content:
        description = "COCO annotations"
    elif b"<annotation>" in content and mention_count:
        description = "Pascal VOC annotations"
    elif mention_count >= min_mention_count:
        description = f"{suffix[1:].upper()} annotations"
    else:
        return None
    return f"{file} holds {description}, which are not supported. {CONVERSION_ADVICE}"
