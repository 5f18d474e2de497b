"""The report's charts: training curves, and the spectral density."""

from collections.abc import Sequence

from mnistlm.curvature.spectrum import SpectralDensity
from mnistlm.visualization.report.data import RunHistory
from mnistlm.visualization.report.line_chart import COLORS, LineChart, Series, build_line_chart

# The lowest density that is drawn, as a fraction of an isolated eigenvalue's peak.
MIN_PEAK_FRACTION = 0.01


def _make_epoch_series(
    name: str, values: Sequence[float], color_index: int, is_dashed: bool = False
) -> Series:
    return Series(name, range(1, len(values) + 1), values, color_index, is_dashed)


def build_training_charts(runs: list[RunHistory]) -> list[LineChart]:
    """Chart the error rate and the loss, on training and held-out data. Each run needs epochs."""
    if not runs:
        return []
    error_series = []
    loss_series = []
    for index, run in enumerate(runs):
        prefix = f"{run.name}: " if len(runs) > 1 else ""
        holdout_name = prefix + run.epochs[0].held_out
        training_name = prefix + "training"
        holdout_errors = [100 * epoch.held_errors / epoch.held_patterns for epoch in run.epochs]
        training_errors = [100 * epoch.errors / epoch.patterns for epoch in run.epochs]
        holdout_losses = [epoch.held_loss for epoch in run.epochs]
        training_losses = [epoch.loss for epoch in run.epochs]
        error_series += [
            _make_epoch_series(holdout_name, holdout_errors, index),
            _make_epoch_series(training_name, training_errors, index, is_dashed=True),
        ]
        loss_series += [
            _make_epoch_series(holdout_name, holdout_losses, index),
            _make_epoch_series(training_name, training_losses, index, is_dashed=True),
        ]
    return [
        build_line_chart("Error rate, %", "epoch", error_series),
        build_line_chart("Loss", "epoch", loss_series),
    ]


def build_curvature_charts(runs: list[RunHistory]) -> list[LineChart]:
    """Chart each layer's mean curvature, for each run whose optimizer estimated it."""
    charts = []
    for run in runs:
        series_list = [
            _make_epoch_series(
                layer,
                [epoch.curvature.get(layer, 0) for epoch in run.epochs],
                index,
                is_dashed=index >= len(COLORS),
            )
            for index, layer in enumerate(run.epochs[0].curvature)
        ]
        if series_list:
            suffix = f": {run.name}" if len(runs) > 1 else ""
            title = f"Approximate mean curvature by layer{suffix}"
            charts.append(build_line_chart(title, "epoch", series_list))
    return charts


def build_learning_rate_chart(runs: list[RunHistory]) -> LineChart | None:
    if not runs:
        return None
    series_list = [
        _make_epoch_series(run.name, [epoch.rate for epoch in run.epochs], index)
        for index, run in enumerate(runs)
    ]
    return build_line_chart("Learning rate, at mid-epoch", "epoch", series_list, allow_log_y=False)


def build_spectrum_chart(density: SpectralDensity) -> LineChart:
    eigenvalues, densities = density.curve()
    densities = densities.clip(MIN_PEAK_FRACTION * densities.max() / density.size)
    series = Series("density of the eigenvalues", eigenvalues.tolist(), densities.tolist())
    return build_line_chart("Spectrum", "eigenvalue", [series], discrete_x=False)
