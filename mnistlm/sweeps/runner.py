"""The sweep itself: plan the runs, train those that are not done, and rank the candidates."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from mnistlm.datasets import Data, DataOptions, Dataset, load_dataset
from mnistlm.datasets.source import VALIDATION
from mnistlm.errors import DivergedError, InputError, RunError
from mnistlm.models import Ensemble, load_model, save_model
from mnistlm.spec import Net, Settings
from mnistlm.spec.lint import find_ineffective_settings
from mnistlm.sweeps.executors import ExecutorConfig, execute_runs
from mnistlm.sweeps.results import (
    RESULTS_FILE,
    RESULTS_FORMAT,
    CandidateResult,
    RunResult,
    SweepResult,
    format_results_csv,
    rank_candidates,
)
from mnistlm.sweeps.run_names import compute_invalid_run_name, resolve_run_name
from mnistlm.sweeps.search_space import SearchSpace, generate_candidates
from mnistlm.training.config import SpecResolver, resolve_config
from mnistlm.training.early_stopping import find_kept_epoch
from mnistlm.training.loop import FitResult
from mnistlm.training.run_directory import RunDirectory, open_model_output
from mnistlm.training.run_metadata import DataSourceConfig, RunMetadata, get_data_location
from mnistlm.training.run_summary import log_config_changes, log_dataset_summary
from mnistlm.utils.atomic_write import check_writable, write_atomically
from mnistlm.utils.cpu import resolve_thread_count
from mnistlm.utils.diagnostics import log_diagnostics

VALIDATION_DIVISOR = 6  # the default validation set is the training set's size divided by this
ENSEMBLE_DIRECTORY_NAME = "committee"
RESERVED_KEYS = {
    "train.seed": "use --seeds",
    "train.rescue": "no run is ever rescued, since it would then stand for another learning rate",
}

RunCallback = Callable[[RunResult, int, int], None]  # a run, the finished count, the total count

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PlannedRun:
    """One seed of one candidate. It has either a network, or an error that says why not."""

    directory: RunDirectory
    seed: int
    resolver: SpecResolver
    net: Net | None = None
    error: str | None = None

    @property
    def name(self) -> str:
        return self.directory.path.name

    def has_diverged(self) -> bool:
        metadata = self.directory.read_metadata()
        return metadata is not None and metadata.diverged

    def is_complete(self) -> bool:
        return self.directory.model_path.exists() or self.has_diverged()

    def read_result(self, training_error: str | None) -> RunResult:
        """Return the result from the run's directory, unless the run has an error."""
        result = RunResult(str(self.directory.path), self.seed)
        if self.has_diverged():
            return replace(result, diverged=True)
        if self.error or training_error:
            return replace(result, error=self.error or training_error)
        history = self.directory.read_history()
        if not history:
            return replace(result, error="its metrics log is missing")
        result = replace(result, seconds=sum(epoch.seconds for epoch in history))
        assert self.net
        kept_epoch = find_kept_epoch(self.net.spec.train, history)
        # The test set must not rank candidates.
        if not kept_epoch or kept_epoch.held_out != VALIDATION:
            return result
        return replace(
            result, validation_errors=kept_epoch.held_errors, validation_loss=kept_epoch.held_loss
        )


@dataclass(frozen=True)
class Sweep:
    """A hyperparameter search, with a subdirectory of `output_directory` for each run."""

    resolver: SpecResolver  # the spec, and the settings that all runs share
    output_directory: Path
    search_space: SearchSpace
    seed_count: int = 1
    draw_count: int | None = None  # of random candidates; None for the whole grid
    data: Data = None
    data_options: DataOptions = field(default_factory=DataOptions)
    executor_config: ExecutorConfig = field(default_factory=ExecutorConfig)
    builds_ensemble: bool = False

    def run(self, on_run: RunCallback) -> SweepResult:
        """Train the runs that are not yet in `output_directory`, and rank the candidates."""
        for key, advice in RESERVED_KEYS.items():
            if key in self.search_space or key in self.resolver.settings:
                raise InputError(f"a sweep sets {key} itself: {advice}")
        candidates = generate_candidates(self.search_space, self.draw_count, self.seed_count)
        constraints = self.resolver.get_input_constraints()
        dataset = load_dataset(self.data, constraints, self.data_options)
        log_dataset_summary(dataset.description)
        runs_by_candidate = self._plan_runs(candidates, dataset)
        source = DataSourceConfig(get_data_location(self.data), self.data_options)
        metadata = RunMetadata(source, dataset.description, dataset.fingerprint)
        csv_path = self.output_directory / RESULTS_FILE
        with RunDirectory(self.output_directory).lock():
            check_writable(csv_path, RESULTS_FORMAT, [self.data, self.data_options.labels])
            valid_runs = _list_valid_runs(runs_by_candidate)
            errors = self._train_pending_runs(valid_runs, dataset, metadata, on_run)

        results = []
        for settings, runs in zip(candidates, runs_by_candidate, strict=True):
            run_results = [run.read_result(errors.get(run.name)) for run in runs]
            results.append(CandidateResult.from_runs(settings, run_results))
        ranking = rank_candidates(results)
        write_atomically(csv_path, format_results_csv(ranking))
        if self.builds_ensemble:
            model_directory: str | None = self._save_ensemble(ranking, metadata)
        else:
            model_directory = next((run.folder for run in ranking[0].runs if run.finished), None)
        return SweepResult(model_directory, ranking, str(csv_path))

    def _plan_runs(
        self, candidates: list[dict[str, Any]], dataset: Dataset
    ) -> list[list[_PlannedRun]]:
        """Return the runs by candidate and seed. An invalid candidate fails only its own runs.

        Raises:
            InputError: If every candidate is invalid.
        """
        shared_settings = self._get_shared_settings(dataset)
        runs_by_candidate = self._expand_candidates(candidates, shared_settings, dataset)
        valid_runs = _list_valid_runs(runs_by_candidate)
        if not valid_runs:
            raise InputError(runs_by_candidate[0][0].error)
        # Settings that depend on the samples are inferred once, for all runs. A sweep that began
        # without such settings continues without them, so that its runs are not repeated.
        if not any(run.is_complete() for run in valid_runs):
            threads = resolve_thread_count(self.executor_config.threads_per_run)
            config = resolve_config(valid_runs[0].resolver, dataset, threads)
            if config.inferred_settings:
                log_config_changes(config)
                shared_settings = {**config.inferred_settings, **shared_settings}
                runs_by_candidate = self._expand_candidates(candidates, shared_settings, dataset)
        _log_ineffective_settings(_list_valid_runs(runs_by_candidate))
        return runs_by_candidate

    def _expand_candidates(
        self, candidates: list[dict[str, Any]], shared_settings: Settings, dataset: Dataset
    ) -> list[list[_PlannedRun]]:
        needs_validation = len(candidates) > 1 and not self.builds_ensemble
        return [
            [
                self._plan_run({**shared_settings, **settings}, seed, dataset, needs_validation)
                for seed in range(self.seed_count)
            ]
            for settings in candidates
        ]

    def _get_shared_settings(self, dataset: Dataset) -> Settings:
        validation_size = self.resolver.load_network().spec.train.validation
        if not validation_size and not dataset.validation:
            validation_size = max(len(dataset.train.labels) // VALIDATION_DIVISOR, 1)
        return {
            "train.validation": validation_size,
            "train.rescue": False,
            **self.resolver.settings,
        }

    def _plan_run(
        self, settings: Settings, seed: int, dataset: Dataset, needs_validation: bool
    ) -> _PlannedRun:
        resolver = replace(self.resolver, settings={**settings, "train.seed": seed})
        try:
            net = resolver.adapt(dataset.preparation, dataset.classes).net
            if needs_validation and not (net.spec.train.validation or dataset.validation):
                raise InputError(
                    "a sweep over settings needs validation samples to rank them, got "
                    "train.validation=0; hold some out, or combine all runs with --committee"
                )
        except InputError as error:
            path = self.output_directory / compute_invalid_run_name(str(error))
            return _PlannedRun(RunDirectory(path), seed, resolver, error=str(error))
        path = self.output_directory / resolve_run_name(self.output_directory, net, dataset)
        return _PlannedRun(RunDirectory(path), seed, resolver, net)

    def _train_pending_runs(
        self, runs: list[_PlannedRun], dataset: Dataset, metadata: RunMetadata, on_run: RunCallback
    ) -> dict[str, str]:
        """Train and save the runs that are not complete. Return the errors by run name."""
        runs_by_name = {run.name: run for run in runs}  # equal candidates share a run
        pending_nets = {
            name: run.net for name, run in runs_by_name.items() if run.net and not run.is_complete()
        }
        complete_count = len(runs_by_name) - len(pending_nets)
        if complete_count:
            logger.info(f"{complete_count} of the runs are already in {self.output_directory}.")
        errors = {}
        with closing(execute_runs(pending_nets, dataset, self.executor_config)) as outcomes:
            for finished_count, (name, outcome) in enumerate(outcomes, 1):
                run = runs_by_name[name]
                if isinstance(outcome, FitResult | DivergedError):
                    _save_run(run.directory, outcome, metadata)
                else:
                    errors[name] = f"{type(outcome).__name__}: {outcome}"
                on_run(run.read_result(errors.get(name)), finished_count, len(pending_nets))
        return errors

    def _save_ensemble(self, ranking: list[CandidateResult], metadata: RunMetadata) -> str:
        """Combine the best candidate's runs, or all runs if there is no ranking by validation."""
        selected = ranking if ranking[0].mean is None else ranking[:1]
        run_directories = dict.fromkeys(
            run.folder for candidate in selected for run in candidate.runs if run.finished
        )
        members = [member for path in run_directories for member in load_model(path).members]
        if not members:
            raise RunError("no run finished, so there is no ensemble to save")
        ensemble_directory = self.output_directory / ENSEMBLE_DIRECTORY_NAME
        with open_model_output(ensemble_directory, overwrite=True) as save:
            save(Ensemble(tuple(members)), metadata)
        return str(ensemble_directory)


def _list_valid_runs(runs_by_candidate: list[list[_PlannedRun]]) -> list[_PlannedRun]:
    return [run for runs in runs_by_candidate for run in runs if run.net]


def _log_ineffective_settings(runs: list[_PlannedRun]) -> None:
    """Warn of the settings that have no effect in any run."""
    first, *others = (find_ineffective_settings(run.net) for run in runs if run.net)
    common = [diagnostic for diagnostic in first if all(diagnostic in other for other in others)]
    log_diagnostics(logger, common)


def _save_run(
    directory: RunDirectory, outcome: FitResult | DivergedError, metadata: RunMetadata
) -> None:
    """Write a run's files. The model is last, since its presence marks the run as complete."""
    directory.path.mkdir(exist_ok=True)
    diverged = isinstance(outcome, DivergedError)
    directory.write_metadata(msgspec.structs.replace(metadata, diverged=diverged))
    if isinstance(outcome, FitResult):
        directory.write_history(outcome.history)
        save_model(outcome.model, directory.model_path)
