"""A sweep's results, their ranking, and the CSV with a row for each run.

The fields of the result classes are the keys of `sweep --json`.
"""

import json
import math
import statistics
from dataclasses import dataclass
from typing import Any

from mnistlm.utils.atomic_write import OutputFormat
from mnistlm.utils.csv_output import encode_csv, escape_formula
from mnistlm.utils.formatting import format_count

RESULTS_FILE = "results.csv"
RESULTS_FORMAT = OutputFormat("a mnistlm sweep's results", rb"^rank,[^\n]*seed,validation_errors,")
RUN_COLUMNS = (
    "seed",
    "validation_errors",
    "validation_loss",
    "seconds",
    "diverged",
    "error",
    "folder",
)


@dataclass(frozen=True)
class RunResult:
    """The result of one seed of one candidate."""

    folder: str  # the run directory
    seed: int
    validation_errors: int | None = None
    validation_loss: float | None = None
    seconds: float | None = None
    error: str | None = None
    diverged: bool = False

    @property
    def finished(self) -> bool:
        """Whether the run produced a model."""
        return not self.error and not self.diverged


@dataclass(frozen=True)
class CandidateResult:
    """The results of one combination of the varied settings."""

    settings: dict[str, Any]
    runs: list[RunResult]
    mean: float | None  # of the validation errors over the seeds; None if any seed diverged
    spread: float | None  # their sample standard deviation
    diverged: bool

    @classmethod
    def from_runs(cls, settings: dict[str, Any], runs: list[RunResult]) -> "CandidateResult":
        if any(run.diverged for run in runs):
            return cls(settings, runs, mean=None, spread=None, diverged=True)
        error_counts = [run.validation_errors for run in runs if run.validation_errors is not None]
        mean = statistics.fmean(error_counts) if error_counts else None
        spread = statistics.stdev(error_counts) if len(error_counts) > 1 else None
        return cls(settings, runs, mean, spread, diverged=False)

    def __repr__(self) -> str:
        status = "diverged" if self.diverged else f"mean={self.mean}"
        return f"CandidateResult({self.settings}, {format_count(len(self.runs), 'run')}, {status})"


@dataclass(frozen=True)
class SweepResult:
    model: str | None  # the directory of the ensemble, or of the best candidate's first run
    ranking: list[CandidateResult]  # best first
    csv: str  # the path of the file with a row for each run

    def __repr__(self) -> str:
        return (
            f"SweepResult({format_count(len(self.ranking), 'candidate')}; "
            f"the best is {self.ranking[0].settings}; see {self.csv})"
        )


def rank_candidates(candidates: list[CandidateResult]) -> list[CandidateResult]:
    """Sort by mean validation errors, then loss. Unscored, failed and diverged ones follow."""
    return sorted(candidates, key=_get_sort_key)


def _get_sort_key(candidate: CandidateResult) -> tuple[bool, float, float]:
    if candidate.mean is None:
        has_no_model = not any(run.finished for run in candidate.runs)
        return candidate.diverged, math.inf, has_no_model
    losses = [run.validation_loss for run in candidate.runs if run.validation_loss is not None]
    return False, candidate.mean, statistics.fmean(losses)


def format_results_csv(ranking: list[CandidateResult]) -> bytes:
    """Return a row for each run. The runs of one candidate share its rank."""
    rows: list[list[object]] = [["rank", *ranking[0].settings, *RUN_COLUMNS]]
    for rank, candidate in enumerate(ranking, 1):
        for run in candidate.runs:
            run_values = [getattr(run, column) for column in RUN_COLUMNS]
            rows.append([rank, *candidate.settings.values(), *run_values])
    return encode_csv(map(_format_csv_cell, row) for row in rows)


def _format_csv_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return escape_formula(value)
    return json.dumps(value, default=str)
