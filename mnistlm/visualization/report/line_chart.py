"""Layout of line charts in SVG coordinates, which the report's template draws."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mnistlm.visualization.ticks import compute_covering_ticks, compute_log_ticks

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
MAX_MARKER_COUNT = 20  # a series with more points has a marker only at its end
MIN_LOG_SCALE_RATIO = 3  # of the largest to the smallest positive value
MAX_INTERVAL_COUNT = 5  # between the ticks of a linear axis


class PlotArea(NamedTuple):
    """The edges of the axes, in the units of the SVG view box."""

    left: int
    right: int
    top: int
    bottom: int


PLOT_AREA = PlotArea(left=52, right=410, top=10, bottom=200)  # in a 420×236 view box


class Tick(NamedTuple):
    position: float  # SVG coordinate
    label: str


class Series(NamedTuple):
    """One line's data."""

    name: str
    xs: Sequence[float]
    ys: Sequence[float]
    color_index: int = 0
    is_dashed: bool = False


class Polyline(NamedTuple):
    """A series in SVG coordinates."""

    name: str
    points: str  # the `points` attribute of <polyline>
    markers: list[tuple[float, float]]  # x, y
    color: str
    is_dashed: bool


class LineChart(NamedTuple):
    title: str
    x_title: str
    lines: list[Polyline]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    area: PlotArea = PLOT_AREA


def build_line_chart(
    title: str,
    x_title: str,
    series_list: list[Series],
    *,
    allow_log_y: bool = True,
    discrete_x: bool = True,
) -> LineChart:
    """Lay out a chart whose linear axes start at zero.

    Args:
        allow_log_y: Use a logarithmic y axis if the values span more than `MIN_LOG_SCALE_RATIO`.
            Zeros are then drawn at the bottom.
        discrete_x: Mark the data points, and label only integer x values.
    """
    max_x = max(max(series.xs) for series in series_list)
    all_ys = np.concatenate([series.ys for series in series_list])
    max_y = float(all_ys.max())
    min_positive_y = float(all_ys[all_ys > 0].min(initial=np.inf))
    is_log_y = allow_log_y and max_y > MIN_LOG_SCALE_RATIO * min_positive_y
    if is_log_y:
        y_tick_values = compute_log_ticks(min_positive_y, max_y)
    else:
        y_tick_values = compute_covering_ticks(max_y or 1, MAX_INTERVAL_COUNT)
    x_tick_values = compute_covering_ticks(max_x, MAX_INTERVAL_COUNT)
    x_tick_values = x_tick_values[x_tick_values <= max_x]
    if discrete_x:
        x_tick_values = x_tick_values[x_tick_values % 1 == 0]

    def to_svg_x(xs: Sequence[float] | np.ndarray) -> list[float]:
        return _map_linearly(np.asarray(xs), [0, max_x], PLOT_AREA.left, PLOT_AREA.right)

    def to_svg_y(ys: Sequence[float] | np.ndarray) -> list[float]:
        limits = y_tick_values[[0, -1]]
        if is_log_y:
            ys = np.log(np.maximum(ys, limits[0]))
            limits = np.log(limits)
        return _map_linearly(np.asarray(ys), limits.tolist(), PLOT_AREA.bottom, PLOT_AREA.top)

    lines = []
    for series in series_list:
        points = list(zip(to_svg_x(series.xs), to_svg_y(series.ys), strict=True))
        markers = points if len(points) <= MAX_MARKER_COUNT else points[-1:]
        lines.append(
            Polyline(
                name=series.name,
                points=" ".join(f"{x},{y}" for x, y in points),
                markers=markers if discrete_x else [],
                color=COLORS[series.color_index % len(COLORS)],
                is_dashed=series.is_dashed,
            )
        )
    x_ticks = _label_ticks(x_tick_values, to_svg_x(x_tick_values))
    y_ticks = _label_ticks(y_tick_values, to_svg_y(y_tick_values))
    return LineChart(title, x_title, lines, x_ticks, y_ticks)


def _map_linearly(values: np.ndarray, limits: list[float], start: int, stop: int) -> list[float]:
    """Map `limits` to the SVG coordinates `start` and `stop`, clipping the values beyond them."""
    return np.interp(values, limits, [start, stop]).round(1).tolist()


def _label_ticks(values: np.ndarray, positions: list[float]) -> list[Tick]:
    return [Tick(position, f"{value:g}") for value, position in zip(values, positions, strict=True)]
