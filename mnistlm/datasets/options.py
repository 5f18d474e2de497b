"""The options with which a user overrides what would be inferred about a dataset."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, TypedDict, get_args

import numpy as np
from msgspec import Struct, field
from msgspec.structs import asdict, replace

from mnistlm.errors import InputError, format_suggestion
from mnistlm.imaging.config import PixelRange, PreprocessMode, PreprocessOverrides
from mnistlm.utils.paths import PathLike

ArrayPair = tuple[np.ndarray, np.ndarray]  # (images, labels)
# A path, one pair, a (train, test) pair of pairs, or None for the bundled MNIST.
Data = str | os.PathLike | ArrayPair | tuple[ArrayPair, ArrayPair] | None

PATH_OPTIONS = ("images", "labels")


class DataKeywords(TypedDict, total=False):
    """The keywords of every public function that has a `data` argument. None means unset."""

    prepare: str | None  # "auto", "none", "fit" or "clean"
    pixel_range: tuple[float, float] | None  # the stored values of black and white
    transpose: bool | None  # swap rows and columns
    relabel: Mapping[Any, Any] | None  # old label -> new label
    label_pattern: str | None  # a regular expression that extracts the label from an image's path
    label_column: str | None  # the column or array that holds the labels
    images: PathLike | None  # the only directory to take images from
    labels: PathLike | None  # the only file to take labels from


class DataOptions(Struct, frozen=True, omit_defaults=True):
    """Validated `DataKeywords`, as stored in a run directory."""

    prepare: PreprocessMode = "auto"
    pixel_range: PixelRange | None = None
    transpose: bool | None = None
    relabel: dict[str, str] = field(default_factory=dict)
    label_pattern: str | None = None
    label_column: str | None = None
    # Each is an absolute path, or a path relative to the data's directory or archive.
    images: str | None = None
    labels: str | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "DataOptions":
        """Validate the `DataKeywords` of a public function."""
        unknown_keys = [key for key in keywords if key not in cls.__struct_fields__]
        if unknown_keys:
            suggestion = format_suggestion(unknown_keys[0], cls.__struct_fields__)
            raise TypeError(f"unexpected keyword '{unknown_keys[0]}'. {suggestion}")
        values = {key: value for key, value in keywords.items() if value is not None}
        _validate_mode(values.get("prepare", "auto"))
        _validate_pattern(values.get("label_pattern", ""))
        if "pixel_range" in values:
            values["pixel_range"] = _parse_pixel_range(values["pixel_range"])
        if "relabel" in values:
            values["relabel"] = {str(old): str(new) for old, new in values["relabel"].items()}
        if "label_column" in values:
            values["label_column"] = str(values["label_column"])
        for key in values.keys() & PATH_OPTIONS:
            values[key] = _parse_path(key, values[key])
        if "labels" in values and "label_pattern" in values:
            raise InputError("--labels and --label-pattern both give the labels. Use one of them.")
        return cls(**values)

    def with_defaults(self, defaults: "DataOptions") -> "DataOptions":
        """Return these options, with each unset one taken from `defaults`."""
        unset = asdict(DataOptions())
        overrides = {key: value for key, value in asdict(self).items() if value != unset[key]}
        return replace(defaults, **overrides)

    def resolve_data(self, data: Data) -> Data:
        """Return `data`, or if it is None, the path that `images` or `labels` names."""
        return (self.images or self.labels) if data is None else data

    def get_overrides(self, stored_transposed: bool = False) -> PreprocessOverrides:
        """Return the preprocessing options. `stored_transposed` is the default of `transpose`."""
        transpose = stored_transposed if self.transpose is None else self.transpose
        return PreprocessOverrides(self.prepare, self.pixel_range, transpose)


def _validate_mode(mode: object) -> None:
    modes = get_args(PreprocessMode)
    if mode not in modes:
        raise InputError(f"prepare={mode!r} is not a mode. {format_suggestion(str(mode), modes)}")


def _validate_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"label_pattern={pattern!r} is not a regular expression: {error}"
        ) from None


def _parse_pixel_range(values: Any) -> PixelRange:
    error = InputError(f"expected a pixel range from low to high, such as 0:255, got {values}")
    try:
        low, high = map(float, values)
    except (TypeError, ValueError):
        raise error from None
    if not -math.inf < low < high < math.inf:
        raise error
    return low, high


def _parse_path(key: str, value: object) -> str:
    """Make an existing path absolute. Any other is later looked up inside the data."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{key} must be a path, got {type(value).__name__}")
    path = os.path.expanduser(value)
    return os.path.abspath(path) if os.path.exists(path) else path
