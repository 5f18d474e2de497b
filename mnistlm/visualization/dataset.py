"""The results of `inspect`: a dataset's description in the terminal and as JSON."""

from typing import Any

import msgspec

from mnistlm.datasets import Dataset
from mnistlm.datasets.line_loader import make_line_config
from mnistlm.imaging import PreprocessConfig
from mnistlm.imaging.pixel_range import format_pixel_range
from mnistlm.utils.formatting import format_shape
from mnistlm.visualization.console import print_heading, print_result, print_table

MAX_LISTED_CLASS_COUNT = 100
MAX_LISTED_FILE_COUNT = 20
PROPERTY_NAME_WIDTH = 16  # characters
COLOR_MODES = {1: "grey", 3: "colour"}  # by channel count


def dataset_to_json(dataset: Dataset) -> dict[str, Any]:
    """Return the description, with the preprocessing that a model would record."""
    preprocessing = msgspec.to_builtins(dataset.preparation)
    return dataset.description.to_json_dict() | {"preparation": preprocessing}


def print_dataset_summary(dataset: Dataset) -> None:
    """Print the dataset's properties, class counts, unused files and notes."""
    description = dataset.description
    config = dataset.preparation
    properties = {
        "Source": description.source,
        "Format": description.format,
        "Splits": ", ".join(f"{name} {count:,}" for name, count in description.splits.items()),
        "Size": format_shape(description.size) if description.size else "several",
        "Channels": f"{description.channels} ({COLOR_MODES[description.channels]})",
        "Pixel range": f"{format_pixel_range(description.pixel_range)} ({description.pixel_type})",
        "Labels": description.labels or "given with the images",
        "Network input": f"{format_shape(config.size)}, {COLOR_MODES[config.channels]}",
        "New images": _format_inference_preprocessing(config),
    }
    for name, value in properties.items():
        print_result(f"{name + ':':<{PROPERTY_NAME_WIDTH}}{value}")

    print_result()
    rows = list(zip(description.classes, *description.class_counts.values(), strict=True))
    print_table(["class", *description.class_counts], rows[:MAX_LISTED_CLASS_COUNT])
    _print_omitted_count(len(rows) - MAX_LISTED_CLASS_COUNT, "classes")

    if description.skipped:
        print_heading("Not used")
        for skipped in description.skipped[:MAX_LISTED_FILE_COUNT]:
            names_file = skipped.file in skipped.reason
            print_result(skipped.reason if names_file else f"{skipped.file}: {skipped.reason}")
        _print_omitted_count(len(description.skipped) - MAX_LISTED_FILE_COUNT, "files")
    if description.notes:
        print_heading("Notes")
        print_result("\n".join(description.notes))


def _format_inference_preprocessing(config: PreprocessConfig) -> str:
    """Describe what a model trained on this dataset will do to the images given to `predict`."""
    if config == make_line_config(config.size):
        return "lines of any width, scaled to this height"
    if config.normalization:
        return "cleaned, cropped and centred"
    return "resized if need be"


def _print_omitted_count(count: int, plural_noun: str) -> None:
    if count > 0:
        print_result(f"… and {count:,} more {plural_noun} (--json lists all)")
