"""What a run logs before it trains: its dataset, its configuration, and any risks in it."""

import logging

import numpy as np

from mnistlm.datasets import DatasetDescription
from mnistlm.engine import count_training_blocks, trains_in_bfloat16
from mnistlm.spec.input_coverage import find_unused_pixels
from mnistlm.spec.lint import find_ineffective_settings
from mnistlm.training.config import ResolvedConfig, SpecChange
from mnistlm.training.lr_schedule import LrSchedule
from mnistlm.training.trainer import Trainer
from mnistlm.utils.diagnostics import Diagnostic, format_diagnostics, log_diagnostics
from mnistlm.utils.formatting import format_count

# A weight decay is reported if it exceeds both limits.
MAX_USUAL_WEIGHT_DECAY = 0.002  # fraction lost in one step; the presets have at most 0.0007
MAX_DECAYED_FRACTION = 0.5  # of a weight that gets no gradient, over the whole run
logger = logging.getLogger(__name__)


class ExcessiveWeightDecay(Diagnostic, frozen=True):
    """`train.weight_decay` looks like a PyTorch value, which would be multiplied by the rate."""

    weight_decay: float
    learning_rate: float

    @property
    def equivalent_value(self) -> float:
        """The `train.weight_decay` that acts like this number in PyTorch's AdamW."""
        return self.learning_rate * self.weight_decay

    def format_message(self) -> str:
        half_life = max(round(np.log(0.5) / np.log1p(-self.weight_decay)), 1)
        return (
            f"train.weight_decay = {self.weight_decay:g} halves every weight in "
            f"{format_count(half_life, 'step')}, which may erase what the net learns. Unlike "
            "PyTorch's, it is not multiplied by the learning rate: the equivalent of AdamW's "
            f"weight_decay={self.weight_decay:g} at train.rate = {self.learning_rate:.3g} is "
            f"train.weight_decay = {self.equivalent_value:.3g}."
        )


class ThreadsLimited(Diagnostic, frozen=True):
    """A batch has fewer blocks than there are threads."""

    batch_size: int
    block_count: int
    thread_count: int
    sufficient_batch_size: int  # one with a block for each thread

    def format_message(self) -> str:
        return (
            f"At train.batch_size = {self.batch_size}, the forward and backward passes use "
            f"{self.block_count} of the {self.thread_count} threads. A batch of "
            f"{self.sufficient_batch_size} would use them all, but takes fewer steps in an epoch."
        )


def log_dataset_summary(description: DatasetDescription) -> None:
    """Log the summary. Changes to the data are warnings, which Python shows by default."""
    for line in description.format_summary():
        logger.info(line)
    for note in description.notes:
        logger.warning(note)


def log_config_changes(config: ResolvedConfig) -> None:
    """Log the routine changes in one line, and each other change as a warning."""
    routine_changes = [change for change in config.changes if isinstance(change, SpecChange)]
    if routine_changes:
        logger.info(f"Adapted: {', '.join(format_diagnostics(routine_changes))}")
    log_diagnostics(logger, (change for change in config.changes if change not in routine_changes))
    choice = config.distortion_choice
    if choice:
        log_diagnostics(logger, [choice], logging.INFO if choice.distorts else logging.WARNING)


def log_training_config(trainer: Trainer, config: ResolvedConfig, spec_name: str) -> None:
    """Log the configuration in force, and warn about settings that are unlikely to be meant."""
    net = trainer.net
    train = net.spec.train
    schedule = trainer.schedule
    logger.info(
        f"Recipe: {spec_name}; {net.parameter_count:,} parameters; "
        f"{format_count(schedule.epoch_count, 'epoch')} of {train.optimizer} at rate "
        f"{schedule.base_rate:.3g}, batch {schedule.batch_size}, "
        f"{'distorted' if net.spec.distort.severity else 'undistorted'}, seed {train.seed}"
    )
    log_config_changes(config)
    if train.precision == "auto" and trains_in_bfloat16(net):
        logger.info(
            "Products are in bfloat16, for speed. To avoid it: --set train.precision=float32"
        )
    notes = [*trainer.sampler.notes, check_thread_use(trainer)]
    log_diagnostics(logger, filter(None, notes), logging.INFO)
    warnings: list[Diagnostic | None] = [
        *trainer.sampler.warnings,
        *find_ineffective_settings(net),
        find_unused_pixels(net, trainer.session.image_size),
    ]
    if "train.weight_decay" in config.user_keys:
        warnings.append(check_weight_decay(schedule))
    log_diagnostics(logger, filter(None, warnings))


def check_thread_use(trainer: Trainer) -> ThreadsLimited | None:
    """Return a note if the batch size leaves threads idle, and a larger batch would not."""
    net = trainer.net
    thread_count = trainer.session.threads
    batch_size = trainer.schedule.batch_size
    block_count = count_training_blocks(net, batch_size)
    if block_count >= thread_count or net.spec.train.asynchronous:
        return None
    sufficient_size = 1 << batch_size.bit_length()
    while count_training_blocks(net, sufficient_size) < thread_count:
        sufficient_size *= 2
    if sufficient_size > trainer.schedule.sample_count:
        return None
    return ThreadsLimited(batch_size, block_count, thread_count, sufficient_size)


def check_weight_decay(schedule: LrSchedule) -> ExcessiveWeightDecay | None:
    """Return a warning if the weight decay is both fast and, over the whole run, substantial."""
    weight_decay = schedule.spec.train.weight_decay
    if weight_decay <= MAX_USUAL_WEIGHT_DECAY:
        return None
    steps = np.arange(schedule.steps_per_epoch)
    remaining_fraction = 1.0
    for epoch in range(schedule.epoch_count):
        remaining_fraction *= np.prod(
            1 - weight_decay * schedule.compute_rate_factors(epoch, steps)
        )
        if 1 - remaining_fraction > MAX_DECAYED_FRACTION:
            return ExcessiveWeightDecay(weight_decay, schedule.base_rate)
    return None
