"""Describes, for the metadata of an exported file, how to compute its input from an image."""

from collections.abc import Sequence

from mnistlm.imaging import PreprocessConfig
from mnistlm.imaging.config import describe_polarity, describe_resizing
from mnistlm.imaging.pixel_range import format_pixel_range


def describe_image_input(
    config: PreprocessConfig, dtype: str, shape: Sequence[int | str]
) -> dict[str, str]:
    """Describe a classifier's input tensor, of `dtype` and `shape`."""
    source_range = "each dataset's own range"
    if config.pixel_range:
        source_range = format_pixel_range(config.pixel_range)
    channel_names = "grey" if config.channels == 1 else "red, green, blue"
    return {
        "input_shape": f"{dtype} [{', '.join(map(str, shape))}]: {channel_names}",
        "input_range": f"0..255, scaled linearly from {source_range}",
        "input_polarity": describe_polarity(config),
        "input_resizing": describe_resizing(config),
    }
