"""The learning rate, weight decay and augmentation severity at each step of a run."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from mnistlm.engine import StepParameters
from mnistlm.spec import Spec

REFERENCE_SAMPLE_COUNT = 60_000  # `train.effort` is the epoch count for a set of this size
MAX_EPOCHS_PER_EFFORT = 15
EPSILON = 1e-9  # stands for a phase of zero length in a denominator


def compute_epoch_count(spec: Spec, sample_count: int) -> int:
    """Return `train.epochs`, or else `train.effort` scaled up for a smaller training set."""
    scale = min((REFERENCE_SAMPLE_COUNT / sample_count) ** 0.5, MAX_EPOCHS_PER_EFFORT)
    return spec.train.epochs or max(round(spec.train.effort * scale), 1)


@dataclass(frozen=True)
class LrSchedule:
    """In the methods, `epoch` counts from 0, and `steps` is int [step], counted within it."""

    spec: Spec
    sample_count: int  # in one epoch

    @property
    def epoch_count(self) -> int:
        return compute_epoch_count(self.spec, self.sample_count)

    @property
    def batch_size(self) -> int:
        return min(self.spec.train.batch_size, self.sample_count)

    @property
    def steps_per_epoch(self) -> int:
        return ceil(self.sample_count / self.batch_size)

    @property
    def base_rate(self) -> float:
        """`train.rate`."""
        return float(self.spec.train.rate or 0)

    def compute_rate_factors(self, epoch: int, steps: np.ndarray) -> np.ndarray:
        """Return each step's learning rate divided by `base_rate`, with warm-up and decay."""
        train = self.spec.train
        progress = (epoch + (steps + 0.5) / self.steps_per_epoch) / self.epoch_count
        decay_progress = ((progress - train.warmup) / max(1 - train.warmup, EPSILON)).clip(0, 1)
        match train.schedule:
            case "linear":
                factors = 1 - decay_progress
            case "cosine":
                factors = (1 + np.cos(np.pi * decay_progress)) / 2
            case "exponential":
                seen_counts = epoch * self.sample_count + steps * self.batch_size
                factors = train.decay ** (seen_counts // train.decay_patterns)
            case "steps":
                milestones = [milestone for milestone in train.steps if milestone[0] <= epoch]
                _, factor = max(milestones, default=(0, 1.0))
                factors = np.full(len(steps), factor)
            case _:
                factors = np.ones(len(steps))
        warmup_factors = np.minimum(progress / train.warmup, 1) if train.warmup else 1
        return np.maximum(factors, train.min_rate / self.base_rate) * warmup_factors

    def compute_severities(self, epoch: int, steps: np.ndarray) -> np.ndarray:
        """Return each step's augmentation severity, which fades to 0 over `distort.fade`."""
        distort = self.spec.distort
        augmented_epoch_count = self.epoch_count - distort.clean_epochs
        if epoch >= augmented_epoch_count:
            return np.zeros(len(steps))
        remaining = 1 - (epoch + steps / self.steps_per_epoch) / augmented_epoch_count
        return distort.severity * np.minimum(remaining / max(distort.fade, EPSILON), 1)

    def get_step_parameters(
        self, epoch: int, steps: np.ndarray, rate_scale: float, update_count: int
    ) -> StepParameters:
        """Return what the engine needs for `steps`, which follow `update_count` earlier updates.

        The weight decay and the bound on a step follow the learning rate, `rate_scale` included.
        """
        factors = self.compute_rate_factors(epoch, steps) * rate_scale
        return StepParameters(
            learning_rate=factors * self.base_rate,
            severity=self.compute_severities(epoch, steps),
            weight_decay=factors * self.spec.train.weight_decay,
            max_step=factors * self.spec.max_step if self.spec.max_step else None,
            previous_step_count=update_count,
        )
