"""The steps of one epoch. They run in chunks whose bounds depend only on the spec and the data."""

import time
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import pairwise
from math import ceil

import numpy as np

from mnistlm.datasets import ClassificationSplit
from mnistlm.engine import Samples, SessionState, Tensors, TrainingSession, get_training_masks
from mnistlm.models import Model
from mnistlm.training.callbacks import Progress
from mnistlm.training.checkpoint import Position, TrainerState
from mnistlm.training.hessian_worker import EstimateSchedule, HessianWorker, get_estimate_schedule
from mnistlm.training.lr_schedule import LrSchedule
from mnistlm.training.optimizers import create_optimizer
from mnistlm.training.tasks import get_task
from mnistlm.utils.diagnostics import Diagnostic

CHUNK_CONNECTION_COUNT = 1 << 31  # samples × connections: about 0.1 s, the latency of Ctrl-C
MAX_SKIP_CHUNK_SIZE = 2048  # samples whose losses are computed at once for `train.skip`
SHUFFLE_STREAM = 1  # distinguishes this random stream from the others of the same seed


class NonFiniteError(Exception):
    """A loss, a weight or an estimate is NaN or infinite."""


class FoldingMismatch(Diagnostic, frozen=True):
    """The net relies on the statistics of its batch, which the saved model cannot reproduce."""

    sample_count: int
    training_error_count: int
    folded_error_count: int

    def format_message(self) -> str:
        return (
            f"The saved model is worse than the trained net: on {self.sample_count:,} training "
            f"samples it makes {self.folded_error_count:,} errors with fixed batch normalisation "
            f"statistics, against {self.training_error_count:,} with each batch's own. Train with "
            "train.batch_norm=false."
        )


class Trainer:
    """Owns the mutable state of a run: the engine's session, the optimizer and the position."""

    def __init__(self, model: Model, train_set: ClassificationSplit, threads: int) -> None:
        self.net = model.net
        self.spec = model.net.spec
        self.sampler = get_task(self.net).create_sampler(model, train_set, threads)
        self.schedule = LrSchedule(self.spec, self.sampler.sample_count)
        self.optimizer = create_optimizer(self.spec)
        self.session = TrainingSession(
            self.net,
            model.preparation.size,
            self.schedule.batch_size,
            self.optimizer.get_engine_config(self.schedule.sample_count),
            threads,
            self.sampler.logit_adjustments,
        )
        self._trainable_masks = get_training_masks(self.net) | model.trainable_masks
        estimator = self.optimizer.create_estimator(self.net, model.preparation.size)
        self._hessian_worker = HessianWorker(estimator) if estimator else None
        self.reset(model.tensors)

    @property
    def global_step(self) -> int:
        """The finished steps of all epochs."""
        return self.position.epoch * self.schedule.steps_per_epoch + self.position.step

    @property
    def is_last_epoch(self) -> bool:
        return self.position.epoch + 1 == self.schedule.epoch_count

    def compile(self) -> None:
        """Compile the training step now. Raises InputError if the net is too large."""
        self.session.compile_training_step(self.spec.distort.severity > 0)

    def get_state(self) -> TrainerState:
        """Return a copy of the state. Raises NonFiniteError if any of it is not finite."""
        worker = self._hessian_worker
        state = TrainerState(
            copy(self.position),
            self.session.get_state(),
            self.optimizer.get_state(),
            worker.wait_for_estimate() if worker else None,
        )
        _require_finite(state.to_tensor_groups().values())
        return state

    def load_state(self, state: TrainerState) -> None:
        """Continue from a result of `get_state`, which is not modified."""
        self.position = copy(state.position)
        self.session.load_state(state.session)
        self.optimizer.load_state(state.optimizer)
        self.optimizer.configure_session(self.session, self._trainable_masks)
        if self._hessian_worker:
            self._hessian_worker.set_estimate(state.pending_estimate)

    def reset(self, weights: Tensors) -> None:
        """Return to the first step of the run, with these weights."""
        self.load_state(TrainerState(Position(), SessionState(weights)))

    def advance_epoch(self) -> None:
        """Move from the end of one epoch to the start of the next."""
        self.position = self.position.get_next_epoch_start()

    def get_learning_rate(self, step: int) -> float:
        """Return the learning rate at a step of the current epoch."""
        (factor,) = self.schedule.compute_rate_factors(self.position.epoch, np.array([step]))
        return float(factor * self.schedule.base_rate * self.position.rate_scale)

    def get_severity(self, step: int) -> float:
        """Return the augmentation severity at a step of the current epoch."""
        return float(self.schedule.compute_severities(self.position.epoch, np.array([step]))[0])

    def draw_samples(self, count: int, *stream: int) -> Samples:
        """Return up to `count` random training samples, fixed by the seed, epoch and `stream`."""
        return self.sampler.get_batch(self._shuffle(*stream)[:count])

    def evaluate(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Return (losses, error mask), each [sample], without augmentation or dropout."""
        result = self.session.evaluate(samples)
        return result.losses, samples.get_error_mask(result.predictions)

    def evaluate_in_training_mode(self, samples: Samples) -> tuple[np.ndarray, np.ndarray]:
        """Like `evaluate`, but with dropout and the statistics of batch normalization."""
        result = self.session.evaluate_in_training_mode(samples, 0.0)
        return result.losses, samples.get_error_mask(result.predictions)

    def fold_batch_norm(self, sample_count: int = TrainingSession.FOLD_SAMPLE_COUNT) -> None:
        """Make the weights usable without batch normalization, as evaluation requires."""
        if self.net.batch_norm_layers:
            severity = self.get_severity(self.position.step)
            self.session.fold_batch_norm(self._draw_fold_samples()[:sample_count], severity)

    def check_batch_norm_folding(self) -> FoldingMismatch | None:
        """After a fold, return a warning if the folded net is worse than the trained one."""
        if not self.net.batch_norm_layers:
            return None
        severity = self.get_severity(self.position.step)
        comparison = self.session.compare_folded(self._draw_fold_samples(), severity)
        if not comparison.is_mismatch:
            return None
        return FoldingMismatch(
            comparison.sample_count, comparison.training_error_count, comparison.folded_error_count
        )

    def train_epoch(self, previous_loss: float) -> Iterator[Progress]:
        """Train the remaining steps of the epoch, and yield after each chunk.

        `get_state` may be called at each yield. `previous_loss` is the mean loss of the previous
        epoch, to which `train.skip` is relative; with 0, no sample is skipped.
        """
        start_time = time.perf_counter()
        schedule = self.schedule
        skip_threshold = self.spec.train.skip * previous_loss
        shuffled = self._shuffle()
        estimates = EstimateSchedule()
        limit_cost = self.optimizer.limits_estimate_cost
        if self._hessian_worker:
            estimates = get_estimate_schedule(schedule, self.position.epoch, limit_cost)
        for start, stop in pairwise(self._get_chunk_bounds(estimates, skip_threshold > 0)):
            if stop <= self.position.step:
                continue
            if start in estimates.sample_counts and limit_cost:
                self.fold_batch_norm(estimates.sample_counts[start])
            elif start in estimates.sample_counts or self.global_step == 0:
                self.fold_batch_norm()
            if start in estimates.sample_counts:
                self._start_estimate(estimates.sample_counts[start])
            selection = shuffled[start * schedule.batch_size : stop * schedule.batch_size]
            samples = self.sampler.get_batch(selection)
            self._train_chunk(samples, np.arange(start, stop), skip_threshold)
            if stop in estimates.apply_steps:
                self._apply_estimate()
            if stop == schedule.steps_per_epoch:
                self.fold_batch_norm()
            seconds = time.perf_counter() - start_time
            self.position.seconds += seconds
            yield self._get_progress(len(samples) / seconds)
            start_time = time.perf_counter()

    def _draw_fold_samples(self) -> Samples:
        """Return the samples from which batch normalization is folded at the current step."""
        return self.draw_samples(TrainingSession.FOLD_SAMPLE_COUNT, self.position.step + 1)

    def _shuffle(self, *stream: int) -> Samples:
        seed = [self.spec.train.seed, SHUFFLE_STREAM, self.position.epoch, *stream]
        return self.sampler.shuffle(np.random.default_rng(seed))

    def _get_chunk_bounds(self, estimates: EstimateSchedule, skips_samples: bool) -> list[int]:
        """Return the steps at which chunks start, followed by the epoch's step count."""
        chunk_size = CHUNK_CONNECTION_COUNT // self.net.connection_count
        if skips_samples:
            chunk_size = min(chunk_size, MAX_SKIP_CHUNK_SIZE)
        chunk_step_count = max(chunk_size // self.schedule.batch_size, 1)
        step_count = self.schedule.steps_per_epoch
        regular_bounds = {*range(0, step_count, chunk_step_count), step_count}
        return sorted(regular_bounds | estimates.sample_counts.keys() | estimates.apply_steps)

    def _train_chunk(self, samples: Samples, steps: np.ndarray, skip_threshold: float) -> None:
        """Take `steps` on `samples`, and advance the position."""
        position = self.position
        parameters = self.schedule.get_step_parameters(
            position.epoch, steps, position.rate_scale, position.update_count
        )
        if skip_threshold:
            result = self.session.evaluate_in_training_mode(samples, float(parameters.severity[0]))
            selected = samples[result.losses > skip_threshold]
            # The selected samples are packed into full batches again.
            parameters = parameters.take_first(ceil(len(selected) / self.schedule.batch_size))
            if len(selected):
                self.session.train_batches(selected, parameters)
        else:
            selected = samples
            result = self.session.train_batches(samples, parameters)
        loss = float(result.losses.mean(dtype=np.float64))
        if not np.isfinite(loss):
            raise NonFiniteError
        position.step += len(steps)
        position.update_count += len(parameters.learning_rate)
        position.latest_loss = loss
        position.loss_sum += loss * len(samples)
        position.error_count += int(samples.get_error_mask(result.predictions).sum())
        position.backpropagated_count += len(selected)

    def _get_progress(self, samples_per_second: float) -> Progress:
        position = self.position
        epoch_count = self.schedule.epoch_count
        return Progress(
            epoch=position.epoch + 1,
            epochs=epoch_count,
            done=(position.epoch + position.step / self.schedule.steps_per_epoch) / epoch_count,
            rate=self.get_learning_rate(position.step - 1),
            loss=position.latest_loss,
            patterns_per_second=samples_per_second,
        )

    def _start_estimate(self, sample_count: int) -> None:
        assert self._hessian_worker
        step = self.position.step
        samples = self.draw_samples(sample_count, step + 1)
        severity = self.spec.hessian.severity * self.get_severity(step)
        self._hessian_worker.start_estimate(self.session, samples, severity)
        if self.position.update_count == 0:  # the first step needs step sizes
            self._apply_estimate()

    def _apply_estimate(self) -> None:
        assert self._hessian_worker
        estimate = self._hessian_worker.pop_estimate()
        if estimate is None:
            return
        _require_finite(vars(estimate).values())
        self.optimizer.apply_estimate(estimate, self.net)
        self.optimizer.configure_session(self.session, self._trainable_masks)
        self.session.set_centers(estimate.centres)


def _require_finite(groups: Iterable[Tensors]) -> None:
    if not all(np.isfinite(tensor).all() for group in groups for tensor in group.values()):
        raise NonFiniteError
