"""The interface through which a run reports its progress. Warnings go to `logging`."""

from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from mnistlm.models import Model
from mnistlm.training.run_metadata import RunMetadata
from mnistlm.utils.progress import ProgressLogger


class Progress(Struct, frozen=True):
    """The state of a run, reported several times a second."""

    epoch: int  # from 1
    epochs: int
    done: float  # completed fraction of the whole run
    rate: float  # learning rate
    loss: float  # mean over the samples since the previous report
    patterns_per_second: float


class Epoch(Struct, frozen=True, omit_defaults=True):
    """The metrics of a finished epoch. The fields are the keys of a line of metrics.jsonl."""

    epoch: int  # from 1
    epochs: int
    rate: float  # learning rate at the middle of the epoch
    loss: float  # mean training loss, with augmentation and dropout
    errors: int  # training errors, likewise
    patterns: int  # training samples
    backpropagated: int  # samples that `train.skip` did not skip
    seconds: float
    held_out: str  # name of the validation split: "validation", "test", "held-out", or "" for none
    held_loss: float
    held_errors: int
    held_patterns: int
    curvature: dict[str, float]  # by layer, the mean of the latest Hessian diagonal estimate
    rollbacks: int = 0  # since the previous epoch


EventHandler = Callable[[Progress | Epoch], None]


class CheckpointView(Protocol):
    """What a callback may read of a checkpoint."""

    history: list[Epoch]

    @property
    def is_mid_epoch(self) -> bool: ...

    def get_latest_model(self) -> Model: ...


class Callback:
    """Base class of a run's observers. Override the methods that you need.

    Any but `on_run_start` may raise `StopTraining`, which ends the run at the next epoch boundary.
    """

    def on_run_start(self, metadata: RunMetadata) -> None:
        """Called by `run_training` once the dataset is loaded."""

    def on_progress(self, progress: Progress) -> None:
        """Called several times a second."""

    def on_checkpoint(self, checkpoint: CheckpointView) -> None:
        """Called before the first step, after each epoch, and when the run is interrupted."""

    def on_epoch_end(self, epoch: Epoch) -> None:
        """Called after `on_checkpoint` for each finished epoch."""


class EventCallback(Callback):
    """Passes each `Progress` and each `Epoch` to one function."""

    def __init__(self, handler: EventHandler) -> None:
        self._handler = handler

    def on_progress(self, progress: Progress) -> None:
        self._handler(progress)

    def on_epoch_end(self, epoch: Epoch) -> None:
        self._handler(epoch)


class ModelCallback(Callback):
    """Calls `handler(model, metadata, finished_epoch_count)` at each epoch boundary."""

    def __init__(self, handler: Callable[[Model, RunMetadata | None, int], None]) -> None:
        self._handler = handler
        self._metadata: RunMetadata | None = None

    def on_run_start(self, metadata: RunMetadata) -> None:
        self._metadata = metadata

    def on_checkpoint(self, checkpoint: CheckpointView) -> None:
        if not checkpoint.is_mid_epoch:
            self._handler(checkpoint.get_latest_model(), self._metadata, len(checkpoint.history))


class ProgressCallback(Callback):
    """Logs the completed percentage of `run_count` consecutive runs."""

    def __init__(self, description: str, run_count: int = 1) -> None:
        self._logger = ProgressLogger(f"{description}, percent", 100)
        self._run_count = run_count
        self._finished_run_count = 0

    def on_progress(self, progress: Progress) -> None:
        percentage = int(100 * (self._finished_run_count + progress.done) / self._run_count)
        self._logger.advance(percentage - self._logger.completed_count)

    def on_epoch_end(self, epoch: Epoch) -> None:
        if epoch.epoch == epoch.epochs:
            self._finished_run_count += 1
