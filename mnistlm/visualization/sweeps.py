"""A sweep's progress and ranking in the terminal."""

from mnistlm.sweeps.results import CandidateResult, RunResult
from mnistlm.visualization.console import format_cell, print_table


def format_run_progress(run: RunResult, finished_count: int, total_count: int) -> str:
    """Return the progress line for a run that has just ended."""
    if run.error:
        status = run.error
    elif run.diverged:
        status = "diverged"
    elif run.validation_errors is None:
        status = "done"
    else:
        status = f"validation errors {run.validation_errors:,}"
    return f"{finished_count}/{total_count}  {run.folder}  {status}"


def print_ranking(ranking: list[CandidateResult]) -> None:
    """Print a row for each candidate, or nothing if no candidate was scored or diverged."""
    if all(candidate.mean is None and not candidate.diverged for candidate in ranking):
        return
    varied_keys = list(ranking[0].settings)
    rows = (
        [
            *map(str, candidate.settings.values()),
            None if candidate.mean is None else f"{candidate.mean:.1f}",
            candidate.spread,
            " ".join(map(_format_run_score, candidate.runs)),
        ]
        for candidate in ranking
    )
    headers = [*varied_keys, "validation errors", "std", "by seed"]
    print_table(headers, rows, text_column_count=len(varied_keys))


def _format_run_score(run: RunResult) -> str:
    if run.diverged:
        return "diverged"
    if run.error:
        return "failed"
    return format_cell(run.validation_errors)
