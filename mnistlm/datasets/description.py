"""The description of a dataset that is shown to the user and stored with a run."""

from typing import Any

from msgspec import Struct, to_builtins

from mnistlm.datasets.source import SkippedFile
from mnistlm.imaging.config import PixelRange, Size
from mnistlm.imaging.pixel_range import format_pixel_range
from mnistlm.utils.formatting import format_list, format_shape

MAX_LISTED_CLASSES = 62
MAX_LISTED_FILES = 4


class DatasetDescription(Struct, frozen=True):
    """A dataset as it is stored, before preprocessing. The field names are JSON keys."""

    source: str | None  # its path; None for arrays in memory
    format: str
    splits: dict[str, int]  # the number of images used from each
    classes: tuple[str, ...]
    class_counts: dict[str, list[int]]  # by split, in the order of `classes`
    size: Size | None  # None if the images differ in size
    channels: int
    pixel_type: str
    pixel_range: PixelRange
    labels: str | None  # where they come from, in words
    label_column: str | None
    transposed: bool
    skipped: list[SkippedFile]
    notes: list[str]  # the messages of the dataset's diagnostics
    holdout_digests: str = ""  # identifies the held-out samples by content; see holdout.py

    def to_json_dict(self) -> dict[str, Any]:
        """Return the fields that `inspect --json` prints."""
        values = to_builtins(self)
        del values["holdout_digests"]
        return values

    def format_summary(self) -> list[str]:
        """Return a few lines for the start of a run's log."""
        splits = ", ".join(f"{count:,} {name}" for name, count in self.splits.items())
        size = format_shape(self.size) if self.size else "of several sizes"
        color = "grey" if self.channels == 1 else "colour"
        source = f"{self.source} ({self.format})" if self.source else self.format
        label_source = f", from {self.labels}" if self.labels else ""
        classes = format_list(self.classes, MAX_LISTED_CLASSES)
        lines = [
            f"Data: {source}; {splits}; {size}, {color}, {format_pixel_range(self.pixel_range)}",
            f"Classes ({len(self.classes):,}{label_source}): {classes}",
        ]
        if self.skipped:
            paths = [skipped.file for skipped in self.skipped]
            lines.append(f"Not used: {format_list(paths, MAX_LISTED_FILES)}")
        return lines
