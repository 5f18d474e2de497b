"""The loop over epochs: validation, divergence checks, callbacks and interruption."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import methodcaller
from typing import NamedTuple

import numpy as np

from mnistlm.datasets import ClassificationSplit, Dataset
from mnistlm.engine import Samples, Tensors, load_kernels
from mnistlm.errors import StopTraining
from mnistlm.models import Model
from mnistlm.spec import Net
from mnistlm.training.callbacks import Callback, Epoch
from mnistlm.training.checkpoint import Checkpoint
from mnistlm.training.divergence import (
    DivergenceDetected,
    DivergenceMonitor,
    NothingLearned,
    StopRequested,
    Symptom,
    TrainingScore,
)
from mnistlm.training.early_stopping import require_validation_split, should_stop_early
from mnistlm.training.initialization import create_untrained_model
from mnistlm.training.tasks import get_task
from mnistlm.training.trainer import CHUNK_CONNECTION_COUNT, NonFiniteError, Trainer
from mnistlm.utils.diagnostics import Diagnostic, log_diagnostics

MIN_VALIDATION_CHUNK_SIZE = 64  # samples
logger = logging.getLogger(__name__)


class FitResult(NamedTuple):
    model: Model
    history: list[Epoch]


def fit(
    model: Model,
    train_set: ClassificationSplit,
    validation_set: ClassificationSplit | None = None,
    threads: int = 1,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
) -> FitResult:
    """Train from the model's weights, by its spec, in memory. With `quiet`, nothing is logged."""
    checkpoint = Checkpoint(model)
    loop = TrainingLoop(checkpoint, train_set, validation_set, threads, callbacks, quiet)
    return FitResult(loop.run(), checkpoint.history)


def train_on_dataset(net: Net, dataset: Dataset, threads: int, validate: bool = True) -> FitResult:
    """Train a resolved net from initial weights, in memory.

    `validate` scores each epoch, even if the spec does not select one by its score.
    """
    require_validation_split(net.spec.train, dataset)
    validate = validate or net.spec.train.selects_epoch
    train_set, validation_set = get_task(net).split_train_validation(dataset)
    model = create_untrained_model(net, dataset)
    return fit(model, train_set, validation_set if validate else None, threads)


class TrainingLoop:
    """Trains from a checkpoint to the end of its run, and updates the checkpoint in place."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        train_set: ClassificationSplit,
        validation_set: ClassificationSplit | None,
        threads: int,
        callbacks: Sequence[Callback] = (),
        quiet: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        self.trainer = Trainer(checkpoint.model, train_set, threads)
        self.validation_error_mask: np.ndarray | None = None  # bool [sample], of the latest epoch
        self._validation_set = validation_set
        self._callbacks = callbacks
        self._quiet = quiet
        self._stop = threading.Event()  # set by a signal
        self._is_stopped_by_callback = False
        self._monitor = DivergenceMonitor(self.trainer, checkpoint, self._stop)

    @contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Delay SIGINT and SIGTERM until `run` can checkpoint; it then raises KeyboardInterrupt."""
        load_kernels()  # the first compilation is slow, and must remain interruptible
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handlers[number] = signal.signal(number, lambda *_: self._stop.set())
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def run(self) -> Model:
        """Train the remaining epochs, and return the model that is kept."""
        trainer = self.trainer
        trainer.compile()
        saved_state = self.checkpoint.interrupted or self.checkpoint.epoch_start
        if saved_state:
            trainer.load_state(saved_state)
        else:
            self._monitor.start_run()
        self._notify_checkpoint()  # on resuming too: a kill may have left some files unwritten
        while not self._is_finished():
            self._finish_epoch()
        return self.checkpoint.get_kept_model()

    def _is_finished(self) -> bool:
        trainer = self.trainer
        if trainer.position.epoch >= trainer.schedule.epoch_count:
            return True
        if self.checkpoint.is_mid_epoch:
            return False
        history = self.checkpoint.history
        return self._is_stopped_by_callback or should_stop_early(trainer.spec.train, history)

    def _finish_epoch(self) -> None:
        """Train until an epoch ends without divergence, rolling back as often as that takes."""
        while True:
            try:
                self._run_interruptible_epoch()
            except NonFiniteError:
                self._log_warning(self._monitor.roll_back(Symptom.NON_FINITE))
            except DivergenceDetected as divergence:
                self._log_warning(self._monitor.roll_back(divergence.symptom))
            else:
                return

    def _run_interruptible_epoch(self) -> None:
        try:
            self._run_epoch()
        except StopRequested:
            self.checkpoint.interrupted = self.trainer.get_state()
            self._notify_checkpoint()
            raise KeyboardInterrupt from None

    def _run_epoch(self) -> None:
        trainer = self.trainer
        checkpoint = self.checkpoint
        self._monitor.check_latest_loss()  # a resumed run may have been stopped during this check
        for progress in trainer.train_epoch(checkpoint.previous_loss):
            self._monitor.check_latest_loss()
            self._notify_callbacks(methodcaller("on_progress", progress))
            self._raise_if_stop_requested()
        score = self._monitor.check_epoch()
        epoch = self._summarize_epoch()
        stops_early = should_stop_early(trainer.spec.train, [*checkpoint.history, epoch])
        if (trainer.is_last_epoch or stops_early) and not self._quiet:
            self._diagnose_final_model(score)
        trainer.advance_epoch()
        checkpoint.add_epoch(epoch, trainer.get_state())
        self._notify_checkpoint()
        self._notify_callbacks(methodcaller("on_epoch_end", epoch))

    def _notify_checkpoint(self) -> None:
        self._notify_callbacks(methodcaller("on_checkpoint", self.checkpoint))

    def _notify_callbacks(self, notify: Callable[[Callback], None]) -> None:
        for callback in self._callbacks:
            try:
                notify(callback)
            except StopTraining:
                self._is_stopped_by_callback = True

    def _raise_if_stop_requested(self) -> None:
        if self._stop.is_set():
            raise StopRequested

    def _log_warning(self, diagnostic: Diagnostic) -> None:
        if not self._quiet:
            log_diagnostics(logger, [diagnostic])

    def _diagnose_final_model(self, score: TrainingScore) -> None:
        mismatch = self.trainer.check_batch_norm_folding()
        if mismatch:
            self._log_warning(mismatch)
        if score.is_at_chance:
            has_constant_output = not score.depends_on_input
            self._log_warning(
                NothingLearned(score.error_rate, score.chance_error_rate, has_constant_output)
            )

    def _validate(self) -> tuple[float, np.ndarray]:
        """Return the mean loss and the error mask on the validation set, if there is one."""
        split = self._validation_set
        if split is None:
            return 0.0, np.zeros(0, bool)
        samples = Samples.from_arrays(split.images, split.labels)
        chunk_size = 2 * CHUNK_CONNECTION_COUNT // self.trainer.net.connection_count
        results = []
        for chunk in samples.split_into_chunks(max(chunk_size, MIN_VALIDATION_CHUNK_SIZE)):
            results.append(self.trainer.evaluate(chunk))
            self._raise_if_stop_requested()
        losses, error_mask = map(np.concatenate, zip(*results, strict=True))
        loss = float(losses.mean(dtype=float))
        if not np.isfinite(loss):
            raise NonFiniteError
        return loss, error_mask

    def _summarize_epoch(self) -> Epoch:
        trainer = self.trainer
        position = trainer.position
        schedule = trainer.schedule
        validation_loss, self.validation_error_mask = self._validate()
        logged_rollback_count = sum(epoch.rollbacks for epoch in self.checkpoint.history)
        return Epoch(
            epoch=position.epoch + 1,
            epochs=schedule.epoch_count,
            rate=trainer.get_learning_rate(schedule.steps_per_epoch // 2),
            loss=position.loss_sum / schedule.sample_count,
            errors=position.error_count,
            patterns=schedule.sample_count,
            backpropagated=position.backpropagated_count,
            seconds=position.seconds,
            held_out=self._validation_set.name if self._validation_set else "",
            held_loss=validation_loss,
            held_errors=int(self.validation_error_mask.sum()),
            held_patterns=len(self.validation_error_mask),
            curvature=_compute_layer_means(trainer.net, trainer.optimizer.get_curvature()),
            rollbacks=len(self.checkpoint.model.rollbacks) - logged_rollback_count,
        )


def _compute_layer_means(net: Net, tensors: Tensors) -> dict[str, float]:
    """Return the mean over each trained layer's existing connections; empty if `tensors` is."""
    means = {}
    for node in net.nodes:
        if tensors and node.tensor_shapes and not node.frozen:
            values = np.concatenate([tensors[name][mask] for name, mask in node.masks.items()])
            means[node.name] = float(values.mean(dtype=float))
    return means
