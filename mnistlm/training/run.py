"""From a `TrainConfig` to a finished run, whether new, fine-tuned or resumed."""

import logging
import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mnistlm.datasets import (
    ClassificationSplit,
    Data,
    DataOptions,
    Dataset,
    ModelInputSpec,
    load_dataset,
)
from mnistlm.datasets.source import VALIDATION
from mnistlm.errors import InputError
from mnistlm.migration import migrate_settings
from mnistlm.models import Model, load_model
from mnistlm.models.ensemble import require_single_model
from mnistlm.models.serialization import find_model_file
from mnistlm.spec import Settings, SpecSource, is_preset
from mnistlm.training.callbacks import Callback, CheckpointView, Epoch
from mnistlm.training.checkpoint import Checkpoint, load_checkpoint
from mnistlm.training.config import ResolvedConfig, SpecResolver, resolve_config
from mnistlm.training.early_stopping import find_kept_epoch, require_validation_split
from mnistlm.training.initialization import create_untrained_model
from mnistlm.training.loop import TrainingLoop
from mnistlm.training.replay import add_replay_samples
from mnistlm.training.resume import require_own_model_file, require_same_spec
from mnistlm.training.run_directory import RunDirectory
from mnistlm.training.run_metadata import DataSourceConfig, RunMetadata, get_data_location
from mnistlm.training.run_summary import log_dataset_summary, log_training_config
from mnistlm.training.tasks import get_task
from mnistlm.utils.cpu import resolve_thread_count
from mnistlm.utils.diagnostics import log_diagnostics

IN_MEMORY_MODEL = ""  # `RunMetadata.start_from` of a base model that has no file
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainConfig:
    """The arguments of `mnistlm.train`."""

    spec: SpecSource | None = None
    settings: Settings = field(default_factory=dict)
    data: Data = None
    options: DataOptions = field(default_factory=DataOptions)
    start_from: str | os.PathLike[str] | Model | None = None
    output_directory: Path | None = None
    resume: bool = False
    overwrite: bool = False
    threads: int | None = None
    keep_every: int | None = None  # None keeps no snapshots, or on resuming, as many as before

    def create_resolver(self) -> SpecResolver:
        """Return the resolver of the spec and settings, with the base model loaded."""
        base_model = self.start_from
        if isinstance(base_model, str | os.PathLike):
            base_model = require_single_model(load_model(base_model), "fine-tuning")
        return SpecResolver(self.spec, self.settings, base_model)


@dataclass(frozen=True, repr=False)
class TrainResult:
    """A finished run."""

    model: Model
    history: list[Epoch]
    test: ClassificationSplit  # the split of the final score; its name says which one that is
    error_mask: np.ndarray  # bool [sample of `test`]
    metadata: RunMetadata

    @property
    def test_errors(self) -> int:
        return int(self.error_mask.sum())

    @property
    def test_patterns(self) -> int:
        return len(self.test.labels)

    @property
    def accuracy(self) -> float:
        """The fraction of `test` without an error."""
        return 1 - self.test_errors / self.test_patterns

    @property
    def kept_epoch(self) -> int:
        """The epoch whose weights the model has: the best with `train.keep_best`, else the last."""
        epoch = find_kept_epoch(self.model.net.spec.train, self.history)
        return epoch.epoch if epoch else 0

    @property
    def stopped_early(self) -> bool:
        """Whether `train.early_stopping` or a callback ended the run before its schedule did."""
        return not self.history or self.history[-1].epoch < self.history[-1].epochs

    def summary(self) -> dict[str, Any]:
        """Return the values that `train --json` prints."""
        kept_epoch = find_kept_epoch(self.model.net.spec.train, self.history)
        sample_count = sum(epoch.patterns for epoch in self.history)
        seconds = sum(epoch.seconds for epoch in self.history)
        values = {
            "epochs": len(self.history),
            "kept_epoch": self.kept_epoch,
            "stopped_early": self.stopped_early,
            "patterns": sample_count,
            "backpropagated": sum(epoch.backpropagated for epoch in self.history),
            "seconds": seconds,
            "patterns_per_second": sample_count / seconds if self.history else 0.0,
        }
        if kept_epoch and kept_epoch.held_out == VALIDATION:
            values["validation_errors"] = kept_epoch.held_errors
            values["validation_patterns"] = kept_epoch.held_patterns
        return values | {
            "test_errors": self.test_errors,
            "test_patterns": self.test_patterns,
            "accuracy": self.accuracy,
            "test_split": self.test.name,
            "rollbacks": msgspec.to_builtins(list(self.model.rollbacks)),
        }

    def __repr__(self) -> str:
        is_selected = self.stopped_early or self.model.net.spec.train.keep_best
        suffix = f", from epoch {self.kept_epoch}" if is_selected else ""
        return (
            f"TrainResult({self.test_errors} errors in {self.test_patterns} {self.test.name} "
            f"samples, accuracy {self.accuracy:.2%}{suffix})"
        )


@dataclass(frozen=True)
class _PreparedRun:
    """A run whose data is loaded and whose net is resolved."""

    checkpoint: Checkpoint
    dataset: Dataset
    resolved: ResolvedConfig
    spec_name: str


class _CheckpointWriter(Callback):
    """Saves a run's files whenever its checkpoint changes."""

    def __init__(self, directory: RunDirectory, checkpoint: Checkpoint, metadata: RunMetadata):
        self._directory = directory
        self._checkpoint = checkpoint
        self._metadata = metadata
        self._has_written_metadata = False

    def on_checkpoint(self, checkpoint: CheckpointView) -> None:
        self._directory.save_checkpoint(self._checkpoint, self._metadata.keep_every)
        if not self._has_written_metadata:  # it replaces the request, which was needed until now
            self._directory.write_metadata(self._metadata)
            self._has_written_metadata = True


def run_training(config: TrainConfig, callbacks: Sequence[Callback] = ()) -> TrainResult:
    """Train as `config` says. A run that overwrites another replaces it only when it is done."""
    if not config.output_directory:
        if config.resume:
            raise InputError("resume=True needs the run's directory as `out`")
        return _train(_prepare_new_run(config), config, None, callbacks)
    output = RunDirectory(config.output_directory)
    with output.lock():
        directory = _select_working_directory(config, output)
        if config.resume and config.keep_every is None:
            metadata = directory.read_metadata()
            config = replace(config, keep_every=metadata.keep_every if metadata else None)
        run = _prepare_run(config, directory, is_replacement=directory is not output)
        result = _train(run, config, directory, callbacks)
        if directory is not output:
            output.commit_replacement(run.checkpoint, result.metadata)
    return result


def _select_working_directory(config: TrainConfig, output: RunDirectory) -> RunDirectory:
    """Return `output`, or its replacement if it holds a run that must survive until the end."""
    replacement = output.replacement
    if config.resume:
        return replacement if replacement.metadata_path.exists() else output
    output.check_writable(config.overwrite, [config.start_from], "go on with --resume, ")
    replacement.remove()
    return replacement if output.has_results() else output


def _prepare_run(
    config: TrainConfig, directory: RunDirectory, is_replacement: bool
) -> _PreparedRun:
    """Load the directory's checkpoint if it is to be resumed, or else start a run there."""
    if config.resume:
        if directory.checkpoint_path.exists():
            return _prepare_resumed_run(config, directory)
        config = _restore_request(config, directory)
    resolver = config.create_resolver()
    resolver.load_network()  # an invalid spec must fail before anything is written
    directory.path.mkdir(exist_ok=True)
    directory.write_metadata(_describe_request(config))
    try:
        return _prepare_new_run(config, resolver)
    except InputError:  # leave nothing to resume
        if is_replacement:
            directory.remove()
        else:
            directory.metadata_path.unlink()
        raise


def _prepare_new_run(config: TrainConfig, resolver: SpecResolver | None = None) -> _PreparedRun:
    resolver = resolver or config.create_resolver()
    base_model = resolver.base_model
    task = get_task(resolver.load_network())
    model_input = ModelInputSpec(base_model.preparation, base_model.classes) if base_model else None
    constraints = resolver.get_input_constraints()
    dataset = load_dataset(config.data, constraints, config.options, model_input)
    if base_model:
        dataset = task.select_finetune_classes(dataset, len(base_model.classes))
    require_validation_split(task.net.spec.train, dataset)
    resolved = resolve_config(resolver, dataset, resolve_thread_count(config.threads))
    net = resolved.net
    if base_model:
        from mnistlm.training.finetune import diagnose_finetuning, transfer_weights

        model = transfer_weights(base_model, net, dataset)
        uses_replay = get_task(net).needs_replay(base_model, dataset)
        diagnostics = diagnose_finetuning(base_model, net, dataset, uses_replay)
    else:
        model = create_untrained_model(net, dataset)
        uses_replay = False
        diagnostics = []
    log_dataset_summary(dataset.description)
    log_diagnostics(logger, diagnostics)
    data_source = DataSourceConfig(get_data_location(config.data), config.options, uses_replay)
    checkpoint = Checkpoint(model, data_source, resolved.inferred_settings)
    return _PreparedRun(checkpoint, dataset, resolved, resolver.name)


def _prepare_resumed_run(config: TrainConfig, directory: RunDirectory) -> _PreparedRun:
    checkpoint = load_checkpoint(directory.checkpoint_path)
    model = checkpoint.model
    saved_source = checkpoint.data_source
    require_own_model_file(directory, checkpoint)
    resolver = config.create_resolver() if config.spec else SpecResolver(None, config.settings)
    require_same_spec(checkpoint, resolver)
    data = saved_source.data if config.data is None else config.data
    options = config.options.with_defaults(saved_source.options)
    constraints = get_task(model.net).get_input_constraints()
    model_input = ModelInputSpec(model.preparation, model.classes, model.dataset_fingerprint)
    dataset = load_dataset(data, constraints, options, model_input)
    if dataset.fingerprint != model.dataset_fingerprint or dataset.classes != model.classes:
        raise InputError(
            "cannot resume on other data: the images or labels differ from those that the run "
            f"began with ({saved_source.data or 'arrays'})"
        )
    # The data may have moved.
    checkpoint.data_source = DataSourceConfig(get_data_location(data), options, saved_source.replay)
    log_dataset_summary(dataset.description)
    resolved = ResolvedConfig(model.net, changes=(), user_keys=frozenset(config.settings))
    return _PreparedRun(checkpoint, dataset, resolved, "resumed")


def _train(
    run: _PreparedRun,
    config: TrainConfig,
    directory: RunDirectory | None,
    callbacks: Sequence[Callback],
) -> TrainResult:
    """Run the remaining epochs, saving to `directory` if there is one, and score the test split."""
    checkpoint = run.checkpoint
    dataset = run.dataset
    threads = resolve_thread_count(config.threads)
    task = get_task(checkpoint.model.net)
    metadata = RunMetadata(
        checkpoint.data_source, dataset.description, dataset.fingerprint, config.keep_every or 0
    )
    train_set, validation_set = task.split_train_validation(dataset)
    if checkpoint.data_source.replay:
        train_set = add_replay_samples(train_set)
    if directory:
        callbacks = [_CheckpointWriter(directory, checkpoint, metadata), *callbacks]
    loop = TrainingLoop(checkpoint, train_set, validation_set, threads, callbacks)
    log_training_config(loop.trainer, run.resolved, run.spec_name)
    for callback in callbacks:
        callback.on_run_start(metadata)
    with loop.defer_signals() if directory else nullcontext():
        model = loop.run()
    if directory and len(checkpoint.history) < loop.trainer.schedule.epoch_count:
        directory.snapshots.update(checkpoint, metadata.keep_every, is_final=True)
    validates_on_test = not task.net.spec.train.validation and not dataset.validation
    if validates_on_test:
        test_set = validation_set
        error_mask = task.compute_error_mask(model, test_set, threads, loop.validation_error_mask)
    else:
        test_set = task.prepare_split(dataset.test, model.classes, threads)
        error_mask = task.compute_error_mask(model, test_set, threads)
    return TrainResult(model, checkpoint.history, test_set, error_mask, metadata)


def _describe_request(config: TrainConfig) -> RunMetadata:
    """Return the metadata from which `_restore_request` can start the same run again."""
    spec = config.spec
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec and not is_preset(spec)):
        spec = os.path.abspath(spec)
    start_from = None
    if isinstance(config.start_from, Model):
        start_from = IN_MEMORY_MODEL
    elif config.start_from:
        start_from = os.path.abspath(find_model_file(config.start_from))
    return RunMetadata(
        DataSourceConfig(get_data_location(config.data), config.options),
        keep_every=config.keep_every or 0,
        spec=spec or None,
        settings=dict(config.settings),
        start_from=start_from,
    )


def _restore_request(config: TrainConfig, directory: RunDirectory) -> TrainConfig:
    """Return the config of a run that is resumed without a checkpoint, and so starts afresh."""
    path = directory.path
    if directory.has_results():
        raise InputError(
            f"{path} holds a model but no checkpoint, so there is no run to resume. To train that "
            f"model further, give --from {path} and another --out; to replace it, give --overwrite "
            "without --resume."
        )
    request = directory.read_metadata()
    if request is None or request.fingerprint:  # once a run has begun, its request is not kept
        if not (config.spec or config.start_from or config.data is not None):
            raise InputError(
                f"{path} holds no run to resume. To start one there if need be, name its spec too."
            )
        request = _describe_request(config)
    lacks_data = request.origin.data is None and config.data is None
    lacks_base_model = request.start_from == IN_MEMORY_MODEL and not config.start_from
    if lacks_data or lacks_base_model:
        argument = "data" if lacks_data else "start_from"
        raise InputError(f"the run in {path} was given `{argument}` in memory; give it again")
    logger.info(f"{path} has no checkpoint, so the run starts from the beginning.")
    return replace(
        config,
        spec=config.spec or request.spec,
        settings={**migrate_settings(request.settings), **config.settings},
        data=request.origin.data if config.data is None else config.data,
        options=config.options.with_defaults(request.origin.options),
        start_from=config.start_from or request.start_from,
    )
