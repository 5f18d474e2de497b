"""CIFAR's binary batches. Each record is one or two label bytes, then 3×32×32 pixel bytes."""

import math
from functools import partial

import numpy as np

from mnistlm.datasets.labels import map_labels
from mnistlm.datasets.readers.label_columns import resolve_label_column
from mnistlm.datasets.readers.text import read_sibling_lines
from mnistlm.datasets.source import Entry, RawSplit, ReadContext, SampleTableEntry
from mnistlm.errors import InputError
from mnistlm.utils.file_io import InputFile, read_decompressed

IMAGE_SHAPE = (3, 32, 32)
IMAGE_BYTES = math.prod(IMAGE_SHAPE)
MAX_CLASS_COUNT = 100
# For CIFAR-10 and CIFAR-100: the name of each label byte, and the file that lists its classes.
LABEL_LAYOUTS = (
    {"label": "batches.meta.txt"},
    {"coarse": "coarse_label_names.txt", "fine": "fine_label_names.txt"},
)


def matches_format(file: InputFile, header: bytes) -> bool:
    """Return whether `file` is named as a batch is. The format has no signature."""
    return file.name.lower().removesuffix(".gz").endswith(".bin")


def list_entries(file: InputFile, context: ReadContext) -> list[Entry]:
    """Return the file's one batch."""
    return [SampleTableEntry("CIFAR", file, partial(_read_batch, file, context))]


def _read_batch(file: InputFile, context: ReadContext) -> RawSplit:
    content = np.frombuffer(read_decompressed(file), np.uint8)
    for layout in LABEL_LAYOUTS:
        record_bytes = len(layout) + IMAGE_BYTES
        if len(content) % record_bytes:
            continue
        records = content.reshape(-1, record_bytes)
        if records[:, : len(layout)].max() < MAX_CLASS_COUNT:
            return _build_split(file, records, layout, context.options.label_column)
    raise InputError(
        f"{file} is not a whole CIFAR batch, of rows of {IMAGE_BYTES + 1:,} or "
        f"{IMAGE_BYTES + 2:,} bytes. Read other raw bytes with numpy.fromfile, and save them with "
        "numpy.savez(x=…, y=…)."
    )


def _build_split(
    file: InputFile, records: np.ndarray, layout: dict[str, str], option: str | None
) -> RawSplit:
    images = np.moveaxis(records[:, -IMAGE_BYTES:].reshape(-1, *IMAGE_SHAPE), 1, 3)
    names = list(layout)
    requested = (option or "last").removesuffix("_label")
    column = resolve_label_column(requested, names, len(names), file)
    if column is None:
        return RawSplit(file.path, images)
    labels = records[:, column]
    class_list_name = layout[names[column]]
    classes = tuple(read_sibling_lines(file, class_list_name))
    if classes:
        if labels.max() >= len(classes):
            raise InputError(
                f"{file} has the label {labels.max()}, but {class_list_name} lists only "
                f"{len(classes)} classes."
            )
        labels = map_labels(labels, lambda index: classes[int(index)])
    return RawSplit(
        file.path,
        images,
        labels,
        label_source="the bytes before each image",
        label_column=names[column] if option else None,
        declared_classes=classes or None,
    )
