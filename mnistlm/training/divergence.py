"""Detecting divergence, and rolling back to a lower learning rate.

Only NaN or infinity proves divergence. Any other symptom is tested by a lookahead: the monitor
trains on, looks whether the net recovers, and then restores the state. The run therefore takes
the same steps as without the monitor, unless it is rolled back.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from mnistlm.engine import Samples
from mnistlm.errors import DivergedError, RunError
from mnistlm.models.model import Rollback
from mnistlm.training.checkpoint import Checkpoint, TrainerState
from mnistlm.training.initialization import initialize_tensors
from mnistlm.training.trainer import NonFiniteError, Trainer
from mnistlm.utils.diagnostics import Diagnostic

RATE_REDUCTION = 0.25  # factor on the learning rate at each rollback
MIN_RATE_SCALE = 1e-18
MAX_EPOCH_RETRIES = 3  # after which the epoch's start is taken to be damaged too
LOOKAHEAD_STEP_COUNT = 300  # within which a transient must be over
CONTROL_RATE_COUNT = 4  # successively lower rates that are tried on a net that stalls at chance

CHECK_SAMPLE_COUNT = 256
MIN_SIGNIFICANT_SAMPLE_COUNT = 100  # at or below this, an earlier low error rate may be luck
MIN_UNTRAINED_LOSS = 1.0
EXPLODED_LOSS_RATIO = 10  # to the untrained loss
INCREASED_LOSS_RATIO = 1.2  # to the untrained loss
IMPROVED_LOSS_RATIO = 0.9  # to the loss of the stalled net
CHANCE_ERROR_RATIO = 0.9  # to the error rate of always predicting the most frequent label
LEARNED_ERROR_RATIO = 0.7  # likewise


class Symptom(Enum):
    """A reason to suspect divergence."""

    NON_FINITE = "the loss or a weight became NaN or infinite"
    EXPLODED_LOSS = f"the loss exceeded {EXPLODED_LOSS_RATIO} times the untrained net's"
    INCREASED_LOSS = "the loss rose above the untrained net's, at chance accuracy"
    LOST_ACCURACY = "the accuracy fell back to chance"
    CONSTANT_OUTPUT = "the output stopped depending on the input (dead or saturated units)"


class DivergenceDetected(Exception):
    """A symptom was confirmed."""

    def __init__(self, symptom: Symptom) -> None:
        super().__init__(symptom.value)
        self.symptom = symptom


class StopRequested(Exception):
    """A signal asked the run to stop, and the trainer's state can be saved."""


class RolledBack(Diagnostic, frozen=True):
    epoch: int  # from 1
    symptom: Symptom
    learning_rate: float
    restarted: bool  # from the initial weights

    def format_message(self) -> str:
        target = "the run's start" if self.restarted else "the epoch's start"
        return (
            f"Training diverged in epoch {self.epoch}: {self.symptom.value}. Rolled back to "
            f"{target}, with the rate lowered to {self.learning_rate:.3g}."
        )


class NothingLearned(Diagnostic, frozen=True):
    error_rate: float
    chance_error_rate: float
    has_constant_output: bool

    def format_message(self) -> str:
        message = (
            f"The net did not learn: it gets {self.error_rate:.0%} of its training samples wrong, "
            f"and always predicting the most frequent label gets {self.chance_error_rate:.0%}."
        )
        if self.has_constant_output:
            return (
                f"{message} Its output does not depend on the input. Check the layers' widths and "
                "activations, train.init and train.weight_decay."
            )
        return f"{message} Try more epochs or another train.rate, and check the labels."


@dataclass(frozen=True)
class TrainingScore:
    """The net's results on some training samples, without augmentation."""

    sample_count: int
    loss: float
    error_rate: float
    chance_error_rate: float  # of always predicting the most frequent label
    depends_on_input: bool  # some samples with equal labels have different losses

    @property
    def is_at_chance(self) -> bool:
        return self.error_rate > CHANCE_ERROR_RATIO * self.chance_error_rate


class DivergenceMonitor:
    """Checks a trainer, and keeps it and its checkpoint in a state from which it can learn."""

    def __init__(self, trainer: Trainer, checkpoint: Checkpoint, stop: threading.Event) -> None:
        self.trainer = trainer
        self.checkpoint = checkpoint
        self._stop = stop
        self._is_enabled = trainer.spec.train.divergence_check

    def start_run(self, rate_scale: float = 1.0) -> None:
        """Reset the trainer to the initial weights, and measure the untrained loss.

        That is the higher of a random net's loss and the initial model's, which differ in
        fine-tuning.
        """
        trainer = self.trainer
        losses = [MIN_UNTRAINED_LOSS]
        for weights in (initialize_tensors(trainer.net), self.checkpoint.model.tensors):
            trainer.reset(weights)
            samples = trainer.draw_samples(CHECK_SAMPLE_COUNT)
            score = _compute_score(samples, *trainer.evaluate(samples))
            losses.append(score.loss)
            if trainer.net.batch_norm_layers:
                losses.append(float(trainer.evaluate_in_training_mode(samples)[0].mean()))
        if not np.isfinite(losses).all():
            raise RunError(
                "the initial weights give an infinite loss; lower train.init_scale, which is "
                f"{trainer.spec.train.init_scale:g}"
            )
        trainer.position.rate_scale = rate_scale
        trainer.position.untrained_loss = max(losses)
        trainer.position.expects_input_dependence = score.depends_on_input
        self.checkpoint.restart(trainer.get_state())

    def check_latest_loss(self) -> None:
        """After a chunk of steps: raise DivergenceDetected if its loss exploded for good."""
        position = self.trainer.position
        if position.latest_loss >= EXPLODED_LOSS_RATIO * position.untrained_loss:
            self._confirm_symptom(Symptom.EXPLODED_LOSS)

    def check_epoch(self) -> TrainingScore:
        """After an epoch: raise DivergenceDetected if the net collapsed, or return its score.

        Too large a step can kill or saturate every unit, which leaves the loss finite.
        """
        score = self._measure_score()
        symptom = self._find_symptom(score)
        if symptom:
            self._confirm_symptom(symptom)
        return score

    def roll_back(self, symptom: Symptom) -> RolledBack:
        """Return to the start of the epoch, or at last of the run, with a lower learning rate.

        Raises DivergedError if the spec forbids that, or if no learning rate is left to try.
        """
        checkpoint = self.checkpoint
        base_rate = self.trainer.schedule.base_rate
        checkpoint.interrupted = None
        state = self._get_epoch_start(RATE_REDUCTION)
        position = state.position
        epoch = position.epoch + 1
        if not self._is_enabled or not self.trainer.spec.train.rescue:
            raise DivergedError(
                f"training diverged in epoch {epoch}, at rate {base_rate:g}: {symptom.value}"
            )
        if position.rate_scale < MIN_RATE_SCALE:
            raise DivergedError(
                f"in epoch {epoch}, {symptom.value} at every train.rate from {base_rate:g} down to "
                f"{base_rate * position.rate_scale:.1g}, so the rate is not the cause. Check "
                "train.l1, train.l2, train.init_scale and input.range."
            )
        position.rollback_count += 1
        restarts = position.epoch > 0 and position.rollback_count > MAX_EPOCH_RETRIES
        if restarts:
            self.start_run(position.rate_scale / RATE_REDUCTION**MAX_EPOCH_RETRIES)
        else:
            checkpoint.epoch_start = state
            self.trainer.load_state(state)
        learning_rate = base_rate * self.trainer.position.rate_scale
        rollbacks = (*checkpoint.model.rollbacks, Rollback(epoch, learning_rate))
        checkpoint.model = replace(checkpoint.model, rollbacks=rollbacks)
        return RolledBack(epoch, symptom, learning_rate, restarts)

    def _get_epoch_start(self, rate_factor: float) -> TrainerState:
        """Return the state at the epoch's start with a scaled learning rate, and no momentum."""
        state = self.checkpoint.epoch_start
        assert state
        position = copy(state.position)
        position.rate_scale *= rate_factor
        position.recovery_step = 0
        return replace(state, position=position, session=replace(state.session, velocity={}))

    def _measure_score(self) -> TrainingScore:
        """Score the current weights, whose batch normalization must have been folded."""
        trainer = self.trainer
        samples = trainer.draw_samples(CHECK_SAMPLE_COUNT)
        score = _compute_score(samples, *trainer.evaluate(samples))
        if not np.isfinite(score.loss):
            raise NonFiniteError
        if score.is_at_chance and trainer.net.batch_norm_layers:
            # Poor folded statistics say nothing about the stability of training.
            unfolded = _compute_score(samples, *trainer.evaluate_in_training_mode(samples))
            return replace(
                score,
                loss=min(score.loss, unfolded.loss),
                error_rate=min(score.error_rate, unfolded.error_rate),
            )
        return score

    def _find_symptom(self, score: TrainingScore) -> Symptom | None:
        if not score.is_at_chance:
            return None
        position = self.trainer.position
        if score.loss > INCREASED_LOSS_RATIO * position.untrained_loss:
            return Symptom.INCREASED_LOSS
        error_rates = [epoch.errors / epoch.patterns for epoch in self.checkpoint.history]
        if position.step == self.trainer.schedule.steps_per_epoch:
            error_rates.append(position.error_count / self.trainer.schedule.sample_count)
        had_learned = min(error_rates, default=1) < LEARNED_ERROR_RATIO * score.chance_error_rate
        if had_learned and score.sample_count > MIN_SIGNIFICANT_SAMPLE_COUNT:
            return Symptom.LOST_ACCURACY
        if position.expects_input_dependence and not score.depends_on_input:
            return Symptom.CONSTANT_OUTPUT
        return None

    def _confirm_symptom(self, symptom: Symptom) -> None:
        """Raise DivergenceDetected unless the symptom is transient, or not due to the rate."""
        trainer = self.trainer
        if not self._is_enabled or trainer.global_step <= trainer.position.recovery_step:
            return
        with self._preserve_state():
            try:
                score = self._train_until(self._has_recovered, LOOKAHEAD_STEP_COUNT)
            except NonFiniteError:
                raise DivergenceDetected(symptom) from None
            has_recovered = self._has_recovered(score)
            remaining_symptom = self._find_symptom(score)
            last_step = trainer.global_step
        if not has_recovered:
            # What is left may be a net that cannot learn, which no rollback would help.
            is_stalled = score.is_at_chance and remaining_symptom in (None, Symptom.CONSTANT_OUTPUT)
            if not is_stalled or self._learns_at_lower_rate(IMPROVED_LOSS_RATIO * score.loss):
                raise DivergenceDetected(symptom)
            trainer.position.expects_input_dependence = False
        trainer.position.recovery_step = last_step

    def _has_recovered(self, score: TrainingScore) -> bool:
        return not score.is_at_chance and score.loss < self.trainer.position.untrained_loss

    def _learns_at_lower_rate(self, target_loss: float) -> bool:
        """Return whether the initial weights soon reach `target_loss` at some lower rate."""
        trainer = self.trainer
        rate_scale = trainer.position.rate_scale
        step_count = max(LOOKAHEAD_STEP_COUNT, trainer.schedule.steps_per_epoch)

        def reaches_target(score: TrainingScore) -> bool:
            return score.loss < target_loss

        for exponent in range(1, CONTROL_RATE_COUNT + 1):
            with self._preserve_state():
                trainer.reset(self.checkpoint.model.tensors)
                trainer.position.rate_scale = rate_scale * RATE_REDUCTION**exponent
                try:
                    if reaches_target(self._train_until(reaches_target, step_count)):
                        return True
                except NonFiniteError:
                    continue  # this rate is still too high
        return False

    @contextmanager
    def _preserve_state(self) -> Iterator[None]:
        state = self.trainer.get_state()
        try:
            yield
        finally:
            self.trainer.load_state(state)

    def _train_until(
        self, condition: Callable[[TrainingScore], bool], max_step_count: int
    ) -> TrainingScore:
        """Train until an epoch's score meets `condition`, and return the last score.

        Training also stops at the end of the run, and after about `max_step_count` steps.
        """
        trainer = self.trainer
        last_step = trainer.global_step + max_step_count
        previous_loss = self.checkpoint.previous_loss if trainer.position.epoch else 0.0
        while True:
            for _ in trainer.train_epoch(previous_loss):
                if self._stop.is_set():
                    raise StopRequested
                if trainer.global_step >= last_step:
                    trainer.fold_batch_norm()
                    break
            score = self._measure_score()
            if condition(score) or trainer.global_step >= last_step or trainer.is_last_epoch:
                return score
            previous_loss = trainer.position.loss_sum / trainer.schedule.sample_count
            trainer.advance_epoch()


def _compute_score(samples: Samples, losses: np.ndarray, error_mask: np.ndarray) -> TrainingScore:
    assert samples.labels is not None
    # A label is a class index, or a row of them for a text line.
    _, label_counts = np.unique(samples.labels[samples.indices], return_counts=True, axis=0)
    return TrainingScore(
        sample_count=len(samples),
        loss=float(losses.mean(dtype=np.float64)),
        error_rate=float(error_mask.mean()),
        chance_error_rate=float(1 - label_counts.max() / len(samples)),
        depends_on_input=len(np.unique(losses)) > len(label_counts),
    )
