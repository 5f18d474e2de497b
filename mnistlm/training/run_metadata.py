"""The content of run.json: where a run's data came from. None of it is in the model file.

The fields of these classes are stored keys.
"""

import os
from typing import Any

from msgspec import Struct, field

from mnistlm.datasets import BUNDLED, Data, DataOptions, DatasetDescription
from mnistlm.datasets.discovery import is_bundled


class DataSourceConfig(Struct, frozen=True):
    """How to load a run's training data again."""

    data: str | None = None  # an absolute path, BUNDLED, or None for arrays
    options: DataOptions = field(default_factory=DataOptions)
    replay: bool = False  # MNIST is mixed in, so that a fine-tuned model keeps its digits


class RunMetadata(Struct, frozen=True, omit_defaults=True):
    """Written when a run is requested, and again with its first checkpoint."""

    origin: DataSourceConfig
    description: DatasetDescription | None = None
    fingerprint: str | None = None  # of the dataset
    keep_every: int = 0  # epochs between snapshots; 0 for none
    # The request, until the first checkpoint, so that a run that is killed earlier can be resumed:
    spec: str | dict[str, Any] | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    start_from: str | None = None
    diverged: bool = False  # set by a sweep, which does not retry the run


def get_data_location(data: Data) -> str | None:
    """Return the value of `DataSourceConfig.data` for a `data` argument."""
    if is_bundled(data):
        return BUNDLED
    if isinstance(data, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(data))
    return None
