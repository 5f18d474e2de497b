"""A curvature analysis in the terminal, and its spectral density as an image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mnistlm.curvature.analysis import CurvatureAnalysis
from mnistlm.curvature.matrices import get_matrix_type
from mnistlm.curvature.spectrum import SpectralDensity, Spectrum
from mnistlm.utils.formatting import format_count
from mnistlm.visualization.console import (
    format_cell,
    print_heading,
    print_result,
    print_table,
    stdout_console,
)
from mnistlm.visualization.image_grids import FONT_SIZE
from mnistlm.visualization.ticks import compute_interior_ticks

APPROXIMATION_NOTE = (
    "It does not include the error of the approximation, which omits cross terms and\n"
    "can be off tenfold or more. For the exact diagonal, add --method gauss-newton."
)
BAR_GLYPHS = " ▁▂▃▄▅▆▇█"  # indexed by height, in eighths of a text row
BAR_LEVEL_COUNT = len(BAR_GLYPHS) - 1
HISTOGRAM_BIN_WIDTH = 2  # characters
HISTOGRAM_BINS_PER_LABEL = 4

# The density plot in the terminal, in characters.
TEXT_PLOT_HEIGHT = 8
MAX_TEXT_PLOT_WIDTH = 70
TEXT_LABEL_WIDTH = 8

# The density plot as an image, in pixels.
IMAGE_WIDTH = 760
IMAGE_HEIGHT = 420
PLOT_LEFT = 70
PLOT_RIGHT = 740
PLOT_TOP = 40
PLOT_BOTTOM = 365
LABEL_GAP = 8
MARKER_RADIUS = 8
MAX_X_INTERVAL_COUNT = 10
SUPERSAMPLING_FACTOR = 2
FILL_COLOR = "#b8d8eb"
LINE_COLOR = "#0072b2"
MARKER_COLOR = "#d55e00"
GRID_COLOR = "#dddddd"


def print_curvature_analysis(analysis: CurvatureAnalysis) -> None:
    """Print each layer's diagonal, step sizes and histogram, and the spectrum if there is one."""
    _print_diagonal(analysis)
    print_heading("Step sizes at the peak learning rate")
    rows = (
        [layer.name, layer.step_min, layer.step_median, layer.step_max] for layer in analysis.layers
    )
    print_table(["layer", "min", "median", "max"], rows)
    _print_histograms(analysis)
    if analysis.spectrum:
        _print_spectrum(analysis.spectrum)


def _print_diagonal(analysis: CurvatureAnalysis) -> None:
    headers = ["layer", "weights", "mean", "± mean", "median", "max", "± weight"]
    rows: list[list[object]] = [
        [
            layer.name,
            layer.parameters,
            layer.mean,
            layer.mean_standard_error,
            layer.median,
            layer.max,
            layer.relative_standard_error and f"{layer.relative_standard_error:.0%}",
        ]
        for layer in analysis.layers
    ]
    if analysis.is_diagonal_exact:
        title = "The exact Gauss-Newton diagonal"
        headers.append("LeCun's mean")
        for row, layer in zip(rows, analysis.layers, strict=True):
            row.append(layer.lecun_mean)
    else:
        title = "LeCun's approximation of the Hessian diagonal"
    augmentation = "with" if analysis.distorted else "without"
    samples = format_count(analysis.patterns, "sample")
    print_result(f"{title}, over {samples} {augmentation} augmentation", "bold")
    print_table(headers, rows)
    print_result("± is sampling noise: the standard error of the mean, and of a typical weight.")
    if not analysis.is_diagonal_exact:
        print_result(APPROXIMATION_NOTE)


def _print_histograms(analysis: CurvatureAnalysis) -> None:
    print_heading("Weights by curvature")
    label_width = HISTOGRAM_BIN_WIDTH * HISTOGRAM_BINS_PER_LABEL
    labeled_edges = analysis.histogram_edges[:-1:HISTOGRAM_BINS_PER_LABEL]
    axis = "".join(f"{edge:<{label_width}.0e}" for edge in labeled_edges)
    rows = ([layer.name, _format_histogram(layer.histogram)] for layer in analysis.layers)
    print_table(["layer", axis], rows, text_column_count=2)


def _format_histogram(counts: list[int]) -> str:
    """Return one row of bars. Heights are rounded up, so that no occupied bin looks empty."""
    levels = np.ceil(BAR_LEVEL_COUNT * np.array(counts) / max(counts)).astype(int)
    return "".join(BAR_GLYPHS[level] * HISTOGRAM_BIN_WIDTH for level in levels)


def _format_eigenvalue_subject(spectrum: Spectrum) -> str:
    """Return, for example, "Hessian eigenvalues of C1"."""
    matrix_name = get_matrix_type(spectrum.matrix).display_name
    return f"{matrix_name} eigenvalues of {spectrum.eigenvalue_layer or 'the network'}"


def _print_spectrum(spectrum: Spectrum) -> None:
    extremes = {"Top": spectrum.eigenvalues, "Lowest": spectrum.smallest_eigenvalues[::-1]}
    for adjective, eigenvalues in extremes.items():
        if eigenvalues:
            print_heading(f"{adjective} {_format_eigenvalue_subject(spectrum)}")
            print_result("  ".join(f"{eigenvalue:.4g}" for eigenvalue in eigenvalues))
    print_result(f"\nGauss-Newton trace {spectrum.trace:.4g}")
    print_result(
        "Full-batch gradient descent is stable here below learning rate "
        f"{format_cell(spectrum.largest_stable_rate)}. Small batches need a lower one."
    )
    if spectrum.density:
        print_heading(f"Density of the {_format_eigenvalue_subject(spectrum)}, on a log scale")
        print_result(_format_density_plot(spectrum.density))


@dataclass(frozen=True)
class _LogDensityCurve:
    """A spectral density, scaled to a logarithmic y axis."""

    eigenvalues: np.ndarray  # [point], evenly spaced
    heights: np.ndarray  # [point], from 0 at the first exponent to 1 at the last
    exponents: range  # the powers of ten on the y axis


def _compute_log_curve(density: SpectralDensity, point_count: int) -> _LogDensityCurve:
    eigenvalues, densities = density.curve(point_count)
    # The axis starts below the peak of an isolated eigenvalue, so that outliers are visible.
    min_density = 1 / density.size / np.ptp(eigenvalues)
    low = int(np.floor(np.log10(min_density)))
    high = int(np.ceil(np.log10(densities.max())))
    heights = (np.log10(densities.clip(10.0**low)) - low) / (high - low)
    return _LogDensityCurve(eigenvalues, heights, range(low, high + 1))


def _format_density_plot(density: SpectralDensity) -> str:
    """Return a bar plot with axes, as lines of text that fit the terminal."""
    available_width = stdout_console.width - TEXT_LABEL_WIDTH - 2
    width = max(min(MAX_TEXT_PLOT_WIDTH, available_width), 2 * TEXT_LABEL_WIDTH)
    curve = _compute_log_curve(density, width)
    levels = np.rint(curve.heights * BAR_LEVEL_COUNT * TEXT_PLOT_HEIGHT).astype(int)
    y_labels = {TEXT_PLOT_HEIGHT - 1: f"1e{curve.exponents[-1]}", 0: f"1e{curve.exponents[0]}"}
    lines = []
    for row in reversed(range(TEXT_PLOT_HEIGHT)):
        row_levels = (levels - BAR_LEVEL_COUNT * row).clip(0, BAR_LEVEL_COUNT)
        bars = "".join(BAR_GLYPHS[level] for level in row_levels)
        y_axis = f"{y_labels.get(row, '')} │".rjust(TEXT_LABEL_WIDTH)
        lines.append((y_axis + bars).rstrip())

    x_axis = ["─"] * width
    x_labels = ""
    low, high = curve.eigenvalues[[0, -1]]
    for tick in compute_interior_ticks(low, high, width // TEXT_LABEL_WIDTH):
        column = int(abs(curve.eigenvalues - tick).argmin())
        x_axis[column] = "┬"
        sign_width = 1 if tick < 0 else 0
        x_labels = x_labels.ljust(TEXT_LABEL_WIDTH + column - sign_width) + f"{tick:g}"
    return "\n".join([*lines, "└".rjust(TEXT_LABEL_WIDTH) + "".join(x_axis), x_labels])


Point = tuple[float, float]  # x, y in pixels


class _AntialiasedCanvas:
    """A white RGB image that is drawn at `SUPERSAMPLING_FACTOR` times its final size."""

    def __init__(self, width: int, height: int) -> None:
        size = (SUPERSAMPLING_FACTOR * width, SUPERSAMPLING_FACTOR * height)
        self._image = Image.new("RGB", size, "white")
        self._draw = ImageDraw.Draw(self._image)
        self._font = ImageFont.load_default(SUPERSAMPLING_FACTOR * FONT_SIZE)

    def draw_line(self, points: Sequence[Point], color: str, width: int = 1) -> None:
        self._draw.line(self._scale(points), color, SUPERSAMPLING_FACTOR * width, "curve")

    def fill_polygon(self, points: Sequence[Point], color: str) -> None:
        self._draw.polygon(self._scale(points), color)

    def draw_text(self, position: Point, text: str, anchor: str) -> None:
        self._draw.text(self._scale([position])[0], text, "black", self._font, anchor)

    def to_image(self) -> Image.Image:
        return self._image.reduce(SUPERSAMPLING_FACTOR)

    @staticmethod
    def _scale(points: Sequence[Point]) -> list[Point]:
        return [(SUPERSAMPLING_FACTOR * x, SUPERSAMPLING_FACTOR * y) for x, y in points]


def draw_spectral_density(spectrum: Spectrum) -> Image.Image:
    """Plot `spectrum.density` on a log scale, with the computed eigenvalues marked on the axis."""
    assert spectrum.density
    curve = _compute_log_curve(spectrum.density, PLOT_RIGHT - PLOT_LEFT)
    low, high = curve.eigenvalues[[0, -1]]
    canvas = _AntialiasedCanvas(IMAGE_WIDTH, IMAGE_HEIGHT)

    def to_x(eigenvalue: float) -> float:
        return float(np.interp(eigenvalue, [low, high], [PLOT_LEFT, PLOT_RIGHT]))

    grid_ys = np.linspace(PLOT_BOTTOM, PLOT_TOP, len(curve.exponents)).tolist()
    for exponent, y in zip(curve.exponents, grid_ys, strict=True):
        canvas.draw_line([(PLOT_LEFT, y), (PLOT_RIGHT, y)], GRID_COLOR)
        canvas.draw_text((PLOT_LEFT - LABEL_GAP, y), f"1e{exponent}", "rm")
    for tick in compute_interior_ticks(low, high, MAX_X_INTERVAL_COUNT):
        x = to_x(tick)
        canvas.draw_line([(x, PLOT_TOP), (x, PLOT_BOTTOM)], GRID_COLOR)
        canvas.draw_text((x, PLOT_BOTTOM + MARKER_RADIUS + LABEL_GAP / 2), f"{tick:g}", "mt")

    curve_ys = PLOT_BOTTOM - curve.heights * (PLOT_BOTTOM - PLOT_TOP)
    points = list(zip(map(to_x, curve.eigenvalues), curve_ys, strict=True))
    canvas.fill_polygon([(PLOT_LEFT, PLOT_BOTTOM), *points, (PLOT_RIGHT, PLOT_BOTTOM)], FILL_COLOR)
    canvas.draw_line(points, LINE_COLOR)
    for x in map(to_x, spectrum.eigenvalues + spectrum.smallest_eigenvalues):
        marker = [(x, PLOT_BOTTOM - MARKER_RADIUS), (x, PLOT_BOTTOM + MARKER_RADIUS)]
        canvas.draw_line(marker, MARKER_COLOR, width=2)

    title = f"Density of the {_format_eigenvalue_subject(spectrum)}"
    canvas.draw_text((PLOT_LEFT, PLOT_TOP / 2), title, "lm")
    x_title_position = ((PLOT_LEFT + PLOT_RIGHT) / 2, IMAGE_HEIGHT - LABEL_GAP)
    canvas.draw_text(x_title_position, "eigenvalue (those found exactly are marked)", "md")
    return canvas.to_image()
