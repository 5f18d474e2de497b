"""A training run in the terminal: a line for each epoch, a progress bar, and the final score."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np

from mnistlm.training.callbacks import Epoch, EventHandler, Progress
from mnistlm.training.run import TrainResult
from mnistlm.training.tasks import get_task
from mnistlm.visualization.console import (
    clear_status_line,
    format_percent,
    print_message,
    print_result,
    print_table,
    stderr_console,
)

MAX_EPOCH_LINE_COUNT = 100  # a longer run prints only every n-th epoch
MAX_RECALL_ROW_COUNT = 20
BAR_WIDTH = 16  # characters


def format_epoch(epoch: Epoch) -> str:
    number = str(epoch.epoch).rjust(len(str(epoch.epochs)))
    return (
        f"epoch {number}/{epoch.epochs}  lr {epoch.rate:.2e}  loss {epoch.loss:.4f}  "
        f"{epoch.held_out} errors {epoch.held_errors:>3,}  "
        f"{epoch.patterns / epoch.seconds:,.0f} samples/s"
    )


def print_training_result(result: TrainResult, output_directory: Path) -> None:
    """Print the final score, after each class's recall if some are so rare that it hides them."""
    if result.metadata.description:
        training_counts = next(iter(result.metadata.description.class_counts.values()))
        if get_task(result.model.net).find_rare_classes(training_counts).size:
            _print_class_recall(result, training_counts)
    error_rate = result.test_errors / result.test_patterns
    sentences = [
        f"{result.test_errors:,} {result.test.name} errors in {result.test_patterns:,} "
        f"({error_rate:.2%}), accuracy {result.accuracy:.2%}."
    ]
    if result.stopped_early:
        sentences.append(f"Stopped early, after epoch {len(result.history)}.")
    if result.model.net.spec.train.keep_best:
        sentences.append(f"Kept epoch {result.kept_epoch}, with the fewest validation errors.")
    elif result.stopped_early:
        sentences.append("Kept that epoch; train.keep_best would keep the best.")
    if result.model.rollbacks:
        sentences.append(f"Rolled back to learning rate {result.model.rollbacks[-1].rate:.3g}.")
    sentences.append(f"Saved in {output_directory}.")
    print_result(" ".join(sentences), "bold")


def _print_class_recall(result: TrainResult, training_counts: list[int]) -> None:
    """Print the recall of the classes with the fewest training images."""
    classes = result.model.classes
    test_counts = np.bincount(result.test.labels, minlength=len(classes)).tolist()
    error_counts = np.bincount(result.test.labels, result.error_mask, len(classes))
    rows = []
    for index in np.argsort(training_counts, kind="stable")[:MAX_RECALL_ROW_COUNT]:
        test_count = test_counts[index]
        recall = 1 - error_counts[index] / test_count if test_count else None
        rows.append([classes[index], training_counts[index], test_count, format_percent(recall)])
    print_table(["class", "training images", "scored", "recall"], rows)


class _RemainingTimeEstimator:
    """Extrapolates from the speed since the first update, since a resumed run starts midway."""

    def __init__(self) -> None:
        self.text = "? left"
        self._start_time: float | None = None
        self._start_fraction = 0.0

    def update(self, completed_fraction: float) -> None:
        now = time.monotonic()
        if self._start_time is None:
            self._start_time = now
            self._start_fraction = completed_fraction
        elif completed_fraction > self._start_fraction:
            seconds_per_run = (now - self._start_time) / (completed_fraction - self._start_fraction)
            remaining = timedelta(seconds=round(seconds_per_run * (1 - completed_fraction)))
            self.text = f"{str(remaining).removeprefix('0:')} left"


class _ProgressBar:
    """A transient bar on standard error."""

    def __init__(self) -> None:
        from rich import progress

        columns = (progress.BarColumn(BAR_WIDTH), progress.TextColumn("{task.description}"))
        self._bar = progress.Progress(*columns, console=stderr_console, transient=True)
        self._task_id = self._bar.add_task("", total=1)

    def update(self, event: Progress, remaining_time: str) -> None:
        description = (
            f"{event.done:4.0%}  lr {event.rate:.2e}  loss {event.loss:.4f}  "
            f"{event.patterns_per_second:,.0f} samples/s  {remaining_time}"
        )
        self._bar.update(self._task_id, completed=event.done, description=description)
        # The bar starts only now, because loading shows its own progress on the same line.
        clear_status_line()
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()


@contextmanager
def display_training_progress() -> Iterator[EventHandler]:
    """Yield an `on_event` handler that prints epochs, and shows a bar if there is a terminal."""
    remaining_time = _RemainingTimeEstimator()
    bar = _ProgressBar() if stderr_console.is_terminal else None

    def handle_event(event: Progress | Epoch) -> None:
        if isinstance(event, Progress):
            remaining_time.update(event.done)
            if bar:
                bar.update(event, remaining_time.text)
        elif event.epoch == event.epochs:
            print_message(format_epoch(event))
        elif event.epoch % math.ceil(event.epochs / MAX_EPOCH_LINE_COUNT) == 0:
            line = format_epoch(event)
            print_message(line if bar else f"{line}  {remaining_time.text}")

    try:
        yield handle_event
    finally:
        if bar:
            bar.close()
